"""Turns a request into tasks: each prompt's tokens, and what the cache is to keep of them."""

import secrets
import sys
from dataclasses import replace

from preheat.cache import Pin, Retention, WriteOptions
from preheat.chat import CacheControl, Conversation, GenerationRequest, Prompt, check_room, check_tokens, sorted_keys
from preheat.errors import InvalidRequest
from preheat.frontend.engine_request import EngineRequest
from preheat.frontend.prompt_codec import PromptCodec
from preheat.identity import CacheScope, ModelIdentity, Namespace, derive_namespace
from preheat.text.source_map import PromptSpan, SourceMap
from preheat.text.tool_format import PROBE, ToolFormat
from preheat.utils.tokens import common_prefix

MAX_BREAKPOINTS = 4
"""The latest count. The one that is implied at the prompt's end is among them."""


class InputProcessor:
    def __init__(
        self,
        codec: PromptCodec,
        identity: ModelIdentity,
        context: int,
        *,
        engine_parses_chat: bool = False,
        former_identity: ModelIdentity | None = None,
    ) -> None:
        self._engine_parses_chat = engine_parses_chat
        self._former_identity = former_identity
        self.codec = codec
        self._identity = identity
        self._context = context
        self._tool_format: ToolFormat | None = None

    def process(self, request: GenerationRequest, scope: CacheScope) -> list[EngineRequest]:
        """Returns an engine request for each prompt. Like every method here, it blocks: see `PromptCodec.run`."""
        return [self._process_prompt(request, prompt, scope) for prompt in request.prompts]

    def _process_prompt(self, request: GenerationRequest, prompt: Prompt, scope: CacheScope) -> EngineRequest:
        check_tokens(request.sampling.logit_bias, self.codec.vocabulary, "logit_bias")
        task = EngineRequest(request, [], derive_namespace(self._identity, scope), WriteOptions(), ToolFormat())
        if isinstance(prompt, Conversation):
            task = self._rendered(task, prompt)
            text = task.rendered.partition(self.codec.media_marker)[0] if prompt.has_media else task.rendered
            tokens = self.codec.encode(text, task.namespace)
        elif isinstance(prompt, str):
            tokens = self.codec.encode_raw(prompt, task.namespace)
        else:
            assert isinstance(prompt, tuple), "speech has a backend of its own"
            check_tokens(tokens := list(prompt), self.codec.vocabulary, request.prompt_field)
        if not tokens:
            raise InvalidRequest(
                f"The model makes no tokens of the {request.prompt_field}.", param=request.prompt_field
            )
        check_room(len(tokens), self._context, request.prompt_field)

        task = replace(task, tokens=tokens)
        pins = self._breakpoints(task)
        task = replace(
            task,
            write_options=_write_options(request.caching, pins, len(tokens)),
            breakpoints=tuple(p[0] for p in pins),
        )
        if not task.write_options.max_cached_tokens:
            return replace(task, namespace=self._unshared(scope))
        if self._former_identity:
            return replace(task, former_namespace=derive_namespace(self._former_identity, scope))
        return task

    def places(self, task: EngineRequest, *, decoded: str | None = None) -> list[PromptSpan]:
        """In the rendered prompt, or in what its tokens decode to."""
        if task.conversation is None:
            return []
        marks = SourceMap(task.conversation)
        marked = self.codec.render(task.tool_format.adapt(marks.conversation))
        if decoded is None:
            return marks.places(marked, task.rendered)
        return marks.places(self.codec.decode(self.codec.encode(marked, task.namespace)), decoded)

    def tokens_before(self, task: EngineRequest, offset: int) -> int:
        """Those that end at or before this character of the rendered prompt."""
        return common_prefix(self.codec.encode(task.rendered[:offset], task.namespace), task.tokens)

    def _rendered(self, task: EngineRequest, conversation: Conversation) -> EngineRequest:
        self._tool_format = tool_format = self._tool_format or self._detect()
        request = task.request
        if conversation.tools and not request.constraint.tools and (opener := self.codec.token_of(tool_format.opener)):
            sampling = replace(request.sampling, logit_bias={**request.sampling.logit_bias, opener: -100})
            request = replace(request, sampling=sampling)
        rendered = self.codec.render(tool_format.adapt(conversation))
        task = replace(task, request=request, conversation=conversation, tool_format=tool_format, rendered=rendered)
        # A model that was told of its tools in the system prompt may write markers which only we know to keep.
        has_our_markers = request.constraint.tools and not (tool_format.is_native or request.constraint.is_forced)
        if self._engine_parses_chat and (conversation.has_media or not has_our_markers):
            return replace(task, is_parsed_by_engine=True)
        if tool_format.thinking and self.codec.spelled(rendered[-200:]).rstrip().endswith(tool_format.thinking[0]):
            return replace(task, is_thinking=True)
        return task

    def _detect(self) -> ToolFormat:
        try:
            probe = self.codec.spelled(self.codec.render(PROBE))
        except InvalidRequest:
            probe = ""
        return ToolFormat.detect(self.codec.template, probe, engine_reads_calls=self._engine_parses_chat)

    def _breakpoints(self, task: EngineRequest) -> list[Pin]:
        if not (task.conversation and _has_breakpoints(task.conversation)):
            return []
        ends = [(place.end, place.source.ttl) for place in self.places(task) if place.source.ttl is not None]
        latest = ends[task.request.caching.caches_whole_prompt - MAX_BREAKPOINTS :]
        return [Pin(length, ttl) for end, ttl in latest if (length := self.tokens_before(task, end))]

    def _unshared(self, scope: CacheScope) -> Namespace:
        return derive_namespace(self._identity, replace(scope, salt=secrets.token_hex(16)))


def with_sorted_tools(request: GenerationRequest) -> GenerationRequest:
    def sort(prompt: Prompt) -> Prompt:
        if not isinstance(prompt, Conversation):
            return prompt
        tools = (replace(tool, parameters=sorted_keys(tool.parameters)) for tool in prompt.tools)
        return replace(prompt, tools=tuple(sorted(tools, key=lambda tool: tool.name)))

    return replace(request, prompts=list(map(sort, request.prompts)))


def _has_breakpoints(conversation: Conversation) -> bool:
    parts = (part for message in conversation.messages for part in (*message.sections, *message.tool_calls))
    return any(part.source.ttl is not None for part in (*parts, *conversation.tools))  # type: ignore[attr-defined]


def _write_options(caching: CacheControl, pins: list[Pin], length: int) -> WriteOptions:
    if caching == CacheControl() and not pins:
        return WriteOptions()
    limit = sys.maxsize if caching.caches_whole_prompt else max((pin.length for pin in pins), default=0)
    implied = [Pin(length, caching.ttl)] if caching.caches_whole_prompt and caching.ttl else []
    return WriteOptions(Retention(not caching.in_memory, caching.max_age), limit, (*pins, *implied))
