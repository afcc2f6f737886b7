"""Linear layers, and the gated MLP that is made of two of them."""

from collections.abc import Mapping, Sequence
from typing import Self

from preheat.backends.embedded.layers.loader import Loader, Role
from preheat.backends.embedded.layers.norm import RMSNorm
from preheat.backends.embedded.layers.projection import Projection, join
from preheat.devices.base import Activation, AnyDevice, AnyTensor


class Linear:
    """One matrix product, made of one or more of a checkpoint's linear layers that read the same input."""

    def __init__(self, device: AnyDevice, parts: Sequence[Projection], *, gated: bool = False) -> None:
        joined = join(parts)
        self._device = device
        self._input_order = None if joined.input_order is None else device.vector(joined.input_order)
        self.matrix = device.matrix(joined.weights, joined.bias, gated=gated)

    @classmethod
    def load(
        cls,
        loader: Loader,
        inputs: int,
        outputs: Mapping[str, int],
        *,
        bias: bool = False,
        gated: bool = False,
        role: Role = "layer",
    ) -> Self:
        """`outputs` gives the name and the width of each layer, in the order in which their results are laid out."""
        parts = [Projection.read(loader, name, width, inputs, bias=bias, role=role) for name, width in outputs.items()]
        return cls(loader.device, parts, gated=gated)

    def __call__(
        self,
        x: AnyTensor,
        *,
        norm: RMSNorm | None = None,
        activation: Activation | None = None,
        residual: AnyTensor | None = None,
    ) -> AnyTensor:
        """Returns `residual + activation(linear(norm(x)))`, fused as far as the device can."""
        if self._input_order is not None:
            x = self._device.reorder_columns(norm(x) if norm else x, self._input_order)
            norm = None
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
        self._gate_and_up = Linear.load(loader, width, {gate: inner_width, up: inner_width}, bias=bias, gated=True)
        self._down = Linear.load(loader, inner_width, {down: width}, bias=bias)
        self._activation = activation

    def __call__(self, x: AnyTensor, *, norm: RMSNorm | None = None, residual: AnyTensor | None = None) -> AnyTensor:
        return self._down(self._gate_and_up(x, norm=norm, activation=self._activation), residual=residual)
