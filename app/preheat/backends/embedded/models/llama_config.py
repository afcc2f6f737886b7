"""The config.json of Llama and its close relatives."""

from typing import ClassVar, Literal, Self

from pydantic import PositiveFloat, PositiveInt, model_validator

from preheat.backends.embedded.models.config import DecoderConfig


class LlamaConfig(DecoderConfig, frozen=True):
    defaults: ClassVar = {
        "llama": {"max_position_embeddings": 2048},
        "mistral": {"max_position_embeddings": 131072, "sliding_window": 4096, "num_key_value_heads": 8},
        "qwen2": {"max_position_embeddings": 32768, "sliding_window": 4096},
        "qwen3": {"max_position_embeddings": 32768, "sliding_window": 4096, "head_dim": 128},
    }

    rms_norm_eps: PositiveFloat = 1e-6
    attention_bias: bool = False
    mlp_bias: bool = False
    sliding_window: PositiveInt | None = None
    use_sliding_window: bool = False
    max_window_layers: int = 28
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None
    # Options of which only one value is implemented.
    hidden_act: Literal["silu", "swish"] = "silu"
    rope_interleaved: Literal[False] = False
    is_causal: Literal[True] = True

    @model_validator(mode="after")
    def _layers_agree(self) -> Self:
        if self.layer_types is not None and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError("layer_types must have num_hidden_layers entries")
        return self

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
