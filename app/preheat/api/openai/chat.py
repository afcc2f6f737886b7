"""The body of `POST /v1/chat/completions`, and the translator that reads it and writes its answer."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from preheat.api.openai.content import (
    Content,
    check_arguments,
    custom_tool_input,
    read_arguments,
    read_message,
    with_final_breakpoint,
)
from preheat.api.openai.fields import (
    FAIL_FAST,
    MAX_LOGPROBS,
    MAX_TOOLS,
    BreakpointHolder,
    ConversationBody,
    TokenLimit,
    WireModel,
    check_alternatives,
    check_message_count,
    invalid,
    missing,
)
from preheat.api.openai.tools import AUTO_TOOL_CHOICE, ChatTool, TextFormat, ToolChoice, read_constraint
from preheat.api.openai.unsupported import Unsupported, refuse_unsupported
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

_UNSUPPORTED_FIELDS: Unsupported = {
    "functions": ([],),
    "function_call": ("none", "auto"),
    "modalities": (["text"], []),
    "audio": (),
    "web_search_options": (),
    "moderation": (),
    "echo": (False,),
    "best_of": (1,),
}


class _Called(WireModel):
    """This names the function that a tool call asked for, and holds the call's arguments."""

    name: str
    arguments: Any = None


class _CalledCustom(WireModel):
    """This names the custom tool that a tool call asked for, and holds the call's input."""

    name: str
    input: str = ""


class _ToolCall(BreakpointHolder):
    """The assistant made this tool call earlier in the conversation."""

    id: str = ""
    function: _Called | None = None
    custom: _CalledCustom | None = None

    def to_tool_call(self, json_path: str, ttl: float) -> ToolCall:
        source = self.source(json_path, ttl)
        if self.custom:
            return ToolCall(self.id, self.custom.name, {"input": self.custom.input}, source)
        if self.function is None:
            raise missing(f"{json_path}.function")
        return ToolCall(self.id, self.function.name, read_arguments(self.function.arguments), source)


class _Message(BreakpointHolder):
    """This is one message of a conversation. System, developer and user messages must have content."""

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Content | None = None
    refusal: str = ""
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: Any = None
    thinking: Any = None
    tool_calls: list[_ToolCall] = Field(default_factory=list, fail_fast=True)
    function_call: _Called | None = None
    tool_call_id: str | None = None

    @property
    def all_tool_calls(self) -> list[_ToolCall]:
        """Returns the tool calls, with the deprecated `function_call` as one more."""
        if self.function_call:
            return [*self.tool_calls, _ToolCall(function=self.function_call)]
        return self.tool_calls

    @property
    def _replayed_reasoning(self) -> str | None:
        """Returns the reasoning under whichever name the client replays it. Some send the same text under several."""
        texts = (self.reasoning_content, self.reasoning, self.thinking)
        return next((text for text in texts if text and isinstance(text, str)), None)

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
            reasoning=self._replayed_reasoning or message.reasoning,
            tool_call_id=self.tool_call_id,
            tool_calls=tool_calls,
        )
        return with_final_breakpoint(message, self.source(json_path, ttl))


class _ReasoningSwitch(WireModel):
    """This is OpenRouter's way to set the reasoning effort, or to turn reasoning on or off."""

    effort: str | None = None
    enabled: bool | None = None


def _as_reasoning(value: Any) -> Any:
    """Some clients send the switch or the effort by itself."""
    if isinstance(value, bool):
        return {"enabled": value}
    return {"effort": value} if isinstance(value, str) else value


class _ThinkingSwitch(WireModel):
    """This is DeepSeek's and GLM's way to turn reasoning on or off."""

    type: str = "adaptive"


def _as_thinking(value: Any) -> Any:
    if isinstance(value, bool):
        return {"type": "enabled" if value else "disabled"}
    return {"type": value} if isinstance(value, str) else value


class ChatBody(ConversationBody):
    """This body asks for the assistant's next message in a conversation."""

    messages: Annotated[list[_Message], Field(fail_fast=True, min_length=1)]
    max_completion_tokens: TokenLimit | None = None
    max_tokens: TokenLimit | None = None
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    tools: Annotated[list[ChatTool], FAIL_FAST, Field(max_length=MAX_TOOLS)] = []
    tool_choice: ToolChoice = AUTO_TOOL_CHOICE
    response_format: TextFormat = TextFormat()
    reasoning_effort: str | None = None
    reasoning: Annotated[_ReasoningSwitch, BeforeValidator(_as_reasoning)] = _ReasoningSwitch()
    thinking: Annotated[_ThinkingSwitch, BeforeValidator(_as_thinking)] = _ThinkingSwitch()
    verbosity: str | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool = True

    @property
    def variables(self) -> dict[str, Any]:
        """Returns the chat template's variables."""
        variables = self.template_variables(self.reasoning_effort or self.reasoning.effort, self.verbosity)
        thinks = {"enabled": True, "disabled": False}.get(self.thinking.type, self.reasoning.enabled)
        return variables if thinks is None else {"enable_thinking": thinks} | variables


class ChatTranslator(GenerationTranslator):
    """Reads a chat body, and writes the answer as one `chat.completion` or as a stream of `chat.completion.chunk`s."""

    def __init__(self, source: TranslatorInput) -> None:
        super().__init__(source)
        refuse_unsupported(source.fields, _UNSUPPORTED_FIELDS)
        check_message_count(source.fields.get("messages"), source.max_messages, "messages")
        self._body = body = ChatBody.read(source.fields)
        check_alternatives(body.n, body.top_logprobs, "top_logprobs")
        tool_calls = (call for message in body.messages for call in message.all_tool_calls)
        check_arguments((call.function.arguments for call in tool_calls if call.function), "messages")
        self._wants_logprobs = body.logprobs or body.top_logprobs > 0

        ttl = body.default_ttl
        messages = tuple(
            message.to_message(f"messages[{index}]", ttl, source.media) for index, message in enumerate(body.messages)
        )
        tools = tuple(tool.to_tool(f"tools[{index}]", ttl) for index, tool in enumerate(body.tools))
        if not (body.add_generation_prompt or body.continue_final_message):
            raise invalid("add_generation_prompt", "it can be false only together with continue_final_message")
        if body.continue_final_message and messages[-1].tool_calls:
            raise invalid("continue_final_message", "the last message has tool calls, and only text can be continued")
        self._custom_tools = {tool.custom.name for tool in body.tools if tool.type == "custom" and tool.custom}
        self._custom_arguments: dict[int, dict[int, list[str]]] = {}  # of the calls being streamed, by choice and index
        self.request = GenerationRequest(
            [Conversation(messages, tools, body.variables, body.continue_final_message)],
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
            case ToolCallStarted(choice, index, name=name):
                if name in self._custom_tools:
                    self._custom_arguments.setdefault(choice, {})[index] = []
                return [self._chunk(choice, {"tool_calls": [{"index": index} | self._tool_call_json(event, "")]})]
            case ArgumentsDelta(choice, index, text) if index in self._custom_arguments.get(choice, ()):
                self._custom_arguments[choice][index].append(text)
                return []  # the input is a string inside the JSON arguments, so it is sent whole, at the end
            case ArgumentsDelta(choice, index, text):
                return [self._chunk(choice, {"tool_calls": [{"index": index, "function": {"arguments": text}}]})]
            case ChoiceEnded(choice):
                inputs = [
                    {"index": index, "custom": {"input": custom_tool_input("".join(texts))}}
                    for index, texts in self._custom_arguments.pop(choice, {}).items()
                ]
                input_chunks = [self._chunk(choice, {"tool_calls": inputs})] if inputs else []
                return [*input_chunks, self._chunk(choice, {}, ended=event)]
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
        starts = [delta for delta in deltas if isinstance(delta, ToolCallStarted)]
        arguments: list[list[str]] = [[] for _ in starts]
        for delta in deltas:
            if isinstance(delta, ArgumentsDelta):
                arguments[delta.index].append(delta.text)
        tool_calls = [self._tool_call_json(start, "".join(arguments[start.index])) for start in starts]

        message: Json = {"role": "assistant", "content": text, "refusal": None}
        if reasoning:
            message["reasoning_content"] = reasoning
        if tool_calls:
            message["content"] = text or None
            message["tool_calls"] = tool_calls
        logprobs = self._logprobs(text_deltas)
        return {"index": choice, "message": message, "logprobs": logprobs} | _ending_json(ended)

    def _tool_call_json(self, start: ToolCallStarted, arguments: str) -> Json:
        if start.name in self._custom_tools:
            return {
                "id": start.id,
                "type": "custom",
                "custom": {"name": start.name, "input": custom_tool_input(arguments)},
            }
        return {"id": start.id, "type": "function", "function": {"name": start.name, "arguments": arguments}}

    def _logprobs(self, text_deltas: Sequence[TextDelta]) -> Json | None:
        if not self._wants_logprobs:
            return None
        entries = [logprob_json(entry) for delta in text_deltas for entry in delta.logprobs]
        return {"content": entries, "refusal": None}

    def _chunk(self, choice: int, delta: Json, logprobs: Json | None = None, ended: ChoiceEnded | None = None) -> Json:
        """Returns a chunk for one choice. If the stream is to end with the usage, earlier chunks have a null one."""
        chunk = self._header("chat.completion.chunk")
        chunk["choices"] = [{"index": choice, "delta": delta, "logprobs": logprobs} | _ending_json(ended)]
        if self._body.stream_options.include_usage:
            chunk["usage"] = None
        return chunk

    def _header(self, object_type: str) -> Json:
        """Returns the fields that open the whole answer, and each of its chunks."""
        return {"id": f"chatcmpl-{self.id}", "object": object_type, "created": self.created, "model": self.model}


def _ending_json(ended: ChoiceEnded | None) -> Json:
    """Says why a choice has ended, if it has. A stop string is named in the field in which vLLM names it."""
    if ended and ended.stop_string is not None:
        return {"finish_reason": ended.reason, "stop_reason": ended.stop_string}
    return {"finish_reason": ended.reason if ended else None}
