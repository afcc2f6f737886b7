"""Converts slot files into the cache's pages and checkpoints, and back."""

import os
from collections import Counter, deque
from collections.abc import Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass

import numpy as np

from preheat.backends.llamacpp.slot_file.format import SlotFormat
from preheat.backends.llamacpp.slot_file.parser import SavedSlot, UnknownSlotFile, parse_slot_file
from preheat.backends.llamacpp.slot_file.staging import StagedFile, Staging
from preheat.backends.llamacpp.slot_file.writer import SlotWriter
from preheat.backends.llamacpp.slots.checkpoints import MAX_REWIND_GAP
from preheat.backends.llamacpp.slots.pool import SlotPrompt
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

_COPY_THREADS = min(os.cpu_count() or 1, 8)
_MAX_QUEUED_COPIES = 2 * _COPY_THREADS  # each keeps its pages in memory
_copy_executor = ThreadPoolExecutor(_COPY_THREADS, thread_name_prefix="slot-copy")


@dataclass(frozen=True)
class RestoreFile:
    """A slot file that was built from the cache, and is ready for llama-server to restore."""

    file: StagedFile
    size: int
    """The number of bytes that are in use. The file may be longer."""
    hits_by_tier: Counter[str]
    should_be_stored: bool
    """True if some tier lacks a part of the file, or if it came from release 0.1.0's namespace."""

    @property
    def length(self) -> int:
        """The number of tokens in the file."""
        return self.hits_by_tier.total()


class SlotStore:
    """The tiers, as a store of slot files. Its methods block and copy much, so call them from a worker thread.

    It also reads what release 0.1.0 stored, which is in a prompt's former namespace.
    """

    def __init__(
        self,
        cache: PrefixCache,
        staging: Staging,
        slot_format: SlotFormat,
        cost_model: CostModel,
        *,
        window_cells: int | None,
        former_is_whole: bool,
    ) -> None:
        """A checkpoint keeps `window_cells` cells of a sliding window, or all that were saved if that is None."""
        self.token_bytes = slot_format.layout.token_bytes
        self.former_is_whole = former_is_whole
        """True if release 0.1.0 stored this model's slot files whole, and not as pages."""
        self._staging = staging
        self._format = slot_format
        self._window_cells = window_cells
        connector_type = CheckpointConnector if slot_format.needs_checkpoints else PagedConnector
        self._connector = connector_type(cache, slot_format.layout, cost_model)
        self._former_reader = WholeSlotReader(cache, cost_model) if former_is_whole else self._connector

    def find(self, prompt: SlotPrompt) -> LookupResult:
        """Looks the prompt's text up in its namespace and in its former one, and returns the better result."""
        length = prompt.text_length
        if self._format.needs_checkpoints:
            length += 1  # a checkpoint is found only before the last token, which the media mark then is
        tokens = prompt.tokens[:length]
        lookup = self._connector.find(prompt.namespace, tokens)
        former = LookupResult()
        if prompt.former_namespace:
            former = self._former_reader.find(prompt.former_namespace, tokens)
        return former if former.cached > lookup.cached or not lookup.known_tokens else lookup

    def cached_lengths(self, namespace: Namespace, tokens: Sequence[int], positions: Collection[int]) -> dict[int, int]:
        """Returns, for each position, the length of the longest prefix up to it that the cache could restore."""
        return {position: self._connector.resumable(namespace, tokens, position) for position in positions}

    def build_file(
        self, namespace: Namespace, former_namespace: Namespace | None, tokens: list[int], reusable: int
    ) -> RestoreFile | None:
        """Builds a slot file for the longest cached prefix of `tokens`.

        Returns None unless restoring it beats computing on from the `reusable` tokens that the slot already holds.
        """
        if former_namespace:
            length_to_beat = max(self._connector.resumable(namespace, tokens, len(tokens)), reusable)
            if isinstance(self._former_reader, WholeSlotReader):
                built = self._build_from_whole_slot(self._former_reader, former_namespace, tokens, length_to_beat)
            else:
                built = self._build_from_pages(former_namespace, tokens, length_to_beat, is_former=True)
            if built:
                return built
        return self._build_from_pages(namespace, tokens, reusable, is_former=False)

    def parse(self, data: Rows) -> SavedSlot:
        """Parses a slot file. Raises `UnknownSlotFile` unless it has the layout that the probe found."""
        saved = parse_slot_file(data, has_values=bool(self._format.values), window_cells=self._window_cells)
        if not saved.format.holds_same_state_as(self._format):
            raise UnknownSlotFile("its layout has changed")
        return saved

    def put(
        self,
        saved: SavedSlot,
        write_context: WriteContext,
        wanted_checkpoints: Collection[int] = (),
        shared_positions: Collection[int] = (),
    ) -> int:
        """Stores a saved slot, with those of its in-slot checkpoints that serve the wanted positions.

        Other conversations are likely to start from `shared_positions`, so checkpoints there are evicted later.
        Returns how many of the slot's tokens the cache could now restore.
        """
        connector = self._connector
        namespace = write_context.namespace
        if isinstance(connector, CheckpointConnector):
            states = {len(saved.tokens): saved.state}
            for wanted in wanted_checkpoints:
                usable = (position for position in saved.earlier_states if 0 <= wanted - position <= MAX_REWIND_GAP)
                nearest = max(usable, default=0)
                if nearest > connector.resumable(namespace, saved.tokens, wanted):
                    states[nearest] = saved.earlier_states[nearest]
            valued_positions = [*wanted_checkpoints, *shared_positions]
            connector.store_with_checkpoints(write_context, saved.tokens, saved.rows, states, valued_positions)
        else:
            connector.store(write_context, saved.tokens, saved.rows)
        return connector.resumable(namespace, saved.tokens, len(saved.tokens))

    def _build_from_pages(
        self, namespace: Namespace, tokens: list[int], reusable: int, *, is_former: bool
    ) -> RestoreFile | None:
        """Loads pages, and a checkpoint if needed, into a file. After a failed load it tries the next best prefix."""
        while load := self._connector.plan(namespace, tokens, reusable):
            writer = SlotWriter(self._format, tokens[: load.length], load.state_bytes)
            file = self._staging.for_restoring(writer.size, is_durable=load.is_durable)
            try:
                hits_by_tier = _load_into(file.buffer, writer, load)
            except LoadFailed as failure:
                file.remove()
                if not failure.may_retry:
                    return None
            except BaseException:
                file.remove()
                raise
            else:
                should_be_stored = is_former or self._connector.is_missing_from_a_tier(load)
                return RestoreFile(file, writer.size, hits_by_tier, should_be_stored)
        return None

    def _build_from_whole_slot(
        self, reader: WholeSlotReader, namespace: Namespace, tokens: list[int], reusable: int
    ) -> RestoreFile | None:
        """Loads a slot file that release 0.1.0 stored whole. It is rebuilt, since the number of slots may differ."""
        loaded = reader.fetch(namespace, tokens, reusable)
        if loaded is None:
            return None
        saved = self.parse(loaded.rows)
        if saved.tokens != tokens[: loaded.length]:
            raise UnknownSlotFile("it holds other tokens")
        writer = SlotWriter(self._format, saved.tokens, saved.state.size)
        file = self._staging.for_restoring(writer.size)
        writer.write_all(file.buffer, saved.rows(slice(None)), saved.state)
        return RestoreFile(file, writer.size, loaded.hits, should_be_stored=True)


def _load_into(buffer: Rows, writer: SlotWriter, load: Load) -> Counter[str]:
    """Runs a load into a file's buffer, and returns its tokens by tier.

    Several threads copy pages into the buffer while the tiers read the next ones.
    """
    copies: deque[Future[None]] = deque()

    def start_copying(position: int, pages: Sequence[Rows]) -> None:
        copies.append(_copy_executor.submit(writer.write_rows, position, pages))
        if len(copies) > _MAX_QUEUED_COPIES:
            copies.popleft().result()

    writer.begin(buffer)
    try:
        loaded = load.run(start_copying)
        for target, source in writer.state_copies(loaded.state):
            copies.append(_copy_executor.submit(np.copyto, target, source))
    finally:
        wait(copies)  # no thread may still write to the buffer when the caller removes its file
    for copy in copies:
        copy.result()
    return loaded.hits
