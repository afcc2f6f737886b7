"""A `ChunkLayout` says which of vLLM's chunks make up a stretch of a prompt, and which make up a checkpoint."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

PAGE_TOKENS = 16
"""preheat's index has a node for every so many tokens."""

Extent = tuple[int, int]
"""An extent is the start and the stop of a stretch of bytes."""


class Chunk(NamedTuple):
    """This names a chunk within one request: by its group, and by the position after its last token."""

    group: int
    end: int


class Group(NamedTuple):
    """vLLM gives the layers of one group their blocks together."""

    number: int
    chunk_tokens: int
    window_chunks: int | None
    """To resume, the group needs only its last so many chunks. It is 1 for recurrent state, and None to need all."""
    extents: Sequence[Extent]
    """The group's layers fill only these parts of a slot. The rest has whatever another request left there."""

    @property
    def stored_bytes(self) -> int:
        return sum(stop - start for start, stop in self.extents)


@dataclass(frozen=True)
class ChunkLayout:
    """A *span* is the shortest stretch of whole pages that is also whole chunks, for each group that needs them all.

    Whatever else it takes to resume at some position is that position's checkpoint.
    """

    groups: tuple[Group, ...]
    slot_bytes: int
    hit_tokens: int
    """vLLM resumes only at multiples of this."""

    @cached_property
    def full_groups(self) -> list[Group]:
        return [group for group in self.groups if group.window_chunks is None]

    @cached_property
    def span_tokens(self) -> int:
        return math.lcm(PAGE_TOKENS, *(group.chunk_tokens for group in self.full_groups))

    @cached_property
    def span_bytes(self) -> int:
        return sum(group.stored_bytes * (self.span_tokens // group.chunk_tokens) for group in self.full_groups)

    @property
    def has_checkpoints(self) -> bool:
        return len(self.full_groups) < len(self.groups)

    @cached_property
    def hit_step(self) -> int:
        """A prompt can resume from preheat's tiers only at multiples of this."""
        return math.lcm(PAGE_TOKENS, self.hit_tokens) if self.has_checkpoints else self.span_tokens

    def hit_position(self, length: int) -> int:
        """Returns the last position, up to `length`, at which a prompt can resume from preheat's tiers."""
        return length // self.hit_step * self.hit_step

    def span_start(self, position: int) -> int:
        return position // self.span_tokens * self.span_tokens

    def span_chunks(self, end: int) -> list[Chunk]:
        """Returns the chunks of the span that ends at this position, in the order in which they are stored."""
        return [chunk for group in self.full_groups for chunk in _chunks_between(group, end - self.span_tokens, end)]

    def checkpoint_chunks(self, position: int) -> list[Chunk]:
        """Returns each group's window, or else its chunks after the last whole span, in their stored order."""
        chunks: list[Chunk] = []
        for group in self.groups if self.has_checkpoints else ():
            if group.window_chunks is None:
                start = self.span_start(position)
            else:
                start = max(math.ceil(position / group.chunk_tokens) - group.window_chunks, 0) * group.chunk_tokens
            chunks += _chunks_between(group, start, position)
        return chunks

    def chunks_to_resume(self, held: int, position: int) -> list[Chunk]:
        """Returns the chunks that take an engine on from its first `held` tokens to this position."""
        span_ends = range(self.span_start(held) + self.span_tokens, position + 1, self.span_tokens)
        return [*(chunk for end in span_ends for chunk in self.span_chunks(end)), *self.checkpoint_chunks(position)]


def merge_extents(extents: Iterable[Extent]) -> list[Extent]:
    """Returns the fewest extents that cover the same bytes, in order."""
    merged: list[Extent] = []
    for start, stop in sorted(extents):
        if merged and start <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(merged[-1][1], stop))
        else:
            merged.append((start, stop))
    return merged


def _chunks_between(group: Group, start: int, end: int) -> list[Chunk]:
    """Returns a group's chunks from one of its boundaries on. The last is partial if `end` is inside a block."""
    starts = range(start, end, group.chunk_tokens)
    return [Chunk(group.number, min(chunk_start + group.chunk_tokens, end)) for chunk_start in starts]
