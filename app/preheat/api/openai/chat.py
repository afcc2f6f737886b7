"""The body of `POST /v1/chat/completions`, and the translator that reads it and writes its answer."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field

from preheat.api.openai.content import Content, check_arguments, read_arguments, read_message, with_final_breakpoint
from preheat.api.openai.fields import (
    FAIL_FAST,
    MAX_LOGPROBS,
    MAX_TOOLS,
    BreakpointHolder,
    ConversationBody,
    WireModel,
    check_alternatives,
    check_message_count,
    missing,
    refuse_unsupported,
)
from preheat.api.openai.tools import AUTO_TOOL_CHOICE, ChatTool, TextFormat, ToolChoice, read_constraint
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

_UNSUPPORTED_FIELDS: dict[str, tuple[object, ...]] = {
    "functions": ([],),
    "function_call": ("none", "auto"),
    "modalities": (["text"], []),
    "audio": (),
    "web_search_options": (),
    "moderation": (),
}


class _Called(WireModel):
    """This names the function that a tool call asked for, and holds the call's arguments."""

    name: str
    arguments: Any = None


class _ToolCall(BreakpointHolder):
    """The assistant made this tool call earlier in the conversation."""

    id: str = ""
    function: _Called

    def to_tool_call(self, json_path: str, ttl: float) -> ToolCall:
        arguments = read_arguments(self.function.arguments)
        return ToolCall(self.id, self.function.name, arguments, self.source(json_path, ttl))


class _Message(BreakpointHolder):
    """This is one message of a conversation. System, developer and user messages must have content."""

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Content | None = None
    refusal: str = ""
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_ToolCall] = Field(default_factory=list, fail_fast=True)
    function_call: _Called | None = None
    tool_call_id: str | None = None

    @property
    def all_tool_calls(self) -> list[_ToolCall]:
        """Returns the tool calls, with the deprecated `function_call` as one more."""
        if self.function_call:
            return [*self.tool_calls, _ToolCall(function=self.function_call)]
        return self.tool_calls

    def to_message(self, json_path: str, ttl: float, media: Collection[str]) -> Message:
        if self.content is None and self.role in ("system", "developer", "user"):
            raise missing(f"{json_path}.content")
        role = "tool" if self.role == "function" else self.role
        message = read_message(role, self.content or (), f"{json_path}.content", ttl, media)
        if self.model_fields_set == {"role", "content"}:  # most messages are so, and are spared the copy below
            return message
        tool_calls = tuple(
            call.to_tool_call(f"{json_path}.tool_calls[{index}]", ttl) for index, call in enumerate(self.all_tool_calls)
        )
        message = replace(
            message,
            content=message.content or self.refusal,
            name=self.name,
            reasoning=self.reasoning_content,
            tool_call_id=self.tool_call_id,
            tool_calls=tool_calls,
        )
        return with_final_breakpoint(message, self.source(json_path, ttl))


class ChatBody(ConversationBody):
    """This body asks for the assistant's next message in a conversation."""

    messages: Annotated[list[_Message], Field(fail_fast=True, min_length=1)]
    max_completion_tokens: int | None = Field(None, ge=1)
    max_tokens: int | None = Field(None, ge=1)
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    tools: Annotated[list[ChatTool], FAIL_FAST, Field(max_length=MAX_TOOLS)] = []
    tool_choice: ToolChoice = AUTO_TOOL_CHOICE
    response_format: TextFormat = TextFormat()
    reasoning_effort: str | None = None
    verbosity: str | None = None


class ChatTranslator(GenerationTranslator):
    """Reads a chat body, and writes the answer as one `chat.completion` or as a stream of `chat.completion.chunk`s."""

    def __init__(self, source: TranslatorInput) -> None:
        super().__init__(source)
        refuse_unsupported(source.fields, _UNSUPPORTED_FIELDS)
        check_message_count(source.fields.get("messages"), source.max_messages, "messages")
        self._body = body = ChatBody.read(source.fields)
        check_alternatives(body.n, body.top_logprobs, "top_logprobs")
        tool_calls = (call for message in body.messages for call in message.all_tool_calls)
        check_arguments((call.function.arguments for call in tool_calls), "messages")
        self._wants_logprobs = body.logprobs or body.top_logprobs > 0

        ttl = body.default_ttl
        messages = tuple(
            message.to_message(f"messages[{index}]", ttl, source.media) for index, message in enumerate(body.messages)
        )
        tools = tuple(tool.to_tool(f"tools[{index}]", ttl) for index, tool in enumerate(body.tools))
        self.request = GenerationRequest(
            [Conversation(messages, tools, body.template_variables(body.reasoning_effort, body.verbosity))],
            choices=body.n,
            logprobs=body.top_logprobs if self._wants_logprobs else None,
            constraint=read_constraint(
                tools,
                body.tool_choice,
                parallel=body.parallel_tool_calls,
                text_format=body.response_format,
                format_path="response_format",
            ),
            **body.request_options(body.max_completion_tokens or body.max_tokens),
        )

    def whole(self, events: Sequence[ChatEvent]) -> Json:
        *earlier_events, finished = events
        assert isinstance(finished, Finished)
        events_by_choice: list[list[ChatEvent]] = [[] for _ in range(self._body.n)]
        for event in earlier_events:
            if not isinstance(event, Started | Finished):
                events_by_choice[event.choice].append(event)
        choices = [self._whole_choice(choice, choice_events) for choice, choice_events in enumerate(events_by_choice)]
        return self._header("chat.completion") | {"choices": choices, "usage": completion_usage(finished)}

    def chunks(self, event: ChatEvent) -> list[Json]:
        match event:
            case Started(choices=choices):
                return [self._chunk(choice, {"role": "assistant", "content": ""}) for choice in range(choices)]
            case TextDelta(choice, text):
                return [self._chunk(choice, {"content": text}, logprobs=self._logprobs([event]))]
            case ReasoningDelta(choice, text):
                return [self._chunk(choice, {"reasoning_content": text})]
            case ToolCallStarted(choice, index):
                return [self._chunk(choice, {"tool_calls": [{"index": index} | _tool_call_json(event)]})]
            case ArgumentsDelta(choice, index, text):
                return [self._chunk(choice, {"tool_calls": [{"index": index, "function": {"arguments": text}}]})]
            case ChoiceEnded(choice, reason):
                return [self._chunk(choice, {}, finish_reason=reason)]
            case Finished():
                if not self._body.stream_options.include_usage:
                    return []
                return [self._header("chat.completion.chunk") | {"choices": [], "usage": completion_usage(event)}]

    def _whole_choice(self, choice: int, events: list[ChatEvent]) -> Json:
        """Gathers one choice's deltas into a message. A message with tool calls and no text has null content."""
        *deltas, ended = events
        assert isinstance(ended, ChoiceEnded)
        text_deltas = [delta for delta in deltas if isinstance(delta, TextDelta)]
        text = "".join(delta.text for delta in text_deltas)
        reasoning = "".join(delta.text for delta in deltas if isinstance(delta, ReasoningDelta))
        tool_calls = []
        for delta in deltas:
            if isinstance(delta, ToolCallStarted):
                tool_calls.append(_tool_call_json(delta))
            elif isinstance(delta, ArgumentsDelta):
                tool_calls[delta.index]["function"]["arguments"] += delta.text

        message: Json = {"role": "assistant", "content": text, "refusal": None}
        if reasoning:
            message["reasoning_content"] = reasoning
        if tool_calls:
            message["content"] = text or None
            message["tool_calls"] = tool_calls
        logprobs = self._logprobs(text_deltas)
        return {"index": choice, "message": message, "logprobs": logprobs, "finish_reason": ended.reason}

    def _logprobs(self, text_deltas: Sequence[TextDelta]) -> Json | None:
        if not self._wants_logprobs:
            return None
        entries = [logprob_json(entry) for delta in text_deltas for entry in delta.logprobs]
        return {"content": entries, "refusal": None}

    def _chunk(self, choice: int, delta: Json, logprobs: Json | None = None, finish_reason: str | None = None) -> Json:
        """Returns a chunk for one choice. If the stream is to end with the usage, earlier chunks have a null one."""
        chunk = self._header("chat.completion.chunk")
        chunk["choices"] = [{"index": choice, "delta": delta, "logprobs": logprobs, "finish_reason": finish_reason}]
        if self._body.stream_options.include_usage:
            chunk["usage"] = None
        return chunk

    def _header(self, object_type: str) -> Json:
        """Returns the fields that open the whole answer, and each of its chunks."""
        return {"id": f"chatcmpl-{self.id}", "object": object_type, "created": self.created, "model": self.model}


def _tool_call_json(start: ToolCallStarted) -> Json:
    """Describes a tool call that has just started, and so has no arguments yet."""
    return {"id": start.id, "type": "function", "function": {"name": start.name, "arguments": ""}}
