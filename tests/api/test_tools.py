"""Tests tool calls, structured output and reasoning.

The models' weights are random, so a reply is valid only because constrained decoding makes it so.
"""

import json

import jsonschema
import pytest
from openai.types.chat import ChatCompletion

from tests.support.chat import (
    ask,
    cached,
    explain,
    fresh_key,
    post,
    prompt_tokens,
    streamed_choices,
    strictly,
    text,
    user,
)
from tests.support.gguf_files import write_tiny
from tests.support.models import TINY_END, tiny, tiny_token
from tests.support.schemas import json_schema_format
from tests.support.server import Server
from tests.support.templates import FAMILIES, makers_template
from tests.support.tools import (
    CLOCK,
    DECLARATION,
    FIRST_ADDED_TOKEN,
    FORMATS,
    MARKERS,
    PLACE,
    TOKEN,
    WEATHER,
    calling_model,
    model_with_template,
    template,
)

TOOLS = [WEATHER, CLOCK]
ARGUMENT_SCHEMAS = {"weather": PLACE, "clock": {"const": {}}}
FORCED = {"tools": TOOLS, "tool_choice": "required", "max_tokens": 400, "temperature": 1, "reasoning_effort": "none"}
MAKERS_TEMPLATES = [name for name, *package in FAMILIES.values() if not package]
FIRST_TOKENS = {"gptoss": ["<|call|>"]}
FIRST_GGUF_MARKER = 259  # `write_tiny` gives its markers the token ids from this one on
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


def strict_format(schema):
    """Returns the `response_format` that enforces this JSON schema."""
    return json_schema_format(schema, strict=True)


def calls_of(choice):
    """Returns the name and the arguments of each tool call in a choice."""
    return [(call["function"]["name"], call["function"]["arguments"]) for call in choice["message"]["tool_calls"]]


def check_calls(choice):
    """Checks that a choice holds only tool calls, and that their arguments follow the tools' schemas."""
    assert (choice["finish_reason"], choice["message"]["content"]) == ("tool_calls", None)
    for name, arguments in calls_of(choice):
        jsonschema.validate(json.loads(arguments), ARGUMENT_SCHEMAS[name])


@pytest.fixture(scope="module")
def formats_server(tmp_path_factory):
    """Serves a model named for each tool-call format, and "plain-markers", whose markers are not special tokens."""
    folder = tmp_path_factory.mktemp("formats")
    models = [calling_model(name, folder / name) for name in FORMATS]
    plain = calling_model("hermes", folder / "plain-markers", special=False)
    with Server(*models, plain, "--device", "cpu", "--device-cache", "64MiB") as server:
        yield server


@pytest.mark.parametrize("model", [*FORMATS, "plain-markers"])
def test_each_format_gives_calls_and_the_next_turn_hits_through_the_call(formats_server, model):
    key = fresh_key()
    first = ask(formats_server, key, model=model, n=8, seed=1, **FORCED)
    strictly(ChatCompletion, first)
    finished = [choice for choice in first["choices"] if choice["finish_reason"] != "length"]
    for choice in finished:
        check_calls(choice)

    message = max(finished, key=lambda choice: len(calls_of(choice)))["message"]
    allows_parallel_calls = model != "llama3"
    assert (len(message["tool_calls"]) > 1) == allows_parallel_calls
    assert len({call["id"] for call in message["tool_calls"]}) == len(message["tool_calls"])

    results = [{"role": "tool", "tool_call_id": call["id"], "content": "Rain"} for call in message["tool_calls"]]
    second = ask(formats_server, key, model=model, messages=[*user("Hello"), message, *results], tools=TOOLS)
    assert cached(second) > prompt_tokens(first)


@pytest.fixture(scope="module")
def makers_server(tmp_path_factory):
    """Serves a model named for each of `MAKERS_TEMPLATES`, with any `FIRST_TOKENS` as its first added tokens.

    "declared" has a `response_template` and a token that is a whole reply. "lfm2" shows no spelling of a call.
    """
    folder = tmp_path_factory.mktemp("makers")
    models = [
        model_with_template(makers_template(name), folder / name, more_tokens=FIRST_TOKENS.get(name, ()))
        for name in [*MAKERS_TEMPLATES, "lfm2"]
    ]
    reply = "((Hm.))So.@weather\ncity: 12\nmetric: True\n@end"
    declared = model_with_template(
        template("hermes"), folder / "declared", special=False, more_tokens=[reply], response_template=DECLARATION
    )
    with Server(*models, declared, "--device", "cpu", "--device-cache", "128MiB") as server:
        yield server


@pytest.mark.parametrize("model", MAKERS_TEMPLATES)
def test_a_forced_call_is_in_the_models_own_spelling_so_that_the_next_turn_hits_all_of_it(makers_server, model):
    key = fresh_key()
    fields = FORCED | {"model": model, "tools": [WEATHER], "parallel_tool_calls": False}
    fields |= {"seed": 0, "reasoning_effort": None, "chat_template_kwargs": {"enable_thinking": False}}
    first = ask(makers_server, key, **fields)
    check_calls(first["choices"][0])

    message = first["choices"][0]["message"]
    result = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "Rain"}
    second = ask(makers_server, key, messages=[*user("Hello"), message, result], **fields | {"max_tokens": 1})
    assert cached(second) >= first["usage"]["total_tokens"] - 1


def test_gpt_oss_stops_at_the_token_that_ends_a_call_though_its_checkpoint_does_not_list_it(makers_server):
    fields = {"model": "gptoss", "tools": [WEATHER, CLOCK], "logit_bias": {FIRST_ADDED_TOKEN: 100, TINY_END: -100}}
    assert ask(makers_server, **fields)["usage"]["completion_tokens"] == 1
    check_calls(ask(makers_server, **FORCED | fields)["choices"][0])


def test_a_checkpoints_response_template_reads_its_replies_and_a_call_can_still_be_forced(makers_server):
    fields = {"model": "declared", "tools": [WEATHER]}
    [choice] = ask(makers_server, logit_bias={FIRST_ADDED_TOKEN: 100}, max_tokens=1, **fields)["choices"]
    assert (choice["message"]["reasoning_content"], choice["message"]["content"]) == ("Hm.", "So.")
    assert calls_of(choice) == [("weather", '{"city": "12", "metric": true}')]
    check_calls(ask(makers_server, parallel_tool_calls=False, **FORCED | fields)["choices"][0])
    strict = {"type": "function", "function": WEATHER["function"] | {"strict": True}}
    assert "only where tool_choice forces a call" in post(makers_server, model="declared", tools=[strict]).text


def test_the_log_says_at_start_up_that_a_templates_calls_are_not_understood(makers_server):
    before_serving = makers_server.log.partition("serving at")[0]
    assert before_serving.count("calls them is not understood") == 1
    check_calls(ask(makers_server, model="lfm2", parallel_tool_calls=False, **FORCED)["choices"][0])


@pytest.mark.parametrize("model", ["llama3", "mistral"])
def test_calls_made_by_another_server_are_adapted_to_a_strict_template(formats_server, model):
    # The llama3 template raises on two calls in a turn, and the mistral one on an id that is not 9 characters long.
    function = {"name": "clock", "arguments": "{}"}
    calls = [{"id": f"call_{'x' * 24}{number}", "function": function} for number in range(2)]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "12"} for call in calls]
    answer = ask(
        formats_server, model=model, messages=[*user("a"), {"role": "assistant", "tool_calls": calls}, *results]
    )
    assert answer["choices"][0]["finish_reason"] in ("length", "stop")


@pytest.mark.parametrize("model", ["hermes", "plain-markers"])
def test_a_strict_tool_is_enforced_once_the_model_opens_a_call(formats_server, model):
    strict = {"type": "function", "function": WEATHER["function"] | {"strict": True}}
    fields = {"model": model, "tools": [strict], "parallel_tool_calls": False, "max_tokens": 200}
    check_calls(ask(formats_server, logit_bias={TOKEN["<tool_call>"]: 100}, **fields)["choices"][0])
    assert ask(formats_server, logit_bias={TINY_END: 100}, **fields)["choices"][0]["finish_reason"] == "stop"


def test_with_tool_choice_none_the_model_cannot_open_a_call_and_the_prompt_stays_the_same(formats_server):
    key = fresh_key()
    fields = {"model": "plain-markers", "tools": [WEATHER], "logit_bias": {TOKEN["<tool_call>"]: 50}}
    assert text(ask(formats_server, key, **fields)).startswith("<tool_call>")
    answer = ask(formats_server, key, tool_choice="none", **fields)
    assert "<tool_call>" not in text(answer)
    assert cached(answer) == prompt_tokens(answer)


@pytest.mark.parametrize("model", ["hermes", "plain-markers"])
@pytest.mark.parametrize("thinking", [{"chat_template_kwargs": {"enable_thinking": True}}, {"reasoning_effort": "low"}])
def test_reasoning_is_set_apart_and_the_schema_holds_after_it(formats_server, model, thinking):
    fields = {"model": model, "response_format": strict_format(PLACE), "max_tokens": 900, "temperature": 2, "seed": 2}
    fields |= thinking | {"logit_bias": {TOKEN["</think>"]: 3}}
    answer = ask(formats_server, **fields)
    reasoning = answer["choices"][0]["message"]["reasoning_content"]
    jsonschema.validate(json.loads(text(answer)), PLACE)
    assert 0 < answer["usage"]["completion_tokens_details"]["reasoning_tokens"] < answer["usage"]["completion_tokens"]
    deltas = [choice.delta for choice in streamed_choices(formats_server, **fields)]
    assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == reasoning


@pytest.mark.parametrize("format_", FORMATS)
@pytest.mark.slow
def test_llama_server_gets_each_formats_prompt_and_gives_calls(llama_server, tmp_path, format_):
    model = write_tiny(tmp_path / "model.gguf", template=template(format_), markers=MARKERS)
    with Server(model, "--llama-args", "-np 1 -t 1") as server:
        end_of_reasoning = FIRST_GGUF_MARKER + MARKERS.index("</think>")
        brief_reasoning = {"reasoning_effort": None, "logit_bias": {end_of_reasoning: 20}}
        first = ask(server, seed=1, parallel_tool_calls=False, **FORCED | brief_reasoning)
        check_calls(first["choices"][0])

        message = first["choices"][0]["message"]
        result = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "Rain"}
        second = ask(server, messages=[*user("Hello"), message, result], tools=TOOLS)
        # Reasoning is on by default, so the first prompt ended in a <think> token that the second does not repeat.
        assert cached(second) == prompt_tokens(first) - 1

        other = {"type": "function", "function": {"name": "climate"}}
        assert explain(server, messages=user("Hello"), tools=[WEATHER, other])["divergence"]["place"] == "tools[1]"


def test_a_named_tool_is_called_once_and_its_deltas_join_to_the_call(local_server):
    fields = FORCED | {"tool_choice": {"type": "function", "function": {"name": "weather"}}, "temperature": 0}
    [choice] = ask(local_server, **fields)["choices"]
    check_calls(choice)
    *chunks, finish = streamed_choices(local_server, **fields)
    deltas = []
    for chunk in chunks:
        deltas += chunk.delta.tool_calls or []
    start, *rest = deltas
    assert calls_of(choice) == [(start.function.name, "".join(delta.function.arguments for delta in rest))]
    assert start.id
    assert {delta.index for delta in rest} == {0}
    assert finish.finish_reason == "tool_calls"
    assert len(rest) > 1


def test_allowed_tools_narrow_the_choice_and_keep_the_prompt(local_server):
    key = fresh_key()
    length = prompt_tokens(ask(local_server, key, tools=TOOLS))
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [CLOCK]}}
    answer = ask(local_server, key, n=4, parallel_tool_calls=False, **FORCED | {"tool_choice": allowed})
    assert {name for choice in answer["choices"] for name, _ in calls_of(choice)} == {"clock"}
    assert cached(answer) >= length - 1


def test_a_call_that_is_cut_short_ends_with_length(local_server):
    fields = FORCED | {"tools": [WEATHER], "parallel_tool_calls": False, "temperature": 0}
    whole = ask(local_server, **fields)
    [cut] = ask(local_server, **fields | {"max_tokens": whole["usage"]["completion_tokens"] - 18})["choices"]
    assert cut["finish_reason"] == "length"
    _, whole_arguments = calls_of(whole["choices"][0])[0]
    _, cut_arguments = calls_of(cut)[0]
    assert whole_arguments.startswith(cut_arguments)


def test_a_template_that_ignores_tools_has_them_in_its_system_prompt(local_server):
    key = fresh_key()
    ask(local_server, key, tools=[WEATHER])
    other = {"type": "function", "function": WEATHER["function"] | {"description": "Look down."}}
    divergence = explain(local_server, key, messages=user("Hello"), tools=[other])["divergence"]
    assert (divergence["place"], divergence["after"][:5]) == ("tools[0]", "down.")


@pytest.mark.slow
def test_fifty_sampled_answers_follow_the_schema(local_server):
    answer = ask(local_server, response_format=strict_format(ORDER), n=50, temperature=1.5, seed=0, max_tokens=300)
    choices = answer["choices"]
    finished = [choice["message"]["content"] for choice in choices if choice["finish_reason"] == "stop"]
    for content in finished:
        jsonschema.validate(json.loads(content), ORDER)
    assert len(finished) + sum(choice["finish_reason"] == "length" for choice in choices) == 50
    assert len(set(finished)) > 25


def test_json_object_gives_an_object(local_server):
    closers = dict.fromkeys(map(tiny_token, '"}'), 8)  # a random model would never end a string
    fields = {"response_format": {"type": "json_object"}, "logit_bias": closers, "temperature": 1, "max_tokens": 300}
    choices = ask(local_server, n=8, seed=0, **fields)["choices"]
    finished = [choice["message"]["content"] for choice in choices if choice["finish_reason"] == "stop"]
    assert {type(json.loads(content)) for content in finished} == {dict}


def test_sorted_tools_hit_however_a_client_orders_them(tmp_path, tiny_server):
    def backwards(value):
        """Reverses the keys of every object in a tool's definition, and every list of required properties."""
        if not isinstance(value, dict):
            return value
        reordered = {}
        for name, member in reversed(value.items()):
            reordered[name] = member[::-1] if name == "required" else backwards(member)
        return reordered

    def reordered_tools_hit(server):
        key = fresh_key()
        ask(server, key, tools=[WEATHER, CLOCK])
        answer = ask(server, key, tools=[CLOCK, backwards(WEATHER)])
        return cached(answer) == prompt_tokens(answer)

    (tmp_path / "config.toml").write_text(f"[models.a]\nsource = '{tiny('qwen3')}'\nsort_tools = true")
    with Server("--config", tmp_path / "config.toml", "--device", "cpu") as server:
        assert reordered_tools_hit(server)
        assert not reordered_tools_hit(tiny_server)


def test_a_nested_schema_has_the_same_tokens_after_a_restart(tmp_path):
    tool = {"type": "function", "function": {"name": "order", "parameters": ORDER}}
    # Each hash seed gives Python's sets another order, which must not reach the prompt.
    for seed in "12":
        with Server(tiny("qwen3"), "--device", "cpu", "--cache-dir", tmp_path, env={"PYTHONHASHSEED": seed}) as server:
            report = explain(server, messages=user("Hello"), tools=[tool])
            ask(server, tools=[tool])
    assert report["cached_tokens"] == report["prompt_tokens"]
