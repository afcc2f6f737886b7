"""Tests the fields that clients of other engines send. Each is honoured, or is refused by name."""

import pytest
from openai.types.chat import ChatCompletion

from preheat.api.openai.chat import ChatTranslator
from preheat.api.translator import TranslatorInput
from tests.support.chat import ask, cached, fresh_key, open_stream, payloads, post, refusal, strictly, text, user
from tests.support.models import TINY_END, tiny_token
from tests.support.tools import CLOCK

GGUF_END = 258  # the id of <|im_end|> in the tiny GGUFs
DIAL = {"name": "dial", "format": {"type": "grammar", "grammar": {"syntax": "regex", "definition": "[0-9]{3}"}}}


def request_of(**fields):
    return ChatTranslator(TranslatorInput({"messages": user("Hello")} | fields, "any", 100)).request


@pytest.fixture
def eager_to_end(local_server, request):
    """Returns the field that makes a model end its reply as soon as it may, and write one letter until then."""
    end = TINY_END if "embedded" in request.node.name else GGUF_END
    return {"logit_bias": {end: 100, tiny_token("a"): 50}}


def ending(answer):
    return answer["usage"]["completion_tokens"], answer["choices"][0]["finish_reason"]


@pytest.mark.parametrize("tools", [[], [CLOCK]])
def test_min_tokens_holds_the_end_off_for_just_so_long(local_server, eager_to_end, tools):
    assert ending(ask(local_server, **eager_to_end, tools=tools, max_tokens=20)) == (1, "stop")
    answer = ask(local_server, **eager_to_end, tools=tools, min_tokens=5, max_tokens=20)
    assert (len(text(answer)), *ending(answer)) == (5, 6, "stop")


def test_min_tokens_may_be_large(local_server, eager_to_end):
    assert ending(ask(local_server, **eager_to_end, min_tokens=2003, max_tokens=2100)) == (2004, "stop")


def test_ignore_eos_runs_to_the_limit(local_server, eager_to_end):
    assert ending(ask(local_server, **eager_to_end, ignore_eos=True, max_tokens=7)) == (7, "length")


def test_max_tokens_of_minus_one_is_no_limit(local_server, eager_to_end):
    assert ending(ask(local_server, **eager_to_end, min_tokens=30, max_tokens=-1)) == (31, "stop")
    body = {"prompt": "a", "min_tokens": 30, "max_tokens": -1, "temperature": 0, **eager_to_end}
    assert ending(local_server.http.post("/v1/completions", json=body).json()) == (31, "stop")


def test_a_continued_reply_hits_the_reply_that_it_continues(local_server):
    key = fresh_key()
    letters = {"logit_bias": {tiny_token(letter): 30 for letter in "abc"}}
    whole = ask(local_server, key, **letters, max_tokens=8)
    messages = [*user("Hello"), {"role": "assistant", "content": text(whole)[:4]}]
    rest = ask(
        local_server, key, **letters, messages=messages, continue_final_message=True, add_generation_prompt=False
    )
    assert text(rest) == text(whole)[4:]
    assert cached(rest) >= whole["usage"]["prompt_tokens"]


@pytest.mark.parametrize(
    "fields",
    [
        {"guided_json": {"type": "object"}},
        {"guided_regex": "a+"},
        {"guided_choice": ["a"]},
        {"structured_outputs": {"choice": ["a"]}},
        {"grammar": 'root ::= "a"'},
        {"json_schema": {}},
        {"stop_token_ids": [3]},
        {"truncate_prompt_tokens": 3},
        {"mirostat": 2},
        {"add_generation_prompt": False},
        {"min_tokens": 5},
        {"max_tokens": -2},
        {"ignore_eos": True, "response_format": {"type": "json_object"}},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_a_field_that_would_change_the_answer_is_refused_by_name(tiny_server, fields):
    assert refusal(post(tiny_server, **fields))["param"] == next(iter(fields))


def test_such_a_field_is_let_through_with_a_value_that_asks_for_nothing(tiny_server):
    neutral = {"grammar": "", "mirostat": 0, "typical_p": 1.0, "stop_token_ids": [], "guided_json": None}
    assert text(ask(tiny_server, **neutral)) == text(ask(tiny_server))


@pytest.mark.parametrize(
    "replayed",
    [
        {"content": "Yes.", "reasoning_content": "Hm."},
        {"content": "Yes.", "reasoning": "Hm."},
        {"content": "Yes.", "reasoning": "Hm.", "reasoning_content": ""},
        {"content": [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "Yes."}]},
        {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}, "Yes."]},
        {"content": [{"type": "reasoning", "text": "Hm."}, "Yes."], "name": "bot"},
    ],
)
def test_replayed_reasoning_is_read_in_every_spelling(replayed):
    _, message = request_of(messages=[*user("Hello"), {"role": "assistant", **replayed}]).prompts[0].messages
    assert (message.reasoning, message.content) == ("Hm.", "Yes.")


@pytest.mark.parametrize(
    "fields",
    [
        {"enable_thinking": False},
        {"thinking": False},
        {"reasoning": "none"},
        {"reasoning": {"enabled": False}},
        {"reasoning": {"effort": "none"}},
        {"thinking": {"type": "disabled"}},
    ],
)
def test_thinking_is_turned_off_in_every_spelling(fields):
    assert request_of(**fields).prompts[0].variables["enable_thinking"] is False


def test_a_custom_tool_is_called_with_one_string_and_the_call_is_read_back(local_server):
    key = fresh_key()
    fields = {"tools": [{"type": "custom", "custom": DIAL}], "max_tokens": 200, "reasoning_effort": "none"}
    choice = {"type": "custom", "custom": {"name": "dial"}}
    first = ask(local_server, key, **fields, tool_choice=choice)
    [call] = strictly(ChatCompletion, first).choices[0].message.tool_calls
    assert (call.type, call.custom.name, len(call.custom.input), call.custom.input.isdigit()) == (
        "custom",
        "dial",
        3,
        True,
    )

    with open_stream(local_server, key, **fields, tool_choice=choice) as response:
        *chunks, _ = payloads(response.iter_lines())
    pieces = [piece for chunk in chunks for piece in chunk["choices"][0]["delta"].get("tool_calls", ())]
    assert "".join(piece["custom"]["input"] for piece in pieces) == call.custom.input

    result = {"role": "tool", "tool_call_id": call.id, "content": "Busy"}
    messages = [*user("Hello"), first["choices"][0]["message"], result]
    assert (
        cached(ask(local_server, key, **fields | {"max_tokens": 1}, messages=messages))
        >= first["usage"]["prompt_tokens"]
    )


@pytest.mark.parametrize(("fields", "seconds"), [({}, 7 * 86400), ({"prompt_cache_retention": "24h"}, 86400)])
def test_a_header_gives_the_lifetime_that_is_really_granted(local_server, fields, seconds):
    response = post(local_server, fresh_key(), prompt_cache_options={"ttl": "30d"}, **fields)
    assert response.headers["x-preheat-cache-ttl"] == str(seconds)
    assert "x-preheat-cache-ttl" not in post(local_server, fresh_key()).headers
