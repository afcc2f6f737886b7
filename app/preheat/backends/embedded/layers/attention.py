"""Causal self-attention over the paged KV store."""

import numpy as np

from preheat.backends.embedded.layers.linear import Linear
from preheat.backends.embedded.layers.loader import Loader
from preheat.backends.embedded.layers.norm import RMSNorm
from preheat.devices.base import AnyStep, AnyTensor, Norm
from preheat.kv_spec import AttentionSpec


class Attention:
    """Projects rows to queries, keys and values, and attends. The layer's output projection is left to the caller."""

    def __init__(
        self,
        loader: Loader,
        layer: int,
        width: int,
        spec: AttentionSpec,
        *,
        bias: bool = False,
        head_norms: tuple[str, str] | None = None,
        epsilon: float = 0.0,
    ) -> None:
        """`head_norms` names the RMS norms of each query head and each key head (QK-norm), which use `epsilon`."""
        projections = {"q_proj": spec.query_width, "k_proj": spec.kv_width, "v_proj": spec.kv_width}
        self._layer = layer
        self._qkv = Linear(loader, width, projections, bias=bias)
        self._head_norm = None
        if head_norms:
            gains = [loader.tensor(f"{name}.weight", spec.head_size) for name in head_norms]
            self._head_norm = Norm(loader.device.vector(np.stack(gains)), epsilon)

    def __call__(self, x: AnyTensor, step: AnyStep, *, norm: RMSNorm | None = None) -> AnyTensor:
        return step.attention(self._qkv(x, norm=norm), self._layer, self._head_norm)
