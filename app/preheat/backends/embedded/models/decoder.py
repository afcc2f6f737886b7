"""The frame that decoder-only transformers share: an embedding, a stack of layers, a norm and a head."""

import logging
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, Generic, Protocol, TypeVar

import numpy as np

from preheat.backends.embedded.layers import Linear, Loader, RMSNorm
from preheat.backends.embedded.models.base import Model
from preheat.backends.embedded.models.config import DecoderConfig
from preheat.backends.embedded.weights import ModelWeights
from preheat.devices.base import AnyDevice, AnyStep, AnyTensor
from preheat.kv_spec import CacheSpec

logger = logging.getLogger(__name__)

Config = TypeVar("Config", bound=DecoderConfig)


class DecoderLayer(Protocol):
    def forward(self, x: AnyTensor, step: AnyStep, *, is_last: bool) -> AnyTensor:
        """Returns the next layer's input.

        The last layer returns only the logit rows. Once it has stored its KV or state, no other row's work is of any
        use, so it should select them right then.
        """


class Decoder(Model, Generic[Config]):
    """A family subclasses this, names its config class, and supplies its layers."""

    config_class: type[Config]
    final_norm_name: ClassVar[str] = "model.norm"

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.config = self.config_class.read(config)
        layers = range(self.config.num_hidden_layers)
        self.cache_spec = CacheSpec(tuple(self.config.layer_spec(layer) for layer in layers))
        self.vocabulary = self.config.vocab_size
        self.context = self.config.max_position_embeddings

    @abstractmethod
    def load_layer(self, loader: Loader, index: int) -> DecoderLayer:
        """Returns one layer, from a loader for the weights under that layer's name."""

    def load(self, weights: ModelWeights, device: AnyDevice) -> None:
        config = self.config
        loader = Loader(weights, device)
        self._layers = [
            self.load_layer(loader.under(f"model.layers.{index}"), index) for index in range(config.num_hidden_layers)
        ]
        self._final_norm = RMSNorm(loader, self.final_norm_name, config.hidden_size, config.norm_epsilon)

        embedding_name = "model.embed_tokens"
        if config.tie_word_embeddings and f"{embedding_name}.weight" not in weights:
            # Some checkpoints with tied weights keep them under the head's name alone.
            embedding_name = "lm_head"
        self._embedding = Linear(loader, config.hidden_size, {embedding_name: self.vocabulary})
        if config.tie_word_embeddings and not self._stores_another_head(weights, embedding_name):
            self._head = self._embedding
        else:
            self._head = Linear(loader, config.hidden_size, {"lm_head": self.vocabulary})

    def _stores_another_head(self, weights: ModelWeights, embedding_name: str) -> bool:
        """Says whether a head is stored that differs from the embedding. transformers then uses it, and does not tie.

        The head comes after all that is cached, so which one is used is no part of the model's identity.
        """
        if "lm_head.weight" not in weights:
            return False
        shape = (self.vocabulary, self.config.hidden_size)
        if np.array_equal(weights.tensor("lm_head.weight", *shape), weights.tensor(f"{embedding_name}.weight", *shape)):
            return False
        logger.warning(
            "%s sets tie_word_embeddings, but its lm_head differs from its embedding. The stored lm_head is used.",
            weights.folder,
        )
        return True

    def embed(self, step: AnyStep) -> AnyTensor:
        return step.embed(self._embedding.matrix)

    def forward(self, x: AnyTensor, step: AnyStep) -> AnyTensor:
        for layer in self._layers:
            x = layer.forward(x, step, is_last=layer is self._layers[-1])
        return x

    def logits(self, last_hidden_state: AnyTensor) -> AnyTensor:
        return self._head(last_hidden_state, norm=self._final_norm)
