"""Linear layers and norms on the CPU."""

from dataclasses import dataclass

import numpy as np

from preheat.devices.base import Floats


@dataclass(frozen=True)
class CpuMatrix:
    weights: Floats
    bias: Floats | None
    gated: bool = False

    @property
    def width(self) -> int:
        return len(self.weights) // 2 if self.gated else len(self.weights)

    def columns(self, x: Floats, own: slice) -> Floats:
        """Some columns of the result."""
        y = self._outputs(x, own)
        if not self.gated:
            return y
        divisor = np.negative(y)
        with np.errstate(over="ignore"):  # silu's limit, 0, is what dividing by infinity gives
            np.exp(divisor, out=divisor)
        divisor += 1
        y /= divisor
        y *= self._outputs(x, slice(own.start + self.width, own.stop + self.width))
        return y

    def _outputs(self, x: Floats, own: slice) -> Floats:
        y = x @ self.weights[own].T
        if self.bias is not None:
            y += self.bias[own]
        return y


def rms_norm(x: Floats, gain: Floats, epsilon: float) -> Floats:
    result: Floats = x * (np.vecdot(x, x)[..., None] / x.shape[-1] + epsilon) ** -0.5
    result *= gain
    return result
