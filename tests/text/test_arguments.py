"""Tests the syntaxes of arguments that are not JSON: how their values are typed, and what their grammars allow."""

import random
from dataclasses import replace
from functools import cache

import jsonschema
import numpy as np
import pytest

from preheat.chat import OutputConstraint, Tool
from preheat.errors import InvalidRequest
from preheat.frontend.text_model import read_text_model
from preheat.text.detokenizer import Detokenizer
from preheat.text.grammar import Constraint
from preheat.text.parser import ReplyParser
from preheat.text.scanner import Scanner
from tests.support.models import TINY_END
from tests.support.replies import detection_of, read, ways_to_cut
from tests.support.spellings import TOOLS, Speller
from tests.support.templates import FAMILIES, makers_template, makers_templates
from tests.support.tools import PLACE, model_with_template

STRING = {"type": "string"}
OPTIONAL_STRING = {"anyOf": [STRING, {"type": "null"}]}
DEFINITIONS = {"count": {"type": "integer"}, "name": STRING, "loop": {"$ref": "#/$defs/loop"}}

TAGGED_VALUES = [
    (STRING, "123", "123"),
    (STRING, "true", "true"),
    (STRING, '"quoted"', '"quoted"'),
    (STRING, '{"a": 1}', '{"a": 1}'),
    (STRING, "", ""),
    (STRING, "\n\n  indented \r\n\\n\n", "\n\n  indented \r\n\\n\n"),
    (STRING, "ends with\n</parameter> and goes on", "ends with\n</parameter> and goes on"),
    ({"type": "integer"}, "123", 123),
    ({"type": "integer"}, "many", "many"),
    ({"type": "number"}, "-1.5e3", -1500.0),
    ({"type": "number"}, "1e999", "1e999"),
    ({"type": "boolean"}, "False", False),
    ({"type": "array"}, "['a', True, {'b': None}]", ["a", True, {"b": None}]),
    ({"type": "object"}, '{"a": "\\ud83d\\ude00 </parameter>"}', {"a": "😀 </parameter>"}),
    (OPTIONAL_STRING, "None", None),
    (OPTIONAL_STRING, "123", "123"),
    (OPTIONAL_STRING, "[1] " * 30, "[1] " * 30),
    ({"type": "string", "nullable": True}, "null", None),
    ({"type": ["integer", "string"]}, "7", 7),
    ({"type": ["array", "string"]}, "[not a list", "[not a list"),
    ({"enum": ["1", "2"]}, "1", "1"),
    ({"$ref": "#/$defs/count"}, "7", 7),
    ({"allOf": [{"$ref": "#/$defs/name"}]}, "7", "7"),
    ({"$ref": "#/$defs/loop"}, "7", 7),
    ({"type": 5, "anyOf": "no"}, "seven", "seven"),
    ({}, "[1]", [1]),
]
PYTHON_ARGUMENTS = [
    (r"""a='it\'s\n\x41\u00e9 \d', b=-2""", {"a": "it's\nAé \\d", "b": -2}),
    ("a='it's (fine), really', b='x'", {"a": "it's (fine), really", "b": "x"}),
    ('a = [1, (2, 3), {"k": None},], b=True,', {"a": [1, [2, 3], {"k": None}], "b": True}),
    ("", {}),
]
ORDER = {
    "type": "object",
    "properties": {
        "where": {"$ref": "#/$defs/place"},
        "note": {"anyOf": [{"type": "string", "maxLength": 6}, {"type": "null"}]},
        "code": {"type": "string", "pattern": "^[A-Z]\\d{2}$"},
        "day": {"type": "string", "format": "date"},
        "counts": {"type": "array", "items": {"type": "integer", "minimum": 1, "maximum": 99}, "maxItems": 3},
        "size": {"type": ["integer", "null"], "minimum": 0, "maximum": 9},
        "kind": {"enum": ["a", "ab", 3]},
        "urgent": {"type": "boolean"},
    },
    "required": ["where", "code", "urgent"],
    "additionalProperties": False,
    "$defs": {"place": PLACE},
}


def tool_format_of(name):
    return detection_of(makers_template(name)).tool_format


@pytest.mark.parametrize(("schema", "text", "value"), TAGGED_VALUES)
def test_a_value_between_tags_has_the_type_that_the_schema_gives_it(schema, text, value):
    tools = {"f": {"properties": {"a": schema}, "$defs": DEFINITIONS}}
    reply = f"<tool_call>\n<function=f>\n<parameter=a>\n{text}\n</parameter>\n</function>\n</tool_call>"
    for pieces in ways_to_cut(reply, random.Random(0)):
        parsed = read(ReplyParser(tool_format_of("qwen3_coder"), 0, tools), pieces)
        assert (parsed.text, repr(parsed.loaded_calls())) == ("", repr((("f", {"a": value}),)))


@pytest.mark.parametrize(("text", "arguments"), PYTHON_ARGUMENTS)
def test_python_arguments_become_json(text, arguments):
    for pieces in ways_to_cut(f"<|tool_call_start|>[f({text})]<|tool_call_end|>", random.Random(0)):
        parsed = read(ReplyParser(tool_format_of("lfm2_2_5_v4"), 0, {"f": {}}), pieces)
        assert (parsed.text, parsed.loaded_calls()) == ("", (("f", arguments),))


@pytest.mark.parametrize("cut", ["Os", "Oslo\n</parameter>\n<param"])
def test_a_call_that_breaks_off_between_tags_is_unfinished(cut):
    parser = ReplyParser(tool_format_of("qwen3_coder"), 0, {"f": {}})
    assert read(parser, f"<tool_call>\n<function=f>\n<parameter=a>\n{cut}").text == ""
    assert parser.is_in_call


@pytest.mark.parametrize(
    ("name", "start", "repeated"),
    [
        ("qwen3", "", " "),
        ("qwen3", "<think>", " "),
        ("qwen3", "", '<tool_call>{"'),
        ("qwen3", '<tool_call>{"arguments": {"a": "', "word "),
        ("qwen3_coder", "<tool_call><function=f><parameter=a>", "</parameter> "),
        ("qwen3_coder", "<tool_call><function=f><parameter=a>[", "word "),
        ("lfm2_2_5_v4", "<|tool_call_start|>[f(a='", "', "),
    ],
)
def test_the_work_of_reading_grows_no_faster_than_the_reply(monkeypatch, name, start, repeated):
    push = Scanner.push
    characters = []

    def counting_push(scanner, text, **options):
        characters.append(len(scanner._window))
        push(scanner, text, **options)

    monkeypatch.setattr(Scanner, "push", counting_push)

    def work(repeats):
        characters.clear()
        read(ReplyParser(tool_format_of(name), 0, {"f": {}}), [start, *[repeated] * repeats])
        return sum(characters)

    assert work(1000) < 5 * work(250)


@pytest.fixture(scope="module")
def text_model_of(tmp_path_factory):
    @cache
    def build(source, special):
        return read_text_model(model_with_template(source, tmp_path_factory.mktemp("model"), special=special))

    return build


def constraint_of(text_model, source, output, prompt=""):
    return Constraint.compile(text_model.byte_vocabulary, output, detection_of(source).tool_format, prompt)


def is_allowed(text_model, source, reply, output):
    """Returns whether the grammar lets the model write this reply, and then end."""
    constraint = constraint_of(text_model, source, output, reply.prompt)
    for token in [*text_model.tokenizer.encode_raw(reply.text), TINY_END]:
        if not constraint.allowed()[token]:
            return False
        constraint.advance(token)
    return True


@pytest.mark.parametrize("special", [True, False], ids=["special markers", "plain markers"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_grammar_allows_the_models_own_spelling_and_no_other_tool(text_model_of, family, special):
    source = makers_template(*FAMILIES[family])
    text_model = text_model_of(source, special)
    speller = Speller(source, is_simple=True)
    reply = speller.call(is_reasoned=True)
    strict_tools = tuple(Tool(tool.name, None, tool.parameters, strict=True) for tool in TOOLS)
    assert is_allowed(text_model, source, reply, OutputConstraint(TOOLS, must_call=True))
    assert is_allowed(text_model, source, reply, OutputConstraint(strict_tools))
    assert is_allowed(text_model, source, reply, OutputConstraint(TOOLS))
    assert not is_allowed(text_model, source, reply, OutputConstraint(strict_tools[1:]))
    if answer := speller.reasoned_answer():
        assert is_allowed(text_model, source, answer, OutputConstraint(strict_tools))
        assert not is_allowed(text_model, source, answer, OutputConstraint(TOOLS, must_call=True))


def random_forced_call(text_model, source, tool, rng):
    """Samples a reply under the grammar of a forced call, and returns the calls that the parser finds in it."""
    tool_format = detection_of(source).tool_format
    # Random reasoning would hardly ever end.
    without_reasoning = replace(tool_format, framing=replace(tool_format.framing, reasoning=None))
    output = OutputConstraint((tool,), must_call=True, parallel=False)
    constraint = Constraint.compile(text_model.byte_vocabulary, output, without_reasoning, "")
    detokenizer = Detokenizer(text_model.tokenizer, (), (*tool_format.call_markers, *tool_format.framing_markers))
    pieces = []
    while not (allowed := constraint.allowed())[TINY_END]:
        token = int(rng.choice(np.flatnonzero(allowed)))
        constraint.advance(token)
        pieces.append(detokenizer.push(token))
        assert len(pieces) < 2000
    parsed = read(ReplyParser(tool_format, 0, {tool.name: tool.parameters}), pieces)
    assert parsed.text == ""
    return parsed.loaded_calls()


@pytest.mark.parametrize("family", FAMILIES)
def test_whatever_a_strict_tools_grammar_allows_is_read_as_arguments_that_fit(text_model_of, family):
    source = makers_template(*FAMILIES[family])
    rng = np.random.default_rng(0)
    keys = set()
    for _ in range(8):
        [(_, arguments)] = random_forced_call(text_model_of(source, True), source, Tool("f", None, ORDER, True), rng)
        jsonschema.validate(arguments, ORDER, format_checker=jsonschema.FormatChecker())
        keys |= arguments.keys()
    assert keys > set(ORDER["required"])


@pytest.mark.slow
def test_every_real_templates_forced_call_is_read_back(text_model_of):
    rng = np.random.default_rng(0)
    sources = (makers_templates("trl") | makers_templates("llama.cpp")).values()
    by_format = {detection_of(source).tool_format: source for source in sources}
    for source in by_format.values():
        [(_, arguments)] = random_forced_call(text_model_of(source, True), source, Tool("f", None, ORDER, True), rng)
        jsonschema.validate(arguments, ORDER)


@pytest.mark.parametrize("name", ["qwen3_coder", "gemma4"])
def test_a_schema_that_cannot_be_spelled_is_refused_only_for_a_strict_tool(text_model_of, name):
    source = makers_template(name)
    text_model = text_model_of(source, True)
    many = {"type": "object", "properties": {f"p{number}": STRING for number in range(129)}}
    constraint_of(text_model, source, OutputConstraint((Tool("f", None, many),), must_call=True))
    with pytest.raises(InvalidRequest, match="strict tool 'f' cannot be enforced"):
        constraint_of(text_model, source, OutputConstraint((Tool("f", None, many, strict=True),)))


@pytest.mark.parametrize("name", ["qwen3_coder", "gemma4"])
def test_the_largest_schema_that_is_spelled_compiles(text_model_of, name):
    schema = STRING
    for _ in range(6):
        schema = {"type": "object", "properties": {**{f"p{number}": STRING for number in range(127)}, "z": schema}}
    source = makers_template(name)
    output = OutputConstraint((Tool("f", None, schema, strict=True),), must_call=True)
    assert constraint_of(text_model_of(source, True), source, output).allowed().any()


def test_a_schema_that_refers_to_itself_many_times_has_a_small_grammar(text_model_of):
    node = {"type": "object", "properties": {f"p{number}": {"$ref": "#"} for number in range(20)}}
    source = makers_template("gemma4")
    output = OutputConstraint((Tool("f", None, node, strict=True),), must_call=True)
    assert constraint_of(text_model_of(source, True), source, output).allowed().any()
