"""RMS normalization."""

from preheat.backends.embedded.layers.loader import Loader
from preheat.devices.base import AnyTensor, Norm


class RMSNorm:
    """Normalizes each row. Before a linear layer it is faster to pass it as that layer's `norm` than to call it."""

    def __init__(self, loader: Loader, name: str, width: int, epsilon: float) -> None:
        self._device = loader.device
        self.weights = Norm(loader.device.vector(loader.tensor(f"{name}.weight", width)), epsilon)

    def __call__(self, x: AnyTensor) -> AnyTensor:
        return self._device.rms_norm(x, self.weights)
