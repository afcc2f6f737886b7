"""A chat template may know nothing of tools. This module then writes them into the messages, in the Hermes format."""

import json
from dataclasses import replace
from itertools import groupby

from preheat.chat import Conversation, Message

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
            results = (f"<tool_response>\n{message.content}\n</tool_response>" for message in group)
            messages.append(Message("user", "\n".join(results)))
        else:
            messages += map(_with_calls_as_text, group)
    return _with_instructions(replace(conversation, messages=tuple(messages)), _HERMES_INSTRUCTIONS)


def with_tools_described(conversation: Conversation, sample_call: str) -> Conversation:
    """Returns a conversation whose text holds the tools, for a template that writes only their calls and results."""
    return _with_instructions(conversation, f"To call one, reply in this form:\n{sample_call}")


def _with_calls_as_text(message: Message) -> Message:
    if not message.tool_calls:
        return message
    texts = [message.content] if message.content else []
    for call in message.tool_calls:
        call_json = _to_json({"name": call.name, "arguments": call.arguments})
        texts.append(f"<tool_call>\n{call_json}\n</tool_call>")
    return replace(message, content="\n".join(texts), tool_calls=())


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
