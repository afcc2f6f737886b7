"""Reads tensors from a checkpoint's safetensors files.

The files are read and not mapped. The pages of a mapped file would count as this process's memory until it was closed,
and safetensors' own reader gives NumPy no 8-bit floats.
"""

import json
import logging
from collections.abc import Collection
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from preheat.errors import StartupError
from preheat.utils.hub import INDEX_FILE, SINGLE_FILE, shard_names

logger = logging.getLogger(__name__)

FLOAT_DTYPES = ("BF16", "F16", "F32")

_NUMPY_NAMES = {
    "BF16": "bfloat16",
    "F16": "float16",
    "F32": "float32",
    "I8": "int8",
    "I32": "int32",
    "I64": "int64",
    # These two come as their bits.
    "F8_E4M3": "uint8",
    "F8_E8M0": "uint8",
}
_HEADER_LENGTH_BYTES = 8


class StoredTensor(NamedTuple):
    """Says where one tensor lies, and what it holds."""

    name: str
    dtype: str
    """This is safetensors' name for the type."""
    shape: tuple[int, ...]
    path: Path
    offset: int
    byte_count: int

    def read(self) -> NDArray[Any]:
        return self._read_elements(0, prod(self.shape)).reshape(self.shape)

    def read_rows(self, rows: slice) -> NDArray[Any]:
        """Returns some rows, as if all the axes but the last were one. Any thread may call this."""
        width = self.shape[-1]
        return self._read_elements(rows.start * width, (rows.stop - rows.start) * width).reshape(-1, width)

    def _read_elements(self, first: int, count: int) -> NDArray[Any]:
        # This registers bfloat16 with NumPy. It takes half a second, which other backends are spared.
        import ml_dtypes  # noqa: F401

        elements = np.empty(count, _NUMPY_NAMES[self.dtype])
        try:
            with self.path.open("rb") as file:
                file.seek(self.offset + first * elements.itemsize)
                read_bytes = file.readinto(elements.view(np.uint8).data)
        except OSError as error:
            raise StartupError(f"Cannot read {self.path}: {error.strerror}.") from error
        if read_bytes != elements.nbytes:
            raise StartupError(f"{self.path} changed while it was loading. Start again.")
        return elements


class TensorFiles:
    """The safetensors files of one model's folder."""

    def __init__(self, folder: Path, paths: list[Path]) -> None:
        self._folder = folder
        self.tensors = {tensor.name: tensor for path in paths for tensor in _list_tensors(path)}

    def __contains__(self, name: str) -> bool:
        return name in self.tensors

    def find(self, name: str, dtypes: Collection[str], shape: tuple[int, ...] | None = None) -> StoredTensor:
        """Returns a tensor's place, or stops start-up if it is missing, or has another type or shape."""
        if name not in self.tensors:
            raise StartupError(f"{self._folder} has no tensor {name}, which its config.json calls for.")
        tensor = self.tensors[name]
        if tensor.dtype not in dtypes:
            raise StartupError(f"{name} is {tensor.dtype}, but config.json implies {' or '.join(dtypes)}.")
        if shape is not None and tensor.shape != shape:
            raise StartupError(f"{name} has shape {list(tensor.shape)}, but config.json implies {list(shape)}.")
        return tensor


def weight_files(folder: Path) -> list[Path]:
    """Returns the folder's one safetensors file, or else the shards that its index names, as transformers does."""
    single_file = folder / SINGLE_FILE
    index = folder / INDEX_FILE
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
    return [folder / name for name in shard_names(folder)]


def _list_tensors(path: Path) -> list[StoredTensor]:
    """Reads a file's header, once safetensors has checked that its shapes and offsets agree with the file's size."""
    try:
        with safe_open(path, framework="numpy"), path.open("rb") as file:
            header_length = int.from_bytes(file.read(_HEADER_LENGTH_BYTES), "little")
            header = json.loads(file.read(header_length))
    except (OSError, SafetensorError) as error:
        raise StartupError(f"Cannot read {path}: {error}. Download or copy it again.") from error
    header.pop("__metadata__", None)
    tensors = []
    for name, entry in header.items():
        start, stop = entry["data_offsets"]
        offset = _HEADER_LENGTH_BYTES + header_length + start
        tensors.append(StoredTensor(name, entry["dtype"], tuple(entry["shape"]), path, offset, stop - start))
    return tensors
