"""A `Bench` is a real cache over a fake device, whose KV shows which prefix each token was computed for."""

import time
from collections import Counter

import numpy as np

from preheat.cache import PendingLoad, PrefixCache, SnapshotFolder, WriteOptions
from preheat.cache.context import CacheContext
from preheat.cache.tiers.disk import DiskTier
from preheat.cache.tiers.ram import RamTier
from preheat.identity import CacheScope, ModelIdentity, derive_namespace
from preheat.kv_layout import PAGE_SIZE, RowLayout
from preheat.utils.units import GIB

MODEL = ModelIdentity(bytes(range(32)), 1, "test", range(2), "")
LAYOUT = RowLayout("test", ((256, 128), (64, 64)))
PAGE_BYTES = LAYOUT.token_bytes * PAGE_SIZE


def namespace_of(tenant, salt=""):
    return derive_namespace(MODEL, CacheScope(tenant, salt))


def pages(count, seed):
    """Returns the tokens of `count` whole pages. Prompts with different seeds have no token in common."""
    return [seed * 100_000 + position for position in range(count * PAGE_SIZE)]


def fake_kv(namespace, tokens, position):
    """Returns a number that stands for one token's KV. Like real KV, it depends on all the tokens before it."""
    return hash((int.from_bytes(namespace.key), *tokens[: position + 1]))


class FakePageStore:
    """This `PageStore` keeps one `fake_kv` number for each token, and repeats it to fill the token's row."""

    def __init__(self, num_pages):
        self.pages = num_pages
        self._kv = np.zeros((num_pages, PAGE_SIZE), np.int64)

    def copy_page(self, source, target):
        self._kv[target] = self._kv[source]

    def read_pages(self, page_numbers, token_counts):
        rows = []
        for page, num_tokens in zip(page_numbers, token_counts, strict=True):
            kv_bytes = self._kv[page, :num_tokens, None].view(np.uint8)
            rows.append(np.tile(kv_bytes, LAYOUT.token_bytes // self._kv.itemsize))
        return lambda: rows

    def write_pages(self, page_numbers, rows):
        for page, page_rows in zip(page_numbers, rows, strict=True):
            numbers = page_rows.view(np.int64)
            assert (numbers == numbers[:, :1]).all()
            self._kv[page, : len(page_rows)] = numbers[:, 0]

    def compute(self, lease, tokens, start, end):
        """Writes the KV of the tokens from `start` to `end` through the lease's page table, as a model would."""
        for position in range(start, end):
            page = lease.pages[position // PAGE_SIZE]
            self._kv[page, position % PAGE_SIZE] = fake_kv(lease.namespace, tokens, position)

    def has_right_kv(self, lease, namespace, tokens, length):
        """Says whether the lease's pages hold the KV of the first `length` tokens, as computed in this namespace."""
        stored = self._kv[lease.pages].ravel()[:length].tolist()
        return stored == [fake_kv(namespace, tokens, position) for position in range(length)]


class Clock:
    """The clock starts at the real time, which files have too, and then gains a millisecond at each reading."""

    def __init__(self):
        self.now = time.time()

    def __call__(self):
        self.now += 0.001
        return self.now


class Bench:
    """A bench drives a cache as the scheduler does. Its budgets and quotas are in pages, and 0 turns a tier off."""

    def __init__(self, device, quotas=None, ram=0, disk=0, folder=None, max_age=1e9, max_queued_bytes=GIB):
        self.clock = Clock()
        quota_bytes = {tenant: num_pages * PAGE_BYTES for tenant, num_pages in (quotas or {}).items()}
        self.context = CacheContext(quota_bytes, max_age, self.clock)
        self.page_store = FakePageStore(device)
        self.ram = RamTier(self.context, ram * PAGE_BYTES) if ram else None
        self.disk = None
        if disk:
            self.disk = DiskTier(self.context, disk * PAGE_BYTES, SnapshotFolder(folder), max_queued_bytes, {MODEL.tag})
        self.cache = PrefixCache(self.context, self.open_tiers())
        self.pool = self.cache.add_pool(self.page_store, PAGE_BYTES, LAYOUT)
        self.loaded = Counter()
        """This counts the tokens that were loaded onto the device, by tier."""

    def open_tiers(self):
        """Returns the tiers under the device. A subclass may add one."""
        return [tier for tier in (self.ram, self.disk) if tier]

    def lease(self, namespace, tokens, write_options=WriteOptions()):
        """Returns a lease, after running each pending load that the cache returns first."""
        acquired = self.cache.acquire(self.pool, namespace, tokens, write_options)
        while isinstance(acquired, PendingLoad):
            while not acquired.has_ended:
                if not acquired.advance():
                    time.sleep(0.0002)
            self.loaded += acquired.loaded
            acquired.release(used=False)
            acquired = self.cache.acquire(self.pool, namespace, tokens, write_options, load=acquired.may_retry)
        return acquired

    def serve(self, tenant, tokens, salt="", offload=True, write_options=WriteOptions(), calls_tool=None):
        """Runs a whole request. Returns how many of its tokens hit, after checking their KV.

        The request offers tools if `calls_tool` is given.
        """
        namespace = namespace_of(tenant, salt)
        exchange = self.cache.open_exchange(namespace, tokens)
        lease = self.lease(namespace, tokens, write_options)
        assert self.page_store.has_right_kv(lease, namespace, tokens, lease.cached)
        self.page_store.compute(lease, tokens, lease.cached, len(tokens))
        lease.commit(tokens, len(tokens), b"last state")
        lease.release(exchange=exchange)
        self.cache.note_reply(namespace, tokens, has_tools=calls_tool is not None, calls_tool=bool(calls_tool))
        if offload:
            self.offload()
        return lease.cached

    def offload(self):
        """Writes all the queued pages to the lower tiers, and waits for the disk."""
        while self.pool.offload.advance(wait=True, force=True):
            pass
        assert not self.disk or self.disk.flush()

    def cached(self, tenant, tokens, salt=""):
        """Returns the length of the longest prefix in any tier, without using it."""
        return self.cache.match(namespace_of(tenant, salt), tokens).length

    def disk_faults(self):
        """Returns the counts of the faults that have happened on the disk."""
        return dict(+self.disk.faults.counts)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.cache.close()
