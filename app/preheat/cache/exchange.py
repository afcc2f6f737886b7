"""The cache for an engine that keeps its own state, and can import and export it. There is no device tier."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from blake3 import blake3

from preheat.cache.finding import Finding
from preheat.cache.identity import PAGE_SIZE, Namespace, pack_tokens
from preheat.cache.index import PAGE_BYTES, Node
from preheat.cache.prefix_cache import PrefixCache
from preheat.cache.promotion import Promotion, Speeds, plan_reads
from preheat.cache.rows import OPAQUE, RowLayout, Rows
from preheat.cache.terms import Pin, Terms
from preheat.units import GIB

_LARGEST_WHOLE = 1 * GIB  # a FlatBuffer ends at 2 GiB


@dataclass(frozen=True)
class Fetched:
    rows: Rows
    hits: Counter[str]
    """Tokens by tier, in the order of the prompt."""

    @property
    def length(self) -> int:
        return self.hits.total()


class Deposit(NamedTuple):
    """Whose state is being stored."""

    namespace: Namespace
    terms: Terms
    wanted: Callable[[], bool]
    """It turns false before a purge."""


class PagedExchange:
    """For state that can be cut at any token. `fetch` and `store` wait, and copy much: call them from a thread."""

    def __init__(self, cache: PrefixCache, layout: RowLayout, speeds: Speeds) -> None:
        self._cache = cache
        self._books = cache.books
        self._layout = layout
        self._speeds = speeds

    def find(self, namespace: Namespace, tokens: Sequence[int]) -> Finding:
        return self._cache.find(namespace, tokens)

    def fetch(self, namespace: Namespace, tokens: Sequence[int], held: int | None) -> Fetched | None:
        """The longest prefix, if loading it beats computing all but the `held` tokens. None loads it regardless."""
        while True:
            with self._books.lock:
                match = self._cache.match(namespace, tokens)
                if match.length <= (held or 0):
                    return None
                speeds = Speeds() if held is None else self._speeds
                reads = plan_reads(self._cache.tiers, match.nodes, match.length, self._layout, speeds, held or 0)
                if not reads:
                    return None
                promotion = Promotion(reads, match.length, speeds)
            pages: list[Rows] = []
            hits: Counter[str] = Counter()
            while arrived := promotion.take(wait=True):
                read, rows = arrived
                pages += rows
                hits[read.tier.name] += min(sum(map(len, rows)), match.length - hits.total())
            if promotion.state != "failed":  # else the next longest match may be in another snapshot
                return Fetched(np.concatenate(pages)[: hits.total()], hits) if hits.total() > (held or 0) else None

    def store(self, deposit: Deposit, tokens: Sequence[int], rows: Callable[[slice], Rows]) -> None:
        """Keep the pages that a tier lacks. `rows` gives some tokens' state."""
        namespace, terms, wanted = deposit
        tokens = tokens[: terms.limit]
        books, tiers, packed, run = self._books, self._cache.tiers, pack_tokens(tokens), self._layout.run_pages
        with books.lock:
            if not (tokens and wanted()):
                return
            path = [books.index.root(namespace)]
            for at in range(0, len(packed), PAGE_BYTES):
                path.append(books.index.add(path[-1], packed[at : at + PAGE_BYTES]))
            del path[0]
            # An anchor keeps the path in the index while the lock is free. It makes no page match.
            anchor = books.index.add(path[-1], b"")
            anchor.holders += 1
            books.record_use(path)
            books.claim(path, terms)
            books.pin(namespace.tenant, path, terms)
            for tier in tiers:
                tier.touch(path)
            first = next((at for at, node in enumerate(path) if any(tier.lacks(node) for tier in tiers)), len(path))
        try:
            for at in range(first, len(path), run):
                nodes = path[at : at + run]
                pages = [rows(slice(node.depth * PAGE_SIZE, node.depth * PAGE_SIZE + node.width)) for node in nodes]
                with books.lock:
                    for tier in tiers if wanted() else ():
                        tier.write(nodes, pages, self._layout)
        finally:
            with books.lock:
                anchor.holders -= 1
                books.index.prune(anchor)


class WholeExchange:
    """For state that cannot be cut. A snapshot is one page, whose 16 "tokens" are a label:

    the prefix's length, the state's size, six zeros, and the hash of the prefix's tokens.
    """

    def __init__(self, cache: PrefixCache, speeds: Speeds) -> None:
        self._cache = cache
        self._speeds = speeds

    def find(self, namespace: Namespace, tokens: Sequence[int]) -> Finding:
        for label in self._labels(namespace, tokens):
            return Finding(dict.fromkeys(self._cache.find(namespace, label).held, label[0]), label[0])
        return Finding()

    def fetch(self, namespace: Namespace, tokens: Sequence[int], held: int) -> Fetched | None:
        """The longest snapshot of a prefix of `tokens`, as one row, if loading it beats computing."""
        for label in self._labels(namespace, tokens):
            length, size = label[:2]
            if length <= held or not self._speeds.favour_loading(size, length - held):
                return None
            if found := self._pages(size).fetch(namespace, label, None):
                return Fetched(found.rows.reshape(1, -1)[:, :size], Counter(dict.fromkeys(found.hits, length)))
        return None

    def store(self, deposit: Deposit, tokens: Sequence[int], state: Rows) -> None:
        def padded(_: slice) -> Rows:
            rows = np.zeros((PAGE_SIZE, -(-state.size // PAGE_SIZE)), np.uint8)
            rows.reshape(-1)[: state.size] = state
            return rows

        if state.size <= _LARGEST_WHOLE and len(tokens) <= deposit.terms.limit:
            pins = tuple(Pin(PAGE_SIZE, pin.seconds) for pin in deposit.terms.pins if pin.length >= len(tokens))
            deposit = deposit._replace(terms=Terms(deposit.terms.retention, pins=pins))
            self._pages(state.size).store(deposit, _label(tokens, state.size), padded)

    def _pages(self, size: int) -> PagedExchange:
        return PagedExchange(self._cache, RowLayout(OPAQUE, ((-(-size // PAGE_SIZE), 0),)), self._speeds)

    def _labels(self, namespace: Namespace, tokens: Sequence[int]) -> list[list[int]]:
        """Of the snapshots that `tokens` start with, the longest first."""
        with self._cache.books.lock:
            fresh = self._cache.books.fresh()
            nodes: list[Node] = [node for node in self._cache.books.index.first_pages(namespace) if fresh(node)]
        labels = sorted(np.frombuffer(node.tokens, "<u4").tolist() for node in nodes)
        packed, hasher, hashed, found = pack_tokens(tokens), blake3(), 0, []
        for label in labels:
            if label[0] <= len(tokens):
                hasher.update(packed[hashed * 4 : label[0] * 4])
                hashed = label[0]
                if hasher.digest() == pack_tokens(label[8:]):
                    found.append(label)
        return found[::-1]


def _label(tokens: Sequence[int], size: int) -> list[int]:
    return [len(tokens), size, *[0] * 6, *np.frombuffer(blake3(pack_tokens(tokens)).digest(), "<u4").tolist()]


class Kept(NamedTuple):
    size: int
    planes: list[Rows]
    """Each layer's keys and then its values, flat, and padded at their ends."""
    tier: str


class KeyedExchange:
    """For state that depends on the whole of some input, and never changes. It is one page, whose 16 "tokens" are a
    label: the input's hash, the state's size in its owner's terms, and zeros.
    """

    def __init__(self, cache: PrefixCache, layout_for: Callable[[int], RowLayout]) -> None:
        self._cache = cache
        self._layout_for = layout_for

    @staticmethod
    def label_start(digest: bytes) -> list[int]:
        return list(np.frombuffer(digest, "<u4").tolist())

    def fetch(self, namespace: Namespace, digest: bytes) -> Kept | None:
        start = self.label_start(digest)
        if (match := self._cache.match(namespace, start)).length < len(start):
            return None
        label = np.frombuffer(match.nodes[0].tokens, "<u4").tolist()
        layout = self._layout_for(size := label[len(start)])
        if not (found := PagedExchange(self._cache, layout, Speeds()).fetch(namespace, label, None)):
            return None
        return Kept(size, [found.rows[:, columns].ravel() for columns in layout.columns], next(iter(found.hits)))

    def store(self, deposit: Deposit, digest: bytes, size: int, planes: Sequence[Rows]) -> None:
        """It counts as a use, and copies nothing that the tiers have."""
        layout = self._layout_for(size)

        def rows(_: slice) -> Rows:
            sized = zip(planes, layout.columns, strict=True)
            padded = (np.pad(plane, (0, (own.stop - own.start) * PAGE_SIZE - plane.size)) for plane, own in sized)
            return np.concatenate([plane.reshape(PAGE_SIZE, -1) for plane in padded], axis=1)

        if layout.token_bytes * PAGE_SIZE <= _LARGEST_WHOLE:
            PagedExchange(self._cache, layout, Speeds()).store(
                deposit, [*self.label_start(digest), size, *[0] * 7], rows
            )
