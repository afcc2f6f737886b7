"""Detects formats and parses replies in this process, and joins a parser's deltas as a client would."""

import json
from functools import cache
from typing import NamedTuple

from preheat.errors import InvalidRequest
from preheat.events import ArgumentsDelta, ReasoningDelta, ToolCallStarted
from preheat.text.detection import detect
from preheat.text.template import ChatTemplate
from tests.support.spellings import SPECIAL_TOKENS


class Call(NamedTuple):
    name: str
    arguments: str


class Parsed(NamedTuple):
    """This is what a client has of a reply, once it has joined the deltas."""

    reasoning: str = ""
    text: str = ""
    calls: tuple[Call, ...] = ()

    def loaded_calls(self):
        return tuple((call.name, json.loads(call.arguments)) for call in self.calls)


@cache
def renderer(source):
    """Returns a function that renders a conversation with this template, and gives "" if that refuses it."""
    template = ChatTemplate(source, SPECIAL_TOKENS)

    def render(conversation):
        try:
            return template.render(template.variables(conversation))
        except InvalidRequest:
            return ""

    return render


@cache
def detection_of(source):
    return detect(source, renderer(source))


def read(parser, pieces, last=""):
    """Pushes a reply into a parser piece by piece."""
    deltas = []
    for piece in pieces:
        deltas += parser.push(piece)
    deltas += parser.push(last, is_last=True)

    reasoning, text, calls = [], [], []
    for delta in deltas:
        if isinstance(delta, ToolCallStarted):
            assert delta.index == len(calls)
            calls.append((delta.name, []))
        elif isinstance(delta, ArgumentsDelta):
            calls[delta.index][1].append(delta.text)
        else:
            (reasoning if isinstance(delta, ReasoningDelta) else text).append(delta.text)
    return Parsed("".join(reasoning), "".join(text), tuple(Call(name, "".join(parts)) for name, parts in calls))


def ways_to_cut(text, rng):
    """Yields the text as lists of pieces: one for each character, two at every position, and seven at random."""
    yield list(text)
    for position in range(len(text) + 1):
        yield [text[:position], text[position:]]
    for _ in range(20):
        cuts = sorted(rng.choices(range(len(text) + 1), k=6))
        yield [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
