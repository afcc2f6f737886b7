"""A real server on the CUDA device answers as one on the CPU does, though the device samples for it."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.chat import ask, fresh_key, text
from tests.support.models import TINY_END, tiny
from tests.support.server import Server

pytestmark = pytest.mark.slow

SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}
REQUESTS = [
    {},
    {"temperature": 1, "seed": 1, "top_k": 20, "top_p": 0.9},
    {"temperature": 1, "seed": 2, "top_k": 3, "frequency_penalty": 2, "logit_bias": {65: 6}},
    {"repetition_penalty": 2},
    {"logit_bias": {TINY_END: 100}, "min_tokens": 4},
    {"logprobs": True, "top_logprobs": 3},
    {"response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}}},
]


@pytest.fixture(scope="module")
def cuda_server(triton):
    with Server(tiny("qwen3"), "--device", "cuda", "--device-cache", "128KiB") as server:
        yield server


def logprobs(answer):
    tokens = (answer["choices"][0].get("logprobs") or {}).get("content", [])
    return [entry["logprob"] for token in tokens for entry in [token, *token["top_logprobs"]]]


def assert_same_answers(actual, expected):
    assert text(actual) == text(expected)
    assert actual["usage"] == expected["usage"]
    assert logprobs(actual) == pytest.approx(logprobs(expected), abs=0.02)


@pytest.mark.parametrize("fields", REQUESTS, ids=lambda fields: "-".join(fields))
def test_a_reply_is_the_cpus(cuda_server, tiny_server, fields):
    answers = [ask(server, fresh_key(), max_tokens=7, **fields) for server in (cuda_server, tiny_server)]
    assert_same_answers(*answers)
    assert cuda_server.stats()["models"]["qwen3"]["device"].startswith("cuda")


def test_replies_in_one_batch_are_the_cpus(cuda_server, tiny_server):
    with ThreadPoolExecutor(len(REQUESTS)) as threads:
        answers = list(threads.map(lambda fields: ask(cuda_server, fresh_key(), max_tokens=7, **fields), REQUESTS))
    for answer, fields in zip(answers, REQUESTS, strict=True):
        assert_same_answers(answer, ask(tiny_server, fresh_key(), max_tokens=7, **fields))
