"""A checkpoint's linear layers on the host, where they can still be cut, reordered and joined."""

import logging
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from preheat.backends.embedded.layers.loader import Loader, Role
from preheat.devices.base import MatrixWeights, Weights
from preheat.devices.quantized import QuantizedWeights

logger = logging.getLogger(__name__)


class Projection(NamedTuple):
    """The weights and the bias of one linear layer."""

    name: str
    weights: MatrixWeights
    input_order: NDArray[np.intp] | None = None
    """If set, column i of the weights is for the input `input_order[i]`."""
    bias: Weights | None = None

    @classmethod
    def read(
        cls, loader: Loader, name: str, outputs: int, inputs: int, *, bias: bool = False, role: Role = "layer"
    ) -> Self:
        weights, input_order = loader.matrix(name, outputs, inputs, role)
        return cls(loader.prefix + name, weights, input_order, loader.tensor(f"{name}.bias", outputs) if bias else None)

    def select(self, outputs: slice | NDArray[np.intp]) -> Self:
        """Returns the layer that has only these outputs, in this order."""
        return self._replace(weights=self.weights[outputs], bias=None if self.bias is None else self.bias[outputs])

    def split_inputs(self, width: int) -> Iterator["Projection"]:
        """Yields the tables that lie side by side in an embedding, each so wide. They stay packed if they can."""
        starts = range(0, self.weights.shape[1], width)
        if isinstance(self.weights, QuantizedWeights):
            if self.input_order is None and self.weights.can_cut_inputs(width):
                yield from (Projection(self.name, self.weights.cut_inputs(start, width)) for start in starts)
                return
            logger.warning("%s cannot be cut between its groups of weights, so it is kept in 16 bits.", self.name)
        widened = self.widened()
        yield from (Projection(self.name, widened[:, start : start + width].copy()) for start in starts)

    def widened(self) -> Weights:
        """Returns the weights as plain numbers, with their columns in the inputs' order."""
        weights = self.weights.dequantized() if isinstance(self.weights, QuantizedWeights) else self.weights
        return weights if self.input_order is None else weights[:, np.argsort(self.input_order)]


def join(parts: Sequence[Projection]) -> Projection:
    """Returns one layer with the outputs of all these, which read the same input."""
    first = parts[0]
    if len(parts) == 1:
        return first
    biases = [part.bias for part in parts if part.bias is not None]
    bias = _stack(biases) if biases else None
    packed = [part.weights for part in parts if isinstance(part.weights, QuantizedWeights)]
    if len(packed) == len(parts) and all(_are_packed_alike(first, part) for part in parts):
        return Projection(first.name, QuantizedWeights.stack(packed), first.input_order, bias)
    if packed:
        logger.warning(
            "%s and the layers that are computed with it are not quantized alike, so they are kept in 16 bits.",
            first.name,
        )
    return Projection(first.name, _stack([part.widened() for part in parts]), None, bias)


def _are_packed_alike(left: Projection, right: Projection) -> bool:
    assert isinstance(left.weights, QuantizedWeights)
    assert isinstance(right.weights, QuantizedWeights)
    if left.weights.scheme != right.weights.scheme:
        return False
    if left.input_order is None or right.input_order is None:
        return left.input_order is right.input_order
    return np.array_equal(left.input_order, right.input_order)


def _stack(parts: list[Weights]) -> Weights:
    """Joins weights along their outputs, in float32 if their types differ."""
    if len({part.dtype for part in parts}) > 1:
        parts = [part.astype(np.float32) for part in parts]
    return np.concatenate(parts)
