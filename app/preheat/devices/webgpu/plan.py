"""Cuts a batch into workgroups of attention, and packs it as shaders/include/plan.wgsl reads it."""

import struct
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np

from preheat.devices.base import (
    MAX_BIASES,
    MAX_SEQUENCES,
    PAGE_SIZE,
    AttentionShape,
    Batch,
    SamplingStep,
    SequenceChunk,
)

_ALIGNMENT = 128  # keys; either kernel's block divides it
_WORTH_SHARING = 256  # keys
_LEVELS = 3  # of shared prefixes, such as a system prompt, then a document, then a question
_MAX_PARTS = 64
_ROW_WORDS, _PLACE_WORDS, _TILE_WORDS, _DRAW_WORDS = 5, 3, 9, 8


class Tiling(NamedTuple):
    """Of one attention kernel."""

    queries: int
    """In a tile."""
    least_keys: int
    """That are worth a part."""
    full_grid: int
    """The workgroups that keep a large GPU busy."""


NARROW = Tiling(4, 128, 1024)


class Grid(NamedTuple):
    tiles: int
    parts: int


class Plan(NamedTuple):
    words: array  # type: ignore[type-arg]
    wide: Grid
    narrow: Grid


@dataclass(slots=True)
class _Segment:
    """Some rows' attention over a range of keys."""

    rows: Sequence[int]
    owner: int
    """The span whose page table it reads."""
    begin: int
    end: int
    parts: int = 1


class Planner:
    def __init__(self, shape: AttentionShape, wide: Tiling, max_rows: int, pages: int) -> None:
        self._shape = shape
        self._wide = wide
        members = max_rows + MAX_SEQUENCES * _LEVELS
        self.most_parts = members + -(
            -(wide.full_grid * wide.queries + NARROW.full_grid * NARROW.queries) // shape.heads
        )
        by_sequence = pages + 2 + _DRAW_WORDS + 2 * MAX_BIASES
        by_member = 1 + shape.group * _TILE_WORDS
        self.most_words = 6 + max_rows * (_ROW_WORDS + _PLACE_WORDS + shape.head_size) + members * by_member
        self.most_words += MAX_SEQUENCES * by_sequence

    def plan(self, batch: Batch) -> Plan:
        spans, count = batch.spans, len(batch.tokens)
        firsts = [0, *accumulate(len(span.tokens) for span in spans)]
        streams = [at for at, span in enumerate(spans) if len(span.tokens) == 1]
        segments = [
            *self._shared(spans, firsts, streams, 0, _LEVELS),
            *(_Segment(range(*firsts[at : at + 2]), at, 0, s.end) for at, s in enumerate(spans) if len(s.tokens) > 1),
        ]
        wide, narrow = ([own for own in segments if (len(own.rows) > 1) == is_wide] for is_wide in (True, False))
        self._split(wide, self._wide)
        self._split(narrow, NARROW)

        words = array("I", bytes(4 * _ROW_WORDS * count))
        tables = []
        for span in spans:
            tables.append(len(words))
            words.extend(span.pages[: -(-span.end // PAGE_SIZE)])
        parts = [0] * count
        wide_tiles = self._tiles(wide, self._wide, batch.positions, tables, parts, words)
        narrow_tiles = self._tiles(narrow, NARROW, batch.positions, tables, parts, words)
        rows = zip(batch.tokens, batch.slots, batch.positions, accumulate(parts, initial=0), parts, strict=False)
        words[: _ROW_WORDS * count] = array("I", chain.from_iterable(rows))

        draws = b"".join(_pack(draw, words) for draw in batch.draws)
        header = array("I")
        # Late queries see the most keys. Started first, they do not hold up the end.
        for section in (batch.rotations.tobytes(), b"".join(wide_tiles[::-1]), b"".join(narrow_tiles)):
            header.append(len(words))
            words.frombytes(section)
        header.extend((len(words), len(words) + len(batch.picks)))
        words.extend(batch.picks)
        words.frombytes(draws)
        header.append(len(words))
        for span in spans if self._shape.convolutions else ():
            for before in range(len(span.tokens)):
                words.extend((span.slot, before, len(span.tokens) - 1 - before))
        return Plan(header + words, _grid(wide_tiles, wide), _grid(narrow_tiles, narrow))

    def _shared(
        self, spans: Sequence[SequenceChunk], firsts: list[int], streams: list[int], begin: int, levels: int
    ) -> Iterator[_Segment]:
        """The streams' keys from `begin` on, with those that several share read once."""
        probe = begin + _WORTH_SHARING
        groups: dict[int, list[int]] = {}
        for at in streams:
            can_share = levels and spans[at].start >= probe
            groups.setdefault(spans[at].pages[probe // PAGE_SIZE - 1] if can_share else ~at, []).append(at)
        for group in groups.values():
            is_worth_a_tile = len(group) > 1 and len(group) * self._shape.group > self._wide.queries // 2
            if is_worth_a_tile and (end := _common_keys([spans[at] for at in group])) >= probe:
                yield _Segment([firsts[at] for at in group], group[0], begin, end)
                yield from self._shared(spans, firsts, group, end, levels - 1)
            else:
                yield from (_Segment([firsts[at]], at, begin, spans[at].end) for at in group)

    def _split(self, segments: list[_Segment], tiling: Tiling) -> None:
        """Few queries over many keys would leave the GPU idle, so their keys are shared out in parts."""
        shape = self._shape
        work = sum(-(-len(own.rows) * shape.group // tiling.queries) * (own.end - own.begin) for own in segments)
        for own in segments:
            keys = own.end - own.begin
            even = keys * tiling.full_grid // (work * shape.kv_heads)
            own.parts = max(min(even, keys // tiling.least_keys, _MAX_PARTS), 1)

    def _tiles(
        self,
        segments: list[_Segment],
        tiling: Tiling,
        positions: Sequence[int],
        tables: list[int],
        parts: list[int],
        words: array,  # type: ignore[type-arg]
    ) -> list[bytes]:
        """It adds the segments' parts to their rows' `parts`, and the lists of their rows to `words`."""
        tiles, group = [], self._shape.group
        for own in segments:
            rows, keys, shares = own.rows, (tables[own.owner], own.begin), (parts[own.rows[0]], own.parts)
            for first in range(0, len(rows) * group, tiling.queries):
                seen = [positions[row] for row in rows[first // group : (first + tiling.queries - 1) // group + 1]]
                last = min(max(seen), own.end - 1)
                tiles.append(struct.pack("9I", len(words), len(rows), first, *keys, last, min(seen), *shares))
            words.extend(rows)
            for row in rows:
                parts[row] += own.parts
        return tiles


def _common_keys(spans: list[SequenceChunk]) -> int:
    pages = min(span.start for span in spans) // PAGE_SIZE
    tables = np.array([span.pages[:pages] for span in spans])
    differing = np.flatnonzero((tables != tables[0]).any(axis=0))
    return int(differing[0] if len(differing) else pages) * PAGE_SIZE // _ALIGNMENT * _ALIGNMENT


def _grid(tiles: list[bytes], segments: list[_Segment]) -> Grid:
    return Grid(len(tiles), max((own.parts for own in segments), default=0))


def _pack(draw: SamplingStep, words: array) -> bytes:  # type: ignore[type-arg]
    """Its biases go into `words`."""
    start = len(words)
    words.extend(draw.bias)
    words.frombytes(array("f", draw.bias.values()).tobytes())
    counts = (draw.vocabulary, draw.top_k, len(draw.bias), start)
    return struct.pack("4I4f", *counts, draw.temperature, draw.top_p, draw.min_p, draw.uniform)
