"""A chat template may know nothing of tools. This module then writes them into the messages, in the Hermes format."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from preheat.chat import Conversation, Message
from preheat.text.messages import as_parts, text_as_part

_TOOL_LIST = "You can call these tools:\n<tools>\n{definitions}\n</tools>\n"
_HERMES_INSTRUCTIONS = """To call one, reply with this, and its result will follow in <tool_response> tags:
<tool_call>
{"name": "<the tool's name>", "arguments": <a JSON object>}
</tool_call>"""


def with_tools_as_text(conversation: Conversation) -> Conversation:
    """Returns a conversation of plain messages, whose text holds the tools, the calls and the results.

    Consecutive results become one user message, since many templates insist that the roles alternate.
    """
    messages: list[Message] = []
    for are_results, group in groupby(conversation.messages, lambda message: message.role == "tool"):
        if are_results:
            messages.append(_results_as_user_message(list(group)))
        else:
            messages += map(_with_calls_as_text, group)
    return _with_instructions(replace(conversation, messages=tuple(messages)), _HERMES_INSTRUCTIONS)


def with_tools_described(conversation: Conversation, sample_call: str) -> Conversation:
    """Returns a conversation whose text holds the tools, for a template that writes only their calls and results."""
    return _with_instructions(conversation, f"To call one, reply in this form:\n{sample_call}")


def _results_as_user_message(results: Sequence[Message]) -> Message:
    """Wraps each result in tags, together with any media that it has."""
    parts: list[Mapping[str, Any]] = []
    if any(result.parts for result in results):
        for result in results:
            opening = "\n<tool_response>\n" if parts else "<tool_response>\n"
            parts += [text_as_part(opening), *as_parts(result), text_as_part("\n</tool_response>")]
    text = "\n".join(f"<tool_response>\n{result.content}\n</tool_response>" for result in results)
    return Message("user", text, parts=tuple(parts))


def _with_calls_as_text(message: Message) -> Message:
    if not message.tool_calls:
        return message
    calls = [_to_json({"name": call.name, "arguments": call.arguments}) for call in message.tool_calls]
    calls_text = "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in calls)
    content = f"{message.content}\n{calls_text}" if message.content else calls_text
    parts = (*message.parts, text_as_part(calls_text)) if message.parts else ()
    return replace(message, content=content, parts=parts, tool_calls=())


def _with_instructions(conversation: Conversation, how_to_call: str) -> Conversation:
    """Describes the tools at the end of the system message, or in a new one if there is none that is only text."""
    if not conversation.tools:
        return conversation
    definitions = "\n".join(_to_json(tool.definition) for tool in conversation.tools)
    instructions = _TOOL_LIST.format(definitions=definitions) + how_to_call
    first, *rest = conversation.messages
    if first.is_instruction and not first.parts:
        messages = (replace(first, content=f"{first.content}\n\n{instructions}"), *rest)
    else:
        messages = (Message("system", instructions), first, *rest)
    return replace(conversation, messages=messages, tools=())


def _to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
