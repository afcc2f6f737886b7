"""Reads a prompt beside vLLM, to find its cache breakpoints and to explain its miss.

vLLM renders and tokenizes each prompt itself, and reports the tokens. preheat's own rendering only maps places in the
request to positions in those tokens, so it runs only for a prompt that has breakpoints or has diverged, and mostly
while vLLM computes.
"""

import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from preheat.backends.vllm.chunks import EngineFacts
from preheat.cache import LookupResult, Pin, WriteOptions
from preheat.chat import Conversation, GenerationRequest
from preheat.errors import RequestError
from preheat.events import Cause, Divergence
from preheat.frontend.blocking import run_blocking
from preheat.frontend.divergence import locate
from preheat.frontend.engine_request import EngineRequest
from preheat.frontend.input_processor import InputProcessor, write_options_for
from preheat.frontend.misses import count_lost, may_have_diverged
from preheat.frontend.text_model import TextModel
from preheat.identity import Namespace
from preheat.text.tool_format import ToolFormat

WHOLE_PROMPT = sys.maxsize
"""This stands for a prompt's length until vLLM has reported that."""


class PromptReader:
    """Without the model's tokenizer, it finds no places, and takes a breakpoint for one at the prompt's end."""

    def __init__(self, text: TextModel | None, facts: EngineFacts, context: int) -> None:
        self._processor = InputProcessor(text, facts.identity, context, engine_parses_chat=True) if text else None
        self._hit_tokens = facts.hit_tokens

    async def write_options(self, request: GenerationRequest, namespace: Namespace) -> tuple[WriteOptions, bool]:
        """Returns what the request asks of the cache, and whether its breakpoints, if any, could be placed."""
        conversation = _conversation_of(request)
        lifetimes = [source.ttl for source in conversation.sources if source.ttl] if conversation else []
        pins = await run_blocking(self._pins, request, namespace, inline=False) if lifetimes else []
        if pins is not None:
            return write_options_for(request.caching, pins, WHOLE_PROMPT), True
        # In explicit mode, what follows the last breakpoint must not be stored, so nothing is.
        pins = [Pin(WHOLE_PROMPT, max(lifetimes))] if request.caching.caches_whole_prompt else []
        return write_options_for(request.caching, pins, WHOLE_PROMPT), False

    async def diagnose(
        self, prompt: EngineRequest, lookup: LookupResult, cached: int
    ) -> tuple[dict[Cause, int], Divergence | None]:
        """Counts the tokens that missed, by cause, and says where the prompt leaves a cached one."""
        length = len(prompt.tokens)
        max_cached = prompt.write_options.max_cached_tokens
        divergence = None
        if may_have_diverged(lookup, length, max_cached) and cached <= lookup.known_tokens:
            divergence = await run_blocking(self._locate, prompt, lookup, inline=False)
        # vLLM hits in whole blocks, so no checkpoint would have saved the start of the next one.
        # Nor has a partial block been lost, if vLLM's own caches still have what the tiers have dropped.
        unused = lookup.known_tokens - cached
        if (lookup.loss == "no_snapshot" and unused <= self._hit_tokens) or (cached and 0 < unused < self._hit_tokens):
            lookup = replace(lookup, tokens_by_tier={"device": lookup.known_tokens})
        lost = count_lost(lookup, length, cached, max_cached, has_diverged=divergence is not None)
        # Nor is a prompt's last block stored unless it is whole, so the cache cannot tell if it has been sent before.
        if cached and length - cached <= self._hit_tokens and "first_seen" in lost:
            lost = {"recomputed": length - cached}
        return lost, divergence

    def _pins(self, request: GenerationRequest, namespace: Namespace) -> list[Pin] | None:
        """Returns a pin for each breakpoint, or None if preheat cannot render the prompt."""
        conversation = request.conversation
        if self._processor is None or conversation.has_media:
            return None
        with suppress(RequestError):
            codec = self._processor.codec
            rendered = self._processor.renderer.render(conversation)
            encode = codec.encode if request.caching.caches_whole_prompt else codec.encode_uncached
            prompt = engine_prompt(request, encode(rendered, namespace), namespace, WriteOptions())
            return self._processor.breakpoint_pins(replace(prompt, rendered=rendered))
        return None

    def _locate(self, prompt: EngineRequest, lookup: LookupResult) -> Divergence | None:
        conversation = prompt.conversation
        if self._processor is None or not prompt.request.prompts or (conversation and conversation.has_media):
            return None
        with suppress(RequestError):  # a diagnosis must never fail its request
            rendered = self._processor.renderer.render(conversation) if conversation else ""
            return locate(self._processor, replace(prompt, rendered=rendered), lookup)
        return None


def engine_prompt(
    request: GenerationRequest, tokens: Sequence[int], namespace: Namespace, write_options: WriteOptions
) -> EngineRequest:
    """Joins a request to the tokens of its prompt, as the diagnosis takes them."""
    return EngineRequest(request, tokens, namespace, write_options, ToolFormat(), _conversation_of(request))


def _conversation_of(request: GenerationRequest) -> Conversation | None:
    return next((prompt for prompt in request.prompts if isinstance(prompt, Conversation)), None)
