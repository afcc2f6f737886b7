"""This module loads a decoder's ONNX graph, and runs one sequence through it step by step."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from preheat.devices.base import Floats
from preheat.errors import StartupError, Unavailable
from preheat.kv_layout import RowLayout, Rows

Array = NDArray[Any]

_PAST_INPUT = re.compile(r"past_key_values\.(?P<layer>\d+)\.(?:(?P<source>decoder|encoder)\.)?(?P<half>key|value)")
_KV_DTYPES: dict[str, type[np.generic]] = {"tensor(float)": np.float32, "tensor(float16)": np.float16}
_STEP_INPUTS = (
    "input_ids",
    "attention_mask",
    "position_ids",
    "cache_position",
    "use_cache_branch",
    "num_logits_to_keep",
)
_INPUTS_FROM_ENCODER = ("encoder_hidden_states", "encoder_attention_mask")
_LOG_ONLY_FATAL_ERRORS = 4


def open_session(path: Path) -> Any:
    """Loads a graph, and returns ONNX Runtime's `InferenceSession` for it on the CPU."""
    options = ort.SessionOptions()
    options.log_severity_level = _LOG_ONLY_FATAL_ERRORS
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # the server's threads need the cores too
    try:
        return ort.InferenceSession(str(path), options, ["CPUExecutionProvider"])
    except Exception as error:  # ONNX Runtime's exceptions have no base class of their own
        raise StartupError(f"ONNX Runtime cannot load {path}: {error}") from error


@contextmanager
def runtime_errors() -> Iterator[None]:
    """Turns a failure of ONNX Runtime into an error that the client is sent."""
    try:
        yield
    except Exception as error:
        raise Unavailable(f"ONNX Runtime failed: {error}") from error


class KVTensor(NamedTuple):
    """This describes one layer's keys or values, which the graph takes in the shape [1, heads, tokens, head_size]."""

    input_name: str
    heads: int
    head_size: int
    dtype: type[np.generic]

    @property
    def output_name(self) -> str:
        """Names the output that has the same tensor after a step."""
        return self.input_name.replace("past_key_values", "present")

    @property
    def token_bytes(self) -> int:
        return self.heads * self.head_size * np.dtype(self.dtype).itemsize

    def from_bytes(self, data: Array) -> Array:
        """Returns the tensor that has these bytes, which must already be ordered by head and then by token."""
        num_tokens = data.size // self.token_bytes
        return np.ascontiguousarray(data).view(self.dtype).reshape(1, self.heads, num_tokens, self.head_size)

    def empty(self) -> Array:
        """Returns the tensor for a sequence of no tokens."""
        return self.from_bytes(np.empty(0, np.uint8))


def row_layout(tensors: Sequence[KVTensor], dtype: str, tokens_per_row: float = 1) -> RowLayout:
    """Returns how the cache stores these tensors, which are each layer's keys followed by its values."""
    sizes = [int(np.ceil(tensor.token_bytes * tokens_per_row)) for tensor in tensors]
    key_sizes = sizes[::2]
    value_sizes = sizes[1::2]
    return RowLayout(dtype, tuple(zip(key_sizes, value_sizes, strict=True)))


class Graph:
    """This is a loaded decoder. The layout of its KV is read from its inputs, so no family needs code of its own."""

    def __init__(self, path: Path) -> None:
        self.session = open_session(path)
        self.inputs = {graph_input.name: graph_input for graph_input in self.session.get_inputs()}
        self.self_attention: list[KVTensor] = []
        """This has the first layer's keys, its values, the second layer's keys, and so on."""
        self.cross_attention: list[KVTensor] = []
        """This is in the same order. It is empty unless the decoder attends to an encoder."""
        self.supports_chunked_prefill = True
        """This says whether a step that has past KV may take several tokens. Some older exports mask those wrongly."""

        past_inputs = []
        for name in self.inputs:
            if match := _PAST_INPUT.fullmatch(name):
                past_inputs.append(match)
            elif name not in _STEP_INPUTS and name not in _INPUTS_FROM_ENCODER:
                raise StartupError(f"{path.name} has the input {name}, which preheat does not know how to fill.")

        for match in sorted(past_inputs, key=lambda match: (int(match["layer"]), match["half"])):
            tensors = self.cross_attention if match["source"] == "encoder" else self.self_attention
            tensors.append(_describe_kv_input(self.inputs[match.string]))

        outputs = {output.name for output in self.session.get_outputs()}
        needed_outputs = {"logits", *(tensor.output_name for tensor in self.self_attention + self.cross_attention)}
        if not self.self_attention or not needed_outputs <= outputs:
            raise StartupError(
                f"{path.name} does not take past_key_values and give present. Export it with a task that ends in "
                "-with-past, and name the merged decoder."
            )

    @property
    def num_layers(self) -> int:
        return len(self.self_attention) // 2


def _describe_kv_input(graph_input: Any) -> KVTensor:
    """Describes an input of past KV. It must hold floats, with fixed heads and any number of tokens."""
    shape = graph_input.shape
    dtype = _KV_DTYPES.get(graph_input.type)
    if dtype is not None and len(shape) == 4:
        _, heads, tokens, head_size = shape  # a dimension that can vary is a name or None
        if isinstance(heads, int) and isinstance(head_size, int) and not isinstance(tokens, int):
            return KVTensor(graph_input.name, heads, head_size, dtype)
    raise StartupError(f"{graph_input.name} is {shape}, and preheat needs floats of [batch, heads, tokens, size].")


class DecodeSession:
    """A session holds one sequence's KV, and feeds the sequence's tokens to the graph.

    The KV that a step puts out stays in ONNX Runtime's memory, and is bound as the next step's past without a copy.
    """

    def __init__(
        self, graph: Graph, encoder_outputs: Mapping[str, Array] | None = None, cross_kv: Sequence[Array] = ()
    ) -> None:
        """`encoder_outputs` has the decoder's inputs that come from the encoder, by their names.

        If the cross-attention KV is not given, the first step computes it from those.
        """
        self.length = 0
        """The session holds the KV of this many tokens."""
        self.cross_kv = list(cross_kv)
        self._graph = graph
        self._binding = graph.session.io_binding()
        self._past = [_ort_value(tensor.empty()) for tensor in graph.self_attention]
        self._bind_cross_kv(cross_kv or [tensor.empty() for tensor in graph.cross_attention])
        self._encoder_outputs = dict(encoder_outputs or {})  # these must stay alive for as long as they are bound
        for name, array in self._encoder_outputs.items():
            if name in graph.inputs:
                self._binding.bind_cpu_input(name, array)

    def feed(self, tokens: Sequence[int]) -> Floats:
        """Appends the tokens to the sequence, and returns the logits that follow the last one."""
        if len(tokens) > 1 and self._has_past and not self._graph.supports_chunked_prefill:
            for token in tokens[:-1]:
                self._step([token])
            tokens = tokens[-1:]
        last_logits: Floats = self._step(tokens)[0]
        return last_logits

    def feed_for_all_logits(self, tokens: Sequence[int]) -> Floats:
        """Appends the tokens, and returns the logits that follow each. Some graphs give only those of the last."""
        if self._has_past and not self._graph.supports_chunked_prefill:
            return np.concatenate([self._step([token]) for token in tokens])
        return self._step(tokens, logit_rows=len(tokens))

    def restore(self, rows: Rows) -> None:
        """Replaces the self-attention KV with rows from the cache, one for each token."""
        tensors = self._graph.self_attention
        column_ends = np.cumsum([tensor.token_bytes for tensor in tensors])
        past = []
        for tensor, columns in zip(tensors, np.split(rows, column_ends[:-1], axis=1), strict=True):
            by_head = columns.reshape(len(rows), tensor.heads, -1).swapaxes(0, 1)
            past.append(_ort_value(tensor.from_bytes(by_head.ravel())))
        self._past = past
        self.length = len(rows)

    def rows(self, tokens: slice) -> Rows:
        """Returns the self-attention KV of these tokens as the cache stores it, with one row of bytes for each."""
        columns = []
        for past in self._past:
            by_token = np.ascontiguousarray(past.numpy()[0, :, tokens].swapaxes(0, 1))
            columns.append(by_token.reshape(len(by_token), -1).view(np.uint8))
        return np.concatenate(columns, axis=1)

    @property
    def _has_past(self) -> bool:
        return bool(self.length or self.cross_kv)

    def _step(self, tokens: Sequence[int], logit_rows: int = 1) -> Floats:
        """Runs the graph once on the tokens, keeps their KV, and returns the logits of so many of the last."""
        graph = self._graph
        binding = self._binding
        new_length = self.length + len(tokens)
        positions = np.arange(self.length, new_length, dtype=np.int64)
        step_inputs = {
            "input_ids": np.array([tokens], np.int64),
            "attention_mask": np.ones((1, new_length), np.int64),
            "position_ids": positions[None],
            "cache_position": positions,
            "use_cache_branch": np.array([self._has_past]),
            "num_logits_to_keep": np.array(logit_rows, np.int64),
        }
        for name in step_inputs.keys() & graph.inputs.keys():
            binding.bind_cpu_input(name, step_inputs[name])
        for tensor, past in zip(graph.self_attention, self._past, strict=True):
            binding.bind_ortvalue_input(tensor.input_name, past)

        binding.clear_binding_outputs()
        binding.bind_output("logits")
        for tensor in graph.self_attention:
            binding.bind_output(tensor.output_name)
        # Once it is given cross-attention KV, the graph puts out only placeholders for it, which must not replace it.
        if not self.cross_kv:
            for tensor in graph.cross_attention:
                binding.bind_output(tensor.output_name)
        with runtime_errors():
            graph.session.run_with_iobinding(binding)

        # These arrays share the outputs' memory and keep it alive. The values from `get_outputs` would not.
        logits, *kv = (output.numpy() for output in binding.get_outputs())
        self_kv = kv[: len(graph.self_attention)]
        cross_kv = kv[len(graph.self_attention) :]
        if any(array.shape[2] != new_length for array in self_kv):
            raise Unavailable("The graph does not keep the KV of all its tokens.")
        self._past = [_ort_value(array) for array in self_kv]
        self.length = new_length
        if cross_kv:
            self.cross_kv = cross_kv
            self._bind_cross_kv(cross_kv)
        last_logits: Floats = logits[0, -logit_rows:].astype(np.float32)
        return last_logits

    def _bind_cross_kv(self, arrays: Sequence[Array]) -> None:
        self._bound_cross_kv = [_ort_value(array) for array in arrays]  # these too must stay alive while bound
        for tensor, value in zip(self._graph.cross_attention, self._bound_cross_kv, strict=True):
            self._binding.bind_ortvalue_input(tensor.input_name, value)


def _ort_value(array: Array) -> Any:
    """Wraps an array for ONNX Runtime. The wrapper shares the array's memory, and keeps it alive."""
    return ort.OrtValue.ortvalue_from_numpy(array)
