"""Has a model with checkpoints leave one where a system prompt ends, so that new conversations on it hit.

vLLM keeps a hybrid's state only near a prompt's end. So the system prompt is sent alone, just before the first request
that starts with it. That request then resumes from there, and so no token is computed twice: sending it afterwards
would compute it again, beside the conversation's next turn.
"""

import asyncio
import json
import time
from array import array
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from itertools import takewhile
from typing import Any, NamedTuple

from blake3 import blake3

from preheat.backends.vllm.bodies import has_media, prompt_fields
from preheat.backends.vllm.chunks import ChunkServer, PromptReport
from preheat.backends.vllm.server.client import VllmClient
from preheat.cache import PurgeToken, WriteOptions
from preheat.chat import INSTRUCTION_ROLES
from preheat.errors import RequestError
from preheat.identity import Namespace
from preheat.utils.fair_lru import FairLRU
from preheat.utils.tokens import common_prefix

_MIN_CHARACTERS = 256  # computing a shorter system prompt takes less time than a request for it
_MAX_REMEMBERED_TOKENS = 1 << 22
_REPORT_SECONDS = 1
_QUESTIONS = ("A", "?")  # no tokenizer starts these two with the same token


class Primed(NamedTuple):
    """This says what was done for a request's system prompt."""

    length: int = 0
    """New conversations share so many of the prompt's tokens."""
    report: PromptReport | None = None
    """If they were sent alone for this request's sake, this says what the cache had of them before."""


class _SystemPrompt(NamedTuple):
    tokens: Sequence[int]
    last_used: float


class Primer:
    """Remembers the tokens of recent system prompts, so that only a new one costs a call to vLLM."""

    def __init__(self, client: VllmClient, chunks: ChunkServer) -> None:
        self._client = client
        self._chunks = chunks
        self._known: FairLRU[bytes, _SystemPrompt] = FairLRU(_MAX_REMEMBERED_TOKENS)
        self._running: dict[bytes, asyncio.Task[Primed]] = {}

    @property
    def is_busy(self) -> bool:
        return bool(self._running)

    async def prime(
        self, fields: Mapping[str, Any], namespace: Namespace, options: WriteOptions, purge_token: PurgeToken
    ) -> Primed:
        """Returns once the checkpoint exists. Requests that arrive together share the work, whoever hangs up."""
        opening = _opening_of(fields)
        spelled = json.dumps(opening)
        if opening is None or len(spelled) < _MIN_CHARACTERS or not options.max_cached_tokens:
            return Primed()
        key = blake3(namespace.key + f"{purge_token.count} {spelled}".encode()).digest()
        if running := self._running.get(key):
            return Primed((await asyncio.shield(running)).length)
        known = self._known.get(namespace.tenant, key)
        if known and _is_later_turn(fields):  # it resumes from its own last turn
            self._remember(key, known.tokens, namespace, purge_token)
            return Primed(len(known.tokens))
        task = self._running[key] = asyncio.create_task(self._prime(key, opening, namespace, options, purge_token))
        task.add_done_callback(lambda _: self._running.pop(key))
        return await asyncio.shield(task)

    def forget(self, tenant: str | None) -> None:
        self._known.forget(tenant)

    def expire(self, max_age: float) -> None:
        cutoff = time.monotonic() - max_age
        self._known.expire(lambda known: known.last_used < cutoff)

    async def _prime(
        self, key: bytes, opening: dict[str, Any], namespace: Namespace, options: WriteOptions, purge_token: PurgeToken
    ) -> Primed:
        with suppress(RequestError):  # the request itself will be told what is wrong, with it or with vLLM
            known = self._known.get(namespace.tenant, key)
            tokens = known.tokens if known else await self._shared_tokens(opening)
            if len(tokens) <= options.max_cached_tokens:
                self._remember(key, tokens, namespace, purge_token)
            tokens = tokens[: options.max_cached_tokens]
            is_too_short = not self._chunks.checkpoint_position(len(tokens))
            if is_too_short or await self._chunks.has_checkpoint(namespace, tokens) or not purge_token.is_current:
                return Primed(len(tokens))
            return Primed(len(tokens), await self._send_alone(tokens, namespace, options))
        return Primed()

    async def _shared_tokens(self, opening: dict[str, Any]) -> Sequence[int]:
        """Returns what two made-up conversations have in common. Only the template knows where its system part ends."""
        bodies = [
            opening | {"messages": [*opening["messages"], {"role": "user", "content": question}]}
            for question in _QUESTIONS
        ]
        first, second = await asyncio.gather(*map(self._client.tokenize, bodies))
        return array("I", first[: common_prefix(first, second)])

    async def _send_alone(
        self, tokens: Sequence[int], namespace: Namespace, options: WriteOptions
    ) -> PromptReport | None:
        with closing(self._chunks.open_ticket(namespace, replace(options, pins=()))) as ticket:
            ticket.shared_length = len(tokens)
            await self._client.prefill(tokens, ticket)
            with suppress(TimeoutError):
                return await asyncio.wait_for(ticket.report(), _REPORT_SECONDS)
        return None

    def _remember(self, key: bytes, tokens: Sequence[int], namespace: Namespace, purge_token: PurgeToken) -> None:
        if purge_token.is_current:
            self._known.put(namespace.tenant, key, _SystemPrompt(tokens, time.monotonic()), len(tokens) + 1)


def _opening_of(fields: Mapping[str, Any]) -> dict[str, Any] | None:
    """Returns what a new conversation would share with this one: all that decides its prompt, but for the turns."""
    messages = fields.get("messages")
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        return None
    instructions = list(takewhile(lambda message: message.get("role") in INSTRUCTION_ROLES, messages))
    if not (instructions or fields.get("tools")):
        return None
    turn_fields = {"messages": instructions, "add_generation_prompt": True, "continue_final_message": False}
    opening = prompt_fields({**fields, **turn_fields})
    return None if has_media(opening) else opening


def _is_later_turn(fields: Mapping[str, Any]) -> bool:
    return any(message.get("role") == "assistant" for message in fields["messages"])
