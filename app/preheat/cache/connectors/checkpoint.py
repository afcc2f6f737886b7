"""The `CheckpointConnector` caches attention pages and checkpoints, which hybrid and sliding-window models need."""

from collections.abc import Collection, Iterator, Mapping, Sequence

from preheat.cache.connectors.loading import Load
from preheat.cache.connectors.paged import ExportRows, PagedConnector
from preheat.cache.connectors.writing import TierWriter, WriteContext
from preheat.cache.index.checkpoints import (
    Checkpoint,
    checkpoints_along,
    label_parts,
    rank_checkpoints,
    renew_checkpoint,
)
from preheat.cache.index.labels import PartLabel
from preheat.cache.index.lookup import LookupResult
from preheat.cache.index.tree import Match, Node
from preheat.cache.tiers.cost_model import decline_reads, reads_from_fastest_tiers
from preheat.cache.write_options import Retention
from preheat.identity import Namespace
from preheat.kv_layout import PAGE_SIZE, Chunks
from preheat.utils.tokens import pack_tokens


class CheckpointConnector(PagedConnector):
    """With this connector, a prompt can resume only at a checkpoint.

    A checkpoint's content is the KV of its tail, which is the tokens after the last whole page, and then the engine's
    state. So it needs only whole pages, and outlives any partial one.
    """

    def find(self, namespace: Namespace, tokens: Sequence[int]) -> LookupResult:
        """Reports what could hit. The engine must compute a prompt's last token, so a checkpoint after it cannot."""
        with self._context.lock:
            match = self._cache.match(namespace, tokens)
            lookup = self._cache.find(namespace, tokens, match=match)
            return self._cache.limit_to_checkpoint(lookup, match, self._deepest_position(namespace, tokens[:-1], match))

    def resumable(self, namespace: Namespace, tokens: Sequence[int], position: int) -> int:
        with self._context.lock:
            prefix = tokens[:position]
            return self._deepest_position(namespace, prefix, self._cache.match(namespace, prefix))

    def plan(self, namespace: Namespace, tokens: Sequence[int], held: int | None) -> Load | None:
        """Plans to load the deepest checkpoint that is worth it, with the pages before it."""
        with self._context.lock:
            match = self._cache.match(namespace, tokens)
            for checkpoint in self._checkpoints_along(namespace, tokens, match):
                if checkpoint.position <= (held or 0):
                    return None
                pages = match.nodes[: checkpoint.position // PAGE_SIZE]
                load = self._load_of(pages, checkpoint)
                if len(load.nodes) < len(pages) + len(checkpoint.parts):  # It is indexed before it is written.
                    continue
                reading_seconds = sum(read.seconds for read in load.reads)
                if held is None or self._cost_model.favour_loading(load.size, load.length - held, reading_seconds):
                    self._touch(pages)
                    retention = checkpoint.parts[0].retention or Retention()
                    renew_checkpoint(self._context, self._cache.tiers, checkpoint.parts, retention)
                    return load
                decline_reads(load.reads)
        return None

    def store_with_checkpoints(
        self,
        write_context: WriteContext,
        tokens: Sequence[int],
        rows: ExportRows,
        states: Mapping[int, Chunks],
        shared: Collection[int] = (),
    ) -> None:
        """Stores the pages, and a checkpoint for each of `states`, which are keyed by position.

        Other conversations are likely to start at the `shared` positions, so the checkpoints that serve those are kept.
        """
        tokens = tokens[: write_context.write_options.max_cached_tokens]
        with self._indexed_path(write_context, tokens) as path:
            if not path:
                return
            writer = TierWriter(self._cache, write_context)
            self._write_pages(writer, path, rows)
            for position in sorted(states):
                if position <= len(tokens):
                    tail_rows = rows(slice(position - position % PAGE_SIZE, position))
                    content = Chunks([tail_rows.reshape(-1), *states[position].arrays])
                    self._write_checkpoint(writer, write_context, tokens[:position], path, content)
            with self._context.lock:
                if write_context.purge_token.is_current:
                    self._rank_checkpoints(write_context, tokens, path, {*states, *shared})

    def _checkpoints_along(self, namespace: Namespace, tokens: Sequence[int], match: Match) -> Iterator[Checkpoint]:
        """Yields the checkpoints that the match's whole pages lead to, the deepest first."""
        whole_pages_end = match.length - match.length % PAGE_SIZE
        limit = min(len(tokens), whole_pages_end + PAGE_SIZE - 1)
        is_usable = self._context.usable_filter()
        return checkpoints_along(self._context, namespace, pack_tokens(tokens), match.nodes, limit, is_usable)

    def _deepest_position(self, namespace: Namespace, tokens: Sequence[int], match: Match) -> int:
        deepest = next(self._checkpoints_along(namespace, tokens, match), None)
        return deepest.position if deepest else 0

    def _load_of(self, pages: Sequence[Node], checkpoint: Checkpoint) -> Load:
        """Returns the load that reads these whole pages, and then every part of the checkpoint."""
        tiers = self._cache.tiers
        reads = reads_from_fastest_tiers(tiers, pages, self._layout)
        for part in checkpoint.parts:
            reads += reads_from_fastest_tiers(tiers, [part], PartLabel.unpack(part.tokens).layout)
        label = PartLabel.unpack(checkpoint.parts[0].tokens)
        token_bytes = self._layout.token_bytes
        state_bytes = label.total_bytes - label.tail_length * token_bytes
        return Load(checkpoint.position, token_bytes, reads, self._cost_model, state_bytes)

    def _write_checkpoint(
        self, writer: TierWriter, write_context: WriteContext, tokens: Sequence[int], path: list[Node], content: Chunks
    ) -> None:
        """Writes the checkpoint at the end of `tokens`, part by part. Its bytes are never copied under the lock."""
        context = self._context
        whole_pages = len(tokens) // PAGE_SIZE
        labels = label_parts(pack_tokens(tokens), len(tokens), content)
        with context.lock:
            if not write_context.purge_token.is_current:
                return
            parent = path[whole_pages - 1] if whole_pages else path[0].parent
            assert parent
            parts = [context.index.add(parent, label.pack()) for label in labels]
            renew_checkpoint(context, self._cache.tiers, parts, write_context.write_options.retention)
            for part in parts:
                context.index.retain(part)
        try:
            for part, label in zip(parts, labels, strict=True):
                if writer.wants([part]):
                    page = label.as_page(content.between(label.start, label.start + label.size))
                    writer.write([part], [page], label.layout)
        finally:
            with context.lock:
                for part in parts:
                    context.index.release(part)

    def _rank_checkpoints(
        self, write_context: WriteContext, tokens: Sequence[int], path: list[Node], needed_positions: set[int]
    ) -> None:
        """Renews the checkpoint that serves each needed position, and marks those that save too few tokens."""
        checkpoints = list(self._checkpoints_along(write_context.namespace, tokens, Match(path, len(tokens))))
        token_bytes = self._layout.token_bytes
        retention = write_context.write_options.retention
        rank_checkpoints(self._context, self._cache.tiers, checkpoints, needed_positions, token_bytes, retention)
