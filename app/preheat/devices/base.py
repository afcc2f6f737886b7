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

from preheat.devices.batch import Batch, PendingOutput
from preheat.devices.batch import Floats as Floats
from preheat.kv_spec import CacheSpec

MAX_BIASES = 1024
"""A device takes a `SamplingStep` that biases at most this many tokens."""
NO_TOKEN = 0xFFFFFFFF
"""Sampling gives this in place of a token when the logits are not finite."""

Bytes = NDArray[np.uint8]
Weights = NDArray[Any]
"""Weights come as their file stores them: in bfloat16, float16 or float32."""

Activation = Literal["silu"]
PendingRead = Callable[[], list[Floats]]
"""Calling it, once, waits for the device and returns the tensors that were asked for."""

# These are a device's own handles, which a model passes around but never looks into.
Tensor = TypeVar("Tensor")  # activations of the shape [rows, width]
Matrix = TypeVar("Matrix")  # a linear layer's weights and bias, or an embedding table
Vector = TypeVar("Vector")  # small float32 weights, such as a norm's gain


class Norm(NamedTuple, Generic[Vector]):
    """The weights of an RMS norm: `x / sqrt(mean(x * x) + epsilon) * gain`."""

    gain: Vector
    epsilon: float


class Step(ABC, Generic[Tensor, Matrix, Vector]):
    """One batch's pass through a model. It ends when the store begins its next step.

    `layer` is always an index into the store's `CacheSpec.layers`.
    """

    @abstractmethod
    def embed(self, table: Matrix) -> Tensor:
        """Returns the table's row for each of the batch's tokens."""

    @abstractmethod
    def attention(self, qkv: Tensor, layer: int, head_norm: Norm[Vector] | None = None) -> Tensor:
        """Applies RoPE, stores the new keys and values, and returns causal attention over each sequence's pages.

        Each row of `qkv` holds a token's query heads, then its key heads, then its value heads. `head_norm` is applied
        to each query and key head before RoPE; its gain has the shape [2, head_size], for queries and for keys.
        """

    @abstractmethod
    def short_conv(self, inputs: Tensor, layer: int, taps: Vector) -> Tensor:
        """Returns a gated causal convolution over each channel, and advances each sequence's rolling buffer.

        Each row of `inputs` holds `before`, `after` and `signal`, and the result is `after * conv(before * signal)`.
        `taps` has the shape [taps + 1, width]: the oldest token's weights come first, and the bias last.
        """

    @abstractmethod
    def select_rows(self, x: Tensor) -> Tensor:
        """Returns the batch's `logit_rows` of a tensor that has a row for each token."""


class KVStore(ABC, Generic[Tensor, Matrix, Vector]):
    """One model's fixed pool of KV pages, and the recurrent state of its running sequences.

    Keys and values are rounded to float16, however the device holds them.
    """

    pages: int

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
    def read_state(self, state_index: int) -> bytes:
        """Returns a sequence's recurrent state, layer by layer. The index is below the device's `max_sequences`."""

    @abstractmethod
    def write_state(self, state_index: int, state: bytes) -> None:
        """Sets a sequence's recurrent state to bytes that `read_state` gave, on this device or on any other."""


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


class Device(ABC, Generic[Tensor, Matrix, Vector]):
    """A processor and its memory. One thread owns it. Any operation raises `DeviceError` once the device is lost."""

    name: str
    max_batch_tokens: int
    max_sequences: int
    """A batch has at most this many chunks, and a store has recurrent state for this many sequences."""
    weight_bytes: int
    """One weight takes this many bytes on the device."""
    kv_element_bytes: int
    """One element of a key or value takes this many bytes in a store."""
    warm_up_batches: Sequence[tuple[int, int]] = ((1, 2),)
    """Once batches of these sizes have run, no batch is slow to start. Each is (sequences, tokens in each)."""

    @abstractmethod
    def room_for_pages(self, parameters: int) -> int | None:
        """Returns the bytes that are left for pages beside so many more weights, or None if the device cannot tell."""

    @abstractmethod
    def matrix(self, weights: Weights, bias: Weights | None = None, *, gated: bool = False) -> Matrix:
        """Loads a linear layer or an embedding table of the shape [outputs, inputs].

        The outputs of a `gated` layer are those of a gate followed by as many of an up projection.
        """

    @abstractmethod
    def vector(self, weights: Weights) -> Vector: ...

    @abstractmethod
    def store(self, spec: CacheSpec, pages: int) -> KVStore[Tensor, Matrix, Vector]:
        """Allocates a store of at most so many pages.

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
    def rms_norm(self, x: Tensor, norm: Norm[Vector]) -> Tensor: ...

    @abstractmethod
    def add(self, left: Tensor, right: Tensor) -> Tensor:
        """Adds two tensors of one shape, element by element."""

    @abstractmethod
    def multiply(self, left: Tensor, right: Tensor) -> Tensor:
        """Multiplies two tensors of one shape, element by element."""

    @abstractmethod
    def upload(self, rows: Floats) -> Tensor:
        """Copies at most `max_batch_tokens` rows from the host."""

    @abstractmethod
    def start_download(self, *tensors: Tensor) -> PendingRead:
        """Starts all the work that is queued, and after it a copy of these tensors to the host."""

    def download(self, *tensors: Tensor) -> list[Floats]:
        """Waits for all the work that is queued, and returns these tensors."""
        return self.start_download(*tensors)()


AnyDevice = Device[Any, Any, Any]
AnyStore = KVStore[Any, Any, Any]
AnyStep = Step[Any, Any, Any]
AnyTensor: TypeAlias = Any
"""This is a tensor of whichever device a model runs on."""
