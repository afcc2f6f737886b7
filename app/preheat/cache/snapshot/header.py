"""A snapshot's header holds all that the index needs, under a checksum of its own, so start-up reads no state."""

import struct
from collections.abc import Callable
from dataclasses import dataclass

from blake3 import blake3

from preheat.identity import Key, Namespace
from preheat.kv_layout import PAGE_SIZE
from preheat.utils.tokens import TOKEN_BYTES
from preheat.utils.units import MIB

FORMAT_VERSION = 1
MAGIC = b"PREHEAT\0"
MAX_HEADER_BYTES = 1 * MIB
ALIGNMENT_BYTES = 16
"""The body, and each plane of state in it, starts at a multiple of this."""

_PREAMBLE = struct.Struct("<8sII")
"""Every version starts with the magic, the version, and the length of the header, which ends with its checksum."""
_FIXED_FIELDS = struct.Struct("<Q32sQ32s32sII")
"""These are the body's length and checksum, the model's tag, the namespace's and the parent's keys, the first token's
position, and the number of tokens. The tokens, the tenant and the maximum age follow."""
_MAX_AGE_BYTES = 4
_CHECKSUM_BYTES = 32


class DamagedSnapshot(Exception):
    """The bytes are not a sound snapshot. The message says why, as a clause about "it"."""


class NewerSnapshot(Exception):
    """A later release wrote the snapshot, in a format that this one cannot read."""


@dataclass(frozen=True)
class PageRun:
    """A run names consecutive pages of one prompt. Only the last of them can be partial."""

    namespace: Namespace
    parent_key: Key
    """This is the key of the page before the run, or the namespace's if the run starts the prompt."""
    token_start: int
    tokens: bytes
    max_age: int = 0
    """The pages may stay for this many seconds after their last use. 0 leaves that to the operator."""

    @property
    def length(self) -> int:
        """Returns the number of tokens."""
        return len(self.tokens) // TOKEN_BYTES


@dataclass(frozen=True)
class Header:
    """This is a decoded header. `size` is its own length in bytes, and so the offset of the body."""

    run: PageRun
    size: int
    body_size: int
    body_checksum: bytes


def header_size(run: PageRun) -> int:
    """Returns the length in bytes of this run's header, with its padding and checksum."""
    size = _PREAMBLE.size + _FIXED_FIELDS.size + len(run.tokens) + len(_tenant_and_max_age(run)) + _CHECKSUM_BYTES
    padding = -size % ALIGNMENT_BYTES
    return size + padding


def encode_header(run: PageRun, body: memoryview) -> bytes:
    """Returns the header that goes before this body."""
    size = header_size(run)
    namespace = run.namespace
    fixed_fields = _FIXED_FIELDS.pack(
        len(body), blake3(body).digest(), namespace.model, namespace.key, run.parent_key, run.token_start, run.length
    )
    content = _PREAMBLE.pack(MAGIC, FORMAT_VERSION, size) + fixed_fields + run.tokens + _tenant_and_max_age(run)
    content = content.ljust(size - _CHECKSUM_BYTES, b"\0")
    return content + blake3(content).digest()


def read_header(read: Callable[[int], bytes]) -> Header:
    """Reads a header, or raises `DamagedSnapshot` or `NewerSnapshot`. `read` returns the snapshot's next bytes."""
    preamble = read(_PREAMBLE.size)
    if len(preamble) < _PREAMBLE.size or not preamble.startswith(MAGIC):
        raise DamagedSnapshot("it does not start like a snapshot")
    _, version, size = _PREAMBLE.unpack(preamble)
    if not _PREAMBLE.size + _CHECKSUM_BYTES <= size <= MAX_HEADER_BYTES:
        raise DamagedSnapshot("its header's length is impossible")
    data = preamble + read(size - _PREAMBLE.size)
    content = data[:-_CHECKSUM_BYTES]
    if len(data) < size or blake3(content).digest() != data[-_CHECKSUM_BYTES:]:
        raise DamagedSnapshot("its header fails its checksum")
    # The version counts only after the checksum, or a damaged file could pass for a newer one and be kept.
    if version > FORMAT_VERSION:
        raise NewerSnapshot(f"it has format version {version}, and this release reads up to {FORMAT_VERSION}")

    try:
        fixed_fields = _FIXED_FIELDS.unpack_from(content, _PREAMBLE.size)
        body_size, body_checksum, model_tag, namespace_key, parent_key, token_start, num_tokens = fixed_fields
        tokens_offset = _PREAMBLE.size + _FIXED_FIELDS.size
        tenant_offset = tokens_offset + num_tokens * TOKEN_BYTES
        tokens = content[tokens_offset:tenant_offset]
        raw_tenant, _, raw_max_age = content[tenant_offset:].partition(b"\0")
        tenant = raw_tenant.decode()
    except (struct.error, UnicodeDecodeError):
        raise DamagedSnapshot("its header is malformed") from None
    has_fitting_parent = (token_start == 0) == (parent_key == namespace_key)
    if not (tokens and tenant and has_fitting_parent) or token_start % PAGE_SIZE:
        raise DamagedSnapshot("its header is malformed")
    max_age = int.from_bytes(raw_max_age[:_MAX_AGE_BYTES], "little")
    run = PageRun(Namespace(namespace_key, tenant, model_tag), parent_key, token_start, tokens, max_age)
    return Header(run, size, body_size, body_checksum)


def _tenant_and_max_age(run: PageRun) -> bytes:
    """Returns the header's last two fields. The age's trailing zeros are left out, since the padding reads the same."""
    return run.namespace.tenant.encode() + b"\0" + run.max_age.to_bytes(_MAX_AGE_BYTES, "little").rstrip(b"\0")
