"""LFM2: short, gated convolutions between attention layers."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, Literal, Self

import numpy as np
from pydantic import AliasChoices, Field, PositiveFloat, PositiveInt, model_validator

from preheat.backends.embedded.models.config import DecoderConfig
from preheat.backends.embedded.models.decoder import Decoder, Layer
from preheat.backends.embedded.weights import ModelWeights
from preheat.devices.base import AnyDevice, Attention, AttentionShape, Convolution, ConvolutionShape, Norm


class Lfm2Config(DecoderConfig, frozen=True):
    defaults: ClassVar = {"lfm2": {"max_position_embeddings": 128_000, "num_key_value_heads": 8, "rope_theta": 1e6}}

    intermediate_size: PositiveInt = Field(validation_alias=AliasChoices("block_ff_dim", "intermediate_size"))
    tie_word_embeddings: bool = Field(True, validation_alias=AliasChoices("tie_embedding", "tie_word_embeddings"))
    norm_eps: PositiveFloat = 1e-5
    conv_bias: bool = False
    conv_L_cache: int = Field(3, ge=2)
    block_auto_adjust_ff_dim: bool = True
    block_ffn_dim_multiplier: PositiveFloat | None = 1.0
    block_multiple_of: PositiveInt = 256
    full_attn_idxs: list[int] | None = None
    layer_types: list[Literal["conv", "full_attention"]] | None = None

    @model_validator(mode="after")
    def _layers_agree(self) -> Self:
        if len(self.attends) != self.num_hidden_layers or not any(self.attends):
            raise ValueError("layer_types must have num_hidden_layers entries, and attention among them")
        if self.hidden_size % 4:
            raise ValueError("hidden_size must be a multiple of 4")
        return self

    @property
    def attends(self) -> list[bool]:
        """For each layer."""
        if self.layer_types is not None:
            return [kind != "conv" for kind in self.layer_types]
        return [self.full_attn_idxs is None or at in self.full_attn_idxs for at in range(self.num_hidden_layers)]

    @property
    def inner_size(self) -> int:
        if not self.block_auto_adjust_ff_dim:
            return self.intermediate_size
        size = 2 * self.intermediate_size // 3
        if self.block_ffn_dim_multiplier is None:
            return size
        return -(-int(self.block_ffn_dim_multiplier * size) // self.block_multiple_of) * self.block_multiple_of

    @property
    def shape(self) -> AttentionShape:
        convolutions = ConvolutionShape(self.attends.count(False), self.hidden_size, self.conv_L_cache)
        return replace(
            super().shape, layers=sum(self.attends), convolutions=convolutions if convolutions.layers else None
        )


class Lfm2(Decoder):
    def __init__(self, config: Mapping[str, Any]) -> None:
        self._config = Lfm2Config.read(config)
        self._describe(self._config)

    def load(self, checkpoint: ModelWeights, device: AnyDevice) -> None:
        config, shape, stacked = self._config, self.shape, checkpoint.stacked
        width, inner = config.hidden_size, config.inner_size
        q_width, kv_width = shape.heads * shape.head_size, shape.kv_heads * shape.head_size

        def norm(name: str) -> Norm[Any]:
            return Norm(device.vector(checkpoint.tensor(f"{name}.weight", width)), config.norm_eps)

        def attention(name: str, number: int) -> tuple[Any, Attention[Any], Any]:
            qkv = {f"{name}.q_proj": q_width, f"{name}.k_proj": kv_width, f"{name}.v_proj": kv_width}
            gains = [checkpoint.tensor(f"{name}.{kind}_layernorm.weight", shape.head_size) for kind in "qk"]
            return (
                device.matrix(*stacked(qkv, width, False)),
                Attention(number, None, Norm(device.vector(np.stack(gains)), config.norm_eps)),
                device.matrix(*stacked({f"{name}.out_proj": width}, q_width, False)),
            )

        def convolution(name: str, number: int) -> tuple[Any, Convolution[Any], Any]:
            taps = checkpoint.tensor(f"{name}.conv.weight", width, 1, config.conv_L_cache)[:, 0].T
            bias = checkpoint.tensor(f"{name}.conv.bias", width) if config.conv_bias else np.zeros(width)
            return (
                device.matrix(*stacked({f"{name}.in_proj": 3 * width}, width, config.conv_bias)),
                Convolution(number, device.vector(np.vstack([own.astype(np.float32) for own in (taps, bias)]))),
                device.matrix(*stacked({f"{name}.out_proj": width}, width, config.conv_bias)),
            )

        def layer(index: int, attends: bool) -> Layer[Any, Any]:
            name, number = f"model.layers.{index}", config.attends[:index].count(attends)
            mlp = f"{name}.feed_forward"
            inputs, mixer, outputs = (
                attention(f"{name}.self_attn", number) if attends else convolution(f"{name}.conv", number)
            )
            return Layer(
                norm(f"{name}.operator_norm"),
                inputs,
                mixer,
                outputs,
                norm(f"{name}.ffn_norm"),
                device.gated_matrix(*stacked({f"{mlp}.w1": inner, f"{mlp}.w3": inner}, width, False)),
                device.matrix(*stacked({f"{mlp}.w2": width}, inner, False)),
            )

        layers = [layer(*pair) for pair in enumerate(config.attends)]
        self._assemble(checkpoint, device, layers, norm("model.embedding_norm"))
