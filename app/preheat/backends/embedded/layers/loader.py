"""Gives a building block the weights under its name, and the device to put them on."""

from dataclasses import dataclass

from preheat.backends.embedded.weights import ModelWeights, StoredMatrix
from preheat.backends.embedded.weights import Role as Role
from preheat.devices.base import AnyDevice, MatrixWeights, Weights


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
        return self.weights.matrix(self.prefix + name, outputs, inputs, role)

    def has_matrix(self, name: str) -> bool:
        """Says whether the checkpoint has a linear layer or embedding of this name, in any format."""
        return self.weights.has_matrix(self.prefix + name)

    def fused_experts(self, name: str, count: int, outputs: int, inputs: int) -> MatrixWeights | None:
        """Returns the [count * outputs, inputs] weights of experts that share one tensor, or None if there is none."""
        return self.weights.fused_experts(self.prefix + name, count, outputs, inputs)
