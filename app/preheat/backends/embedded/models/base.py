"""What the engine asks of a model family."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from preheat.backends.embedded.weights import ModelWeights
from preheat.devices.base import AnyDevice, AnyStep, AnyTensor
from preheat.kv_spec import CacheSpec


class Model(ABC):
    """A language model in three stages: `embed`, `forward` and `logits`. They pass on the device's tensors.

    The runner may replay a step's kernels in place of calling the stages. They must therefore run the same operations
    for every batch, have no other effects, and keep no tensor.
    """

    cache_spec: CacheSpec
    vocabulary: int
    context: int
    """A sequence may have at most this many tokens."""

    @abstractmethod
    def __init__(self, config: Mapping[str, Any]) -> None:
        """Reads config.json, and refuses by name whatever is not implemented."""

    @abstractmethod
    def load(self, weights: ModelWeights, device: AnyDevice) -> None:
        """Puts the weights on the device. This must precede the three stages."""

    @abstractmethod
    def embed(self, step: AnyStep) -> AnyTensor:
        """Returns the first layer's input, with a row for each of the batch's tokens."""

    @abstractmethod
    def forward(self, x: AnyTensor, step: AnyStep) -> AnyTensor:
        """Runs the layers, which store the batch's KV and state. Returns the last hidden state of the logit rows."""

    @abstractmethod
    def logits(self, last_hidden_state: AnyTensor) -> AnyTensor:
        """Returns the next token's logits for each row. It runs no layer, so an exact repeat needs only this stage."""
