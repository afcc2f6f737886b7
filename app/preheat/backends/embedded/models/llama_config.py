"""The config.json of Llama, which Mistral's and Qwen's extend."""

from typing import ClassVar, Literal, NamedTuple, Self

from pydantic import PositiveFloat, PositiveInt, model_validator

from preheat.backends.embedded.models.config import OneRopeConfig
from preheat.kv_spec import AttentionSpec


class Biases(NamedTuple):
    """Says which of a layer's projections have a bias."""

    qkv: bool = False
    output: bool = False
    mlp: bool = False


class LlamaConfig(OneRopeConfig, frozen=True):
    """A relative of Llama overrides `defaults`, `head_norms`, `biases` and `window` where it differs."""

    defaults: ClassVar = {"max_position_embeddings": 2048}
    head_norms: ClassVar[tuple[str, str] | None] = None
    """These are the names of the norms on each query head and each key head, if the family has them."""

    rms_norm_eps: PositiveFloat = 1e-6
    attention_bias: bool = False
    mlp_bias: bool = False
    sliding_window: PositiveInt | None = None
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None
    # Only one value of each of these options is implemented.
    hidden_act: Literal["silu", "swish"] = "silu"
    rope_interleaved: Literal[False] = False
    is_causal: Literal[True] = True

    @model_validator(mode="after")
    def _layers_agree(self) -> Self:
        if self.layer_types is not None and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError("layer_types must have num_hidden_layers entries")
        return self

    @property
    def norm_epsilon(self) -> float:
        return self.rms_norm_eps

    @property
    def biases(self) -> Biases:
        return Biases(qkv=self.attention_bias, output=self.attention_bias, mlp=self.mlp_bias)

    def window(self, layer: int) -> int | None:
        """Returns the size of a layer's sliding window, or None if it has none. Llama itself never has one."""
        return None

    def layer_spec(self, layer: int) -> AttentionSpec:
        return self.attention_spec(self.window(layer))
