"""The start of a snapshot: all that the index needs, under a checksum of its own, so start-up reads no state."""

import struct
from collections.abc import Callable
from dataclasses import dataclass

from blake3 import blake3

from preheat.identity import Key, Namespace
from preheat.kv_layout import PAGE_SIZE
from preheat.utils.tokens import TOKEN_BYTES

FORMAT_VERSION = 1
MAGIC = b"PREHEAT\0"

# Every version starts with these: magic, version, and the header's length, which ends in its checksum.
_LEAD = struct.Struct("<8sII")
# Body length and checksum, model, namespace, parent key, token_start, token count. Tokens, tenant and age follow.
_FIELDS = struct.Struct("<Q32sQ32s32sII")
_CHECKSUM_BYTES = 32
MAX_HEADER = 1 << 20


class DamagedSnapshot(Exception):
    pass


class NewerSnapshot(Exception):
    pass


@dataclass(frozen=True)
class Run:
    """Consecutive pages of one prompt. Only the last can be partial."""

    namespace: Namespace
    parent_key: Key
    token_start: int
    tokens: bytes
    max_age: int = 0
    """Seconds that it may stay after its last use, where a request set that."""

    @property
    def length(self) -> int:
        return len(self.tokens) // TOKEN_BYTES


@dataclass(frozen=True)
class Header:
    run: Run
    size: int
    body_size: int
    body_checksum: bytes


def _ending(run: Run) -> bytes:
    return run.namespace.tenant.encode() + b"\0" + run.max_age.to_bytes(4, "little").rstrip(b"\0")


def header_size(run: Run) -> int:
    size = _LEAD.size + _FIELDS.size + len(run.tokens) + len(_ending(run)) + _CHECKSUM_BYTES
    return size + -size % 16


def encode_header(run: Run, body: memoryview) -> bytes:
    space, size = run.namespace, header_size(run)
    fields = (len(body), blake3(body).digest(), space.model, space.key, run.parent_key, run.token_start, run.length)
    content = _LEAD.pack(MAGIC, FORMAT_VERSION, size) + _FIELDS.pack(*fields) + run.tokens + _ending(run)
    content = content.ljust(size - _CHECKSUM_BYTES, b"\0")
    return content + blake3(content).digest()


def read_header(read: Callable[[int], bytes]) -> Header:
    """`read` gives the next so many bytes of a snapshot."""
    lead = read(_LEAD.size)
    if len(lead) < _LEAD.size or not lead.startswith(MAGIC):
        raise DamagedSnapshot("it does not start like a snapshot")
    _, version, size = _LEAD.unpack(lead)
    if not _LEAD.size + _CHECKSUM_BYTES <= size <= MAX_HEADER:
        raise DamagedSnapshot("its header's length is impossible")
    data = lead + read(size - _LEAD.size)
    content = data[:-_CHECKSUM_BYTES]
    if len(data) < size or blake3(content).digest() != data[-_CHECKSUM_BYTES:]:
        raise DamagedSnapshot("its header fails its checksum")
    if version > FORMAT_VERSION:
        raise NewerSnapshot(f"it has format version {version}, and this release reads up to {FORMAT_VERSION}")

    try:
        body_size, checksum, model, namespace, parent, start, length = _FIELDS.unpack_from(content, _LEAD.size)
        rest = content[_LEAD.size + _FIELDS.size :]
        tokens, (name, _, max_age) = rest[: length * TOKEN_BYTES], rest[length * TOKEN_BYTES :].partition(b"\0")
        tenant = name.decode()
    except (struct.error, UnicodeDecodeError):
        raise DamagedSnapshot("its header is malformed") from None
    if not (tokens and tenant) or start % PAGE_SIZE or (start == 0) != (parent == namespace):
        raise DamagedSnapshot("its header is malformed")
    run = Run(Namespace(namespace, tenant, model), parent, start, tokens, int.from_bytes(max_age[:4], "little"))
    return Header(run, size, body_size, checksum)
