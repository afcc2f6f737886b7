"""One request, from its tokens to its last event."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Any

from preheat.backends.llamacpp.client import EngineLost, NotText
from preheat.backends.llamacpp.keeper import Keeper
from preheat.backends.llamacpp.slots import Slot
from preheat.backends.llamacpp.wire import prefill_body, read_logprobs
from preheat.backends.local.task import Ended, Output, Piece, Prefilled, Task
from preheat.cache.finding import Finding
from preheat.cache.identity import common_prefix
from preheat.errors import RequestError, Unavailable
from preheat.events import PromptUsage

_WORTH_SHARING = 32  # tokens; fewer are cheaper to compute again than to save and restore
_MEASURED_TOKENS = 32


class Job:
    """Once it has a slot it runs as a task of its own, and is never cancelled in the middle of a call.

    llama-server might act on an abandoned call after the slot had gone to another tenant. A hang-up only sets a
    flag, which is looked at when llama-server has answered, and so has taken the call up.
    """

    def __init__(self, keeper: Keeper, task: Task, body: dict[str, Any], snapshots: Sequence[int] = ()) -> None:
        """With no tokens, `body` is a chat body with media, whose state is neither reused nor kept."""
        self.namespace = task.namespace
        self.tokens = list(task.tokens)
        self.purged = False
        self.task: asyncio.Task[None] | None = None
        self.events: asyncio.Queue[Output | RequestError] = asyncio.Queue()
        self.prefilled = asyncio.Event()
        """Set when others can gain nothing more by waiting for it."""
        self.is_followed = False
        self.abandoned = False
        self.keeper = keeper
        self._body = body
        self._terms = task.terms
        self._alternatives = task.request.logprobs
        self._snapshots = snapshots
        self._finding = Finding()
        self._hits: Counter[str] = Counter()
        self._cached: int | None = None

    @property
    def is_running(self) -> bool:
        """Its client may go on reading its events for long after."""
        return not (self.task and self.task.done())

    async def begin(self, earlier: list["Job"]) -> None:
        """Wait for an earlier job that is computing this one's prefix, and then for a slot."""
        keeper = self.keeper
        while leader := await self._leader(earlier):
            leader.is_followed = True
            await leader.prefilled.wait()
        await keeper.wait_for_own_save(self.namespace, self.tokens)
        slot = await keeper.slots.acquire(
            self.namespace.tenant, lambda free: keeper.choose(free, self.namespace, self.tokens)
        )
        self.task = asyncio.create_task(self._run(slot))

    async def _leader(self, earlier: list["Job"]) -> "Job | None":
        state = self.keeper.state
        pending = [job for job in earlier if job.namespace == self.namespace and not job.prefilled.is_set()]
        offers = [(shared, job) for job in pending if (shared := job.offers(self.tokens)) >= _WORTH_SHARING]
        if not (offers and state.is_kept):
            return None
        shared, leader = max(offers, key=lambda offer: offer[0])
        cached = (await asyncio.to_thread(state.find, self.namespace, self.tokens)).cached
        return leader if shared - cached >= _WORTH_SHARING else None

    def offers(self, tokens: list[int]) -> int:
        """How many of another request's tokens this one would leave in the cache."""
        shared = min(common_prefix(self.tokens, tokens), self._terms.limit)
        return (
            shared if self.keeper.state.can_rewind else max((at for at in self._snapshots if at <= shared), default=0)
        )

    async def _run(self, slot: Slot) -> None:
        keeper = self.keeper
        last: Ended | RequestError = Unavailable("The request was stopped.")
        try:
            self._finding = await keeper.find(self.namespace, self.tokens)
            self._hits = await keeper.prepare(slot, self.namespace, self.tokens, self._terms)
            await self._prefill(slot)
            self.prefilled.set()
            if not self.abandoned:
                last = await self._generate(slot) or last
            if slot.contents and len(slot.contents.tokens) > self._terms.limit:  # the rest must not hit from the slot
                slot.contents.purged |= self.purged
                if keeper.state.can_rewind:
                    await keeper.save(slot)
                slot.contents.purged = True
        except RequestError as error:
            last = error
        finally:
            # Without pages, a slot is of use only if we know exactly where it stopped.
            if not isinstance(last, Ended) and (not keeper.state.can_rewind or isinstance(last, EngineLost)):
                slot.contents = None
            if slot.contents:
                slot.contents.purged |= self.purged or not self.tokens
            slot.used = time.monotonic()
            keeper.slots.release(slot)
            self.prefilled.set()
            self.events.put_nowait(last)

    async def _prefill(self, slot: Slot) -> None:
        """A slot cannot be saved while it generates. So stop first where a snapshot is due, or others may wait."""
        keeper, held = self.keeper, self._hits.total()
        if keeper.state.can_rewind:
            is_mostly_cold = len(self.tokens) - held >= max(held, _WORTH_SHARING)
            stops = [len(self.tokens) - 1] if self.is_followed or is_mostly_cold else []
        else:
            stops = sorted({min(at, len(self.tokens) - 1) for at in self._snapshots})
        for stop in stops:
            if stop > held and not self.abandoned:
                await self._prefill_to(slot, stop)

    async def _prefill_to(self, slot: Slot, stop: int) -> None:
        keeper = self.keeper
        async with aclosing(
            self._compute(slot, "/completion", prefill_body(self.tokens[:stop], slot.number))
        ) as chunks:
            async for _ in chunks:
                if self.abandoned and not self.is_followed:
                    return
        if slot.contents and (self.is_followed or not keeper.state.can_rewind):
            slot.contents.purged |= self.purged
            await keeper.save(slot)

    async def _generate(self, slot: Slot) -> Ended | None:
        path = "/completion" if self.tokens else "/v1/chat/completions"
        body = (
            self._body
            | {"id_slot": slot.number, "return_tokens": True}
            | ({"prompt": self.tokens} if self.tokens else {})
        )
        count, length, reason = 0, len(self.tokens), None
        async with aclosing(self._compute(slot, path, body)) as chunks:
            async for chunk in chunks:
                if self.abandoned:
                    return None
                if progress := chunk.get("prompt_progress"):
                    length = progress["total"]
                    continue
                if not count:
                    self.events.put_nowait(Prefilled(self._usage(length), self._finding))
                count = chunk.get("tokens_predicted") or count + 1
                choice = (chunk.get("choices") or [{}])[0]
                text = chunk.get("content") or choice.get("delta", {}).get("content") or ""
                entries = chunk.get("completion_probabilities") or (choice.get("logprobs") or {}).get("content") or ()
                logprobs = () if self._alternatives is None else read_logprobs(entries, self._alternatives)
                if text or logprobs:
                    self.events.put_nowait(Piece(text, count, logprobs))
                if slot.contents and not chunk.get("stop"):
                    slot.contents.tokens += chunk.get("tokens", ())
                reason = chunk.get("stop_type") or choice.get("finish_reason") or reason
                if reason and "timings" in chunk:
                    generated = chunk["timings"]["predicted_n"]
                    if slot.contents:  # the last token was never computed
                        del slot.contents.tokens[length + generated - 1 :]
                    return Ended("length" if reason in ("limit", "length") else "stop", generated)
        raise EngineLost

    async def _compute(self, slot: Slot, path: str, body: dict[str, Any]) -> AsyncGenerator[dict[str, Any], None]:
        own = slot.contents
        assert own, "a slot is prepared before it computes"
        assert own.namespace == self.namespace
        # A slot that we think is empty must reuse nothing, even if erasing it failed.
        body = body | {"cache_prompt": bool(own.tokens), "return_progress": True}
        prompt = list(body.get("prompt", ()))
        terms = self._terms.up_to(len(prompt))
        own.terms = terms.after(own.terms, common_prefix(own.tokens, prompt)) if own.unsaved else terms
        own.tokens, own.unsaved = prompt, True
        own.prompt_length = len(own.tokens)
        async with aclosing(self._stream(slot, path, body)) as chunks:
            async for chunk in chunks:
                if self._cached is None and "prompt_progress" in chunk:
                    self._cached = chunk["prompt_progress"]["cache"]
                if (timings := chunk.get("timings", {})).get("predicted_n") and timings["prompt_n"] >= _MEASURED_TOKENS:
                    self.keeper.speeds.compute.record(timings["prompt_n"], timings["prompt_ms"] / 1000)
                yield chunk

    async def _stream(self, slot: Slot, path: str, body: dict[str, Any]) -> AsyncGenerator[dict[str, Any], None]:
        """A reply that llama-server gives up ends as one that was cut short."""
        count = 0
        try:
            async with aclosing(self.keeper.client.stream(path, body)) as chunks:
                async for chunk in chunks:
                    count = chunk.get("tokens_predicted", count)
                    yield chunk
        except NotText:
            if not self.keeper.state.can_rewind:  # where it stopped is unknown
                slot.contents = None
            yield {"stop": True, "stop_type": "limit", "timings": {"predicted_n": count + 1, "prompt_n": 0}}

    def _usage(self, length: int) -> PromptUsage:
        """llama-server's own count decides. What the tiers did not give was in the slot."""
        cached = self._cached or 0
        lower = Counter({tier: tokens for tier, tokens in self._hits.items() if tier != "device"})
        is_kept = self.keeper.state.is_kept and self.tokens
        return PromptUsage.of(length, cached, lower, max(min(length, self._terms.limit) - cached, 0) if is_kept else 0)
