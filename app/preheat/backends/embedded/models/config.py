"""The keys that every family's config.json has, as transformers 4 and 5 write them."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, Self

from pydantic import BaseModel, PositiveInt, ValidationError, model_validator

from preheat.errors import StartupError
from preheat.kv_spec import AttentionSpec, LayerSpec
from preheat.rope import Rope


class Dimensions(NamedTuple):
    """A config's counts of layers and heads, with the values filled in that it may leave out."""

    layers: int
    heads: int
    kv_heads: int
    head_size: int


class DecoderConfig(BaseModel, frozen=True):
    """A validated config.json. A family's subclass adds its keys, and says what each layer keeps in the cache."""

    defaults: ClassVar[Mapping[str, float]]
    """For this family, transformers assumes these values where a key is absent."""

    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    max_position_embeddings: PositiveInt
    tie_word_embeddings: bool = False
    rope_parameters: Rope
    # Quantized checkpoints are refused.
    quantization_config: None = None
    quantization: None = None

    @classmethod
    def read(cls, config: Mapping[str, Any]) -> Self:
        """Validates config.json's contents, or stops start-up with the name of the first key that is wrong."""
        config = {**cls.defaults, **config}
        # transformers 4 writes `rope_scaling`, and leaves some of RoPE's keys at the top level.
        rope_key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
        rope = config.get(rope_key) or {}
        if isinstance(rope, dict):
            top_level = {key: config[key] for key in ("rope_theta", "partial_rotary_factor") if config.get(key)}
            rope = top_level | rope
        try:
            return cls.model_validate({**config, "rope_parameters": rope})
        except ValidationError as error:
            problem = error.errors()[0]
            key = ".".join(map(str, problem["loc"])).replace("rope_parameters", rope_key)
            if problem["type"] == "missing":
                raise StartupError(f"config.json has no {key}.") from None
            subject = f"{key} = {problem['input']!r}" if key else "its set of options"
            raise StartupError(f"In config.json, {subject} is not implemented: {problem['msg']}.") from None

    @model_validator(mode="after")
    def _heads_agree(self) -> Self:
        if self.shape.heads % self.shape.kv_heads:
            raise ValueError("num_attention_heads must be a multiple of num_key_value_heads")
        if self.shape.head_size % 2:
            raise ValueError("head_dim must be even")
        return self

    @property
    def shape(self) -> Dimensions:
        heads = self.num_attention_heads
        head_size = self.head_dim or self.hidden_size // heads
        return Dimensions(self.num_hidden_layers, heads, self.num_key_value_heads or heads, head_size)

    def attention_spec(self, window: int | None = None) -> AttentionSpec:
        """Describes an attention layer with this config's heads and RoPE."""
        shape = self.shape
        return AttentionSpec(shape.heads, shape.kv_heads, shape.head_size, window=window, rope=self.rope_parameters)

    @abstractmethod
    def layer_spec(self, layer: int) -> LayerSpec:
        """Describes what one layer keeps for a sequence."""

    @property
    @abstractmethod
    def norm_epsilon(self) -> float:
        """All the model's RMS norms use this epsilon. Families keep it under different keys."""
