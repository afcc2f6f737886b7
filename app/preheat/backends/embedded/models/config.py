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

    @classmethod
    def read(cls, config: Mapping[str, Any]) -> Self:
        """Validates config.json's contents, or stops start-up with the name of the first key that is wrong."""
        text_config = {**cls.defaults, **_text_half(config)}
        try:
            return cls.model_validate(cls._with_one_spelling(text_config))
        except ValidationError as error:
            problem = error.errors()[0]
            key = ".".join(map(str, problem["loc"])).replace("rope_parameters", _rope_key(text_config))
            if problem["type"] == "missing":
                raise StartupError(f"config.json has no {key}.") from None
            subject = f"{key} = {problem['input']!r}" if key else "its set of options"
            raise StartupError(f"In config.json, {subject} is not implemented: {problem['msg']}.") from None

    @classmethod
    def _with_one_spelling(cls, config: dict[str, Any]) -> dict[str, Any]:
        """Returns the config with those keys rewritten that versions of transformers spell in different ways."""
        return config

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

    @property
    def context(self) -> int:
        """A sequence may have at most this many tokens."""
        return self.max_position_embeddings

    @abstractmethod
    def layer_spec(self, layer: int) -> LayerSpec:
        """Describes what one layer keeps for a sequence."""

    @property
    @abstractmethod
    def norm_epsilon(self) -> float:
        """All the model's RMS norms use this epsilon. Families keep it under different keys."""


class OneRopeConfig(DecoderConfig, frozen=True):
    """The config of a family whose attention layers all have the same heads and the same RoPE."""

    has_partial_rope: ClassVar[bool] = False
    """Only a family that sets this can leave a part of each head unturned."""

    rope_parameters: Rope

    @classmethod
    def _with_one_spelling(cls, config: dict[str, Any]) -> dict[str, Any]:
        rope = config.get(_rope_key(config)) or {}
        if isinstance(rope, dict):
            # transformers 4 leaves some of RoPE's keys at the top level.
            rope = {key: config[key] for key in ("rope_theta", "partial_rotary_factor") if config.get(key)} | rope
            if "yarn" in (rope.get("rope_type"), rope.get("type")):
                # Without a factor, YaRN would do nothing, so None has the config refused.
                rope = {"original_max_position_embeddings": config["max_position_embeddings"], "factor": None} | rope
        return config | {"rope_parameters": rope}

    @model_validator(mode="after")
    def _rope_is_implemented(self) -> Self:
        factor = self.rope_parameters.partial_rotary_factor
        if factor != 1 and not self.has_partial_rope:
            raise ValueError(f"this family has no partial_rotary_factor = {factor}")
        return self

    @property
    def context(self) -> int:
        """YaRN stretches the context, and those who turn it on are told to leave max_position_embeddings as it is."""
        rope = self.rope_parameters
        stretched = int(rope.original_max_position_embeddings * rope.factor) if rope.rope_type == "yarn" else 0
        return max(self.max_position_embeddings, stretched)

    def attention_spec(self, window: int | None = None) -> AttentionSpec:
        """Describes an attention layer with this config's heads and RoPE.

        YaRN's factor on the scores is part of the scale, unless the family has partial RoPE and applies it itself.
        """
        shape = self.shape
        rope = self.rope_parameters
        scale = shape.head_size**-0.5 * (1 if self.has_partial_rope else rope.score_factor)
        return AttentionSpec(shape.heads, shape.kv_heads, shape.head_size, scale, window, rope)


def _text_half(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns the language model's part of a multimodal checkpoint's config, or else the config itself."""
    text_config = config.get("text_config")
    if not isinstance(text_config, dict):
        return config
    return text_config | {"tie_word_embeddings": True} if config.get("tie_word_embeddings") else text_config


def _rope_key(config: Mapping[str, Any]) -> str:
    """Returns the key of RoPE's parameters, which transformers 4 calls `rope_scaling`."""
    return "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
