"""These functions decide where a prompt's prefill resumes, and what to load from the lower tiers first.

A model with only attention can resume at any token of its match. A hybrid model can resume only at a checkpoint.
"""

from collections.abc import Sequence
from itertools import islice, takewhile
from typing import NamedTuple

from preheat.cache.device.page_pool import PagePool
from preheat.cache.index.checkpoints import Checkpoint
from preheat.cache.index.tree import Match, Node
from preheat.cache.tiers.base import TierRead
from preheat.cache.tiers.cost_model import plan_reads, reads_from_fastest_tiers
from preheat.identity import Namespace
from preheat.kv_layout import PAGE_SIZE
from preheat.utils.tokens import pack_tokens


class ResumePoint(NamedTuple):
    """This is where a prompt can resume with what the device holds now."""

    prompt_length: int
    tokens_on_device: int
    """The device has pages for this many of the prompt's tokens."""
    match: Match
    """The model can use this much of those pages."""
    checkpoint: Node | None = None
    """A hybrid model needs this checkpoint, which lies at the end of the match."""


class LoadPlan(NamedTuple):
    """A plan lists the reads that bring the first `length` tokens of a prompt to the device."""

    on_device: Match
    """These whole pages are on the device already, and the reads follow them."""
    reads: list[TierRead]
    length: int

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
    return ResumePoint(len(tokens), on_device.length, usable.up_to(deepest.position), deepest.parts[0])


def plan_load(
    pool: PagePool, namespace: Namespace, tokens: Sequence[int], on_device: Match, longest: Match
) -> LoadPlan | None:
    """Returns what to load from the lower tiers, or None if nothing is worth it. `longest` is the match in any tier."""
    checkpoints = deepest_checkpoints(pool, namespace, tokens, longest)
    if pool.state_pool:
        longest = longest.up_to(checkpoints[0].position if checkpoints else 0)
    adds_hidden_state = longest.last_hidden_state and not on_device.last_hidden_state
    is_better = longest.length > on_device.length or adds_hidden_state
    if not (is_better or checkpoints):
        return None

    reads: list[TierRead] = []
    pages_on_device = len(list(takewhile(pool.table.locations.__contains__, longest.nodes)))
    if is_better and pages_on_device < len(longest.nodes):
        tokens_gained = longest.length - find_resume_point(pool, namespace, tokens, on_device).match.length
        reads = plan_reads(pool.tiers, longest.nodes[pages_on_device:], tokens_gained, pool.layout, pool.cost_model)
        if not reads:
            return None
    if state_pool := pool.state_pool:
        for checkpoint in checkpoints:
            if checkpoint.parts[0] not in state_pool.table.locations:
                reads += reads_from_fastest_tiers(pool.tiers, checkpoint.parts, state_pool.layout)
    if not reads:
        return None
    whole_pages = min(longest.length // PAGE_SIZE, pages_on_device)
    return LoadPlan(Match(longest.nodes[:whole_pages], whole_pages * PAGE_SIZE), reads, longest.length)


def deepest_checkpoints(pool: PagePool, namespace: Namespace, tokens: Sequence[int], match: Match) -> list[Checkpoint]:
    """Returns the deepest checkpoint of a match in any tier, and sometimes the next deepest as a fallback.

    A checkpoint at the very end of the prompt is of use only with the prompt's last hidden state. If the match has
    none, loading the last page may still bring one, since a snapshot's hidden states are read only with its KV.
    """
    if not pool.state_pool:
        return []
    deepest_first = pool.state_pool.along(namespace, pack_tokens(tokens), match, in_any_tier=True)
    deepest = next(deepest_first, None)
    if deepest is None:
        return []
    if deepest.position != len(tokens) or match.last_hidden_state:
        return [deepest]
    fallback = list(islice(deepest_first, 1))
    if match.nodes[-1] in pool.table.locations:
        return fallback
    return [deepest, *fallback]
