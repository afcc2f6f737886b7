"""Sends prompts to llama-server's slots, and keeps the record of what each slot holds up to date."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Any

from preheat.backends.llamacpp.http.bodies import AdapterScales, adapters_body, prefill_body
from preheat.backends.llamacpp.http.chunks import Chunk, stop_reason, tokens_so_far
from preheat.backends.llamacpp.http.client import LlamaClient, NotText
from preheat.backends.llamacpp.probe import ProbeResult
from preheat.backends.llamacpp.slots.checkpoints import CheckpointRules, InSlotCheckpoints
from preheat.backends.llamacpp.slots.costs import Costs
from preheat.backends.llamacpp.slots.pool import Slot, SlotContents, SlotPrompt
from preheat.cache import PurgeToken
from preheat.errors import EngineLost, RequestError
from preheat.utils.tokens import common_prefix

_MAX_TOKENS_AFTER_HANG_UP = 256  # llama-server may generate so many more before it notices


class SlotEngine:
    """Computes in a slot, or clears it. The caller must hold the slot.

    The probe's result puts the engine in one of three cache modes: pages (`is_paged`), pages and checkpoints
    (`needs_checkpoints`), or slot affinity (neither), in which slots cannot be saved.
    """

    def __init__(self, client: LlamaClient, probe: ProbeResult, rules: CheckpointRules, costs: Costs) -> None:
        self.client = client
        self.probe = probe
        self.costs = costs
        self.needs_checkpoints = probe.format is not None and probe.format.needs_checkpoints
        """True if the model has a recurrent state or a sliding window, which cannot be cut at just any token."""
        self.is_paged = probe.format is not None and not self.needs_checkpoints
        """True if the model is known to have only full attention, so that a slot can go back to any token."""
        self.can_rewind = self.needs_checkpoints and probe.takes_checkpoints and rules.limit > 0
        """True if the model needs checkpoints, and llama-server keeps in-slot ones for a slot to go back to."""
        self._rules = rules if self.can_rewind else rules._replace(limit=0)

    def new_contents(self, prompt: SlotPrompt, restored_tokens: list[int], purge_token: PurgeToken) -> SlotContents:
        """Returns the record of a slot that has just been restored for a prompt, or, with no tokens, cleared."""
        return SlotContents(
            prompt.namespace,
            prompt.adapter_scales,
            restored_tokens,
            InSlotCheckpoints(self._rules),
            purge_token,
            restored_length=len(restored_tokens),
            cached_length=len(restored_tokens),
        )

    def reusable_length(self, slot: Slot, prompt: SlotPrompt) -> int:
        """Returns how many of the prompt's tokens the slot would not have to compute, at the least."""
        usable = min(slot.shared_length(prompt), len(prompt.tokens) - 1)  # the last token must run, for its logits
        contents = slot.contents
        if not self.needs_checkpoints or contents is None:
            return usable
        if usable == len(contents.tokens) and contents.is_exact:  # the prompt goes on from the slot's end
            return usable
        return contents.checkpoints.deepest(usable)

    async def clear(self, slot: Slot, adapter_scales: AdapterScales, *, keep_checkpoints: bool = False) -> None:
        """Erases the slot. Its in-slot checkpoints would outlive that, so they are dropped first unless kept.

        The tiny prompt that drops them also switches the slot to these adapters. That must come before a restore,
        since llama-server discards a slot's tokens when a request changes its adapters.
        """
        slot.contents = None
        if (adapter_scales or not self.is_paged) and not keep_checkpoints:
            await self.client.clear_checkpoints(slot.number, self.probe.tokens, adapter_scales)
        try:
            await self.client.erase(slot.number)
        except RequestError as error:
            # Some builds refuse all slot actions when a projector is loaded, and so run on slot affinity. The tiny
            # prompt that dropped the checkpoints has then already replaced what the slot held.
            if isinstance(error, EngineLost) or self.probe.format:
                raise

    async def prefill(self, slot: Slot, tokens: list[int]) -> None:
        """Makes the slot hold exactly these tokens, by computing on or by rewinding."""
        async with aclosing(self.compute(slot, tokens, "/completion", prefill_body(tokens, slot.number))) as chunks:
            async for _ in chunks:
                pass

    async def compute(
        self, slot: Slot, tokens: list[int], path: str, body: dict[str, Any], *, has_media: bool = False
    ) -> AsyncGenerator[Chunk, None]:
        """Runs a request whose prompt is `tokens` in the slot, and yields its chunks, reports of progress included.

        Where the prompt could abort llama-server, the slot first computes it with another last token. The real prompt
        then has one token to go back over, which is safe.
        """
        contents = slot.contents
        assert contents, "a slot is prepared before it computes"
        # A slot that is recorded as empty must reuse nothing, even if erasing it failed.
        may_reuse = bool(contents.tokens)
        if may_reuse and self._may_abort_server(contents, tokens):
            if has_media or len(tokens) == 1:  # stand-ins cannot be sent as tokens, and one token has no prefix
                may_reuse = False
            else:
                detour = [*tokens[:-1], self._different_last_token(tokens, contents)]
                detour_body = prefill_body(detour, slot.number)
                async with aclosing(self._stream_and_record(slot, detour, "/completion", detour_body)) as chunks:
                    async for chunk in chunks:
                        if "prompt_progress" in chunk:
                            yield chunk
        body = body | {"id_slot": slot.number, "cache_prompt": may_reuse}
        async with aclosing(self._stream_and_record(slot, tokens, path, body)) as chunks:
            async for chunk in chunks:
                yield chunk

    def _may_abort_server(self, contents: SlotContents, tokens: list[int]) -> bool:
        """Says whether the prompt may end exactly where the slot, or one of its in-slot checkpoints, does.

        Build 9222 aborts on such a prompt if the model is hybrid.
        """
        if self.is_paged:
            return False
        shared = common_prefix(contents.tokens, tokens)
        if shared == len(tokens):
            # The slot's last prompt is safe to repeat once a reply follows it: its checkpoints are before its end.
            is_repeat = contents.is_length_known and len(tokens) == contents.prompt_length < contents.length
            return not is_repeat
        # The prompt may go on to match the tokens of a reply that are not known.
        max_slot_length = contents.length if contents.is_length_known else contents.length + _MAX_TOKENS_AFTER_HANG_UP
        return shared == len(contents.tokens) and len(tokens) <= max_slot_length

    def _different_last_token(self, tokens: Sequence[int], contents: SlotContents) -> int:
        """Returns a valid token that neither the prompt nor the slot has at the prompt's last position."""
        taken = {tokens[-1], *contents.tokens[len(tokens) - 1 : len(tokens)]}
        return next(token for token in self.probe.tokens if token not in taken)

    async def _stream_and_record(
        self, slot: Slot, tokens: list[int], path: str, body: dict[str, Any]
    ) -> AsyncGenerator[Chunk, None]:
        """Yields a request's chunks, and updates the slot's record as they come.

        If llama-server gives the reply up as not being text, the stream ends as if it had reached its token limit.
        """
        contents = slot.contents
        assert contents
        reused: int | None = None
        generated = 0
        reply_tokens: list[int] = []
        body = body | adapters_body(contents.adapter_scales) | {"return_progress": True}
        try:
            async with aclosing(self.client.stream(path, body)) as chunks:
                async for chunk in chunks:
                    progress = chunk.get("prompt_progress", {})
                    if reused is None:  # only now, since a request that is refused leaves the slot as it was
                        reused = self._record_start(contents, tokens, progress.get("cache", 0))
                    if progress:
                        yield chunk
                        continue
                    if not generated:
                        contents.checkpoints.record_prefill(reused, len(tokens))
                    generated = max(tokens_so_far(chunk), generated, 1)
                    contents.unknown_tokens = generated - 1  # the last sampled token has no KV yet
                    if not chunk.get("stop"):
                        reply_tokens += chunk.get("tokens", ())
                    if stop_reason(chunk):
                        self._record_end(contents, reply_tokens, chunk["timings"])
                    yield chunk
        except NotText:
            yield {"stop": True, "stop_type": "limit", "tokens_predicted": generated + 1}

    def _record_start(self, contents: SlotContents, tokens: list[int], reported_reuse: int) -> int:
        """Records that the slot has taken up a prompt, and returns how many of the prompt's tokens it reused.

        llama-server's own count can be too high for `tokens`, since a medium takes more positions than its stand-ins.
        """
        shared = common_prefix(contents.tokens, tokens)
        max_reuse = contents.length if shared == len(contents.tokens) else shared
        reused = min(reported_reuse, max_reuse, len(tokens) - 1)
        contents.checkpoints.record_rewind(reused)
        contents.restored_length = min(contents.restored_length, reused)
        contents.tokens = list(tokens)
        contents.prompt_length = len(tokens)
        contents.unknown_tokens = 0
        contents.is_length_known = False
        return reused

    def _record_end(self, contents: SlotContents, reply_tokens: list[int], timings: dict[str, Any]) -> None:
        """Records a finished reply. Its tokens become known if the stream named them, as `/completion` does."""
        self.costs.record_prefill(timings["prompt_n"], timings["prompt_ms"] / 1000)
        contents.is_length_known = True
        if len(reply_tokens) >= contents.unknown_tokens:
            contents.tokens += reply_tokens[: contents.unknown_tokens]
            contents.unknown_tokens = 0
