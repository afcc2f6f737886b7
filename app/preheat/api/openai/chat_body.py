"""The body of `POST /v1/chat/completions`, and the conversion of its messages."""

from collections.abc import Collection
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from preheat.api.openai.content import (
    StringOrContent,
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
    missing,
)
from preheat.api.openai.tools import AUTO_TOOL_CHOICE, ChatTool, TextFormat, ToolChoice
from preheat.api.openai.unsupported import Unsupported
from preheat.chat import MAX_CHOICES, Message, Source, TextPart, ToolCall

UNSUPPORTED_FIELDS: Unsupported = {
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
    content: StringOrContent | None = None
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
        for text in (self.reasoning_content, self.reasoning, self.thinking):
            if text and isinstance(text, str):
                return text
        return None

    def to_message(self, json_path: str, ttl: float, media: Collection[str]) -> Message:
        if self.content is None and self.role in ("system", "developer", "user"):
            raise missing(f"{json_path}.content")
        role = "tool" if self.role == "function" else self.role
        content_path = f"{json_path}.content"
        if not isinstance(self.content, str):
            read = read_message(role, self.content or (), content_path, ttl, media)
            text, reasoning, parts, text_parts = read.content, read.reasoning, read.parts, read.text_parts
        else:
            text, reasoning, parts = self.content, None, ()
            text_parts = (TextPart(0, len(text), Source(content_path)),)
        tool_calls = [
            call.to_tool_call(f"{json_path}.tool_calls[{index}]", ttl) for index, call in enumerate(self.all_tool_calls)
        ]
        message = Message(
            role,
            text or self.refusal,
            name=self.name,
            reasoning=self._replayed_reasoning or reasoning,
            tool_calls=tuple(tool_calls),
            tool_call_id=self.tool_call_id,
            parts=parts,
            text_parts=text_parts,
        )
        return with_final_breakpoint(message, self.source(json_path, ttl)) if self.has_breakpoint else message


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
