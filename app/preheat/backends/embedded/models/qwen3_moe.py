"""Qwen3 with experts: Qwen3's layers, with a mixture of experts in place of the MLP."""

from typing import ClassVar, Self

from pydantic import AliasChoices, BaseModel, Field, PositiveInt, model_validator

from preheat.backends.embedded.layers import Loader, MixtureOfExperts
from preheat.backends.embedded.models.decoder import Decoder
from preheat.backends.embedded.models.llama import LlamaLayer, load_mlp
from preheat.backends.embedded.models.qwen import Qwen3Config
from preheat.devices.base import Routing


class ExpertsConfig(BaseModel, frozen=True):
    """The keys that describe the experts of Qwen3 and Qwen3.5."""

    num_experts: PositiveInt = Field(validation_alias=AliasChoices("num_experts", "num_local_experts"))
    num_experts_per_tok: PositiveInt
    moe_intermediate_size: PositiveInt

    @model_validator(mode="after")
    def _experts_suffice(self) -> Self:
        if self.num_experts_per_tok > self.num_experts:
            raise ValueError("num_experts_per_tok must not be above num_experts")
        return self


class Qwen3MoeConfig(Qwen3Config, ExpertsConfig, frozen=True):
    defaults: ClassVar = {"max_position_embeddings": 32768, "sliding_window": 4096, "num_key_value_heads": 4}

    norm_topk_prob: bool = False
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: list[int] | None = None

    def window(self, layer: int) -> int | None:
        return self.sliding_window if self.use_sliding_window else None

    def has_experts(self, layer: int) -> bool:
        return layer not in (self.mlp_only_layers or ()) and (layer + 1) % self.decoder_sparse_step == 0


class Qwen3Moe(Decoder[Qwen3MoeConfig]):
    config_class = Qwen3MoeConfig

    def load_layer(self, loader: Loader, index: int) -> LlamaLayer:
        config = self.config
        if not config.has_experts(index):
            return LlamaLayer(loader, config, index, load_mlp(loader, config))
        routing = Routing(config.num_experts_per_tok, config.norm_topk_prob)
        experts = MixtureOfExperts(
            loader.under("mlp"), config.hidden_size, config.moe_intermediate_size, config.num_experts, routing
        )
        return LlamaLayer(loader, config, index, experts)
