"""The model families that the embedded engine runs. A new family is a module here and a row in `FAMILIES`."""

from collections.abc import Mapping
from typing import Any

from preheat.backends.embedded.models.base import Model
from preheat.backends.embedded.models.gemma4 import Gemma4, Gemma4Unified
from preheat.backends.embedded.models.lfm2 import Lfm2
from preheat.backends.embedded.models.llama import Llama
from preheat.backends.embedded.models.mistral import Mistral
from preheat.backends.embedded.models.qwen import Qwen2, Qwen3
from preheat.backends.embedded.models.qwen3_5 import Qwen35, Qwen35Moe
from preheat.backends.embedded.models.qwen3_moe import Qwen3Moe
from preheat.errors import StartupError

FAMILIES: dict[str, type[Model]] = {
    "gemma4": Gemma4,
    "gemma4_unified": Gemma4Unified,
    "lfm2": Lfm2,
    "llama": Llama,
    "mistral": Mistral,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_5": Qwen35,
    "qwen3_5_moe": Qwen35Moe,
    "qwen3_moe": Qwen3Moe,
}
"""These are the families, by the `model_type` in their config.json. A text half by itself has `_text` after that."""

_GENERATES = ("ForCausalLM", "ForConditionalGeneration")


def describe_model(config: Mapping[str, Any]) -> Model:
    """Returns the model that config.json describes, with no weights loaded yet."""
    model_type = str(config.get("model_type"))
    architectures = [str(name) for name in config.get("architectures") or []]
    family = FAMILIES.get(model_type.removesuffix("_text"))
    if family is None or not all(name.endswith(_GENERATES) for name in architectures):
        raise StartupError(
            f"The architecture {', '.join(architectures) or model_type} (model_type {model_type!r}) is not "
            f"implemented. The embedded engine runs causal language models of type {', '.join(FAMILIES)}. "
            "For other text and speech models, name a GGUF or an ONNX export."
        )
    return family(config)
