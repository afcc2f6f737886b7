"""Hugging Face ONNX exports, on ONNX Runtime. That is an extra, so only `files` is imported until one is served."""

from collections.abc import Mapping

from preheat.backends.base import Backend
from preheat.backends.onnx.files import find_export
from preheat.config import ModelSettings, Settings
from preheat.errors import StartupError


def open_onnx(models: Mapping[str, ModelSettings], settings: Settings) -> dict[str, Backend]:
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
