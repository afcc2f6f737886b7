"""Checkpoints hold the state that cannot be rewound: a recurrent layer's, or a sliding window that drops its past.

A checkpoint is one or more leaves of the index, under the last whole page before its position. So it goes down the
tiers, and is evicted, pinned and purged, like any page. In place of 16 tokens, each leaf has a label.

    page ── page ─┬─ page ── ...
                  ├─ [mark, 5 tokens, marks]      a small state of a fixed size, after 37 tokens
                  ├─ [mark, part 0 of 2, ...]     a state of any size, in parts that every tier can take
                  └─ [mark, part 1 of 2, ...]

The labels are a stored format, which docs/snapshot-format.md describes.
"""

import struct
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

from blake3 import blake3

from preheat.cache.context import CacheContext
from preheat.cache.index.tree import PAGE_BYTES, Node, Usable
from preheat.cache.tiers.base import AnyTier
from preheat.cache.write_options import Retention
from preheat.identity import STATE_MARK, Namespace
from preheat.kv_layout import OPAQUE, PAGE_SIZE, RowLayout
from preheat.utils.tokens import TOKEN_BYTES
from preheat.utils.units import MIB

PART_BYTES = 32 * MIB
DIGEST_BYTES = 16

_PART_MARK = STATE_MARK + b"\xfe\xff\xff\xff"
_PART_FIELDS = struct.Struct("<I16s16sQQI")


class Checkpoint(NamedTuple):
    position: int
    """The state has taken in this many tokens."""
    parts: Sequence[Node]


class PartLabel(NamedTuple):
    """Names one part of a checkpoint."""

    tail_length: int
    """This many tokens lie between the parent page and the checkpoint."""
    tail_digest: bytes
    content_digest: bytes
    """Two saves of one position can differ, and their parts must never be mixed."""
    total_bytes: int
    part_bytes: int
    number: int

    @classmethod
    def all_for(cls, tokens: bytes, position: int, content_digest: bytes, total_bytes: int) -> list[Self]:
        tail = _tail(tokens, position)
        first = cls(position % PAGE_SIZE, _digest(tail), content_digest, total_bytes, PART_BYTES, 0)
        return [first._replace(number=number) for number in range(first.part_count)]

    @classmethod
    def of(cls, part: Node) -> Self:
        return cls(*_PART_FIELDS.unpack_from(part.tokens, len(_PART_MARK)))

    @property
    def packed(self) -> bytes:
        return _PART_MARK + _PART_FIELDS.pack(*self)

    @property
    def part_count(self) -> int:
        return -(-self.total_bytes // self.part_bytes)

    @property
    def start(self) -> int:
        return self.number * self.part_bytes

    @property
    def size(self) -> int:
        return min(self.part_bytes, self.total_bytes - self.start)

    @property
    def layout(self) -> RowLayout:
        """A part is padded with zeros to 16 equal rows, so that the tiers can take it for a page."""
        return RowLayout(OPAQUE, ((-(-self.size // PAGE_SIZE), 0),))


def single_label(tokens: bytes, position: int) -> bytes:
    """Returns the label of a checkpoint that is one leaf, whose size its model knows."""
    return (STATE_MARK + _tail(tokens, position)).ljust(PAGE_BYTES, STATE_MARK[:1])


def checkpoints_along(
    context: CacheContext, namespace: Namespace, tokens: bytes, pages: Sequence[Node], limit: int, usable: Usable
) -> Iterator[Checkpoint]:
    """Yields the checkpoints of a prompt up to position `limit`, the deepest first. `pages` are the prompt's."""
    for depth in range(limit // PAGE_SIZE, -1, -1):
        children = pages[depth - 1].children if depth else context.index.first_pages(namespace)
        # Few pages have a checkpoint, and most have one child.
        if len(children) > 1 or (children and children[0].is_state):
            parent = children[0].parent
            assert parent
            found = _checkpoints_under(parent, tokens, usable)
            yield from sorted((each for each in found if 0 < each.position <= limit), key=lambda each: -each.position)


def renew(context: CacheContext, tiers: Sequence[AnyTier], parts: Sequence[Node], retention: Retention) -> None:
    """A request has made or used these leaves. They follow its retention, and are worth what their page is."""
    for part in parts:
        part.retention = retention.widened(part.retention)
        part.used = context.clock()
        part.use = part.parent.use if part.parent else None
    for tier in tiers:
        tier.table.reprieve(parts)
        tier.touch(parts)


def pin(context: CacheContext, checkpoint: Checkpoint, until: float) -> None:
    """A pinned prefix is of no use without its checkpoint. Losing that counts as one broken pin."""
    for number, part in enumerate(checkpoint.parts):
        context.pins.add(part, until, is_whole=number == 0)


def _checkpoints_under(parent: Node, tokens: bytes, usable: Usable) -> Iterator[Checkpoint]:
    page_end = (parent.depth + 1) * PAGE_SIZE
    parts_by_checkpoint: defaultdict[PartLabel, list[Node]] = defaultdict(list)
    for leaf in filter(usable, parent.extensions(STATE_MARK)):
        if leaf.tokens.startswith(_PART_MARK):
            parts_by_checkpoint[PartLabel.of(leaf)._replace(number=0)].append(leaf)
            continue
        words = (leaf.tokens[at : at + TOKEN_BYTES] for at in range(0, PAGE_BYTES, TOKEN_BYTES))
        position = page_end + sum(word != STATE_MARK for word in words)
        if leaf.tokens == single_label(tokens, position):
            yield Checkpoint(position, [leaf])
    for label, parts in parts_by_checkpoint.items():
        position = page_end + label.tail_length
        if len(parts) == label.part_count and label.tail_digest == _digest(_tail(tokens, position)):
            yield Checkpoint(position, sorted(parts, key=lambda part: PartLabel.of(part).number))


def _tail(tokens: bytes, position: int) -> bytes:
    return tokens[position // PAGE_SIZE * PAGE_BYTES : position * TOKEN_BYTES]


def _digest(tail: bytes) -> bytes:
    return blake3(tail).digest(DIGEST_BYTES)
