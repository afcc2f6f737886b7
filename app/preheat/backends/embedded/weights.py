"""Reads a Hugging Face checkpoint's configuration and weights."""

import logging
from collections.abc import Mapping
from math import prod
from pathlib import Path
from typing import Any

from blake3 import blake3
from safetensors import SafetensorError, safe_open

from preheat.devices.base import Weights
from preheat.errors import StartupError
from preheat.utils.hub import read_json

logger = logging.getLogger(__name__)

_DTYPES = ("BF16", "F16", "F32")


class ModelWeights:
    """The safetensors files of one model's folder. A tensor is read only when it is asked for."""

    def __init__(self, folder: Path) -> None:
        # This registers bfloat16 with NumPy, for safetensors. It takes half a second, which other backends are spared.
        import ml_dtypes  # noqa: F401

        self.folder = folder
        weight_files = _weight_files(folder)
        self._files = [folder / "config.json", *weight_files]
        self._versions_at_open = self._file_versions()
        self.config: Mapping[str, Any] = read_json(folder / "config.json")
        self._readers: dict[str, Any] = {}  # the open file of each tensor, by the tensor's name
        for path in weight_files:
            try:
                reader: Any = safe_open(path, framework="numpy")
            except (OSError, SafetensorError) as error:
                raise StartupError(f"Cannot read {path}: {error}. Download or copy it again.") from error
            self._readers |= dict.fromkeys(reader.keys(), reader)

    def __contains__(self, name: str) -> bool:
        return name in self._readers

    @property
    def parameters(self) -> int:
        """All the tensors have this many elements together."""
        return sum(prod(reader.get_slice(name).get_shape()) for name, reader in self._readers.items())

    def tensor(self, name: str, *shape: int) -> Weights:
        """Returns a tensor, or stops start-up if it is missing, or has another shape or an unsupported type."""
        if name not in self._readers:
            raise StartupError(f"{self.folder} has no tensor {name}, which its config.json calls for.")
        stored = self._readers[name].get_slice(name)
        if stored.get_dtype() not in _DTYPES:
            raise StartupError(f"{name} is {stored.get_dtype()}; preheat reads {', '.join(_DTYPES)} weights.")
        if tuple(stored.get_shape()) != shape:
            raise StartupError(f"{name} has shape {stored.get_shape()}, but config.json implies {list(shape)}.")
        weights: Weights = self._readers[name].get_tensor(name)
        return weights

    def fingerprint(self) -> bytes:
        """Hashes the bytes of the configuration and the weights. Call it after loading them.

        It stops start-up if a file has changed since it was opened, as the hash would then name other weights.
        """
        hasher = blake3(derive_key_context="preheat checkpoint v1")
        for path in self._files:
            hasher.update(blake3(max_threads=blake3.AUTO).update_mmap(path).digest())
        if self._file_versions() != self._versions_at_open:
            raise StartupError(f"The files in {self.folder} changed while they were loading. Start again.")
        return hasher.digest()

    def _file_versions(self) -> list[tuple[int, int, int]]:
        """Returns each file's inode, size and time of modification."""
        statuses = [path.stat() for path in self._files if path.exists()]
        return [(status.st_ino, status.st_size, status.st_mtime_ns) for status in statuses]


def _weight_files(folder: Path) -> list[Path]:
    """Returns the folder's one safetensors file, or else the shards that its index names, as transformers does."""
    single_file = folder / "model.safetensors"
    index = folder / "model.safetensors.index.json"
    if single_file.exists():
        if index.exists():
            logger.warning(
                "%s has both %s and %s. The weights are read from %s. Remove it to use the index's shards.",
                folder,
                single_file.name,
                index.name,
                single_file.name,
            )
        return [single_file]
    if not index.exists():
        raise StartupError(f"{folder} has no model.safetensors or {index.name}; preheat reads no other weights.")
    shard_names = set(read_json(index).get("weight_map", {}).values())
    return [folder / name for name in sorted(shard_names)]
