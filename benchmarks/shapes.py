"""Gives the config.json and the tensors of published models, under their makers' names, and of a tiny one of each."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Literal, NamedTuple

from benchmarks.random_text import GEMMA_MARKERS, QWEN_MARKERS, Markers
from preheat.backends.embedded.models.gemma4_config import Gemma4Config
from preheat.backends.embedded.models.qwen3_5 import Qwen35Config
from preheat.backends.embedded.models.qwen3_moe import Qwen3MoeConfig
from preheat.kv_spec import AttentionSpec
from tests.support.gguf_files import Qwen35Shape

Config = dict[str, Any]

TINY_VOCABULARY = 50_000
# Attention scores have this deviation. If attention were even, all rows would grow alike and choose the same experts.
_SCORE_DEVIATION = 3.0
_OUTPUT_GAIN = 0.3  # A block adds so little to the residual stream that its size stays near 1 over all layers.
_GEMMA_OUTPUT_GAIN = 0.1  # Gemma norms what a block adds. With more, rounding errors grow from layer to layer.


class TensorSpec(NamedTuple):
    """One tensor of a 16-bit checkpoint, and the normal distribution of its random values."""

    shape: tuple[int, ...]
    deviation: float
    mean: float = 0.0
    role: Literal["linear", "head", "other"] = "other"
    """Makers quantize only the `linear` ones."""


Tensors = dict[str, TensorSpec]


class Checkpoint(NamedTuple):
    config: Config
    tensors: Tensors
    markers: Markers

    @property
    def vocabulary(self) -> int:
        return int(self.config.get("text_config", self.config)["vocab_size"])


def qwen35(shape: Qwen35Shape, vocabulary: int, layers: int | None) -> Checkpoint:
    layers = layers or shape.layers
    text_config = {
        "model_type": "qwen3_5_text",
        "num_hidden_layers": layers,
        "layer_types": ["full_attention" if shape.is_attention(n) else "linear_attention" for n in range(layers)],
        "hidden_size": shape.width,
        "intermediate_size": shape.inner,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "head_dim": shape.head_size,
        "linear_conv_kernel_dim": 4,
        "linear_num_key_heads": shape.key_heads,
        "linear_num_value_heads": shape.value_heads,
        "linear_key_head_dim": shape.state_size,
        "linear_value_head_dim": shape.state_size,
        "vocab_size": vocabulary,
        "max_position_embeddings": 262_144,
        "rms_norm_eps": 1e-6,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e7,
            "partial_rotary_factor": 0.25,
            "mrope_interleaved": True,
            "mrope_section": shape.settings["rope.dimension_sections"][:3],
        },
    }
    config = {"architectures": ["Qwen3_5ForConditionalGeneration"], "model_type": "qwen3_5", "text_config": text_config}
    parsed = Qwen35Config.read(config)
    width = shape.width

    # The gains of these norms are stored less one, but for the DeltaNet's own.
    def layer(index: int) -> Tensors:
        spec = parsed.layer_spec(index)
        tensors = _norms(width, 0, "input_layernorm", "post_attention_layernorm") | _mlp("mlp", width, shape.inner)
        if isinstance(spec, AttentionSpec):
            queries_and_gates = {"self_attn.q_proj.weight": _linear(2 * spec.query_width, width)}
            return tensors | _attention(spec, width, gain_offset=-1) | queries_and_gates
        gates = TensorSpec((spec.value_heads, width), width**-0.5)
        return tensors | {
            "linear_attn.in_proj_qkv.weight": _linear(spec.convolved_width, width),
            "linear_attn.in_proj_z.weight": _linear(spec.value_width, width),
            "linear_attn.in_proj_a.weight": gates,
            "linear_attn.in_proj_b.weight": gates,
            "linear_attn.conv1d.weight": TensorSpec((spec.convolved_width, 1, spec.taps), spec.taps**-0.5),
            "linear_attn.A_log": TensorSpec((spec.value_heads,), 1.5, mean=-3),  # Heads forget at very unlike rates.
            "linear_attn.dt_bias": TensorSpec((spec.value_heads,), 0.5),
            "linear_attn.out_proj.weight": _linear(width, spec.value_width, _OUTPUT_GAIN),
            **_norms(spec.value_size, 1, "linear_attn.norm"),
        }

    body = _layers(layers, layer) | _norms(width, 0, "norm") | _embedding(vocabulary, width)
    return Checkpoint(config, _under("model.language_model", body) | _head("lm_head", vocabulary, width), QWEN_MARKERS)


def qwen3_moe(sizes: Config, layers: int | None) -> Checkpoint:
    config = {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        **sizes,
        "num_hidden_layers": layers or sizes["num_hidden_layers"],
        "norm_topk_prob": True,
        "max_position_embeddings": 40_960,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e6,
    }
    parsed = Qwen3MoeConfig.read(config)
    width = parsed.hidden_size

    def layer(_index: int) -> Tensors:
        tensors = _norms(width, 1, "input_layernorm", "post_attention_layernorm")
        tensors |= _attention(parsed.attention_spec(), width)
        tensors["mlp.gate.weight"] = TensorSpec((parsed.num_experts, width), width**-0.5)
        for expert in range(parsed.num_experts):
            tensors |= _mlp(f"mlp.experts.{expert}", width, parsed.moe_intermediate_size)
        return tensors

    body = _layers(parsed.num_hidden_layers, layer) | _norms(width, 1, "norm") | _embedding(parsed.vocab_size, width)
    return Checkpoint(config, _under("model", body) | _head("lm_head", parsed.vocab_size, width), QWEN_MARKERS)


def gemma4(sizes: Config, layers: int | None) -> Checkpoint:
    layers = layers or sizes["num_hidden_layers"]
    text_config = {
        "model_type": "gemma4_text",
        **sizes,
        "num_hidden_layers": layers,
        "layer_types": ["sliding_attention" if (n + 1) % 6 else "full_attention" for n in range(layers)],
        "attention_k_eq_v": True,
        "hidden_size_per_layer_input": 0,
        "final_logit_softcapping": 30.0,
        "max_position_embeddings": 262_144,
        "rms_norm_eps": 1e-6,
        "rope_parameters": {
            "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        },
        "tie_word_embeddings": True,
    }
    config = {"architectures": ["Gemma4ForConditionalGeneration"], "model_type": "gemma4", "text_config": text_config}
    parsed = Gemma4Config.read(config)
    width = parsed.hidden_size

    def layer(index: int) -> Tensors:
        tensors = _attention(parsed.attention_spec(index), width) | _mlp("mlp", width, parsed.intermediate_size)
        if not parsed.slides(index):
            del tensors["self_attn.v_proj.weight"]
        tensors |= _norms(width, 1, "input_layernorm", "pre_feedforward_layernorm")
        tensors |= _norms(width, _GEMMA_OUTPUT_GAIN, "post_attention_layernorm", "post_feedforward_layernorm")
        return tensors | {"layer_scalar": TensorSpec((1,), 0.02, mean=1)}

    # The head is the embedding, so with gains of one sign a token would only ever be followed by itself.
    final_norm = {"norm.weight": TensorSpec((width,), 1.0)}
    body = _layers(layers, layer) | final_norm | _head("embed_tokens", parsed.vocab_size, width)
    return Checkpoint(config, _under("model.language_model", body), GEMMA_MARKERS)


def _linear(outputs: int, inputs: int, gain: float = 1.0) -> TensorSpec:
    return TensorSpec((outputs, inputs), gain * inputs**-0.5, role="linear")


def _norms(width: int, mean: float, *names: str) -> Tensors:
    return {f"{name}.weight": TensorSpec((width,), 0.05 * (abs(mean) or 1), mean) for name in names}


def _mlp(name: str, width: int, inner_width: int) -> Tensors:
    return {
        f"{name}.gate_proj.weight": _linear(inner_width, width),
        f"{name}.up_proj.weight": _linear(inner_width, width),
        f"{name}.down_proj.weight": _linear(width, inner_width, _OUTPUT_GAIN),
    }


def _attention(spec: AttentionSpec, width: int, gain_offset: float = 0) -> Tensors:
    query_gain = _SCORE_DEVIATION / (spec.score_scale * spec.head_size**0.5)
    return {
        "self_attn.q_proj.weight": _linear(spec.query_width, width),
        "self_attn.k_proj.weight": _linear(spec.kv_width, width),
        "self_attn.v_proj.weight": _linear(spec.kv_width, width),
        "self_attn.o_proj.weight": _linear(width, spec.query_width, _OUTPUT_GAIN),
        **_norms(spec.head_size, query_gain + gain_offset, "self_attn.q_norm"),
        **_norms(spec.head_size, 1 + gain_offset, "self_attn.k_norm"),
    }


def _embedding(vocabulary: int, width: int) -> Tensors:
    return {"embed_tokens.weight": TensorSpec((vocabulary, width), 1.0)}


def _head(name: str, vocabulary: int, width: int) -> Tensors:
    return {f"{name}.weight": TensorSpec((vocabulary, width), width**-0.5, role="head")}


def _layers(count: int, layer: Callable[[int], Tensors]) -> Tensors:
    return {f"layers.{index}.{name}": spec for index in range(count) for name, spec in layer(index).items()}


def _under(prefix: str, tensors: Tensors) -> Tensors:
    return {f"{prefix}.{name}": spec for name, spec in tensors.items()}


QWEN35_SHAPES = {
    "27b": (Qwen35Shape(64, 5120, 17408, 24, 4, 256, 16, 48, 128), 248_320),
    "tiny": (Qwen35Shape(4, 256, 512, 4, 2, 64, 2, 4, 64), TINY_VOCABULARY),
}
"""Each has its sizes and its vocabulary's, from which both a checkpoint and a GGUF are written."""

_QWEN3_30B_A3B = {
    "num_hidden_layers": 48,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "vocab_size": 151_936,
}
_GEMMA4_31B = {
    "num_hidden_layers": 60,
    "hidden_size": 5376,
    "intermediate_size": 21504,
    "num_attention_heads": 32,
    "num_key_value_heads": 16,
    "head_dim": 256,
    "num_global_key_value_heads": 4,
    "global_head_dim": 512,
    "sliding_window": 1024,
    "vocab_size": 262_144,
}
_TINY = {
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "vocab_size": TINY_VOCABULARY,
}
_TINY_EXPERTS = {"num_hidden_layers": 2, "num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
_TINY_GEMMA = {"num_hidden_layers": 6, "num_global_key_value_heads": 1, "global_head_dim": 128, "sliding_window": 64}

SHAPES: Mapping[str, Callable[[int | None], Checkpoint]] = {
    **{f"qwen3.5-{name}": partial(qwen35, *sizes) for name, sizes in QWEN35_SHAPES.items()},
    "qwen3-30b-a3b": partial(qwen3_moe, _QWEN3_30B_A3B),
    "qwen3-moe-tiny": partial(qwen3_moe, _TINY | _TINY_EXPERTS),
    "gemma4-31b": partial(gemma4, _GEMMA4_31B),
    "gemma4-tiny": partial(gemma4, _TINY | _TINY_GEMMA),
}
"""Each takes the number of its first layers to keep, or None for all."""
