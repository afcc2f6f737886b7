"""Chooses a request's slot, leaves its longest prefix there, and looks after the slots that no request holds."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import takewhile
from math import inf

from preheat.backends.llamacpp.engine import SlotEngine
from preheat.backends.llamacpp.rewinds import PERIOD
from preheat.backends.llamacpp.saver import Saver
from preheat.backends.llamacpp.slots import MEDIA_MARK, UPKEEP, Slot, SlotContents, SlotPrompt, Slots
from preheat.backends.llamacpp.transfers import Transfers
from preheat.cache import LookupResult, PrefixCache, PurgeToken
from preheat.errors import RequestError
from preheat.kv_layout import PAGE_SIZE

_RETURN_HALF_LIFE = 60.0  # seconds of idleness that halve the weight of a conversation's return


class SlotCache:
    """Without `transfers`, slots cannot be saved, and what they hold is the only cache."""

    def __init__(self, engine: SlotEngine, slots: Slots, transfers: Transfers | None, cache: PrefixCache) -> None:
        self.engine = engine
        self.slots = slots
        self.transfers = transfers
        self._saver = Saver(engine, transfers, slots) if transfers else None
        self._costs = engine.costs
        self._cache = cache
        self._upkeep: dict[Slot, asyncio.Task[None]] = {}

    @property
    def is_busy(self) -> bool:
        return any(slot.holder is not None for slot in self.slots.all) or bool(
            self.transfers and self.transfers.is_busy
        )

    def with_slots(self, prompt: SlotPrompt, lookup: LookupResult) -> LookupResult:
        """Adds what the slots hold, which counts as the device, to a finding in the tiers."""
        slots = [slot for slot in self.slots.all if not self._is_expired(slot)] or [Slot(-1)]
        closest = max(slots, key=lambda slot: slot.shares(prompt))
        shared = min(closest.shares(prompt), prompt.text_length)
        if closest.contents and shared > lookup.known_tokens:
            other = takewhile(MEDIA_MARK.__ne__, closest.contents.tokens[shared : shared + LookupResult.OTHER_TOKENS])
            lookup = LookupResult(lookup.tokens_by_tier, shared, "no_snapshot", tuple(other))
        held = shared if self.engine.is_paged else max(self.engine.reusable(slot, prompt) for slot in slots)
        held = min(held, prompt.text_length)
        return replace(lookup, tokens_by_tier={"device": held}) if held >= max(lookup.cached, 1) else lookup

    async def find_in_tiers(self, prompt: SlotPrompt) -> LookupResult:
        return await asyncio.to_thread(self.transfers.store.find, prompt) if self.transfers else LookupResult()

    async def acquire(self, prompt: SlotPrompt) -> Slot:
        """A slot that is being saved is about to be free, and is better than any other for its next turn."""
        for slot, upkeep in list(self._upkeep.items()):
            if slot.is_continued_by(prompt) or slot.shares(prompt) > len(prompt.tokens) // 2:
                slot.is_awaited |= slot.is_continued_by(prompt)
                await asyncio.wait([upkeep])
        is_continued = any(slot.holder is None and slot.is_continued_by(prompt) for slot in self.slots.all)
        cached = 0 if is_continued else (await self.find_in_tiers(prompt)).cached
        return await self.slots.acquire(prompt.namespace.tenant, partial(self._choose, prompt, cached))

    def release(self, slot: Slot) -> None:
        slot.used = time.monotonic()
        saver = self._saver
        if saver and slot.contents and saver.is_urgent(slot.contents):
            self._start_upkeep(slot, partial(saver.save_all, slot))
        else:
            self.slots.release(slot)

    async def prepare(self, slot: Slot, prompt: SlotPrompt, cached: int) -> Counter[str]:
        """Leaves the longest usable prefix in the slot, and nothing of another namespace. Returns it by tier.

        The tiers were found to have `cached` tokens of the prompt.
        """
        if self._is_expired(slot):
            slot.contents = None
        if self.transfers:
            await self._save_displaced(slot, prompt, cached)
            held = self.engine.reusable(slot, prompt)
            await self._gather(prompt, max(held, cached))
            if (hits := await self.transfers.restore(slot, prompt, held)) is not None:
                return hits
        held, contents = self.engine.reusable(slot, prompt), slot.contents
        # llama-server may find a checkpoint that we are not sure of. A restored window, though, cannot go back.
        if not held and not (contents and slot.shares(prompt) > contents.restored_length):
            await self.engine.clear(slot)
            slot.contents = self.engine.new_contents(prompt.namespace, [], self.purge_token(prompt))
        return Counter(device=held)

    def tend(self) -> None:
        """Clears the free slots that no one may use again, and saves those that have been idle for long enough."""
        for slot in self.slots.all:
            if slot.holder is None and slot.contents:
                if slot.contents.is_void or self._is_expired(slot):
                    self._start_upkeep(slot, partial(self.engine.clear, slot))
                elif self._saver and self._saver.is_due(slot):
                    self._start_upkeep(slot, partial(self._saver.save_all, slot, may_yield=True))

    def save_for_shutdown(self) -> bool:
        """Starts to save the free slots. Returns whether any slot is being saved."""
        for slot in self.slots.all:
            if self._saver and slot.holder is None and slot.contents and slot.contents.needs_saving:
                self._start_upkeep(slot, partial(self._saver.save_all, slot, stays=False))
        return bool(self._upkeep)

    def purge_token(self, prompt: SlotPrompt) -> PurgeToken:
        return self._cache.purge_token(prompt.namespace.tenant)

    def _choose(self, prompt: SlotPrompt, cached: int, free: Sequence[Slot]) -> Slot:
        """Takes the slot that the prompt continues, or else the one that costs least, now and at its owner's return."""
        if continued := [slot for slot in free if slot.is_continued_by(prompt)]:
            return max(continued, key=lambda slot: slot.shares(prompt))
        free = [slot for slot in free if not slot.has_media_to_lose(prompt)] or free
        costs, length = self._costs, len(prompt.tokens)
        from_elsewhere = [costs.compute(length), costs.restore(cached) + costs.compute(length - cached)]
        for slot in free:
            if self._saver and slot.contents and slot.contents.unsaved and (held := self.engine.reusable(slot, prompt)):
                saving = self._saver.full_save_seconds(slot.contents)
                from_elsewhere.append(saving + costs.restore(held) + costs.compute(length - held))

        def seconds(slot: Slot) -> float:
            shared = slot.shares(prompt)
            reused = max(self.engine.reusable(slot, prompt), shared - PERIOD if self.engine.has_rewinds else 0)
            return min(costs.compute(length - reused), *from_elsewhere) + self._loss(slot, reused)

        return min(free, key=lambda slot: (seconds(slot), slot.contents is not None, slot.used))

    def _loss(self, slot: Slot, surviving: int) -> float:
        """Returns what it costs to overwrite the slot: a save now, if that repays, and its conversation's return."""
        contents, costs = slot.contents, self._costs
        if contents is None or contents.is_void:
            return 0.0
        chance = 0.5 ** ((time.monotonic() - slot.used) / _RETURN_HALF_LIFE)
        recomputing = costs.compute(contents.length - surviving)
        if not self.transfers:
            return float(chance * recomputing)
        unsaved = costs.compute(contents.length - contents.cached_length) if contents.unsaved else 0.0
        through_cache = min(unsaved, costs.save(contents.length)) + chance * costs.restore(contents.length)
        return float(min(recomputing, through_cache))

    async def _save_displaced(self, slot: Slot, prompt: SlotPrompt, cached: int) -> None:
        contents, saver = slot.contents, self._saver
        if not (contents and saver and contents.unsaved):
            return
        held = self.engine.reusable(slot, prompt)
        has_other_terms = (contents.write_options.retention, contents.write_options.max_cached_tokens) != (
            prompt.write_options.retention,
            prompt.write_options.max_cached_tokens,
        )
        if slot.is_continued_by(prompt):
            # With no in-slot checkpoints, only a save can tell whether the prompt goes on from the reply.
            cannot_tell = self.engine.needs_checkpoints and not self.engine.has_rewinds and not contents.is_exact
            if has_other_terms or cannot_tell:
                await saver.save_all(slot)
        elif has_other_terms and held:
            await saver.save_all(slot, stays=False)
        else:
            will_restore = self._costs.repays_a_restore(cached, cached - held)
            await saver.save_what_repays(slot, 0 if will_restore else held)

    async def _gather(self, prompt: SlotPrompt, available: int) -> None:
        """Another slot, or a save that is under way, may hold more of the prompt than the tiers do."""
        saver, transfers = self._saver, self.transfers
        assert saver
        assert transfers
        idle = [slot for slot in self.slots.all if slot.holder is None and slot.contents and slot.contents.unsaved]
        best = max([*idle, *self._upkeep], key=lambda slot: self.engine.reusable(slot, prompt), default=None)
        held = self.engine.reusable(best, prompt) if best else 0
        if (
            best
            and best.contents
            and held >= available + PAGE_SIZE
            and self._repays_fetching(best.contents, held, available)
        ):
            if best not in self._upkeep:
                self._start_upkeep(best, partial(saver.save_all, best))
            await asyncio.wait([self._upkeep[best]])
        await transfers.wait_for_arrivals(prompt, available)

    def _repays_fetching(self, contents: SlotContents, held: int, available: int) -> bool:
        assert self._saver
        seconds = self._saver.full_save_seconds(contents) + self._costs.restore(held)
        return seconds <= self._costs.compute(held - available) + self._costs.cost_model.noise

    def _is_expired(self, slot: Slot) -> bool:
        max_age = min(self._cache.max_age, slot.contents.write_options.retention.max_age if slot.contents else inf)
        return time.monotonic() - slot.used > max_age

    def _start_upkeep(self, slot: Slot, work: Callable[[], Awaitable[None]]) -> None:
        async def run() -> None:
            try:
                await work()
            except RequestError:
                slot.contents = None  # its next request clears it, and hears of a lost engine
            finally:
                del self._upkeep[slot]
                self.slots.release(slot)

        slot.holder = UPKEEP
        self._upkeep[slot] = asyncio.create_task(run())
