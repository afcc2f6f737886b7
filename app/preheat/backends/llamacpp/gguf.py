"""What preheat needs to know of a GGUF file before llama-server loads it."""

import os
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal, Self

from blake3 import blake3

from preheat.errors import StartupError
from preheat.utils.units import MIB

SHARD = re.compile(r"-(\d{5})(-of-\d{5}\.gguf)$")

Purpose = Literal["text", "embeddings", "rerank"]

_HEADER_BYTES = 32 * MIB  # enough for the largest vocabularies, and the tensors' names after them
_U32, _BOOL = b"\x04\0\0\0", b"\x07\0\0\0"
_LAST_TOKEN_POOLING, _RANK_POOLING = 3, 4


@dataclass(frozen=True)
class ModelFacts:
    """The `gguf` package takes seconds to read a vocabulary, so these few keys are searched for instead."""

    context: int | None
    sliding_window: int | None
    long_rope_after: int | None
    """A LongRoPE model rotates its keys differently when the context is longer than this."""
    purpose: Purpose
    reads_input_whole: bool
    """An embedding model of this kind needs a batch that is as long as its input."""

    @classmethod
    def read(cls, path: Path) -> Self:
        with path.open("rb") as file:
            header = file.read(_HEADER_BYTES)

        def number(key: str, type_: bytes = _U32, size: int = 4) -> int | None:
            marker = f".{key}".encode() + type_
            at = header.find(marker)
            return None if at < 0 else int.from_bytes(header[at + len(marker) :][:size], "little")

        pooling = number("pooling_type")
        is_encoder = number("attention.causal", _BOOL, 1) == 0
        purpose: Purpose = "text"
        if pooling == _RANK_POOLING or b"cls.weight" in header or b"cls.output.weight" in header:
            purpose = "rerank"
        elif pooling:
            purpose = "embeddings"
        return cls(
            number("context_length"),
            number("attention.sliding_window"),
            number("rope.scaling.original_context_length") if b"rope_factors_long" in header else None,
            purpose,
            is_encoder or pooling != _LAST_TOKEN_POOLING,
        )


def is_gguf_file(source: str) -> bool:
    """A file is known by its content: Ollama's have no extension."""
    path = os.path.expanduser(source)
    if not os.path.isfile(path):
        return False
    try:
        with open(path, "rb") as file:
            return file.read(4) == b"GGUF"
    except OSError as error:
        raise StartupError(f"Cannot read {source}: {error.strerror}.") from error


def shards(path: Path) -> list[Path]:
    """Returns the file, and the other shards if it is one."""
    shard = SHARD.search(path.name)
    if shard is None:
        return [path]
    return sorted(each for each in path.parent.glob(f"*{shard[2]}") if each.name.startswith(path.name[: shard.start()]))


def content_hash(path: Path) -> bytes:
    hashes = (_file_hash(file, file.stat().st_size, file.stat().st_ctime_ns) for file in shards(path))
    return blake3(b"".join(hashes)).digest()


@cache
def _file_hash(path: Path, *version: object) -> bytes:
    """It is remembered, so that a restart after a crash does not read the model twice."""
    return blake3(max_threads=blake3.AUTO).update_mmap(path).digest()
