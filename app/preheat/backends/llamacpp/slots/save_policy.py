"""Decides when a slot is saved, and at which checkpoints.

llama-server writes a slot's whole sequence, and computes nothing meanwhile. So a slot is saved in a pause that is long
compared with the save. A request waits for a save only if it would destroy tokens that cost more to compute again.

A slot file holds the recurrent state, or the sliding window, at the slot's end. Newer builds add the in-slot
checkpoints to it. With older builds, an earlier checkpoint is got by rewinding the slot to it and saving again, after
which the slot is put back as it was.
"""

import asyncio
from collections.abc import Collection
from dataclasses import replace

from preheat.backends.llamacpp.slots.checkpoints import LAST_CHECKPOINT_LAG
from preheat.backends.llamacpp.slots.costs import NOISE_SECONDS
from preheat.backends.llamacpp.slots.engine import SlotEngine
from preheat.backends.llamacpp.slots.pool import Slot, SlotContents, SlotPool, SlotPrompt
from preheat.backends.llamacpp.slots.transfers import Transfers

MIN_IDLE_SECONDS = 1.0
"""An idle slot is never saved after a shorter pause than this."""
MIN_CHECKPOINT_GAP = 32
"""A checkpoint is not worth caching within this many tokens after another."""

_MAX_IDLE_SECONDS = 120.0  # a slot that has been idle for so long is saved even if others are at work
_PAUSE_PER_SAVE_SECOND = 2
_MIN_SECONDS_AT_RISK = 0.1  # bounds the pause for a slot that has next to nothing unsaved
_CLOSE_ENOUGH_TOKENS = 2 * LAST_CHECKPOINT_LAG
"""A position counts as cached if a checkpoint is at most this far before it."""
_POLL_SECONDS = 0.01


class Saver:
    """The policy for saving slots. The caller of a method that saves must hold the slot."""

    def __init__(self, engine: SlotEngine, transfers: Transfers, slots: SlotPool) -> None:
        self._engine = engine
        self._costs = engine.costs
        self._transfers = transfers
        self._slots = slots
        self._file_has_checkpoints = engine.probe.saves_checkpoints

    def is_due(self, slot: Slot) -> bool:
        """Says whether a free slot has been idle for long enough to be saved.

        The pause that a save waits for grows with its cost, and shrinks with the work that it would secure. A save
        stalls every slot, so all of them must have paused, unless the save is brief or has waited too long.
        """
        contents = slot.contents
        if not (contents and contents.needs_saving):
            return False
        save_seconds = self.full_save_seconds(contents)
        if slot.idle_seconds >= max(_MAX_IDLE_SECONDS, save_seconds):
            return True
        seconds_at_risk = self._costs.compute_seconds(contents.length - contents.cached_length)
        cost_ratio = save_seconds / max(seconds_at_risk, _MIN_SECONDS_AT_RISK)
        required_pause = _PAUSE_PER_SAVE_SECOND * save_seconds * max(cost_ratio, 1)
        pause = slot.idle_seconds if save_seconds <= NOISE_SECONDS else self._slots.idle_seconds
        return pause >= max(required_pause, MIN_IDLE_SECONDS)

    def is_urgent(self, contents: SlotContents) -> bool:
        """Says whether llama-server is about to drop an in-slot checkpoint that is shared, and worth a save."""
        if not contents.needs_saving:
            return False
        for position in contents.shared_positions:
            if contents.checkpoints.can_rewind_to(position) and contents.checkpoints.is_about_to_lose(position):
                uncached = position - contents.cached_length - _CLOSE_ENOUGH_TOKENS
                if self._costs.is_worth_saving(contents.length, uncached):
                    return True
        return False

    def full_save_seconds(self, contents: SlotContents) -> float:
        """Estimates the time of `save_all`. Where that rewinds, it takes a second save and a restore."""
        seconds = self._costs.save_seconds(contents.length)
        if self._engine.can_rewind and not self._file_has_checkpoints:
            return 2 * seconds + self._costs.restore_seconds(contents.length)
        return seconds

    async def save_all(self, slot: Slot, *, keep_contents: bool = True, may_postpone: bool = False) -> None:
        """Saves the slot's end, and each earlier checkpoint that the cache should have.

        With `keep_contents`, a slot that had to be rewound is put back as it was. With `may_postpone`, the rewinding
        is left for a later save if a request comes first.
        """
        contents = slot.contents
        if not (contents and contents.needs_saving):
            return
        contents.is_unsaved = False
        wanted = self._wanted_checkpoints(contents)
        was_idle = not self._slots.is_serving

        def would_delay_a_request() -> bool:
            return slot.is_awaited or self._slots.has_waiters or (was_idle and self._slots.is_serving)

        storing = await self._transfers.save(slot, wanted)
        if storing is None or not wanted or self._file_has_checkpoints:
            return
        if may_postpone:
            while not (storing.done() or would_delay_a_request()):
                await asyncio.wait([storing], timeout=_POLL_SECONDS)
            if would_delay_a_request():
                contents.is_unsaved = True
                return
        await storing

        tokens = list(contents.tokens)
        end = len(tokens)
        cached = await self._cached_lengths(contents, [*wanted, end])
        if keep_contents and cached[end] < end:
            return  # the cache had no room for the slot's end, so the slot could not be put back
        missing = [position for position in wanted if position < end and not _is_covered(position, cached[position])]
        if missing:
            await self._save_by_rewinding(slot, missing)
            if keep_contents:
                await self._put_back(slot, tokens)

    async def save_before_overwrite(self, slot: Slot, surviving: int) -> None:
        """Saves what is worth the wait of a request that will overwrite all but the slot's first `surviving` tokens."""
        contents = slot.contents
        if not (contents and contents.needs_saving):
            return
        if contents.write_options.pins:  # a pin is a promise, whatever the save costs
            await self.save_all(slot, keep_contents=False)
            return
        end = contents.length
        wanted = self._wanted_checkpoints(contents)
        worthwhile = await self._positions_worth_saving(contents, wanted, surviving)
        if worthwhile and (worthwhile[-1] == end or self._file_has_checkpoints):
            await self._transfers.save(slot, wanted)
        if not self._file_has_checkpoints:
            await self._save_by_rewinding(slot, [position for position in worthwhile if position < end])

    async def _positions_worth_saving(self, contents: SlotContents, wanted: list[int], surviving: int) -> list[int]:
        """Returns those of the `wanted` checkpoints, and of the slot's end, that cost less to save than to lose."""
        end = contents.length
        at_risk = [position for position in wanted if not _is_covered(position, surviving)]
        at_risk.append(end)
        cached = await self._cached_lengths(contents, at_risk)
        worthwhile: list[int] = []
        secured = surviving
        for position in at_risk:
            if position < end and _is_covered(position, cached[position]):
                continue
            gain = position - max(secured, cached[position])
            if worthwhile and gain < MIN_CHECKPOINT_GAP:
                continue  # a short reply is not worth a second save, however cheap that is
            would_be_restored = self._costs.is_worth_restoring(position, position - surviving)
            if would_be_restored and self._costs.is_worth_saving(position, gain):
                worthwhile.append(position)
                secured = position
        return worthwhile

    def _wanted_checkpoints(self, contents: SlotContents) -> list[int]:
        """Returns, in order, the positions before the slot's end that deserve a checkpoint and can be rewound to."""
        if not self._engine.can_rewind:
            return []
        positions = set(contents.shared_positions)
        if not has_checkpoint_just_before(contents.history_length, positions):
            positions.add(contents.history_length)
        limit = min(len(contents.tokens), contents.length - 1, contents.write_options.max_cached_tokens)
        return sorted(
            position for position in positions if 0 < position <= limit and contents.checkpoints.can_rewind_to(position)
        )

    async def _cached_lengths(self, contents: SlotContents, positions: Collection[int]) -> dict[int, int]:
        store = self._transfers.store
        return await asyncio.to_thread(store.cached_lengths, contents.namespace, contents.tokens, positions)

    async def _save_by_rewinding(self, slot: Slot, positions: Collection[int]) -> None:
        """Rewinds the slot to each position, and saves it there. The last comes first: a rewind drops later ones."""
        for position in sorted(positions, reverse=True):
            contents = slot.contents
            if contents and not contents.is_void:
                await self._engine.prefill(slot, contents.tokens[:position])
                await self._transfers.save(slot)

    async def _put_back(self, slot: Slot, tokens: list[int]) -> None:
        """Makes a rewound slot hold all of `tokens` again, by a restore or, where that is faster, a prefill."""
        rewound = slot.contents
        if rewound is None or rewound.is_void:
            return
        # A restore stops short of its prompt's last token, so this prompt has one token to spare.
        prompt = SlotPrompt(
            namespace=rewound.namespace,
            adapter_scales=rewound.adapter_scales,
            former_namespace=None,
            tokens=[*tokens, 0],
            text_length=len(tokens) + 1,
            write_options=rewound.write_options,
            history_length=rewound.history_length,
        )
        await self._transfers.restore(slot, prompt, len(rewound.tokens), extends_slot=True)
        restored = slot.contents
        assert restored
        if restored is not rewound:  # a restore starts a new record, which knows nothing of the conversation
            slot.contents = replace(
                rewound,
                tokens=restored.tokens,
                checkpoints=restored.checkpoints,
                restored_length=restored.restored_length,
                prompt_length=0,
            )
        if len(restored.tokens) < len(tokens):
            await self._engine.prefill(slot, tokens)
        if slot.contents:
            slot.contents.cached_length = len(tokens)


def has_checkpoint_just_before(position: int, checkpoints: Collection[int]) -> bool:
    """Says whether one of the `checkpoints` is so close before `position` that another there would gain too little."""
    return any(0 <= position - checkpoint < MIN_CHECKPOINT_GAP for checkpoint in checkpoints)


def _is_covered(position: int, secured_length: int) -> bool:
    """Says whether a prefix of `secured_length` tokens is as good as one that ends at `position`."""
    return position - secured_length <= _CLOSE_ENOUGH_TOKENS
