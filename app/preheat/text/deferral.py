"""Moves the lines of a system text that change from prompt to prompt into the first user message.

What is left of the system text, and the tools after it, are then the same in every prompt, and so they hit. The result
depends only on the system text and the first user message, and so it is the same in each turn of a conversation.
"""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice

from preheat.chat import Conversation, Message, Source, TextPart
from preheat.text.line_patterns import matching_lines
from preheat.text.messages import count_leading_instructions, join_messages
from preheat.utils.patterns import spans_lines

MAX_DEFERRED_LINES = 1000
"""This many lines of one request move, and any further ones stay where they are."""
_MAX_MATCHES_ACROSS_LINES = 64  # the search for each may have to read all the rest of the text

Range = tuple[int, int]


@dataclass
class LineSplitter:
    """Splits each text of one request's system text into what stays and what moves."""

    patterns: Sequence[str]
    moved_lines: int = 0
    has_left_lines: bool = False
    """This is True once a matching line has had to stay, since too many have moved."""

    def split(self, text: str) -> tuple[list[Range], list[Range]]:
        """Returns the ranges that stay, which are to be joined as they are, and the lines that move."""
        lines = matching_lines(text, self.patterns)
        limit = _MAX_MATCHES_ACROSS_LINES if any(map(spans_lines, self.patterns)) else MAX_DEFERRED_LINES
        moved = list(islice(lines, limit - self.moved_lines))
        self.moved_lines += len(moved)
        self.has_left_lines |= next(lines, None) is not None
        kept = []
        position = 0
        for start, end in moved:
            kept.append((position, start))
            position = min(end + (2 if text.startswith("\r\n", end) else 1), len(text))
        kept.append((position, len(text)))
        kept = [(start, end) for start, end in kept if end > start]
        if kept and moved and moved[-1][1] == len(text):  # the last line has moved, so the one before it ends the text
            start, end = kept.pop()
            kept.append((start, start + len(text[start:end].removesuffix("\n").removesuffix("\r"))))
        return kept, moved


def defer_lines(conversation: Conversation, splitter: LineSplitter) -> Conversation:
    """Returns the conversation with the matching lines of its system text at the start of its first user message."""
    messages = list(conversation.messages)
    first_user = next((index for index, message in enumerate(messages) if message.role == "user"), None)
    if first_user is None:
        return conversation
    lines: list[Message] = []
    for index in range(count_leading_instructions(messages)):
        instruction = messages[index]
        if instruction.parts:  # its text is also spread over its parts, between the media
            continue
        kept, moved = splitter.split(instruction.content)
        if moved:
            lines += (_excerpt(instruction, [line]) for line in moved)
            messages[index] = _with_breakpoints_of(instruction, _excerpt(instruction, kept))
    if not lines:
        return conversation
    user = messages[first_user]
    messages[first_user] = replace(join_messages([join_messages(lines, "\n"), user]), role="user", name=user.name)
    return replace(conversation, messages=tuple(messages))


def _excerpt(message: Message, ranges: Sequence[Range]) -> Message:
    """Returns the message with only these ranges of its text, each piece of which still knows where it came from."""
    parts = message.text_parts
    pieces: list[TextPart] = []
    length = 0  # of the excerpt before the range
    for start, end in ranges:
        index = bisect_right(parts, start, key=lambda part: part.end)
        while index < len(parts) and parts[index].start < end:
            part = parts[index]
            first, last = max(start, part.start), min(end, part.end)
            source = Source(part.source.json_path, offset=part.source.offset + first - part.start)
            pieces.append(TextPart(length + first - start, length + last - start, source))
            index += 1
        length += end - start
    content = "".join(message.content[start:end] for start, end in ranges)
    return replace(message, content=content, text_parts=tuple(pieces))


def _with_breakpoints_of(original: Message, excerpt: Message) -> Message:
    """Puts each of a message's cache breakpoints after the last piece that is left of the text before it."""
    order = {part.source.json_path: index for index, part in enumerate(original.text_parts)}
    pieces = list(excerpt.text_parts)
    for index, part in enumerate(original.text_parts):
        if part.source.ttl is not None:
            last = bisect_right(pieces, index, key=lambda piece: order[piece.source.json_path]) - 1
            if last >= 0:
                pieces[last] = replace(pieces[last], source=replace(pieces[last].source, ttl=part.source.ttl))
    return replace(excerpt, text_parts=tuple(pieces))
