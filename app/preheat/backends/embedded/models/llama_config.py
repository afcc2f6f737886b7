"""The config.json of Llama and its close relatives, as transformers 4 and 5 write it."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import BaseModel, PositiveFloat, PositiveInt, ValidationError, model_validator

from preheat.backends.embedded.models.rope import Rope
from preheat.devices.base import AttentionShape
from preheat.errors import StartupError

# What transformers assumes where a key is absent.
_DEFAULTS: dict[str, dict[str, int]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"max_position_embeddings": 131072, "sliding_window": 4096, "num_key_value_heads": 8},
    "qwen2": {"max_position_embeddings": 32768, "sliding_window": 4096},
    "qwen3": {"max_position_embeddings": 32768, "sliding_window": 4096, "head_dim": 128},
}


class LlamaConfig(BaseModel, frozen=True):
    model_type: str
    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    max_position_embeddings: PositiveInt
    rms_norm_eps: PositiveFloat = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    rope_parameters: Rope
    sliding_window: PositiveInt | None = None
    use_sliding_window: bool = False
    max_window_layers: int = 28
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None
    # Options of which only one value is implemented.
    hidden_act: Literal["silu", "swish"] = "silu"
    rope_interleaved: Literal[False] = False
    is_causal: Literal[True] = True
    quantization_config: None = None
    quantization: None = None

    @classmethod
    def read(cls, config: Mapping[str, Any]) -> Self:
        rope_key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
        rope = config.get(rope_key) or {}
        if isinstance(rope, dict):
            rope = {k: config[k] for k in ("rope_theta", "partial_rotary_factor") if config.get(k)} | rope
        try:
            return cls.model_validate({**_DEFAULTS[config["model_type"]], **config, "rope_parameters": rope})
        except ValidationError as error:
            problem = error.errors()[0]
            key = ".".join(map(str, problem["loc"])).replace("rope_parameters", rope_key)
            if problem["type"] == "missing":
                raise StartupError(f"config.json has no {key}.") from None
            subject = f"{key} = {problem['input']!r}" if key else "its set of options"
            raise StartupError(f"In config.json, {subject} is not implemented: {problem['msg']}.") from None

    @model_validator(mode="after")
    def _sizes_agree(self) -> Self:
        if self.shape.heads % self.shape.kv_heads:
            raise ValueError("num_attention_heads must be a multiple of num_key_value_heads")
        if self.shape.head_size % 2:
            raise ValueError("head_dim must be even")
        if self.layer_types is not None and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError("layer_types must have num_hidden_layers entries")
        return self

    @property
    def shape(self) -> AttentionShape:
        heads = self.num_attention_heads
        head_size = self.head_dim or self.hidden_size // heads
        return AttentionShape(self.num_hidden_layers, heads, self.num_key_value_heads or heads, head_size)

    @property
    def biases(self) -> set[str]:
        """Which of the projections qkv, output and mlp have one."""
        if self.model_type == "qwen2":
            return {"qkv"}
        attention = {"qkv", "output"} if self.attention_bias and self.model_type != "mistral" else set()
        return attention | ({"mlp"} if self.mlp_bias and self.model_type == "llama" else set())

    @property
    def has_head_norm(self) -> bool:
        return self.model_type == "qwen3"

    def window(self, layer: int) -> int | None:
        if self.model_type == "mistral":
            slides = self.layer_types is None or self.layer_types[layer] == "sliding_attention"
        elif self.model_type == "llama" or not self.use_sliding_window:
            slides = False
        elif self.layer_types is None:
            slides = layer >= self.max_window_layers
        else:
            slides = self.layer_types[layer] == "sliding_attention"
        return self.sliding_window if slides else None
