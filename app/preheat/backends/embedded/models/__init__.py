"""Model families, by config.json's `model_type`."""

from collections.abc import Mapping
from typing import Any

from preheat.backends.embedded.models.base import Model
from preheat.backends.embedded.models.lfm2 import Lfm2
from preheat.backends.embedded.models.llama import Llama
from preheat.errors import StartupError

FAMILIES: dict[str, type[Model]] = {
    "lfm2": Lfm2,
    "llama": Llama,
    "mistral": Llama,
    "qwen2": Llama,
    "qwen3": Llama,
}


def describe_model(config: Mapping[str, Any]) -> Model:
    """The model that config.json describes, without its weights."""
    kind = str(config.get("model_type"))
    architectures = config.get("architectures") or []
    if kind not in FAMILIES or not all(str(name).endswith("ForCausalLM") for name in architectures):
        raise StartupError(
            f"The architecture {', '.join(map(str, architectures)) or kind} (model_type {kind!r}) is not "
            f"implemented. The embedded engine runs causal language models of type {', '.join(FAMILIES)}. "
            "For other text and speech models, name a GGUF or an ONNX export."
        )
    return FAMILIES[kind](config)
