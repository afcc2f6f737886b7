"""Answers by passing a request on to an upstream that speaks its API."""

import asyncio
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing, suppress
from dataclasses import replace
from functools import partial

from fastapi.responses import Response

from preheat.api.answers.base import BackendAnswer, RoutedRequest
from preheat.api.delivery import EventStream
from preheat.api.openai.fields import read_cache_options
from preheat.api.openai.unsupported import without_engine_fields
from preheat.api.protocol import Fields
from preheat.backends.base import RelayingBackend
from preheat.backends.relay import RawRequest
from preheat.chat import Conversation, GenerationRequest
from preheat.errors import BadGateway, RequestError
from preheat.events import Cause, Explanation, PromptFacts, RelayedBody, RelayedEvent, Started, UpstreamUsage
from preheat.frontend.blocking import run_blocking
from preheat.frontend.input_processor import with_sorted_tools
from preheat.gateway import Gateway

_QUOTED_BYTES = 2000  # of an upstream's answer, in an error's message


class UpstreamAnswer(BackendAnswer):
    """Holds what every answer of an upstream needs: the counting of its usage, and the record of its miss."""

    async def _relay(
        self, backend: RelayingBackend, raw: RawRequest
    ) -> AsyncGenerator[PromptFacts | Started | RelayedBody | RelayedEvent, None]:
        """Yields what the upstream sends, after whatever the backend knows of the prompt."""
        stats = self._routed.stats
        is_counted = not (raw.rules.is_follow_up or self._routed.protocol.token_count_json)
        facts: PromptFacts | None = None
        async with aclosing(backend.relay(raw, self._routed.scope)) as events:
            async for event in events:
                if is_counted:
                    stats.observe_relayed(event)
                if isinstance(event, PromptFacts):
                    facts = event
                elif isinstance(event, Started) and facts:
                    self._gateway.totals.record(stats, event.lost)
                    self._record_miss(facts.prompt_key, event.usage.tokens, event.lost, event.divergence)
                if not isinstance(event, UpstreamUsage):
                    yield event
                elif is_counted and not facts:
                    self._gateway.totals.record(stats, event.lost)
                    if found := event.explanation:
                        self._record_miss(found.prompt_key, event.tokens, _lost(event, found), found.divergence)


class RelayedAnswer(UpstreamAnswer):
    """Passes an upstream's answer on, byte for byte."""

    def __init__(self, gateway: Gateway, routed: RoutedRequest, backend: RelayingBackend, raw: RawRequest) -> None:
        super().__init__(gateway, routed)
        self._backend = backend
        self._raw = raw

    async def whole(self) -> Response:
        async with aclosing(self._pieces()) as relayed:
            pieces = [piece async for piece in relayed]
        match pieces:
            case [RelayedBody(status, headers, content)]:
                return Response(content, status, headers)
        raise BadGateway("The upstream streamed an answer that was not asked for as a stream.")

    async def stream(self, stream: EventStream) -> bytes | Response:
        async with aclosing(self._pieces()) as relayed:
            async for piece in relayed:
                if isinstance(piece, RelayedEvent):
                    await stream.write(piece.content)
                elif stream.has_started:
                    quoted = piece.content[:_QUOTED_BYTES].decode(errors="replace")
                    raise BadGateway(f"The upstream answered {piece.status}: {quoted}")
                else:
                    stream.stop_keep_alives()
                    return Response(piece.content, piece.status, piece.headers)
        return b""  # the upstream has sent its own ending

    async def explain(self) -> Explanation:
        with self._admit(1):
            return await self._backend.explain(await self._prepared(), self._routed.scope)

    async def _pieces(self) -> AsyncGenerator[RelayedBody | RelayedEvent, None]:
        """Admits the request, and yields what is to reach the client."""
        with self._admit(self._raw.choices):
            raw = await self._prepared()
            if self._backend.capabilities.routes_by_tokens and raw.rules.prompt_parts:
                raw = replace(raw, conversation=await asyncio.to_thread(self._read_conversation, raw))
            async with aclosing(self._relay(self._backend, raw)) as pieces:
                async for piece in pieces:
                    if isinstance(piece, RelayedBody | RelayedEvent):
                        yield piece

    async def _prepared(self) -> RawRequest:
        raw = await self._with_deferred_lines()
        if not self._backend.capabilities.keeps_relayed_state:
            return raw
        read_prompts = partial(run_blocking, self._read_cached_request, raw, inline=self._may_block)
        return replace(raw, parsed=read_cache_options(raw.fields), read_prompts=read_prompts)

    async def _with_deferred_lines(self) -> RawRequest:
        defer_in_body = self._routed.protocol.defer_in_body
        if not (defer_in_body and self._splitter.patterns):
            return self._raw
        fields = await asyncio.to_thread(defer_in_body, self._raw.fields, self._splitter)
        self._note_undeferred_lines()
        return replace(self._raw, fields=fields)

    def _read_conversation(self, raw: RawRequest) -> Conversation | None:
        """Returns None for a body that preheat cannot read, such as one with media. The upstream may still take it."""
        request = self._try_to_parse(raw.fields)
        prompt = request.prompts[0] if request else None
        return prompt if isinstance(prompt, Conversation) and not prompt.has_media else None

    def _read_cached_request(self, raw: RawRequest) -> GenerationRequest:
        """Parses the request. Of a body that only the server can read, it still reads what is asked of the cache."""
        request = self._try_to_parse(without_engine_fields(raw.fields)) or read_cache_options(raw.fields)
        return with_sorted_tools(request) if self._gateway.sorts_tools(self._routed.model) else request

    def _try_to_parse(self, fields: Fields) -> GenerationRequest | None:
        with suppress(RequestError):
            return self._routed.protocol.translator(replace(self._routed.body, fields=fields)).request
        return None


def _lost(usage: UpstreamUsage, explanation: Explanation) -> Mapping[Cause, int | None]:
    """Returns the tokens that missed. If the upstream does not count its hits, only their cause is known."""
    if usage.tokens is None or usage.cached is None:
        return dict.fromkeys(explanation.lost)
    return usage.lost
