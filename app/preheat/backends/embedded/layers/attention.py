"""Causal self-attention over the paged KV store."""

from collections.abc import Sequence
from typing import Self

import numpy as np

from preheat.backends.embedded.layers.linear import Linear
from preheat.backends.embedded.layers.loader import Loader
from preheat.backends.embedded.layers.norm import RMSNorm, read_gain
from preheat.backends.embedded.layers.projection import Projection
from preheat.devices.base import AnyDevice, AnyStep, AnyTensor, Floats, Norm
from preheat.kv_spec import AttentionSpec


class Attention:
    """Projects rows to queries, keys and values, and attends. The layer's output projection is left to the caller."""

    def __init__(
        self,
        device: AnyDevice,
        layer: int,
        projections: Sequence[Projection],
        head_gains: Sequence[Floats] = (),
        epsilon: float = 0.0,
    ) -> None:
        """The projections are those of the queries, keys and values, and so are the gains of the heads' norms, if any.

        A layer that has only the queries' projection attends to the KV of an earlier one, whose index `layer` then is.
        """
        self._layer = layer
        self._queries_only = len(projections) == 1
        self._qkv = Linear(device, projections)
        self._head_norm = Norm(device.vector(np.stack(head_gains)), epsilon) if head_gains else None

    @classmethod
    def load(
        cls,
        loader: Loader,
        layer: int,
        width: int,
        spec: AttentionSpec,
        *,
        bias: bool = False,
        head_norms: tuple[str, str] | None = None,
        epsilon: float = 0.0,
    ) -> Self:
        """`head_norms` names the RMS norms of each query head and each key head (QK-norm), which use `epsilon`."""
        widths = {"q_proj": spec.query_width, "k_proj": spec.kv_width, "v_proj": spec.kv_width}
        projections = [Projection.read(loader, name, outputs, width, bias=bias) for name, outputs in widths.items()]
        gains = [read_gain(loader, name, spec.head_size) for name in head_norms or ()]
        return cls(loader.device, layer, projections, gains, epsilon)

    def __call__(self, x: AnyTensor, step: AnyStep, *, norm: RMSNorm | None = None) -> AnyTensor:
        return step.attention(self._qkv(x, norm=norm), self._layer, self._head_norm, queries_only=self._queries_only)
