"""Mixtures of experts on the CPU."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from preheat.devices.base import Floats, Routing
from preheat.devices.cpu.linear import CpuMatrix


class CpuExpert(NamedTuple):
    """One expert's gated MLP, in float32."""

    gate_and_up: CpuMatrix
    down: Floats


def mix_experts(x: Floats, router_logits: Floats, experts: Sequence[CpuExpert], routing: Routing) -> Floats:
    """Returns the weighted sum of each row's experts. Each expert computes all its rows at once."""
    chosen = np.argsort(-router_logits, axis=1, kind="stable")[:, : routing.top_k]
    with np.errstate(invalid="ignore"):  # Logits that are not finite spoil their row.
        exponentials = np.exp(router_logits - router_logits.max(axis=1, keepdims=True))
    weights = np.take_along_axis(exponentials, chosen, axis=1)
    weights /= (weights if routing.renormalizes else exponentials).sum(axis=1, keepdims=True)

    result = np.zeros_like(x)
    for index in np.unique(chosen):
        gate_and_up, down = experts[index]
        rows, ranks = np.nonzero(chosen == index)
        inner = gate_and_up.result_columns(x[rows], slice(0, gate_and_up.result_width), "silu")
        result[rows] += (inner @ down.T) * weights[rows, ranks, None]
    return result
