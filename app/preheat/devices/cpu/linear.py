"""Linear layers and norms on the CPU."""

import math
from dataclasses import dataclass

import numpy as np

from preheat.devices.base import Activation, Floats


@dataclass(frozen=True)
class CpuMatrix:
    """A linear layer, widened to float32. A gated one has the gate's outputs first, and then the up projection's."""

    weights: Floats
    bias: Floats | None
    gated: bool

    @property
    def result_width(self) -> int:
        return len(self.weights) // 2 if self.gated else len(self.weights)

    def result_columns(self, x: Floats, columns: slice, activation: Activation | None) -> Floats:
        """Computes only some columns of the layer's result, so that threads can share the work."""
        result = self._project(x, columns)
        if activation:
            result = _ACTIVATIONS[activation](result)
        if self.gated:
            result *= self._project(x, slice(columns.start + self.result_width, columns.stop + self.result_width))
        return result

    def _project(self, x: Floats, outputs: slice) -> Floats:
        result = x @ self.weights[outputs].T
        if self.bias is not None:
            result += self.bias[outputs]
        return result


def sigmoid(x: Floats) -> Floats:
    result: Floats = np.negative(x)
    with np.errstate(over="ignore"):  # The reciprocal of infinity is 0, which is the sigmoid's limit.
        np.exp(result, out=result)
    result += 1
    np.reciprocal(result, out=result)
    return result


def silu(x: Floats) -> Floats:
    result = sigmoid(x)
    result *= x
    return result


def _gelu_tanh(x: Floats) -> Floats:
    return x * sigmoid(_GELU_SLOPE * x * (1 + _GELU_CURVE * x * x))


_GELU_SLOPE = np.float32(2 * math.sqrt(2 / math.pi))
_GELU_CURVE = np.float32(0.044715)
_ACTIVATIONS = {"silu": silu, "gelu_tanh": _gelu_tanh, "sigmoid": sigmoid}


def rms_norm(x: Floats, gain: Floats, epsilon: float) -> Floats:
    """Normalizes along the last axis."""
    result: Floats = x * (np.vecdot(x, x)[..., None] / x.shape[-1] + epsilon) ** -0.5
    result *= gain
    return result
