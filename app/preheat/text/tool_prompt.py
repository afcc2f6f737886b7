"""A chat template may know nothing of tools. This module then writes them into the messages, in the Hermes format."""

import json
from dataclasses import replace
from itertools import groupby

from preheat.chat import Conversation, Message, Tool

_INSTRUCTIONS = """You can call these tools:
<tools>
{definitions}
</tools>
To call one, reply with this, and its result will follow in <tool_response> tags:
<tool_call>
{{"name": "<the tool's name>", "arguments": <a JSON object>}}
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
    if conversation.tools:
        messages = _with_instructions(messages, conversation.tools)
    return replace(conversation, messages=tuple(messages), tools=())


def _with_calls_as_text(message: Message) -> Message:
    if not message.tool_calls:
        return message
    texts = [message.content] if message.content else []
    for call in message.tool_calls:
        call_json = _to_json({"name": call.name, "arguments": call.arguments})
        texts.append(f"<tool_call>\n{call_json}\n</tool_call>")
    return replace(message, content="\n".join(texts), tool_calls=())


def _with_instructions(messages: list[Message], tools: tuple[Tool, ...]) -> list[Message]:
    """Describes the tools at the end of the system message, or in a new one if there is none that is only text."""
    instructions = _INSTRUCTIONS.format(definitions="\n".join(_to_json(tool.definition) for tool in tools))
    first, *rest = messages
    if first.role in ("system", "developer") and not first.parts:
        return [replace(first, content=f"{first.content}\n\n{instructions}"), *rest]
    return [Message("system", instructions), *messages]


def _to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
