"""The `CheckpointConnector` caches attention pages and checkpoints, which hybrid and sliding-window models need."""

from collections.abc import Collection, Mapping, Sequence

from preheat.cache.connectors.loading import Load
from preheat.cache.connectors.paged import ExportRows, PagedConnector
from preheat.cache.connectors.writing import TierWriter, WriteContext
from preheat.cache.index.checkpoints import (
    Checkpoint,
)
from preheat.cache.index.labels import PartLabel
from preheat.cache.index.lookup import LookupResult
from preheat.cache.index.tree import Node
from preheat.cache.tiers.cost_model import decline_reads, reads_from_fastest_tiers
from preheat.identity import Namespace
from preheat.kv_layout import PAGE_SIZE, Chunks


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
                    self._touch_checkpoint(checkpoint)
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
                    self._rank_checkpoints(write_context, tokens, path, {*states, *shared}, self._layout.token_bytes)

    def _load_of(self, pages: Sequence[Node], checkpoint: Checkpoint) -> Load:
        """Returns the load that reads these whole pages, and then every part of the checkpoint."""
        reads = reads_from_fastest_tiers(self._cache.tiers, pages, self._layout) + self._reads_of_checkpoint(checkpoint)
        label = PartLabel.unpack(checkpoint.parts[0].tokens)
        token_bytes = self._layout.token_bytes
        state_bytes = label.total_bytes - label.tail_length * token_bytes
        return Load(checkpoint.position, token_bytes, reads, self._cost_model, state_bytes)
