"""Gives a building block the weights under its name, and the device to put them on."""

from dataclasses import dataclass

from preheat.backends.embedded.weights import ModelWeights
from preheat.devices.base import AnyDevice, Weights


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
