"""Pages with no device behind them. Each slot remembers the namespace and prefix that it was computed for."""

import time
from collections import Counter

import numpy as np

from preheat.cache import PendingLoad, PrefixCache, SnapshotFolder, WriteOptions
from preheat.cache.context import CacheContext
from preheat.cache.tiers.disk import DiskTier
from preheat.cache.tiers.ram import RamTier
from preheat.identity import CacheScope, derive_namespace
from preheat.kv_layout import PAGE_SIZE, RowLayout
from tests.support.engine import IDENTITY

LAYOUT = RowLayout("test", ((256, 128), (64, 64)))
PAGE_BYTES = LAYOUT.token_bytes * PAGE_SIZE


def namespace(tenant, salt=""):
    return derive_namespace(IDENTITY, CacheScope(tenant, salt))


def state(space, tokens, position):
    return hash((int.from_bytes(space.key), *tokens[: position + 1]))


class Slots:
    def __init__(self, pages):
        self.pages = pages
        self.content = np.zeros((pages, PAGE_SIZE), np.int64)

    def copy_page(self, source, target):
        self.content[target] = self.content[source]

    def read_pages(self, pages, widths):
        rows = [self.content[page, :width, None] for page, width in zip(pages, widths, strict=True)]
        return [np.tile(own.view(np.uint8), LAYOUT.token_bytes // 8) for own in rows].copy

    def write_pages(self, pages, rows):
        for page, own in zip(pages, rows, strict=True):
            words = own.view(np.int64)
            assert (words == words[:, :1]).all()
            self.content[page, : len(own)] = words[:, 0]

    def compute(self, lease, space, tokens, start, end):
        for position in range(start, end):
            self.content[lease.pages[position // PAGE_SIZE], position % PAGE_SIZE] = state(space, tokens, position)

    def holds(self, lease, space, tokens, length):
        found = self.content[lease.pages].ravel()[:length].tolist()
        return found == [state(space, tokens, at) for at in range(length)]


class Clock:
    """The real time at first, as files have it, and then a millisecond later at each reading."""

    def __init__(self):
        self.now = time.time()

    def __call__(self):
        self.now += 0.001
        return self.now


class Bench:
    """A cache whose device is `Slots`. Budgets are in pages."""

    def __init__(self, pages, quotas=None, ram=0, disk=0, folder=None, max_age=1e9, queue_bytes=1 << 30):
        self.clock = Clock()
        self.context = CacheContext(
            {name: pages * PAGE_BYTES for name, pages in (quotas or {}).items()}, max_age, self.clock
        )
        self.slots = Slots(pages)
        self.ram = RamTier(self.context, ram * PAGE_BYTES) if ram else None
        self.disk = None
        if disk:
            self.disk = DiskTier(self.context, disk * PAGE_BYTES, SnapshotFolder(folder), queue_bytes, {IDENTITY.tag})
        self.cache = PrefixCache(self.context, self.open_tiers())
        self.pool = self.cache.add_pool(self.slots, PAGE_BYTES, LAYOUT)
        self.promoted = Counter()

    def open_tiers(self):
        return [tier for tier in (self.ram, self.disk) if tier]

    def lease(self, space, tokens, write_options=WriteOptions()):
        """Acquires as the scheduler does: again after each load, until it has a lease."""
        lease = self.cache.acquire(self.pool, space, tokens, write_options)
        while isinstance(pending := lease, PendingLoad):
            while not pending.has_ended:
                time.sleep(0 if pending.advance() else 0.0002)
            self.promoted += pending.loaded
            pending.release(used=False)
            lease = self.cache.acquire(self.pool, space, tokens, write_options, load=pending.may_retry)
        return lease

    def serve(self, tenant, tokens, salt="", save=True, write_options=WriteOptions()):
        """A whole request. Returns how many tokens were cached, having checked their state."""
        space = namespace(tenant, salt)
        lease = self.lease(space, tokens, write_options)
        assert self.slots.holds(lease, space, tokens, lease.cached)
        self.slots.compute(lease, space, tokens, lease.cached, len(tokens))
        lease.commit(tokens, len(tokens), b"activation")
        lease.release()
        if save:
            self.save()
        return lease.cached

    def save(self):
        while self.pool.offload.advance(wait=True, force=True):
            pass
        assert not self.disk or self.disk.flush()

    def cached(self, tenant, tokens, salt=""):
        return self.cache.match(namespace(tenant, salt), tokens).length

    def faults(self):
        return dict(+self.disk.faults.counts)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.cache.close()


def pages(count, seed):
    return [seed * 100_000 + at for at in range(count * PAGE_SIZE)]
