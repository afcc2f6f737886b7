"""Turns a request into engine requests: each prompt's tokens, and what the cache is to keep of them."""

import logging
import sys
from collections.abc import Sequence
from dataclasses import replace

from preheat.cache import Pin, Retention, WriteOptions
from preheat.chat import (
    CacheControl,
    Conversation,
    GenerationRequest,
    Prompt,
    check_room,
    check_tokens,
    sorted_keys,
)
from preheat.errors import InvalidRequest
from preheat.frontend.breakpoints import breakpoint_offsets
from preheat.frontend.engine_request import EngineRequest
from preheat.frontend.landmarks import cursor_landmarks, find_landmarks
from preheat.frontend.prompt_codec import PromptCodec, checked_array
from preheat.frontend.renderer import Renderer
from preheat.frontend.reply_reading import ReplyReading
from preheat.identity import CacheScope, ModelIdentity, Namespace, derive_namespace, private_namespace
from preheat.text.grammar import needs_constraint
from preheat.text.source_map import PromptSpan, SourceMap
from preheat.text.tool_format import ToolFormat

logger = logging.getLogger(__name__)

MAX_BREAKPOINTS = 4
"""Only this many of a prompt's last cache breakpoints count, including the one that is implied at its end."""


class InputProcessor:
    """Renders and tokenizes one model's prompts, and gives each its namespace and its cache breakpoints.

    Every method blocks on the codec, so the event loop calls them through `PromptCodec.run`.
    """

    def __init__(
        self,
        codec: PromptCodec,
        identity: ModelIdentity,
        context: int,
        *,
        engine_parses_chat: bool = False,
        finds_landmarks: bool = False,
        former_identity: ModelIdentity | None = None,
    ) -> None:
        """`engine_parses_chat` says that the engine can find a reply's reasoning and tool calls by itself.

        `finds_landmarks` is for an engine that takes checkpoints, and must know where they belong.
        `former_identity` is the identity under which an earlier release stored this model's snapshots.
        """
        self.codec = codec
        self._identity = identity
        self._context = context
        self._finds_landmarks = finds_landmarks
        self._former_identity = former_identity
        self._reply_reading = ReplyReading(codec, engine_parses_chat=engine_parses_chat)
        self.renderer = Renderer(codec, self._reply_reading)
        if codec.reads_clock:
            logger.info("The chat template writes today's date into the prompt, so prefixes miss after midnight")

    def process(self, request: GenerationRequest, scope: CacheScope) -> list[EngineRequest]:
        """Returns an engine request for each prompt, or raises `InvalidRequest` if the model cannot take one."""
        _check_combinations(request)
        return [self._process_prompt(request, prompt, scope) for prompt in request.prompts]

    def count_tokens(self, conversation: Conversation, scope: CacheScope) -> int:
        """Returns the length of a conversation's prompt, which may be more than the model's context."""
        namespace = derive_namespace(self._identity, scope)
        return len(self.codec.encode_uncached(self.renderer.render(conversation), namespace))

    def spans(self, conversation: Conversation, spelled: str) -> list[PromptSpan]:
        """Returns where each part of a conversation lies in `spelled`: its prompt, with special tokens spelled out."""
        source_map = SourceMap(conversation)
        marked = self.renderer.render(source_map.conversation)
        return source_map.spans(self.codec.spelled(marked), spelled)

    def _process_prompt(self, request: GenerationRequest, prompt: Prompt, scope: CacheScope) -> EngineRequest:
        check_tokens(request.sampling.logit_bias, self.codec.vocabulary, "logit_bias")
        namespace = derive_namespace(self._identity, scope)
        if isinstance(prompt, Conversation):
            engine_request = self._tokenize_conversation(request, prompt, namespace)
        elif request.suffix:
            engine_request = self._tokenize_infill(request, prompt, namespace)
        else:
            tokens = self._tokenize_raw(request, prompt, namespace)
            engine_request = EngineRequest(request, tokens, namespace, WriteOptions(), ToolFormat())
        field = request.prompt_field
        if not engine_request.tokens:
            raise InvalidRequest(f"The model makes no tokens of the {field}.", param=field)
        check_room(len(engine_request.tokens), self._context, field)
        if request.echo:
            text = prompt if isinstance(prompt, str) else self.codec.decode(engine_request.tokens)
            engine_request = replace(engine_request, echoed_text=text)
        engine_request = self._with_cache_control(engine_request, scope)
        return self._with_landmarks(engine_request) if self._finds_landmarks else engine_request

    def _with_landmarks(self, engine_request: EngineRequest) -> EngineRequest:
        """Adds a conversation's landmarks. The codec remembers the tokens of the made-up prompts, as of any other."""
        conversation = engine_request.conversation
        if conversation is None or not engine_request.write_options.max_cached_tokens:
            return engine_request
        encode = self.codec.encode if engine_request.request.caching.caches_whole_prompt else self.codec.encode_uncached

        def tokenize(made_up: Conversation) -> Sequence[int]:
            try:
                return encode(self.renderer.render(made_up), engine_request.namespace)
            except InvalidRequest:
                return []

        return replace(engine_request, landmarks=find_landmarks(conversation, engine_request.tokens, tokenize))

    def _tokenize_raw(self, request: GenerationRequest, prompt: Prompt, namespace: Namespace) -> Sequence[int]:
        """Returns the tokens of a prompt that gets no chat template, and came either as text or as token ids."""
        if isinstance(prompt, str):
            return self.codec.encode_raw(prompt, namespace)
        assert isinstance(prompt, tuple), "speech has a backend of its own"
        return checked_array(prompt, self.codec.vocabulary, request.prompt_field)

    def _tokenize_infill(self, request: GenerationRequest, prompt: Prompt, namespace: Namespace) -> EngineRequest:
        """Puts a prompt and the request's suffix between the model's fill-in-the-middle tokens."""
        assert isinstance(prompt, str), "a suffix is refused with any other prompt"
        infill_format = self.codec.infill_format
        if infill_format is None:
            message = "suffix needs a model that has fill-in-the-middle tokens, such as Qwen2.5-Coder. This has none."
            raise InvalidRequest(message, code="unsupported_parameter", param="suffix")
        start = self.codec.encode_raw("", namespace)
        tokens, cursor = infill_format.prompt(start, prompt, request.suffix, self.codec)
        return EngineRequest(
            request,
            tokens,
            namespace,
            WriteOptions(),
            ToolFormat(),
            landmarks=cursor_landmarks(cursor, len(tokens)),
            infill_end_tokens=infill_format.end_tokens,
        )

    def _tokenize_conversation(
        self, request: GenerationRequest, conversation: Conversation, namespace: Namespace
    ) -> EngineRequest:
        """Applies the chat template, tokenizes the result, and decides who is to parse the reply."""
        reading = self._reply_reading
        if conversation.tools and not request.constraint.tools:
            request = reading.with_tool_calls_banned(request)
        rendered = self.renderer.render(conversation)
        if unrendered := self.renderer.unrendered(conversation):
            request = replace(request, unrendered=unrendered)
        is_parsed_by_engine = reading.is_parsed_by_engine(request, conversation)
        starts_in_reasoning = not is_parsed_by_engine and reading.opens_reasoning(rendered)
        text_before_media = rendered.partition(self.codec.media_marker)[0] if conversation.has_media else rendered
        encode = self.codec.encode if request.caching.caches_whole_prompt else self.codec.encode_uncached
        return EngineRequest(
            request,
            encode(text_before_media, namespace),
            namespace,
            WriteOptions(),
            reading.tool_format,
            conversation=conversation,
            adapt=self.renderer.adapt,
            rendered=rendered,
            starts_in_reasoning=starts_in_reasoning,
            is_parsed_by_engine=is_parsed_by_engine,
        )

    def _with_cache_control(self, engine_request: EngineRequest, scope: CacheScope) -> EngineRequest:
        """Adds what the request asks of the cache: its breakpoints, its retention, and how much may be stored."""
        pins = self.breakpoint_pins(engine_request)
        write_options = write_options_for(engine_request.request.caching, pins, len(engine_request.tokens))
        breakpoints = tuple(pin.length for pin in pins)
        if write_options != engine_request.write_options:
            engine_request = replace(engine_request, write_options=write_options, breakpoints=breakpoints)
        if not write_options.max_cached_tokens:
            return replace(engine_request, namespace=private_namespace(self._identity, scope.tenant))
        if self._former_identity:
            return replace(engine_request, former_namespace=derive_namespace(self._former_identity, scope))
        return engine_request

    def breakpoint_pins(self, engine_request: EngineRequest) -> list[Pin]:
        """Returns a pin for each cache breakpoint that counts."""
        conversation = engine_request.conversation
        if conversation is None:
            return []
        breakpoints = breakpoint_offsets(conversation, engine_request.rendered, self.renderer.render)
        has_implied_breakpoint = engine_request.request.caching.caches_whole_prompt
        limit = MAX_BREAKPOINTS - 1 if has_implied_breakpoint else MAX_BREAKPOINTS
        rendered, tokens, namespace = engine_request.rendered, engine_request.tokens, engine_request.namespace
        pins = []
        for offset, ttl in breakpoints[-limit:]:
            if length := self.codec.tokens_before(offset, rendered, tokens, namespace):
                pins.append(Pin(length, ttl))
        return pins


def _check_combinations(request: GenerationRequest) -> None:
    """Refuses the options that a grammar would overrule, since it decides where a reply starts and ends."""
    prompt = request.prompts[0]
    is_continued = isinstance(prompt, Conversation) and prompt.continues_final_message
    constraint = request.constraint
    has_grammar = needs_constraint(constraint, len(prompt.tools) if isinstance(prompt, Conversation) else 0)
    conflict = "a response format, a forced or restricted tool choice, or a strict tool"
    for name in ("min_tokens", "ignore_eos"):
        if has_grammar and getattr(request, name):
            raise InvalidRequest(f"{name} cannot be combined with {conflict}.", param=name)
    if is_continued and (constraint.is_forced or (isinstance(prompt, Conversation) and prompt.has_media)):
        message = "The last message cannot be continued together with a response format, a forced tool call, or media."
        raise InvalidRequest(message, param=request.prompt_field)


def with_sorted_tools(request: GenerationRequest) -> GenerationRequest:
    """Sorts a request's tools and their schemas' keys, so that a client that reorders them still hits the cache."""
    return replace(request, prompts=[_sort_tools(prompt) for prompt in request.prompts])


def _sort_tools(prompt: Prompt) -> Prompt:
    if not isinstance(prompt, Conversation):
        return prompt
    tools = (replace(tool, parameters=sorted_keys(tool.parameters)) for tool in prompt.tools)
    return replace(prompt, tools=tuple(sorted(tools, key=lambda tool: tool.name)))


def write_options_for(caching: CacheControl, pins: list[Pin], prompt_length: int) -> WriteOptions:
    """Translates a request's cache controls, and the pins of its breakpoints, into the cache's options."""
    if caching == CacheControl() and not pins:
        return WriteOptions()
    retention = Retention(durable=not caching.in_memory, max_age=caching.max_age)
    if not caching.caches_whole_prompt:
        last_breakpoint = max((pin.length for pin in pins), default=0)
        return WriteOptions(retention, max_cached_tokens=last_breakpoint, pins=tuple(pins))
    if caching.ttl:
        pins = [*pins, Pin(prompt_length, caching.ttl)]
    return WriteOptions(retention, max_cached_tokens=sys.maxsize, pins=tuple(pins))
