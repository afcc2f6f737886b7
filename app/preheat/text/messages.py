"""Joins messages without losing track of which field of the request each piece of their text came from."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any

from preheat.chat import Conversation, Message, TextPart

PARAGRAPH_BREAK = "\n\n"


def count_leading_instructions(messages: Sequence[Message]) -> int:
    """Counts the system and developer messages with which a conversation starts. They make up its system text."""
    return sum(1 for _ in takewhile(lambda message: message.is_instruction, messages))


def with_messages(conversation: Conversation, messages: tuple[Message, ...]) -> Conversation:
    """Returns the conversation with these messages. Most often they are its own, and it need not be copied."""
    return conversation if messages == conversation.messages else replace(conversation, messages=messages)


def join_messages(messages: Sequence[Message], separator: str = PARAGRAPH_BREAK) -> Message:
    """Returns one message with the text, media, reasoning and tool calls of all, and the other fields of the first."""
    if len(messages) == 1:
        return messages[0]
    texts: list[str] = []
    text_parts: list[TextPart] = []
    joined_length = 0
    for message in messages:
        start = joined_length
        if message.content:
            if texts:
                start += len(separator)
            texts.append(message.content)
            joined_length = start + len(message.content)
        text_parts += (TextPart(start + part.start, start + part.end, part.source) for part in message.text_parts)
    has_media = any(message.parts for message in messages)
    return replace(  # this keeps the first's class too, which may say how a template wants the fields
        messages[0],
        content=separator.join(texts),
        text_parts=tuple(text_parts),
        parts=tuple(part for message in messages for part in as_parts(message)) if has_media else (),
        reasoning=separator.join(message.reasoning for message in messages if message.reasoning) or None,
        tool_calls=tuple(call for message in messages for call in message.tool_calls),
    )


def as_parts(message: Message) -> Sequence[Mapping[str, Any]]:
    """Returns a message's content as OpenAI's parts, whether or not it has media."""
    if message.parts or not message.content:
        return message.parts
    return [text_as_part(message.content)]


def text_as_part(text: str) -> Mapping[str, Any]:
    return {"type": "text", "text": text}
