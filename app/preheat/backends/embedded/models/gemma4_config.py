"""The config.json of Gemma 4, whose sliding and global layers differ in their heads and their RoPE."""

from typing import ClassVar, Literal, Self

from pydantic import BaseModel, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from preheat.backends.embedded.models.config import DecoderConfig
from preheat.kv_spec import AttentionSpec
from preheat.rope import Rope

_GLOBAL_LAYER_INTERVAL = 6


class LayerOverrides(BaseModel, frozen=True, extra="forbid"):
    """These keys may differ from the config's own in one layer."""

    head_dim: PositiveInt | None = None
    num_key_value_heads: PositiveInt | None = None


class Ropes(BaseModel, frozen=True):
    """Each type of layer has its own RoPE."""

    sliding_attention: Rope = Rope()
    full_attention: Rope = Rope(rope_type="proportional", partial_rotary_factor=0.25, rope_theta=1e6)

    @model_validator(mode="after")
    def _are_implemented(self) -> Self:
        for rope in (self.sliding_attention, self.full_attention):
            if rope.partial_rotary_factor != 1 and rope.rope_type != "proportional":
                raise ValueError("only proportional RoPE may have a partial_rotary_factor")
        return self


class Gemma4Config(DecoderConfig, frozen=True):
    defaults: ClassVar = {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "sliding_window": 512,
        "hidden_size_per_layer_input": 256,
        "tie_word_embeddings": True,
    }

    rms_norm_eps: PositiveFloat = 1e-6
    attention_bias: bool = False
    sliding_window: PositiveInt
    layer_types: list[Literal["sliding_attention", "full_attention"]] | None = None
    rope_parameters: Ropes = Ropes()
    final_logit_softcapping: PositiveFloat | None = None
    attention_k_eq_v: bool = False
    """If set, a global layer's values come from its keys' projection."""
    # Google's checkpoints give the global layers' heads in the first two of these, and transformers writes the third.
    global_head_dim: PositiveInt = 512
    num_global_key_value_heads: PositiveInt | None = None
    per_layer_config: dict[int, LayerOverrides] | None = None
    # Only the models for small devices use these.
    hidden_size_per_layer_input: NonNegativeInt | None = None
    vocab_size_per_layer_input: PositiveInt = 262144
    num_kv_shared_layers: NonNegativeInt = 0
    use_double_wide_mlp: bool = False
    # Only one value of each of these options is implemented. Bidirectional attention for images leaves text causal.
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    enable_moe_block: Literal[False] = False
    use_bidirectional_attention: Literal["vision"] | None = None

    @model_validator(mode="after")
    def _layers_agree(self) -> Self:
        if self.layer_types is not None and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError("layer_types must have num_hidden_layers entries")
        kinds_with_kv = {self.slides(layer) for layer in range(self._first_shared_layer)}
        for layer in range(self.num_hidden_layers):
            if self.slides(layer) not in kinds_with_kv:
                raise ValueError("num_kv_shared_layers must leave a layer of each type with KV of its own")
            spec = self.attention_spec(layer)
            if spec.heads % spec.kv_heads:
                raise ValueError("num_attention_heads must be a multiple of every layer's KV heads")
        if self.hidden_size_per_layer_input and self.vocab_size_per_layer_input < self.vocab_size:
            raise ValueError("vocab_size_per_layer_input must not be below vocab_size")
        return self

    @property
    def norm_epsilon(self) -> float:
        return self.rms_norm_eps

    @property
    def _first_shared_layer(self) -> int:
        return self.num_hidden_layers - self.num_kv_shared_layers

    def slides(self, layer: int) -> bool:
        """Says whether a layer has a sliding window. The last one is global, whatever `layer_types` says."""
        if layer == self.num_hidden_layers - 1:
            return False
        if self.layer_types is None:
            return (layer + 1) % _GLOBAL_LAYER_INTERVAL != 0
        return self.layer_types[layer] == "sliding_attention"

    def kv_layer(self, layer: int) -> int:
        """Returns the layer to whose KV this one attends: itself, or else the last one of its type that has any."""
        if layer < self._first_shared_layer:
            return layer
        return max(other for other in range(self._first_shared_layer) if self.slides(other) == self.slides(layer))

    def mlp_width(self, layer: int) -> int:
        is_double = self.use_double_wide_mlp and layer >= self._first_shared_layer
        return 2 * self.intermediate_size if is_double else self.intermediate_size

    def attention_spec(self, layer: int) -> AttentionSpec:
        """Describes a layer's attention. Its scores are not divided by anything: the queries' gain scales them."""
        slides = self.slides(layer)
        overrides = LayerOverrides()
        if self.per_layer_config is not None:
            overrides = self.per_layer_config.get(layer, overrides)
        elif not slides:
            kv_heads = self.num_global_key_value_heads if self.attention_k_eq_v else None
            overrides = LayerOverrides(head_dim=self.global_head_dim, num_key_value_heads=kv_heads)
        rope = self.rope_parameters.sliding_attention if slides else self.rope_parameters.full_attention
        return AttentionSpec(
            self.shape.heads,
            overrides.num_key_value_heads or self.shape.kv_heads,
            overrides.head_dim or self.shape.head_size,
            scale=rope.score_factor,
            window=self.sliding_window if slides else None,
            rope=rope,
            keeps_only_window=slides,
        )

    def layer_spec(self, layer: int) -> AttentionSpec | None:
        return self.attention_spec(layer) if layer < self._first_shared_layer else None


class Gemma4UnifiedConfig(Gemma4Config, frozen=True):
    """This Gemma 4 takes images and sound with no encoder. Its text half differs only in these defaults."""

    defaults: ClassVar = {
        **Gemma4Config.defaults,
        "max_position_embeddings": 262144,
        "sliding_window": 1024,
        "hidden_size_per_layer_input": 0,
    }
