"""These functions decide where a prompt's prefill resumes, and what to load from the lower tiers first.

A model that keeps all its KV can resume at any token of its match. One with a state pool can only at a checkpoint.
"""

from collections.abc import Iterator, Sequence
from itertools import islice, takewhile
from typing import NamedTuple

from preheat.cache.device.page_pool import PagePool
from preheat.cache.device.state_offload import HeldCheckpoint
from preheat.cache.device.state_pool import StatePool
from preheat.cache.index.checkpoints import Checkpoint
from preheat.cache.index.tree import Match, Node
from preheat.cache.tiers.base import TierRead
from preheat.cache.tiers.cost_model import decline_reads, plan_reads, reads_from_fastest_tiers
from preheat.identity import Namespace
from preheat.kv_layout import PAGE_SIZE
from preheat.utils.tokens import pack_tokens

_MAX_CANDIDATES = 8  # If none of a prompt's so many deepest checkpoints is worth loading, the prompt is computed.


class ResumePoint(NamedTuple):
    """This is where a prompt can resume with what the device holds now."""

    prompt_length: int
    tokens_on_device: int
    """The device has pages for this many of the prompt's tokens."""
    match: Match
    """The model can use this much of those pages."""
    checkpoint: HeldCheckpoint | None = None
    """A model with a state pool needs this checkpoint, which lies at the end of the match."""


class LoadPlan(NamedTuple):
    """A plan lists the reads that bring the first `length` tokens of a prompt to the device."""

    on_device: Match
    """These whole pages are on the device already, and the reads follow them."""
    reads: list[TierRead]
    length: int
    checkpoint: Checkpoint | None = None
    """If this checkpoint has to be loaded, the last reads are of its parts."""
    resumable: int = 0
    """Without the checkpoint, the prompt would resume after this many tokens."""

    @property
    def nodes(self) -> list[Node]:
        """Returns all the pages and checkpoints that the plan relies on."""
        return [*self.on_device.nodes, *(node for read in self.reads for node in read.nodes)]


def find_resume_point(pool: PagePool, namespace: Namespace, tokens: Sequence[int], on_device: Match) -> ResumePoint:
    """Returns how much of its match on the device the pool's model can resume from."""
    if not pool.state_pool:
        return ResumePoint(len(tokens), on_device.length, on_device)
    usable = on_device.up_to(on_device.tokens_to_skip(len(tokens)))
    deepest = next(pool.state_pool.along(namespace, pack_tokens(tokens), usable, in_any_tier=False), None)
    if deepest is None:
        return ResumePoint(len(tokens), on_device.length, Match([], 0))
    held = pool.state_pool.table.locations[deepest.parts[0]]
    return ResumePoint(len(tokens), on_device.length, usable.up_to(deepest.position), held)


def plan_load(
    pool: PagePool, namespace: Namespace, tokens: Sequence[int], on_device: Match, longest: Match
) -> LoadPlan | None:
    """Returns what to load from the lower tiers, or None if nothing is worth it. `longest` is the match in any tier."""
    if pool.state_pool:
        return _plan_load_of_checkpoint(pool, pool.state_pool, namespace, tokens, on_device, longest)
    adds_hidden_state = longest.last_hidden_state and not on_device.last_hidden_state
    if longest.length <= on_device.length and not adds_hidden_state:
        return None
    pages_on_device = _count_pages_on_device(pool, longest)
    if pages_on_device == len(longest.nodes):
        return None
    tokens_gained = longest.length - on_device.length
    reads = plan_reads(pool.tiers, longest.nodes[pages_on_device:], tokens_gained, pool.layout, pool.cost_model)
    return LoadPlan(_whole_pages(longest, pages_on_device), reads, longest.length) if reads else None


def usable_checkpoints(
    pool: PagePool, namespace: Namespace, tokens: Sequence[int], match: Match
) -> Iterator[Checkpoint]:
    """Yields the checkpoints of a match from which the prompt could resume, in any tier and the deepest first.

    A checkpoint at the very end of the prompt is of use only with the prompt's last hidden state. If the match has
    none, loading the last page may still bring one, since a snapshot's hidden states are read only with its KV.
    """
    assert pool.state_pool
    if match.length == len(tokens) and not match.last_hidden_state and _is_covered(pool, match.nodes[-1]):
        match = match.up_to(len(tokens) - 1)
    return pool.state_pool.along(namespace, pack_tokens(tokens), match, in_any_tier=True)


def _plan_load_of_checkpoint(
    pool: PagePool, state_pool: StatePool, namespace: Namespace, tokens: Sequence[int], on_device: Match, longest: Match
) -> LoadPlan | None:
    """Plans to load the deepest checkpoint that is worth it, and the pages before it. No part of that helps alone."""
    if not pool.tiers:
        return None
    kind = state_pool.kind
    resumable = find_resume_point(pool, namespace, tokens, on_device).match.length
    for checkpoint in islice(usable_checkpoints(pool, namespace, tokens, longest), _MAX_CANDIDATES):
        if checkpoint.position <= resumable:
            break
        match = longest.up_to(checkpoint.position)
        needs_hidden_state = checkpoint.position == len(tokens) and not on_device.last_hidden_state
        has_pages = checkpoint.position <= on_device.length and not needs_hidden_state
        pages_on_device = _count_pages_on_device(pool, match)
        pages = [] if has_pages else match.nodes[pages_on_device:]
        parts = [] if checkpoint.parts[0] in state_pool.table.locations else checkpoint.parts
        reads = reads_from_fastest_tiers(pool.tiers, pages, pool.layout)
        for part in parts:
            reads += reads_from_fastest_tiers(pool.tiers, [part], kind.layout_of(part.tokens))
        if not reads or sum(len(read.nodes) for read in reads) < len(pages) + len(parts):
            continue

        size = len(pages) * PAGE_SIZE * pool.layout.token_bytes + (kind.stored_bytes(match.length) if parts else 0)
        if pool.cost_model.favour_loading(size, match.length - resumable, sum(read.seconds for read in reads)):
            shared_pages = _whole_pages(match, pages_on_device)
            return LoadPlan(shared_pages, reads, match.length, checkpoint if parts else None, resumable)
        decline_reads(reads)
    return None


def _is_covered(pool: PagePool, page: Node) -> bool:
    """Says whether the device has this page, or a longer one that would stand in for it if it were loaded."""
    assert page.parent
    return any(each in pool.table.locations for each in page.parent.extensions(page.tokens))


def _count_pages_on_device(pool: PagePool, match: Match) -> int:
    return len(list(takewhile(pool.table.locations.__contains__, match.nodes)))


def _whole_pages(match: Match, max_pages: int) -> Match:
    """Returns the start of a match, with at most so many pages, of which none is partly matched."""
    whole_pages = min(match.length // PAGE_SIZE, max_pages)
    return Match(match.nodes[:whole_pages], whole_pages * PAGE_SIZE)
