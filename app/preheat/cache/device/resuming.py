"""Where a request can go on from. Attention can anywhere in its match, and a hybrid model only at a checkpoint."""

from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from preheat.cache.device.page_pool import PagePool
from preheat.cache.device.state_pool import StatePool
from preheat.cache.index.checkpoints import Checkpoint
from preheat.cache.index.tree import Match, Node
from preheat.cache.tiers.base import Read
from preheat.cache.tiers.read_ahead import plan_reads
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
    if state_pool := pool.state_pool:
        states = deepest_states(pool, state_pool, namespace, tokens, longest)
        longest = longest.up_to(states[0].position if states else 0)
    is_better = longest.length > on_device.length or (longest.last_hidden_state and not on_device.last_hidden_state)
    if not (is_better or states):
        return None
    held = next((at for at, node in enumerate(longest.nodes) if node not in pool.table.locations), None)
    if held is not None and is_better:
        gain = longest.length - ready(pool, namespace, tokens, on_device)[0].length
        if not (reads := plan_reads(pool.tiers, longest.nodes[held:], gain, pool.layout, pool.cost_model)):
            return None
    for _, [node] in states:
        if state_pool and node not in state_pool.table.locations:
            reads += next(tier for tier in pool.tiers if node in tier.table.locations).reads([node], state_pool.layout)
    held = min(longest.length // PAGE_SIZE, len(longest.nodes) if held is None else held)
    return Loading(Match(longest.nodes[:held], held * PAGE_SIZE), reads, longest.length) if reads else None


def deepest_states(
    pool: PagePool, state_pool: StatePool, namespace: Namespace, tokens: Sequence[int], match: Match
) -> list[Checkpoint]:
    """The deepest checkpoint in any tier.

    One at the prompt's end needs its activation. If only loading its page can tell, the one before comes with it.
    """
    found = state_pool.along(namespace, pack_tokens(tokens), match, anywhere=True)
    states = list(islice(found, 1))
    if states and states[0].position == len(tokens) and not match.last_hidden_state:
        states = [*(states if match.nodes[-1] not in pool.table.locations else ()), *islice(found, 1)]
    return states


def ready(pool: PagePool, namespace: Namespace, tokens: Sequence[int], match: Match) -> tuple[Match, Node | None]:
    """As much of a match on the device as the model can go on from, and the checkpoint that it needs for that."""
    if not pool.state_pool:
        return match, None
    usable = match if match.last_hidden_state else match.up_to(min(match.length, len(tokens) - 1))
    state = next(pool.state_pool.along(namespace, pack_tokens(tokens), usable, anywhere=False), None)
    return (usable.up_to(state.position), state.parts[0]) if state else (Match([], 0), None)
