"""Tests that a checkpoint's `response_template` is followed."""

import logging
import random

import pytest

from preheat.frontend.reply_reading import ReplyReading
from preheat.frontend.text_model import read_text_model
from preheat.text.formats.declared.parser import DeclaredParser
from preheat.text.formats.declared.template import ResponseTemplate
from preheat.text.parser import ReplyParser
from preheat.text.tool_format import ToolFormat
from tests.support.models import altered
from tests.support.replies import read, ways_to_cut
from tests.support.templates import makers_template, response_template
from tests.support.tools import DECLARATION, template

TOOLS = {"f": {"properties": {"a": {"type": "string"}, "b": {"type": "integer"}}}}
CALL = ("f", {"a": "12", "b": 3})
CHAT_ML = "<|im_start|>assistant\n"

# Each case has one of trl's response templates, the end of a prompt, a reply, its end token, and its reasoning.
REAL_CASES = {
    "qwen3": (
        CHAT_ML,
        '<think>\nHm.\n</think>\n\nSo.\n<tool_call>\n{"name": "f", "arguments": {"a": "12", "b": 3}}\n</tool_call>',
        "<|im_end|>",
    ),
    "qwen3_5": (
        f"{CHAT_ML}<think>\n",
        "Hm.\n</think>\nSo.<tool_call>\n<function=f>\n<parameter=a>\n12\n</parameter>\n<parameter=b>\n3\n</parameter>\n"
        "</function>\n</tool_call>",
        "<|im_end|>",
    ),
    "glm4moe": (
        "<|assistant|><think>",
        "Hm.</think>So.<tool_call>f<arg_key>a</arg_key><arg_value>12</arg_value><arg_key>b</arg_key>"
        "<arg_value>3</arg_value></tool_call>",
        "<|observation|>",
    ),
    "gemma4": (
        "<|turn>model\n",
        '<|channel>thought\nHm.<channel|>So.<|tool_call>call:f{a:<|"|>12<|"|>,b:3}<tool_call|>',
        "<|tool_response>",
    ),
    "gptoss": (
        "<|start|>assistant",
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>So.<|return|>"
        ' to=functions.f<|channel|>commentary json<|message|>{"a": "12", "b": 3}',
        "<|call|>",
    ),
    "lfm2_2_5": (CHAT_ML, "<think>Hm.</think>So.<|tool_call_start|>[f(a='12', b=3)]<|tool_call_end|>", "<|im_end|>"),
}


def parser_for(declaration, prompt=CHAT_ML):
    return DeclaredParser(ResponseTemplate.load(declaration, str), prompt, ReplyParser(ToolFormat(), 0, TOOLS))


def with_calls(**field):
    return {"start_anchor": CHAT_ML, "fields": {"content": {}, "tool_calls": {"repeats": True} | field}}


def tool_format_of(folder, declaration, source=None):
    altered("qwen3", folder, "tokenizer_config.json", response_template=declaration)
    if source:
        (folder / "chat_template.jinja").write_text(source)
    return ReplyReading(read_text_model(folder), engine_parses_chat=False).tool_format


@pytest.mark.parametrize("name", REAL_CASES)
def test_a_real_response_template_is_followed_however_the_reply_is_cut(name):
    prompt, reply, end_token = REAL_CASES[name]
    declared = ResponseTemplate.load(response_template(name), str)
    for pieces in ways_to_cut(reply, random.Random(0)):
        parsed = read(DeclaredParser(declared, prompt, ReplyParser(ToolFormat(), 0, TOOLS)), pieces, end_token)
        assert (parsed.reasoning, parsed.text, parsed.loaded_calls()) == ("Hm.", "So.", (CALL,))


@pytest.mark.parametrize(
    ("field", "reply"),
    [
        (DECLARATION["fields"]["tool_calls"], "@f\na: 12\nb: 3\n@end"),
        (
            {"open": "<c>", "close": "</c>", "content": "python-call-list", "transform_each": True}
            | {"transform": {"function": {"name": "{name}", "arguments": "{arguments}"}}},
            '<c>[f(a="12", b="3")]</c>',
        ),
        (
            {"open": ["<c>", "<call>"], "close_pattern": r"\}(?P<name>\w+)!", "content": "json"}
            | {"transform": {"function": {"name": "{name}", "arguments": "{content.with}"}}},
            '<call>{"with": {"a": "12", "b": 3}}}f!',
        ),
    ],
)
def test_each_kind_of_content_gives_a_call(field, reply):
    for pieces in ways_to_cut(reply, random.Random(0)):
        parsed = read(parser_for(with_calls(**field)), pieces)
        assert (parsed.text, parsed.loaded_calls()) == ("", (CALL,))


def test_a_pattern_sees_the_end_token_which_is_never_text():
    prompt = "<|start_header_id|>assistant<|end_header_id|>\n\n"
    call = '{"name": "f", "parameters": {"a": "12", "b": 3}}'
    assert read(parser_for(response_template("llama3"), prompt), call, "<|eot_id|>").loaded_calls() == (CALL,)
    assert read(parser_for(response_template("llama3"), prompt), "Yes.", "<|eom_id|>").text == "Yes."


def test_a_call_of_an_unknown_tool_stays_text():
    assert read(parser_for(DECLARATION), "@g\na: 1\n@end") == ("", "@g\na: 1\n@end", ())


def test_reasoning_and_text_are_passed_on_while_they_arrive():
    parser = parser_for(DECLARATION)
    assert [delta.text for delta in parser.push("((Let me")] == ["Let me"]
    assert parser.is_in_reasoning
    assert [delta.text for delta in parser.push(" see)) It is")] == [" see", "It is"]


def test_what_the_prompt_wrote_of_the_message_is_not_reported_again():
    assert read(parser_for(DECLARATION, f"{CHAT_ML}((Well,"), " yes)) No.")[:2] == ("yes", "No.")


def test_a_pattern_that_backtracks_without_end_is_given_up_and_no_text_is_lost(caplog):
    reply = "a" * 60 + "!" + " and so on" * 100
    assert read(parser_for(with_calls(open_pattern="(a|aa)+b")), [reply[:61], *reply[61:]]).text == reply
    assert "took too long" in caplog.text


@pytest.mark.parametrize(
    ("declared", "name"),
    [
        ("qwen3", "qwen3"),
        ("qwen3_5", "qwen3_5_think"),
        ("gemma4", "gemma4"),
        ("gptoss", "gptoss"),
        ("glm4moe", "glm5"),
        ("deepseekv3_v5", "deepseekv3_v5"),
    ],
)
def test_a_declaration_that_agrees_with_the_chat_template_leaves_the_streaming_reader(tmp_path, declared, name):
    tool_format = tool_format_of(tmp_path, response_template(declared), makers_template(name))
    assert (tool_format.is_native, tool_format.declared) == (True, None)


def test_a_declaration_that_differs_from_the_chat_template_is_followed(tmp_path):
    assert tool_format_of(tmp_path, DECLARATION, makers_template("qwen3")).declared


def test_a_declaration_lets_a_template_keep_its_own_calls_though_they_cannot_be_derived(tmp_path, caplog):
    lines = "@{{ c.function.name }}{% for k, v in c.function.arguments | items %} {{ k }}: {{ v }}{% endfor %}"
    source = template("mistral-args").replace(
        "[TOOL_CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}", lines
    )
    for declaration, is_native in ((None, False), (DECLARATION, True)):
        caplog.clear()
        assert tool_format_of(tmp_path, declaration, source).is_native == is_native
        assert ("not understood" in caplog.text) != is_native


@pytest.mark.parametrize(
    ("declaration", "cause"),
    [
        (DECLARATION | {"version": 2}, "version"),
        (with_calls(open_pattern="("), "no regular expression"),
        (with_calls(), "more than one of its fields has no opener"),
        ({"fields": {"content": {}}}, "no start_anchor"),
        ("text", "valid dictionary"),
    ],
)
def test_a_declaration_that_cannot_be_followed_is_named_in_the_log(tmp_path, caplog, declaration, cause):
    with caplog.at_level(logging.WARNING):
        assert tool_format_of(tmp_path, declaration).declared is None
    assert cause in caplog.text
