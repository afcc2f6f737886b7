"""Tests several choices for one prompt (`n`), log probabilities, and /v1/completions."""

import json
import math

import numpy as np
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion

from tests.support.chat import (
    ask,
    cached,
    complete,
    fresh_key,
    post,
    prompt_tokens,
    refusal,
    sdk,
    streamed_choices,
    strictly,
    text,
    user,
    words,
)
from tests.support.models import altered, tiny, tiny_token
from tests.support.server import Server


def test_n_choices_differ_repeat_under_a_seed_and_count_their_prompt_once(local_server):
    key = fresh_key()
    fields = {"messages": user(words(300, 0)), "n": 3, "seed": 5, "temperature": 2, "max_tokens": 6}
    first = ask(local_server, key, **fields)
    texts = [choice.message.content for choice in strictly(ChatCompletion, first).choices]
    assert (len(set(texts)), cached(first)) == (3, 0)
    assert prompt_tokens(first) == prompt_tokens(ask(local_server, **fields | {"n": 1}))

    parts = streamed_choices(local_server, key, **fields)

    def streamed_text(index):
        return "".join(part.delta.content or "" for part in parts if part.index == index)

    assert [streamed_text(index) for index in range(3)] == texts
    assert sorted(part.index for part in parts if part.finish_reason) == [0, 1, 2]


def test_logprobs_spell_the_text_and_are_the_same_streamed(local_server):
    fields = {"logprobs": True, "top_logprobs": 3, "max_tokens": 8}
    [choice] = strictly(ChatCompletion, ask(local_server, **fields)).choices
    entries = choice.logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode(errors="replace") == choice.message.content
    for entry in entries:
        probabilities = [math.exp(candidate.logprob) for candidate in entry.top_logprobs]
        assert (len(probabilities), entry.top_logprobs[0].bytes) == (3, entry.bytes)
        assert probabilities == sorted(probabilities, reverse=True)
        assert sum(probabilities) <= 1.0001

    streamed_logprobs = []
    for part in streamed_choices(local_server, **fields):
        if part.logprobs:
            streamed_logprobs += [entry.logprob for entry in part.logprobs.content]
    assert streamed_logprobs == pytest.approx([entry.logprob for entry in entries], abs=0.02)


def test_logprobs_match_the_reference_logits_and_ignore_logit_bias(tiny_server):
    reference = np.load(tiny("qwen3") / "reference.npz")
    logits = reference["logits"][-1][:294]
    logprobs = logits - np.log(np.exp(logits).sum())
    expected = np.sort(logprobs)[::-1][:5]
    answer = complete(tiny_server, prompt=reference["tokens"].tolist(), logprobs=5, max_tokens=1, logit_bias={40: 100})
    top = strictly(Completion, answer.json()).choices[0].logprobs.top_logprobs[0]
    assert sorted(top.values(), reverse=True)[:5] == pytest.approx(expected, abs=0.01)


def test_completions_share_the_chat_cache_and_take_text_or_tokens(local_server):
    key = fresh_key()
    chat = ask(local_server, key, max_tokens=6)
    prompt = "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"
    answer = complete(local_server, key, prompt=prompt).json()
    assert strictly(Completion, answer).choices[0].text == text(chat)
    assert cached(answer) >= prompt_tokens(chat) - 1

    client = sdk(local_server, key)
    fields = {"model": "any", "max_tokens": 6, "temperature": 0}
    both = client.completions.create(prompt=[[tiny_token("q")] * 9, "q" * 9], n=2, **fields)
    assert [choice.index for choice in both.choices] == [0, 1, 2, 3]
    assert len({choice.text for choice in both.choices}) == 1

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
        ({"prompt": [1], "suffix": "b"}, "suffix"),
        ({"prompt": "a", "suffix": 1}, "suffix"),
        ({"prompt": "a", "suffix": "b", "echo": True}, "echo"),
        ({"prompt": [1] * 4000, "echo": True, "logprobs": 20, "n": 20}, "echo"),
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
