"""The few operations that a model needs. A family is written once against them, and runs on any device."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

PAGE_SIZE = 16
MAX_SEQUENCES = 64
"""The most sequences in one step."""
MAX_BIASES = 1024
"""In a `SamplingStep`."""
NO_TOKEN = 0xFFFFFFFF
"""What is chosen from logits that are not finite."""

Floats = NDArray[np.float32]
Bytes = NDArray[np.uint8]
Weights = NDArray[Any]
"""As a checkpoint stores them: bfloat16, float16 or float32."""

# A device's own handles, opaque to the model: activations [rows, width], a linear layer, and small weights.
Tensor = TypeVar("Tensor")
Matrix = TypeVar("Matrix")
Vector = TypeVar("Vector")


@dataclass(frozen=True)
class ConvolutionShape:
    layers: int
    width: int
    taps: int

    @property
    def state_bytes(self) -> int:
        """Of one sequence's rolling buffers: [layers, taps - 1, width] float32."""
        return self.layers * (self.taps - 1) * self.width * 4


@dataclass(frozen=True)
class AttentionShape:
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    convolutions: ConvolutionShape | None = None
    """The layers between, in a hybrid model."""

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads

    @property
    def page_elements(self) -> int:
        return self.layers * 2 * self.kv_heads * self.head_size * PAGE_SIZE


@dataclass(frozen=True)
class Norm(Generic[Vector]):
    """An RMS norm."""

    gain: Vector
    epsilon: float


@dataclass(frozen=True)
class Attention(Generic[Vector]):
    layer: int
    window: int | None = None
    """How many keys a query sees, its own included."""
    head_norm: Norm[Vector] | None = None
    """Applied to each head before RoPE. Its gain is [2, head_size]: for queries, for keys."""


@dataclass(frozen=True)
class Convolution(Generic[Vector]):
    layer: int
    """Among the convolutions."""
    taps: Vector
    """[taps + 1, width]: for the oldest token first, and then the bias."""


class SamplingStep(NamedTuple):
    """How one token is chosen."""

    vocabulary: int
    temperature: float
    """0 takes the likeliest."""
    top_k: int
    """0 for all."""
    top_p: float
    min_p: float
    bias: Mapping[int, float]
    uniform: float
    """From 0 to below 1: how far through the tokens' summed weights the chosen one is."""


class ModelOutput(NamedTuple):
    """A row for each span that wanted logits."""

    activations: Sequence[Floats] = ()
    results: Sequence[Floats | int] = ()
    """Its logits; or its token, if the device has made its draw."""


class SequenceChunk(NamedTuple):
    """One sequence's new tokens. The KV of its first `start` tokens is in `pages` already."""

    tokens: Sequence[int]
    start: int
    pages: Sequence[int]
    wants_logits: bool
    draw: SamplingStep | None = None
    slot: int = 0
    """Of its rolling buffers, which are at `start`."""

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


@dataclass(frozen=True)
class Batch:
    """The spans of one step. Their tokens, laid end to end, are its rows."""

    spans: Sequence[SequenceChunk]
    frequencies: Floats
    """RoPE's angle per position, for each pair of dimensions."""
    meanwhile: Callable[[], None] = lambda: None
    """Called once, when the caller's thread is about to be of no use to it for a while."""

    @cached_property
    def tokens(self) -> list[int]:
        return [token for span in self.spans for token in span.tokens]

    @cached_property
    def positions(self) -> list[int]:
        return [position for span in self.spans for position in range(span.start, span.end)]

    @cached_property
    def slots(self) -> list[int]:
        return [
            span.pages[position // PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE
            for span in self.spans
            for position in range(span.start, span.end)
        ]

    @cached_property
    def rotations(self) -> Floats:
        """[rows, 2, head_size / 2]: cosines and sines. A GPU's own are too coarse at large angles."""
        angles = np.array(self.positions, np.float32)[:, None, None] * self.frequencies
        return np.concatenate([np.cos(angles), np.sin(angles)], axis=1)

    @cached_property
    def picks(self) -> list[int]:
        """The last row of each span that wants logits."""
        ends = accumulate(len(span.tokens) for span in self.spans)
        return [end - 1 for end, span in zip(ends, self.spans, strict=True) if span.wants_logits]

    @cached_property
    def draws(self) -> list[SamplingStep]:
        """One for each pick, or none."""
        draws = [span.draw for span in self.spans if span.wants_logits and span.draw]
        return draws if len(draws) == len(self.picks) else []


class Step(ABC, Generic[Tensor, Matrix, Vector]):
    """One batch on its way through a model. A result is valid until the same operation runs again."""

    def repeat(self) -> ModelOutput | None:
        """The whole step, if the store knows its operations from the last one. Else the model must run them."""
        return None

    @abstractmethod
    def embed(self, table: Matrix) -> Tensor: ...

    @abstractmethod
    def attend(self, qkv: Tensor, attention: Attention[Vector]) -> Tensor:
        """Rotate queries and keys, store keys and values, and attend over each sequence's pages."""

    @abstractmethod
    def convolve(self, inputs: Tensor, convolution: Convolution[Vector]) -> Tensor:
        """`after * convolution(before * signal)`, of those three side by side. It moves the rolling buffers on."""

    @abstractmethod
    def pick(self, x: Tensor) -> Tensor:
        """The rows that want logits."""

    @abstractmethod
    def finish(self, picked: tuple[Tensor, Tensor] | None) -> ModelOutput:
        """Wait for the step. It takes the picks' last activations and their logits, if there are any."""


class KVStore(ABC, Generic[Tensor, Matrix, Vector]):
    """A fixed pool of KV pages. Values are float16, however the device holds them."""

    pages: int

    @abstractmethod
    def step(self, batch: Batch) -> Step[Tensor, Matrix, Vector]: ...

    @abstractmethod
    def copy_page(self, source: int, target: int) -> None: ...

    @abstractmethod
    def read_pages(self, pages: Sequence[int], widths: Sequence[int]) -> Callable[[], list[Bytes]]:
        """Capture the first so many tokens of each page. Any thread may then call the result, once, for the slow
        part. Each page is [tokens, layers, 2, kv_heads, head_size] float16, a row a token.
        """

    @abstractmethod
    def write_pages(self, pages: Sequence[int], rows: Sequence[Bytes]) -> None:
        """The reverse of `read_pages`, from any device."""

    @abstractmethod
    def read_state(self, slot: int) -> bytes:
        """A running sequence's rolling buffers. There are `MAX_SEQUENCES` slots."""

    @abstractmethod
    def write_state(self, slot: int, state: bytes) -> None: ...


class Device(ABC, Generic[Tensor, Matrix, Vector]):
    """Owned by one thread. Any operation raises `DeviceError` once the device is lost."""

    name: str
    max_rows: int
    """The most tokens in one step."""
    kv_element_bytes: int
    warm_up_batches: Sequence[tuple[int, int]] = ((1, 2),)
    """(sequences, tokens in each) of batches after which no other is slow to start."""

    @abstractmethod
    def room_for_pages(self, parameters: int) -> int | None:
        """The bytes left for pages beside so many more weights, where the device can tell."""

    @abstractmethod
    def matrix(self, weights: Weights, bias: Weights | None = None) -> Matrix:
        """Load a linear layer, or an embedding table, of [outputs, inputs]."""

    @abstractmethod
    def gated_matrix(self, weights: Weights, bias: Weights | None = None) -> Matrix:
        """Load a layer that computes `silu(gate) * up`, from gate's outputs followed by up's."""

    @abstractmethod
    def vector(self, weights: Weights) -> Vector: ...

    @abstractmethod
    def store(self, shape: AttentionShape, pages: int) -> KVStore[Tensor, Matrix, Vector]:
        """Allocate at most so many pages, or raise `OutOfDeviceMemory`."""

    @abstractmethod
    def linear(self, x: Tensor, matrix: Matrix, norm: Norm[Vector]) -> Tensor:
        """`matrix(norm(x))`"""

    @abstractmethod
    def add_linear(self, residual: Tensor, x: Tensor, matrix: Matrix) -> None:
        """`residual += matrix(x)`"""

    @abstractmethod
    def upload(self, rows: Floats) -> Tensor:
        """Bring back rows that `Step.pick` once gave."""

    @abstractmethod
    def download(self, *tensors: Tensor) -> list[Floats]:
        """Wait for all work so far, and read these results."""


AnyDevice = Device[Any, Any, Any]
AnyStore = KVStore[Any, Any, Any]
