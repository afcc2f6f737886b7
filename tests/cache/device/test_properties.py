"""Random inserts, matches, cancels and evictions, against a plain set of prefixes."""

import random
from dataclasses import dataclass

import numpy as np
import pytest

from preheat.cache import Lease
from preheat.identity import Namespace
from tests.support.pages import Bench, namespace, state

SPACES = [namespace("a"), namespace("a", "salted"), namespace("b")]


@dataclass
class Request:
    space: Namespace
    tokens: list[int]
    prompt_length: int
    lease: Lease
    computed: int


def prefix_of(node):
    return (*prefix_of(node.parent), *np.frombuffer(node.tokens, "<u4").tolist()) if node else ()


def last_hidden_state(space, tokens):
    return str(state(space, tokens, len(tokens))).encode()


class Simulation:
    """The model learns of commits from the requests, and of evictions from the ledger's choice of victim."""

    def __init__(self, seed, pages):
        self.chance = random.Random(seed)
        self.bench = Bench(pages, {"b": pages // 3} if seed % 2 else {})
        self.live = []
        self.seen = [[]]
        self.prefixes = set()
        self.prompt_ends = set()
        table = self.bench.pool.table
        choose = table.victim

        def victim(tenant, may_evict_pinned=None):
            if node := choose(tenant, may_evict_pinned):
                self.forget(node)
            return node

        table.victim = victim

    def forget(self, victim):
        """What only this page held. A sibling may start with the same tokens."""
        assert not any(child in self.bench.pool.table.locations for child in victim.children)
        whole, start = prefix_of(victim), len(prefix_of(victim.parent))
        siblings = [prefix_of(node) for node in victim.parent.children if node is not victim]
        for end in range(start + 1, len(whole) + 1):
            self.prompt_ends.discard((victim.namespace, whole[:end]))
            if all(sibling[:end] != whole[:end] for sibling in siblings):
                self.prefixes.discard((victim.namespace, whole[:end]))

    def some_tokens(self, count):
        return self.chance.choices([0, 1, 256], k=count)  # few, so that branches are close and frequent

    def start(self):
        chance, space = self.chance, self.chance.choice(SPACES)
        base = chance.choice(self.seen)
        tokens = base[: chance.choice([len(base), chance.randint(0, len(base))])][:90]
        tokens += self.some_tokens(chance.choice([0, 0, 1, 7, 40]) or not tokens)
        self.seen.append(list(tokens))
        longest = max(n for n in range(len(tokens) + 1) if n == 0 or (space, tuple(tokens[:n])) in self.prefixes)
        is_repeat = (space, tuple(tokens)) in self.prompt_ends

        lease = self.bench.cache.acquire(self.bench.pool, space, tokens)
        if lease is None:
            assert self.live
            return
        assert lease.matched == longest
        assert lease.last_hidden_state in ([last_hidden_state(space, tokens)] + ([] if is_repeat else [None]))
        assert lease.cached == (longest if lease.last_hidden_state else min(longest, len(tokens) - 1))
        self.live.append(Request(space, tokens, len(tokens), lease, lease.cached))

    def advance(self, request):
        tokens = request.tokens
        if request.computed == len(tokens):
            if len(tokens) > 120 or not request.lease.grow(len(tokens) + 1):
                return self.end(request)
            tokens += self.some_tokens(1)
        end = min(request.computed + self.chance.randint(1, 30), len(tokens))
        self.bench.slots.compute(request.lease, request.space, tokens, request.computed, end)
        request.computed = end
        if end == request.prompt_length:
            self.commit(request, last_hidden_state(request.space, tokens))
            self.prompt_ends.add((request.space, tuple(tokens)))
        elif self.chance.random() < 0.5:
            self.commit(request)
        return None

    def commit(self, request, last=None):
        request.lease.commit(request.tokens, request.computed, last)
        self.prefixes |= {(request.space, tuple(request.tokens[: n + 1])) for n in range(request.computed)}

    def end(self, request):
        if self.chance.random() < 0.8:
            self.commit(request)
        self.live.remove(request)
        self.seen.append(request.tokens)
        request.lease.release()

    def check(self):
        pool, slots = self.bench.pool, self.bench.slots
        owners = {page: node.namespace for node, page in pool.table.locations.items()}
        assert len(owners) == len(pool.table.locations)
        for request in self.live:
            assert slots.holds(request.lease, request.space, request.tokens, request.computed)
            for page in request.lease.pages:
                assert owners.setdefault(page, request.space) == request.space
        assert sorted([*pool.free, *owners]) == list(range(slots.pages))
        counts, leased = self.bench.cache.pages(), {page for r in self.live for page in r.lease.pages}
        assert (counts.free, counts.in_use) == (len(pool.free), len(leased))
        assert all(node.holders or node.children for node in self.bench.context.index)


@pytest.mark.parametrize("pages", [9, 24, 2000], ids=["tiny", "tight", "roomy"])
@pytest.mark.parametrize("seed", range(10))
def test_the_match_is_the_longest_and_no_page_is_lost_or_shared(seed, pages):
    simulation = Simulation(seed, pages)
    chance = simulation.chance
    for _ in range(800):
        roll = chance.random()
        if not simulation.live or (roll < 0.2 and len(simulation.live) < 6):
            simulation.start()
        elif roll < 0.85:
            simulation.advance(chance.choice(simulation.live))
        else:
            simulation.end(chance.choice(simulation.live))
        simulation.check()
    while simulation.live:
        simulation.end(simulation.live[0])
    simulation.check()
    assert (simulation.bench.cache.usage()["device"].evictions > 0) == (pages < 2000)
