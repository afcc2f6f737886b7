"""Finds where a conversation's cache breakpoints lie in its rendered prompt."""

from collections.abc import Callable

from preheat.chat import Conversation
from preheat.text.overlap import common_prefix_length
from preheat.text.source_map import SourceMap

_MIN_SEARCHED_CHARACTERS = 32  # the template itself might write a shorter text
_MAX_SEARCHES = 8  # each reads the whole prompt, and a client may mark every part


def breakpoint_offsets(
    conversation: Conversation, rendered: str, render: Callable[[Conversation], str]
) -> list[tuple[int, float]]:
    """Returns the offset in `rendered` and the TTL of each breakpoint, in the prompt's order.

    Agents put theirs after texts that occur only once. Any other takes a second rendering, with a source map.
    """
    count = sum(source.ttl is not None for source in conversation.sources)
    if not count:
        return []
    if count <= _MAX_SEARCHES and len(found := _after_unique_texts(conversation, rendered)) == count:
        return found
    source_map = SourceMap(conversation)
    spans = source_map.spans(render(source_map.conversation), rendered, only_breakpoints=True)
    return [(span.end, span.source.ttl) for span in spans if span.source.ttl is not None]


def _after_unique_texts(conversation: Conversation, rendered: str) -> list[tuple[int, float]]:
    return sorted(
        (end, part.source.ttl)
        for message in conversation.messages
        for part in message.text_parts
        if part.source.ttl is not None
        if (end := _end_of_unique_text(message.content[part.start : part.end], conversation, rendered))
    )


def _end_of_unique_text(text: str, conversation: Conversation, rendered: str) -> int | None:
    """Returns where a part's text ends in the prompt, if it stands exactly once both there and in the messages."""
    stripped = text.strip()
    if len(stripped) < _MIN_SEARCHED_CHARACTERS:
        return None
    start = rendered.find(stripped)
    if start < 0 or rendered.find(stripped, start + 1) >= 0:
        return None
    if sum(stripped in message.content for message in conversation.messages) > 1:
        return None
    end = start + len(stripped)
    trailing_space = text[len(text.rstrip()) :]  # the template may have trimmed it
    return end + common_prefix_length(trailing_space, rendered[end : end + len(trailing_space)])
