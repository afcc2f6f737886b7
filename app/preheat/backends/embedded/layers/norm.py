"""RMS normalization."""

from typing import Self

import numpy as np

from preheat.backends.embedded.layers.loader import Loader
from preheat.devices.base import AnyDevice, AnyTensor, Floats, Norm


def read_gain(loader: Loader, name: str, width: int, *, zero_centered: bool = False) -> Floats:
    """Returns a norm's gain. A zero-centered norm stores how far that is from 1."""
    stored = loader.tensor(f"{name}.weight", width).astype(np.float32)
    return stored + 1 if zero_centered else stored


class RMSNorm:
    """Normalizes each row. Before a linear layer it is faster to pass it as that layer's `norm` than to call it."""

    def __init__(self, device: AnyDevice, gain: Floats, epsilon: float) -> None:
        self._device = device
        self.weights = Norm(device.vector(gain), epsilon)

    @classmethod
    def load(cls, loader: Loader, name: str, width: int, epsilon: float, *, zero_centered: bool = False) -> Self:
        return cls(loader.device, read_gain(loader, name, width, zero_centered=zero_centered), epsilon)

    def __call__(self, x: AnyTensor) -> AnyTensor:
        return self._device.rms_norm(x, self.weights)
