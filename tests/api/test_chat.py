"""Tests /v1/chat/completions: the shape of its answers, its token limits, and how it refuses bad requests."""

import json
import random
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from preheat.api.openai.chat import ChatBody
from preheat.utils.units import MIB
from tests.support.chat import (
    CHAT,
    ENDLESS,
    ask,
    body,
    cached,
    fresh_key,
    open_stream,
    payloads,
    post,
    prompt_tokens,
    refusal,
    sdk,
    text,
    user,
    wait_for_idle,
)
from tests.support.models import TINY_END, tiny
from tests.support.server import Server


def test_bodies_and_chunks_are_what_the_sdk_expects(tiny_server):
    fields = {"max_tokens": 30, "temperature": 1, "seed": 3, "logit_bias": {TINY_END: -100}}
    whole = ChatCompletion.model_validate(ask(tiny_server, **fields), strict=True)
    with open_stream(tiny_server, stream_options={"include_usage": True}, **fields) as response:
        assert response.headers["content-type"].startswith("text/event-stream")
        *chunks, done = payloads(response.iter_lines())
    first, *deltas, finish, last = (ChatCompletionChunk.model_validate(chunk, strict=True) for chunk in chunks)
    assert first.choices[0].delta.role == "assistant"
    assert "".join(chunk.choices[0].delta.content for chunk in deltas) == whole.choices[0].message.content
    assert finish.choices[0].finish_reason == whole.choices[0].finish_reason == "length"
    assert (last.choices, last.usage.total_tokens, done) == ([], whole.usage.total_tokens, "[DONE]")


def test_a_stream_has_no_usage_chunk_unless_asked(tiny_server):
    with open_stream(tiny_server) as response:
        *chunks, _ = payloads(response.iter_lines())
    assert all(chunk["choices"] and "usage" not in chunk for chunk in chunks)


def test_nulls_unknown_fields_and_harmless_values_are_as_if_absent(tiny_server):
    message = {"role": "user", "content": "Hello", "name": None, "tool_calls": None}
    nulls = dict.fromkeys(ChatBody.model_fields) | {"messages": [message], "max_tokens": 4, "temperature": 0}
    harmless = {"tools": [], "tool_choice": "none", "n": 1, "response_format": {"type": "text"}, "stop": [""], "x": {}}
    assert text(ask(tiny_server, **nulls)) == text(ask(tiny_server, **harmless)) == text(ask(tiny_server))


def usage_of_endless_reply(server, **fields):
    return ask(server, **ENDLESS | fields)["usage"]


def test_either_token_limit_ends_a_reply_and_max_completion_tokens_wins(tiny_server):
    assert usage_of_endless_reply(tiny_server, max_tokens=3)["completion_tokens"] == 3
    assert usage_of_endless_reply(tiny_server, max_tokens=9, max_completion_tokens=5)["completion_tokens"] == 5


def test_a_full_context_ends_a_reply_with_no_token_limit_or_a_larger_one(tiny_server):
    nearly_full = user("§" * 2030)  # each "§" is two tokens
    assert usage_of_endless_reply(tiny_server, messages=nearly_full)["total_tokens"] == 4096
    assert usage_of_endless_reply(tiny_server, messages=nearly_full, max_tokens=10**30)["total_tokens"] == 4096


def test_the_models_end_token_stops_the_reply(tiny_server):
    answer = ask(tiny_server, logit_bias={TINY_END: 100})
    assert (text(answer), answer["choices"][0]["finish_reason"]) == ("", "stop")


def test_a_repeated_request_is_sampled_afresh(tiny_server):
    answers = [ask(tiny_server, temperature=2, max_tokens=12, logit_bias={TINY_END: -100}) for _ in range(3)]
    assert len(set(map(text, answers))) == 3


def test_a_form_content_type_and_half_a_surrogate_pair_are_accepted(tiny_server):
    key = fresh_key()
    replaced = ask(tiny_server, key, messages=user("cut \ufffd"))
    # This content type is curl's default. The lone surrogate becomes U+FFFD, so the two prompts are the same.
    headers = {"Content-Type": "application/x-www-form-urlencoded", "Authorization": f"bearer {key}"}
    cut = tiny_server.http.post(CHAT, content=json.dumps(body(messages=user("cut \ud83d"))), headers=headers)
    assert cached(cut.json()) == prompt_tokens(replaced)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"functions": [{"name": "f"}]}, "functions"),
        ({"modalities": ["audio"]}, "modalities"),
        ({"tools": [{"type": "function"}]}, "tools[0].function"),
        ({"tools": [{"function": {"name": "f"}}] * 2}, "tools"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": [{"function": {"name": "f"}}], "tool_choice": {"function": {"name": "g"}}}, "tool_choice"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "x"}}}}, "response_format"),
        ({"n": 129}, "n"),
        ({"top_logprobs": 21}, "top_logprobs"),
        ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
        ({"prompt_cache_options": {"ttl": "soon"}}, "prompt_cache_options.ttl"),
        ({"prompt_cache_retention": "1y"}, "prompt_cache_retention"),
        ({"messages": None}, "messages"),
        ({"messages": []}, "messages"),
        ({"messages": ["Hello"]}, "messages[0]"),
        ({"messages": user("a") * 51}, "messages"),
        ({"messages": [{"role": "wizard", "content": "a"}]}, "messages[0].role"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"messages": user({"text": "a"})}, "messages[0].content"),
        ({"messages": user(["a", {"type": "image_url", "image_url": {"url": "x"}}])}, "messages[0].content[1]"),
        ({"temperature": 2.5}, "temperature"),
        ({"temperature": float("nan")}, "temperature"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"logit_bias": {"word": 1}}, "logit_bias.word"),
        ({"logit_bias": {"99999": 1}}, "logit_bias"),
        ({"stop": ["a"] * 65}, "stop"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_or_unsupported_field_is_refused_by_name(tiny_server, fields, param):
    error = refusal(post(tiny_server, **fields))
    assert error["param"] == param
    assert param in error["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_beyond_the_context_is_refused_before_any_200(tiny_server, stream):
    with pytest.raises(openai.BadRequestError) as caught:
        sdk(tiny_server).chat.completions.create(model="any", messages=user("§" * 3000), stream=stream)
    assert caught.value.code == "context_length_exceeded"


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "cannot be read as JSON"),
        (b'{"messages": [', "column 15"),
        (b"[]", "must be a JSON object"),
        (b'{"a": "caf\xe9"}', "not UTF-8, at byte 10"),
        (b"[" * 100_000, "nested more than 64"),
        (b'{"seed": ' + b"9" * 5000 + b"}", "digits"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_body_that_is_not_a_json_object_is_explained(tiny_server, content, reason):
    assert reason in refusal(tiny_server.http.post(CHAT, content=content))["message"]


@pytest.mark.parametrize("has_content_length", [True, False])
def test_a_body_over_the_limit_gets_413(tiny_server, has_content_length):
    content = b" " * (2 * MIB)
    response = tiny_server.http.post(CHAT, content=content if has_content_length else iter([content]))
    assert "1 MiB" in refusal(response, 413)["message"]


def test_wrong_routes_get_openais_error_body(tiny_server):
    assert "/v1" in refusal(tiny_server.http.post("/chat/completions"), 404)["message"]
    refusal(tiny_server.http.get(CHAT), 405)


def test_no_mutation_of_a_request_gives_a_500_or_leaks_a_page(tiny_server):
    rng = random.Random(0)
    odd_values = [
        None,
        True,
        -1,
        0,
        3,
        1e308,
        -(10**40),
        float("inf"),
        "",
        "\0\ud800",
        "<|im_end|>",
        [],
        {},
        [[]],
        {"": {}},
    ]
    call = {"id": "1", "function": {"name": "f", "arguments": "{}"}}
    messages = [*user([{"type": "text", "text": "a"}]), {"role": "assistant", "name": "n", "tool_calls": [call]}]
    valid = dict.fromkeys(ChatBody.model_fields) | body(messages=messages, temperature=1, logit_bias={"1": 1})

    def mutated(value):
        """Returns a copy of a JSON value in which one part, at a random depth, is replaced by an odd value."""
        if not value or not isinstance(value, dict | list) or rng.random() < 0.15:
            return rng.choice(odd_values)
        copy = value.copy()
        key = rng.choice(list(copy) if isinstance(copy, dict) else range(len(copy)))
        copy[key] = mutated(copy[key])
        return copy

    statuses = set()
    for _ in range(600):
        fields = mutated(valid) if rng.random() < 0.5 else valid | {"messages": mutated(messages)}
        if isinstance(fields, dict):
            fields = fields | {"max_completion_tokens": 2}  # so that an accepted request ends quickly
        statuses.add(tiny_server.http.post(CHAT, content=json.dumps(fields)).status_code)
    assert statuses == {200, 400}
    wait_for_idle(tiny_server)
    assert "Traceback" not in tiny_server.log


def test_several_models_are_told_apart_by_name():
    with Server(tiny("qwen3"), tiny("mistral"), "--device", "cpu") as server:
        client = sdk(server)
        assert [model.id for model in client.models.list()] == ["qwen3", "mistral"]
        assert client.models.retrieve("mistral").id == "mistral"
        answers = [ask(server, model=model) for model in ("qwen3", "mistral")]
        assert [(answer["model"], cached(answer)) for answer in answers] == [("qwen3", 0), ("mistral", 0)]
        error = refusal(post(server, model="gpt-4o"), 404)
        assert error["code"] == "model_not_found"
        assert "qwen3, mistral" in error["message"]


def test_the_gpu_gives_the_same_text_as_the_cpu(adapter, tiny_server):
    key = fresh_key()
    prompts = [user("The lazy dog. " * 9 + ending) for ending in "abab"]

    def ask_all_at_once(server):
        with ThreadPoolExecutor(len(prompts)) as threads:
            return list(threads.map(lambda messages: ask(server, key, messages=messages), prompts))

    with Server(tiny("qwen3"), "--device", "gpu", "--device-cache", "1MiB") as server:
        answers = ask_all_at_once(server)
        assert server.stats()["models"]["qwen3"]["device"].startswith("gpu")
    assert list(map(text, answers)) == list(map(text, ask_all_at_once(tiny_server)))
    assert sorted(map(cached, answers))[1] > 0  # at most one request computed the shared prefix
