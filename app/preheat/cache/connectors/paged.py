"""The cache for an engine that keeps its own state, and can import and export it. There is no device tier."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from preheat.cache.connectors.loading import Load, LoadFailed
from preheat.cache.context import CacheContext
from preheat.cache.index.lookup import LookupResult
from preheat.cache.index.tree import PAGE_BYTES, Node
from preheat.cache.prefix_cache import PrefixCache
from preheat.cache.purge_token import PurgeToken
from preheat.cache.tiers.base import AnyTier
from preheat.cache.tiers.read_ahead import CostModel, plan_reads
from preheat.cache.write_options import WriteOptions
from preheat.identity import Namespace
from preheat.kv_layout import PAGE_SIZE, RowLayout, Rows
from preheat.utils.tokens import pack_tokens
from preheat.utils.units import GIB

_LARGEST_WHOLE = 1 * GIB  # a FlatBuffer ends at 2 GiB
_STALLED_SECONDS = 10.0
_POLL_SECONDS = 0.005


@dataclass(frozen=True)
class LoadedPages:
    rows: Rows
    hits: Counter[str]
    """Tokens by tier, in the order of the prompt."""

    @property
    def length(self) -> int:
        return self.hits.total()


class WriteContext(NamedTuple):
    """Whose state is being stored."""

    namespace: Namespace
    write_options: WriteOptions
    purge_token: PurgeToken
    """Nothing may be stored once it is out of date."""
    may_wait: bool = False
    """It is set if no request waits for the store, which can then go at the pace of the slowest tier."""


class TierWriter:
    """Writes one deposit to every tier. A long prompt is larger than their queues, so it waits for those to drain."""

    def __init__(self, context: CacheContext, tiers: Sequence[AnyTier], deposit: WriteContext) -> None:
        self._context = context
        self._tiers = tiers
        self._deposit = deposit
        self._waited_for = list(tiers) if deposit.may_wait else []

    def wants(self, nodes: Sequence[Node]) -> bool:
        with self._context.lock:
            return self._deposit.purge_token.is_current and any(
                tier.wants(node) for tier in self._tiers for node in nodes
            )

    def write(self, nodes: Sequence[Node], rows: Sequence[Rows], layout: RowLayout) -> None:
        deadline = time.monotonic() + _STALLED_SECONDS
        while True:
            with self._context.lock:
                if not self._deposit.purge_token.is_current:
                    return
                if time.monotonic() > deadline:  # a stalled tier drops the rest, and reports that
                    self._waited_for = [tier for tier in self._waited_for if not tier.is_queue_full]
                if not any(tier.is_queue_full for tier in self._waited_for):
                    for tier in self._tiers:
                        tier.write(nodes, rows, layout)
                    return
            time.sleep(_POLL_SECONDS)


class PagedConnector:
    """For state that can be cut at any token. Its methods wait, and copy much: call them from a thread."""

    def __init__(self, cache: PrefixCache, layout: RowLayout, cost_model: CostModel) -> None:
        self._cache = cache
        self._context = cache.context
        self._layout = layout
        self._cost_model = cost_model

    def find(self, namespace: Namespace, tokens: Sequence[int]) -> LookupResult:
        return self._cache.find(namespace, tokens)

    def resumable(self, namespace: Namespace, tokens: Sequence[int], position: int) -> int:
        """Returns the length of the longest prefix, up to `position`, that the engine could go on from."""
        return self._cache.match(namespace, tokens[:position]).length

    def plan(self, namespace: Namespace, tokens: Sequence[int], held: int | None) -> Load | None:
        """Plans to load the longest prefix, if that beats computing all but the `held` tokens, or if that is None."""
        with self._context.lock:
            match = self._cache.match(namespace, tokens)
            if match.length <= (held or 0):
                return None
            cost_model = CostModel() if held is None else self._cost_model
            reads = plan_reads(self._cache.tiers, match.nodes, match.length, self._layout, cost_model, held or 0)
            pages = [node for read in reads for node in read.nodes]
            length = min(len(pages) * PAGE_SIZE, match.length)
            if length <= (held or 0):
                return None
            self._touch(pages)
            return Load(length, self._layout.token_bytes, reads, cost_model)

    def fetch(self, namespace: Namespace, tokens: Sequence[int], held: int | None) -> LoadedPages | None:
        """Loads what `plan` chooses into one array."""
        pages: list[Rows] = []
        while load := self.plan(namespace, tokens, held):
            pages.clear()
            try:
                loaded = load.run(lambda _, arrived: pages.extend(arrived))
            except LoadFailed as failure:
                if not failure.may_retry:
                    return None
            else:
                return LoadedPages(np.concatenate(pages), loaded.hits)
        return None

    def is_missing_from_a_tier(self, load: Load) -> bool:
        """Says whether storing what was loaded would add to a tier, as it does to RAM after a restart."""
        with self._context.lock:
            return any(tier.wants(node) for tier in self._cache.tiers for node in load.nodes)

    def store(self, deposit: WriteContext, tokens: Sequence[int], rows: Callable[[slice], Rows]) -> None:
        """Keep the pages that a tier lacks. `rows` gives some tokens' state."""
        with self._entered(deposit, tokens[: deposit.write_options.max_cached_tokens]) as path:
            self._write_pages(TierWriter(self._context, self._cache.tiers, deposit), path, rows)

    @contextmanager
    def _entered(self, deposit: WriteContext, tokens: Sequence[int]) -> Iterator[list[Node]]:
        """Puts the tokens' pages in the index, as used, and holds them there. After a purge it yields none."""
        context, packed = self._context, pack_tokens(tokens)
        path: list[Node] = []
        anchor = None
        with context.lock:
            if tokens and deposit.purge_token.is_current:
                node = context.index.root(deposit.namespace)
                for at in range(0, len(packed), PAGE_BYTES):
                    node = context.index.add(node, packed[at : at + PAGE_BYTES])
                    path.append(node)
                # An anchor keeps the path in the index while the lock is free. It makes no page match.
                anchor = context.index.add(node, b"")
                anchor.holders += 1
                context.record_use(path)
                context.claim(path, deposit.write_options)
                context.pin(deposit.namespace.tenant, path, deposit.write_options)
                self._touch(path)
        try:
            yield path
        finally:
            if anchor:
                with context.lock:
                    anchor.holders -= 1
                    context.index.prune(anchor)

    def _write_pages(self, writer: TierWriter, path: Sequence[Node], rows: Callable[[slice], Rows]) -> None:
        for at in range(0, len(path), self._layout.run_pages):
            nodes = path[at : at + self._layout.run_pages]
            if writer.wants(nodes):
                pages = [rows(slice(node.depth * PAGE_SIZE, node.depth * PAGE_SIZE + node.width)) for node in nodes]
                writer.write(nodes, pages, self._layout)

    def _touch(self, pages: Sequence[Node]) -> None:
        now = self._context.clock()
        for page in pages:
            page.used = now
        for tier in self._cache.tiers:
            tier.touch(pages)


class LoadedEncoderKV(NamedTuple):
    size: int
    planes: list[Rows]
    """Each layer's keys and then its values, flat, and padded at their ends."""
    tier: str


class EncoderConnector:
    """For state that depends on the whole of some input, and never changes. It is one page, whose 16 "tokens" are a
    label: the input's hash, the state's size in its owner's terms, and zeros.
    """

    def __init__(self, cache: PrefixCache, layout_for: Callable[[int], RowLayout]) -> None:
        self._cache = cache
        self._layout_for = layout_for

    @staticmethod
    def label_start(digest: bytes) -> list[int]:
        return list(np.frombuffer(digest, "<u4").tolist())

    def fetch(self, namespace: Namespace, digest: bytes) -> LoadedEncoderKV | None:
        start = self.label_start(digest)
        if (match := self._cache.match(namespace, start)).length < len(start):
            return None
        label = np.frombuffer(match.nodes[0].tokens, "<u4").tolist()
        layout = self._layout_for(size := label[len(start)])
        if not (found := PagedConnector(self._cache, layout, CostModel()).fetch(namespace, label, None)):
            return None
        return LoadedEncoderKV(
            size, [found.rows[:, columns].ravel() for columns in layout.columns], next(iter(found.hits))
        )

    def store(self, deposit: WriteContext, digest: bytes, size: int, planes: Sequence[Rows]) -> None:
        """It counts as a use, and copies nothing that the tiers have."""
        layout = self._layout_for(size)

        def rows(_: slice) -> Rows:
            sized = zip(planes, layout.columns, strict=True)
            padded = (np.pad(plane, (0, (own.stop - own.start) * PAGE_SIZE - plane.size)) for plane, own in sized)
            return np.concatenate([plane.reshape(PAGE_SIZE, -1) for plane in padded], axis=1)

        if layout.token_bytes * PAGE_SIZE <= _LARGEST_WHOLE:
            PagedConnector(self._cache, layout, CostModel()).store(
                deposit, [*self.label_start(digest), size, *[0] * 7], rows
            )
