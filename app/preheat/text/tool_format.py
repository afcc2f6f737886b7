"""How a model writes tool calls and reasoning, and a conversation in those terms."""

import json
import re
import secrets
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Literal, Self

from blake3 import blake3

from preheat.chat import Conversation, Message, Tool, ToolCall

CallFormat = Literal["hermes", "llama3", "mistral", "mistral-args"]

PROBE = Conversation(
    (
        Message("user", "?"),
        Message("assistant", "", tool_calls=(ToolCall("a1b2c3d4e", "probe_called", {"a": 1}),)),
        Message("tool", "!", tool_call_id="a1b2c3d4e"),
    ),
    tuple(Tool(name, "A tool.", {"type": "object", "properties": {}}) for name in ("probe_called", "probe_offered")),
)
"""What a template makes of this tells its dialect."""

_SIGNS: dict[CallFormat, str] = {
    "hermes": r'<tool_call>\s*\{\s*"name":\s*"probe_called"',
    "llama3": r'\{"name": "probe_called", "parameters": \{"a"',
    "mistral": r'\[TOOL_CALLS\]\s*\[\s*\{"name":\s*"probe_called"',
    "mistral-args": r"\[TOOL_CALLS\]probe_called(\[CALL_ID\]\w+)?\[ARGS\]",
}
_MARKERS: dict[CallFormat, tuple[str, ...]] = {
    "hermes": ("<tool_call>", "</tool_call>"),
    "llama3": ("<|python_tag|>",),
    "mistral": ("[TOOL_CALLS]",),
    "mistral-args": ("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
}
_THINKING = (("<think>", "</think>"), ("[THINK]", "[/THINK]"))
_MISTRAL_ID = re.compile(r"[a-zA-Z0-9]{9}")  # its templates refuse any other

_INSTRUCTIONS = """You can call these tools:
<tools>
{}
</tools>
To call one, reply with this, and its result will follow in <tool_response> tags:
<tool_call>
{{"name": "<the tool's name>", "arguments": <a JSON object>}}
</tool_call>"""


@dataclass(frozen=True)
class ToolFormat:
    calls: CallFormat = "hermes"
    is_native: bool = False
    """Whether the template writes tools and calls. If not, we write them into the messages' text."""
    thinking: tuple[str, str] | None = None
    """What opens and closes reasoning."""

    @classmethod
    def detect(cls, template: str, probe: str, *, engine_reads_calls: bool = False) -> Self:
        """With `engine_reads_calls`, any template that writes tools and calls is left to write them its own way."""
        thinking = next((pair for pair in _THINKING if pair[0] in template or pair[1] in template), None)
        calls = next((name for name, sign in _SIGNS.items() if re.search(sign, probe)), None)
        if engine_reads_calls and not calls and probe.count("probe_called") > 1:
            calls = "hermes"
        return cls(calls, True, thinking) if calls and "probe_offered" in probe else cls(thinking=thinking)

    @property
    def opener(self) -> str:
        return _MARKERS[self.calls][0]

    @property
    def call_markers(self) -> tuple[str, ...]:
        return _MARKERS[self.calls]

    def new_call_id(self) -> str:
        return secrets.token_hex(5)[:9] if self.calls.startswith("mistral") else f"call_{secrets.token_hex(12)}"

    def adapt(self, conversation: Conversation) -> Conversation:
        messages = conversation.messages
        if not (conversation.tools or any(message.tool_calls or message.role == "tool" for message in messages)):
            return conversation
        if not self.is_native:
            return _written_out(conversation)
        if self.calls == "llama3":  # its templates take one call a turn
            messages = tuple(turn for message in messages for turn in _one_call_each(message))
        elif self.calls != "hermes":
            messages = tuple(map(_with_mistral_ids, messages))
        return replace(conversation, messages=messages)


def _one_call_each(message: Message) -> list[Message]:
    return [replace(message, tool_calls=(call,)) for call in message.tool_calls] or [message]


def _with_mistral_ids(message: Message) -> Message:
    def fitting(id_: str) -> str:
        return id_ if _MISTRAL_ID.fullmatch(id_) else blake3(id_.encode()).hexdigest(5)[:9]

    calls = tuple(replace(call, id=fitting(call.id)) for call in message.tool_calls)
    answered = fitting(message.tool_call_id or "") if message.role == "tool" else None
    return replace(message, tool_calls=calls, tool_call_id=answered)


def _written_out(conversation: Conversation) -> Conversation:
    messages: list[Message] = []
    for is_result, group in groupby(conversation.messages, lambda message: message.role == "tool"):
        if is_result:
            results = (f"<tool_response>\n{message.content}\n</tool_response>" for message in group)
            messages.append(Message("user", "\n".join(results)))
        else:
            messages += map(_with_calls_as_text, group)
    if conversation.tools:
        text = _INSTRUCTIONS.format("\n".join(_json(tool.definition) for tool in conversation.tools))
        if messages[0].role in ("system", "developer") and not messages[0].parts:
            messages[0] = replace(messages[0], content=f"{messages[0].content}\n\n{text}")
        else:
            messages.insert(0, Message("system", text))
    return Conversation(tuple(messages), (), conversation.variables)


def _with_calls_as_text(message: Message) -> Message:
    calls = [_json({"name": call.name, "arguments": call.arguments}) for call in message.tool_calls]
    texts = [message.content, *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]
    return replace(message, content="\n".join(filter(None, texts)), tool_calls=()) if calls else message


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
