"""The frame that decoder-only transformers share: an embedding, a stack of layers, a norm and a head."""

import logging
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, Generic, Protocol, TypeVar

import numpy as np

from preheat.backends.embedded.layers import Linear, Loader, Projection, RMSNorm
from preheat.backends.embedded.models.base import Model
from preheat.backends.embedded.models.config import DecoderConfig
from preheat.backends.embedded.weights import ModelWeights
from preheat.devices.base import AnyDevice, AnyStep, AnyTensor
from preheat.devices.quantized import QuantizedWeights
from preheat.kv_spec import CacheSpec

logger = logging.getLogger(__name__)

_TEXT_HALF = "model.language_model"  # A multimodal checkpoint has its language model under this name.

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
    final_norm_name: ClassVar[str] = "norm"
    final_norm_is_zero_centered: ClassVar[bool] = False

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.config = self.config_class.read(config)
        layers = range(self.config.num_hidden_layers)
        self.cache_spec = CacheSpec(tuple(self.config.layer_spec(layer) for layer in layers))
        self.vocabulary = self.config.vocab_size
        self.context = self.config.context

    @abstractmethod
    def load_layer(self, loader: Loader, index: int) -> DecoderLayer:
        """Returns one layer, from a loader for the weights under that layer's name."""

    def load_shared_weights(self, loader: Loader) -> None:
        """Loads any weights that the layers have in common, beside the embedding. It is called before `load_layer`."""

    def load(self, weights: ModelWeights, device: AnyDevice) -> None:
        config = self.config
        self.device = device
        device.expect_weights(weights.device_bytes(device, weights.quantize))
        root = Loader(weights, device)
        is_multimodal = f"{_TEXT_HALF}.{self.final_norm_name}.weight" in weights
        body_name = _TEXT_HALF if is_multimodal else "model"
        body = root.under(body_name)

        self._load_embedding_and_head(root, f"{body_name}.embed_tokens")
        self.load_shared_weights(body)
        self._layers = [
            self.load_layer(body.under(f"layers.{index}"), index) for index in range(config.num_hidden_layers)
        ]
        self._final_norm = RMSNorm.load(
            body,
            self.final_norm_name,
            config.hidden_size,
            config.norm_epsilon,
            zero_centered=self.final_norm_is_zero_centered,
        )

    def _load_embedding_and_head(self, loader: Loader, embedding_name: str) -> None:
        """Loads the model's two ends, which may be one matrix.

        Where they are tied and yet a different head is stored, transformers uses that. The head comes after all that is
        cached, so which one is used is no part of the model's identity.
        """

        def read(name: str) -> Projection:
            return Projection.read(loader, name, self.vocabulary, self.config.hidden_size, role="vocabulary")

        is_tied = self.config.tie_word_embeddings
        if is_tied and not loader.has_matrix(embedding_name):
            embedding_name = "lm_head"  # Some checkpoints with tied weights keep them under the head's name alone.
        embedding = read(embedding_name)
        if embedding.input_order is not None:
            embedding = Projection(embedding.name, embedding.widened())  # A look-up cannot reorder the columns.
        self.embedding = self._head = Linear(loader.device, [embedding])
        if is_tied and (embedding_name == "lm_head" or not loader.has_matrix("lm_head")):
            return
        if not is_tied:
            del embedding  # It may take gigabytes.
            self._head = Linear(loader.device, [read("lm_head")])
        elif not _are_equal(head := read("lm_head"), embedding):
            logger.warning(
                "%s sets tie_word_embeddings, but its lm_head differs from its embedding. The stored lm_head is used.",
                loader.weights.folder,
            )
            self._head = Linear(loader.device, [head])

    def embed(self, step: AnyStep) -> AnyTensor:
        return step.embed(self.embedding.matrix)

    def forward(self, x: AnyTensor, step: AnyStep) -> AnyTensor:
        for layer in self._layers:
            x = layer.forward(x, step, is_last=layer is self._layers[-1])
        return x

    def logits(self, last_hidden_state: AnyTensor) -> AnyTensor:
        return self._head(last_hidden_state, norm=self._final_norm)


def _are_equal(left: Projection, right: Projection) -> bool:
    first, second = left.weights, right.weights
    if isinstance(first, QuantizedWeights) and isinstance(second, QuantizedWeights):
        return np.array_equal(first.codes, second.codes) and np.array_equal(first.scales, second.scales)
    return isinstance(first, np.ndarray) and isinstance(second, np.ndarray) and np.array_equal(first, second)
