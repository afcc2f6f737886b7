"""Chat templates differ in how they take back earlier reasoning, calls and results. This module reshapes those."""

import json
import re
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal

from blake3 import blake3

from preheat.chat import Message, Tool

THINKING_PART = "content"
"""As a `reasoning_field`, this says that the reasoning is a part of the message's content, of the type `thinking`."""

_NO_PARAMETERS = {"type": "object", "properties": {}}
_SHORT_ID_LENGTH = 9
_SHORT_ID = re.compile(rf"[a-zA-Z0-9]{{{_SHORT_ID_LENGTH}}}")
_MODELS_ID = re.compile(r"[a-zA-Z0-9_]{1,18}")
_ID_WITH_MODELS = re.compile(rf"call_[0-9a-f]{{16}}-({_MODELS_ID.pattern})")


@dataclass(frozen=True)
class HistoryShape:
    """This says what one template wants of earlier turns. The defaults leave them as clients send them."""

    reasoning_field: str = "reasoning_content"
    needs_reasoning: bool = False
    """This is true if the template refuses a message of the assistant's without that field, even an empty one."""
    has_text_arguments: bool = False
    """This is true if a call's arguments must be JSON text, and not an object."""
    has_null_content: bool = False
    """This is true if the template writes calls only where the message's content is null."""
    has_one_call: bool = False
    """This is true if the template refuses or drops a message's second call."""
    has_one_text: bool = False
    """This is true if the template refuses a message with calls that has both reasoning and content."""
    names_results: bool = False
    """This is true if a result is to have the name of its tool."""
    needs_tool_defaults: bool = False
    """This is true if the template refuses a tool that has no description or no parameters."""
    ids: Literal["any", "short", "numbered"] = "any"
    """A short id is nine letters and digits, as Mistral has it. Kimi's numbered ids are `functions.NAME:NUMBER`."""

    def new_call_id(self, models_id: str = "") -> str:
        """Returns a random id for a call. It carries any id that the model wrote, so that the template gets that."""
        if _MODELS_ID.fullmatch(models_id):
            return f"call_{secrets.token_hex(8)}-{models_id}"
        if self.ids == "short":
            return secrets.token_hex(_SHORT_ID_LENGTH)[:_SHORT_ID_LENGTH]
        return f"call_{secrets.token_hex(12)}"

    def adapt(self, messages: Sequence[Message]) -> tuple[Message, ...]:
        if self.has_one_call:
            messages = list(_with_one_call_each(messages))
        return tuple(map(self._reshaped, self._with_fitting_ids(messages)))

    def adapt_tools(self, tools: tuple[Tool, ...]) -> tuple[Tool, ...]:
        if not self.needs_tool_defaults:
            return tools
        return tuple(
            replace(tool, description=tool.description or "", parameters={**_NO_PARAMETERS, **(tool.parameters or {})})
            if tool.description is None or "properties" not in (tool.parameters or {})
            else tool
            for tool in tools
        )

    def _with_fitting_ids(self, messages: Sequence[Message]) -> Iterator[Message]:
        """Gives calls and their results the ids that the template takes, which are the same in every request."""
        calls: dict[str, tuple[str, str]] = {}  # each call's new id and its tool, by the id that the client gave
        count = 0
        for message in messages:
            if message.tool_calls:
                renamed = []
                for call in message.tool_calls:
                    new_id = f"functions.{call.name}:{count}" if self.ids == "numbered" else self._fitting_id(call.id)
                    count += 1
                    calls[call.id] = (new_id, call.name)
                    renamed.append(call if new_id == call.id else replace(call, id=new_id))
                yield message if tuple(renamed) == message.tool_calls else replace(message, tool_calls=tuple(renamed))
            elif message.role == "tool":
                answered_id = message.tool_call_id or ""
                new_id, tool_name = calls.get(answered_id) or (self._fitting_id(answered_id), "")
                name = message.name or (tool_name if self.names_results else None)
                is_unchanged = new_id == message.tool_call_id and name == message.name
                yield message if is_unchanged else replace(message, tool_call_id=new_id, name=name)
            else:
                yield message

    def _fitting_id(self, call_id: str) -> str:
        if ours := _ID_WITH_MODELS.fullmatch(call_id):
            call_id = ours[1]
        if self.ids != "short" or _SHORT_ID.fullmatch(call_id):
            return call_id
        return blake3(call_id.encode()).hexdigest()[:_SHORT_ID_LENGTH]

    def _reshaped(self, message: Message) -> Message:
        if message.role != "assistant" or not (message.reasoning or message.tool_calls or self.needs_reasoning):
            return message
        if self.has_one_text and message.tool_calls and message.reasoning and message.content:
            message = replace(message, content=f"{message.reasoning}\n\n{message.content}", reasoning=None)
        has_usual_reasoning = self.reasoning_field == HistoryShape.reasoning_field or not message.reasoning
        if has_usual_reasoning and not (self.needs_reasoning or self.has_text_arguments or self.has_null_content):
            return message
        return _ReshapedMessage(**{entry.name: getattr(message, entry.name) for entry in fields(Message)}, shape=self)


@dataclass(frozen=True)
class _ReshapedMessage(Message):
    """This message of the assistant's gives a template its fields in the shape that the template wants."""

    shape: HistoryShape = field(default_factory=HistoryShape)

    def optional_fields(self, tool_calls: list[dict[str, Any]]) -> dict[str, Any]:
        shape = self.shape
        if shape.has_text_arguments:
            tool_calls = list(map(_with_text_arguments, tool_calls))
        optional = super().optional_fields(tool_calls)
        if shape.has_null_content and tool_calls and not self.content:
            optional["content"] = None
        if self.reasoning and shape.reasoning_field == THINKING_PART:
            text = [{"type": "text", "text": self.content}] if self.content else []
            optional["content"] = [{"type": "thinking", "thinking": self.reasoning}, *text]
        elif self.reasoning or shape.needs_reasoning:
            optional[shape.reasoning_field] = self.reasoning or ""
        return optional


def _with_text_arguments(call: dict[str, Any]) -> dict[str, Any]:
    function = call["function"]
    return call | {"function": function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}}


def _with_one_call_each(messages: Sequence[Message]) -> Iterator[Message]:
    """Gives each call a message of its own, followed by its result, since such a template ties results to no ids."""
    position = 0
    while position < len(messages):
        message = messages[position]
        position += 1
        if len(message.tool_calls) < 2:
            yield message
            continue
        results: dict[str | None, list[Message]] = {}
        while position < len(messages) and messages[position].role == "tool":
            results.setdefault(messages[position].tool_call_id, []).append(messages[position])
            position += 1
        for call in message.tool_calls:
            yield replace(message, tool_calls=(call,))
            yield from results.pop(call.id, ())
            message = Message("assistant", "")  # the text and the reasoning go with the first call alone
        for unmatched in results.values():
            yield from unmatched
