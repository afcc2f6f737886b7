"""Turns a request into tasks: each prompt's tokens, and what the cache is to keep of them."""

import secrets
import sys
from dataclasses import replace

from preheat.cache.write_options import USUAL_TERMS, Pin, Retention, Terms
from preheat.chat import Caching, ChatRequest, Conversation, Prompt, check_room, check_tokens, sorted_keys
from preheat.errors import InvalidRequest
from preheat.frontend.engine_request import Prompter, Task
from preheat.identity import ModelIdentity, Namespace, Scope, common_prefix, derive_namespace
from preheat.text.source_map import Marks, Place
from preheat.text.tool_format import PROBE, Dialect

MAX_BREAKPOINTS = 4
"""The latest count. The one that is implied at the prompt's end is among them."""


class TaskMaker:
    def __init__(
        self,
        prompter: Prompter,
        identity: ModelIdentity,
        context: int,
        *,
        engine_parses_chat: bool = False,
        former_identity: ModelIdentity | None = None,
    ) -> None:
        self._engine_parses_chat = engine_parses_chat
        self._former_identity = former_identity
        self.prompter = prompter
        self._identity = identity
        self._context = context
        self._dialect: Dialect | None = None

    async def make(self, request: ChatRequest, prompt: Prompt, scope: Scope) -> Task:
        check_tokens(request.sampling.logit_bias, self.prompter.vocabulary, "logit_bias")
        task = Task(request, [], derive_namespace(self._identity, scope), USUAL_TERMS, Dialect())
        if isinstance(prompt, Conversation):
            task = await self._rendered(task, prompt)
            text = task.rendered.partition(self.prompter.media_marker)[0] if prompt.has_media else task.rendered
            tokens = await self.prompter.encode(text, task.namespace)
        elif isinstance(prompt, str):
            tokens = await self.prompter.encode_raw(prompt, task.namespace)
        else:
            assert isinstance(prompt, tuple), "speech has a backend of its own"
            check_tokens(tokens := list(prompt), self.prompter.vocabulary, request.place)
        if not tokens:
            raise InvalidRequest(f"The model makes no tokens of the {request.place}.", param=request.place)
        check_room(len(tokens), self._context, request.place)

        task = replace(task, tokens=tokens)
        pins = await self._breakpoints(task)
        task = replace(task, terms=_terms(request.caching, pins, len(tokens)), breakpoints=tuple(p[0] for p in pins))
        if not task.terms.limit:
            return replace(task, namespace=self._unshared(scope))
        if self._former_identity:
            return replace(task, former_namespace=derive_namespace(self._former_identity, scope))
        return task

    async def places(self, task: Task, *, decoded: str | None = None) -> list[Place]:
        """In the rendered prompt, or in what its tokens decode to."""
        if task.conversation is None:
            return []
        marks = Marks(task.conversation)
        marked = await self.prompter.render(task.dialect.adapt(marks.conversation))
        if decoded is None:
            return marks.places(marked, task.rendered)
        return marks.places(await self.prompter.decode(await self.prompter.encode(marked, task.namespace)), decoded)

    async def tokens_before(self, task: Task, offset: int) -> int:
        """Those that end at or before this character of the rendered prompt."""
        return common_prefix(await self.prompter.encode(task.rendered[:offset], task.namespace), task.tokens)

    async def _rendered(self, task: Task, conversation: Conversation) -> Task:
        self._dialect = dialect = self._dialect or await self._detect()
        request = task.request
        if conversation.tools and not request.format.tools and (opener := await self.prompter.token_of(dialect.opener)):
            sampling = replace(request.sampling, logit_bias={**request.sampling.logit_bias, opener: -100})
            request = replace(request, sampling=sampling)
        rendered = await self.prompter.render(dialect.adapt(conversation))
        task = replace(task, request=request, conversation=conversation, dialect=dialect, rendered=rendered)
        # A model that was told of its tools in the system prompt may write markers which only we know to keep.
        has_our_markers = request.format.tools and not (dialect.is_native or request.format.is_forced)
        if self._engine_parses_chat and (conversation.has_media or not has_our_markers):
            return replace(task, is_parsed_by_engine=True)
        if dialect.thinking and self.prompter.spelled(rendered[-200:]).rstrip().endswith(dialect.thinking[0]):
            return replace(task, is_thinking=True)
        return task

    async def _detect(self) -> Dialect:
        try:
            probe = self.prompter.spelled(await self.prompter.render(PROBE))
        except InvalidRequest:
            probe = ""
        return Dialect.detect(self.prompter.template, probe, engine_reads_calls=self._engine_parses_chat)

    async def _breakpoints(self, task: Task) -> list[Pin]:
        if not (task.conversation and _has_breakpoints(task.conversation)):
            return []
        ends = [(place.end, place.origin.ttl) for place in await self.places(task) if place.origin.ttl is not None]
        latest = ends[task.request.caching.whole - MAX_BREAKPOINTS :]
        return [Pin(length, ttl) for end, ttl in latest if (length := await self.tokens_before(task, end))]

    def _unshared(self, scope: Scope) -> Namespace:
        return derive_namespace(self._identity, replace(scope, salt=secrets.token_hex(16)))


def with_sorted_tools(request: ChatRequest) -> ChatRequest:
    def sort(prompt: Prompt) -> Prompt:
        if not isinstance(prompt, Conversation):
            return prompt
        tools = (replace(tool, parameters=sorted_keys(tool.parameters)) for tool in prompt.tools)
        return replace(prompt, tools=tuple(sorted(tools, key=lambda tool: tool.name)))

    return replace(request, prompts=list(map(sort, request.prompts)))


def _has_breakpoints(conversation: Conversation) -> bool:
    parts = (part for message in conversation.messages for part in (*message.sections, *message.tool_calls))
    return any(part.origin.ttl is not None for part in (*parts, *conversation.tools))  # type: ignore[attr-defined]


def _terms(caching: Caching, pins: list[Pin], length: int) -> Terms:
    if caching == Caching() and not pins:
        return USUAL_TERMS
    limit = sys.maxsize if caching.whole else max((pin.length for pin in pins), default=0)
    implied = [Pin(length, caching.ttl)] if caching.whole and caching.ttl else []
    return Terms(Retention(not caching.in_memory, caching.max_age), limit, (*pins, *implied))
