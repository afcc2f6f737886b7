"""What the engine asks of a model family."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

from preheat.backends.embedded.weights import ModelWeights
from preheat.devices.base import AnyDevice, AnyStore, AttentionShape, Floats, ModelOutput, SequenceChunk


class Model(ABC):
    shape: AttentionShape
    vocabulary: int
    context: int
    kv_settings: str
    """The settings that change KV, in a stable spelling."""

    @abstractmethod
    def __init__(self, config: Mapping[str, Any]) -> None:
        """Read config.json, and refuse by name whatever is not implemented."""

    @abstractmethod
    def load(self, checkpoint: ModelWeights, device: AnyDevice) -> None: ...

    @abstractmethod
    def forward(
        self, spans: list[SequenceChunk], store: AnyStore, meanwhile: Callable[[], None] = lambda: None
    ) -> ModelOutput:
        """Compute the spans' KV into their pages. Returns when it is there. `meanwhile` is the `Batch`'s."""

    @abstractmethod
    def logits(self, activations: Floats) -> Floats:
        """The logits that came with these activations, without running a layer."""
