"""One request, from its tokens to its last event."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from preheat.backends.llamacpp.client import EngineLost
from preheat.backends.llamacpp.keeper import Keeper
from preheat.backends.llamacpp.slots import Slot
from preheat.backends.llamacpp.wire import prefill_body
from preheat.cache.identity import Namespace, common_prefix
from preheat.chat import Event, Finished, PromptUsage, TextDelta
from preheat.errors import RequestError, Unavailable

_WORTH_SHARING = 32  # tokens; fewer are cheaper to compute again than to save and restore
_MEASURED_TOKENS = 32


class Job:
    """Once it has a slot it runs as a task of its own, and is never cancelled in the middle of a call.

    llama-server might act on an abandoned call after the slot had gone to another tenant. A hang-up only sets a
    flag, which is looked at when llama-server has answered, and so has taken the call up.
    """

    def __init__(
        self, keeper: Keeper, namespace: Namespace, tokens: list[int], body: dict[str, Any], snapshot_at: int = 0
    ) -> None:
        """With no tokens, `body` is a chat body with media, whose state is neither reused nor kept."""
        self.namespace = namespace
        self.tokens = tokens
        self.purged = False
        self.task: asyncio.Task[None] | None = None
        self.events: asyncio.Queue[Event | RequestError] = asyncio.Queue()
        self.prefilled = asyncio.Event()
        """Set when others can gain nothing more by waiting for it."""
        self.is_followed = False
        self.abandoned = False
        self._keeper = keeper
        self._body = body
        self._snapshot_at = snapshot_at
        self._hits: Counter[str] = Counter()
        self._cached: int | None = None

    @property
    def is_running(self) -> bool:
        """Its client may go on reading its events for long after."""
        return not (self.task and self.task.done())

    async def begin(self, earlier: list["Job"]) -> None:
        """Wait for an earlier job that is computing this one's prefix, and then for a slot."""
        keeper = self._keeper
        while leader := await self._leader(earlier):
            leader.is_followed = True
            await leader.prefilled.wait()
        await keeper.wait_for_own_save(self.namespace, self.tokens)
        slot = await keeper.slots.acquire(
            self.namespace.tenant, lambda free: keeper.choose(free, self.namespace, self.tokens)
        )
        self.task = asyncio.create_task(self._run(slot))

    async def _leader(self, earlier: list["Job"]) -> "Job | None":
        state = self._keeper.state
        pending = [job for job in earlier if job.namespace == self.namespace and not job.prefilled.is_set()]
        offers = [(shared, job) for job in pending if (shared := job.offers(self.tokens)) >= _WORTH_SHARING]
        if not (offers and state.is_kept):
            return None
        shared, leader = max(offers, key=lambda offer: offer[0])
        cached = await asyncio.to_thread(state.cached_length, self.namespace, self.tokens)
        return leader if shared - cached >= _WORTH_SHARING else None

    def offers(self, tokens: list[int]) -> int:
        """How many of another request's tokens this one would leave in the cache."""
        shared = common_prefix(self.tokens, tokens)
        return shared if self._keeper.state.can_rewind else self._snapshot_at * (shared >= self._snapshot_at)

    async def _run(self, slot: Slot) -> None:
        keeper = self._keeper
        last: Finished | RequestError = Unavailable("The request was stopped.")
        try:
            self._hits = await keeper.prepare(slot, self.namespace, self.tokens)
            await self._prefill(slot)
            self.prefilled.set()
            if not self.abandoned:
                last = await self._generate(slot) or last
        except RequestError as error:
            last = error
        finally:
            # Without pages, a slot is of use only if we know exactly where it stopped.
            if not isinstance(last, Finished) and (not keeper.state.can_rewind or isinstance(last, EngineLost)):
                slot.contents = None
            if slot.contents:
                slot.contents.purged |= self.purged or not self.tokens
            slot.used = time.monotonic()
            keeper.slots.release(slot)
            self.prefilled.set()
            self.events.put_nowait(last)

    async def _prefill(self, slot: Slot) -> None:
        """A slot cannot be saved while it generates. So stop first where a snapshot is due, or others may wait."""
        keeper, held = self._keeper, self._hits.total()
        if keeper.state.can_rewind:
            is_mostly_cold = len(self.tokens) - held >= max(held, _WORTH_SHARING)
            stop = len(self.tokens) - 1 if self.is_followed or is_mostly_cold else 0
        else:
            stop = min(self._snapshot_at, len(self.tokens) - 1)
        if stop <= held or self.abandoned:
            return
        async with aclosing(
            self._compute(slot, "/completion", prefill_body(self.tokens[:stop], slot.number))
        ) as chunks:
            async for _ in chunks:
                if self.abandoned and not self.is_followed:
                    return
        if slot.contents and (self.is_followed or not keeper.state.can_rewind):
            slot.contents.purged |= self.purged
            await keeper.save(slot)

    async def _generate(self, slot: Slot) -> Finished | None:
        path = "/completion" if self.tokens else "/v1/chat/completions"
        body = (
            self._body
            | {"id_slot": slot.number, "return_tokens": True}
            | ({"prompt": self.tokens} if self.tokens else {})
        )
        usage, length, reason = None, len(self.tokens), None
        async with aclosing(self._compute(slot, path, body)) as chunks:
            async for chunk in chunks:
                if self.abandoned:
                    return None
                if progress := chunk.get("prompt_progress"):
                    length = progress["total"]
                    continue
                if usage is None:
                    self.events.put_nowait(usage := self._usage(length))
                choice = (chunk.get("choices") or [{}])[0]
                if text := chunk.get("content") or choice.get("delta", {}).get("content"):
                    self.events.put_nowait(TextDelta(text))
                if slot.contents and not chunk.get("stop"):
                    slot.contents.tokens += chunk.get("tokens", ())
                reason = chunk.get("stop_type") or choice.get("finish_reason") or reason
                if reason and "timings" in chunk:
                    generated = chunk["timings"]["predicted_n"]
                    if slot.contents:  # the last token was never computed
                        del slot.contents.tokens[length + generated - 1 :]
                    return Finished("length" if reason in ("limit", "length") else "stop", usage, generated)
        raise EngineLost

    async def _compute(self, slot: Slot, path: str, body: dict[str, Any]) -> AsyncGenerator[dict[str, Any], None]:
        own = slot.contents
        assert own, "a slot is prepared before it computes"
        assert own.namespace == self.namespace
        # A slot that we think is empty must reuse nothing, even if erasing it failed.
        body = body | {"cache_prompt": bool(own.tokens), "return_progress": True}
        own.tokens, own.unsaved = list(body.get("prompt", ())), True
        own.prompt_length = len(own.tokens)
        async with aclosing(self._keeper.client.stream(path, body)) as chunks:
            async for chunk in chunks:
                if self._cached is None and "prompt_progress" in chunk:
                    self._cached = chunk["prompt_progress"]["cache"]
                if (timings := chunk.get("timings", {})).get("predicted_n") and timings["prompt_n"] >= _MEASURED_TOKENS:
                    self._keeper.speeds.compute.record(timings["prompt_n"], timings["prompt_ms"] / 1000)
                yield chunk

    def _usage(self, length: int) -> PromptUsage:
        """llama-server's own count decides. What the tiers did not give was in the slot."""
        cached = self._cached or 0
        lower = Counter({tier: tokens for tier, tokens in self._hits.items() if tier != "device"})
        is_kept = self._keeper.state.is_kept and self.tokens
        return PromptUsage.of(length, cached, lower, length - cached if is_kept else 0)
