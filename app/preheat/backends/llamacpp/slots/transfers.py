"""Carries out single transfers of state between a slot and the cache: one save, or one restore."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, replace

from preheat.backends.llamacpp.slot_file.parser import SavedSlot, UnknownSlotFile
from preheat.backends.llamacpp.slot_file.staging import StagedFile, Staging
from preheat.backends.llamacpp.slots.engine import SlotEngine
from preheat.backends.llamacpp.slots.pool import Slot, SlotContents, SlotPrompt
from preheat.backends.llamacpp.slots.store import RestoreFile, SlotStore
from preheat.cache import PrefixCache, WriteContext
from preheat.errors import EngineLost, RequestError
from preheat.identity import Namespace
from preheat.utils.tokens import common_prefix

logger = logging.getLogger(__name__)

COUNTERS = ("saves", "restores", "failed_saves", "failed_restores", "unkept_saves", "unkept_tokens")
"""These are the names of the counters in `/cache/stats`."""

_TRANSFER_ERRORS = (RequestError, UnknownSlotFile, OSError, ValueError, MemoryError)
_MAX_PENDING_STORES = 2  # each holds a file of a slot's size
_MIN_WAIT_SECONDS = 1.0  # for a pending store, however fast the engine computes


@dataclass(frozen=True, eq=False)
class _PendingStore:
    """A slot file that is still being copied into the tiers."""

    namespace: Namespace
    new_tokens: list[int]
    """The prefix that the cache will gain. It is empty for a restored file, whose tokens some tier already has."""


class Transfers:
    """Saves and restores slots. The caller must hold the slot.

    A transfer that fails is logged and counted, and costs only a cache miss.
    """

    def __init__(self, engine: SlotEngine, store: SlotStore, staging: Staging, cache: PrefixCache) -> None:
        self.store = store
        self.counts = Counter(dict.fromkeys(COUNTERS, 0))
        self._engine = engine
        self._costs = engine.costs
        self._staging = staging
        self._cache = cache
        self._pending_stores: dict[asyncio.Task[None], _PendingStore] = {}

    @property
    def is_busy(self) -> bool:
        """True while a slot file is being copied into the tiers."""
        return bool(self._pending_stores)

    async def save(self, slot: Slot, wanted_checkpoints: Collection[int] = ()) -> asyncio.Task[None] | None:
        """Saves the slot as it stands, with the in-slot checkpoints for the wanted positions if the file has them.

        Returns the task that copies the file into the tiers, which no longer needs the slot, or None if nothing was
        saved.
        """
        contents = slot.contents
        assert contents
        if not self._cache.has_lower_tiers:
            await self.break_pins(contents)
            return None
        while len(self._pending_stores) >= _MAX_PENDING_STORES:
            await asyncio.wait(self._pending_stores, return_when=asyncio.FIRST_COMPLETED)
        if contents.is_void:
            return None

        file = None
        try:
            is_durable = contents.write_options.retention.durable
            file = await asyncio.to_thread(self._staging.for_saving, self._file_size(contents), is_durable=is_durable)
            seconds = await self._engine.client.save(slot.number, file)
            self._costs.record_save(self._costs.slot_bytes(contents.length), seconds)
            saved = await asyncio.to_thread(self._parse, file)
        except _TRANSFER_ERRORS as error:
            if file:
                await asyncio.to_thread(file.remove)
            if not isinstance(error, EngineLost):  # the slot's next request will report a lost engine
                self._report("failed_saves", f"A slot of {contents.length:,} tokens could not be saved: {error}")
                await self.break_pins(contents)
            return None
        self.counts["saves"] += 1

        # The file names every token in the slot, those of a chat reply included.
        contents.tokens = saved.tokens
        contents.unknown_tokens = 0
        contents.is_length_known = True
        contents.cached_length = len(saved.tokens)
        write_options = contents.write_options.up_to(len(saved.tokens))
        contents.write_options = replace(contents.write_options, pins=())  # this save honours the pins
        write_context = WriteContext(
            contents.namespace, write_options, contents.purge_token, may_wait=True, exchange=contents.exchange
        )
        if not self._engine.probe.saves_checkpoints:
            wanted_checkpoints = ()
        storing = asyncio.create_task(
            self._store_saved(saved, file, write_context, wanted_checkpoints, contents.shared_positions)
        )
        self._track(storing, _PendingStore(contents.namespace, list(saved.tokens)))
        return storing

    async def restore(
        self, slot: Slot, prompt: SlotPrompt, reusable: int, *, extends_slot: bool = False
    ) -> Counter[str] | None:
        """Restores the prompt's longest cached prefix, if that beats computing on from the slot's `reusable` tokens.

        Returns the restored tokens by tier, or None if the slot is untouched. `extends_slot` says that the prefix goes
        on from what the slot holds, whose in-slot checkpoints therefore stay valid.
        """
        engine = self._engine
        previous = slot.contents
        namespace = prompt.namespace
        purge_token = self._cache.purge_token(namespace.tenant)
        started = time.monotonic()
        try:
            prepared = await asyncio.to_thread(
                self.store.build_file, namespace, prompt.former_namespace, prompt.restorable_tokens, reusable
            )
        except _TRANSFER_ERRORS as error:
            self._report_failed_restore(error)
            return None
        if prepared is None:
            return None
        seconds = time.monotonic() - started

        try:
            await engine.clear(slot, prompt.adapter_scales, keep_checkpoints=extends_slot)
            seconds += await engine.client.restore(slot.number, prepared.file)
        except RequestError as error:
            await asyncio.to_thread(prepared.file.remove)
            await engine.clear(slot, prompt.adapter_scales)
            self._report_failed_restore(error)
            slot.contents = engine.new_contents(prompt, [], purge_token)
            return Counter()
        self.counts["restores"] += 1
        if prepared.hits_by_tier.keys() == {"ram"}:  # the slower tiers measure their own reads
            self._costs.record_restore(prepared.size, seconds)

        slot.contents = engine.new_contents(prompt, prompt.tokens[: prepared.length], purge_token)
        if extends_slot and previous and engine.probe.checkpoints_outlive_restore:
            slot.contents.checkpoints = previous.checkpoints
        write_context = WriteContext(namespace, replace(prompt.write_options, pins=()), purge_token, may_wait=True)
        self._track(asyncio.create_task(self._store_restored(prepared, write_context)), _PendingStore(namespace, []))
        return prepared.hits_by_tier

    async def wait_for_pending_stores(self, prompt: SlotPrompt, available: int) -> None:
        """Waits until the tiers have the saved slots that hold more than the prompt's `available` tokens.

        The wait ends once it has taken as long as computing those tokens would.
        """
        gains: dict[asyncio.Task[None], int] = {}
        for task, pending in self._pending_stores.items():
            if pending.namespace == prompt.namespace:
                gain = common_prefix(pending.new_tokens, prompt.tokens) - available
                if gain > 0:
                    gains[task] = gain
        if gains:
            await asyncio.wait(gains, timeout=max(self._costs.compute_seconds(max(gains.values())), _MIN_WAIT_SECONDS))

    async def break_pins(self, contents: SlotContents) -> None:
        """Gives up the pins of a slot that will not be saved, and counts them as broken."""
        write_options = contents.write_options
        contents.write_options = replace(write_options, pins=())
        if write_options.pins:
            await asyncio.to_thread(self._cache.count_broken_pins, contents.namespace.tenant, write_options)

    def _file_size(self, contents: SlotContents) -> int:
        """Estimates the size of the slot's file. Each in-slot checkpoint in it adds one more state."""
        size = self._costs.slot_bytes(contents.length)
        if self._engine.probe.saves_checkpoints:
            state_bytes = size - contents.length * self.store.token_bytes
            size += len(contents.checkpoints) * state_bytes
        return size

    def _parse(self, file: StagedFile) -> SavedSlot:
        return self.store.parse(file.read())

    def _track(self, task: asyncio.Task[None], pending: _PendingStore) -> None:
        self._pending_stores[task] = pending
        task.add_done_callback(self._pending_stores.pop)

    async def _store_saved(
        self,
        saved: SavedSlot,
        file: StagedFile,
        write_context: WriteContext,
        wanted_checkpoints: Collection[int],
        shared_positions: Collection[int],
    ) -> None:
        """Copies a saved slot into the tiers, reports what they had no room for, and removes its file."""
        length = min(len(saved.tokens), write_context.write_options.max_cached_tokens)
        try:
            kept = await asyncio.to_thread(self.store.put, saved, write_context, wanted_checkpoints, shared_positions)
        except _TRANSFER_ERRORS as error:
            self._report("failed_saves", f"A slot of {length:,} tokens could not be stored: {error}")
        else:
            if kept < length and write_context.purge_token.is_current:
                self.counts["unkept_tokens"] += length - kept
                self._report(
                    "unkept_saves",
                    f"Only {kept:,} of a slot's {length:,} tokens are kept, since no tier had room for the rest. "
                    "Raise --ram-cache, --disk-cache or the tenant's cache_quota",
                )
        finally:
            # `saved` maps the file. If it outlived the removal, the slow freeing of the file's memory would fall to
            # the event loop.
            del saved
            await asyncio.to_thread(file.remove)

    async def _store_restored(self, prepared: RestoreFile, write_context: WriteContext) -> None:
        """Copies a restored file to the tiers that lack it, as RAM does after a restart, and then releases the file."""

        def store_and_release() -> None:
            try:
                if prepared.should_be_stored:
                    self.store.put(self.store.parse(prepared.file.buffer[: prepared.size]), write_context)
            finally:
                self._staging.release(prepared.file)
                if not write_context.purge_token.is_current:  # the spare file would hold what was purged
                    self._staging.drop_spare()

        try:
            await asyncio.to_thread(store_and_release)
        except _TRANSFER_ERRORS as error:
            self._report("failed_saves", f"A restored slot could not be copied to the other tiers: {error}")

    def _report_failed_restore(self, error: Exception) -> None:
        self._report("failed_restores", f"A slot could not be restored, so its prompt is computed: {error}")

    def _report(self, counter: str, message: str) -> None:
        """Counts a failure. Only the 1st, 2nd, 4th and so on are logged, so that a lasting fault floods no log."""
        self.counts[counter] += 1
        if self.counts[counter].bit_count() == 1:
            logger.warning("%s (%s: %d)", message, counter, self.counts[counter])
