"""`n`, logprobs, and /v1/completions."""

import json
import math

import numpy as np
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.support.chat import (
    ask,
    cached,
    fresh_key,
    open_stream,
    payloads,
    post,
    prompt_tokens,
    refusal,
    sdk,
    strictly,
    user,
    words,
)
from tests.support.models import altered, tiny
from tests.support.server import Server, bearer


def complete(server, key=None, **fields):
    return server.http.post("/v1/completions", json={"max_tokens": 6, "temperature": 0} | fields, headers=bearer(key))


def test_n_choices_differ_repeat_under_a_seed_and_count_their_prompt_once(local_server):
    key, fields = fresh_key(), {"messages": user(words(300, 0)), "n": 3, "seed": 5, "temperature": 2, "max_tokens": 6}
    first = ask(local_server, key, **fields)
    texts = [choice.message.content for choice in strictly(ChatCompletion, first).choices]
    assert (len(set(texts)), cached(first)) == (3, 0)
    assert prompt_tokens(first) == prompt_tokens(ask(local_server, **fields | {"n": 1}))
    with open_stream(local_server, key, **fields) as response:
        parts = [strictly(ChatCompletionChunk, chunk).choices[0] for chunk in payloads(response.iter_lines())[:-1]]
    assert ["".join(part.delta.content or "" for part in parts if part.index == at) for at in range(3)] == texts
    assert sorted(part.index for part in parts if part.finish_reason) == [0, 1, 2]


def test_logprobs_spell_the_text_and_are_the_same_streamed(local_server):
    fields = {"logprobs": True, "top_logprobs": 3, "max_tokens": 8}
    [choice] = strictly(ChatCompletion, ask(local_server, **fields)).choices
    entries = choice.logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode(errors="replace") == choice.message.content
    for entry in entries:
        chances = [math.exp(other.logprob) for other in entry.top_logprobs]
        assert (len(chances), entry.top_logprobs[0].bytes) == (3, entry.bytes)
        assert chances == sorted(chances, reverse=True)
        assert sum(chances) <= 1.0001
    with open_stream(local_server, **fields) as response:
        parts = [strictly(ChatCompletionChunk, chunk).choices[0] for chunk in payloads(response.iter_lines())[:-1]]
    again = [entry.logprob for part in parts if part.logprobs for entry in part.logprobs.content]
    assert again == pytest.approx([entry.logprob for entry in entries], abs=0.02)


def test_logprobs_are_the_models_own(tiny_server):
    reference = np.load(tiny("qwen3") / "reference.npz")
    logits = reference["logits"][-1][:294]
    expected = np.sort(logits - np.log(np.exp(logits).sum()))[::-1][:5]
    answer = complete(tiny_server, prompt=reference["tokens"].tolist(), logprobs=5, max_tokens=1, logit_bias={40: 100})
    top = strictly(Completion, answer.json()).choices[0].logprobs.top_logprobs[0]
    assert sorted(top.values(), reverse=True)[:5] == pytest.approx(expected, abs=0.01)


def test_text_and_tokens_are_the_same_prompt_and_share_chats_cache(local_server):
    client = sdk(local_server, key := fresh_key())
    chat = ask(local_server, key, max_tokens=6)
    prompt = "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"
    answer = complete(local_server, key, prompt=prompt).json()
    assert strictly(Completion, answer).choices[0].text == chat["choices"][0]["message"]["content"]
    assert cached(answer) >= prompt_tokens(chat) - 1
    fields = {"model": "any", "max_tokens": 6, "temperature": 0}
    both = client.completions.create(prompt=[[ord("q") - 33] * 9, "q" * 9], n=2, **fields)
    assert ([c.index for c in both.choices], len({c.text for c in both.choices})) == ([0, 1, 2, 3], 1)
    chunks = client.completions.create(prompt="q" * 9, stream=True, echo=True, **fields)
    assert "".join(chunk.choices[0].text for chunk in chunks) == "q" * 9 + both.choices[0].text


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({}, "prompt"),
        ({"prompt": ""}, "prompt"),
        ({"prompt": []}, "prompt"),
        ({"prompt": [1, 99999]}, "prompt"),
        ({"prompt": [-1]}, "prompt"),
        ({"prompt": [1, "a"]}, "prompt"),
        ({"prompt": "a", "suffix": "b"}, "suffix"),
        ({"prompt": "a", "echo": True, "logprobs": 1}, "echo"),
    ],
    ids=json.dumps,
)
def test_a_bad_prompt_is_refused_by_name(local_server, fields, param):
    assert refusal(complete(local_server, **fields))["param"] == param


def test_a_model_with_no_template_completes_and_says_why_it_cannot_chat(tmp_path):
    (altered("qwen3", tmp_path) / "chat_template.jinja").unlink()
    with Server(tmp_path, "--device", "cpu") as server:
        assert complete(server, prompt="Hello").json()["usage"]["completion_tokens"] == 6
        assert "/v1/completions" in refusal(post(server))["message"]
