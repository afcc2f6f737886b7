"""Finds a GGUF file, on disk or on the hub."""

import os
import re
from functools import cache
from pathlib import Path

from blake3 import blake3

from preheat.backends.hub import find_model
from preheat.errors import StartupError

_ON_HUB = re.compile(
    r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?:/(?P<file>.+\.gguf)|:(?P<tag>[\w.-]+)|(?<=-gguf))", re.IGNORECASE
)
_SHARD = re.compile(r"-\d{5}(-of-\d{5}\.gguf)$")
_DEFAULT_TAG = "Q4_K_M"


def is_gguf(source: str) -> bool:
    """A file is known by its content: Ollama's have no extension."""
    path = os.path.expanduser(source)
    if not os.path.exists(path):
        return bool(_ON_HUB.fullmatch(source)) or source.lower().endswith(".gguf")
    if not os.path.isfile(path):
        return False
    try:
        with open(path, "rb") as file:
            return file.read(4) == b"GGUF"
    except OSError as error:
        raise StartupError(f"Cannot read {source}: {error.strerror}.") from error


def find_gguf(source: str) -> Path:
    """On the hub: `owner/name/file.gguf`, `owner/name:Q8_0`, or `owner/name-GGUF` for its Q4_K_M."""
    if os.path.isfile(os.path.expanduser(source)):
        return Path(source).expanduser().absolute()
    named = _ON_HUB.fullmatch(source)
    if named is None:
        raise StartupError(f"There is no file {source}. A GGUF on the hub is owner/name/file.gguf, or owner/name:Q8_0.")
    tag = "".join(f"[{letter.lower()}{letter.upper()}]" for letter in named["tag"] or _DEFAULT_TAG)
    patterns = (
        [_SHARD.sub(r"-*\1", named["file"])] if named["file"] else [f"*[-._]{tag}.gguf", f"*[-._]{tag}-*-of-*.gguf"]
    )
    folder = find_model(named["repo"], patterns)
    found = sorted(path for pattern in patterns for path in folder.rglob(pattern) if "mmproj" not in path.name)
    if not found:
        wanted = named["file"] or f"{named['tag'] or _DEFAULT_TAG} file"
        raise StartupError(f"{named['repo']} has no {wanted}. Name one of its files, as {named['repo']}/FILE.gguf.")
    return found[0]


def trained_context(path: Path) -> int | None:
    """The metadata's `<architecture>.context_length`, a u32 that comes well before the vocabulary."""
    with path.open("rb") as file:
        found = re.search(rb"\.context_length\x04\0\0\0(....)", file.read(1 << 20), re.DOTALL)
    return int.from_bytes(found[1], "little") if found else None


def content_hash(path: Path) -> bytes:
    """Of a file, and of the other shards if it is one."""
    shard = _SHARD.search(path.name)
    stem = path.name[: shard.start()] if shard else ""
    files = sorted(p for p in path.parent.glob(f"*{shard[1]}") if p.name.startswith(stem)) if shard else [path]
    return blake3(b"".join(_file_hash(file, file.stat().st_size, file.stat().st_ctime_ns) for file in files)).digest()


@cache
def _file_hash(path: Path, *version: object) -> bytes:
    """Remembered, so that a restart after a crash does not read the model twice."""
    return blake3(max_threads=blake3.AUTO).update_mmap(path).digest()
