"""Decides when a slot is saved, and at which checkpoints.

llama-server writes a slot's whole sequence, and computes nothing meanwhile. So a slot is saved in a pause that is long
for the save's cost, and on a request's path only if the request would destroy tokens that cost more to compute again.

A file holds the state at the slot's end. To get an earlier one from a build that does not save its in-slot
checkpoints, the slot is rewound to it and saved again, and is then put back as it was.
"""

import asyncio
import time
from collections.abc import Collection
from dataclasses import replace

from preheat.backends.llamacpp.costs import NOISE
from preheat.backends.llamacpp.engine import SlotEngine
from preheat.backends.llamacpp.rewinds import LAG
from preheat.backends.llamacpp.slots import Slot, SlotContents, SlotPrompt, Slots
from preheat.backends.llamacpp.transfers import Transfers

IDLE_SECONDS = 1.0
"""No slot is saved after a shorter pause."""
NEARBY = 32
"""A turn's own checkpoint is not taken within so many tokens after a shared one."""

_PAUSE_PER_SAVE_SECOND = 2
_LONGEST_PAUSE = 120.0
_TOLERANCE = 2 * LAG


class Saver:
    def __init__(self, engine: SlotEngine, transfers: Transfers, slots: Slots) -> None:
        self._engine = engine
        self._costs = engine.costs
        self._transfers = transfers
        self._slots = slots

    def is_due(self, slot: Slot) -> bool:
        """The pause that a save waits for grows with its cost, and shrinks with what it would secure.

        A save stalls every slot, so all of them must pause, unless it is brief or has waited too long.
        """
        contents = slot.contents
        if not (contents and contents.needs_saving):
            return False
        cost, idle = self.full_save_seconds(contents), time.monotonic() - slot.used
        if idle >= max(_LONGEST_PAUSE, cost):
            return True
        at_risk = self._costs.compute(contents.length - contents.cached_length)
        pause = _PAUSE_PER_SAVE_SECOND * cost * max(cost / max(at_risk, IDLE_SECONDS / 10), 1)
        return (idle if cost <= NOISE else self._slots.quiet_seconds) >= max(pause, IDLE_SECONDS)

    def is_urgent(self, contents: SlotContents) -> bool:
        """Says whether llama-server is about to drop an in-slot checkpoint that is worth a save, and is not cached."""
        return contents.needs_saving and any(
            contents.rewinds.reaches(position)
            and contents.rewinds.is_about_to_lose(position)
            and self._costs.repays_a_save(contents.length, position - contents.cached_length - _TOLERANCE)
            for position in contents.shared_ends | contents.branch_points
        )

    def full_save_seconds(self, contents: SlotContents) -> float:
        seconds = self._costs.save(contents.length)
        if self._engine.has_rewinds and not self._engine.probe.saves_checkpoints:
            return 2 * seconds + self._costs.restore(contents.length)
        return seconds

    async def save_all(self, slot: Slot, *, stays: bool = True, may_yield: bool = False) -> None:
        """Saves the slot's end and every checkpoint that is wanted. If it `stays` in use, it is left as it was.

        With `may_yield`, the checkpoints are left for later if a request comes meanwhile.
        """
        contents = slot.contents
        if not (contents and contents.needs_saving):
            return
        contents.unsaved = False
        wanted, was_quiet = self._wanted(contents), not self._slots.is_serving

        def is_in_the_way() -> bool:
            return slot.is_awaited or self._slots.has_waiters or (was_quiet and self._slots.is_serving)

        arrival = await self._transfers.save(slot, wanted)
        if arrival is None or not wanted or self._engine.probe.saves_checkpoints:
            return
        if may_yield:
            while not (arrival.done() or is_in_the_way()):
                await asyncio.wait([arrival], timeout=0.01)
            if is_in_the_way():
                contents.unsaved = True
                return
        await arrival
        tokens = list(contents.tokens)
        cached = await self._resumable(contents, [*wanted, len(tokens)])
        if stays and cached[len(tokens)] < len(tokens):
            return  # the cache is too small to put the slot back from
        missing = [at for at in wanted if at < len(tokens) and at - cached[at] > _TOLERANCE]
        if missing:
            await self._save_by_rewinding(slot, missing)
            if stays:
                await self._put_back(slot, tokens)

    async def save_what_repays(self, slot: Slot, surviving: int) -> None:
        """A request is about to overwrite all but the slot's first `surviving` tokens, and is waiting."""
        contents = slot.contents
        if not (contents and contents.needs_saving):
            return
        if contents.write_options.pins:
            return await self.save_all(slot, stays=False)
        end, wanted = contents.length, self._wanted(contents)
        positions = [position for position in (*wanted, end) if position > surviving + _TOLERANCE or position == end]
        cached = await self._resumable(contents, positions)
        worthwhile: list[int] = []
        secured = surviving
        for position in positions:
            gain = position - max(secured, cached[position])
            is_cached = position < end and position - cached[position] <= _TOLERANCE
            # A short reply is not worth a second save, however cheap that is.
            is_close = bool(worthwhile) and gain < NEARBY
            repays = self._costs.repays_a_save(position, gain)
            if repays and self._costs.repays_a_restore(position, position - surviving) and not (is_cached or is_close):
                worthwhile.append(position)
                secured = position
        if worthwhile and (worthwhile[-1] == end or self._engine.probe.saves_checkpoints):
            await self._transfers.save(slot, wanted)
        if not self._engine.probe.saves_checkpoints:
            await self._save_by_rewinding(slot, [position for position in worthwhile if position < end])

    def _wanted(self, contents: SlotContents) -> list[int]:
        """Returns the earlier positions that should have a checkpoint and that the slot can go back to, in order."""
        if not self._engine.has_rewinds:
            return []
        positions = contents.shared_ends | contents.branch_points
        if not any(0 <= contents.history_length - position < NEARBY for position in positions):
            positions.add(contents.history_length)
        limit = min(len(contents.tokens), contents.length - 1, contents.write_options.max_cached_tokens)
        return sorted(at for at in positions if 0 < at <= limit and contents.rewinds.reaches(at))

    async def _resumable(self, contents: SlotContents, positions: Collection[int]) -> dict[int, int]:
        return await asyncio.to_thread(self._transfers.store.resumable, contents.namespace, contents.tokens, positions)

    async def _save_by_rewinding(self, slot: Slot, positions: Collection[int]) -> None:
        """Going back drops the later checkpoints, so the deepest comes first."""
        for position in sorted(positions, reverse=True):
            contents = slot.contents
            if contents and not contents.is_void:
                await self._engine.prefill(slot, contents.tokens[:position])
                await self._transfers.save(slot)

    async def _put_back(self, slot: Slot, tokens: list[int]) -> None:
        """Restores the slot's former end, or computes it where that is faster."""
        before = slot.contents
        if before is None or before.is_void:
            return
        # A restore stops short of its prompt's last token, so this prompt gets one more.
        prompt = SlotPrompt(
            before.namespace, None, [*tokens, 0], len(tokens) + 1, before.write_options, before.history_length
        )
        await self._transfers.restore(slot, prompt, len(before.tokens), is_own=True)
        after = slot.contents
        assert after
        if after is not before:
            slot.contents = replace(
                before,
                tokens=after.tokens,
                rewinds=after.rewinds,
                restored_length=after.restored_length,
                prompt_length=0,
            )
        if len(after.tokens) < len(tokens):
            await self._engine.prefill(slot, tokens)
        if slot.contents:
            slot.contents.cached_length = len(tokens)
