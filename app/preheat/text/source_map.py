"""Finds where each part of a request lands in its prompt.

A template is a program, so this asks it: the conversation is rendered again, with a mark at the start of each part.
"""

import re
import secrets
from dataclasses import dataclass, replace

from preheat.chat import Conversation, Message, Source
from preheat.text.overlap import shared_start
from preheat.text.scanner import Scanner

_SECRET = secrets.token_hex(8)
_MARK = re.compile(rf"{_SECRET}m(\d+)x")
_RECOGNIZED_BY = 32  # characters


@dataclass(frozen=True)
class PromptSpan:
    start: int
    end: int
    source: Source
    skipped: int | None
    """For a text: its characters before `start`. Tools and calls are JSON of the template's own making."""

    def character(self, offset: int) -> int | None:
        is_inside = self.skipped is not None and self.start <= offset <= self.end
        return (self.skipped or 0) + offset - self.start if is_inside else None


class SourceMap:
    def __init__(self, conversation: Conversation) -> None:
        self._parts: list[tuple[Source, str, int | None]] = []
        tools = tuple(replace(tool, name=self._mark(tool.source, tool.name) + tool.name) for tool in conversation.tools)
        self.conversation = replace(conversation, messages=tuple(map(self._marked, conversation.messages)), tools=tools)

    def places(self, marked: str, prompt: str) -> list[PromptSpan]:
        """In the prompt's order. `marked` is what became of our conversation, as `prompt` is of the plain one."""
        places: list[PromptSpan] = []
        shift = 0
        for mark in _MARK.finditer(marked):
            source, text, skipped = self._parts[int(mark[1])]
            start, head = mark.start() - shift, text[:_RECOGNIZED_BY].rstrip()
            if not prompt.startswith(head, start):  # a mark has changed what the template does
                found = prompt.find(head, places[-1].end if places else 0)
                start = start if found < 0 else found
            shift = mark.end() - start
            end = start + shared_start(text, prompt[start : start + len(text)])
            places.append(PromptSpan(start, end if skipped is not None else _end_of_json(prompt, end), source, skipped))
        return places

    def _marked(self, message: Message) -> Message:
        pieces, done = [], 0
        for section in message.sections:
            text = message.content[section.start : section.end]
            skipped = len(text) - len(text.lstrip())  # templates may trim it, but not after a mark
            if text[skipped:] or section.source.ttl is not None:
                pieces += [message.content[done : section.start + skipped]]
                pieces += [self._mark(section.source, text[skipped:], skipped)]
                done = section.start + skipped
        calls = tuple(replace(call, name=self._mark(call.source, call.name) + call.name) for call in message.tool_calls)
        return replace(message, content="".join(pieces) + message.content[done:], tool_calls=calls)

    def _mark(self, source: Source, text: str, skipped: int | None = None) -> str:
        self._parts.append((source, text, skipped))
        return f"{_SECRET}m{len(self._parts) - 1}x"


def _end_of_json(prompt: str, name_end: int) -> int:
    """Of the object that a name is in, or else of the one that follows it."""
    scanner = Scanner()
    scanner.text, scanner.ended = prompt, True
    is_inside = prompt.startswith('"', name_end)
    scanner.at = name_end + 1 if is_inside else prompt.find("{", name_end)
    if scanner.at < 0:
        return name_end
    list(scanner.brackets(len, depth=int(is_inside)))
    list(scanner.accept("}"))  # a tool's function is wrapped in one more
    return scanner.at
