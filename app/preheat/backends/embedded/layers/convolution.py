"""The gated short convolution of hybrid models."""

import numpy as np

from preheat.backends.embedded.layers.linear import Linear
from preheat.backends.embedded.layers.loader import Loader
from preheat.backends.embedded.layers.norm import RMSNorm
from preheat.devices.base import AnyStep, AnyTensor


class ShortConv:
    """Projects rows to two gates and a signal, and convolves. The layer's output projection is left to the caller."""

    def __init__(self, loader: Loader, layer: int, width: int, taps: int, *, bias: bool = False) -> None:
        weights = loader.tensor("conv.weight", width, 1, taps)[:, 0].T.astype(np.float32)
        biases = loader.tensor("conv.bias", width) if bias else np.zeros(width)
        self._layer = layer
        self._input = Linear.load(loader, width, {"in_proj": 3 * width}, bias=bias)
        self._taps = loader.device.vector(np.vstack([weights, biases.astype(np.float32)]))

    def __call__(self, x: AnyTensor, step: AnyStep, *, norm: RMSNorm | None = None) -> AnyTensor:
        return step.short_conv(self._input(x, norm=norm), self._layer, self._taps)
