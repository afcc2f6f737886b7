"""Qwen3.5: a hybrid model, in which three layers of four are Gated DeltaNet. It comes dense, and with experts."""

from typing import ClassVar, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from preheat.backends.embedded.layers import (
    Attention,
    DeltaNet,
    GatedMLP,
    Linear,
    Loader,
    MixtureOfExperts,
    Projection,
    RMSNorm,
    read_gain,
)
from preheat.backends.embedded.models.config import OneRopeConfig
from preheat.backends.embedded.models.decoder import Decoder
from preheat.backends.embedded.models.qwen3_moe import ExpertsConfig
from preheat.devices.base import AnyStep, AnyTensor, Routing
from preheat.kv_spec import AttentionSpec, DeltaNetSpec


class Qwen35Config(OneRopeConfig, frozen=True):
    defaults: ClassVar = {
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
    }
    has_partial_rope: ClassVar = True

    rms_norm_eps: PositiveFloat = 1e-6
    attention_bias: bool = False
    linear_conv_kernel_dim: int = Field(4, ge=2)  # This is the number of taps.
    linear_num_key_heads: PositiveInt = 16
    linear_num_value_heads: PositiveInt = 32
    linear_key_head_dim: PositiveInt = 128
    linear_value_head_dim: PositiveInt = 128
    layer_types: list[Literal["linear_attention", "full_attention"]] | None = None
    full_attention_interval: PositiveInt = 4
    # Only one value of each of these options is implemented.
    hidden_act: Literal["silu", "swish"] = "silu"
    attn_output_gate: Literal[True] = True

    @model_validator(mode="after")
    def _layers_agree(self) -> Self:
        if len(self.attends) != self.num_hidden_layers or not any(self.attends):
            raise ValueError("layer_types must have num_hidden_layers entries, and full attention among them")
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise ValueError("linear_num_value_heads must be a multiple of linear_num_key_heads")
        return self

    @property
    def norm_epsilon(self) -> float:
        return self.rms_norm_eps

    @property
    def attends(self) -> list[bool]:
        """For each layer, this is true if it has attention, and false if it has a DeltaNet."""
        if self.layer_types is not None:
            return [layer_type == "full_attention" for layer_type in self.layer_types]
        return [(layer + 1) % self.full_attention_interval == 0 for layer in range(self.num_hidden_layers)]

    def layer_spec(self, layer: int) -> AttentionSpec | DeltaNetSpec:
        if self.attends[layer]:
            return self.attention_spec()
        return DeltaNetSpec(
            self.linear_conv_kernel_dim,
            self.linear_num_key_heads,
            self.linear_num_value_heads,
            self.linear_key_head_dim,
            self.linear_value_head_dim,
        )


class Qwen35MoeConfig(Qwen35Config, ExpertsConfig, frozen=True):
    defaults: ClassVar = {**Qwen35Config.defaults, "num_key_value_heads": 2}

    intermediate_size: PositiveInt = Field(validation_alias="shared_expert_intermediate_size")
    """The shared expert is this wide inside."""


class GatedAttention:
    """Computes `attention(x) * sigmoid(gate(x))`.

    The checkpoint has each head's gate after its query, in one projection. With text alone, the three axes of its
    multimodal RoPE have equal positions, so that is plain RoPE over the first part of each head.
    """

    def __init__(self, loader: Loader, config: Qwen35Config, index: int, spec: AttentionSpec) -> None:
        def read(name: str, outputs: int) -> Projection:
            return Projection.read(loader, name, outputs, config.hidden_size, bias=config.attention_bias)

        rope = config.rope_parameters
        turning_pairs = rope.turning_pairs(spec.head_size)
        order = _pairs_half_a_head_apart(spec.head_size, turning_pairs)
        query_rows, gate_rows = np.arange(2 * spec.query_width).reshape(spec.heads, 2, -1).swapaxes(0, 1)
        key_rows = np.arange(spec.kv_width).reshape(spec.kv_heads, -1)
        queries_and_gates = read("q_proj", 2 * spec.query_width)
        projections = [
            queries_and_gates.select(query_rows[:, order].ravel()),
            read("k_proj", spec.kv_width).select(key_rows[:, order].ravel()),
            read("v_proj", spec.kv_width),
        ]
        query_gain = read_gain(loader, "q_norm", spec.head_size, zero_centered=True)
        query_gain[: 2 * turning_pairs] *= rope.score_factor
        key_gain = read_gain(loader, "k_norm", spec.head_size, zero_centered=True)

        self._device = loader.device
        gains = [query_gain[order], key_gain[order]]
        self._attention = Attention(loader.device, index, projections, gains, config.norm_epsilon)
        self._gate = Linear(loader.device, [queries_and_gates.select(gate_rows.ravel())])

    def __call__(self, x: AnyTensor, step: AnyStep, *, norm: RMSNorm) -> AnyTensor:
        attended = self._attention(x, step, norm=norm)
        return self._device.multiply(attended, self._gate(x, norm=norm, activation="sigmoid"))


def _pairs_half_a_head_apart(head_size: int, turning_pairs: int) -> NDArray[np.intp]:
    """Returns the order of a head's dimensions that puts each turning pair where a device expects it.

    The checkpoint pairs i with i + turning_pairs. Scores do not change when queries and keys are reordered alike.
    """
    turning, still = np.split(np.arange(head_size), [2 * turning_pairs])
    return np.concatenate([turning.reshape(2, -1), still.reshape(2, -1)], axis=1).ravel()


class Qwen35Layer:
    """Computes `x += output(mixer(norm(x)))`, and then `x += mlp(norm(x))`. The mixer is attention or a DeltaNet."""

    mixer: GatedAttention | DeltaNet

    def __init__(self, loader: Loader, config: Qwen35Config, index: int, mlp: GatedMLP | MixtureOfExperts) -> None:
        width = config.hidden_size
        epsilon = config.norm_epsilon
        spec = config.layer_spec(index)

        if isinstance(spec, AttentionSpec):
            self_attn = loader.under("self_attn")
            self.mixer = GatedAttention(self_attn, config, index, spec)
            self.output = Linear.load(self_attn, spec.query_width, {"o_proj": width}, bias=config.attention_bias)
        else:
            linear_attn = loader.under("linear_attn")
            self.mixer = DeltaNet(linear_attn, index, width, spec, epsilon)
            self.output = Linear.load(linear_attn, spec.value_width, {"out_proj": width})
        self.mixer_norm = RMSNorm.load(loader, "input_layernorm", width, epsilon, zero_centered=True)
        self.mlp_norm = RMSNorm.load(loader, "post_attention_layernorm", width, epsilon, zero_centered=True)
        self.mlp = mlp

    def forward(self, x: AnyTensor, step: AnyStep, *, is_last: bool) -> AnyTensor:
        mixed = self.mixer(x, step, norm=self.mixer_norm)
        if is_last:
            x, mixed = step.select_rows(x), step.select_rows(mixed)
        x = self.output(mixed, residual=x)
        return self.mlp(x, norm=self.mlp_norm, residual=x)


class Qwen35(Decoder[Qwen35Config]):
    config_class = Qwen35Config
    final_norm_is_zero_centered = True

    def load_layer(self, loader: Loader, index: int) -> Qwen35Layer:
        mlp = GatedMLP(loader.under("mlp"), self.config.hidden_size, self.config.intermediate_size)
        return Qwen35Layer(loader, self.config, index, mlp)


class Qwen35Moe(Decoder[Qwen35MoeConfig]):
    config_class = Qwen35MoeConfig
    final_norm_is_zero_centered = True

    def load_layer(self, loader: Loader, index: int) -> Qwen35Layer:
        config = self.config
        experts = MixtureOfExperts(
            loader.under("mlp"),
            config.hidden_size,
            config.moe_intermediate_size,
            config.num_experts,
            Routing(config.num_experts_per_tok, renormalizes=True),
            shared_width=config.intermediate_size,
        )
        return Qwen35Layer(loader, config, index, experts)
