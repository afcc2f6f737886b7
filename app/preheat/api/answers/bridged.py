"""Answers a request of any API with an upstream that speaks only chat completions."""

import re
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing, suppress
from dataclasses import replace
from functools import partial

from preheat.api.answers.base import RoutedRequest
from preheat.api.answers.generated import TranslatedAnswer
from preheat.api.answers.relayed import UpstreamAnswer
from preheat.api.openai.bridge.reply import ChatReplyReader
from preheat.api.openai.bridge.request import chat_body, conversation_parts, with_callable_tools_listed
from preheat.api.openai.relay import COMPLETION_RULES
from preheat.api.translator import GenerationTranslator
from preheat.backends.base import RelayingBackend
from preheat.backends.relay import RawRequest
from preheat.chat import GenerationRequest, OutputConstraint
from preheat.errors import BadGateway, InvalidRequest, PromptTooLong, RequestError
from preheat.events import ChatEvent, Explanation, Finished, PromptFacts, Started
from preheat.frontend.blocking import run_blocking
from preheat.gateway import Gateway
from preheat.utils.safe_json import LARGE_BYTES

_IMAGE_WORDS = re.compile(r"image|multimodal|vision", re.IGNORECASE)
_LIMIT_WORDS = re.compile(r"max_(completion_)?tokens[\W\d]* (is too large|cannot be greater)")


class BridgedAnswer(TranslatedAnswer, UpstreamAnswer):
    """Writes the parsed request as a chat body, and reads the upstream's answer back into typed events."""

    _backend: RelayingBackend

    def __init__(
        self, gateway: Gateway, routed: RoutedRequest, backend: RelayingBackend, headers: Mapping[str, str]
    ) -> None:
        super().__init__(gateway, routed)
        self._backend = backend
        self._headers = headers
        self._translator: GenerationTranslator | None = None
        self._is_large = routed.stats.body_bytes > LARGE_BYTES

    async def explain(self) -> Explanation:
        with self._admit(1):
            _, request = await self._translate_request()
            return await self._backend.explain(await self._as_chat(request), self._routed.scope)

    async def _count_tokens(self, request: GenerationRequest) -> int:
        """If the backend cannot count, this asks for a reply of one token, whose usage every upstream reports."""
        if (tokens := await self._backend.count_tokens(await self._as_chat(request))) is not None:
            return tokens
        shortest = replace(request, max_tokens=1, constraint=OutputConstraint(request.constraint.tools))
        *_, finished = [event async for event in self._upstream_events(shortest)]
        assert isinstance(finished, Finished)
        if not finished.prompt.tokens:
            raise BadGateway("The upstream does not say how many tokens a prompt has.", code="upstream_failed")
        return finished.prompt.tokens

    def _events(self, translator: GenerationTranslator, request: GenerationRequest) -> AsyncGenerator[ChatEvent, None]:
        self._translator = translator
        return self._upstream_events(request)

    async def _upstream_events(self, request: GenerationRequest) -> AsyncGenerator[ChatEvent, None]:
        """Asks the upstream, and asks again if it refuses something that the request can do without."""
        context = self._backend.context
        if context and request.max_tokens and request.max_tokens >= context:  # agents send one limit to every model
            request = replace(request, max_tokens=None)
        while True:
            has_answered = False
            try:
                async with aclosing(self._ask(request)) as events:
                    async for event in events:
                        has_answered = True
                        yield event
                return
            except (InvalidRequest, BadGateway) as error:
                lighter = None if has_answered else await self._without_cause(error, request)
                if lighter is None:
                    raise
                request = lighter

    async def _without_cause(self, error: RequestError, request: GenerationRequest) -> GenerationRequest | None:
        """Returns the request without what the upstream has refused, or None if it cannot do without that.

        Claude Code sends the same in every turn, so either of these refusals would end a conversation for good.
        """
        body = self._routed.body
        if _IMAGE_WORDS.search(str(error)) and body.media:
            self._routed = replace(self._routed, body=replace(body, media=()))
            with suppress(InvalidRequest):  # only the images in tools' results can be left out
                _, without_images = await self._translate_request()
                if without_images.prompts != request.prompts:
                    return replace(request, prompts=without_images.prompts)
        # vLLM refuses a limit that is more than the room in its context, and so is no limit at all.
        is_about_limit = error.code == PromptTooLong.CODE or _LIMIT_WORDS.search(str(error))
        if is_about_limit and request.max_tokens and request.max_tokens > 1:
            return replace(request, max_tokens=None)
        return None

    async def _ask(self, request: GenerationRequest) -> AsyncGenerator[ChatEvent, None]:
        reader = ChatReplyReader(request, repeats_prefill="llama.cpp" in self._backend.server_kinds)
        async with aclosing(self._relay(self._backend, await self._as_chat(request))) as pieces:
            async for piece in pieces:
                if isinstance(piece, PromptFacts):
                    if self._translator:
                        self._translator.accept(piece)
                elif isinstance(piece, Started):
                    reader.reported_start = piece
                else:
                    for event in await run_blocking(reader.read, piece, inline=len(piece.content) <= LARGE_BYTES):
                        yield event
        for event in reader.finish():
            yield event

    async def _as_chat(self, request: GenerationRequest) -> RawRequest:
        request = with_callable_tools_listed(request)
        conversation = request.conversation
        routed = self._routed
        write = partial(chat_body, request, routed.body.fields, self._backend.server_kinds, stream=routed.wants_stream)
        fields, skipped = await run_blocking(write, inline=not self._is_large)
        keeps_state = self._backend.capabilities.keeps_relayed_state
        routed.stats.skipped += [name for name in skipped if not (keeps_state and name == "cache_control")]
        # The prompt's parts keep their places in the client's own body, by which a miss is reported.
        rules = replace(COMPLETION_RULES, prompt_parts=lambda _, dump: conversation_parts(conversation, dump))
        headers = {name: value for name, value in self._headers.items() if name != "accept"}
        raw = RawRequest("POST", "chat/completions", fields, headers, rules, is_large=self._is_large)
        if keeps_state:
            return replace(raw, parsed=request)
        return replace(raw, conversation=conversation) if self._backend.capabilities.routes_by_tokens else raw
