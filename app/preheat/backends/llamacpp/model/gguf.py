"""Reads what preheat needs to know of a GGUF file before llama-server loads it."""

import os
import re
import struct
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal, Self

from blake3 import blake3

from preheat.errors import StartupError
from preheat.text import infill
from preheat.utils.units import MIB

SHARD_SUFFIX = re.compile(r"-(?P<number>\d{5})(?P<ending>-of-\d{5}\.gguf)$")
"""The files of a model that is split end like this: `-00002-of-00003.gguf`."""

Purpose = Literal["text", "embeddings", "rerank"]

_HEADER_BYTES = 32 * MIB  # enough for the largest vocabularies, and the tensors' names after them
# In the header, a key is followed by one of these tags for its type, and then by its value.
_U32_TAG = b"\x04\0\0\0"
_BOOL_TAG = b"\x07\0\0\0"
_STRING_ARRAY_TAG = b"\x09\0\0\0\x08\0\0\0"
_LENGTH = struct.Struct("<Q")  # of an array, or of a string
# Each fill-in-the-middle token has two keys, of which older files use the second.
_INFILL_KEYS = (("fim_pre", "prefix"), ("fim_suf", "suffix"), ("fim_mid", "middle"))
# These are two of llama.cpp's values for `pooling_type`.
_LAST_TOKEN_POOLING = 3
_RANK_POOLING = 4


@dataclass(frozen=True)
class ModelFacts:
    """The few settings in a GGUF's header that decide how llama-server is started."""

    context: int | None
    """The context that the model was trained for."""
    sliding_window: int | None
    long_rope_after: int | None
    """A LongRoPE model rotates its keys differently when the context is longer than this."""
    purpose: Purpose
    reads_input_whole: bool
    """True if, as an embedding model, it needs a batch that is as long as its input."""

    @classmethod
    def read(cls, path: Path) -> Self:
        """Searches the header's bytes for each key. The `gguf` package would take seconds to parse the vocabulary."""
        with path.open("rb") as file:
            header = file.read(_HEADER_BYTES)

        pooling = _find_number(header, "pooling_type")
        has_classifier = b"cls.weight" in header or b"cls.output.weight" in header
        purpose: Purpose = "text"
        if pooling == _RANK_POOLING or has_classifier:
            purpose = "rerank"
        elif pooling:
            purpose = "embeddings"
        long_rope_after = None
        if b"rope_factors_long" in header:
            long_rope_after = _find_number(header, "rope.scaling.original_context_length")
        is_encoder = _find_number(header, "attention.causal", _BOOL_TAG, size=1) == 0
        return cls(
            context=_find_number(header, "context_length"),
            sliding_window=_find_number(header, "attention.sliding_window"),
            long_rope_after=long_rope_after,
            purpose=purpose,
            reads_input_whole=is_encoder or pooling != _LAST_TOKEN_POOLING,
        )


def read_infill_format(path: Path) -> infill.InfillFormat | None:
    """Returns the fill-in-the-middle tokens that the header names, or else those that the vocabulary spells."""
    with path.open("rb") as file:
        header = file.read(_HEADER_BYTES)
    token_of = _find_tokens(header, infill.SPELLINGS).get
    spelled = infill.find_infill_format(token_of)
    prefix, suffix, middle = (_find_token_id(header, names) for names in _INFILL_KEYS)
    # The header does not say in which order the parts come, so a spelling that agrees with it knows more.
    if prefix is None or suffix is None or middle is None or (spelled and spelled.prefix == prefix):
        return spelled
    return infill.InfillFormat(prefix, suffix, middle, other_end_tokens=infill.find_end_tokens(token_of))


def is_gguf_file(source: str) -> bool:
    """Says whether `source` names a GGUF on disk. That is told by its content, as Ollama's files have no extension."""
    path = os.path.expanduser(source)
    if not os.path.isfile(path):
        return False
    try:
        with open(path, "rb") as file:
            return file.read(4) == b"GGUF"
    except OSError as error:
        raise StartupError(f"Cannot read {source}: {error.strerror}.") from error


def shards(path: Path) -> list[Path]:
    """Returns all the files of the model that this file belongs to, in order. Most models have only the one."""
    suffix = SHARD_SUFFIX.search(path.name)
    if suffix is None:
        return [path]
    stem = path.name[: suffix.start()]
    return sorted(file for file in path.parent.glob(f"*{suffix['ending']}") if file.name.startswith(stem))


def content_hash(path: Path) -> bytes:
    """Returns a hash of the file's content, together with that of its other shards."""
    hashes = (_file_hash(file, file.stat().st_size, file.stat().st_ctime_ns) for file in shards(path))
    return blake3(b"".join(hashes)).digest()


@cache
def _file_hash(path: Path, size: int, changed_at: int) -> bytes:
    """Hashes a file once for each size and time of change, so that a restart after a crash does not read it again."""
    return blake3(max_threads=blake3.AUTO).update_mmap(path).digest()


def _find_token_id(header: bytes, names: tuple[str, ...]) -> int | None:
    """Returns the token that the header has under the first of these names, such as `eos` for `eos_token_id`."""
    tokens = (_find_number(header, f"ggml.{name}_token_id") for name in names)
    return next((token for token in tokens if token is not None), None)


def _find_tokens(header: bytes, spellings: frozenset[str]) -> dict[str, int]:
    """Returns the ids of those of the spellings that are in the header's vocabulary."""
    marker = b"tokenizer.ggml.tokens" + _STRING_ARRAY_TAG
    if marker not in header:
        return {}
    wanted = {spelling.encode(): spelling for spelling in spellings}
    offset = header.index(marker) + len(marker)
    [count] = _LENGTH.unpack_from(header, offset)
    offset += _LENGTH.size
    found = {}
    for token in range(count):
        start = offset + _LENGTH.size
        offset = start + int.from_bytes(header[offset:start], "little")
        if spelling := wanted.get(header[start:offset]):
            found[spelling] = token
    return found


def _find_number(header: bytes, key: str, type_tag: bytes = _U32_TAG, size: int = 4) -> int | None:
    """Returns the value of `ARCHITECTURE.key`, whatever the architecture, or None if the header has no such key."""
    marker = f".{key}".encode() + type_tag
    offset = header.find(marker)
    if offset < 0:
        return None
    start = offset + len(marker)
    return int.from_bytes(header[start : start + size], "little")
