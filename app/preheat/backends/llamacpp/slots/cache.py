"""Chooses a request's slot, leaves its longest cached prefix there, and looks after the slots that no request holds."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import takewhile

from preheat.backends.llamacpp.slots.checkpoints import LONG_PROMPT_INTERVAL
from preheat.backends.llamacpp.slots.costs import NOISE_SECONDS
from preheat.backends.llamacpp.slots.engine import SlotEngine
from preheat.backends.llamacpp.slots.pool import MEDIA_MARK, BackgroundWork, Slot, SlotContents, SlotPool, SlotPrompt
from preheat.backends.llamacpp.slots.save_policy import Saver
from preheat.backends.llamacpp.slots.transfers import Transfers
from preheat.cache import LookupResult, PrefixCache, PurgeToken
from preheat.errors import RequestError
from preheat.kv_layout import PAGE_SIZE

_RETURN_HALF_LIFE_SECONDS = 60.0  # each such time of idleness halves the chance that a conversation returns


class SlotCache:
    """Makes llama-server's slots the cache's device tier.

    A request calls `acquire`, `prepare` and `release`, in that order. If `transfers` is None, slots cannot be saved,
    and what they hold is the only cache.
    """

    def __init__(self, engine: SlotEngine, slots: SlotPool, transfers: Transfers | None, cache: PrefixCache) -> None:
        self.engine = engine
        self.slots = slots
        self.transfers = transfers
        self._saver = Saver(engine, transfers, slots) if transfers else None
        self._costs = engine.costs
        self._cache = cache
        self._background_tasks: dict[Slot, asyncio.Task[None]] = {}

    @property
    def is_busy(self) -> bool:
        """True while any slot is held, or a slot file is still being copied into the tiers."""
        if self.transfers and self.transfers.is_busy:
            return True
        return not all(slot.is_free for slot in self.slots.all)

    def purge_token(self, prompt: SlotPrompt) -> PurgeToken:
        return self._cache.purge_token(prompt.namespace.tenant)

    async def find_in_tiers(self, prompt: SlotPrompt) -> LookupResult:
        """Looks the prompt up in the tiers below the slots."""
        if self.transfers is None:
            return LookupResult()
        return await asyncio.to_thread(self.transfers.store.find, prompt)

    def add_slot_hits(self, prompt: SlotPrompt, lookup: LookupResult) -> LookupResult:
        """Returns a look-up in the tiers, amended by what the slots hold. A hit in a slot counts for the device."""
        slots = [slot for slot in self.slots.all if not self._is_expired(slot)]
        if not slots:
            return lookup
        closest = max(slots, key=lambda slot: slot.shared_length(prompt))
        shared = min(closest.shared_length(prompt), prompt.text_length)
        if closest.contents and shared > lookup.known_tokens:
            following = closest.contents.tokens[shared : shared + LookupResult.OTHER_TOKENS]
            following_text = takewhile(lambda token: token != MEDIA_MARK, following)
            lookup = LookupResult(lookup.tokens_by_tier, shared, "no_snapshot", tuple(following_text))

        if self.engine.is_paged:
            reusable = shared
        else:
            reusable = min(max(self.engine.reusable_length(slot, prompt) for slot in slots), prompt.text_length)
        if reusable >= max(lookup.cached, 1):
            return replace(lookup, tokens_by_tier={"device": reusable})
        return lookup

    async def acquire(self, prompt: SlotPrompt) -> Slot:
        """Waits for a slot, and returns the one that suits the prompt best."""
        # A slot that is being saved is about to be free, and no other is as good for a prompt that it mostly holds.
        for slot, task in list(self._background_tasks.items()):
            if slot.is_continued_by(prompt):
                slot.is_awaited = True
                await asyncio.wait([task])
            elif slot.shared_length(prompt) > len(prompt.tokens) // 2:
                await asyncio.wait([task])
        cached = 0
        if not any(slot.is_continued_by(prompt) for slot in self.slots.free):
            cached = (await self.find_in_tiers(prompt)).cached
        return await self.slots.acquire(prompt.namespace.tenant, partial(self._choose_slot, prompt, cached))

    async def prepare(self, slot: Slot, prompt: SlotPrompt, cached: int) -> Counter[str]:
        """Leaves the prompt's longest usable prefix in the slot, and nothing of another namespace.

        `cached` is the number of the prompt's tokens that the tiers have. Returns the prefix's tokens by tier.
        """
        exchange = self._cache.open_exchange(prompt.namespace, prompt.tokens[: prompt.text_length])
        if slot.contents and slot.contents.exchange and slot.contents.is_unsaved and slot.is_continued_by(prompt):
            # The tiers have not seen the slot's last turn. To them, it and this one are a single long request.
            exchange.arrived = slot.contents.exchange.arrived
        hits = await self._bring_prefix(slot, prompt, cached)
        if slot.contents:
            slot.contents.exchange = exchange
        return hits

    async def _bring_prefix(self, slot: Slot, prompt: SlotPrompt, cached: int) -> Counter[str]:
        """Saves what the prompt would displace, and then restores its prefix, keeps the slot, or clears it."""
        if self._is_expired(slot):
            slot.contents = None
        if self.transfers:
            await self._save_displaced_tokens(slot, prompt, cached)
            reusable = self.engine.reusable_length(slot, prompt)
            available = max(reusable, cached)
            await self._save_slot_with_longer_prefix(prompt, available)
            await self.transfers.wait_for_pending_stores(prompt, available)
            hits = await self.transfers.restore(slot, prompt, reusable)
            if hits is not None:
                return hits

        reusable = self.engine.reusable_length(slot, prompt)
        # Among the tokens that it computed, llama-server may have a checkpoint that the record is not sure of.
        # Restored tokens have none, and a restored sliding window cannot go back.
        may_have_checkpoint = slot.contents is not None and slot.shared_length(prompt) > slot.contents.restored_length
        if not (reusable or may_have_checkpoint):
            await self.engine.clear(slot, prompt.adapter_scales)
            slot.contents = self.engine.new_contents(prompt, [], self.purge_token(prompt))
        return Counter(device=reusable)

    def release(self, slot: Slot) -> None:
        """Frees a request's slot. If its next turn could drop a shared checkpoint, the slot is saved first."""
        slot.last_used = time.monotonic()
        if self._saver and slot.contents and self._saver.is_urgent(slot.contents):
            self._start_saving(slot)
        else:
            self.slots.release(slot)

    def maintain_idle_slots(self) -> None:
        """Clears the free slots that no one may use again, and saves those that have been idle for long enough."""
        for slot in self.slots.free:
            if slot.contents is None:
                continue
            if slot.contents.is_void or self._is_expired(slot):
                clear = partial(self.engine.clear, slot, slot.contents.adapter_scales)
                self._start_in_background(slot, BackgroundWork.CLEARING, clear)
            elif self._saver and self._saver.is_due(slot):
                self._start_saving(slot, may_postpone=True)

    def save_for_shutdown(self) -> bool:
        """Starts to save the free slots that need it. Returns whether any slot is still being saved or cleared."""
        for slot in self.slots.free:
            if self._saver and slot.contents and slot.contents.needs_saving:
                self._start_saving(slot, keep_contents=False)
        return bool(self._background_tasks)

    def _choose_slot(self, prompt: SlotPrompt, cached: int, free: Sequence[Slot]) -> Slot:
        """Returns the slot that the prompt continues, or else the cheapest one.

        A slot's cost is the time to get the prompt into it, and what its present conversation loses by that.
        """
        continued = [slot for slot in free if slot.is_continued_by(prompt)]
        if continued:
            return max(continued, key=lambda slot: slot.shared_length(prompt))
        candidates = [slot for slot in free if not slot.has_media_to_lose(prompt)] or free
        seconds_in_empty_slot = self._seconds_in_empty_slot(prompt, cached, candidates)

        def cost_seconds(slot: Slot) -> float:
            reused = self.engine.reusable_length(slot, prompt)
            if self.engine.can_rewind:  # a long prompt probably has checkpoints that the record is not sure of
                reused = max(reused, slot.shared_length(prompt) - LONG_PROMPT_INTERVAL)
            prefill_seconds = min(self._costs.compute_seconds(len(prompt.tokens) - reused), seconds_in_empty_slot)
            return prefill_seconds + self._displacement_seconds(slot, reused)

        return min(candidates, key=lambda slot: (cost_seconds(slot), slot.contents is not None, slot.last_used))

    def _seconds_in_empty_slot(self, prompt: SlotPrompt, cached: int, free: Sequence[Slot]) -> float:
        """Returns the least time in which the prompt can be prefilled in a slot that has none of it.

        The slot can compute it all, restore a prefix from the tiers, or restore one that another slot saves first.
        """
        costs = self._costs
        length = len(prompt.tokens)
        options = [
            costs.compute_seconds(length),
            costs.restore_seconds(cached) + costs.compute_seconds(length - cached),
        ]
        for source in free:
            if source.contents and source.contents.is_unsaved and self._saver:
                reusable = self.engine.reusable_length(source, prompt)
                if reusable:
                    options.append(
                        self._copy_seconds(source.contents, reusable) + costs.compute_seconds(length - reusable)
                    )
        return min(options)

    def _copy_seconds(self, source: SlotContents, length: int) -> float:
        """Returns the time to copy a prefix of `length` tokens between slots, by a save and a restore."""
        assert self._saver
        return self._saver.full_save_seconds(source) + self._costs.restore_seconds(length)

    def _displacement_seconds(self, slot: Slot, surviving: int) -> float:
        """Returns the expected cost of overwriting all but the slot's first `surviving` tokens.

        Either the conversation computes them again if it returns, or it is saved now and restored then.
        """
        contents = slot.contents
        if contents is None or contents.is_void:
            return 0.0
        costs = self._costs
        return_chance: float = 0.5 ** (slot.idle_seconds / _RETURN_HALF_LIFE_SECONDS)
        recomputing = costs.compute_seconds(contents.length - surviving)
        if not self.transfers:
            return return_chance * recomputing
        saving = 0.0
        if contents.is_unsaved:  # a few unsaved tokens are computed again instead
            saving = min(
                costs.compute_seconds(contents.length - contents.cached_length), costs.save_seconds(contents.length)
            )
        return min(recomputing, saving + return_chance * costs.restore_seconds(contents.length))

    async def _save_displaced_tokens(self, slot: Slot, prompt: SlotPrompt, cached: int) -> None:
        """Saves what the slot holds, where needed, before the prompt overwrites or extends it."""
        contents = slot.contents
        if not (contents and contents.is_unsaved and self._saver):
            return
        engine = self.engine
        reusable = engine.reusable_length(slot, prompt)
        # A save stores the whole slot under one set of options, so tokens with different ones are saved apart.
        has_other_options = (
            contents.write_options.retention != prompt.write_options.retention
            or contents.write_options.max_cached_tokens != prompt.write_options.max_cached_tokens
        )
        if slot.is_continued_by(prompt):
            # With no in-slot checkpoints, only a save can tell whether the prompt goes on from the reply's tokens.
            needs_reply_tokens = engine.needs_checkpoints and not engine.can_rewind and not contents.is_exact
            if has_other_options or needs_reply_tokens:
                await self._saver.save_all(slot)
        elif has_other_options and reusable:
            await self._saver.save_all(slot, keep_contents=False)
        else:
            will_restore = self._costs.is_worth_restoring(cached, cached - reusable)
            await self._saver.save_before_overwrite(slot, surviving=0 if will_restore else reusable)

    async def _save_slot_with_longer_prefix(self, prompt: SlotPrompt, available: int) -> None:
        """Saves another slot that has more than the prompt's `available` tokens, if copying beats computing them."""
        unsaved = [slot for slot in self.slots.free if slot.contents and slot.contents.is_unsaved]
        sources = [*unsaved, *self._background_tasks]
        best = max(sources, key=lambda slot: self.engine.reusable_length(slot, prompt), default=None)
        if best is None or best.contents is None:
            return
        reusable = self.engine.reusable_length(best, prompt)
        gain = reusable - available
        if gain < PAGE_SIZE:
            return
        if self._copy_seconds(best.contents, reusable) <= self._costs.compute_seconds(gain) + NOISE_SECONDS:
            if best not in self._background_tasks:
                self._start_saving(best)
            await asyncio.wait([self._background_tasks[best]])

    def _is_expired(self, slot: Slot) -> bool:
        """Says whether the slot has been idle for longer than the cache, or its last request, lets state be kept."""
        max_age = self._cache.max_age
        if slot.contents:
            max_age = min(max_age, slot.contents.write_options.retention.max_age)
        return slot.idle_seconds > max_age

    def _start_saving(self, slot: Slot, *, keep_contents: bool = True, may_postpone: bool = False) -> None:
        assert self._saver
        save = partial(self._saver.save_all, slot, keep_contents=keep_contents, may_postpone=may_postpone)
        self._start_in_background(slot, BackgroundWork.SAVING, save)

    def _start_in_background(self, slot: Slot, holder: BackgroundWork, work: Callable[[], Awaitable[None]]) -> None:
        """Holds the slot while `work` runs in a task of its own, and then frees it."""

        async def run() -> None:
            try:
                await work()
            except RequestError:
                slot.contents = None  # the slot's next request clears it, and learns then if the engine is lost
            finally:
                del self._background_tasks[slot]
                self.slots.release(slot)

        slot.holder = holder
        self._background_tasks[slot] = asyncio.create_task(run())
