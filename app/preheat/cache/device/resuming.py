"""Where a request can go on from. Attention can anywhere in its match, and a hybrid model only at a checkpoint."""

from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from preheat.cache.device.page_pool import PagePool
from preheat.cache.device.state_pool import StatePool
from preheat.cache.index.checkpoints import Checkpoint
from preheat.cache.index.tree import Match, Node
from preheat.cache.tiers.base import Read
from preheat.cache.tiers.reading import plan_reads
from preheat.identity import Namespace
from preheat.kv_layout import PAGE_SIZE
from preheat.utils.tokens import pack_tokens


class Loading(NamedTuple):
    held: Match
    """The whole pages on the device that the reads follow."""
    reads: list[Read]
    length: int


def plan_loading(
    pool: PagePool, namespace: Namespace, tokens: Sequence[int], on_device: Match, longest: Match
) -> Loading | None:
    """What to bring up from the lower tiers first, if anything is worth it. `longest` is the match in any tier."""
    reads: list[Read] = []
    states: list[Checkpoint] = []
    if shelf := pool.shelf:
        states = deepest_states(pool, shelf, namespace, tokens, longest)
        longest = longest.up_to(states[0].position if states else 0)
    is_better = longest.length > on_device.length or (longest.activation and not on_device.activation)
    if not (is_better or states):
        return None
    held = next((at for at, node in enumerate(longest.nodes) if node not in pool.ledger.places), None)
    if held is not None and is_better:
        gain = longest.length - ready(pool, namespace, tokens, on_device)[0].length
        if not (reads := plan_reads(pool.tiers, longest.nodes[held:], gain, pool.layout, pool.speeds)):
            return None
    for _, [node] in states:
        if shelf and node not in shelf.ledger.places:
            reads += next(tier for tier in pool.tiers if node in tier.ledger.places).reads([node], shelf.layout)
    held = min(longest.length // PAGE_SIZE, len(longest.nodes) if held is None else held)
    return Loading(Match(longest.nodes[:held], held * PAGE_SIZE), reads, longest.length) if reads else None


def deepest_states(
    pool: PagePool, shelf: StatePool, namespace: Namespace, tokens: Sequence[int], match: Match
) -> list[Checkpoint]:
    """The deepest checkpoint in any tier.

    One at the prompt's end needs its activation. If only loading its page can tell, the one before comes with it.
    """
    found = shelf.along(namespace, pack_tokens(tokens), match, anywhere=True)
    states = list(islice(found, 1))
    if states and states[0].position == len(tokens) and not match.activation:
        states = [*(states if match.nodes[-1] not in pool.ledger.places else ()), *islice(found, 1)]
    return states


def ready(pool: PagePool, namespace: Namespace, tokens: Sequence[int], match: Match) -> tuple[Match, Node | None]:
    """As much of a match on the device as the model can go on from, and the checkpoint that it needs for that."""
    if not pool.shelf:
        return match, None
    usable = match if match.activation else match.up_to(min(match.length, len(tokens) - 1))
    state = next(pool.shelf.along(namespace, pack_tokens(tokens), usable, anywhere=False), None)
    return (usable.up_to(state.position), state.parts[0]) if state else (Match([], 0), None)
