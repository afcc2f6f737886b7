"""The ONNX backends run Hugging Face's exports of text and speech models on ONNX Runtime.

ONNX Runtime is an optional extra, so only `files` is imported until an export is served.
"""

from collections.abc import Mapping

from preheat.backends.base import Backend
from preheat.backends.onnx.files import find_export
from preheat.config import ModelSettings, Settings
from preheat.errors import StartupError


def open_onnx(models: Mapping[str, ModelSettings], settings: Settings) -> dict[str, Backend]:
    """Returns a backend for each export: a speech backend if the export has an encoder, and otherwise a text one."""
    try:
        from preheat.backends.onnx.speech import SpeechBackend
        from preheat.backends.onnx.text import TextBackend
    except ImportError as error:
        raise StartupError(
            f"An ONNX export needs the extra `onnx` ({error}). In a clone, run scripts/install onnx, or "
            "pip install '.[onnx]'."
        ) from error
    backends: dict[str, Backend] = {}
    for name, model in models.items():
        try:
            export = find_export(model.source[0])
            backends[name] = SpeechBackend(export) if export.encoder else TextBackend(export)
        except StartupError as error:
            raise StartupError(f"{name}: {error}") from error
    return backends
