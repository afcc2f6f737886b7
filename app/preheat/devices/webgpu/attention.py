"""Paged attention on the GPU.

A layer takes three stages. reshape_and_cache.wgsl rotates the queries and keys, and stores the new KV. Then
attention_prefill.wgsl and attention_decode.wgsl compute the tiles of the step's plan, each of which leaves a partial
softmax over some keys. attention_merge.wgsl joins those into each row's result.
"""

import math
from typing import NamedTuple

from preheat.devices.base import Norm
from preheat.devices.uniform import UniformSpec
from preheat.devices.webgpu.context import WORD_BYTES, Buffer, Context, Kernel
from preheat.devices.webgpu.linear import require_gain
from preheat.devices.webgpu.pages import PagedKV, Shard
from preheat.devices.webgpu.plan import Plan, Tiling
from preheat.devices.webgpu.tensors import GpuTensor, Scratch, ceil_div
from preheat.errors import DeviceError
from preheat.utils.units import MIB

_MAX_HEAD_SIZE = 512
_MAX_DIMENSIONS_PER_LANE = 16  # in attention_prefill.wgsl
_DIMENSIONS_PER_CACHE_WORKGROUP = 64 * 8  # reshape_and_cache.wgsl takes as many whole heads as fit in these.


def require_head_size(head_size: int) -> None:
    """Raises unless the kernels can compute heads of this size."""
    if head_size % 8 or head_size > _MAX_HEAD_SIZE:
        raise DeviceError(f"head_dim is {head_size}, and the GPU kernels need a multiple of 8, up to {_MAX_HEAD_SIZE}")


def prefill_tiling(head_size: int, binding_limit: int) -> Tiling:
    """Returns how attention_prefill.wgsl wants its work cut up."""
    full_grid = 8192 // _team_size(head_size)
    waves = 4 if binding_limit >= 256 * MIB else 1  # The partial results of each take up to 16 MiB of one buffer.
    return Tiling(queries=32, min_split_keys=128, full_grid=full_grid, balanced_grid=waves * full_grid)


def _team_size(head_size: int) -> int:
    """Returns how many lanes of attention_prefill.wgsl share a head's dimensions."""
    return next(lanes for lanes in (4, 8, 16, 32) if head_size <= lanes * _MAX_DIMENSIONS_PER_LANE)


class _Call(NamedTuple):
    """One use of an attention layer. It holds all that can differ between kernels, which are kept under it."""

    layer: int
    qkv: Buffer
    queries: Buffer
    result: Buffer
    head_norm: Norm[Buffer] | None
    queries_only: bool


class _ShardKernels(NamedTuple):
    cache: Kernel
    prefill: Kernel
    decode: Kernel


class _LayerKernels(NamedTuple):
    shards: list[_ShardKernels]
    merge: Kernel


class PagedAttention:
    """Launches the attention layers of one store."""

    def __init__(
        self, context: Context, scratch: Scratch, shape: UniformSpec, kv: PagedKV, plan: Buffer, max_splits: int
    ) -> None:
        """`max_splits` is the most KV splits that all the rows of one step can have together."""
        self._context = context
        self._scratch = scratch
        self._shape = shape
        self._kv = kv
        self._plan = plan
        self._partial = context.allocate(max_splits * shape.heads * shape.head_size * WORD_BYTES)
        self._softmax = context.allocate(max_splits * shape.heads * 2 * WORD_BYTES)
        self._result_width = shape.heads * shape.head_size
        self._qkv_width = (shape.heads + 2 * shape.kv_heads) * shape.head_size
        self._heads_per_cache_workgroup = _DIMENSIONS_PER_CACHE_WORKGROUP // shape.head_size
        self._kernels: dict[tuple[object, ...], _LayerKernels] = {}  # by the fields of a `_Call`

    def launch(
        self, qkv: GpuTensor, layer: int, head_norm: Norm[Buffer] | None, plan: Plan, *, queries_only: bool
    ) -> GpuTensor:
        qkv.require_shape(plan.rows, self._result_width if queries_only else self._qkv_width)
        queries = self._scratch.tensor(plan.rows, self._result_width)
        result = self._scratch.tensor(plan.rows, self._result_width)
        key = (layer, qkv.buffer, queries.buffer, result.buffer, head_norm, queries_only)
        kernels = self._kernels.get(key)
        if kernels is None:
            kernels = self._kernels[key] = self._bind(_Call(*key))

        launches = []
        heads = self._kv.heads_per_shard
        heads_per_group = self._shape.group_size + (0 if queries_only else 2)
        cache_workgroups = ceil_div(heads * heads_per_group, self._heads_per_cache_workgroup)
        for shard in kernels.shards:
            launches.append(shard.cache.over(cache_workgroups, plan.rows))
            if plan.prefill.tiles:
                launches.append(shard.prefill.over(plan.prefill.tiles, heads, plan.prefill.kv_splits))
            if plan.decode.tiles:
                launches.append(shard.decode.over(plan.decode.tiles, heads, plan.decode.kv_splits))
        self._context.enqueue(*launches, kernels.merge.over(self._shape.heads, plan.rows))
        return result

    def _bind(self, call: _Call) -> _LayerKernels:
        if call.head_norm and not self._norms_values(call):
            require_gain(call.head_norm, (1 if call.queries_only else 2) * self._shape.head_size)
        constants = {"HEADS": self._shape.heads, "HEAD_SIZE": self._shape.head_size}
        buffers = (self._plan, self._partial, self._softmax, call.result)
        shards = [self._bind_shard(call, shard) for shard in self._kv.shards[call.layer]]
        return _LayerKernels(shards, self._context.kernel("attention_merge", constants, *buffers))

    def _norms_values(self, call: _Call) -> bool:
        """Returns whether the call's gain has a third row."""
        if call.head_norm is None or call.queries_only:
            return False
        return bool(call.head_norm.gain.size == 3 * self._shape.head_size * WORD_BYTES)

    def _bind_shard(self, call: _Call, shard: Shard) -> _ShardKernels:
        spec = self._shape.spec.attention_layers[call.layer]
        norm = call.head_norm
        cache_constants = {
            **shard.layout,
            "HAS_KV": not call.queries_only,
            "NORMED": norm is not None,
            "NORMS_VALUES": self._norms_values(call),
            "EPSILON": norm.epsilon if norm else 0.0,
            "QUERY_SCALE": spec.score_scale * math.log2(math.e),
        }
        stored = () if call.queries_only else (shard.keys, shard.values)
        cache_buffers = (self._plan, call.qkv, norm.gain if norm else None, call.queries, *stored)

        team_size = _team_size(spec.head_size)
        decode_constants = {**shard.layout, "WINDOW": spec.window or 0}
        prefill_constants = {
            **decode_constants,
            "TEAM": team_size,
            "LANE_QUADS": ceil_div(spec.head_size, 4 * team_size),
        }
        buffers = (self._plan, call.queries, shard.keys, shard.values, self._partial, self._softmax)
        return _ShardKernels(
            self._context.kernel("reshape_and_cache", cache_constants, *cache_buffers),
            self._context.kernel("attention_prefill", prefill_constants, *buffers),
            self._context.kernel("attention_decode", decode_constants, *buffers),
        )
