"""Tests tool calls and reasoning in each model family's own format and template, through a real llama-server."""

import json
from typing import NamedTuple

import jsonschema
import pytest

from tests.support.chat import ask, cached, explain, fresh_key, prompt_tokens, sdk, user, words
from tests.support.gguf_files import write_scripted
from tests.support.llama import PlainLlama
from tests.support.server import Server
from tests.support.templates import makers_template
from tests.support.tools import CLOCK, PLACE, WEATHER

ARGUMENTS = {"city": "東京", "metric": True}
THOUGHT = "It may rain there."
ANSWER = "Take an umbrella."
XML_CALL = (
    "<tool_call>\n<function=weather>\n<parameter=city>\n東京\n</parameter>\n"
    "<parameter=metric>\ntrue\n</parameter>\n</function>\n</tool_call>"
)


class Family(NamedTuple):
    """A family's special tokens, and how it spells the thought, the tool call and the answer."""

    markers: list[str]
    reasoning: str
    call: str
    answer: str = ANSWER


FAMILIES = {
    "qwen3_5_think": Family(
        ["<think>", "</think>", "<tool_call>", "</tool_call>"], f"{THOUGHT}\n</think>\n\n", XML_CALL
    ),
    "qwen3_coder": Family(["<tool_call>", "</tool_call>"], "", XML_CALL),
    "gemma4": Family(
        ["<|turn>", "<turn|>", "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>'],
        f"<|channel>thought\n{THOUGHT}<channel|>",
        '<|tool_call>call:weather{city:<|"|>東京<|"|>,metric:true}<tool_call|>',
    ),
    "gptoss": Family(
        ["<|start|>", "<|end|>", "<|channel|>", "<|message|>", "<|constrain|>", "<|call|>", "<|return|>"],
        f"<|channel|>analysis<|message|>{THOUGHT}<|end|><|start|>assistant",
        f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{json.dumps(ARGUMENTS)}",
        f"<|channel|>final<|message|>{ANSWER}",
    ),
}
FIELDS = {"max_tokens": 300, "temperature": 0, "reasoning_effort": "low"}


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, llama_server, tmp_path_factory):
    """Yields a server, the thought that its models should report, and the path of the model named "call".

    Both models reason first, if their family does. Then "call" calls a tool, and "answer" answers.
    """
    folder = tmp_path_factory.mktemp("family")
    family = FAMILIES[request.param]
    template = makers_template(request.param)
    models = [
        write_scripted(folder / f"{name}.gguf", template, family.markers, family.reasoning + ending)
        for name, ending in (("call", family.call), ("answer", family.answer))
    ]
    with Server(*models, "--llama-args", "-np 1 -t 1 --presence-penalty 1") as server:
        yield server, THOUGHT if family.reasoning else "", models[0]


def chat(server, model, *, stream, **fields):
    """Returns the reasoning, the text, the calls and the reason for the end, as the SDK reads them."""
    completions = sdk(server).chat.completions
    fields = FIELDS | {"model": model, "messages": user("Hello")} | fields
    if stream:
        with completions.stream(**fields) as events:
            [choice] = events.until_done().current_completion_snapshot.choices
    else:
        [choice] = completions.create(**fields).choices
    message = choice.message
    calls = [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or ()]
    return getattr(message, "reasoning_content", "").strip(), message.content or "", calls, choice.finish_reason


@pytest.mark.parametrize("stream", [False, True])
def test_chat_sets_reasoning_and_calls_apart(family, stream):
    server, thought, _ = family
    tools = [WEATHER, CLOCK]
    assert chat(server, "call", stream=stream, tools=tools) == (thought, "", [("weather", ARGUMENTS)], "tool_calls")
    assert chat(server, "answer", stream=stream, tools=tools) == (thought, ANSWER, [], "stop")
    assert chat(server, "answer", stream=stream) == (thought, ANSWER, [], "stop")


@pytest.mark.parametrize("stream", [False, True])
def test_responses_sets_reasoning_and_calls_apart(family, stream):
    server, thought, _ = family
    tool = {"type": "function"} | WEATHER["function"]
    fields = {"model": "call", "input": "Hello", "tools": [tool], "temperature": 0, "reasoning": {"effort": "low"}}
    answer = sdk(server).responses.create(**fields, stream=stream)
    *reasoning, call = (list(answer)[-1].response if stream else answer).output
    assert (call.type, call.name, json.loads(call.arguments)) == ("function_call", "weather", ARGUMENTS)
    assert "".join(item.content[0].text for item in reasoning).strip() == thought


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "weather"}}])
def test_a_forced_call_is_made_by_a_model_that_would_answer(family, choice):
    server, _, _ = family
    fields = {"tools": [WEATHER], "tool_choice": choice, "parallel_tool_calls": False}
    _, content, [(name, arguments)], reason = chat(server, "answer", stream=False, **fields)
    assert (content, name, reason) == ("", "weather", "tool_calls")
    jsonschema.validate(arguments, PLACE)


def test_a_schema_holds_after_the_reasoning(family):
    server, thought, _ = family
    response_format = {"type": "json_schema", "json_schema": {"name": "place", "schema": PLACE}}
    reasoning, content, _, _ = chat(server, "answer", stream=False, response_format=response_format)
    assert reasoning == thought
    jsonschema.validate(json.loads(content), PLACE)


def test_the_prompt_is_llama_servers_own_and_the_next_turn_hits(llama_server, family):
    server, _, model = family
    key = fresh_key()
    fields = {"model": "call", "max_tokens": 300, "tools": [WEATHER, CLOCK]}
    messages = [{"role": "system", "content": words(300, 0)}, *user("Hello")]
    first = ask(server, key, messages=messages, **fields)
    message = first["choices"][0]["message"]
    messages += [message, {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "Rain"}]
    expected = explain(server, key, messages=messages, **fields)
    second = ask(server, key, messages=messages, **fields)
    # The first prompt's last few tokens opened the reasoning, and may be gone from the history.
    assert cached(second) >= expected["cached_tokens"] >= prompt_tokens(first) - 12
    with PlainLlama(llama_server, model, "-t", 1, "--jinja") as plain:
        assert prompt_tokens(ask(plain, messages=messages, **fields)) == prompt_tokens(second)


def test_an_explicit_breakpoint_ends_what_is_cached(family):
    server, _, _ = family
    key = fresh_key()
    fields = {"model": "answer", "prompt_cache_options": {"mode": "explicit"}}
    manual = {"type": "text", "text": words(300, 0) + ".", "prompt_cache_breakpoint": {"mode": "explicit"}}
    first, second = (ask(server, key, messages=user([manual, words(99, seed)]), **fields) for seed in range(2))
    assert 300 < first["usage"]["prompt_tokens_details"]["cache_write_tokens"] == cached(second)


def test_explain_names_the_tool_that_differs(family):
    server, _, _ = family
    key = fresh_key()
    ask(server, key, model="answer", tools=[WEATHER, CLOCK])
    other = {"type": "function", "function": {"name": "climate"}}
    found = explain(server, key, model="answer", messages=user("Hello"), tools=[WEATHER, other])
    assert found["divergence"]["place"] == "tools[1]"
