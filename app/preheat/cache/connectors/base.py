"""A `Connector` does what the connectors of prompts share: it puts their pages and their checkpoints on the index."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

from preheat.cache.connectors.writing import TierWriter, WriteContext
from preheat.cache.index.checkpoints import (
    Checkpoint,
    checkpoints_along,
    label_parts,
    rank_checkpoints,
    renew_checkpoint,
)
from preheat.cache.index.labels import PartLabel
from preheat.cache.index.tree import Match, Node
from preheat.cache.prefix_cache import PrefixCache
from preheat.cache.tiers.base import TierRead
from preheat.cache.tiers.cost_model import reads_from_fastest_tiers
from preheat.cache.write_options import Retention
from preheat.identity import Namespace
from preheat.kv_layout import PAGE_SIZE, Chunks
from preheat.utils.tokens import pack_tokens


class Connector:
    """A connector uses only the tiers under the device.

    Its methods wait and copy large arrays, so call them from a worker thread.
    """

    def __init__(self, cache: PrefixCache) -> None:
        self._cache = cache
        self._context = cache.context

    @contextmanager
    def _indexed_path(
        self, write_context: WriteContext, tokens: Sequence[int], *, counts_as_request: bool = True
    ) -> Iterator[list[Node]]:
        """Adds the tokens' pages to the index as used, and keeps them there while the caller writes them.

        It yields their nodes, or none if the tenant has been purged. A request that is stored in several parts must
        count only once.
        """
        context = self._context
        packed = pack_tokens(tokens)
        path: list[Node] = []
        anchor = None
        with context.lock:
            if tokens and write_context.purge_token.is_current:
                path = context.index.add_pages(context.index.root(write_context.namespace), packed)
                # Retaining the last page itself would let it match before any tier has it. An empty child does not.
                anchor = context.index.add(path[-1], b"")
                context.index.retain(anchor)
                context.apply_retention(path, write_context.write_options)
                if counts_as_request:
                    context.record_request(path, write_context.exchange)
                    context.apply_pins(write_context.namespace.tenant, path, write_context.write_options)
                    self._touch(path)
                else:
                    context.mark_used(path)
        try:
            yield path
        finally:
            if anchor:
                with context.lock:
                    context.index.release(anchor)

    def _touch(self, pages: Sequence[Node]) -> None:
        """Marks pages as used, in the index and in every tier."""
        self._context.mark_used(pages)
        for tier in self._cache.tiers:
            tier.touch(pages)

    def _reads_of_checkpoint(self, checkpoint: Checkpoint) -> list[TierRead]:
        """Returns a read for each part that a tier has. A part is indexed before it is written."""
        reads = []
        for part in checkpoint.parts:
            reads += reads_from_fastest_tiers(self._cache.tiers, [part], PartLabel.unpack(part.tokens).layout)
        return reads

    def _touch_checkpoint(self, checkpoint: Checkpoint) -> None:
        retention = checkpoint.parts[0].retention or Retention()
        renew_checkpoint(self._context, self._cache.tiers, checkpoint.parts, retention)

    def _checkpoints_along(self, namespace: Namespace, tokens: Sequence[int], match: Match) -> Iterator[Checkpoint]:
        """Yields the checkpoints that the match's whole pages lead to, the deepest first."""
        whole_pages_end = match.length - match.length % PAGE_SIZE
        limit = min(len(tokens), whole_pages_end + PAGE_SIZE - 1)
        is_usable = self._context.usable_filter()
        return checkpoints_along(self._context, namespace, pack_tokens(tokens), match.nodes, limit, is_usable)

    def _deepest_position(self, namespace: Namespace, tokens: Sequence[int], match: Match) -> int:
        deepest = next(self._checkpoints_along(namespace, tokens, match), None)
        return deepest.position if deepest else 0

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
        self,
        write_context: WriteContext,
        tokens: Sequence[int],
        path: list[Node],
        needed_positions: Collection[int],
        token_bytes: int,
    ) -> None:
        """Renews the checkpoint that serves each needed position, and marks those that save too few tokens."""
        checkpoints = list(self._checkpoints_along(write_context.namespace, tokens, Match(path, len(tokens))))
        retention = write_context.write_options.retention
        rank_checkpoints(self._context, self._cache.tiers, checkpoints, needed_positions, token_bytes, retention)
