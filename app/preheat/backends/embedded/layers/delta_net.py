"""Gated DeltaNet, the recurrent layer of Qwen3.5."""

import numpy as np

from preheat.backends.embedded.layers.linear import Linear
from preheat.backends.embedded.layers.loader import Loader
from preheat.backends.embedded.layers.norm import RMSNorm
from preheat.devices.base import AnyStep, AnyTensor, DeltaNetWeights
from preheat.kv_spec import DeltaNetSpec


class DeltaNet:
    """Projects rows to the layer's inputs and gates, and runs it. The output projection is left to the caller."""

    def __init__(self, loader: Loader, layer: int, width: int, spec: DeltaNetSpec, epsilon: float) -> None:
        heads = spec.value_heads
        self._layer = layer
        # These are two products, since a quantized checkpoint usually has the gates in 16 bits.
        self._inputs = Linear.load(loader, width, {"in_proj_qkv": spec.convolved_width, "in_proj_z": spec.value_width})
        self._gates = Linear.load(loader, width, {"in_proj_b": heads, "in_proj_a": heads}, role="control")
        taps = loader.tensor("conv1d.weight", spec.convolved_width, 1, spec.taps)[:, 0].T
        rates = np.exp(loader.tensor("A_log", heads).astype(np.float32))
        biases = loader.tensor("dt_bias", heads).astype(np.float32)
        self._weights = DeltaNetWeights(
            loader.device.vector(np.ascontiguousarray(taps)),
            loader.device.vector(np.stack([rates, biases])),
            RMSNorm.load(loader, "norm", spec.value_size, epsilon).weights,
        )

    def __call__(self, x: AnyTensor, step: AnyStep, *, norm: RMSNorm | None = None) -> AnyTensor:
        return step.delta_net(self._inputs(x, norm=norm), self._gates(x, norm=norm), self._layer, self._weights)
