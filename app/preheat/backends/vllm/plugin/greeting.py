"""`build_greeting` reads from vLLM's configuration all that decides the bytes of a chunk, apart from the weights.

The settings are hashed into every namespace. So a change to them here orphans the snapshots that are stored.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import vllm
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorHandshakeMetadata
from vllm.platforms import current_platform
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.kv_offload.base import CanonicalKVCaches, OffloadingSpec

from .layout import Extent, Group, merge_extents
from .protocol import Greeting

_ROPE_TYPES_THAT_FOLLOW_THE_CONTEXT = ("longrope", "dynamic")


@dataclass
class WorkerExtents(KVConnectorHandshakeMetadata):
    """For each group, these are the bytes of a slot that one worker fills."""

    by_group: list[list[Extent]]

    @classmethod
    def of(cls, spec: OffloadingSpec, kv_caches: CanonicalKVCaches) -> "WorkerExtents":
        """A slot has an area for each rank, with a page of each tensor in it. A layer fills the start of one page."""
        assert spec.blocks_per_chunk == 1
        assert not spec.config.canonical_layout
        area_start = 0 if spec.replicated_layout else spec.config.parallel.rank * spec.cpu_page_size_per_worker
        starts = list(accumulate((tensor.page_size_bytes for tensor in kv_caches.tensors), initial=area_start))
        return cls(
            [
                [(starts[layer.tensor_idx], starts[layer.tensor_idx] + layer.page_size_bytes) for layer in layers]
                for layers in kv_caches.group_data_refs
            ]
        )


def build_greeting(
    config: VllmConfig, kv_cache_config: KVCacheConfig, spec: OffloadingSpec, workers: Sequence[WorkerExtents]
) -> Greeting:
    offloading = spec.config
    groups = []
    for index, group in enumerate(offloading.groups):
        extents = merge_extents(extent for worker in workers for extent in worker.by_group[index])
        if len(workers) < offloading.parallel.world_size:  # With context parallelism, vLLM keeps only some answers.
            extents = [(0, spec.kv_bytes_per_chunk)]
        groups.append(Group(group.group_id, group.tokens_per_block, group.sliding_window_size_in_chunks, extents))
    hit_tokens = kv_cache_config.cache_hit_alignment_tokens
    parallel = offloading.parallel
    settings = {
        "version": vllm.__version__,
        "device": [current_platform.device_type, current_platform.get_device_capability()],
        "attention": config.attention_config.backend,
        "layout": [offloading.kv_cache_layout, offloading.replicated_layout],
        "ranks": [parallel.tp_size, parallel.pp_size, parallel.pcp_size, parallel.dcp_size],
        "chunks": [spec.kv_bytes_per_chunk, groups],
        "layers": [group.layer_names for group in offloading.groups],
        **_model_settings(config),
    }
    text = json.dumps(settings, sort_keys=True, default=str)
    context = config.model_config.max_model_len
    return Greeting(
        vllm.__version__, offloading.model.dtype, text, context, groups, spec.kv_bytes_per_chunk, hit_tokens
    )


def _model_settings(config: VllmConfig) -> dict[str, Any]:
    model = config.model_config
    cache = config.cache_config
    speculation = config.speculative_config
    rope = str(getattr(model.hf_text_config, "rope_parameters", None))
    follows_context = any(rope_type in rope for rope_type in _ROPE_TYPES_THAT_FOLLOW_THE_CONTEXT)
    return {
        "model": [model.architecture, model.dtype, model.quantization, model.hf_overrides, model.get_sliding_window()],
        "rope": [rope, model.max_model_len if follows_context else None],
        "state_dtypes": [cache.mamba_cache_dtype, cache.mamba_ssm_cache_dtype, cache.kv_cache_dtype_skip_layers],
        "random_weights": config.load_config.load_format == "dummy",
        "draft": [speculation.method, speculation.model] if speculation else None,
    }
