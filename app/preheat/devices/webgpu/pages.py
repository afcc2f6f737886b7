"""The GPU buffers that hold KV pages, in the layout of shaders/include/pages.wgsl."""

from dataclasses import dataclass

from preheat.devices.uniform import UniformSpec
from preheat.devices.webgpu.arena import allocate_equal_slices
from preheat.devices.webgpu.context import BufferSlice, Context
from preheat.devices.webgpu.shaders import Constants
from preheat.kv_layout import PAGE_SIZE

_FLOAT16_BYTES = 2


@dataclass(frozen=True)
class Shard:
    """The two slices that hold some of one layer's KV heads, for every page."""

    layout: Constants
    """These are the parameters of include/pages.wgsl."""
    keys: BufferSlice
    values: BufferSlice


class PagedKV:
    """Allocates every attention layer's pages, in as few shards as the adapter's limit on a buffer allows."""

    def __init__(self, context: Context, shape: UniformSpec, max_pages: int) -> None:
        head_page_bytes = shape.head_size * PAGE_SIZE * _FLOAT16_BYTES
        self.pages = min(max_pages, context.binding_limit // head_page_bytes)
        head_bytes = head_page_bytes * self.pages
        self.heads_per_shard = max(
            heads
            for heads in range(1, shape.kv_heads + 1)
            if shape.kv_heads % heads == 0 and heads * head_bytes <= context.binding_limit
        )
        layouts = [
            {
                "HEAD_SIZE": shape.head_size,
                "KV_HEADS": self.heads_per_shard,
                "FIRST_KV_HEAD": first_head,
                "ALL_KV_HEADS": shape.kv_heads,
                "GROUP": shape.group_size,
            }
            for first_head in range(0, shape.kv_heads, self.heads_per_shard)
        ]
        slice_count = 2 * len(layouts) * len(shape.spec.attention_layers)
        slices = iter(allocate_equal_slices(context, slice_count, self.heads_per_shard * head_bytes))
        self.shards: dict[int, list[Shard]] = {}
        """These are each attention layer's shards, by the layer's index in the model."""
        for layer in shape.spec.attention_layers:
            self.shards[layer] = [Shard(layout, next(slices), next(slices)) for layout in layouts]
