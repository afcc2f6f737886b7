"""Runs one choice of a request, from its wait for a slot to its last event."""

import asyncio
from collections import Counter
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Any

from preheat.backends.llamacpp.http.bodies import prefill_body
from preheat.backends.llamacpp.http.chunks import Chunk, ReplyReader, tokens_so_far
from preheat.backends.llamacpp.http.client import ENGINE_NAME
from preheat.backends.llamacpp.slots.cache import SlotCache
from preheat.backends.llamacpp.slots.checkpoints import LAST_CHECKPOINT_LAG, MIN_SPACING
from preheat.backends.llamacpp.slots.pool import Slot, SlotContents, SlotPrompt
from preheat.backends.llamacpp.slots.save_policy import has_checkpoint_just_before
from preheat.backends.scheduling import Prefill
from preheat.cache import LookupResult
from preheat.errors import EngineLost, RequestError, Unavailable
from preheat.events import PromptUsage
from preheat.frontend.engine_request import (
    EngineOutput,
    PrefillDone,
    PrefillStarted,
    SequenceFinished,
)
from preheat.utils.tokens import common_prefix

_MIN_SHARED_TOKENS = 32  # fewer are cheaper to compute again than to save and restore


class SlotGeneration:
    """The prefill and the decoding of one sequence, in one slot.

    Generations that arrive together share a cold prefix. The earliest, the leader, computes it and saves it. The
    followers wait for that, and then restore it.

    Once it has a slot, a generation runs as a task of its own, which is never cancelled: llama-server might act on an
    abandoned HTTP request after the slot had gone to another tenant. A client's hang-up only sets `is_abandoned`. That
    is looked at when llama-server has sent a chunk, and so is known to have taken the request up.
    """

    def __init__(self, slot_cache: SlotCache, prompt: SlotPrompt, body: dict[str, Any], reader: ReplyReader) -> None:
        """`body` has either the prompt's tokens, or messages that llama-server renders to the same tokens."""
        self.slot_cache = slot_cache
        self.prompt = prompt
        self.is_abandoned = False
        self.task: asyncio.Task[None] | None = None
        self.events: asyncio.Queue[EngineOutput | RequestError] = asyncio.Queue()
        self.prefilled = asyncio.Event()
        """This event is set when followers can gain nothing more by waiting."""
        self._engine = slot_cache.engine
        self._transfers = slot_cache.transfers
        self._purge_token = slot_cache.purge_token(prompt)
        self._max_cached_tokens = prompt.write_options.max_cached_tokens
        self._body = body
        self._reader = reader
        self._awaited_lengths: set[int] = set()  # of the prefixes that followers wait for
        self._prefill_target = 0  # the prefill is computing up to here, so it can no longer stop earlier
        self._lookup = LookupResult()
        self._hits_by_tier: Counter[str] = Counter()
        self._reported_cached: int | None = None  # the tokens that llama-server says it reused

    @property
    def is_running(self) -> bool:
        """True until the generation has released its slot. Its client may go on reading its events for long after."""
        return self.task is None or not self.task.done()

    async def begin(self, earlier: Sequence["SlotGeneration"]) -> None:
        """Waits for any earlier generation that is computing this one's prefix, then for a slot, and starts."""
        # An editor abandons a request at each keystroke. Its slot is about to be free, and has most of this prompt.
        if ending := [other.task for other in earlier if other.task and other._is_leaving_prefix_of(self.prompt)]:
            await asyncio.wait(ending)
        while found := await self._find_leader(earlier):
            leader, shared = found
            leader._awaited_lengths.add(shared)
            await leader.prefilled.wait()
        slot = await self.slot_cache.acquire(self.prompt)
        self.task = asyncio.create_task(self._run(slot))

    def _is_leaving_prefix_of(self, other: SlotPrompt) -> bool:
        """Says whether this generation stops at its next chunk, and shares a prefix with another prompt."""
        if self._is_prefill_needed or self.prompt.namespace != other.namespace:
            return False
        return common_prefix(self.prompt.tokens, other.tokens) >= _MIN_SHARED_TOKENS

    async def _find_leader(self, earlier: Sequence["SlotGeneration"]) -> tuple["SlotGeneration", int] | None:
        """Returns the generation that is most worth waiting for, if any is, and the length of the prefix it offers."""
        # Comparing copies both prompts on the event loop, so other namespaces' generations are left out first.
        offers = [
            (other, other._shareable_length(self.prompt))
            for other in earlier
            if other.prompt.namespace == self.prompt.namespace and not other.prefilled.is_set()
        ]
        if not (offers and self._transfers):
            return None
        leader, shared = max(offers, key=lambda offer: offer[1])
        if shared < _MIN_SHARED_TOKENS:
            return None
        cached = (await self.slot_cache.find_in_tiers(self.prompt)).cached
        return (leader, shared) if shared - cached >= _MIN_SHARED_TOKENS else None

    def _shareable_length(self, other: SlotPrompt) -> int:
        """Returns how many of another prompt's tokens this generation could still leave in the cache."""
        prompt = self.prompt
        prefill = Prefill(prompt.namespace, prompt.restorable_tokens, self._max_cached_tokens)
        shared = prefill.reusable_by(other.namespace, other.restorable_tokens)
        if self._engine.is_paged:
            return shared
        checkpoints = (*prompt.shared_ends, prompt.history_length)
        return max((position for position in checkpoints if self._prefill_target <= position <= shared), default=0)

    async def _run(self, slot: Slot) -> None:
        """Serves the request in its slot. However that ends, it releases the slot, and then queues one last event."""
        last_event: SequenceFinished | RequestError = Unavailable("The request was stopped.")
        try:
            in_tiers = await self.slot_cache.find_in_tiers(self.prompt)
            self._lookup = self.slot_cache.add_slot_hits(self.prompt, in_tiers)
            self.events.put_nowait(PrefillStarted(self._lookup))
            self._hits_by_tier = await self.slot_cache.prepare(slot, self.prompt, in_tiers.cached)
            await self._prefill_in_parts(slot, in_tiers.cached)
            self.prefilled.set()
            if not self.is_abandoned:
                last_event = await self._generate(slot) or last_event
            await self._rewind_to_cache_limit(slot)
        except RequestError as error:
            last_event = error
            if isinstance(error, EngineLost):
                slot.contents = None
        finally:
            contents = slot.contents
            if contents and (not self._purge_token.is_current or contents.length > self._max_cached_tokens):
                contents.is_discarded = True
            self.slot_cache.release(slot)
            self.prefilled.set()
            self.events.put_nowait(last_event)

    async def _prefill_in_parts(self, slot: Slot, cached: int) -> None:
        """Computes the prompt up to each position that needs a checkpoint, or a save that cannot wait.

        llama-server takes an in-slot checkpoint just before the end of each part. A slot cannot be saved while it
        generates, nor once it holds a medium. What follows the last stop is left for `_generate` to compute.
        """
        engine = self._engine
        prompt = self.prompt
        contents = _contents_of(slot)
        shared = slot.shared_length(prompt)
        reused = self._hits_by_tier.total()
        self._record_wanted_checkpoints(contents, shared, reused)
        contents.cached_length = max(min(contents.cached_length, shared), cached)
        # A prompt with all the slot's known tokens probably repeats its reply too. A stop inside that would rewind.
        computed = contents.length if reused and shared == len(contents.tokens) else reused
        must_save_now = prompt.has_media or (engine.needs_checkpoints and not engine.can_rewind)

        while self._is_prefill_needed:
            # Followers may arrive during a part, so the stops are worked out again after each.
            remaining = [stop for stop in self._prefill_stops(contents, reused) if stop > computed]
            if not remaining:
                break
            computed = min(remaining)
            self._prefill_target = computed
            self._mark_unsaved(slot, computed)
            prefix = prompt.tokens[:computed]
            body = prefill_body(prefix, slot.number)
            async with aclosing(self._compute(slot, prefix, "/completion", body)) as chunks:
                async for _ in chunks:
                    if not self._is_prefill_needed:
                        return
            if self._transfers and (must_save_now or self._is_awaited_at(computed)):
                if not self._purge_token.is_current:
                    contents.is_discarded = True
                await self._transfers.save(slot)
        self._prefill_target = len(prompt.tokens)

    @property
    def _is_prefill_needed(self) -> bool:
        """True while the client, or a follower, waits for the prefill."""
        return not self.is_abandoned or bool(self._awaited_lengths)

    def _is_awaited_at(self, position: int) -> bool:
        """Says whether a save at `position` would serve a follower. Pages serve every shorter prefix too."""
        if self._engine.is_paged:
            return bool(self._awaited_lengths)
        return position in self._awaited_lengths

    def _record_wanted_checkpoints(self, contents: SlotContents, shared: int, reused: int) -> None:
        """Notes where this prompt deserves checkpoints. The slot has `shared` tokens in common with the prompt."""
        contents.shared_ends = {end for end in self.prompt.shared_ends if self._is_worth_a_checkpoint(end)}
        contents.branch_points = {position for position in contents.branch_points if position <= shared}
        branch_point = self._new_branch_point(reused)
        if branch_point is not None:
            contents.branch_points.add(branch_point)
        contents.history_length = self.prompt.history_length

    def _is_worth_a_checkpoint(self, position: int) -> bool:
        if any(pin.length >= position for pin in self.prompt.write_options.pins):
            return True
        return position > MIN_SPACING + LAST_CHECKPOINT_LAG and self._engine.costs.is_worth_restoring(
            position, position
        )

    def _new_branch_point(self, reused: int) -> int | None:
        """Returns where the prompt parts from an earlier one, if a checkpoint there would let the next to do so hit."""
        if not (self._engine.needs_checkpoints and self._lookup.other_continuation):
            return None
        position = self._lookup.known_tokens
        if position >= self.prompt.history_length:
            return None
        if has_checkpoint_just_before(position, (reused, *self.prompt.shared_ends)):
            return None
        return position if self._engine.costs.is_worth_restoring(position, position - reused) else None

    def _prefill_stops(self, contents: SlotContents, reused: int) -> set[int]:
        """Returns the positions at which the prefill should pause, for a checkpoint or a save."""
        if not self._transfers:
            return set()
        engine = self._engine
        prompt = self.prompt
        last_savable = len(prompt.restorable_tokens)
        stops: set[int] = set()
        if engine.is_paged:
            # Followers may yet arrive while a long prefill runs, and can be served only if it stops before decoding.
            is_mostly_cold = len(prompt.tokens) - reused >= max(reused, _MIN_SHARED_TOKENS)
            if self._awaited_lengths or (is_mostly_cold and not prompt.has_media):
                stops.add(last_savable)
        else:
            stops = {stop for stop in self._checkpoint_stops(contents) if stop <= self._max_cached_tokens}
        if prompt.has_media:  # the text is saved before the first medium, or never
            is_worth_saving = engine.costs.is_worth_saving(last_savable, last_savable - reused)
            if is_worth_saving or prompt.write_options.pins:
                stops.add(min(last_savable, self._max_cached_tokens))
        return {stop for stop in stops if stop <= last_savable}

    def _checkpoint_stops(self, contents: SlotContents) -> set[int]:
        """Returns the stops of a model that needs checkpoints: where one is missing, and where followers wait."""
        prompt = self.prompt
        stops = set(contents.shared_positions)
        # llama-server's own last checkpoint serves the next turn, unless the template changes more tokens than follow
        # it. Where that checkpoint is saved by rewinding, the rewind computes one token more.
        served_length = len(prompt.tokens) - LAST_CHECKPOINT_LAG
        if not self._engine.probe.saves_checkpoints:
            served_length += 1
        if not self._engine.can_rewind or prompt.history_length < served_length:
            stops.add(prompt.history_length)
        if not prompt.has_media:  # the slot can then be rewound later, so a checkpoint that it has is enough
            checkpoints = contents.checkpoints
            shared = common_prefix(contents.tokens, prompt.tokens)  # later checkpoints are the displaced prompt's
            served = {
                stop for stop in stops if checkpoints.can_rewind_to(stop) and checkpoints.deepest(stop - 1) <= shared
            }
            stops -= served
        return stops | self._awaited_lengths

    def _mark_unsaved(self, slot: Slot, length: int) -> None:
        """Records that the slot is about to hold the prompt's first `length` tokens, and how to store them."""
        contents = _contents_of(slot)
        write_options = self.prompt.write_options.up_to(length)
        if contents.is_unsaved:  # an earlier request's pins are still owed
            write_options = write_options.after(contents.write_options, slot.shared_length(self.prompt))
        contents.write_options = write_options
        contents.is_unsaved = True

    async def _generate(self, slot: Slot) -> SequenceFinished | None:
        """Sends the whole request, and queues its events. Returns the last one, or None if the client hung up."""
        prompt = self.prompt
        contents = _contents_of(slot)
        if prompt.has_media:
            if self._transfers and not contents.is_unsaved:  # no save came before the medium, to renew the pins
                contents.write_options = prompt.write_options
                await self._transfers.break_pins(contents)
            contents.is_unsaved = False  # a slot that holds a medium is never saved
        else:
            self._mark_unsaved(slot, len(prompt.tokens))

        path = "/completion" if "prompt" in self._body else "/v1/chat/completions"
        prompt_length = len(prompt.tokens)
        generated = 0
        async with aclosing(self._compute(slot, prompt.tokens, path, self._body)) as chunks:
            async for chunk in chunks:
                if self.is_abandoned:
                    return None
                if progress := chunk.get("prompt_progress"):
                    prompt_length = progress["total"]  # which counts the media's real positions
                    continue
                if not generated:
                    self.events.put_nowait(PrefillDone(self._usage(prompt_length), self._lookup))
                generated = max(tokens_so_far(chunk), generated, 1)
                for output in self._reader.read(chunk, generated):
                    if isinstance(output, SequenceFinished):
                        return output
                    self.events.put_nowait(output)
        raise EngineLost(ENGINE_NAME)

    async def _rewind_to_cache_limit(self, slot: Slot) -> None:
        """Drops the tokens after the request's last explicit breakpoint, which must not hit.

        If the slot cannot go back, `_run` discards all that it holds.
        """
        contents = _contents_of(slot)
        limit = self._max_cached_tokens
        can_go_back = self._engine.is_paged or contents.checkpoints.can_rewind_to(limit)
        if can_go_back and 0 < limit <= min(self.prompt.text_length, len(contents.tokens), contents.length - 1):
            await self._engine.prefill(slot, self.prompt.tokens[:limit])
            contents.history_length = limit

    async def _compute(
        self, slot: Slot, tokens: list[int], path: str, body: dict[str, Any]
    ) -> AsyncGenerator[Chunk, None]:
        """Runs one request in the slot. The generation's first report of progress says how many tokens hit."""
        assert _contents_of(slot).namespace == self.prompt.namespace
        has_media = len(tokens) > self.prompt.text_length
        async with aclosing(self._engine.compute(slot, tokens, path, body, has_media=has_media)) as chunks:
            async for chunk in chunks:
                if self._reported_cached is None and "prompt_progress" in chunk:
                    self._reported_cached = chunk["prompt_progress"]["cache"]
                yield chunk

    def _usage(self, prompt_length: int) -> PromptUsage:
        """Returns the prompt's usage by llama-server's own count. The hits that no tier gave were in the slot."""
        cached = self._reported_cached or 0
        restored_by_tier = Counter({tier: tokens for tier, tokens in self._hits_by_tier.items() if tier != "device"})
        cacheable = min(self.prompt.text_length, self._max_cached_tokens) if self._transfers else 0
        return PromptUsage.of(prompt_length, cached, restored_by_tier, max(cacheable - cached, 0))


def _contents_of(slot: Slot) -> SlotContents:
    assert slot.contents, "a generation's slot is prepared before it is used"
    return slot.contents
