"""Tests `echo` on /v1/completions, which with `logprobs` scores a prompt as evaluation harnesses need."""

import pytest

from tests.support.chat import cached, complete, fresh_key, payloads, refusal
from tests.support.engine import Reference
from tests.support.models import TINY_END, tiny_token

SCORED = {"echo": True, "logprobs": 3}
TEXT = "A café, 日本<|im_end|> and the end"


def choices(server, key=None, **fields):
    return complete(server, key, **SCORED | fields).raise_for_status().json()["choices"]


def test_token_ids_get_the_reference_logprobs_cold_and_cached(any_scoring_server):
    key = fresh_key()
    reference = Reference("qwen3")
    for _ in range(2):
        [choice] = choices(any_scoring_server, key, prompt=reference.tokens, max_tokens=0)
        logprobs = choice["logprobs"]
        assert (logprobs["token_logprobs"][0], logprobs["top_logprobs"][0]) == (None, None)
        top_logprobs = [top and sorted(top.values(), reverse=True) for top in logprobs["top_logprobs"]]
        reference.check_logprobs(logprobs["token_logprobs"], top_logprobs)
    assert cached(complete(any_scoring_server, key, prompt=reference.tokens).json()) == len(reference.tokens)


@pytest.fixture(params=["tiny_server", "router"])
def any_scoring_server(request):
    return request.getfixturevalue(request.param)


def test_each_offset_points_at_its_token_in_the_text(tiny_server):
    for prompt in (TEXT, [tiny_token(letter) for letter in "abc"] + [TINY_END]):
        [choice] = choices(tiny_server, prompt=prompt, logit_bias={tiny_token("k"): 100})
        assert choice["text"] == (TEXT if prompt is TEXT else "abc<|im_end|>") + "kkkkkk"
        logprobs = choice["logprobs"]
        for token, offset in zip(logprobs["tokens"], logprobs["text_offset"], strict=True):
            assert token.startswith("bytes:") or choice["text"].startswith(token, offset)


@pytest.mark.parametrize("token", [tiny_token("k"), TINY_END, TINY_END - 1, 160], ids=["k", "end", "special", "byte"])
def test_the_one_generated_token_always_has_the_last_entry(tiny_server, token):
    [choice] = choices(tiny_server, prompt=[5, 6, 7], max_tokens=1, logit_bias={token: 100})
    assert {len(values) for values in choice["logprobs"].values()} == {4}


def test_several_prompts_and_choices_are_scored_as_if_alone_and_stream_alike(tiny_server):
    prompts = [TEXT, TEXT + " of it", [9]]
    fields = {"max_tokens": 2, "logit_bias": {tiny_token("k"): 100}}
    alone = [choices(tiny_server, prompt=[prompt], **fields)[0] for prompt in prompts]
    together = choices(tiny_server, prompt=prompts, n=2, **fields)
    streamed = complete(tiny_server, prompt=prompts, n=2, stream=True, **SCORED, **fields)
    *chunks, _ = payloads(streamed.iter_lines())
    assert len(together) == 6
    for index, choice in enumerate(together):
        expected = alone[index // 2]["logprobs"]
        parts = [chunk["choices"][0] for chunk in chunks if chunk["choices"][0]["index"] == index]
        joined = {name: [value for part in parts for value in part["logprobs"][name]] for name in expected}
        assert "".join(part["text"] for part in parts) == choice["text"] == alone[index // 2]["text"]
        for logprobs in (choice["logprobs"], joined):
            assert (logprobs["tokens"], logprobs["text_offset"]) == (expected["tokens"], expected["text_offset"])
            assert logprobs["token_logprobs"] == pytest.approx(expected["token_logprobs"], abs=0.01)


def test_token_ids_are_echoed_as_text(local_server):
    [choice] = choices(local_server, prompt=[tiny_token(letter) for letter in "abc"], logprobs=None, max_tokens=0)
    assert (choice["text"], choice["logprobs"]) == ("abc", None)


def test_a_gguf_names_the_backend_that_scores(tiny_llama):
    error = refusal(complete(tiny_llama, prompt="abc", **SCORED))
    assert error["param"] == "echo"
    assert "embedded engine" in error["message"]
