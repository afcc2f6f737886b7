import json
import random

import pytest

from preheat.events import ArgumentsDelta, ReasoningDelta, ToolCallStarted
from preheat.text.parser import ReplyParser
from preheat.text.tool_format import ToolFormat
from tests.support.tools import FORMATS, MARKERS

TRICKY = json.dumps({"text": 'a "}]" </tool_call> [TOOL_CALLS] \\', "deep": [{"é": []}]}, ensure_ascii=False)
F, G = ("f", TRICKY), ("g", "{}")


def call(name, arguments, key="arguments"):
    return f'{{"name": "{name}", "{key}": {arguments}}}'


def tagged(*parts):
    return f"<tool_call>\n{call(*parts)}\n</tool_call>"


# The format and the reply; then its reasoning, text and calls.
CASES = [
    ("hermes", "Just text, 1 < 2. ", "", "Just text, 1 < 2. ", []),
    ("hermes", f"Let me see.\n{tagged(*F)}\n{tagged(*G)}", "", "Let me see.", [F, G]),
    ("hermes", f"<think>\nHm, {tagged(*G)}\n</think>\n\n{tagged(*F)}", f"Hm, {tagged(*G)}", "", [F]),
    ("hermes", "<think>never closed", "never closed", "", []),
    ("hermes", "I <think> so", "", "I <think> so", []),
    ("hermes", '<tool_call>{"arguments": {"a": 1}, "name": "f"}</tool_call>', "", "", [("f", '{"a": 1}')]),
    ("hermes", '<tool_call>{"name": "g"}</tool_call>', "", "", [G]),
    ("hermes", '<tool_call>{"name": "f", "arguments": "{\\"a\\": 1}"}</tool_call>', "", "", [("f", '{"a": 1}')]),
    ("hermes", f"a {tagged('unknown', '{}')}", "", f"a {tagged('unknown', '{}')}", []),
    ("hermes", "<tool_call> is a tag", "", "<tool_call> is a tag", []),
    ("hermes", '<tool_call>\n{"name": "f", "arguments": {"cut', "", "", [("f", '{"cut')]),
    ("llama3", call(*F, "parameters"), "", "", [F]),
    ("llama3", f"<|python_tag|>{call(*F, 'parameters')}; {call(*G, 'parameters')}", "", "", [F, G]),
    ("llama3", '{"type": "function", "name": "g", "parameters": {}}', "", "", [G]),
    ("llama3", '{"name": "Oslo", "size": 1}', "", '{"name": "Oslo", "size": 1}', []),
    ("mistral", f"[TOOL_CALLS] [{call(*F)}, {call(*G)}]", "", "", [F, G]),
    ("mistral", 'So [TOOL_CALLS][{"name": "g", "arguments": {}, "id": "a1b2c3d4e"}]', "", "So", [G]),
    ("mistral", "[1, 2] [TOOL", "", "[1, 2] [TOOL", []),
    ("mistral-args", f"[TOOL_CALLS]f[ARGS]{TRICKY}[TOOL_CALLS]g[CALL_ID]a1b2c3d4e[ARGS]{{}}", "", "", [F, G]),
]


def parse(format_, pieces, tools=("f", "g"), **options):
    parser = ReplyParser(ToolFormat(format_, True, ("<think>", "</think>")), 0, tools, **options)
    reasoning, text, calls = "", "", []
    for delta in [delta for piece in pieces for delta in parser.push(piece)] + parser.push("", is_last=True):
        if isinstance(delta, ToolCallStarted):
            assert delta.index == len(calls)
            calls.append((delta.name, ""))
        elif isinstance(delta, ArgumentsDelta):
            calls[delta.index] = (calls[delta.index][0], calls[delta.index][1] + delta.text)
        elif isinstance(delta, ReasoningDelta):
            reasoning += delta.text
        else:
            text += delta.text
    return reasoning, text, calls


def cuts(text, chance):
    yield list(text)
    for at in range(len(text) + 1):
        yield [text[:at], text[at:]]
    for _ in range(20):
        ends = sorted(chance.choices(range(len(text) + 1), k=6))
        yield [text[start:end] for start, end in zip([0, *ends], [*ends, None], strict=True)]


@pytest.mark.parametrize(("format_", "reply", "reasoning", "text", "calls"), CASES, ids=range(len(CASES)))
def test_a_reply_is_read_the_same_however_it_is_cut(format_, reply, reasoning, text, calls):
    for pieces in cuts(reply, random.Random(0)):
        assert parse(format_, pieces) == (reasoning, text, calls)


@pytest.mark.parametrize("format_", FORMATS)
def test_so_is_any_jumble_of_its_parts(format_):
    chance = random.Random(format_)
    parts = [
        *MARKERS,
        *'{}[]",:; \n\\f',
        call(*G),
        call(*G, "parameters"),
        '{"name": "f", ',
        '"arguments": ',
        "g",
        "{}",
    ]
    with_calls = 0
    for _ in range(1500):
        reply = "".join(chance.choices(parts, k=chance.randrange(12)))
        options = {name: chance.random() < 0.3 for name in ("thinking", "bare", "is_json")}
        whole = parse(format_, [reply], **options)
        assert parse(format_, reply, **options) == whole, reply
        with_calls += bool(whole[2])
    assert with_calls > 10


def test_arguments_are_passed_on_before_the_call_ends():
    deltas = ReplyParser(ToolFormat(), 0, ["f"]).push('<tool_call>{"name": "f", "arguments": {"a": "b')
    assert (deltas[0].name, deltas[1].text) == ("f", '{"a": "b')


def test_without_parallel_calls_only_the_first_is_given():
    assert parse("hermes", [tagged(*F), tagged(*G)], parallel=False) == ("", "", [F])


def test_without_tools_a_call_is_text():
    assert parse("hermes", [tagged(*F)], tools=()) == ("", tagged(*F), [])


def test_a_prompt_can_have_opened_the_reasoning():
    assert parse("hermes", ["Hm.\n</think>\n\nYes."], thinking=True) == ("Hm.", "Yes.", [])
