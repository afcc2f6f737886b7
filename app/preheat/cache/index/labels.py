"""A label names state that is not the KV of 16 tokens, so that the index and the tiers can treat it as a page.

Such state is stored as one page, whose 16 "tokens" are the label's 64 bytes. There are four kinds:

    SmallCheckpointLabel   [mark, tail tokens, marks]             a checkpoint of rolling buffers, in one page
    PartLabel              [mark, part mark, tail, size, number]  one part of a checkpoint of any size
    EncoderLabel           [hash of the input, size, zeros]       the cross-attention KV of an encoder's output
    WholeSlotLabel         [length, size, zeros, hash of tokens]  a whole llama.cpp slot, as release 0.1.0 stored it

A checkpoint's *tail* is the tokens between the last whole page and the checkpoint's position.

The bytes of every label are a stored format, which docs/snapshot-format.md describes.
"""

import struct
from typing import NamedTuple, Self

import numpy as np
from blake3 import blake3

from preheat.cache.index.chain import PACKED_PAGE_BYTES
from preheat.identity import STATE_MARK
from preheat.kv_layout import OPAQUE, PAGE_SIZE, Chunks, RowLayout, Rows
from preheat.utils.tokens import TOKEN_BYTES, unpack_tokens

DIGEST_BYTES = 16
"""The hashes in a `PartLabel` have this many bytes."""

_PART_MARK = STATE_MARK + b"\xfe\xff\xff\xff"
_PART_FIELDS = struct.Struct("<I16s16sQQI")
_ENCODER_FIELDS = struct.Struct("<32sI28x")
_WHOLE_SLOT_FIELDS = struct.Struct("<II24x32s")


class SmallCheckpointLabel(NamedTuple):
    """This label names a checkpoint that is one page, and whose size its model knows."""

    tail: bytes

    @classmethod
    def for_position(cls, tokens: bytes, position: int) -> Self:
        """Returns the label of the checkpoint after the first `position` of these packed tokens."""
        return cls(_tail(tokens, position))

    @classmethod
    def unpack(cls, label: bytes) -> Self:
        words = (label[start : start + TOKEN_BYTES] for start in range(0, PACKED_PAGE_BYTES, TOKEN_BYTES))
        return cls(b"".join(word for word in words if word != STATE_MARK))

    def pack(self) -> bytes:
        return (STATE_MARK + self.tail).ljust(PACKED_PAGE_BYTES, STATE_MARK[:1])

    @property
    def tail_length(self) -> int:
        return len(self.tail) // TOKEN_BYTES


class PartLabel(NamedTuple):
    """This label names one part of a checkpoint that may be too large for a tier to take at once."""

    tail_length: int
    tail_digest: bytes
    content_digest: bytes
    """This hashes the whole checkpoint, or is random. Two saves of one position can differ, and must never be mixed."""
    total_bytes: int
    part_bytes: int
    """Every part but the last has this many bytes."""
    number: int

    @classmethod
    def for_all_parts(
        cls, tokens: bytes, position: int, content_digest: bytes, total_bytes: int, part_bytes: int
    ) -> list[Self]:
        """Returns the labels of the checkpoint after the first `position` of these packed tokens, in order."""
        first = cls(position % PAGE_SIZE, _tail_digest(tokens, position), content_digest, total_bytes, part_bytes, 0)
        return [first._replace(number=number) for number in range(first.part_count)]

    @staticmethod
    def is_part(label: bytes) -> bool:
        """Tells a packed `PartLabel` from a packed `SmallCheckpointLabel`."""
        return label.startswith(_PART_MARK)

    @classmethod
    def unpack(cls, label: bytes) -> Self:
        return cls(*_PART_FIELDS.unpack_from(label, len(_PART_MARK)))

    def pack(self) -> bytes:
        return _PART_MARK + _PART_FIELDS.pack(*self)

    def has_tail_of(self, tokens: bytes, position: int) -> bool:
        """Says whether the checkpoint's tail is the one that these packed tokens have before `position`."""
        return self.tail_digest == _tail_digest(tokens, position)

    @property
    def part_count(self) -> int:
        return -(-self.total_bytes // self.part_bytes)

    @property
    def start(self) -> int:
        """Returns the offset of this part in the checkpoint's bytes."""
        return self.number * self.part_bytes

    @property
    def size(self) -> int:
        """Returns how many bytes this part has, without its padding."""
        return min(self.part_bytes, self.total_bytes - self.start)

    @property
    def layout(self) -> RowLayout:
        return opaque_layout(self.size)

    def as_page(self, content: Chunks) -> Rows:
        """Copies this part's bytes into a new page of its layout."""
        return opaque_page(content, self.layout)

    def content_of(self, page: Rows) -> Rows:
        """Returns this part's bytes from its page, without the padding."""
        return page.reshape(-1)[: self.size]


class EncoderLabel(NamedTuple):
    """This label names state that depends on the whole of one input. It is a first page of its namespace."""

    input_digest: bytes
    size: int
    """The state's owner chooses the unit, such as audio frames, and derives the row layout from this number."""

    @classmethod
    def unpack(cls, label: bytes) -> Self:
        return cls(*_ENCODER_FIELDS.unpack(label))

    def as_tokens(self) -> list[int]:
        return unpack_tokens(_ENCODER_FIELDS.pack(*self))

    @staticmethod
    def leading_tokens(input_digest: bytes) -> list[int]:
        """Returns the start of an input's label, which is enough to find the label before its size is known."""
        return unpack_tokens(input_digest)


class WholeSlotLabel(NamedTuple):
    """This label names the llama.cpp slot file of one prefix. It is a first page of its namespace."""

    length: int
    file_bytes: int
    tokens_digest: bytes
    """This is the BLAKE3 hash of the prefix's packed tokens."""

    @classmethod
    def unpack(cls, label: bytes) -> Self:
        return cls(*_WHOLE_SLOT_FIELDS.unpack(label))

    def as_tokens(self) -> list[int]:
        return unpack_tokens(_WHOLE_SLOT_FIELDS.pack(*self))

    @property
    def layout(self) -> RowLayout:
        return opaque_layout(self.file_bytes)


def opaque_layout(size: int) -> RowLayout:
    """Returns the layout of `size` bytes that are padded with zeros to 16 equal rows, to pass for a page."""
    row_bytes = -(-size // PAGE_SIZE)
    return RowLayout(OPAQUE, ((row_bytes, 0),))


def opaque_page(content: Chunks, layout: RowLayout) -> Rows:
    """Copies bytes into a new page of their opaque layout."""
    page = np.empty((PAGE_SIZE, layout.token_bytes), np.uint8)
    content.copy_to(page.reshape(-1))
    page.reshape(-1)[content.size :] = 0
    return page


def _tail(tokens: bytes, position: int) -> bytes:
    return tokens[position // PAGE_SIZE * PACKED_PAGE_BYTES : position * TOKEN_BYTES]


def _tail_digest(tokens: bytes, position: int) -> bytes:
    return blake3(_tail(tokens, position)).digest(DIGEST_BYTES)
