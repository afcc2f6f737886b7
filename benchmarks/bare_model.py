"""Runs a checkpoint on a device with no server, scheduler or cache around it."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass

from preheat.backends.embedded.models import describe_model
from preheat.backends.embedded.models.base import Model
from preheat.backends.embedded.runner import Runner
from preheat.backends.embedded.weights import ModelWeights
from preheat.devices.base import AnyDevice
from preheat.devices.batch import SequenceChunk
from preheat.kv_layout import NULL_PAGE, PAGE_SIZE, pages_for
from preheat.utils.hub import find_model

LAYERS_HELP = "run only the first layers: a multiple of 4 for Qwen3.5, or of 6 for Gemma"


def open_weights(source: str, layers: int | None = None) -> ModelWeights:
    """Opens a checkpoint, whose config is cut down to its first `layers` if that is given."""
    weights = ModelWeights(find_model(source, ["config.json", "model*"]))
    if layers:
        text_config = weights.config.get("text_config", weights.config)
        text_config["num_hidden_layers"] = layers
        if text_config.get("layer_types"):
            del text_config["layer_types"][layers:]
    return weights


@dataclass(frozen=True)
class BareModel:
    """A model on a device, with a store whose pages and states the caller hands out."""

    model: Model
    runner: Runner

    @classmethod
    def load(cls, weights: ModelWeights, device: AnyDevice, pages: int, sequences: int) -> "BareModel":
        model = describe_model(weights.config)
        model.load(weights, device)
        device.release_unused_memory()
        return cls(model, Runner(model, device, device.store(model.cache_spec, pages, sequences, pages + 1)))

    def chunk(self, tokens: Sequence[int], start: int, page_table: Sequence[int], sequence: int = 0) -> SequenceChunk:
        """Returns a chunk that wants logits. In the store's windows, each page has the number after its own."""
        page_table = array("I", page_table[: pages_for(start + len(tokens))])
        window_table = array("I")
        if windows := self.model.cache_spec.windows:
            dropped = max(start - windows.window + 1, 0) // PAGE_SIZE
            window_table.extend([NULL_PAGE] * dropped + [page + 1 for page in page_table[dropped:]])
        return SequenceChunk(tokens, start, page_table, True, state_index=sequence, window_table=window_table)
