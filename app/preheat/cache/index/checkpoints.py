"""Checkpoints hold the state that cannot be rewound: a recurrent layer's, or a sliding window that drops its past.

A checkpoint is one or more leaves of the index, under the last whole page before its position. So it is offloaded,
evicted, pinned and purged like any page. In place of 16 tokens, each leaf has a label from `labels.py`.

    page ── page ─┬─ page ── ...
                  ├─ [mark, 5 tokens, marks]      a small state of a fixed size, after 37 tokens
                  ├─ [mark, part 0 of 2, ...]     a state of any size, in parts that every tier can take
                  └─ [mark, part 1 of 2, ...]
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from blake3 import blake3

from preheat.cache.context import CacheContext
from preheat.cache.index.labels import DIGEST_BYTES, PartLabel, SmallCheckpointLabel
from preheat.cache.index.tree import Node, NodeFilter
from preheat.cache.tiers.base import AnyTier
from preheat.cache.write_options import Retention
from preheat.identity import STATE_MARK, Namespace
from preheat.kv_layout import PAGE_SIZE, Chunks
from preheat.utils.units import MIB

PART_BYTES = 32 * MIB


class Checkpoint(NamedTuple):
    """A checkpoint is a model's state after the first `position` tokens, held by these leaves in order."""

    position: int
    parts: Sequence[Node]


def label_parts(tokens: bytes, position: int, content: Chunks) -> list[PartLabel]:
    """Returns the labels that cut the `content` of a new checkpoint into parts."""
    hasher = blake3()
    for array in content.arrays:
        hasher.update(array.data)
    return PartLabel.for_all_parts(tokens, position, hasher.digest(DIGEST_BYTES), content.size, PART_BYTES)


def checkpoints_along(
    context: CacheContext, namespace: Namespace, tokens: bytes, path: Sequence[Node], limit: int, is_usable: NodeFilter
) -> Iterator[Checkpoint]:
    """Yields the checkpoints of a prompt up to position `limit`, the deepest first. `path` is the prompt's pages."""
    for whole_pages in range(limit // PAGE_SIZE, -1, -1):
        children = path[whole_pages - 1].children if whole_pages else context.index.first_pages(namespace)
        # Most pages have the next page as their only child, and this test passes over them quickly.
        if len(children) > 1 or (children and children[0].is_checkpoint):
            parent = children[0].parent
            assert parent
            checkpoints = _checkpoints_under(parent, tokens, is_usable)
            for checkpoint in sorted(checkpoints, key=lambda checkpoint: -checkpoint.position):
                if 0 < checkpoint.position <= limit:
                    yield checkpoint


def rank_checkpoints(
    context: CacheContext,
    tiers: Sequence[AnyTier],
    deepest_first: Sequence[Checkpoint],
    needed_positions: Collection[int],
    token_bytes: int,
    retention: Retention,
) -> tuple[list[Checkpoint], list[Checkpoint]]:
    """Renews a prompt's checkpoints that serve a needed position, marks the expendable ones, and returns both.

    A conversation leaves a checkpoint behind at each turn. If one is larger than the pages since the checkpoint
    before it, it saves fewer tokens for each byte than they do, so it is the first to go when room is needed.
    """
    positions = [checkpoint.position for checkpoint in deepest_first]
    serving_positions = {next((each for each in positions if each <= needed), 0) for needed in needed_positions}
    serving = []
    expendable = []
    last_kept_position = 0
    for checkpoint in reversed(deepest_first):
        first_part = checkpoint.parts[0]
        page_bytes_since_kept = (checkpoint.position - last_kept_position) * token_bytes
        if checkpoint.position in serving_positions:
            serving.append(checkpoint)
            renew_checkpoint(context, tiers, checkpoint.parts, retention)
            pin_checkpoint(context, checkpoint, (first_part.parent or first_part).pinned_until)
        elif PartLabel.unpack(first_part.tokens).total_bytes > page_bytes_since_kept:
            expendable.append(checkpoint)
            for tier in tiers:
                tier.table.mark_expendable(checkpoint.parts)
            continue
        last_kept_position = checkpoint.position
    return serving, expendable


def renew_checkpoint(
    context: CacheContext, tiers: Sequence[AnyTier], parts: Sequence[Node], retention: Retention
) -> None:
    """Records that a request with this retention has made or used these leaves."""
    for part in parts:
        part.retention = retention.widened(part.retention)
        part.last_used = context.clock()
    for tier in tiers:
        tier.table.unmark_expendable(parts)
        tier.touch(parts)


def pin_checkpoint(context: CacheContext, checkpoint: Checkpoint, until: float) -> None:
    """Pins a checkpoint, without which its pinned prefix is of no use. Losing all its parts breaks only one pin."""
    for number, part in enumerate(checkpoint.parts):
        context.pins.add(part, until, is_intact=number == 0)


def _checkpoints_under(parent: Node, tokens: bytes, is_usable: NodeFilter) -> Iterator[Checkpoint]:
    """Yields the checkpoints under one page that belong to this prompt, and of which every part is usable."""
    page_end = parent.token_start + PAGE_SIZE
    parts_by_first_label: defaultdict[PartLabel, list[Node]] = defaultdict(list)
    for leaf in filter(is_usable, parent.extensions(STATE_MARK)):
        if PartLabel.is_part(leaf.tokens):
            parts_by_first_label[PartLabel.unpack(leaf.tokens)._replace(number=0)].append(leaf)
            continue
        position = page_end + SmallCheckpointLabel.unpack(leaf.tokens).tail_length
        if leaf.tokens == SmallCheckpointLabel.for_position(tokens, position).pack():
            yield Checkpoint(position, [leaf])
    for label, parts in parts_by_first_label.items():
        position = page_end + label.tail_length
        if len(parts) == label.part_count and label.has_tail_of(tokens, position):
            yield Checkpoint(position, sorted(parts, key=lambda part: PartLabel.unpack(part.tokens).number))
