"""What every family's config.json has, as transformers 4 and 5 write it."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

from pydantic import BaseModel, PositiveInt, ValidationError, model_validator

from preheat.devices.base import AttentionShape
from preheat.errors import StartupError
from preheat.kv_spec import Rope


class DecoderConfig(BaseModel, frozen=True):
    defaults: ClassVar[Mapping[str, Mapping[str, float]]]
    """For each model_type: what transformers assumes where a key is absent."""

    model_type: str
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
    quantization_config: None = None
    quantization: None = None

    @classmethod
    def read(cls, config: Mapping[str, Any]) -> Self:
        config = {**cls.defaults[config["model_type"]], **config}
        rope_key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
        rope = config.get(rope_key) or {}
        if isinstance(rope, dict):
            rope = {k: config[k] for k in ("rope_theta", "partial_rotary_factor") if config.get(k)} | rope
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
    def shape(self) -> AttentionShape:
        heads = self.num_attention_heads
        head_size = self.head_dim or self.hidden_size // heads
        return AttentionShape(self.num_hidden_layers, heads, self.num_key_value_heads or heads, head_size)
