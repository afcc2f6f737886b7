"""Qwen: Llama's layers with biases on queries, keys and values (Qwen2), or with a norm on each head (Qwen3)."""

from typing import ClassVar

from preheat.backends.embedded.models.llama import Llama
from preheat.backends.embedded.models.llama_config import Biases, LlamaConfig


class Qwen2Config(LlamaConfig, frozen=True):
    defaults: ClassVar = {"max_position_embeddings": 32768, "sliding_window": 4096}

    use_sliding_window: bool = False
    max_window_layers: int = 28

    @property
    def biases(self) -> Biases:
        return Biases(qkv=True)

    def window(self, layer: int) -> int | None:
        """If windows are in use, the layers from `max_window_layers` on slide, unless `layer_types` says otherwise."""
        if not self.use_sliding_window:
            return None
        if self.layer_types is None:
            slides = layer >= self.max_window_layers
        else:
            slides = self.layer_types[layer] == "sliding_attention"
        return self.sliding_window if slides else None


class Qwen3Config(Qwen2Config, frozen=True):
    defaults: ClassVar = {**Qwen2Config.defaults, "head_dim": 128}
    head_norms: ClassVar = ("q_norm", "k_norm")

    @property
    def biases(self) -> Biases:
        return Biases(qkv=self.attention_bias, output=self.attention_bias)


class Qwen2(Llama):
    config_class = Qwen2Config


class Qwen3(Llama):
    config_class = Qwen3Config
