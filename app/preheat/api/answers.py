"""The three ways of answering a request: by generating, by pooling, or by relaying it to an upstream.

Each admits the request before any heavy work, asks the backend, counts what it used, and writes the API's format.
"""

import asyncio
from abc import abstractmethod
from collections.abc import AsyncGenerator, Sequence
from contextlib import AbstractContextManager, aclosing, suppress
from dataclasses import dataclass, replace

from fastapi.responses import JSONResponse, PlainTextResponse, Response

from preheat.api.body import INLINE_BODY_BYTES
from preheat.api.delivery import Answer, EventStream, encode_events, long_json
from preheat.api.protocol import Protocol
from preheat.api.translator import GenerationTranslator, Json, PoolingTranslator, Translator, TranslatorInput
from preheat.backends.base import Backend, GeneratingBackend, PoolingBackend, RelayingBackend
from preheat.backends.relay import RawRequest
from preheat.chat import MAX_CHOICES, Conversation, GenerationRequest
from preheat.errors import BadGateway, InvalidRequest, RequestError, Unavailable
from preheat.events import (
    ChatEvent,
    ChoiceEnded,
    Explanation,
    Finished,
    RelayedBody,
    RelayedEvent,
    Started,
    TextDelta,
    UpstreamUsage,
)
from preheat.frontend.blocking import run_blocking
from preheat.frontend.input_processor import with_sorted_tools
from preheat.gateway import Gateway
from preheat.identity import CacheScope
from preheat.telemetry.request_stats import RequestStats
from preheat.tenancy.tenants import Tenant
from preheat.text.schemas import fit_schemas

_BRIEF_ANSWER = 4096  # events and logprobs, which the event loop can turn into JSON in a few milliseconds
_QUOTED_BYTES = 2000  # of an upstream's answer, in an error's message


@dataclass(frozen=True)
class RoutedRequest:
    """A request whose sender and model are known, and whose body has been read but not validated."""

    protocol: Protocol
    body: TranslatorInput
    tenant: Tenant
    scope: CacheScope
    stats: RequestStats
    response_id: str | None
    """The id of the stored response that it continues, or asks about."""
    wants_stream: bool

    @property
    def model(self) -> str:
        return self.body.model

    @property
    def choices(self) -> int:
        return self.protocol.count_choices(self.body.fields)


class BackendAnswer(Answer):
    """Holds what the three ways of answering share."""

    def __init__(self, gateway: Gateway, routed: RoutedRequest) -> None:
        self.errors = routed.protocol.errors
        self._gateway = gateway
        self._routed = routed

    @abstractmethod
    async def explain(self) -> Explanation:
        """Says how much of the request would hit. This reads the prompt as answering does, under the same limits."""

    def _admit(self, choices: int) -> AbstractContextManager[None]:
        routed = self._routed
        return self._gateway.admission.admit(routed.model, routed.tenant, routed.stats, min(choices, MAX_CHOICES))


class _ParsedAnswer(BackendAnswer):
    """Answers with a model that preheat runs itself, and so parses the request."""

    def __init__(self, gateway: Gateway, routed: RoutedRequest) -> None:
        super().__init__(gateway, routed)
        # A prompt is parsed and tokenized on the event loop only if that is quick, and holds up no other request.
        has_schemas = any(name in routed.body.fields for name in routed.protocol.schema_fields)
        is_quick = routed.stats.body_bytes <= INLINE_BODY_BYTES and routed.response_id is None and not has_schemas
        self._may_block = is_quick and gateway.admission.is_idle

    async def _parse(self, backend: Backend) -> tuple[Translator, GenerationRequest]:
        """Returns the translator that has read the body, and the request that the backend is to get."""
        if backend.unavailable_reason:
            raise Unavailable(backend.unavailable_reason)
        return await run_blocking(self._read_request, inline=self._may_block)

    def _read_request(self) -> tuple[Translator, GenerationRequest]:
        translator = self._routed.protocol.translator(self._routed.body)
        constraint, unenforced = fit_schemas(translator.request.constraint)
        request = replace(translator.request, constraint=constraint)
        self._routed.stats.skipped += [*translator.skipped, *unenforced]
        if self._gateway.sorts_tools(self._routed.model):
            request = with_sorted_tools(request)
        return translator, request


class GeneratedAnswer(_ParsedAnswer):
    """Translates a generating backend's events into the format of the request's API."""

    def __init__(self, gateway: Gateway, routed: RoutedRequest, backend: GeneratingBackend) -> None:
        super().__init__(gateway, routed)
        self._backend = backend
        self._streaming_translator: GenerationTranslator | None = None

    async def whole(self) -> Response:
        events: list[ChatEvent] = []
        with self._admit(self._routed.choices):
            translator, request = await self._translate_request()
            async with aclosing(self._generate(request)) as generated:
                async for event in generated:
                    self._count(event)
                    events.append(event)
        response = await _whole_response(translator, events)
        translator.commit()
        return response

    async def stream(self, stream: EventStream) -> bytes:
        weight = 0
        with self._admit(self._routed.choices):
            translator, request = await self._translate_request()
            self._streaming_translator = translator
            async with aclosing(self._generate(request)) as generated:
                async for event in generated:
                    self._count(event)
                    weight += _weight(event)
                    # The last events of a stream may repeat the whole answer, so a long one's are made in a thread.
                    if weight >= _BRIEF_ANSWER and isinstance(event, ChoiceEnded | Finished):
                        content = await asyncio.to_thread(_encode_long_event, translator, event)
                    else:
                        content = encode_events(translator.chunks(event))
                    if isinstance(event, Finished):
                        translator.commit()
                    await stream.write(content)
        return translator.ending

    def error_events(self, error: RequestError) -> list[Json]:
        closing_events = self._streaming_translator.abort(error) if self._streaming_translator else []
        return closing_events or super().error_events(error)

    async def explain(self) -> Explanation:
        with self._admit(1):
            _, request = await self._translate_request()
            return await self._backend.explain(request, self._routed.scope, self._may_block)

    async def _translate_request(self) -> tuple[GenerationTranslator, GenerationRequest]:
        translator, request = await self._parse(self._backend)
        assert isinstance(translator, GenerationTranslator), "a protocol's translator suits its task"
        return translator, request

    def _generate(self, request: GenerationRequest) -> AsyncGenerator[ChatEvent, None]:
        return self._backend.generate(request, self._routed.scope, self._may_block)

    def _count(self, event: ChatEvent) -> None:
        self._routed.stats.observe_generated(event)
        if isinstance(event, Started):
            self._gateway.totals.record(self._routed.stats, event.lost)


class PooledAnswer(_ParsedAnswer):
    """Answers with embeddings or reranking scores."""

    def __init__(self, gateway: Gateway, routed: RoutedRequest, backend: PoolingBackend) -> None:
        super().__init__(gateway, routed)
        self._backend = backend

    async def whole(self) -> Response:
        with self._admit(self._routed.choices):
            translator, request = await self._parse(self._backend)
            assert isinstance(translator, PoolingTranslator), "a protocol's translator suits its task"
            pooled = await self._backend.pool(request, self._routed.scope)
            self._routed.stats.observe_pooled(pooled)
            self._gateway.totals.record(self._routed.stats, lost={})
        return await asyncio.to_thread(lambda: long_json(translator.whole(pooled)))

    async def stream(self, stream: EventStream) -> Response:
        """Embeddings and scores have no streamed form, so they are sent whole."""
        stream.stop_keep_alives()
        return await self.whole()

    async def explain(self) -> Explanation:
        raise InvalidRequest(f"{self._routed.model} keeps nothing in the cache.", param="model")


class RelayedAnswer(BackendAnswer):
    """Passes an upstream's answer on, byte for byte."""

    def __init__(self, gateway: Gateway, routed: RoutedRequest, backend: RelayingBackend, raw: RawRequest) -> None:
        super().__init__(gateway, routed)
        self._backend = backend
        self._raw = raw

    async def whole(self) -> Response:
        async with aclosing(self._relay()) as relayed:
            pieces = [piece async for piece in relayed]
        match pieces:
            case [RelayedBody(status, headers, content)]:
                return Response(content, status, headers)
        raise BadGateway("The upstream streamed an answer that was not asked for as a stream.")

    async def stream(self, stream: EventStream) -> bytes | Response:
        async with aclosing(self._relay()) as relayed:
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
            return await self._backend.explain(self._raw, self._routed.scope)

    async def _relay(self) -> AsyncGenerator[RelayedBody | RelayedEvent, None]:
        """Yields what is to reach the client, and counts the usage on the way."""
        raw, stats = self._raw, self._routed.stats
        is_counted = not raw.rules.is_follow_up
        with self._admit(raw.choices):
            if self._backend.capabilities.routes_by_tokens and raw.rules.prompt_parts:
                raw = replace(raw, conversation=await asyncio.to_thread(self._read_conversation))
            async with aclosing(self._backend.relay(raw, self._routed.scope)) as events:
                async for event in events:
                    if is_counted:
                        stats.observe_relayed(event)
                    if not isinstance(event, UpstreamUsage):
                        yield event
                    elif is_counted:
                        self._gateway.totals.record(stats, event.lost)

    def _read_conversation(self) -> Conversation | None:
        """Returns None for a body that preheat cannot read, such as one with media. The upstream may still take it."""
        with suppress(RequestError):
            prompt = self._routed.protocol.translator(self._routed.body).request.prompts[0]
            if isinstance(prompt, Conversation):
                return prompt
        return None


async def _whole_response(translator: GenerationTranslator, events: Sequence[ChatEvent]) -> Response:
    if len(events) >= _BRIEF_ANSWER or sum(map(_weight, events)) >= _BRIEF_ANSWER:
        return await asyncio.to_thread(lambda: long_json(translator.whole(events)))
    body = translator.whole(events)
    return PlainTextResponse(body) if isinstance(body, str) else JSONResponse(body)


def _encode_long_event(translator: GenerationTranslator, event: ChatEvent) -> bytes:
    return encode_events(translator.chunks(event), is_long=True)


def _weight(event: ChatEvent) -> int:
    """Counts an event and its alternative tokens, since the time to write an answer grows with both."""
    if isinstance(event, TextDelta):
        return 1 + sum(len(entry.top) for entry in event.logprobs)
    return 1
