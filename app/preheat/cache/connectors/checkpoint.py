"""The cache for an engine whose state is attention pages and a checkpoint, as a hybrid or sliding-window model's is."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import numpy as np
from blake3 import blake3

from preheat.cache.connectors.loading import Load
from preheat.cache.connectors.paged import PagedConnector, TierWriter, WriteContext
from preheat.cache.index.checkpoints import DIGEST_BYTES, Checkpoint, PartLabel, checkpoints_along, pin, renew
from preheat.cache.index.lookup import LookupResult
from preheat.cache.index.tree import Match, Node
from preheat.cache.tiers.read_ahead import CostModel, plan_reads
from preheat.cache.write_options import Retention
from preheat.identity import Namespace
from preheat.kv_layout import PAGE_SIZE, Chunks, Rows
from preheat.utils.tokens import pack_tokens


class CheckpointConnector(PagedConnector):
    def find(self, namespace: Namespace, tokens: Sequence[int]) -> LookupResult:
        """The engine must compute a prompt's last token, so a checkpoint after it is of no use."""
        with self._context.lock:
            match = self._cache.match(namespace, tokens)
            deepest = next(self._along(namespace, tokens[:-1], match), None)
            lookup = self._cache.find(namespace, tokens, match=match)
            return self._cache.back_to_checkpoint(lookup, match, deepest.position if deepest else 0)

    def resumable(self, namespace: Namespace, tokens: Sequence[int], position: int) -> int:
        with self._context.lock:
            prefix = tokens[:position]
            deepest = next(self._along(namespace, prefix, self._cache.match(namespace, prefix)), None)
            return deepest.position if deepest else 0

    def plan(self, namespace: Namespace, tokens: Sequence[int], held: int | None) -> Load | None:
        with self._context.lock:
            match = self._cache.match(namespace, tokens)
            for checkpoint in self._along(namespace, tokens, match):
                if checkpoint.position <= (held or 0):
                    return None
                pages = match.nodes[: checkpoint.position // PAGE_SIZE]
                load = self._load_of(pages, checkpoint)
                reading = sum(read.seconds for read in load.reads)
                if held is None or self._cost_model.favour_loading(load.size, load.length - held, reading):
                    self._touch(pages)
                    retention = checkpoint.parts[0].retention or Retention()
                    renew(self._context, self._cache.tiers, checkpoint.parts, retention)
                    return load
        return None

    def store_with_checkpoints(
        self,
        deposit: WriteContext,
        tokens: Sequence[int],
        rows: Callable[[slice], Rows],
        states: Mapping[int, Chunks],
        shared: Collection[int] = (),
    ) -> None:
        """Keeps the pages, and a checkpoint for each of `states`, which are by position.

        Other conversations are likely to start from the checkpoints at the `shared` positions.
        """
        tokens = tokens[: deposit.write_options.max_cached_tokens]
        with self._entered(deposit, tokens) as path:
            writer = TierWriter(self._context, self._cache.tiers, deposit)
            self._write_pages(writer, path, rows)
            for position in sorted(states):
                if path and position <= len(tokens):
                    tail_rows = rows(slice(position - position % PAGE_SIZE, position))
                    content = Chunks([tail_rows.reshape(-1), *states[position].arrays])
                    self._write_checkpoint(writer, deposit, tokens[:position], path, content)
            with self._context.lock:
                if path and deposit.purge_token.is_current:
                    self._rank_checkpoints(deposit, tokens, path, {*states, *shared})

    def _along(self, namespace: Namespace, tokens: Sequence[int], match: Match) -> Iterator[Checkpoint]:
        """A checkpoint holds the rows of its last few tokens itself, so it needs only the whole pages."""
        limit = min(len(tokens), match.length - match.length % PAGE_SIZE + PAGE_SIZE - 1)
        return checkpoints_along(
            self._context, namespace, pack_tokens(tokens), match.nodes, limit, self._context.fresh()
        )

    def _load_of(self, pages: Sequence[Node], checkpoint: Checkpoint) -> Load:
        tiers, token_bytes = self._cache.tiers, self._layout.token_bytes
        reads = plan_reads(tiers, pages, checkpoint.position, self._layout, CostModel())
        for part in checkpoint.parts:
            reads += plan_reads(tiers, [part], 0, PartLabel.of(part).layout, CostModel())
        label = PartLabel.of(checkpoint.parts[0])
        state_bytes = label.total_bytes - label.tail_length * token_bytes
        return Load(checkpoint.position, token_bytes, reads, self._cost_model, state_bytes)

    def _write_checkpoint(
        self, writer: TierWriter, deposit: WriteContext, tokens: Sequence[int], path: list[Node], content: Chunks
    ) -> None:
        context, tiers, position = self._context, self._cache.tiers, len(tokens)
        hasher = blake3()
        for array in content.arrays:
            hasher.update(array.data)
        labels = PartLabel.all_for(pack_tokens(tokens), position, hasher.digest(DIGEST_BYTES), content.size)
        with context.lock:
            if not deposit.purge_token.is_current:
                return
            parent = path[position // PAGE_SIZE - 1] if position >= PAGE_SIZE else path[0].parent
            assert parent
            parts = [context.index.add(parent, label.packed) for label in labels]
            renew(context, tiers, parts, deposit.write_options.retention)
            for part in parts:
                part.holders += 1  # which keeps it in the index while the lock is free
        try:
            for part, label in zip(parts, labels, strict=True):
                if writer.wants([part]):
                    page = np.zeros((PAGE_SIZE, label.layout.token_bytes), np.uint8)
                    content.between(label.start, label.start + label.size).copy_to(page.reshape(-1))
                    writer.write([part], [page], label.layout)
        finally:
            with context.lock:
                for part in parts:
                    part.holders -= 1
                    context.index.prune(part)

    def _rank_checkpoints(
        self, deposit: WriteContext, tokens: Sequence[int], path: list[Node], needed: set[int]
    ) -> None:
        """Renews the checkpoints that are needed, and marks those that save too few tokens for their bytes.

        A conversation leaves a checkpoint behind at each turn. One that is larger than the pages since the one
        before it saves fewer tokens for each byte than they do, so it is the first to go when room is needed.
        """
        context, tiers = self._context, self._cache.tiers
        shallowest_first = list(self._along(deposit.namespace, tokens, Match(path, len(tokens))))[::-1]
        serving = {
            max((each.position for each in shallowest_first if each.position <= position), default=0)
            for position in needed
        }
        kept_position = 0
        for checkpoint in shallowest_first:
            first = checkpoint.parts[0]
            pages_bytes = (checkpoint.position - kept_position) * self._layout.token_bytes
            if checkpoint.position in serving:
                renew(context, tiers, checkpoint.parts, deposit.write_options.retention)
                pin(context, checkpoint, (first.parent or first).pinned_until)
            elif PartLabel.of(first).total_bytes > pages_bytes:
                for tier in tiers:
                    tier.table.condemn(checkpoint.parts)
                continue
            kept_position = checkpoint.position
