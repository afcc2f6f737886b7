"""Answers a parsed request, and has its API's translator write the events out."""

import asyncio
from abc import abstractmethod
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, suppress
from dataclasses import replace

from fastapi.responses import JSONResponse, PlainTextResponse, Response

from preheat.api.answers.base import BackendAnswer, RoutedRequest
from preheat.api.answers.encoder import StreamEncoder
from preheat.api.delivery import EventStream, encode_events, long_json
from preheat.api.translator import GenerationTranslator, Json, PoolingTranslator, Translator
from preheat.backends.base import Backend, GeneratingBackend, PoolingBackend
from preheat.chat import GenerationRequest
from preheat.errors import InvalidRequest, PromptTooLong, RequestError
from preheat.events import Accepted, ChatEvent, ChoiceEnded, Explanation, Finished, Started, TextDelta
from preheat.gateway import Gateway
from preheat.text.schemas import fit_schemas

_BRIEF_ANSWER = 4096  # events and logprobs, which the event loop can turn into JSON in a few milliseconds


class TranslatedAnswer(BackendAnswer):
    """Translates typed events into the format of the request's API, wherever they come from."""

    _backend: Backend

    def __init__(self, gateway: Gateway, routed: RoutedRequest) -> None:
        super().__init__(gateway, routed)
        self._streaming_translator: GenerationTranslator | None = None
        self._is_ending = False

    @abstractmethod
    def _events(self, translator: GenerationTranslator, request: GenerationRequest) -> AsyncGenerator[ChatEvent, None]:
        """Yields the answer's events, and counts what they used."""

    @abstractmethod
    async def _count_tokens(self, request: GenerationRequest) -> int: ...

    async def whole(self) -> Response:
        with self._admit(self._routed.choices):
            translator, request = await self._translate_request()
            if token_count_json := self._routed.protocol.token_count_json:
                return JSONResponse(token_count_json(await self._count_tokens(request)))
            async with aclosing(self._events(translator, request)) as generated:
                events = [event async for event in generated]
        response = await _whole_response(translator, events)
        translator.commit()
        return response

    async def stream(self, stream: EventStream) -> bytes:
        weight = 0
        with self._admit(self._routed.choices):
            translator, request = await self._translate_request()
            self._streaming_translator = translator
            encoder = StreamEncoder(translator)
            async with aclosing(self._events(translator, request)) as generated:
                async for event in generated:
                    weight += _weight(event)
                    self._is_ending = isinstance(event, ChoiceEnded | Finished)
                    # The last events of a stream may repeat the whole answer, so a long one's are made in a thread.
                    # So is the first, if it has the logprobs of long prompts.
                    if weight >= _BRIEF_ANSWER and (self._is_ending or isinstance(event, Started)):
                        content = await asyncio.to_thread(_encode_long_event, translator, event)
                    else:
                        content = encoder.encode(event)
                    if isinstance(event, Finished):
                        translator.commit()
                    if content or isinstance(event, Started):  # an event that shows nothing must not end the silence
                        await stream.write(content)
        return translator.ending

    async def keep_alive(self) -> list[Json]:
        if self._streaming_translator is None or self._is_ending:  # at the end, a thread may be using the translator
            return []
        return self._streaming_translator.keep_alive()

    def error_events(self, error: RequestError) -> list[Json]:
        closing_events = self._streaming_translator.abort(error) if self._streaming_translator else []
        return closing_events or super().error_events(error)

    async def _translate_request(self) -> tuple[GenerationTranslator, GenerationRequest]:
        translator, request = await self._parse(self._backend)
        assert isinstance(translator, GenerationTranslator), "a protocol's translator suits its task"
        return translator, request


class GeneratedAnswer(TranslatedAnswer):
    """Answers with a model that preheat runs itself."""

    _backend: GeneratingBackend

    def __init__(self, gateway: Gateway, routed: RoutedRequest, backend: GeneratingBackend) -> None:
        super().__init__(gateway, routed)
        self._backend = backend
        self._unexplained: Accepted | None = None  # while the request has been accepted, and its miss is not recorded

    async def explain(self) -> Explanation:
        with self._admit(1):
            _, request = await self._translate_request()
            return await self._backend.explain(request, self._routed.scope, self._may_block)

    async def keep_alive(self) -> list[Json]:
        """Records the miss first if the prefill is still running, since the headers go out with a first keep-alive."""
        if accepted := self._unexplained:
            with suppress(RequestError):  # the request itself will report a failure of its engine
                found = await accepted.explain()
                if self._unexplained:  # the prefill may have ended meanwhile
                    self._record_miss(found.prompt_key, found.length, found.lost, found.divergence, is_final=False)
            self._unexplained = None
        return await super().keep_alive()

    def _read_request(self) -> tuple[Translator, GenerationRequest]:
        translator, request = super()._read_request()
        constraint, unenforced = fit_schemas(request.constraint)
        self._routed.stats.skipped += [*unenforced, *self._backend.unenforced_keywords(constraint)]
        return translator, replace(request, constraint=constraint)

    async def _count_tokens(self, request: GenerationRequest) -> int:
        return await self._backend.count_tokens(request, self._routed.scope, self._may_block)

    async def _events(
        self, translator: GenerationTranslator, request: GenerationRequest
    ) -> AsyncGenerator[ChatEvent, None]:
        stats = self._routed.stats
        accepted = None
        try:
            async with aclosing(self._backend.generate(request, self._routed.scope, self._may_block)) as events:
                async for event in events:
                    if isinstance(event, Accepted):
                        accepted = self._unexplained = event
                        stats.observe_accepted(event)
                        translator.accept(event)
                        continue
                    stats.observe_generated(event)
                    if isinstance(event, Started):
                        self._gateway.totals.record(stats, event.lost)
                        self._unexplained = None
                        if accepted:
                            self._record_miss(accepted.prompt_key, event.usage.tokens, event.lost, event.divergence)
                    yield event
        except PromptTooLong as error:
            raise translator.explain_overflow(error) from None
        finally:
            if accepted:  # an answer that is cut off is charged for its tokens too
                stats.completion_tokens = accepted.count_generated()


class PooledAnswer(BackendAnswer):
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


async def _whole_response(translator: GenerationTranslator, events: Sequence[ChatEvent]) -> Response:
    if len(events) >= _BRIEF_ANSWER or sum(map(_weight, events)) >= _BRIEF_ANSWER:
        return await asyncio.to_thread(lambda: long_json(translator.whole(events)))
    body = translator.whole(events)
    return PlainTextResponse(body) if isinstance(body, str) else JSONResponse(body)


def _encode_long_event(translator: GenerationTranslator, event: ChatEvent) -> bytes:
    return encode_events(translator.chunks(event), is_long=True)


def _weight(event: ChatEvent) -> int:
    """Counts an event and its alternative tokens, since the time to write an answer grows with both."""
    if isinstance(event, TextDelta) and event.logprobs:
        return 1 + sum(len(entry.top) for entry in event.logprobs)
    if isinstance(event, Started) and event.echoes:
        entries = sum(len(echo.logprobs) * (1 + len(echo.logprobs[-1].top)) for echo in event.echoes if echo.logprobs)
        return 1 + entries * event.choices // len(event.echoes)
    return 1
