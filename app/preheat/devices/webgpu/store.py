"""The GPU paged store, and the kernels that are bound to it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from preheat.devices.base import (
    MAX_SEQUENCES,
    PAGE_SIZE,
    Attention,
    AttentionShape,
    Batch,
    Bytes,
    KVStore,
)
from preheat.devices.webgpu.context import Buffer, Context, Kernel
from preheat.devices.webgpu.convolution import Convolver
from preheat.devices.webgpu.linear import GpuMatrix
from preheat.devices.webgpu.mover import PageMover, Shard
from preheat.devices.webgpu.plan import Planner, Tiling
from preheat.devices.webgpu.shaders import Constants
from preheat.devices.webgpu.step import GpuStep, Recording
from preheat.devices.webgpu.tensors import GpuTensor, Scratch
from preheat.errors import DeviceError

_MAX_HEAD_SIZE = 256


class _ShardKernels(NamedTuple):
    cache: Kernel
    wide: Kernel
    narrow: Kernel


class GpuStore(KVStore[GpuTensor, GpuMatrix, Buffer]):
    def __init__(self, context: Context, scratch: Scratch, shape: AttentionShape, pages: int, max_rows: int) -> None:
        if shape.head_size % 8 or shape.head_size > _MAX_HEAD_SIZE:
            raise DeviceError(
                f"head_dim is {shape.head_size}, and the GPU kernels need a multiple of 8, up to {_MAX_HEAD_SIZE}"
            )
        self.context = context
        self.scratch = scratch
        self.shape = shape
        head_bytes = shape.head_size * PAGE_SIZE * 2
        self.pages = min(pages, context.binding_limit // head_bytes)
        self.shard_heads = max(
            heads
            for heads in range(1, shape.kv_heads + 1)
            if shape.kv_heads % heads == 0 and heads * head_bytes * self.pages <= context.binding_limit
        )
        # attention_prefill.wgsl's lanes take up to 16 dimensions each, and its workgroups 32 queries.
        team = next(lanes for lanes in (4, 8, 16) if shape.head_size <= 16 * lanes)
        self._wide_shape = {"TEAM": team, "OWN": -(-shape.head_size // (4 * team))}
        self.planner = Planner(shape, Tiling(32, 128, 8192 // team), max_rows, self.pages)

        self.plan = context.allocate(self.planner.most_words * 4)
        self.tokens = context.allocate(MAX_SEQUENCES * 4)
        self._partial = context.allocate(self.planner.most_parts * shape.heads * shape.head_size * 4)
        self._softmax = context.allocate(self.planner.most_parts * shape.heads * 8)
        self._queries = scratch.tensor("queries", 0, shape.heads * shape.head_size)
        self.attended = scratch.tensor("attended", 0, shape.heads * shape.head_size)
        self.merge = context.kernel(
            "attention_merge",
            {"HEADS": shape.heads, "HEAD_SIZE": shape.head_size},
            *(self.plan, self._partial, self._softmax, self.attended.buffer),
        )

        size = self.shard_heads * head_bytes * self.pages
        self._layers = [
            [
                Shard(self._layout(first), context.allocate(size), context.allocate(size))
                for first in range(0, shape.kv_heads, self.shard_heads)
            ]
            for _ in range(shape.layers)
        ]
        self._mover = PageMover(context, shape, self._layers)
        self.convolver = Convolver(context, scratch, shape.convolutions, self.plan) if shape.convolutions else None
        self._attention: dict[int, list[_ShardKernels]] = {}
        self.recording: Recording | None = None
        self._simple: dict[tuple[str, Buffer], Kernel] = {}

    def step(self, batch: Batch) -> GpuStep:
        return GpuStep(self, batch)

    def copy_page(self, source: int, target: int) -> None:
        self._mover.copy(source, target)

    def read_pages(self, pages: Sequence[int], widths: Sequence[int]) -> Callable[[], list[Bytes]]:
        return self._mover.read(pages, widths)

    def write_pages(self, pages: Sequence[int], rows: Sequence[Bytes]) -> None:
        self._mover.write(pages, rows)

    def read_state(self, slot: int) -> bytes:
        assert self.convolver
        return self.convolver.read(slot)

    def write_state(self, slot: int, state: bytes) -> None:
        assert self.convolver
        self.convolver.write(slot, state)

    def planned(self, name: str, constants: Constants, source: Buffer, result: Buffer) -> Kernel:
        """A kernel that fills `result` from `source` as the plan says."""
        if (name, source) not in self._simple:
            self._simple[name, source] = self.context.kernel(name, constants, self.plan, source, result)
        return self._simple[name, source]

    def attention_kernels(self, qkv: GpuTensor, attention: Attention[Buffer]) -> list[_ShardKernels]:
        if attention.layer not in self._attention:
            shards = self._layers[attention.layer]
            self._attention[attention.layer] = [self._bind(shard, qkv, attention) for shard in shards]
        return self._attention[attention.layer]

    def _bind(self, shard: Shard, qkv: GpuTensor, attention: Attention[Buffer]) -> _ShardKernels:
        kernel, norm = self.context.kernel, attention.head_norm
        paged = (self._queries.buffer, shard.keys, shard.values)
        normed = {**shard.layout, "NORMED": norm is not None, "EPSILON": norm.epsilon if norm else 0.0}
        windowed = {**shard.layout, "WINDOW": attention.window or 0}
        buffers = (self.plan, *paged, self._partial, self._softmax)
        return _ShardKernels(
            kernel("reshape_and_cache", normed, self.plan, qkv.buffer, norm.gain if norm else qkv.buffer, *paged),
            kernel("attention_prefill", windowed | self._wide_shape, *buffers),
            kernel("attention_decode", windowed, *buffers),
        )

    def _layout(self, first_head: int) -> Constants:
        return {
            "HEAD_SIZE": self.shape.head_size,
            "KV_HEADS": self.shard_heads,
            "FIRST_KV_HEAD": first_head,
            "ALL_KV_HEADS": self.shape.kv_heads,
            "GROUP": self.shape.group,
        }
