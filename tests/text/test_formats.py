"""Tests the reply formats against the model makers' own chat templates.

`tests/support/spellings.py` decides whether a template has a spelling, and what it is, without the code under test.
"""

import json
import random
from functools import cache
from pathlib import Path

import pytest

from preheat.chat import Conversation, Message, Source, TextPart, Tool, ToolCall
from preheat.text.parser import ReplyParser
from preheat.text.source_map import SourceMap
from tests.support.replies import detection_of, read, renderer
from tests.support.spellings import CALLS, FILE, FLAT_TOOLS, LIST, THOUGHT, TOOLS, WRITE, Speller
from tests.support.templates import FAMILIES, makers_template, makers_templates
from tests.support.tools import FORMATS, template

MANUAL = Path(__file__).parents[2] / "docs" / "reply-formats.md"
SCHEMAS = {tool.name: tool.parameters for tool in TOOLS}


def parser_for(source, reply):
    tool_format = detection_of(source).tool_format
    starts_in_reasoning = tool_format.framing.is_reasoning_opened_by(reply.prompt)
    return ReplyParser(tool_format, 0, SCHEMAS, starts_in_reasoning=starts_in_reasoning)


def is_read_back(source, reply):
    """Returns whether a client gets exactly what the template was given, from the whole reply and from its letters."""
    whole, by_letter = (read(parser_for(source, reply), pieces) for pieces in ([reply.text], reply.text))
    assert whole == by_letter
    found = (whole.reasoning, whole.text.strip(), whole.loaded_calls())
    return json.dumps(found) == json.dumps((reply.reasoning, reply.answer, reply.calls))  # `1 == True` must not pass


@cache
def all_templates():
    return makers_templates("trl") | makers_templates("llama.cpp")


@cache
def speller(source):
    return Speller(source)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spell", "least_count", "least_share"), [(Speller.call, 140, 0.9), (Speller.reasoned_answer, 105, 0.95)]
)
def test_the_real_templates_own_spellings_are_read_back_and_the_manual_names_the_rest(spell, least_count, least_share):
    replies = {name: reply for name, source in all_templates().items() if (reply := spell(speller(source)))}
    missed = [name for name, reply in replies.items() if not is_read_back(all_templates()[name], reply)]
    assert len(replies) >= least_count
    assert 1 - len(missed) / len(replies) >= least_share, missed
    manual = MANUAL.read_text()
    assert [name for name in missed if f"`{name}`" not in manual] == []
    assert f"{len(replies) - len(missed)} of {len(replies)}" in manual


@pytest.mark.slow
def test_every_real_template_whose_calls_are_read_takes_them_back():
    calls = tuple(ToolCall(f"call_{'x' * 24}{number}", *call) for number, call in enumerate(CALLS))
    results = [Message("tool", f"Result{number}", tool_call_id=call.id) for number, call in enumerate(calls)]
    turn = Message("assistant", "", reasoning=THOUGHT, tool_calls=calls)
    conversation = Conversation((Message("user", "Go."), turn, *results), (*FLAT_TOOLS, Tool("bare")))
    for name, source in all_templates().items():
        tool_format = detection_of(source).tool_format
        if tool_format.is_native:
            prompt = renderer(source)(tool_format.adapt(conversation))
            assert "Lists files." in prompt, name
            assert 0 < prompt.find("644") < prompt.find("Result0") < prompt.find("Result1"), name
            assert LIST.name in prompt.partition("644")[2], name


@pytest.mark.parametrize("family", FAMILIES)
def test_each_familys_calls_and_reasoning_are_read_back(family):
    source = makers_template(*FAMILIES[family])
    assert is_read_back(source, speller(source).call())
    reasoned = speller(source).reasoned_answer()
    assert reasoned is None or is_read_back(source, reasoned)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_reply_that_is_cut_off_or_garbled_is_read_the_same_whole_or_by_character(family):
    source = makers_template(*FAMILIES[family])
    tool_format = detection_of(source).tool_format
    text = speller(source).call().text
    rng = random.Random(family)
    for _ in range(60):
        start, end = sorted(rng.choices(range(len(text)), k=2))
        for reply in (text[:end], text[:start] + text[end:], text[:end] + text[start:]):
            whole, by_letter = (read(ReplyParser(tool_format, 0, SCHEMAS), pieces) for pieces in ([reply], reply))
            assert whole == by_letter, reply


@pytest.mark.parametrize("family", FAMILIES)
def test_a_long_argument_is_passed_on_while_it_arrives(family):
    source = makers_template(*FAMILIES[family])
    reply = speller(source).call()
    parser = parser_for(source, reply)
    assert parser.push(reply.text.partition("return")[0] + "more text")[-1].text.endswith("more text")
    assert [delta.text for delta in parser.push(" and more")] == [" and more"]
    assert parser.is_in_call


@pytest.mark.parametrize("family", FAMILIES)
def test_a_replayed_reply_renders_as_the_model_wrote_it(family):
    source = makers_template(*FAMILIES[family])
    tool_format = detection_of(source).tool_format
    reply = speller(source).call(is_reasoned=True)
    parser = parser_for(source, reply)
    parsed = read(parser, [reply.text])
    calls = tuple(ToolCall(tool_format.new_call_id(), *call) for call in parsed.loaded_calls())
    results = [Message("tool", "Done.", tool_call_id=call.id) for call in calls]
    turn = Message("assistant", parsed.text, reasoning=parsed.reasoning, tool_calls=calls)
    conversation = Conversation((Message("user", "Go."), turn, *results), TOOLS, reply.variables)
    assert reply.text in renderer(source)(tool_format.adapt(conversation))


def test_gpt_oss_takes_back_reasoning_together_with_text_and_names_each_result_by_its_own_call():
    source = makers_template("gptoss")
    calls = tuple(ToolCall(name, name, {}) for name in ("one", "two"))
    results = [Message("tool", f"from {name}", tool_call_id=name) for name in ("two", "one")]
    turn = Message("assistant", "I will look.", reasoning=THOUGHT, tool_calls=calls)
    prompt = renderer(source)(
        detection_of(source).tool_format.adapt(Conversation((Message("user", "?"), turn, *results)))
    )
    assert prompt.count(f"{THOUGHT}\n\nI will look.") == 1
    for name in ("one", "two"):
        assert f'functions.{name} to=assistant<|channel|>commentary<|message|>"from {name}"' in prompt


@pytest.mark.parametrize(
    "head",
    [
        "<|channel|>commentary to=functions.list_files <|constrain|>json<|message|>",
        "<|channel|>analysis to=functions.list_files code<|message|>",
        " to=functions.list_files<|channel|>commentary<|message|>",
    ],
)
def test_gpt_oss_is_read_in_the_spellings_that_its_template_does_not_show(head):
    reply = (
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
        f"<|channel|>commentary<|message|>Looking.<|end|><|start|>assistant{head}{{}}"
    )
    parsed = read(ReplyParser(detection_of(makers_template("gptoss")).tool_format, 0, SCHEMAS), reply)
    assert parsed == ("Hm.", "Looking.", ((LIST.name, "{}"),))


def test_a_template_that_writes_only_ids_gets_them_with_the_tools_name():
    source = template("mistral-args").replace("[TOOL_CALLS]{{ c.function.name }}", "[TOOL_CALLS]{{ c.id }}")
    tool_format = detection_of(source).tool_format
    reply = "[TOOL_CALLS]functions.list_files:0[ARGS]{}"
    assert read(ReplyParser(tool_format, 0, SCHEMAS), reply).calls == ((LIST.name, "{}"),)
    turn = Message("assistant", "", tool_calls=(ToolCall(tool_format.new_call_id(), LIST.name, {}),))
    assert reply in renderer(source)(tool_format.adapt(Conversation((turn,))))


def test_an_id_that_the_model_wrote_goes_back_to_the_template_and_the_client_gets_a_unique_one():
    source = template("mistral-args").replace("[ARGS]", "[CALL_ID]{{ c.id }}[ARGS]")
    tool_format = detection_of(source).tool_format
    reply = "[TOOL_CALLS]list_files[CALL_ID]zzzzz1234[ARGS]{}"
    first, second = (ReplyParser(tool_format, 0, SCHEMAS).push(reply)[0].id for _ in range(2))
    assert first != second
    turn = Message("assistant", "", tool_calls=(ToolCall(first, LIST.name, {}),))
    assert reply in renderer(source)(tool_format.adapt(Conversation((turn,))))


@pytest.mark.parametrize("format_name", FORMATS)
def test_the_tiny_models_formats_are_derived_from_their_templates(format_name):
    assert detection_of(template(format_name)).tool_format.is_native


@pytest.mark.parametrize("family", FAMILIES)
def test_a_tools_or_a_calls_span_has_all_of_its_words_and_none_of_what_follows(family):
    source = makers_template(*FAMILIES[family])
    tool_format = detection_of(source).tool_format
    last_property = {"zone": {"type": "string", "description": "The very last words."}}
    tool = Tool("write", "Writes {a file.", {"type": "object", "properties": last_property}, source=Source("tool"))
    call = ToolCall("a1b2c3d4e", "write", {"zone": "} " + FILE + "the final line"}, Source("call"))
    question, result = (
        Message(role, text, tool_call_id=call.id, text_parts=(TextPart(0, len(text), Source(role)),))
        for role, text in (("user", "Question {}"), ("tool", "Outcome {}"))
    )
    conversation = Conversation((question, Message("assistant", "", tool_calls=(call,)), result), (WRITE, tool))
    source_map = SourceMap(conversation)
    prompt, marked = (renderer(source)(tool_format.adapt(one)) for one in (conversation, source_map.conversation))
    texts = {"tool": "", "call": "", "user": "", "": ""}
    for span in source_map.spans(marked, prompt):
        texts[span.source.json_path] += prompt[span.start : span.end]
    assert "The very last words." in texts["tool"]
    assert "the final line" in texts["call"]
    assert "Question" not in texts["tool"]
    assert "Outcome" not in texts["call"]
    assert len(texts["call"].partition("the final line")[2]) < 120
