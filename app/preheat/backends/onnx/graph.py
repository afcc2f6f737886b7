"""A decoder's graph, and one sequence's way through it."""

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

_PAST = re.compile(r"past_key_values\.(\d+)\.(?:(decoder|encoder)\.)?(key|value)")
_DTYPES: dict[str, type[np.generic]] = {"tensor(float)": np.float32, "tensor(float16)": np.float16}
_FED = ("input_ids", "attention_mask", "position_ids", "cache_position", "use_cache_branch", "num_logits_to_keep")
_OF_THE_ENCODER = ("encoder_hidden_states", "encoder_attention_mask")


def open_session(path: Path) -> Any:
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # a server's threads need the cores too
    try:
        return ort.InferenceSession(str(path), options, ["CPUExecutionProvider"])
    except Exception as error:  # its classes have no common base
        raise StartupError(f"ONNX Runtime cannot load {path}: {error}") from error


@contextmanager
def runtime_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise Unavailable(f"ONNX Runtime failed: {error}") from error


class KVTensor(NamedTuple):
    """One layer's keys or values: [1, heads, tokens, size]."""

    past: str
    heads: int
    size: int
    dtype: type[np.generic]

    @property
    def present(self) -> str:
        return self.past.replace("past_key_values", "present")

    @property
    def token_bytes(self) -> int:
        return self.heads * self.size * np.dtype(self.dtype).itemsize

    def shaped(self, data: Array) -> Array:
        """From its bytes, in its own order."""
        return (
            np.ascontiguousarray(data).view(self.dtype).reshape(1, self.heads, data.size // self.token_bytes, self.size)
        )


def layout_of(planes: Sequence[KVTensor], dtype: str, tokens_in_a_row: float = 1) -> RowLayout:
    sizes = [int(np.ceil(plane.token_bytes * tokens_in_a_row)) for plane in planes]
    return RowLayout(dtype, tuple(zip(sizes[::2], sizes[1::2], strict=True)))


class Graph:
    """It reads the state's layout from the graph's inputs."""

    def __init__(self, path: Path) -> None:
        self.session = open_session(path)
        self.inputs = {own.name: own for own in self.session.get_inputs()}
        self.own: list[KVTensor] = []
        """Of self-attention, each layer's keys and then its values."""
        self.cross: list[KVTensor] = []
        self.continues = True
        """Whether it takes several tokens after a past. Some older exports mask those wrongly."""
        outputs = {own.name for own in self.session.get_outputs()}
        if unknown := [
            name for name in self.inputs if not _PAST.fullmatch(name) and name not in _FED + _OF_THE_ENCODER
        ]:
            raise StartupError(f"{path.name} has the input {unknown[0]}, which preheat does not know how to fill.")
        for found in sorted(filter(None, map(_PAST.fullmatch, self.inputs)), key=lambda own: (int(own[1]), own[3])):
            shape, dtype = self.inputs[found[0]].shape, _DTYPES.get(self.inputs[found[0]].type)
            if not (
                dtype and len(shape) == 4 and type(shape[1]) is type(shape[3]) is int and type(shape[2]) is not int
            ):
                raise StartupError(f"{found[0]} is {shape}, and preheat needs floats of [batch, heads, tokens, size].")
            (self.cross if found[2] == "encoder" else self.own).append(KVTensor(found[0], shape[1], shape[3], dtype))
        if not self.own or {"logits", *(plane.present for plane in self.own + self.cross)} - outputs:
            raise StartupError(
                f"{path.name} does not take past_key_values and give present. Export it with a task that ends in "
                "-with-past, and name the merged decoder."
            )


class DecodeSession:
    """Each step's `present` stays in ONNX Runtime's memory, and is bound as the next step's past."""

    def __init__(self, graph: Graph, encoded: Mapping[str, Array] | None = None, cross: Sequence[Array] = ()) -> None:
        """`encoded` has the encoder's inputs to the decoder. Without `cross`, the first step computes that."""
        self.length = 0
        self.cross = list(cross)
        self._graph = graph
        self._binding = graph.session.io_binding()
        self._fixed = {name: value for name, value in (encoded or {}).items() if name in graph.inputs}
        self._past = [_value(plane.shaped(np.empty(0, np.uint8))) for plane in graph.own]
        self._bind_cross(cross or [plane.shaped(np.empty(0, np.uint8)) for plane in graph.cross])
        for name, value in self._fixed.items():
            self._binding.bind_cpu_input(name, value)

    def feed(self, tokens: Sequence[int]) -> Floats:
        """Returns the logits after the last."""
        if len(tokens) > 1 and not self._graph.continues and (self.length or self.cross):
            return [self._step([token]) for token in tokens][-1]
        return self._step(tokens)

    def restore(self, rows: Rows) -> None:
        planes, ends = self._graph.own, np.cumsum([plane.token_bytes for plane in self._graph.own])
        by_plane = zip(planes, np.split(rows, ends[:-1], axis=1), strict=True)
        self._past = [
            _value(p.shaped(own.reshape(len(rows), p.heads, -1).swapaxes(0, 1).ravel())) for p, own in by_plane
        ]
        self.length = len(rows)

    def rows(self, tokens: slice) -> Rows:
        planes = [np.ascontiguousarray(own.numpy()[0, :, tokens].swapaxes(0, 1)) for own in self._past]
        return np.concatenate([plane.reshape(len(plane), -1).view(np.uint8) for plane in planes], axis=1)

    def _step(self, tokens: Sequence[int]) -> Floats:
        graph, binding, end = self._graph, self._binding, self.length + len(tokens)
        positions = np.arange(self.length, end, dtype=np.int64)
        fed = {
            "input_ids": np.array([tokens], np.int64),
            "attention_mask": np.ones((1, end), np.int64),
            "position_ids": positions[None],
            "cache_position": positions,
            "use_cache_branch": np.array([bool(self.length or self.cross)]),
            "num_logits_to_keep": np.array(1, np.int64),
        }
        for name in fed.keys() & graph.inputs.keys():
            binding.bind_cpu_input(name, fed[name])
        for plane, past in zip(graph.own, self._past, strict=True):
            binding.bind_ortvalue_input(plane.past, past)
        # On later steps the graph gives placeholders for cross-attention, which must not replace the real thing.
        wanted = graph.own + ([] if self.cross else graph.cross)
        binding.clear_binding_outputs()
        for name in ("logits", *(plane.present for plane in wanted)):
            binding.bind_output(name)
        with runtime_errors():
            graph.session.run_with_iobinding(binding)
        # These arrays share the outputs' memory and keep it alive, which what `get_outputs` returns does not.
        logits, *presents = (own.numpy() for own in binding.get_outputs())
        if any(own.shape[2] != end for own in presents[: len(graph.own)]):
            raise Unavailable("The graph does not keep the KV of all its tokens.")
        self._past, self.length = list(map(_value, presents[: len(graph.own)])), end
        if computed := presents[len(graph.own) :]:
            self.cross = computed
            self._bind_cross(computed)
        last: Floats = logits[0, -1].astype(np.float32)
        return last

    def _bind_cross(self, arrays: Sequence[Array]) -> None:
        self._bound_cross = list(map(_value, arrays))
        for plane, value in zip(self._graph.cross, self._bound_cross, strict=True):
            self._binding.bind_ortvalue_input(plane.past, value)


def _value(array: Array) -> Any:
    """It shares the array's memory, and keeps it alive."""
    return ort.OrtValue.ortvalue_from_numpy(array)
