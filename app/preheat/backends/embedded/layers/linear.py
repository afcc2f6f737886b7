"""Linear layers, and the gated MLP that is made of two of them."""

from collections.abc import Mapping

import numpy as np

from preheat.backends.embedded.layers.loader import Loader
from preheat.backends.embedded.layers.norm import RMSNorm
from preheat.devices.base import Activation, AnyTensor, Weights


class Linear:
    """One matrix product, made of one or more of a checkpoint's linear layers that read the same input."""

    def __init__(
        self, loader: Loader, inputs: int, outputs: Mapping[str, int], *, bias: bool = False, gated: bool = False
    ) -> None:
        """`outputs` gives the name and the width of each layer, in the order in which their results are laid out."""
        weights = _stack([loader.tensor(f"{name}.weight", width, inputs) for name, width in outputs.items()])
        biases = None
        if bias:
            biases = _stack([loader.tensor(f"{name}.bias", width) for name, width in outputs.items()])
        self._device = loader.device
        self.matrix = loader.device.matrix(weights, biases, gated=gated)

    def __call__(
        self,
        x: AnyTensor,
        *,
        norm: RMSNorm | None = None,
        activation: Activation | None = None,
        residual: AnyTensor | None = None,
    ) -> AnyTensor:
        """Returns `residual + activation(linear(norm(x)))`, fused as far as the device can."""
        return self._device.linear(x, self.matrix, norm.weights if norm else None, activation, residual)


class GatedMLP:
    """Computes `down(activation(gate(x)) * up(x))`. With SiLU, this is SwiGLU."""

    def __init__(
        self,
        loader: Loader,
        width: int,
        inner_width: int,
        *,
        names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
        bias: bool = False,
        activation: Activation = "silu",
    ) -> None:
        gate, up, down = names
        self._gate_and_up = Linear(loader, width, {gate: inner_width, up: inner_width}, bias=bias, gated=True)
        self._down = Linear(loader, inner_width, {down: width}, bias=bias)
        self._activation = activation

    def __call__(self, x: AnyTensor, *, norm: RMSNorm | None = None, residual: AnyTensor | None = None) -> AnyTensor:
        return self._down(self._gate_and_up(x, norm=norm, activation=self._activation), residual=residual)


def _stack(parts: list[Weights]) -> Weights:
    """Joins weights along their outputs, in float32 if their types differ."""
    if len(parts) == 1:
        return parts[0]
    if len({part.dtype for part in parts}) > 1:
        parts = [part.astype(np.float32) for part in parts]
    return np.concatenate(parts)
