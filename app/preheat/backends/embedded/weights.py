"""A Hugging Face checkpoint's configuration and weights."""

from collections.abc import Mapping
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from blake3 import blake3
from safetensors import SafetensorError, safe_open

from preheat.devices.base import Weights
from preheat.errors import StartupError
from preheat.utils.hub import read_json

_DTYPES = ("BF16", "F16", "F32")


class ModelWeights:
    def __init__(self, folder: Path) -> None:
        # This registers bfloat16 with NumPy, for safetensors. It takes half a second, which other backends are spared.
        import ml_dtypes  # noqa: F401

        self.folder = folder
        self._files = _weight_files(folder)
        self._versions = self._file_versions()
        self.config: Mapping[str, Any] = read_json(folder / "config.json")
        self._readers: dict[str, Any] = {}
        for path in self._files:
            try:
                reader: Any = safe_open(path, framework="numpy")
            except (OSError, SafetensorError) as error:
                raise StartupError(f"Cannot read {path}: {error}. Download or copy it again.") from error
            self._readers |= dict.fromkeys(reader.keys(), reader)

    def __contains__(self, name: str) -> bool:
        return name in self._readers

    @property
    def parameters(self) -> int:
        return sum(prod(reader.get_slice(name).get_shape()) for name, reader in self._readers.items())

    def fingerprint(self) -> bytes:
        """A hash of the bytes of the weights and the configuration. Take it after loading them."""
        hasher = blake3(derive_key_context="preheat checkpoint v1")
        for path in (self.folder / "config.json", *self._files):
            hasher.update(blake3(max_threads=blake3.AUTO).update_mmap(path).digest())
        if self._file_versions() != self._versions:  # the hash would name weights that were not loaded
            raise StartupError(f"The files in {self.folder} changed while they were loading. Start again.")
        return hasher.digest()

    def _file_versions(self) -> list[tuple[int, int, int]]:
        found = (path.stat() for path in (self.folder / "config.json", *self._files) if path.exists())
        return [(status.st_ino, status.st_size, status.st_mtime_ns) for status in found]

    def tensor(self, name: str, *shape: int) -> Weights:
        if name not in self._readers:
            raise StartupError(f"{self.folder} has no tensor {name}, which its config.json calls for.")
        stored = self._readers[name].get_slice(name)
        if stored.get_dtype() not in _DTYPES:
            raise StartupError(f"{name} is {stored.get_dtype()}; preheat reads {', '.join(_DTYPES)} weights.")
        if tuple(stored.get_shape()) != shape:
            raise StartupError(f"{name} has shape {stored.get_shape()}, but config.json implies {list(shape)}.")
        weights: Weights = self._readers[name].get_tensor(name)
        return weights

    def stacked(self, outputs: Mapping[str, int], inputs: int, biased: bool) -> tuple[Weights, Weights | None]:
        """The weights and bias of linear layers that read the same input, as one layer's."""
        weights = _join([self.tensor(f"{name}.weight", size, inputs) for name, size in outputs.items()])
        if not biased:
            return weights, None
        return weights, _join([self.tensor(f"{name}.bias", size) for name, size in outputs.items()])


def _join(parts: list[Weights]) -> Weights:
    if len({part.dtype for part in parts}) > 1:
        parts = [part.astype(np.float32) for part in parts]
    return np.concatenate(parts) if len(parts) > 1 else parts[0]


def _weight_files(folder: Path) -> list[Path]:
    if (folder / "model.safetensors").exists():
        return [folder / "model.safetensors"]
    index = folder / "model.safetensors.index.json"
    if not index.exists():
        raise StartupError(f"{folder} has no model.safetensors or {index.name}; preheat reads no other weights.")
    return [folder / name for name in sorted(set(read_json(index).get("weight_map", {}).values()))]
