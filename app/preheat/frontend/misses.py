"""Explains a cache miss: why a prompt's tokens were computed, and where the prompt differs from an earlier one."""

import asyncio
from contextlib import suppress

from blake3 import blake3

from preheat.cache import LookupResult
from preheat.errors import RequestError
from preheat.events import Cause, Divergence
from preheat.frontend.divergence import locate
from preheat.frontend.engine_request import EngineRequest
from preheat.frontend.input_processor import InputProcessor
from preheat.utils.tokens import digest_tokens


def prompt_key(engine_request: EngineRequest) -> bytes:
    """Hashes a prompt's tokens. If those are a list, which is slow to pack, it hashes any text in their place."""
    if engine_request.rendered and isinstance(engine_request.tokens, list):
        return blake3(engine_request.rendered.encode()).digest()
    return digest_tokens(engine_request.tokens)


def may_have_diverged(lookup: LookupResult, length: int, max_cached: int) -> bool:
    """Says whether the cache holds a prompt that goes on in another way, within what this one would store."""
    return bool(lookup.other_continuation) and lookup.known_tokens < min(max_cached, length)


def count_lost(
    lookup: LookupResult, length: int, cached: int, max_cached: int, *, has_diverged: bool
) -> dict[Cause, int]:
    """Counts the tokens that missed, by cause, for a prompt of `length` tokens of which `cached` hit.

    The causes are consecutive stretches of the prompt, and are returned in that order:

        0 ... cached ........... held_end ........... known_end ...................... written_end ......... length
         hit        recomputed            lookup.loss           diverged or first_seen            not_written
    """
    held_end = max(lookup.cached, cached)
    known_end = max(lookup.known_tokens, held_end)
    written_end = max(min(max_cached, length), known_end)
    cause_of_new_tokens: Cause = "diverged" if has_diverged else "first_seen"
    lost: dict[Cause, int] = {
        "recomputed": held_end - cached,
        lookup.loss: known_end - held_end,
        cause_of_new_tokens: written_end - known_end,
        "not_written": length - written_end,
    }
    return {cause: tokens for cause, tokens in lost.items() if tokens > 0}


class MissDiagnosis:
    """Diagnoses one prompt. It starts as soon as the engine has looked the prompt up, and so overlaps the prefill."""

    def __init__(self, input_processor: InputProcessor, engine_request: EngineRequest, may_block: bool) -> None:
        self.lookup: LookupResult | None = None
        """This is what the cache held of the prompt before the request added to it."""
        self._input_processor = input_processor
        self._engine_request = engine_request
        self._may_block = may_block
        self._divergence: asyncio.Task[Divergence | None] | None = None

    def start(self, lookup: LookupResult) -> None:
        """Begins to locate the difference, if the cache holds a prompt that goes on in another way."""
        if lookup is self.lookup:
            return
        self.lookup = lookup
        self._divergence = None  # a keep-alive may be waiting for the old one, so that is left to finish
        prompt = self._engine_request
        if may_have_diverged(lookup, len(prompt.tokens), prompt.write_options.max_cached_tokens):
            self._divergence = asyncio.create_task(self._locate(lookup))

    def cancel(self) -> None:
        if self._divergence:
            self._divergence.cancel()

    async def result(
        self, lookup: LookupResult, length: int, cached: int
    ) -> tuple[dict[Cause, int], Divergence | None]:
        """Counts the tokens that missed, by cause, for a prompt of `length` tokens of which `cached` hit."""
        self.start(lookup)
        divergence = None
        if self._divergence and max(lookup.cached, cached) <= lookup.known_tokens:
            divergence = await asyncio.shield(self._divergence)  # another caller may still need it
        max_cached = self._engine_request.write_options.max_cached_tokens
        return count_lost(lookup, length, cached, max_cached, has_diverged=divergence is not None), divergence

    async def _locate(self, lookup: LookupResult) -> Divergence | None:
        processor = self._input_processor
        with suppress(RequestError):  # a template may refuse a probe, and a diagnosis must never fail its request
            return await processor.codec.run(locate, processor, self._engine_request, lookup, may_block=self._may_block)
        return None
