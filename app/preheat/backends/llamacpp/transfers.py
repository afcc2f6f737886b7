"""Single moves of state between a slot and the cache: one save, or one restore. The caller must hold the slot."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, replace

from preheat.backends.llamacpp.client import EngineLost
from preheat.backends.llamacpp.engine import SlotEngine
from preheat.backends.llamacpp.slot_file import SavedSlot, UnknownSlotFile
from preheat.backends.llamacpp.slot_store import Restorable, SlotStore
from preheat.backends.llamacpp.slots import Slot, SlotContents, SlotPrompt
from preheat.backends.llamacpp.staging import StagedFile, Staging
from preheat.cache import PrefixCache, WriteContext
from preheat.errors import RequestError
from preheat.identity import Namespace
from preheat.utils.tokens import common_prefix

logger = logging.getLogger(__name__)

_FAILURES = (RequestError, UnknownSlotFile, OSError, ValueError, MemoryError)
_MOST_ARRIVALS = 2  # each holds a file of a slot's size
_LEAST_PATIENCE = 1.0  # seconds

COUNTERS = ("saves", "restores", "failed_saves", "failed_restores", "unkept_saves", "unkept_tokens")


@dataclass(frozen=True, eq=False)
class _Arrival:
    """A saved slot that is still being copied into the tiers."""

    namespace: Namespace
    tokens: list[int]


class Transfers:
    def __init__(self, engine: SlotEngine, store: SlotStore, staging: Staging, cache: PrefixCache) -> None:
        self.store = store
        self.counts = Counter(dict.fromkeys(COUNTERS, 0))
        self._engine = engine
        self._costs = engine.costs
        self._staging = staging
        self._cache = cache
        self._arrivals: dict[asyncio.Task[None], _Arrival] = {}

    @property
    def is_busy(self) -> bool:
        return bool(self._arrivals)

    async def save(self, slot: Slot, wanted: Collection[int] = ()) -> asyncio.Task[None] | None:
        """Saves the slot as it stands. Returns the task that copies it into the tiers, for which the slot is free.

        `wanted` are the positions of earlier checkpoints to keep too, if the file holds them.
        """
        contents = slot.contents
        assert contents
        if not self.store.has_tiers:
            await self.break_pins(contents)
            return None
        while len(self._arrivals) >= _MOST_ARRIVALS:
            await asyncio.wait(self._arrivals, return_when=asyncio.FIRST_COMPLETED)
        if contents.is_void:
            return None
        file = None
        try:
            size, is_durable = self._file_size(contents), contents.write_options.retention.durable
            file = await asyncio.to_thread(self._staging.for_saving, size, is_durable=is_durable)
            seconds = await self._engine.client.save(slot.number, file)
            self._costs.record_save(self._costs.slot_bytes(contents.length), seconds)
            saved = await asyncio.to_thread(self._read, file)
        except _FAILURES as error:
            if file:
                await asyncio.to_thread(file.remove)
            if not isinstance(error, EngineLost):  # whoever uses the slot next will hear of that
                self._report("failed_saves", f"A slot of {contents.length:,} tokens could not be saved: {error}")
                await self.break_pins(contents)
            return None
        self.counts["saves"] += 1
        contents.tokens, contents.unnamed, contents.is_length_known = saved.tokens, 0, True
        contents.cached_length = len(saved.tokens)
        write_options, contents.write_options = (
            contents.write_options.up_to(len(saved.tokens)),
            replace(contents.write_options, pins=()),
        )
        deposit = WriteContext(contents.namespace, write_options, contents.purge_token, may_wait=True)
        shared = contents.shared_ends | contents.branch_points
        keeping = self._keep(saved, deposit, wanted if self._engine.probe.saves_checkpoints else (), shared, file)
        return self._track(asyncio.create_task(keeping), _Arrival(contents.namespace, list(saved.tokens)))

    async def restore(self, slot: Slot, prompt: SlotPrompt, held: int, *, is_own: bool = False) -> Counter[str] | None:
        """Restores the prompt's longest cached prefix, if that beats computing all but the `held` tokens.

        Returns the tokens by tier, or None if the slot is untouched. With `is_own`, the prefix extends what the slot
        holds, whose in-slot checkpoints therefore stay valid.
        """
        engine, before = self._engine, slot.contents
        purge_token = self._cache.purge_token(prompt.namespace.tenant)
        started = time.monotonic()
        try:
            arguments = (prompt.namespace, prompt.former_namespace, prompt.restorable, held)
            restorable = await asyncio.to_thread(self.store.fetch, *arguments)
        except _FAILURES as error:
            self._report("failed_restores", f"A slot could not be restored, so its prompt is computed: {error}")
            return None
        if restorable is None:
            return None

        restored = engine.new_contents(prompt.namespace, prompt.tokens[: restorable.length], purge_token)
        hits, seconds = restorable.hits, time.monotonic() - started
        try:
            await engine.clear(slot, keep_checkpoints=is_own)
            seconds += await engine.client.restore(slot.number, restorable.file)
        except RequestError as error:
            await asyncio.to_thread(restorable.file.remove)
            await engine.clear(slot)
            self._report("failed_restores", f"A slot could not be restored, so its prompt is computed: {error}")
            restored, hits = engine.new_contents(prompt.namespace, [], purge_token), Counter()
        else:
            self.counts["restores"] += 1
            if hits.keys() == {"ram"}:  # the slower tiers measure their own reads
                self._costs.record_restore(restorable.size, seconds)
            if is_own and before and engine.probe.checkpoints_outlive_restore:
                restored.rewinds = before.rewinds
            deposit = WriteContext(prompt.namespace, replace(prompt.write_options, pins=()), purge_token, may_wait=True)
            self._track(asyncio.create_task(self._after_restore(restorable, deposit)), _Arrival(prompt.namespace, []))
        slot.contents = restored
        return hits

    async def wait_for_arrivals(self, prompt: SlotPrompt, available: int) -> None:
        """Waits for saved slots that have more of the prompt, but no longer than computing that would take."""
        gains = {
            task: common_prefix(arrival.tokens, prompt.tokens) - available
            for task, arrival in self._arrivals.items()
            if arrival.namespace == prompt.namespace
        }
        if useful := {task: gain for task, gain in gains.items() if gain > 0}:
            await asyncio.wait(useful, timeout=max(self._costs.compute(max(useful.values())), _LEAST_PATIENCE))

    async def break_pins(self, contents: SlotContents) -> None:
        write_options, contents.write_options = contents.write_options, replace(contents.write_options, pins=())
        if write_options.pins:
            await asyncio.to_thread(self._cache.count_broken_pins, contents.namespace.tenant, write_options)

    def _file_size(self, contents: SlotContents) -> int:
        size = self._costs.slot_bytes(contents.length)
        if self._engine.probe.saves_checkpoints:
            state_bytes = size - contents.length * self.store.token_bytes
            size += len(contents.rewinds) * state_bytes
        return size

    def _read(self, file: StagedFile) -> SavedSlot:
        return self.store.read(file.read())

    def _track(self, task: asyncio.Task[None], arrival: _Arrival) -> asyncio.Task[None]:
        self._arrivals[task] = arrival
        task.add_done_callback(self._arrivals.pop)
        return task

    async def _keep(
        self,
        saved: SavedSlot,
        deposit: WriteContext,
        wanted: Collection[int],
        shared: Collection[int],
        file: StagedFile,
    ) -> None:
        length = min(len(saved.tokens), deposit.write_options.max_cached_tokens)
        try:
            kept = await asyncio.to_thread(self.store.keep, saved, deposit, wanted, shared)
        except _FAILURES as error:
            self._report("failed_saves", f"A slot of {length:,} tokens could not be stored: {error}")
        else:
            if kept < length and deposit.purge_token.is_current:
                self.counts["unkept_tokens"] += length - kept
                self._report(
                    "unkept_saves",
                    f"Only {kept:,} of a slot's {length:,} tokens are kept, since no tier had room for the rest. "
                    "Raise --ram-cache, --disk-cache or the tenant's cache_quota",
                )
        finally:
            del saved  # the last reference to the mapping must go before the file, or the event loop would free it
            await asyncio.to_thread(file.remove)

    async def _after_restore(self, restorable: Restorable, deposit: WriteContext) -> None:
        """Copies what came from a slow tier, or from the first release's namespace, to the tiers that lack it."""

        def store() -> None:
            try:
                if restorable.should_be_stored:
                    self.store.keep(self.store.read(restorable.file.buffer[: restorable.size]), deposit, (), ())
            finally:
                self._staging.give_back(restorable.file)
                if not deposit.purge_token.is_current:
                    self._staging.drop_spare()

        try:
            await asyncio.to_thread(store)
        except _FAILURES as error:
            self._report("failed_saves", f"A restored slot could not be copied to the other tiers: {error}")

    def _report(self, counter: str, message: str) -> None:
        self.counts[counter] += 1
        if self.counts[counter].bit_count() == 1:  # the 1st, 2nd, 4th and so on
            logger.warning("%s (%s: %d)", message, counter, self.counts[counter])
