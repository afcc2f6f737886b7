"""Turns slot files into the cache's pages and checkpoints, and back. Its methods wait and copy: use a thread."""

import os
from collections import Counter, deque
from collections.abc import Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass

import numpy as np

from preheat.backends.llamacpp.rewinds import REACH
from preheat.backends.llamacpp.slot_file import SavedSlot, SlotFormat, UnknownSlotFile, parse
from preheat.backends.llamacpp.slot_writer import SlotWriter
from preheat.backends.llamacpp.slots import SlotPrompt
from preheat.backends.llamacpp.staging import StagedFile, Staging
from preheat.cache import (
    CheckpointConnector,
    CostModel,
    Load,
    LoadFailed,
    LookupResult,
    PagedConnector,
    PrefixCache,
    WholeSlotReader,
    WriteContext,
)
from preheat.identity import Namespace
from preheat.kv_layout import Rows

_COPIERS = min(os.cpu_count() or 1, 8)
_copiers = ThreadPoolExecutor(_COPIERS, thread_name_prefix="slot-copy")


@dataclass(frozen=True)
class Restorable:
    """A slot file that is ready for llama-server."""

    file: StagedFile
    size: int
    hits: Counter[str]
    should_be_stored: bool
    """It is True if some tier lacks a part of it, or if it came from the first release's namespace."""

    @property
    def length(self) -> int:
        return self.hits.total()


class SlotStore:
    def __init__(
        self,
        cache: PrefixCache,
        staging: Staging,
        format_: SlotFormat,
        cost_model: CostModel,
        *,
        window: int | None,
        former_is_whole: bool,
    ) -> None:
        """A checkpoint keeps `window` cells of a sliding window, or all that were saved if that is None."""
        self.token_bytes = format_.layout.token_bytes
        self.former_is_whole = former_is_whole
        self._cache = cache
        self._staging = staging
        self._format = format_
        self._window = window
        exchange = CheckpointConnector if format_.needs_checkpoints else PagedConnector
        self._exchange = exchange(cache, format_.layout, cost_model)
        self._former = WholeSlotReader(cache, cost_model) if former_is_whole else self._exchange

    @property
    def has_tiers(self) -> bool:
        return self._cache.has_lower_tiers

    def find(self, prompt: SlotPrompt) -> LookupResult:
        # A checkpoint is found only before a prompt's last token, and a medium counts as one.
        tokens = prompt.tokens[: prompt.text_length + self._format.needs_checkpoints]
        lookup = self._exchange.find(prompt.namespace, tokens)
        former = self._former.find(prompt.former_namespace, tokens) if prompt.former_namespace else LookupResult()
        return former if former.cached > lookup.cached or not lookup.known_tokens else lookup

    def resumable(self, namespace: Namespace, tokens: Sequence[int], positions: Collection[int]) -> dict[int, int]:
        """Returns, for each position, the length of the longest prefix up to it that the cache could restore."""
        return {position: self._exchange.resumable(namespace, tokens, position) for position in positions}

    def fetch(self, namespace: Namespace, former: Namespace | None, tokens: list[int], held: int) -> Restorable | None:
        """Makes a file of the longest prefix of `tokens`, if restoring it beats computing all but the `held` ones."""
        if former:
            current = max(self._exchange.resumable(namespace, tokens, len(tokens)), held)
            if isinstance(self._former, WholeSlotReader):
                restorable = self._fetch_whole(self._former, former, tokens, current)
            else:
                restorable = self._fetch(former, tokens, current, is_former=True)
            if restorable:
                return restorable
        return self._fetch(namespace, tokens, held, is_former=False)

    def read(self, data: Rows) -> SavedSlot:
        saved = parse(data, has_values=bool(self._format.values), window=self._window)
        kinds = [(each.planes, each.has_window, each.is_recurrent) for each in (saved.format, self._format)]
        if kinds[0] != kinds[1]:
            raise UnknownSlotFile("its layout has changed")
        return saved

    def keep(self, saved: SavedSlot, deposit: WriteContext, wanted: Collection[int], shared: Collection[int]) -> int:
        """Stores a saved slot, and those of its in-slot checkpoints that serve the `wanted` positions.

        Returns how many of its tokens the cache could now restore.
        """
        length = len(saved.tokens)
        if isinstance(self._exchange, CheckpointConnector):
            states = {length: saved.state}
            for position in wanted:
                nearest = max((at for at in saved.earlier_states if position - REACH <= at <= position), default=0)
                if nearest > self._exchange.resumable(deposit.namespace, saved.tokens, position):
                    states[nearest] = saved.earlier_states[nearest]
            self._exchange.store_with_checkpoints(deposit, saved.tokens, saved.rows, states, [*wanted, *shared])
        else:
            self._exchange.store(deposit, saved.tokens, saved.rows)
        return self._exchange.resumable(deposit.namespace, saved.tokens, length)

    def _fetch(self, namespace: Namespace, tokens: list[int], held: int, *, is_former: bool) -> Restorable | None:
        while load := self._exchange.plan(namespace, tokens, held):
            writer = SlotWriter(self._format, tokens[: load.length], load.state_bytes)
            file = self._staging.for_restoring(writer.size, is_durable=load.is_durable)
            try:
                hits = _fill(writer, file.buffer, load)
            except BaseException as error:
                file.remove()
                if not isinstance(error, LoadFailed):
                    raise
                if not error.may_retry:
                    return None
            else:
                return Restorable(file, writer.size, hits, is_former or self._exchange.is_missing_from_a_tier(load))
        return None

    def _fetch_whole(
        self, snapshots: WholeSlotReader, namespace: Namespace, tokens: list[int], held: int
    ) -> Restorable | None:
        """The file is built again, since the number of slots may have changed."""
        fetched = snapshots.fetch(namespace, tokens, held)
        if fetched is None:
            return None
        saved = self.read(fetched.rows)
        if saved.tokens != tokens[: fetched.length]:
            raise UnknownSlotFile("it holds other tokens")
        writer = SlotWriter(self._format, saved.tokens, saved.state.size)
        file = self._staging.for_restoring(writer.size)
        writer.write_all(file.buffer, saved.rows(slice(None)), saved.state)
        return Restorable(file, writer.size, fetched.hits, should_be_stored=True)


def _fill(writer: SlotWriter, buffer: Rows, load: Load) -> Counter[str]:
    """Copies pages into the file on several threads, while the tiers read the next ones."""
    copies: deque[Future[None]] = deque()

    def take_rows(position: int, pages: Sequence[Rows]) -> None:
        copies.append(_copiers.submit(writer.put_rows, position, pages))
        if len(copies) > 2 * _COPIERS:
            copies.popleft().result()

    writer.begin(buffer)
    try:
        loaded = load.run(take_rows)
        copies += [_copiers.submit(np.copyto, *copy) for copy in writer.state_copies(loaded.state)]
    finally:
        wait(copies)
    for copy in copies:
        copy.result()
    return loaded.hits
