"""`POST /v1/chat/completions`"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field

from preheat.api.openai.content import Content, check_arguments, ending_in, read_arguments, read_message
from preheat.api.openai.fields import (
    FAIL_FAST,
    MAX_LOGPROBS,
    MAX_TOOLS,
    Breakable,
    ConversationBody,
    Wire,
    check_alternatives,
    check_count,
    missing,
    refuse_unbuilt,
)
from preheat.api.openai.tools import AUTO, ChatTool, TextFormat, ToolChoice, read_format
from preheat.api.openai.usage import completion_usage, logprob_json
from preheat.api.translator import GenerationTranslator, Json, TranslatorInput
from preheat.chat import MAX_CHOICES, Conversation, GenerationRequest, Message, ToolCall
from preheat.events import (
    ArgumentsDelta,
    ChatEvent,
    ChoiceEnded,
    Finished,
    ReasoningDelta,
    Started,
    TextDelta,
    ToolCallStarted,
)

_UNBUILT: dict[str, tuple[object, ...]] = {
    "functions": ([],),
    "function_call": ("none", "auto"),
    "modalities": (["text"], []),
    "audio": (),
    "web_search_options": (),
    "moderation": (),
}


class _Called(Wire):
    name: str
    arguments: Any = None


class _ToolCall(Breakable):
    id: str = ""
    function: _Called

    def call(self, place: str, ttl: float) -> ToolCall:
        return ToolCall(self.id, self.function.name, read_arguments(self.function.arguments), self.source(place, ttl))


class _Message(Breakable):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Content | None = None
    refusal: str = ""
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_ToolCall] = Field(default_factory=list, fail_fast=True)
    function_call: _Called | None = None
    tool_call_id: str | None = None

    @property
    def calls(self) -> list[_ToolCall]:
        """The deprecated `function_call` is one more tool call."""
        return [*self.tool_calls, *([_ToolCall(function=self.function_call)] if self.function_call else [])]

    def message(self, place: str, ttl: float, media: Collection[str]) -> Message:
        if self.content is None and self.role in ("system", "developer", "user"):
            raise missing(f"{place}.content")
        role = "tool" if self.role == "function" else self.role
        message = read_message(role, self.content or (), f"{place}.content", ttl, media)
        if self.model_fields_set == {"role", "content"}:
            return message
        message = replace(
            message,
            content=message.content or self.refusal,
            name=self.name,
            reasoning=self.reasoning_content,
            tool_call_id=self.tool_call_id,
            tool_calls=tuple(call.call(f"{place}.tool_calls[{at}]", ttl) for at, call in enumerate(self.calls)),
        )
        return ending_in(message, self.source(place, ttl))


class ChatBody(ConversationBody):
    messages: Annotated[list[_Message], Field(fail_fast=True, min_length=1)]
    max_completion_tokens: int | None = Field(None, ge=1)
    max_tokens: int | None = Field(None, ge=1)
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    tools: Annotated[list[ChatTool], FAIL_FAST, Field(max_length=MAX_TOOLS)] = []
    tool_choice: ToolChoice = AUTO
    response_format: TextFormat = TextFormat()
    reasoning_effort: str | None = None
    verbosity: str | None = None


class ChatTranslator(GenerationTranslator):
    def __init__(self, source: TranslatorInput) -> None:
        super().__init__(source)
        refuse_unbuilt(source.fields, _UNBUILT)
        check_count(source.fields.get("messages"), source.max_messages, "messages")
        self._body = body = ChatBody.read(source.fields)
        check_alternatives(body.n, body.top_logprobs, "top_logprobs")
        check_arguments((call.function.arguments for wire in body.messages for call in wire.calls), "messages")
        self._has_logprobs = body.logprobs or body.top_logprobs > 0
        messages = tuple(
            wire.message(f"messages[{at}]", body.ttl, source.media) for at, wire in enumerate(body.messages)
        )
        tools = tuple(wire.tool(f"tools[{at}]", body.ttl) for at, wire in enumerate(body.tools))
        self.request = GenerationRequest(
            [Conversation(messages, tools, body.variables(body.reasoning_effort, body.verbosity))],
            choices=body.n,
            logprobs=body.top_logprobs if self._has_logprobs else None,
            constraint=read_format(
                tools,
                body.tool_choice,
                parallel=body.parallel_tool_calls,
                text=body.response_format,
                place="response_format",
            ),
            **body.shared(body.max_completion_tokens or body.max_tokens),
        )

    def whole(self, events: Sequence[ChatEvent]) -> Json:
        *rest, end = events
        assert isinstance(end, Finished)
        by_choice: list[list[ChatEvent]] = [[] for _ in range(self._body.n)]
        for event in rest:
            if not isinstance(event, Started | Finished):
                by_choice[event.choice].append(event)
        choices = [self._choice(index, own) for index, own in enumerate(by_choice)]
        return self._head("chat.completion") | {"choices": choices, "usage": completion_usage(end)}

    def chunks(self, event: ChatEvent) -> list[Json]:
        match event:
            case Started(choices=choices):
                return [self._chunk(choice, {"role": "assistant", "content": ""}) for choice in range(choices)]
            case TextDelta(choice, text):
                return [self._chunk(choice, {"content": text}, logprobs=self._logprobs([event]))]
            case ReasoningDelta(choice, text):
                return [self._chunk(choice, {"reasoning_content": text})]
            case ToolCallStarted(choice, index):
                return [self._chunk(choice, {"tool_calls": [{"index": index} | _call(event)]})]
            case ArgumentsDelta(choice, index, text):
                return [self._chunk(choice, {"tool_calls": [{"index": index, "function": {"arguments": text}}]})]
            case ChoiceEnded(choice, reason):
                return [self._chunk(choice, {}, finish_reason=reason)]
            case Finished():
                last = self._chunk(0, {}) | {"choices": [], "usage": completion_usage(event)}
                return [last] if self._body.stream_options.include_usage else []

    def _choice(self, index: int, events: list[ChatEvent]) -> Json:
        *deltas, end = events
        assert isinstance(end, ChoiceEnded)
        texts = [delta for delta in deltas if isinstance(delta, TextDelta)]
        message: Json = {"role": "assistant", "content": "".join(delta.text for delta in texts), "refusal": None}
        if reasoning := "".join(delta.text for delta in deltas if isinstance(delta, ReasoningDelta)):
            message["reasoning_content"] = reasoning
        for delta in deltas:
            if isinstance(delta, ToolCallStarted):
                message["content"] = message["content"] or None
                message.setdefault("tool_calls", []).append(_call(delta))
            elif isinstance(delta, ArgumentsDelta):
                message["tool_calls"][delta.index]["function"]["arguments"] += delta.text
        return {"index": index, "message": message, "logprobs": self._logprobs(texts), "finish_reason": end.reason}

    def _logprobs(self, texts: Sequence[TextDelta]) -> Json | None:
        entries = [logprob_json(entry) for delta in texts for entry in delta.logprobs]
        return {"content": entries, "refusal": None} if self._has_logprobs else None

    def _chunk(self, index: int, delta: Json, **more: object) -> Json:
        choice = {"index": index, "delta": delta, "logprobs": None, "finish_reason": None} | more
        usage = {"usage": None} if self._body.stream_options.include_usage else {}
        return self._head("chat.completion.chunk") | {"choices": [choice]} | usage

    def _head(self, kind: str) -> Json:
        return {"id": f"chatcmpl-{self.id}", "object": kind, "created": self.created, "model": self.model}


def _call(start: ToolCallStarted) -> Json:
    return {"id": start.id, "type": "function", "function": {"name": start.name, "arguments": ""}}
