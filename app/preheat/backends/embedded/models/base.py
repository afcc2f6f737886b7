"""What the engine asks of a model family."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from preheat.backends.embedded.checkpoint import Checkpoint
from preheat.devices.base import AnyDevice, AnyStore, AttentionShape, Floats, Span


@dataclass(frozen=True)
class Output:
    """A row for each span that wanted logits."""

    activations: Floats
    logits: Floats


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
    def load(self, checkpoint: Checkpoint, device: AnyDevice) -> None: ...

    @abstractmethod
    def forward(self, spans: list[Span], store: AnyStore) -> Output | None:
        """Compute the spans' KV into their pages. Returns when it is there; None if none wanted logits."""

    @abstractmethod
    def logits(self, activations: Floats) -> Floats:
        """The logits that came with these activations, without running a layer."""
