"""Mistral: Llama's layers with a sliding window, and never a bias."""

from typing import ClassVar

from preheat.backends.embedded.models.llama import Llama
from preheat.backends.embedded.models.llama_config import Biases, LlamaConfig


class MistralConfig(LlamaConfig, frozen=True):
    defaults: ClassVar = {"max_position_embeddings": 131072, "sliding_window": 4096, "num_key_value_heads": 8}

    @property
    def biases(self) -> Biases:
        return Biases()

    def window(self, layer: int) -> int | None:
        """Every layer slides, unless `layer_types` says otherwise."""
        slides = self.layer_types is None or self.layer_types[layer] == "sliding_attention"
        return self.sliding_window if slides else None


class Mistral(Llama):
    config_class = MistralConfig
