"""This is paged attention over the layout of CUDA's back ends: [block, head, token, key and value]."""

from itertools import pairwise

import torch
from vllm import _cpu_ops
from vllm.v1.attention.backend import MultipleOf
from vllm.v1.attention.backends import cpu_attn
from vllm.v1.kv_cache_interface import KVCacheLayout

_cpu_ops.cpu_attn_get_scheduler_metadata = lambda **_: None  # Only the native kernel reads it.


class TorchAttention(cpu_attn.CPUAttentionBackendImpl):
    def do_kv_cache_update(self, layer, key, value, kv_cache, slot_mapping):
        unpadded = (slot_mapping >= 0).nonzero()[:, 0]
        slots = slot_mapping[unpadded]
        block_size = kv_cache.shape[2]
        kv_cache[slots // block_size, :, slots % block_size] = torch.cat((key[unpadded], value[unpadded]), -1)

    def forward(self, layer, query, key, value, kv_cache, attn_metadata, output, *args, **kwargs):
        if attn_metadata is None:
            return output
        block_size = kv_cache.shape[2]
        spans = pairwise(attn_metadata.query_start_loc.tolist())
        sequences = zip(attn_metadata.block_table, attn_metadata.seq_lens.tolist(), spans, strict=False)
        for table, length, (start, stop) in sequences:
            blocks = kv_cache[table[: -(-length // block_size)]]
            keys, values = blocks.transpose(0, 1).flatten(1, 2)[None, :, :length].chunk(2, -1)
            distance = torch.arange(length - (stop - start), length)[:, None] - torch.arange(length)
            window = self.sliding_window if self.sliding_window > 0 else length
            is_visible = (distance >= 0) & (distance < window)
            queries = query[None, start:stop].transpose(1, 2)
            attended = torch.nn.functional.scaled_dot_product_attention(
                queries, keys, values, is_visible, scale=self.scale, enable_gqa=True
            )
            output[start:stop] = attended[0].transpose(0, 1)
        return output


class TorchAttentionBackend(cpu_attn.CPUAttentionBackend):
    @staticmethod
    def get_impl_cls():
        return TorchAttention

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec=None):
        return [MultipleOf(16)]

    @classmethod
    def get_supported_head_sizes(cls):
        """Returns no sizes, by which vLLM understands any."""
        return []

    @classmethod
    def supported_kv_cache_layouts(cls):
        return (KVCacheLayout.LBNHC, KVCacheLayout.LBHNC)
