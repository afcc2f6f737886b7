"""`build_greeting` reads from vLLM's configuration all that decides the bytes of a chunk, apart from the weights.

The settings are hashed into every namespace. So a change to them here orphans the snapshots that are stored.
"""

import json
from typing import Any

import vllm
from vllm.config import VllmConfig
from vllm.platforms import current_platform
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.kv_offload.base import OffloadingSpec

from .layout import Group
from .protocol import Greeting

_ROPE_TYPES_THAT_FOLLOW_THE_CONTEXT = ("longrope", "dynamic")


def build_greeting(config: VllmConfig, kv_cache_config: KVCacheConfig, spec: OffloadingSpec) -> Greeting:
    offloading = spec.config
    groups = [
        Group(group.group_id, group.tokens_per_block * spec.blocks_per_chunk, group.sliding_window_size_in_chunks)
        for group in offloading.groups
    ]
    hit_tokens = kv_cache_config.cache_hit_alignment_tokens
    parallel = offloading.parallel
    settings = {
        "version": vllm.__version__,
        "device": [current_platform.device_type, current_platform.get_device_capability()],
        "attention": config.attention_config.backend,
        "layout": [offloading.kv_cache_layout, offloading.canonical_layout, offloading.replicated_layout],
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
