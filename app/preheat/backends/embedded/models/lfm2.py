"""LFM2: a hybrid model, in which most layers have a gated short convolution in place of attention."""

from typing import ClassVar, Literal, Self

from pydantic import AliasChoices, Field, PositiveFloat, PositiveInt, model_validator

from preheat.backends.embedded.layers import Attention, GatedMLP, Linear, Loader, RMSNorm, ShortConv
from preheat.backends.embedded.models.config import OneRopeConfig
from preheat.backends.embedded.models.decoder import Decoder
from preheat.devices.base import AnyStep, AnyTensor
from preheat.kv_spec import AttentionSpec, ConvolutionSpec


class Lfm2Config(OneRopeConfig, frozen=True):
    defaults: ClassVar = {"max_position_embeddings": 128_000, "num_key_value_heads": 8, "rope_theta": 1e6}

    intermediate_size: PositiveInt = Field(validation_alias=AliasChoices("block_ff_dim", "intermediate_size"))
    tie_word_embeddings: bool = Field(True, validation_alias=AliasChoices("tie_embedding", "tie_word_embeddings"))
    norm_eps: PositiveFloat = 1e-5
    conv_bias: bool = False
    conv_L_cache: int = Field(3, ge=2)  # This is the number of taps.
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
    def norm_epsilon(self) -> float:
        return self.norm_eps

    @property
    def attends(self) -> list[bool]:
        """For each layer, this is true if it has attention, and false if it has a convolution."""
        if self.layer_types is not None:
            return [layer_type != "conv" for layer_type in self.layer_types]
        return [self.full_attn_idxs is None or layer in self.full_attn_idxs for layer in range(self.num_hidden_layers)]

    @property
    def mlp_width(self) -> int:
        """The MLP is this wide inside. The config may ask for `intermediate_size` to be scaled and rounded up."""
        if not self.block_auto_adjust_ff_dim:
            return self.intermediate_size
        width = 2 * self.intermediate_size // 3
        if self.block_ffn_dim_multiplier is None:
            return width
        width = int(self.block_ffn_dim_multiplier * width)
        return width + -width % self.block_multiple_of

    def layer_spec(self, layer: int) -> AttentionSpec | ConvolutionSpec:
        if self.attends[layer]:
            return self.attention_spec()
        return ConvolutionSpec(self.conv_L_cache, self.hidden_size)


class Lfm2Layer:
    """Computes `x += output(mixer(norm(x)))`, and then `x += mlp(norm(x))`. The mixer attends or convolves."""

    mixer: Attention | ShortConv

    def __init__(self, loader: Loader, config: Lfm2Config, index: int) -> None:
        width = config.hidden_size
        epsilon = config.norm_epsilon
        spec = config.layer_spec(index)

        if isinstance(spec, AttentionSpec):
            self_attn = loader.under("self_attn")
            head_norms = ("q_layernorm", "k_layernorm")
            self.mixer = Attention.load(self_attn, index, width, spec, head_norms=head_norms, epsilon=epsilon)
            self.output = Linear.load(self_attn, spec.query_width, {"out_proj": width})
        else:
            conv = loader.under("conv")
            self.mixer = ShortConv(conv, index, width, config.conv_L_cache, bias=config.conv_bias)
            self.output = Linear.load(conv, width, {"out_proj": width}, bias=config.conv_bias)
        self.mixer_norm = RMSNorm.load(loader, "operator_norm", width, epsilon)
        self.mlp_norm = RMSNorm.load(loader, "ffn_norm", width, epsilon)
        self.mlp = GatedMLP(loader.under("feed_forward"), width, config.mlp_width, names=("w1", "w3", "w2"))

    def forward(self, x: AnyTensor, step: AnyStep, *, is_last: bool) -> AnyTensor:
        mixed = self.mixer(x, step, norm=self.mixer_norm)
        if is_last:
            x, mixed = step.select_rows(x), step.select_rows(mixed)
        x = self.output(mixed, residual=x)
        return self.mlp(x, norm=self.mlp_norm, residual=x)


class Lfm2(Decoder[Lfm2Config]):
    config_class = Lfm2Config
    final_norm_name = "embedding_norm"

    def load_layer(self, loader: Loader, index: int) -> Lfm2Layer:
        return Lfm2Layer(loader, self.config, index)
