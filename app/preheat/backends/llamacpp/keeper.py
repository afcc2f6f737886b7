"""Moves state between slots and the cache. A save writes a slot's whole sequence, so it is put off until needed."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from math import inf

from preheat.backends.llamacpp.client import EngineLost, LlamaClient
from preheat.backends.llamacpp.slot_file import UnknownSlotFile
from preheat.backends.llamacpp.slots import Contents, Slot, Slots
from preheat.backends.llamacpp.state import State
from preheat.cache.books import Books
from preheat.cache.exchange import Deposit
from preheat.cache.finding import OTHER_TOKENS, Finding
from preheat.cache.identity import PAGE_SIZE, Namespace
from preheat.cache.promotion import Speeds
from preheat.cache.terms import Terms
from preheat.errors import RequestError

logger = logging.getLogger(__name__)

IDLE_SECONDS = 1.0
_FAILURES = (RequestError, UnknownSlotFile, OSError)


class Keeper:
    """A method that takes a slot expects the caller to hold it."""

    def __init__(
        self, client: LlamaClient, slots: Slots, state: State, speeds: Speeds, books: Books, *, files_in_memory: bool
    ) -> None:
        self.client = client
        self.slots = slots
        self.state = state
        self.speeds = speeds
        self.counts = Counter(saves=0, restores=0, failed_saves=0, failed_restores=0)
        self._books = books
        self._files_in_memory = files_in_memory
        self._saves: dict[Slot, asyncio.Task[None]] = {}

    def choose(self, free: list[Slot], namespace: Namespace, tokens: Sequence[int]) -> Slot:
        """The slot that this request continues; or else the one that is least missed."""
        if continued := [slot for slot in free if slot.is_continued_by(namespace, tokens)]:
            return max(continued, key=lambda slot: slot.shares(namespace, tokens))
        if not self.state.is_kept:  # what slots hold is then the only cache
            closest = max(free, key=lambda slot: slot.shares(namespace, tokens))
            if 2 * closest.shares(namespace, tokens) > len(tokens):
                return closest
        return min(free, key=lambda slot: (slot.contents is not None, slot.used))

    async def find(self, namespace: Namespace, tokens: Sequence[int]) -> Finding:
        """In the tiers, and in the slots, which count as the device."""
        finding = await asyncio.to_thread(self.state.find, namespace, tokens)
        slots = [slot for slot in self.slots.all if not self._is_expired(slot)] or [Slot(-1)]
        closest = max(slots, key=lambda slot: slot.shares(namespace, tokens))
        if closest.contents and (shared := closest.shares(namespace, tokens)) > finding.seen:
            other = tuple(closest.contents.tokens[shared : shared + OTHER_TOKENS])
            finding = Finding(finding.held, shared, "no_snapshot", other)
        shares = [(slot.shares(namespace, tokens), self._usable(slot, namespace, tokens)) for slot in slots]
        held = max(shared if self.state.can_rewind else usable for shared, usable in shares)
        return replace(finding, held={"device": held}) if held >= max(finding.cached, 1) else finding

    async def prepare(self, slot: Slot, namespace: Namespace, tokens: list[int], terms: Terms) -> Counter[str]:
        """Leave the longest usable prefix in the slot, and nothing of another namespace. Returns it by tier."""
        if self._is_expired(slot):
            slot.contents = None
        if own := slot.contents:
            lost = len(own.tokens) - self._usable(slot, namespace, tokens)
            if slot.is_continued_by(namespace, tokens):
                must_save = (own.terms.retention, own.terms.limit) != (terms.retention, terms.limit)
            else:
                must_save = bool(own.terms.pins) or self._repays_a_save(len(own.tokens), lost)
            if must_save:
                await self.save(slot)
        held = self._usable(slot, namespace, tokens)
        await self._save_longer(namespace, tokens, held)
        if self.state.is_kept and (hits := await self._restore(slot, namespace, tokens[:-1], held)):
            return hits
        if not held:
            await self.erase(slot)
            slot.contents = Contents(namespace, [])
        return Counter(device=held)

    async def save(self, slot: Slot) -> None:
        own = slot.contents
        if not (own and own.unsaved and not own.purged):
            return
        own.unsaved = False
        if not (self.state.is_kept and own.terms.limit and (own.terms.retention.durable or self._files_in_memory)):
            return await self._break_pins(own)
        deposit = Deposit(own.namespace, own.terms, lambda: not own.purged)
        try:
            with self.client.slot_file() as file:
                await self.client.save(slot.number, file)
                own.tokens = await asyncio.to_thread(self.state.keep, file, deposit)
            self.counts["saves"] += 1
        except EngineLost:
            pass  # whoever uses the slot next will hear of it
        except _FAILURES as error:
            self._report("failed_saves", f"A slot could not be saved: {error}")
            await self._break_pins(own)

    async def erase(self, slot: Slot) -> None:
        slot.contents = None
        try:
            await self.client.erase(slot.number)
        except RequestError as error:
            # Some builds have no slot actions with media. A first request tells them to reuse nothing.
            if isinstance(error, EngineLost) or self.state.is_kept:
                raise

    def save_free_slots(self, idle: float) -> list[asyncio.Task[None]]:
        """Start on those that have been idle so long. Returns all the saves under way."""
        for slot in self.slots.all:
            if slot.contents and not slot.holder and self._is_expired(slot):
                slot.contents.purged = True
            if time.monotonic() - slot.used >= idle:
                self._save_in_background(slot)
        return list(self._saves.values())

    async def wait_for_own_save(self, namespace: Namespace, tokens: Sequence[int]) -> None:
        """A slot that is being saved is about to be free, and is better than any other for its next turn."""
        if saves := [task for slot, task in self._saves.items() if slot.is_continued_by(namespace, tokens)]:
            await asyncio.wait(saves)

    async def _break_pins(self, own: Contents) -> None:
        def count() -> None:
            with self._books.lock:
                self._books.pin(own.namespace.tenant, [], own.terms)

        if own.terms.pins:
            await asyncio.to_thread(count)

    def _is_expired(self, slot: Slot) -> bool:
        max_age = min(self._books.max_age, slot.contents.terms.retention.max_age if slot.contents else inf)
        return time.monotonic() - slot.used > max_age

    def _repays_a_save(self, length: int, gain: int) -> bool:
        """No request waits for a save of tokens that would be computed again rather than restored."""
        return self.speeds.favour_loading(length * self.state.token_bytes, gain)

    def _usable(self, slot: Slot, namespace: Namespace, tokens: Sequence[int]) -> int:
        shared = slot.shares(namespace, tokens)
        if self.state.can_rewind or not slot.contents:
            return shared - (0 < shared == len(tokens))  # the last token must run, for its logits
        # A hybrid model serves only a strict extension, and some builds abort at a prompt that equals the slot.
        if shared == len(slot.contents.tokens):
            return shared if shared < len(tokens) else 0
        return 0 if self.state.is_kept else shared

    async def _save_longer(self, namespace: Namespace, tokens: list[int], held: int) -> None:
        """Another slot may hold more of this prompt than the cache knows of."""
        idle = [slot for slot in self.slots.all if slot in self._saves or not slot.holder]
        unsaved = [slot for slot in idle if slot in self._saves or (slot.contents and slot.contents.unsaved)]
        best = max(unsaved, key=lambda slot: self._usable(slot, namespace, tokens), default=None)
        length = self._usable(best, namespace, tokens) if best else 0
        if best and length >= held + PAGE_SIZE and self._repays_a_save(length, length - held):
            self._save_in_background(best, unless_cached=(namespace, tokens, length - PAGE_SIZE))
            if best in self._saves:
                await asyncio.wait([self._saves[best]])

    def _save_in_background(self, slot: Slot, unless_cached: tuple[Namespace, list[int], int] | None = None) -> None:
        async def save() -> None:
            try:
                if unless_cached:
                    namespace, tokens, enough = unless_cached
                    if (await asyncio.to_thread(self.state.find, namespace, tokens)).cached > enough:
                        return
                await (self.erase(slot) if slot.contents and slot.contents.purged else self.save(slot))
            except RequestError:
                pass  # the slot counts as erased, so its next request tries again
            finally:
                del self._saves[slot]
                self.slots.release(slot)

        if slot.holder is None and slot.contents and (slot.contents.purged or slot.contents.unsaved):
            slot.holder = ""
            self._saves[slot] = asyncio.create_task(save())

    async def _restore(self, slot: Slot, namespace: Namespace, tokens: list[int], held: int) -> Counter[str] | None:
        fetched = await asyncio.to_thread(self.state.fetch, namespace, tokens, held)
        if fetched is None:
            return None
        slot.contents = restored = Contents(namespace, tokens[: fetched.length])
        try:
            with self.client.slot_file() as file, self.speeds.upload.measuring(fetched.rows.nbytes):
                await asyncio.to_thread(self.state.write, file, tokens, fetched)
                await self.client.restore(slot.number, file)
        except _FAILURES as error:
            await self.erase(slot)
            self._report("failed_restores", f"A slot could not be restored, so its prompt is computed: {error}")
            slot.contents = Contents(namespace, [], purged=restored.purged)
            return Counter(device=0)
        self.counts["restores"] += 1
        return fetched.hits

    def _report(self, counter: str, message: str) -> None:
        self.counts[counter] += 1
        if self.counts[counter].bit_count() == 1:  # the 1st, 2nd, 4th and so on
            logger.warning("%s (%s: %d)", message, counter, self.counts[counter])
