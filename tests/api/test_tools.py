"""Tool calls, forced formats and reasoning. The weights are random, so only the constraint makes a reply valid."""

import json

import jsonschema
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.support.chat import (
    ask,
    cached,
    explain,
    fresh_key,
    open_stream,
    payloads,
    prompt_tokens,
    strictly,
    text,
    user,
)
from tests.support.gguf_files import write_tiny
from tests.support.models import TINY_END, tiny
from tests.support.schemas import json_schema_format
from tests.support.server import Server
from tests.support.tools import CLOCK, FORMATS, MARKERS, PLACE, TOKEN, WEATHER, calling_model, template

FORCED = {"tools": [WEATHER, CLOCK], "tool_choice": "required", "max_tokens": 400, "temperature": 1}
FORCED |= {"reasoning_effort": "none"}
ORDER = {
    "type": "object",
    "properties": {
        "where": {"$ref": "#/$defs/place"},
        "note": {"anyOf": [{"type": "string", "maxLength": 12}, {"type": "null"}]},
        "counts": {"type": "array", "items": {"type": "integer", "minimum": 1, "maximum": 99}, "maxItems": 3},
    },
    "required": ["where", "note", "counts"],
    "additionalProperties": False,
    "$defs": {"place": PLACE},
}


def under(schema):
    return json_schema_format(schema, strict=True)


def calls_of(choice):
    return [(call["function"]["name"], call["function"]["arguments"]) for call in choice["message"]["tool_calls"]]


def check_calls(choice):
    assert (choice["finish_reason"], choice["message"]["content"]) == ("tool_calls", None)
    for name, arguments in calls_of(choice):
        jsonschema.validate(json.loads(arguments), {"weather": PLACE, "clock": {"const": {}}}[name])


def streamed(server, key=None, **fields):
    with open_stream(server, key, **fields) as response:
        *chunks, _ = payloads(response.iter_lines())
    return [strictly(ChatCompletionChunk, chunk).choices[0] for chunk in chunks]


@pytest.fixture(scope="module")
def formats(tmp_path_factory):
    folder = tmp_path_factory.mktemp("formats")
    models = [calling_model(name, folder / name) for name in FORMATS]
    plain = calling_model("hermes", folder / "plain-markers", special=False)
    with Server(*models, plain, "--device", "cpu", "--device-cache", "64MiB") as server:
        yield server


@pytest.mark.parametrize("model", [*FORMATS, "plain-markers"])
def test_each_format_calls_and_the_next_turn_hits_through_the_call(formats, model):
    key = fresh_key()
    first = ask(formats, key, model=model, n=8, seed=1, **FORCED)
    strictly(ChatCompletion, first)
    whole = [choice for choice in first["choices"] if choice["finish_reason"] != "length"]
    for choice in whole:
        check_calls(choice)
    assert (max(len(calls_of(choice)) for choice in whole) > 1) == (model != "llama3")
    message = max(whole, key=lambda choice: len(calls_of(choice)))["message"]
    assert len({call["id"] for call in message["tool_calls"]}) == len(message["tool_calls"])
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "Rain"} for call in message["tool_calls"]]
    second = ask(formats, key, model=model, messages=[*user("Hello"), message, *results], tools=FORCED["tools"])
    assert cached(second) > prompt_tokens(first)


@pytest.mark.parametrize("model", ["llama3", "mistral"])
def test_another_servers_calls_fit_a_strict_template(formats, model):
    calls = [{"id": f"call_{'x' * 24}{n}", "function": {"name": "clock", "arguments": "{}"}} for n in range(2)]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "12"} for call in calls]
    answer = ask(formats, model=model, messages=[*user("a"), {"role": "assistant", "tool_calls": calls}, *results])
    assert answer["choices"][0]["finish_reason"] in ("length", "stop")


@pytest.mark.parametrize("model", ["hermes", "plain-markers"])
def test_a_strict_tool_is_enforced_once_the_model_opens_a_call(formats, model):
    strict = {"type": "function", "function": WEATHER["function"] | {"strict": True}}
    fields = {"model": model, "tools": [strict], "parallel_tool_calls": False, "max_tokens": 200}
    check_calls(ask(formats, logit_bias={TOKEN["<tool_call>"]: 100}, **fields)["choices"][0])
    assert ask(formats, logit_bias={TINY_END: 100}, **fields)["choices"][0]["finish_reason"] == "stop"


def test_with_none_the_model_cannot_open_a_call_and_the_prompt_stays_the_same(formats):
    key, fields = fresh_key(), {"model": "plain-markers", "tools": [WEATHER], "logit_bias": {TOKEN["<tool_call>"]: 50}}
    assert text(ask(formats, key, **fields)).startswith("<tool_call>")
    answer = ask(formats, key, tool_choice="none", **fields)
    assert ("<tool_call>" in text(answer), cached(answer)) == (False, prompt_tokens(answer))


@pytest.mark.parametrize("model", ["hermes", "plain-markers"])
@pytest.mark.parametrize("asked", [{"chat_template_kwargs": {"enable_thinking": True}}, {"reasoning_effort": "low"}])
def test_reasoning_is_set_apart_and_the_schema_holds_after_it(formats, model, asked):
    fields = {"model": model, "response_format": under(PLACE), "max_tokens": 900, "temperature": 2, "seed": 2}
    fields |= asked | {"logit_bias": {TOKEN["</think>"]: 3}}
    answer = ask(formats, **fields)
    reasoning = answer["choices"][0]["message"]["reasoning_content"]
    jsonschema.validate(json.loads(text(answer)), PLACE)
    assert 0 < answer["usage"]["completion_tokens_details"]["reasoning_tokens"] < answer["usage"]["completion_tokens"]
    assert "".join(getattr(c.delta, "reasoning_content", "") for c in streamed(formats, **fields)) == reasoning


@pytest.mark.parametrize("format_", FORMATS)
def test_llama_server_gets_each_formats_prompt_and_gives_calls(llama_server, tmp_path, format_):
    model = write_tiny(tmp_path / "model.gguf", template=template(format_), markers=MARKERS)
    with Server(model, "--llama-args", "-np 1 -t 1") as server:
        brief_thought = {"reasoning_effort": None, "logit_bias": {259 + MARKERS.index("</think>"): 20}}
        first = ask(server, seed=1, parallel_tool_calls=False, **FORCED | brief_thought)
        check_calls(first["choices"][0])
        message = first["choices"][0]["message"]
        result = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "Rain"}
        second = ask(server, messages=[*user("Hello"), message, result], tools=FORCED["tools"])
        assert cached(second) == prompt_tokens(first) - len(["<think>"])  # it thinks by default
        other = {"type": "function", "function": {"name": "climate"}}
        assert explain(server, messages=user("Hello"), tools=[WEATHER, other])["divergence"]["place"] == "tools[1]"


def test_a_named_tool_is_called_once_and_its_deltas_join_to_the_call(local_server):
    fields = FORCED | {"tool_choice": {"type": "function", "function": {"name": "weather"}}, "temperature": 0}
    [choice] = ask(local_server, **fields)["choices"]
    check_calls(choice)
    *chunks, finish = streamed(local_server, **fields)
    start, *rest = (delta for chunk in chunks for delta in chunk.delta.tool_calls or ())
    assert calls_of(choice) == [(start.function.name, "".join(delta.function.arguments for delta in rest))]
    assert (bool(start.id), {delta.index for delta in rest}, finish.finish_reason) == (True, {0}, "tool_calls")
    assert len(rest) > 1


def test_allowed_tools_narrow_the_choice_and_keep_the_prompt(local_server):
    key = fresh_key()
    length = prompt_tokens(ask(local_server, key, tools=FORCED["tools"]))
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [CLOCK]}}
    answer = ask(local_server, key, n=4, parallel_tool_calls=False, **FORCED | {"tool_choice": allowed})
    assert {name for choice in answer["choices"] for name, _ in calls_of(choice)} == {"clock"}
    assert cached(answer) >= length - 1


def test_a_call_that_is_cut_short_ends_with_length(local_server):
    fields = FORCED | {"tools": [WEATHER], "parallel_tool_calls": False, "temperature": 0}
    whole = ask(local_server, **fields)
    [cut] = ask(local_server, **fields | {"max_tokens": whole["usage"]["completion_tokens"] - 18})["choices"]
    assert cut["finish_reason"] == "length"
    assert calls_of(whole["choices"][0])[0][1].startswith(calls_of(cut)[0][1])


def test_a_template_that_ignores_tools_has_them_in_its_system_prompt(local_server):
    key = fresh_key()
    ask(local_server, key, tools=[WEATHER])
    other = {"type": "function", "function": WEATHER["function"] | {"description": "Look down."}}
    divergence = explain(local_server, key, messages=user("Hello"), tools=[other])["divergence"]
    assert (divergence["place"], divergence["after"][:5]) == ("tools[0]", "down.")


def test_fifty_sampled_answers_follow_the_schema(local_server):
    choices = ask(local_server, response_format=under(ORDER), n=50, temperature=1.5, seed=0, max_tokens=300)["choices"]
    whole = [choice["message"]["content"] for choice in choices if choice["finish_reason"] == "stop"]
    for content in whole:
        jsonschema.validate(json.loads(content), ORDER)
    assert len(whole) + sum(choice["finish_reason"] == "length" for choice in choices) == 50
    assert len(set(whole)) > 25


def test_json_object_gives_an_object(local_server):
    closers = dict.fromkeys((ord('"') - 33, ord("}") - 33), 8)  # a random model would never end a string
    fields = {"response_format": {"type": "json_object"}, "logit_bias": closers, "temperature": 1, "max_tokens": 300}
    choices = ask(local_server, n=8, seed=0, **fields)["choices"]
    assert {type(json.loads(c["message"]["content"])) for c in choices if c["finish_reason"] == "stop"} == {dict}


def test_sorted_tools_hit_however_a_client_orders_them(tmp_path, tiny_server):
    def backwards(value):
        if isinstance(value, dict):
            return {k: value[k][::-1] if k == "required" else backwards(value[k]) for k in reversed(value)}
        return value

    def hits(server):
        key = fresh_key()
        ask(server, key, tools=[WEATHER, CLOCK])
        answer = ask(server, key, tools=[CLOCK, backwards(WEATHER)])
        return cached(answer) == prompt_tokens(answer)

    (tmp_path / "config.toml").write_text(f"[models.a]\nsource = '{tiny('qwen3')}'\nsort_tools = true")
    with Server("--config", tmp_path / "config.toml", "--device", "cpu") as server:
        assert (hits(server), hits(tiny_server)) == (True, False)


def test_a_nested_schema_has_the_same_tokens_after_a_restart(tmp_path):
    tool = {"type": "function", "function": {"name": "order", "parameters": ORDER}}
    for seed in "12":
        with Server(tiny("qwen3"), "--device", "cpu", "--cache-dir", tmp_path, env={"PYTHONHASHSEED": seed}) as server:
            held = explain(server, messages=user("Hello"), tools=[tool])
            ask(server, tools=[tool])
    assert held["cached_tokens"] == held["prompt_tokens"]
