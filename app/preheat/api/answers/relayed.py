"""Answers by passing a request on to an upstream that speaks its API."""

import asyncio
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing, suppress
from dataclasses import replace

from fastapi.responses import Response

from preheat.api.answers.base import BackendAnswer, RoutedRequest
from preheat.api.delivery import EventStream
from preheat.backends.base import RelayingBackend
from preheat.backends.relay import RawRequest
from preheat.chat import Conversation
from preheat.errors import BadGateway, RequestError
from preheat.events import Cause, Explanation, RelayedBody, RelayedEvent, UpstreamUsage
from preheat.gateway import Gateway

_QUOTED_BYTES = 2000  # of an upstream's answer, in an error's message


class UpstreamAnswer(BackendAnswer):
    """Holds what every answer of an upstream needs: the counting of its usage, and the record of its miss."""

    async def _relay(
        self, backend: RelayingBackend, raw: RawRequest
    ) -> AsyncGenerator[RelayedBody | RelayedEvent, None]:
        """Yields what the upstream sends."""
        stats = self._routed.stats
        is_counted = not (raw.rules.is_follow_up or self._routed.protocol.token_count_json)
        async with aclosing(backend.relay(raw, self._routed.scope)) as events:
            async for event in events:
                if is_counted:
                    stats.observe_relayed(event)
                if not isinstance(event, UpstreamUsage):
                    yield event
                elif is_counted:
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
            return await self._backend.explain(await self._with_deferred_lines(), self._routed.scope)

    async def _pieces(self) -> AsyncGenerator[RelayedBody | RelayedEvent, None]:
        """Admits the request, and yields what is to reach the client."""
        with self._admit(self._raw.choices):
            raw = await self._with_deferred_lines()
            if self._backend.capabilities.routes_by_tokens and raw.rules.prompt_parts:
                raw = replace(raw, conversation=await asyncio.to_thread(self._read_conversation, raw))
            async with aclosing(self._relay(self._backend, raw)) as pieces:
                async for piece in pieces:
                    yield piece

    async def _with_deferred_lines(self) -> RawRequest:
        defer_in_body = self._routed.protocol.defer_in_body
        if not (defer_in_body and self._splitter.patterns):
            return self._raw
        fields = await asyncio.to_thread(defer_in_body, self._raw.fields, self._splitter)
        self._note_undeferred_lines()
        return replace(self._raw, fields=fields)

    def _read_conversation(self, raw: RawRequest) -> Conversation | None:
        """Returns None for a body that preheat cannot read, such as one with media. The upstream may still take it."""
        with suppress(RequestError):
            prompt = self._routed.protocol.translator(replace(self._routed.body, fields=raw.fields)).request.prompts[0]
            if isinstance(prompt, Conversation) and not prompt.has_media:
                return prompt
        return None


def _lost(usage: UpstreamUsage, explanation: Explanation) -> Mapping[Cause, int | None]:
    """Returns the tokens that missed. If the upstream does not count its hits, only their cause is known."""
    if usage.tokens is None or usage.cached is None:
        return dict.fromkeys(explanation.lost)
    return usage.lost
