"""Gives a building block the weights under its name, and the device to put them on."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from preheat.backends.embedded.weights import ModelWeights
from preheat.devices.base import AnyDevice, MatrixWeights, Weights

Role = Literal["layer", "vocabulary", "control"]
"""A matrix's role decides what --quantize makes of it.

An embedding table and the head are `vocabulary`, and never get fewer than 8 bits. A router or a recurrent layer's gates
are `control`: they are small, and their errors count for much, so they stay as they are.
"""


class StoredMatrix(NamedTuple):
    """The weights of one of a checkpoint's linear layers."""

    weights: MatrixWeights
    input_order: NDArray[np.intp] | None = None
    """If set, column i of the weights is for the input `input_order[i]`, as after GPTQ with activation ordering."""


@dataclass(frozen=True)
class Loader:
    """Reads the tensors whose names start with one prefix, such as `model.layers.3.mlp.`."""

    weights: ModelWeights
    device: AnyDevice
    prefix: str = ""

    def under(self, name: str) -> "Loader":
        """Returns a loader for the module of this name."""
        return Loader(self.weights, self.device, f"{self.prefix}{name}.")

    def tensor(self, name: str, *shape: int) -> Weights:
        """Returns a tensor, or stops start-up if it is missing or has another shape."""
        return self.weights.tensor(self.prefix + name, *shape)

    def matrix(self, name: str, outputs: int, inputs: int, role: Role = "layer") -> StoredMatrix:
        """Returns the weights of the linear layer or embedding of this name, packed if they are quantized."""
        return StoredMatrix(self.tensor(f"{name}.weight", outputs, inputs))

    def has_matrix(self, name: str) -> bool:
        """Says whether the checkpoint has a linear layer or embedding of this name, in any format."""
        return f"{self.prefix}{name}.weight" in self.weights

    def fused_experts(self, name: str, count: int, outputs: int, inputs: int) -> MatrixWeights | None:
        """Returns the [count * outputs, inputs] weights of experts that share one tensor, or None if there is none."""
        if self.prefix + name not in self.weights:
            return None
        return self.tensor(name, count, outputs, inputs).reshape(count * outputs, inputs)
