"""A source map says where each part of a request lands in its prompt, for cache breakpoints and miss reports.

A chat template is a program, so the only way to know is to run it. The conversation is rendered a second time, with a
secret mark at the start of each part, and the marks' positions are carried over to the real prompt.
"""

import json
import re
import secrets
from dataclasses import dataclass, replace

from preheat.chat import Conversation, Message, Source, Tool, ToolCall
from preheat.text.overlap import common_prefix_length
from preheat.text.part_end import end_of_part

_SECRET = secrets.token_hex(8)
_MARK = re.compile(rf"{_SECRET}m(\d+)x")
_HEAD_CHARACTERS = 32
"""A part is recognized in the prompt by this many of its first characters."""


@dataclass(frozen=True)
class PromptSpan:
    """The prompt's characters from `start` to `end` came from one part of the request."""

    start: int
    end: int
    source: Source
    skipped: int | None
    """A text has this many characters of white space before `start`.

    It is None for a tool or a call, which the template writes in its own way.
    """
    first_escape: int | None = None
    """If the template has escaped the text, the prompt's characters no longer count the text's from here on."""

    def character(self, offset: int) -> int | None:
        """Converts an offset in the prompt to one in the request's text. Returns None if it lies in no such text."""
        if self.skipped is None or not self.start <= offset <= (self.first_escape or self.end):
            return None
        return self.skipped + offset - self.start


@dataclass(frozen=True)
class _MarkedPart:
    source: Source
    text: str
    """This follows the mark: a message's text, or the name of a tool."""
    skipped: int | None
    """See `PromptSpan.skipped`."""
    data: object = None
    """This JSON value is what the template writes after the name of a tool or a call."""


class SourceMap:
    """The caller renders `conversation`, which has the marks, and gives the result to `spans`."""

    def __init__(self, conversation: Conversation) -> None:
        self._parts: list[_MarkedPart] = []
        tools = tuple(replace(tool, name=self._marked_name(tool)) for tool in conversation.tools)
        messages = tuple(self._marked_message(message) for message in conversation.messages)
        self.conversation = replace(conversation, messages=messages, tools=tools)

    def spans(self, marked: str, prompt: str, *, only_breakpoints: bool = False) -> list[PromptSpan]:
        """Returns each part's span in `prompt`, in the prompt's order.

        `marked` is the rendering of the marked conversation, and `prompt` is the rendering of the original one.
        With `only_breakpoints`, the parts that have no cache breakpoint are left out, which is quicker.
        """
        found: list[tuple[PromptSpan, _MarkedPart]] = []
        shift = 0  # a position in `marked` is this far ahead of the same one in `prompt`
        for mark in _MARK.finditer(marked):
            part = self._parts[int(mark[1])]
            previous_end = found[-1][0].end if found else 0
            start = _find_start(prompt, part.text, mark.start() - shift, previous_end)
            shift = mark.end() - start
            end = start + common_prefix_length(part.text, prompt[start : start + len(part.text)])
            span = PromptSpan(start, end, part.source, part.skipped)
            if end - start < len(part.text):  # the template may have written the text as a JSON string
                escaped = json.dumps(part.text.rstrip(), ensure_ascii=False)[1:-1]
                if prompt.startswith(escaped, start):
                    span = replace(span, end=start + len(escaped), first_escape=end)
            found.append((span, part))

        # So far, the span of a tool or a call has only its name. It goes on, at most to where the next span starts.
        limits = [*(span.start for span, _ in found[1:]), len(prompt)]
        return [
            span if part.skipped is not None else replace(span, end=end_of_part(prompt, span.end, limit, part.data))
            for (span, part), limit in zip(found, limits, strict=False)
            if part.source.ttl is not None or not only_breakpoints
        ]

    def _marked_message(self, message: Message) -> Message:
        pieces: list[str] = []
        copied = 0
        for text_part in message.text_parts:
            text = message.content[text_part.start : text_part.end]
            # The mark goes after any leading white space, which a template could not trim from behind a mark.
            stripped = text.lstrip()
            skipped = len(text) - len(stripped)
            has_breakpoint = text_part.source.ttl is not None
            if stripped or has_breakpoint:
                mark_position = text_part.start + skipped
                pieces.append(message.content[copied:mark_position])
                pieces.append(self._new_mark(_MarkedPart(text_part.source, stripped, skipped)))
                copied = mark_position
        pieces.append(message.content[copied:])
        calls = tuple(replace(call, name=self._marked_name(call)) for call in message.tool_calls)
        return replace(message, content="".join(pieces), tool_calls=calls)

    def _marked_name(self, part: Tool | ToolCall) -> str:
        data = [part.description, part.parameters] if isinstance(part, Tool) else part.arguments
        return self._new_mark(_MarkedPart(part.source, part.name, None, data)) + part.name

    def _new_mark(self, part: _MarkedPart) -> str:
        self._parts.append(part)
        return f"{_SECRET}m{len(self._parts) - 1}x"


def _find_start(prompt: str, text: str, expected_start: int, previous_end: int) -> int:
    """Returns where a part's text starts. That is where it is expected, unless a mark changed what the template did."""
    head = text[:_HEAD_CHARACTERS].rstrip()
    if prompt.startswith(head, expected_start):
        return expected_start
    found = prompt.find(head, previous_end)
    return expected_start if found < 0 else found
