"""Pages with no device behind them. Each slot remembers the namespace and prefix that it was computed for."""

from itertools import count

from preheat.cache.identity import PAGE_SIZE, Scope, derive_namespace
from preheat.cache.prefix_cache import PrefixCache
from tests.support.engine import IDENTITY

PAGE_BYTES = 100


def namespace(tenant, salt=""):
    return derive_namespace(IDENTITY, Scope(tenant, salt))


def state(space, tokens, position):
    return hash((space.key, *tokens[: position + 1]))


class Slots:
    def __init__(self, pages):
        self.pages = pages
        self.content = [[None] * PAGE_SIZE for _ in range(pages)]

    def copy_page(self, source, target):
        self.content[target] = list(self.content[source])

    def compute(self, lease, space, tokens, start, end):
        for position in range(start, end):
            self.content[lease.pages[position // PAGE_SIZE]][position % PAGE_SIZE] = state(space, tokens, position)

    def holds(self, lease, space, tokens, length):
        found = [self.content[lease.pages[at // PAGE_SIZE]][at % PAGE_SIZE] for at in range(length)]
        return found == [state(space, tokens, at) for at in range(length)]


class Bench:
    def __init__(self, pages, quotas=None):
        self.cache = PrefixCache(quotas or {}, clock=count().__next__)
        self.slots = Slots(pages)
        self.pool = self.cache.add_pool(self.slots, PAGE_BYTES)

    def serve(self, tenant, tokens):
        """A whole request. Returns how many tokens were cached."""
        space = namespace(tenant)
        lease = self.cache.lease(self.pool, space, tokens)
        assert self.slots.holds(lease, space, tokens, lease.cached)
        self.slots.compute(lease, space, tokens, lease.cached, len(tokens))
        lease.commit(tokens, len(tokens), b"activation")
        lease.release()
        return lease.cached

    def cached(self, tenant, tokens):
        return self.cache.cached_length(self.pool, namespace(tenant), tokens)
