import json
import random

import pytest

from preheat.text.parser import ReplyParser
from preheat.text.tool_format import ToolFormat
from tests.support.replies import Call, Parsed, detection_of, read, ways_to_cut
from tests.support.tools import FORMATS, MARKERS, template

# These arguments hold brackets, markers and escapes inside a string, none of which may end the call.
TRICKY_ARGUMENTS = json.dumps({"text": 'a "}]" </tool_call> [TOOL_CALLS] \\', "deep": [{"é": []}]}, ensure_ascii=False)
TRICKY_CALL = Call("f", TRICKY_ARGUMENTS)
EMPTY_CALL = Call("g", "{}")
UNKNOWN_CALL = Call("unknown", "{}")


def as_json(call, arguments_key="arguments"):
    return f'{{"name": "{call.name}", "{arguments_key}": {call.arguments}}}'


def as_hermes(call):
    return f"<tool_call>\n{as_json(call)}\n</tool_call>"


def as_llama3(call):
    return as_json(call, "parameters")


# Each case has the name of a format, a reply, and what the parser must make of the reply.
CASES = {
    "plain text": ("hermes", "Just text, 1 < 2. ", Parsed(text="Just text, 1 < 2. ")),
    "text and then two calls": (
        "hermes",
        f"Let me see.\n{as_hermes(TRICKY_CALL)}\n{as_hermes(EMPTY_CALL)}",
        Parsed(text="Let me see.", calls=(TRICKY_CALL, EMPTY_CALL)),
    ),
    "a call inside reasoning": (
        "hermes",
        f"<think>\nHm, {as_hermes(EMPTY_CALL)}\n</think>\n\n{as_hermes(TRICKY_CALL)}",
        Parsed(reasoning=f"Hm, {as_hermes(EMPTY_CALL)}", calls=(TRICKY_CALL,)),
    ),
    "unclosed reasoning": ("hermes", "<think>never closed", Parsed(reasoning="never closed")),
    "a reasoning marker inside text": ("hermes", "I <think> so", Parsed(text="I <think> so")),
    "arguments before the name": (
        "hermes",
        '<tool_call>{"arguments": {"a": 1}, "name": "f"}</tool_call>',
        Parsed(calls=(Call("f", '{"a": 1}'),)),
    ),
    "no arguments": ("hermes", '<tool_call>{"name": "g"}</tool_call>', Parsed(calls=(EMPTY_CALL,))),
    "arguments in a string": (
        "hermes",
        '<tool_call>{"name": "f", "arguments": "{\\"a\\": 1}"}</tool_call>',
        Parsed(calls=(Call("f", '{"a": 1}'),)),
    ),
    "an unknown tool": ("hermes", f"a {as_hermes(UNKNOWN_CALL)}", Parsed(text=f"a {as_hermes(UNKNOWN_CALL)}")),
    "an opener with no call": ("hermes", "<tool_call> is a tag", Parsed(text="<tool_call> is a tag")),
    "a call that is cut off": (
        "hermes",
        '<tool_call>\n{"name": "f", "arguments": {"cut',
        Parsed(calls=(Call("f", '{"cut'),)),
    ),
    "a call with no opener": ("llama3", as_llama3(TRICKY_CALL), Parsed(calls=(TRICKY_CALL,))),
    "two calls and a semicolon": (
        "llama3",
        f"<|python_tag|>{as_llama3(TRICKY_CALL)}; {as_llama3(EMPTY_CALL)}",
        Parsed(calls=(TRICKY_CALL, EMPTY_CALL)),
    ),
    "a type before the name": (
        "llama3",
        '{"type": "function", "name": "g", "parameters": {}}',
        Parsed(calls=(EMPTY_CALL,)),
    ),
    "JSON that is no call": ("llama3", '{"name": "Oslo", "size": 1}', Parsed(text='{"name": "Oslo", "size": 1}')),
    "a list of calls": (
        "mistral",
        f"[TOOL_CALLS] [{as_json(TRICKY_CALL)}, {as_json(EMPTY_CALL)}]",
        Parsed(calls=(TRICKY_CALL, EMPTY_CALL)),
    ),
    "an id after the arguments": (
        "mistral",
        'So [TOOL_CALLS][{"name": "g", "arguments": {}, "id": "a1b2c3d4e"}]',
        Parsed(text="So", calls=(EMPTY_CALL,)),
    ),
    "half an opener at the end": ("mistral", "[1, 2] [TOOL", Parsed(text="[1, 2] [TOOL")),
    "names outside the JSON, where the template has a list": (
        "mistral",
        "[TOOL_CALLS]g[ARGS]{}",
        Parsed(calls=(EMPTY_CALL,)),
    ),
    "a list, where the template has names outside the JSON": (
        "mistral-args",
        f"[TOOL_CALLS][{as_json(EMPTY_CALL)}, {as_json(EMPTY_CALL)}]",
        Parsed(calls=(EMPTY_CALL, EMPTY_CALL)),
    ),
    "names outside the JSON": (
        "mistral-args",
        f"[TOOL_CALLS]f[ARGS]{TRICKY_ARGUMENTS}[TOOL_CALLS]g[CALL_ID]a1b2c3d4e[ARGS]{{}}",
        Parsed(calls=(TRICKY_CALL, EMPTY_CALL)),
    ),
}


def parse(format_name, pieces, tools=("f", "g"), **options):
    tool_format = detection_of(template(format_name)).tool_format
    return read(ReplyParser(tool_format, 0, {name: {} for name in tools}, **options), pieces)


@pytest.mark.parametrize(("format_name", "reply", "expected"), CASES.values(), ids=CASES)
def test_a_reply_is_read_the_same_however_it_is_cut(format_name, reply, expected):
    for pieces in ways_to_cut(reply, random.Random(0)):
        assert parse(format_name, pieces) == expected


@pytest.mark.parametrize("format_name", FORMATS)
def test_a_random_mix_of_markers_and_json_is_read_the_same_whole_or_by_character(format_name):
    rng = random.Random(format_name)
    punctuation = '{}[]",:; \n\\f'
    fragments = [
        *MARKERS,
        *punctuation,
        as_json(EMPTY_CALL),
        as_llama3(EMPTY_CALL),
        '{"name": "f", ',
        '"arguments": ',
        "g",
        "{}",
    ]
    replies_with_calls = 0
    for _ in range(1500):
        reply = "".join(rng.choices(fragments, k=rng.randrange(12)))
        options = {name: rng.random() < 0.3 for name in ("starts_in_reasoning", "allows_bare_calls", "is_json")}
        parsed_whole = parse(format_name, [reply], **options)
        assert parse(format_name, list(reply), **options) == parsed_whole, reply
        if parsed_whole.calls:
            replies_with_calls += 1
    assert replies_with_calls > 10


def test_arguments_are_passed_on_before_the_call_ends():
    deltas = ReplyParser(ToolFormat(), 0, {"f": {}}).push('<tool_call>{"name": "f", "arguments": {"a": "b')
    assert (deltas[0].name, deltas[1].text) == ("f", '{"a": "b')


def test_without_parallel_calls_only_the_first_call_is_given():
    pieces = [as_hermes(TRICKY_CALL), as_hermes(EMPTY_CALL)]
    assert parse("hermes", pieces, parallel=False) == Parsed(calls=(TRICKY_CALL,))


def test_without_tools_a_call_is_text():
    reply = as_hermes(TRICKY_CALL)
    assert parse("hermes", [reply], tools=()) == Parsed(text=reply)


def test_a_reply_starts_in_its_reasoning_if_the_prompt_opened_that():
    assert parse("hermes", ["Hm.\n</think>\n\nYes."], starts_in_reasoning=True) == Parsed(reasoning="Hm.", text="Yes.")
