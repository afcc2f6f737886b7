"""This test runs random overlapping requests on the device tier, and checks it against a plain set of prefixes."""

import random
from dataclasses import dataclass

import pytest

from preheat.cache import Lease
from preheat.identity import Namespace
from preheat.utils.tokens import unpack_tokens
from tests.support.pages import Bench, fake_kv, namespace_of

NAMESPACES = [namespace_of("a"), namespace_of("a", "salted"), namespace_of("b")]
VOCABULARY = [0, 1, 256]
"""With so few tokens, branches are frequent and close to each other."""
MAX_RUNNING = 6
ROOMY_PAGES = 2000


@dataclass
class RunningRequest:
    namespace: Namespace
    tokens: list[int]
    prompt_length: int
    lease: Lease
    computed: int


def prefix_of(node):
    """Returns all the tokens of the prefix that ends with this node."""
    return (*prefix_of(node.parent), *unpack_tokens(node.tokens)) if node else ()


def fake_hidden_state(namespace, tokens):
    return str(fake_kv(namespace, tokens, len(tokens))).encode()


class Simulation:
    """The simulation predicts what is cached from the requests' commits, and from the victims that the table picks."""

    def __init__(self, seed, device_pages):
        self.rng = random.Random(seed)
        self.bench = Bench(device_pages, quotas={"b": device_pages // 3} if seed % 2 else {})
        self.running = []
        self.past_sequences = [[]]
        # Both sets hold pairs of a namespace and tokens. An exact repeat of a whole prompt must skip every token.
        self.cached_prefixes = set()
        self.cached_prompts = set()

        table = self.bench.pool.table
        pick_run = table.extend_victim

        def pick_and_note_run(*arguments):
            run = pick_run(*arguments)
            for victim in reversed(run):
                assert all(child in run or child not in table.locations for child in victim.children)
                self.note_eviction(victim)
            return run

        table.extend_victim = pick_and_note_run

    def note_eviction(self, victim):
        """Forgets the prefixes that only this page held. A sibling may start with the same tokens."""
        tokens = prefix_of(victim)
        siblings = [prefix_of(node) for node in victim.parent.children if node is not victim]
        for end in range(len(prefix_of(victim.parent)) + 1, len(tokens) + 1):
            self.cached_prompts.discard((victim.namespace, tokens[:end]))
            if all(sibling[:end] != tokens[:end] for sibling in siblings):
                self.cached_prefixes.discard((victim.namespace, tokens[:end]))

    def random_prompt(self):
        """Returns a repeat of an earlier sequence, a continuation of one, or a branch off one."""
        earlier = self.rng.choice(self.past_sequences)
        shared_length = self.rng.choice([len(earlier), self.rng.randint(0, len(earlier))])
        tokens = earlier[: min(shared_length, 90)]
        new_length = self.rng.choice([0, 0, 1, 7, 40])
        if not tokens:
            new_length = max(new_length, 1)
        return tokens + self.rng.choices(VOCABULARY, k=new_length)

    def longest_cached_prefix(self, namespace, tokens):
        lengths = range(len(tokens), 0, -1)
        return next((length for length in lengths if (namespace, tuple(tokens[:length])) in self.cached_prefixes), 0)

    def start_request(self):
        namespace = self.rng.choice(NAMESPACES)
        tokens = self.random_prompt()
        self.past_sequences.append(list(tokens))
        longest = self.longest_cached_prefix(namespace, tokens)
        is_repeat = (namespace, tuple(tokens)) in self.cached_prompts

        lease = self.bench.cache.acquire(self.bench.pool, namespace, tokens)
        if lease is None:
            assert self.running
            return
        assert lease.matched == longest
        if is_repeat or lease.last_hidden_state is not None:
            assert lease.last_hidden_state == fake_hidden_state(namespace, tokens)
        assert lease.cached == (longest if lease.last_hidden_state else min(longest, len(tokens) - 1))
        self.running.append(RunningRequest(namespace, tokens, len(tokens), lease, lease.cached))

    def step_request(self, request):
        """Computes a chunk of the prompt, or decodes one token. A request ends when it is long or cannot grow."""
        tokens = request.tokens
        if request.computed == len(tokens):
            if len(tokens) > 120 or not request.lease.grow(len(tokens) + 1):
                self.end_request(request)
                return
            tokens += self.rng.choices(VOCABULARY, k=1)
        end = min(request.computed + self.rng.randint(1, 30), len(tokens))
        self.bench.page_store.compute(request.lease, tokens, request.computed, end)
        request.computed = end
        if end == request.prompt_length:
            self.commit(request, fake_hidden_state(request.namespace, tokens))
            self.cached_prompts.add((request.namespace, tuple(tokens)))
        elif self.rng.random() < 0.5:
            self.commit(request)

    def commit(self, request, last_hidden_state=None):
        request.lease.commit(request.tokens, request.computed, last_hidden_state)
        for length in range(1, request.computed + 1):
            self.cached_prefixes.add((request.namespace, tuple(request.tokens[:length])))

    def end_request(self, request):
        """Releases the request's lease, and now and then without a last commit, as when it is cancelled."""
        if self.rng.random() < 0.8:
            self.commit(request)
        self.running.remove(request)
        self.past_sequences.append(request.tokens)
        request.lease.release()

    def check_invariants(self):
        """Checks that every page is free or has one namespace, and that running requests see the right KV."""
        pool = self.bench.pool
        page_store = self.bench.page_store
        namespace_by_page = {page: node.namespace for node, page in pool.table.locations.items()}
        assert len(namespace_by_page) == len(pool.table.locations)
        leased_pages = set()
        for request in self.running:
            assert page_store.has_right_kv(request.lease, request.namespace, request.tokens, request.computed)
            leased_pages.update(request.lease.pages)
            for page in request.lease.pages:
                assert namespace_by_page.setdefault(page, request.namespace) == request.namespace
        assert sorted([*pool.free, *namespace_by_page]) == list(range(page_store.pages))
        counts = self.bench.cache.pages()
        assert (counts.free, counts.in_use) == (len(pool.free), len(leased_pages))
        assert all(node.holders or node.children for node in self.bench.context.index)


@pytest.mark.parametrize("device_pages", [9, 24, ROOMY_PAGES], ids=["tiny", "tight", "roomy"])
@pytest.mark.parametrize("seed", range(10))
def test_the_match_is_the_longest_and_no_page_is_lost_or_shared_between_namespaces(seed, device_pages):
    simulation = Simulation(seed, device_pages)
    rng = simulation.rng
    for _ in range(800):
        roll = rng.random()
        if not simulation.running or (roll < 0.2 and len(simulation.running) < MAX_RUNNING):
            simulation.start_request()
        elif roll < 0.85:
            simulation.step_request(rng.choice(simulation.running))
        else:
            simulation.end_request(rng.choice(simulation.running))
        simulation.check_invariants()
    while simulation.running:
        simulation.end_request(simulation.running[0])
    simulation.check_invariants()
    has_evicted = simulation.bench.cache.usage()["device"].evictions > 0
    assert has_evicted == (device_pages < ROOMY_PAGES)
