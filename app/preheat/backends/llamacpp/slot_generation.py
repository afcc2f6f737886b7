"""One choice of a request, from its wait for a slot to its last event."""

import asyncio
from collections import Counter
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Any

from preheat.backends.llamacpp.chunks import Chunk, read_pieces, stop_reason, tokens_so_far
from preheat.backends.llamacpp.client import EngineLost
from preheat.backends.llamacpp.rewinds import LAG, SPACING
from preheat.backends.llamacpp.saver import NEARBY
from preheat.backends.llamacpp.slot_cache import SlotCache
from preheat.backends.llamacpp.slots import Slot, SlotContents, SlotPrompt
from preheat.backends.llamacpp.wire import prefill_body
from preheat.cache import LookupResult
from preheat.errors import RequestError, Unavailable
from preheat.events import PromptUsage
from preheat.frontend.engine_request import EngineOutput, PrefillDone, SequenceFinished
from preheat.utils.tokens import common_prefix

_WORTH_SHARING = 32  # tokens; fewer are cheaper to compute again than to save and restore


class SlotGeneration:
    """Once it has a slot it runs as a task of its own, and is never cancelled in the middle of a call.

    llama-server might act on an abandoned call after the slot had gone to another tenant. A hang-up only sets a
    flag, which is looked at when llama-server has answered, and so has taken the call up.
    """

    def __init__(self, keeper: SlotCache, prompt: SlotPrompt, body: dict[str, Any], alternatives: int | None) -> None:
        """`body` has either a prompt's tokens, or messages that llama-server renders to the same tokens."""
        self.keeper = keeper
        self.prompt = prompt
        self.abandoned = False
        self.task: asyncio.Task[None] | None = None
        self.events: asyncio.Queue[EngineOutput | RequestError] = asyncio.Queue()
        self.prefilled = asyncio.Event()
        """It is set when others can gain nothing more by waiting for this job."""
        self._engine = keeper.engine
        self._purge_token = keeper.purge_token(prompt)
        self._body = body
        self._alternatives = alternatives
        self._awaited: set[int] = set()  # other jobs are waiting for these prefixes
        self._passed = 0  # the prefill has begun to compute up to here
        self._lookup = LookupResult()
        self._hits: Counter[str] = Counter()
        self._cached: int | None = None

    @property
    def is_running(self) -> bool:
        """Its client may go on reading its events for long after."""
        return not (self.task and self.task.done())

    async def begin(self, earlier: Sequence["SlotGeneration"]) -> None:
        """Waits for an earlier job that is computing this one's prefix, and then for a slot."""
        while followed := await self._leader(earlier):
            leader, shared = followed
            leader._awaited.add(shared)
            await leader.prefilled.wait()
        slot = await self.keeper.acquire(self.prompt)
        self.task = asyncio.create_task(self._run(slot))

    async def _leader(self, earlier: Sequence["SlotGeneration"]) -> tuple["SlotGeneration", int] | None:
        pending = [job for job in earlier if job.prompt.namespace == self.prompt.namespace]
        offers = [(job, job._offers(self.prompt)) for job in pending if not job.prefilled.is_set()]
        leader, shared = max(offers, key=lambda offer: offer[1], default=(self, 0))
        if shared < _WORTH_SHARING or not self.keeper.transfers:
            return None
        cached = (await self.keeper.find_in_tiers(self.prompt)).cached
        return (leader, shared) if shared - cached >= _WORTH_SHARING else None

    def _offers(self, other: SlotPrompt) -> int:
        """Returns how many of another prompt's tokens this job could still leave in the cache."""
        prompt = self.prompt
        shared = min(common_prefix(prompt.restorable, other.restorable), prompt.write_options.max_cached_tokens)
        if self._engine.is_paged:
            return shared
        ends = [end for end in (*prompt.shared_ends, prompt.history_length) if self._passed <= end <= shared]
        return max(ends, default=0)

    async def _run(self, slot: Slot) -> None:
        keeper, prompt = self.keeper, self.prompt
        last: SequenceFinished | RequestError = Unavailable("The request was stopped.")
        try:
            in_tiers = await keeper.find_in_tiers(prompt)
            self._lookup = keeper.with_slots(prompt, in_tiers)
            self._hits = await keeper.prepare(slot, prompt, in_tiers.cached)
            await self._prefill(slot, in_tiers.cached)
            self.prefilled.set()
            if not self.abandoned:
                last = await self._generate(slot) or last
            await self._drop_past_limit(slot)
        except RequestError as error:
            last = error
            if isinstance(error, EngineLost):
                slot.contents = None
        finally:
            if contents := slot.contents:
                contents.is_discarded |= (
                    not self._purge_token.is_current or contents.length > prompt.write_options.max_cached_tokens
                )
            keeper.release(slot)
            self.prefilled.set()
            self.events.put_nowait(last)

    async def _prefill(self, slot: Slot, cached: int) -> None:
        """Computes the prompt in parts where it needs a checkpoint, or a save that cannot wait.

        llama-server takes an in-slot checkpoint just before the end of each part. A slot cannot be saved while it
        generates, nor once it holds a medium.
        """
        engine, prompt, contents = self._engine, self.prompt, _contents_of(slot)
        shared, held = slot.shares(prompt), self._hits.total()
        contents.shared_ends = {end for end in prompt.shared_ends if self._is_worth_a_checkpoint(end)}
        contents.branch_points = {at for at in contents.branch_points if at <= shared} | self._branch_point(held)
        contents.history_length = prompt.history_length
        contents.cached_length = max(min(contents.cached_length, shared), cached)
        # The prompt probably repeats the slot's reply, and a stop inside that would make llama-server go back.
        computed = contents.length if held and shared == len(contents.tokens) else held
        must_save = prompt.has_media or (engine.needs_checkpoints and not engine.has_rewinds)

        while not self.abandoned or self._awaited:
            stop = min((at for at in self._stops(contents, held) if at > computed), default=None)
            if stop is None:
                break
            self._passed = computed = stop
            self._claim(slot, stop)
            body = prefill_body(prompt.tokens[:stop], slot.number)
            async with aclosing(self._compute(slot, prompt.tokens[:stop], "/completion", body)) as chunks:
                async for _ in chunks:
                    if self.abandoned and not self._awaited:
                        return
            is_awaited = stop in self._awaited or (engine.is_paged and bool(self._awaited))
            if self.keeper.transfers and (must_save or is_awaited):
                contents.is_discarded |= not self._purge_token.is_current
                await self.keeper.transfers.save(slot)
        self._passed = len(prompt.tokens)

    def _stops(self, contents: SlotContents, held: int) -> set[int]:
        engine, prompt = self._engine, self.prompt
        if not self.keeper.transfers:
            return set()
        last = len(prompt.restorable)
        stops: set[int] = set()
        if engine.is_paged:
            is_mostly_cold = len(prompt.tokens) - held >= max(held, _WORTH_SHARING)  # others may yet come to wait
            if self._awaited or (is_mostly_cold and not prompt.has_media):
                stops.add(last)
        else:
            stops = contents.shared_ends | contents.branch_points | self._awaited
            # llama-server's own last checkpoint serves the next turn, unless the template changes more tokens.
            usual_checkpoint = len(prompt.tokens) - LAG + (not engine.probe.saves_checkpoints)
            if not engine.has_rewinds or prompt.history_length < usual_checkpoint:
                stops.add(prompt.history_length)
            if not prompt.has_media:  # the slot has a checkpoint for these already
                stops -= {stop for stop in stops - self._awaited if contents.rewinds.reaches(stop)}
        if prompt.has_media and (prompt.write_options.pins or engine.costs.repays_a_save(last, last - held)):
            stops.add(min(last, prompt.write_options.max_cached_tokens))
        return {
            stop
            for stop in stops
            if stop <= last and (engine.is_paged or stop <= prompt.write_options.max_cached_tokens)
        }

    def _is_worth_a_checkpoint(self, position: int) -> bool:
        is_asked_for = any(pin.length >= position for pin in self.prompt.write_options.pins)
        return is_asked_for or (position > SPACING + LAG and self._engine.costs.repays_a_restore(position, position))

    def _branch_point(self, held: int) -> set[int]:
        """Returns where the prompt leaves another, if no checkpoint is near. The next to leave there will hit."""
        seen, prompt = self._lookup.known_tokens, self.prompt
        is_served = any(0 <= seen - end < NEARBY for end in (held, *prompt.shared_ends))
        if (
            self._engine.needs_checkpoints
            and self._lookup.other_continuation
            and not is_served
            and seen < prompt.history_length
        ):
            return {seen} if self._engine.costs.repays_a_restore(seen, seen - held) else set()
        return set()

    def _claim(self, slot: Slot, length: int) -> None:
        """The slot is about to hold the prompt's first `length` tokens, under the request's terms."""
        contents, write_options = _contents_of(slot), self.prompt.write_options.up_to(length)
        contents.write_options = (
            write_options.after(contents.write_options, slot.shares(self.prompt)) if contents.unsaved else write_options
        )
        contents.unsaved = True

    async def _generate(self, slot: Slot) -> SequenceFinished | None:
        prompt, contents = self.prompt, _contents_of(slot)
        if prompt.has_media:
            if self.keeper.transfers and not contents.unsaved:  # no save came before the medium, to renew its pins
                contents.write_options = prompt.write_options
                await self.keeper.transfers.break_pins(contents)
            contents.unsaved = False
        else:
            self._claim(slot, len(prompt.tokens))
        path = "/completion" if "prompt" in self._body else "/v1/chat/completions"
        length, generated = len(prompt.tokens), 0
        async with aclosing(self._compute(slot, prompt.tokens, path, self._body)) as chunks:
            async for chunk in chunks:
                if self.abandoned:
                    return None
                if progress := chunk.get("prompt_progress"):
                    length = progress["total"]
                    continue
                if not generated:
                    self.events.put_nowait(PrefillDone(self._usage(length), self._lookup))
                generated = max(tokens_so_far(chunk), generated, 1)
                for piece in read_pieces(chunk, generated, self._alternatives):
                    self.events.put_nowait(piece)
                if reason := stop_reason(chunk):
                    return SequenceFinished("length" if reason in ("limit", "length") else "stop", generated)
        raise EngineLost

    async def _drop_past_limit(self, slot: Slot) -> None:
        """What follows the last breakpoint must not hit. The slot goes back if it can, and is cleared if not."""
        contents, limit = _contents_of(slot), self.prompt.write_options.max_cached_tokens
        can_go_back = self._engine.is_paged or contents.rewinds.reaches(limit)
        if can_go_back and 0 < limit <= min(self.prompt.text_length, len(contents.tokens), contents.length - 1):
            await self._engine.prefill(slot, self.prompt.tokens[:limit])
            contents.history_length = limit

    async def _compute(
        self, slot: Slot, tokens: list[int], path: str, body: dict[str, Any]
    ) -> AsyncGenerator[Chunk, None]:
        assert _contents_of(slot).namespace == self.prompt.namespace
        has_media = len(tokens) > self.prompt.text_length
        async with aclosing(self._engine.compute(slot, tokens, path, body, has_media=has_media)) as chunks:
            async for chunk in chunks:
                if self._cached is None and "prompt_progress" in chunk:
                    self._cached = chunk["prompt_progress"]["cache"]
                yield chunk

    def _usage(self, length: int) -> PromptUsage:
        """llama-server's own count decides. What the tiers did not give was in the slot."""
        cached = self._cached or 0
        lower = Counter({tier: tokens for tier, tokens in self._hits.items() if tier != "device"})
        kept = min(self.prompt.text_length, self.prompt.write_options.max_cached_tokens) if self.keeper.transfers else 0
        return PromptUsage.of(length, cached, lower, max(kept - cached, 0))


def _contents_of(slot: Slot) -> SlotContents:
    assert slot.contents, "a job's slot is prepared before it is used"
    return slot.contents
