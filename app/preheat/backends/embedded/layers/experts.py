"""A mixture of experts, which takes an MLP's place in a layer."""

from collections.abc import Sequence

from preheat.backends.embedded.layers.linear import GatedMLP, Linear
from preheat.backends.embedded.layers.loader import Loader
from preheat.backends.embedded.layers.norm import RMSNorm
from preheat.backends.embedded.layers.projection import Projection, join
from preheat.devices.base import AnyTensor, MatrixWeights, Routing
from preheat.errors import StartupError


class MixtureOfExperts:
    """Sends each row through the few gated MLPs that a router chooses, and through a shared one if there is any."""

    def __init__(
        self, loader: Loader, width: int, inner_width: int, count: int, routing: Routing, shared_width: int = 0
    ) -> None:
        self._device = loader.device
        self._routing = routing
        self._router = Linear.load(loader, width, {"gate": count}, role="control")

        experts = loader.under("experts")
        gate_and_up = experts.fused_experts("gate_up_proj", count, 2 * inner_width, width)
        down = experts.fused_experts("down_proj", count, width, inner_width)
        if gate_and_up is None or down is None:
            gate_and_up = _read_one_by_one(experts, count, ("gate_proj", "up_proj"), inner_width, width)
            down = _read_one_by_one(experts, count, ("down_proj",), width, inner_width)
        self._experts = loader.device.experts(gate_and_up, down, count)

        self._shared_expert = None
        if shared_width:
            self._shared_expert = GatedMLP(loader.under("shared_expert"), width, shared_width)
            self._shared_gate = Linear.load(loader, width, {"shared_expert_gate": 1}, role="control")

    def __call__(self, x: AnyTensor, *, norm: RMSNorm, residual: AnyTensor) -> AnyTensor:
        device = self._device
        x = norm(x)
        if self._shared_expert:
            shared = device.multiply(self._shared_expert(x), self._shared_gate(x, activation="sigmoid"))
            residual = device.add(residual, shared)
        return device.mix_experts(x, self._router(x), self._experts, self._routing, residual)


def _read_one_by_one(loader: Loader, count: int, names: Sequence[str], outputs: int, inputs: int) -> MatrixWeights:
    """Reads these layers of every expert, from a checkpoint that has a module for each, and stacks them."""
    parts = [Projection.read(loader, f"{index}.{name}", outputs, inputs) for index in range(count) for name in names]
    for part in parts:
        if part.input_order is not None:
            raise StartupError(
                f"{part.name} is quantized with activation ordering (desc_act), which is not implemented for experts. "
                "Name a checkpoint without it, or a GGUF of the model."
            )
    return join(parts).weights
