"""The operations from which a model is written once, to run on any device.

A `Device` holds weights, and has the operations that treat every row alike. Its `KVStore` holds one model's pages and
recurrent state. A `Step` is one batch's pass over that store, and has the operations that depend on the batch. A
`Launcher` takes whole batches through a model, in the way that is fastest on its device.

Every result is a value: no operation changes its inputs, and a tensor keeps its contents for as long as anything
refers to it. A tensor may have no rows. tests/devices/test_contract.py holds each device to this.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Generic, Literal, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from preheat.devices.batch import Batch, PendingOutput, ScoredToken, score_token
from preheat.devices.batch import Floats as Floats
from preheat.devices.quantized import QuantizedWeights
from preheat.kv_spec import CacheSpec

MAX_BIASES = 1024
"""A device takes a `SamplingStep` that biases at most this many tokens."""
NO_TOKEN = 0xFFFFFFFF
"""Sampling gives this in place of a token when the logits are not finite."""

Bytes = NDArray[np.uint8]
Weights = NDArray[Any]
"""Weights come as their file stores them: in bfloat16, float16 or float32."""
MatrixWeights = Weights | QuantizedWeights

Activation = Literal["silu", "gelu_tanh", "sigmoid"]
PendingRead = Callable[[], list[Floats]]
"""Calling it, once, waits for the device and returns the tensors that were asked for."""

# These are a device's own handles, which a model passes around but never looks into.
Tensor = TypeVar("Tensor")  # activations of the shape [rows, width]
Matrix = TypeVar("Matrix")  # a linear layer's weights and bias, or an embedding table
Vector = TypeVar("Vector")  # small float32 weights, such as a norm's gain
Experts = TypeVar("Experts")  # the gated MLPs of a mixture of experts


class Norm(NamedTuple, Generic[Vector]):
    """The weights of an RMS norm: `x / sqrt(mean(x * x) + epsilon) * gain`."""

    gain: Vector
    epsilon: float


class DeltaNetWeights(NamedTuple, Generic[Vector]):
    """The small weights of a Gated DeltaNet layer."""

    taps: Vector
    """These are the convolution's, in the shape [taps, convolved_width]. The oldest token's come first."""
    decay: Vector
    """This has the shape [2, value_heads]: each head's positive `rate`, and then its `bias`."""
    norm: Norm[Vector]
    """This is applied to each value head's result. Its gain has `value_size` elements."""


class Routing(NamedTuple):
    """Says how a row's router logits choose and weigh its experts."""

    top_k: int
    """The row goes to so many of the experts, those with the highest logits. Of equal ones, the first wins."""
    renormalizes: bool
    """The weights are a softmax: over the chosen experts if this is set, and else over all of them."""


class Step(ABC, Generic[Tensor, Matrix, Vector]):
    """One batch's pass through a model. It ends when the store begins its next step.

    `layer` is always an index into the store's `CacheSpec.layers`.
    """

    @abstractmethod
    def embed(self, table: Matrix) -> Tensor:
        """Returns the table's row for each of the batch's tokens."""

    @abstractmethod
    def attention(
        self, qkv: Tensor, layer: int, head_norm: Norm[Vector] | None = None, *, queries_only: bool = False
    ) -> Tensor:
        """Applies RoPE, stores the new keys and values, and returns causal attention over each sequence's pages.

        Each row of `qkv` holds a token's query heads, then its key heads, then its value heads. `head_norm` is applied
        to each query and key head before RoPE; its gain has the shape [2, head_size], for queries and for keys. If the
        gain has a third row, that is for the values, which are then normed too.

        With `queries_only`, the rows and the gain are only the queries', and nothing is stored. They attend to the KV
        that `layer` has, to which an earlier call in this step has added the batch's.
        """

    @abstractmethod
    def short_conv(self, inputs: Tensor, layer: int, taps: Vector) -> Tensor:
        """Returns a gated causal convolution over each channel, and advances each sequence's rolling buffer.

        Each row of `inputs` holds `before`, `after` and `signal`, and the result is `after * conv(before * signal)`.
        `taps` has the shape [taps + 1, width]: the oldest token's weights come first, and the bias last.
        """

    @abstractmethod
    def delta_net(self, inputs: Tensor, gates: Tensor, layer: int, weights: DeltaNetWeights[Vector]) -> Tensor:
        """Returns the result of a Gated DeltaNet layer, and advances each sequence's state.

        Each row of `inputs` holds a token's queries, keys and values, and then an output gate as wide as the values.
        Each row of `gates` holds `b` for every value head, and then `a`. Queries, keys and values go through a causal
        convolution over each channel, and SiLU. Then each value head does this with each token in turn:

            key = key / sqrt(sum(key * key) + 1e-6)
            query = query / sqrt(sum(query * query) + 1e-6) / sqrt(key_size)
            memory *= exp(-rate * softplus(a + bias))
            memory += outer(key, sigmoid(b) * (value - key @ memory))
            result = norm(query @ memory) * silu(output_gate)
        """

    @abstractmethod
    def select_rows(self, x: Tensor) -> Tensor:
        """Returns the batch's `logit_rows` of a tensor that has a row for each token."""


class KVStore(ABC, Generic[Tensor, Matrix, Vector]):
    """One model's fixed pool of KV pages, and of recurrent states.

    Keys and values are rounded to float16, however the device holds them.
    """

    pages: int
    states: int
    """The store has so many recurrent states, each for a running sequence or a checkpoint. They start as zeros."""
    windows: "KVStore[Tensor, Matrix, Vector] | None"
    """This has the pages of the spec's `windows`. Only move its pages: this store's steps compute its layers too."""

    @abstractmethod
    def begin_step(self, batch: Batch) -> Step[Tensor, Matrix, Vector]: ...

    @abstractmethod
    def copy_page(self, source: int, target: int) -> None: ...

    @abstractmethod
    def read_pages(self, pages: Sequence[int], widths: Sequence[int]) -> Callable[[], list[Bytes]]:
        """Captures the first `widths[i]` tokens of each page, as rows in the spec's `row_layout`.

        It returns a function that does the slow part of the copy. Any thread may call that function, once.
        """

    @abstractmethod
    def write_pages(self, pages: Sequence[int], rows: Sequence[Bytes]) -> None:
        """Fills pages with rows that `read_pages` gave, on this device or on any other."""

    @abstractmethod
    def zero_state(self, state_index: int) -> None: ...

    @abstractmethod
    def copy_state(self, source: int, target: int) -> None:
        """Copies one recurrent state over another, on the device. It does not wait for the copy."""

    @abstractmethod
    def read_state(self, state_index: int, start: int, stop: int) -> Callable[[], Bytes]:
        """Captures a range of a recurrent state's bytes, whose ends are multiples of 4.

        A state's bytes are each layer's tensors in turn, in little-endian float32. This returns a function that does
        the slow part of the copy. Any thread may call that function, once.
        """

    @abstractmethod
    def write_state(self, state_index: int, start: int, data: Bytes) -> None:
        """Sets a recurrent state from its byte `start` on, to what `read_state` gave on this device or on any other."""


class Stages(Protocol):
    """These are the parts of a model that a launcher runs. backends/embedded/models/base.py describes them."""

    def embed(self, step: "AnyStep") -> Any: ...

    def forward(self, x: Any, step: "AnyStep") -> Any: ...

    def logits(self, last_hidden_state: Any) -> Any: ...


class Launcher(ABC):
    """Runs one model on its store. It may replay the kernels of an earlier step in place of calling the model."""

    runs_ahead = False
    """If true, a step may be submitted before the last one's result is read, and may have a `pending_token` of it."""

    @abstractmethod
    def submit(self, batch: Batch) -> PendingOutput:
        """Starts a step, which samples the tokens too if the device can take all of the batch's `sampling_steps`.

        After `OutOfDeviceMemory` the step can be tried again, unless it may have advanced recurrent state.
        """

    @abstractmethod
    def submit_all_rows(self, batch: Batch) -> PendingRead:
        """Starts a step that runs only the layers. Its one result is the last hidden state of each of its tokens."""


class Device(ABC, Generic[Tensor, Matrix, Vector, Experts]):
    """A processor and its memory. One thread owns it. Any operation raises `DeviceError` once the device is lost."""

    name: str
    max_batch_tokens: int
    max_sequences: int
    """A batch has at most this many chunks."""
    weight_bytes: int
    """One weight that is not quantized takes this many bytes on the device."""
    keeps_weights_packed: bool
    """If this is false, quantized weights are widened when they are loaded, and then take as much room as others."""
    kv_element_bytes: int
    """One element of a key or value takes this many bytes in a store."""
    warm_up_batches: Sequence[tuple[int, int]] = ((1, 2),)
    """Once batches of these sizes have run, no batch is slow to start. Each is (sequences, tokens in each)."""

    @abstractmethod
    def room_for_pages(self, weight_bytes: int) -> int | None:
        """Returns the bytes left for pages beside so many more bytes of weights, or None if the device cannot tell."""

    def expect_weights(self, weight_bytes: int) -> None:
        """Learns about how much the model that is loaded next will take, which lets a device pack it closely."""

    @abstractmethod
    def matrix(self, weights: MatrixWeights, bias: Weights | None = None, *, gated: bool = False) -> Matrix:
        """Loads a linear layer or an embedding table of the shape [outputs, inputs].

        The outputs of a `gated` layer are those of a gate followed by as many of an up projection.
        """

    @abstractmethod
    def experts(self, gate_and_up: MatrixWeights, down: MatrixWeights, count: int) -> Experts:
        """Loads `count` gated MLPs. Both matrices have the first expert's outputs, then the second's, and so on.

        An expert's outputs in `gate_and_up` are those of its gate, followed by as many of its up projection.
        """

    @abstractmethod
    def vector(self, weights: Weights) -> Vector: ...

    @abstractmethod
    def store(
        self, spec: CacheSpec, pages: int, states: int = 0, window_pages: int = 0
    ) -> KVStore[Tensor, Matrix, Vector]:
        """Allocates a store of at most so many pages, recurrent states, and pages in its `windows`.

        It raises `OutOfDeviceMemory` if they do not fit, and `UnsupportedSpec` if the device cannot run such layers.
        """

    @abstractmethod
    def launcher(self, model: Stages, store: KVStore[Tensor, Matrix, Vector]) -> Launcher: ...

    def release_unused_memory(self) -> None:
        """Gives back the memory of whatever has been dropped, on a device that would otherwise keep it for later."""

    @abstractmethod
    def linear(
        self,
        x: Tensor,
        matrix: Matrix,
        norm: Norm[Vector] | None = None,
        activation: Activation | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        """Returns `residual + activation(matrix(norm(x)))`, leaving out whichever of the three is not given.

        For a gated matrix, the activation's place is taken by `activation(gate) * up`, which is half as wide.
        A device may fuse all of this into one kernel, so the options are faster than separate operations.
        """

    @abstractmethod
    def mix_experts(
        self, x: Tensor, router_logits: Tensor, experts: Experts, routing: Routing, residual: Tensor
    ) -> Tensor:
        """Returns `residual` plus the weighted sum of each row's experts, which compute `down(silu(gate(x)) * up(x))`.

        The device does the routing, with launches that depend only on the number of rows. Logits that are not finite
        spoil only their own row.
        """

    @abstractmethod
    def rms_norm(self, x: Tensor, norm: Norm[Vector]) -> Tensor: ...

    @abstractmethod
    def add(self, left: Tensor, right: Tensor) -> Tensor:
        """Adds two tensors of one shape, element by element."""

    @abstractmethod
    def multiply(self, left: Tensor, right: Tensor) -> Tensor:
        """Multiplies two tensors of one shape, element by element, or each row by the one column that `right` has."""

    @abstractmethod
    def scale(self, x: Tensor, factor: float) -> Tensor: ...

    @abstractmethod
    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        """Returns `cap * tanh(x / cap)`."""

    @abstractmethod
    def reorder_columns(self, x: Tensor, order: Vector) -> Tensor:
        """Returns a tensor whose column i is the column `order[i]` of `x`. The order is a permutation."""

    @abstractmethod
    def upload(self, rows: Floats) -> Tensor:
        """Copies at most `max_batch_tokens` rows from the host."""

    @abstractmethod
    def start_download(self, *tensors: Tensor) -> PendingRead:
        """Starts all the work that is queued, and after it a copy of these tensors to the host."""

    def download(self, *tensors: Tensor) -> list[Floats]:
        """Waits for all the work that is queued, and returns these tensors."""
        return self.start_download(*tensors)()

    def score(self, logits: Tensor, tokens: Sequence[int], vocabulary: int, top_count: int) -> list[ScoredToken]:
        """Returns each row's token with its logprob, and the likeliest tokens. Only `vocabulary` columns count."""
        [rows] = self.download(logits)
        return [score_token(row[:vocabulary], token, top_count) for row, token in zip(rows, tokens, strict=True)]


AnyDevice = Device[Any, Any, Any, Any]
AnyStore = KVStore[Any, Any, Any]
AnyStep = Step[Any, Any, Any]
AnyTensor: TypeAlias = Any
"""This is a tensor of whichever device a model runs on."""
