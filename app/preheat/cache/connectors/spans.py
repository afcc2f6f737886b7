"""The `SpanConnector` caches an engine's KV as opaque *spans*, each of which has the state of one or more pages.

Unlike rows, a span's bytes cannot be cut by token: each may depend on any of its tokens. So all of them are kept in
its last page, whose key covers those tokens. The pages before it are *placeholders*, with a byte for each token.

    [ placeholder ][ placeholder ][ bytes of 48 tokens ][ placeholder ][ placeholder ][ bytes of 48 tokens ]

A span of 16 tokens has no placeholders, so that a run of them makes one snapshot.
"""

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from itertools import filterfalse, groupby
from typing import NamedTuple

from preheat.cache.connectors.base import Connector
from preheat.cache.connectors.span_load import SpanLoad, SpanMemory
from preheat.cache.connectors.writing import TierWriter, WriteContext
from preheat.cache.index.checkpoints import Checkpoint
from preheat.cache.index.labels import PartLabel, opaque_layout, opaque_page
from preheat.cache.index.lookup import LookupResult
from preheat.cache.index.tree import Match, Node
from preheat.cache.prefix_cache import PrefixCache
from preheat.cache.tiers.cost_model import CostModel, decline_reads, plan_reads, reads_from_fastest_tiers
from preheat.identity import Namespace
from preheat.kv_layout import PAGE_SIZE, Chunks
from preheat.utils.executor import DaemonExecutor

CostsBetween = Callable[[int, int], CostModel]
"""It returns the costs of the tokens between two positions, since those further on take longer to compute."""

_PLACEHOLDER = opaque_layout(PAGE_SIZE)
_COPY_BYTES_PER_SECOND = 20e9
"""Several threads copy what has been read into the engine's memory at about this rate, while the rest is read."""

_copy_threads = DaemonExecutor("span-store", min(os.cpu_count() or 1, 4))


class StoredPrefix(NamedTuple):
    """No tier lacks any of this."""

    length: int
    checkpoints: list[int]


class SpanConnector(Connector):
    """A prompt resumes at the end of a span, or if the model needs checkpoints, at a checkpoint.

    A checkpoint is at the end of a page, and holds all that the whole spans before it do not. Its size must follow
    from its position. A model with nothing but checkpoints has spans of no bytes.
    """

    def __init__(self, cache: PrefixCache, span_tokens: int, span_bytes: int, *, has_checkpoints: bool) -> None:
        super().__init__(cache)
        self._span_tokens = span_tokens
        self._span_bytes = span_bytes
        self._layout = opaque_layout(span_bytes) if span_bytes else _PLACEHOLDER
        self._has_checkpoints = has_checkpoints

    def find(self, namespace: Namespace, tokens: Sequence[int]) -> LookupResult:
        """Reports what could hit, and changes nothing. The engine cannot use a checkpoint after the last token."""
        with self._context.lock:
            match = self._cache.match(namespace, tokens)
            if self._has_checkpoints:
                position = self._deepest_position(namespace, tokens[:-1], match)
            else:
                position = match.length - match.length % self._span_tokens
            return self._cache.limit_to_checkpoint(self._cache.find(namespace, tokens, match=match), match, position)

    def has_checkpoint(self, namespace: Namespace, tokens: Sequence[int]) -> bool:
        """Says whether there is a checkpoint just after these tokens."""
        with self._context.lock:
            return self._deepest_position(namespace, tokens, self._cache.match(namespace, tokens)) == len(tokens)

    def renew(self, write_context: WriteContext, tokens: Sequence[int]) -> StoredPrefix:
        """Marks the cached start of a prompt as used, and returns how much of it need not be stored again."""
        context = self._context
        with context.lock:
            match = self._cache.match(write_context.namespace, tokens)
            pages = match.nodes[: match.length // PAGE_SIZE]
            context.apply_retention(pages, write_context.write_options)
            context.mark_used(pages)
            length = self._pages_in_every_tier(pages) * PAGE_SIZE
            checkpoints = self._checkpoints_of(write_context.namespace, tokens, match)
            is_stored = partial(self._is_stored, write_context)
            positions = [checkpoint.position for checkpoint in filter(is_stored, checkpoints)]
            return StoredPrefix(length - length % self._span_tokens, positions)

    def plan(
        self, namespace: Namespace, tokens: Sequence[int], held: int, costs: CostsBetween, fixed_tokens: int
    ) -> SpanLoad | None:
        """Plans to load what follows the engine's first `held` tokens, as far as that is faster than computing it.

        However small it is, a load takes the engine as long as computing `fixed_tokens`.
        """
        with self._context.lock:
            match = self._cache.match(namespace, tokens)
            if not self._has_checkpoints:
                return self._plan_spans(match, held, costs(held, match.length), fixed_tokens)
            for checkpoint in self._checkpoints_along(namespace, tokens, match):
                if checkpoint.position <= held + fixed_tokens:
                    break
                cost_model = costs(held, checkpoint.position)
                if load := self._plan_checkpoint(match, checkpoint, held, cost_model, fixed_tokens):
                    return load
        return None

    def store(
        self, write_context: WriteContext, tokens: Sequence[int], spans: SpanMemory, checkpoints: Mapping[int, Chunks]
    ) -> None:
        """Writes what some tier lacks of these tokens' whole pages, and the checkpoints, which are keyed by position.

        A tier takes nothing that follows a span which it lacks and `spans` passes over.
        """
        tokens = tokens[: len(tokens) - len(tokens) % PAGE_SIZE]
        with self._indexed_path(write_context, tokens, counts_as_request=False) as path:
            if not path:
                return
            writer = TierWriter(self._cache, write_context)
            with self._context.lock:
                first_lacking = self._pages_in_every_tier(path)
            for kind, pages in groupby(path[first_lacking:], lambda page: self._kind_of(page, spans)):
                if kind != "absent":
                    self._write_pages(writer, list(pages), spans if kind == "span" else None)
            for position, content in sorted(checkpoints.items()):
                if not self._has_stored_checkpoint(write_context, tokens[:position], path):
                    self._write_checkpoint(writer, write_context, tokens[:position], path, content)

    def record(self, write_context: WriteContext, tokens: Sequence[int], needed_positions: Collection[int]) -> None:
        """Counts a request that has been stored, and pins what it asks for. Call it once for each request.

        Prompts are likely to go on from the `needed_positions`, so the checkpoints that serve those are kept.
        """
        with self._context.lock:
            length = self._cache.match(write_context.namespace, tokens).length
            tokens = tokens[: length - length % PAGE_SIZE]
            with self._indexed_path(write_context, tokens) as path:
                if path and self._has_checkpoints:
                    needed = {*needed_positions, *(pin.length for pin in write_context.write_options.pins)}
                    self._rank_checkpoints(write_context, tokens, path, needed, self._span_bytes // self._span_tokens)
                elif not path and write_context.purge_token.is_current:
                    self._cache.count_broken_pins(write_context.namespace.tenant, write_context.write_options)

    def _checkpoints_of(self, namespace: Namespace, tokens: Sequence[int], match: Match) -> list[Checkpoint]:
        """Returns the checkpoints along a match, the deepest first."""
        return list(self._checkpoints_along(namespace, tokens, match)) if self._has_checkpoints else []

    def _last_pages(self, match: Match, held: int, length: int) -> list[Node]:
        """Returns the last page of each span that has bytes, and ends after `held` tokens and within `length`."""
        span_pages = self._span_tokens // PAGE_SIZE
        first = (held // self._span_tokens + 1) * span_pages - 1
        return match.nodes[first : length // PAGE_SIZE : span_pages] if self._span_bytes else []

    def _plan_spans(self, match: Match, held: int, cost_model: CostModel, fixed_tokens: int) -> SpanLoad | None:
        span_tokens = self._span_tokens
        pages = self._last_pages(match, held, match.length)
        tiers = self._cache.tiers
        reads = plan_reads(tiers, pages, len(pages) * span_tokens, self._layout, cost_model, 0, span_tokens)
        if not reads:
            return None
        load = SpanLoad(held, reads[-1].nodes[-1].token_end, span_tokens, reads, cost_model)
        size = sum(len(read.nodes) for read in reads) * self._span_bytes
        return load if self._is_worth_it(load, size, fixed_tokens) else None

    def _plan_checkpoint(
        self, match: Match, checkpoint: Checkpoint, held: int, cost_model: CostModel, fixed_tokens: int
    ) -> SpanLoad | None:
        pages = self._last_pages(match, held, checkpoint.position)
        reads = reads_from_fastest_tiers(self._cache.tiers, pages, self._layout) + self._reads_of_checkpoint(checkpoint)
        if sum(len(read.nodes) for read in reads) < len(pages) + len(checkpoint.parts):
            return None
        load = SpanLoad(held, checkpoint.position, self._span_tokens, reads, cost_model)
        size = len(pages) * self._span_bytes + PartLabel.unpack(checkpoint.parts[0].tokens).total_bytes
        if not self._is_worth_it(load, size, fixed_tokens):
            return None
        self._touch_checkpoint(checkpoint)
        return load

    def _is_worth_it(self, load: SpanLoad, size: int, fixed_tokens: int) -> bool:
        """Weighs a load of `size` bytes against computing. A load of few reads cannot keep all the readers busy."""
        spared_tokens = load.length - load.start - fixed_tokens
        if spared_tokens <= 0:
            return False
        idle_seconds = max(read.seconds_alone - read.seconds for read in load.reads)
        reading_seconds = max(sum(read.seconds for read in load.reads) + idle_seconds, size / _COPY_BYTES_PER_SECOND)
        if load.cost_model.favour_loading(size, spared_tokens, reading_seconds):
            return True
        decline_reads(load.reads)
        return False

    def _pages_in_every_tier(self, path: Sequence[Node]) -> int:
        """Counts the leading pages that no tier lacks."""
        count = len(path)
        for tier in self._cache.tiers:
            first_absent = next(filterfalse(tier.table.locations.__contains__, path), None)
            if first_absent and tier.lacks(first_absent):
                count = min(count, first_absent.depth)
        return count

    def _is_stored(self, write_context: WriteContext, checkpoint: Checkpoint) -> bool:
        """Says whether no tier lacks a checkpoint, nor would lack it under this request's retention."""
        retention = checkpoint.parts[0].retention
        if write_context.write_options.retention.widened(retention) != retention:
            return False
        return not any(tier.lacks(part) for tier in self._cache.tiers for part in checkpoint.parts)

    def _has_stored_checkpoint(self, write_context: WriteContext, tokens: Sequence[int], path: list[Node]) -> bool:
        """Says whether the checkpoint just after `tokens` is stored, perhaps with other bytes than the engine's now."""
        with self._context.lock:
            checkpoints = self._checkpoints_of(write_context.namespace, tokens, Match(path, len(tokens)))
            return any(each.position == len(tokens) and self._is_stored(write_context, each) for each in checkpoints)

    def _kind_of(self, page: Node, spans: SpanMemory) -> str:
        if page.token_end % self._span_tokens or not self._span_bytes:
            return "placeholder"
        return "span" if spans(page.token_end) else "absent"

    def _write_pages(self, writer: TierWriter, pages: Sequence[Node], spans: SpanMemory | None) -> None:
        """Writes consecutive pages one run at a time. Without `spans`, they are placeholders."""
        layout = self._layout if spans else _PLACEHOLDER
        for start in range(0, len(pages), layout.run_pages):
            run = pages[start : start + layout.run_pages]
            if writer.wants(run):
                contents = [(spans and spans(page.token_end)) or Chunks() for page in run]
                copy = partial(opaque_page, layout=layout)
                writer.write(run, list(_copy_threads.map(copy, contents) if spans else map(copy, contents)), layout)
