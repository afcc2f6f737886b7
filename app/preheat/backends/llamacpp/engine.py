"""Acts on llama-server's slots, and keeps the record of what each holds. The caller must hold the slot."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Any

from preheat.backends.llamacpp.chunks import Chunk, stop_reason, tokens_so_far
from preheat.backends.llamacpp.client import EngineLost, LlamaClient, NotText
from preheat.backends.llamacpp.costs import Costs
from preheat.backends.llamacpp.probe import ProbeResult
from preheat.backends.llamacpp.rewinds import RewindRules, Rewinds
from preheat.backends.llamacpp.slots import Slot, SlotContents, SlotPrompt
from preheat.backends.llamacpp.wire import prefill_body
from preheat.cache import PurgeToken
from preheat.errors import RequestError
from preheat.identity import Namespace
from preheat.utils.tokens import common_prefix

_OVERRUN = 256  # tokens that llama-server may still generate after a hang-up


class SlotEngine:
    def __init__(self, client: LlamaClient, probe: ProbeResult, rules: RewindRules, costs: Costs) -> None:
        self.client = client
        self.probe = probe
        self.costs = costs
        self.needs_checkpoints = bool(probe.format and probe.format.needs_checkpoints)
        self.is_paged = bool(probe.format) and not self.needs_checkpoints
        """It is True if a slot is known to go back to any token."""
        self.has_rewinds = self.needs_checkpoints and probe.can_rewind and rules.limit > 0
        self.rules = rules if self.has_rewinds else rules._replace(limit=0)

    def new_contents(self, namespace: Namespace, tokens: list[int], purge_token: PurgeToken) -> SlotContents:
        length = len(tokens)
        return SlotContents(
            namespace, tokens, Rewinds(self.rules), purge_token, restored_length=length, cached_length=length
        )

    def reusable(self, slot: Slot, prompt: SlotPrompt) -> int:
        """Returns how many of the prompt's tokens the slot would not compute, at the least."""
        shared = slot.shares(prompt)
        usable = min(shared, len(prompt.tokens) - 1)  # the last token must run, for its logits
        if not (self.needs_checkpoints and slot.contents):
            return usable
        if usable == len(slot.contents.tokens) and slot.contents.is_exact:
            return usable
        return slot.contents.rewinds.deepest(usable)

    async def clear(self, slot: Slot, *, keep_checkpoints: bool = False) -> None:
        slot.contents = None
        if not (self.is_paged or keep_checkpoints):
            await self.client.clear_checkpoints(slot.number, self.probe.tokens)
        try:
            await self.client.erase(slot.number)
        except RequestError as error:
            # Some builds have no slot actions with media. The tiny prompt has then replaced what the slot held.
            if isinstance(error, EngineLost) or self.probe.format:
                raise

    async def prefill(self, slot: Slot, tokens: list[int]) -> None:
        """Makes the slot hold exactly these tokens, by computing on or by going back."""
        async with aclosing(self.compute(slot, tokens, "/completion", prefill_body(tokens, slot.number))) as chunks:
            async for _ in chunks:
                pass

    async def compute(
        self, slot: Slot, tokens: list[int], path: str, body: dict[str, Any], *, has_media: bool = False
    ) -> AsyncGenerator[Chunk, None]:
        """Streams a request whose prompt is `tokens`."""
        contents = slot.contents
        assert contents, "a slot is prepared before it computes"
        # A slot that we think is empty must reuse nothing, even if erasing it failed.
        may_reuse = bool(contents.tokens)
        if may_reuse and self._may_end_at_a_state(contents, tokens):
            if has_media or len(tokens) == 1:
                may_reuse = False
            else:
                sidestep = [*tokens[:-1], self._other_token(tokens, contents)]
                request = prefill_body(sidestep, slot.number)
                async with aclosing(self._recorded(slot, sidestep, "/completion", request)) as chunks:
                    async for chunk in chunks:
                        if "prompt_progress" in chunk:
                            yield chunk
        body = body | {"id_slot": slot.number, "cache_prompt": may_reuse}
        async with aclosing(self._recorded(slot, tokens, path, body)) as chunks:
            async for chunk in chunks:
                yield chunk

    def _may_end_at_a_state(self, contents: SlotContents, tokens: list[int]) -> bool:
        """Build 9222 aborts if a hybrid model's prompt ends just where the slot, or one of its checkpoints, does.

        The caller then first computes the prompt with another last token, which leaves one token to go back over.
        """
        if self.is_paged:
            return False
        shared = common_prefix(contents.tokens, tokens)
        if shared == len(tokens):
            is_repeat = contents.is_length_known and len(tokens) == contents.prompt_length < contents.length
            return not is_repeat
        longest = contents.length if contents.is_length_known else contents.length + _OVERRUN
        return shared == len(contents.tokens) and len(tokens) <= longest

    def _other_token(self, tokens: Sequence[int], contents: SlotContents) -> int:
        taken = {tokens[-1], *contents.tokens[len(tokens) - 1 : len(tokens)]}
        return next(token for token in self.probe.tokens if token not in taken)

    async def _recorded(
        self, slot: Slot, tokens: list[int], path: str, body: dict[str, Any]
    ) -> AsyncGenerator[Chunk, None]:
        """Follows a stream in the slot's record. A reply that llama-server gives up ends as one that was cut short."""
        contents = slot.contents
        assert contents
        reused: int | None = None
        generated = 0
        reply: list[int] = []
        try:
            async with aclosing(self.client.stream(path, body | {"return_progress": True})) as chunks:
                async for chunk in chunks:
                    progress = chunk.get("prompt_progress", {})
                    if reused is None:  # a request that is refused leaves the slot as it was
                        reused = self._note_start(contents, tokens, progress.get("cache", 0))
                    if progress:
                        yield chunk
                        continue
                    if not generated:
                        contents.rewinds.note_prefill(reused, len(tokens))
                    generated = max(tokens_so_far(chunk), generated, 1)
                    contents.unnamed = generated - 1  # the last token was never computed
                    if not chunk.get("stop"):
                        reply += chunk.get("tokens", ())
                    if stop_reason(chunk):
                        self._note_end(contents, reply, chunk["timings"])
                    yield chunk
        except NotText:
            yield {"stop": True, "stop_type": "limit", "tokens_predicted": generated + 1}

    def _note_start(self, contents: SlotContents, tokens: list[int], reported: int) -> int:
        """Returns how many of the tokens were reused. A medium takes more positions than its stand-ins."""
        shared = common_prefix(contents.tokens, tokens)
        reused = min(reported, contents.length if shared == len(contents.tokens) else shared, len(tokens) - 1)
        contents.rewinds.go_back(reused)
        contents.restored_length = min(contents.restored_length, reused)
        contents.tokens, contents.prompt_length = list(tokens), len(tokens)
        contents.unnamed, contents.is_length_known = 0, False
        return reused

    def _note_end(self, contents: SlotContents, reply: list[int], timings: dict[str, Any]) -> None:
        self.costs.record_prefill(timings["prompt_n"], timings["prompt_ms"] / 1000)
        contents.is_length_known = True
        if len(reply) >= contents.unnamed:
            contents.tokens += reply[: contents.unnamed]
            contents.unnamed = 0
