"""Tests replies and cache hits with a trained model, SmolLM2-135M-Instruct, through the OpenAI SDK."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from preheat.chat import Conversation, Message
from preheat.frontend.text_model import read_text_model
from tests.support.chat import fresh_key, sdk, user
from tests.support.models import FIXTURES, SMOLLM2
from tests.support.server import Server

SMOLLM2_VOCAB_SIZE = 49152
SYSTEM = {"role": "system", "content": "You answer briefly. " + "Here is a fact that does not matter. " * 20}


def create(client, messages, **fields):
    """Sends a short, greedy chat request through the SDK."""
    fields = {"max_tokens": 16, "temperature": 0} | fields
    return client.chat.completions.create(model="any", messages=messages, **fields)


def cached(answer):
    return answer.usage.prompt_tokens_details.cached_tokens


def written(answer):
    return answer.usage.prompt_tokens_details.cache_write_tokens


@pytest.fixture
def client(smollm2_server):
    """Returns an SDK client for a new tenant, whose cache is empty."""
    return sdk(smollm2_server)


def test_greedy_text_equals_transformers_cold_and_warm(client):
    *plain_cases, case_with_call = json.loads((FIXTURES / "smollm2.json").read_text())
    for _ in range(2):
        for case in plain_cases:
            answer = create(client, case["messages"], max_tokens=24)
            assert answer.choices[0].message.content == case["greedy"]
            assert answer.usage.prompt_tokens == len(case["tokens"])
        # SmolLM2's template drops tool calls, which preheat's chat route does not allow, so this case goes as tokens.
        answer = client.completions.create(model="any", prompt=case_with_call["tokens"], max_tokens=24, temperature=0)
        assert answer.choices[0].text == case_with_call["greedy"]


def test_a_repeat_is_cached_whole(client):
    messages = [SYSTEM, *user("What is the capital of France?")]
    first = create(client, messages)
    repeat = create(client, messages)
    assert (cached(first), written(first)) == (0, first.usage.prompt_tokens)
    assert (cached(repeat), written(repeat)) == (first.usage.prompt_tokens, 0)
    assert repeat.choices == first.choices
    assert first.choices[0].finish_reason == "stop"


def test_a_branch_hits_to_the_exact_token(client, smollm2):
    branches = [[SYSTEM, *user(f"What is the capital of {country}?")] for country in ("France", "Spain")]
    model = read_text_model(smollm2, SMOLLM2_VOCAB_SIZE)

    def tokenize(messages):
        return model.prompt(Conversation(tuple(Message(**message) for message in messages)))

    france, spain = map(tokenize, branches)
    common = next(index for index in range(len(france)) if france[index] != spain[index])
    assert common % 16  # the prompts part in the middle of a page
    assert [cached(create(client, branch)) for branch in branches] == [0, common]


def test_a_follow_up_hits_through_the_reply(client):
    messages = [SYSTEM, *user("What is the capital of France?")]
    first = create(client, messages)
    second = create(client, [*messages, first.choices[0].message, *user("And of Spain?")])
    assert cached(second) == first.usage.total_tokens - 1  # the end token was sampled, and never computed
    assert "Madrid" in second.choices[0].message.content


def test_another_api_key_or_salt_misses_but_another_prompt_cache_key_hits(smollm2_server, client):
    messages = [SYSTEM, *user("Hello")]
    length = create(client, messages, max_tokens=1).usage.prompt_tokens
    assert cached(create(sdk(smollm2_server, fresh_key()), messages, max_tokens=1)) == 0
    salted = [create(client, messages, max_tokens=1, extra_body={"cache_salt": salt}) for salt in "aba"]
    assert list(map(cached, salted)) == [0, 0, length]
    assert cached(create(client, messages, max_tokens=1, prompt_cache_key="only a hint")) == length


def test_eight_requests_at_once_compute_their_prefix_once(client):
    prompts = [[SYSTEM, *user(str(digit))] for digit in range(8)]
    with ThreadPoolExecutor(8) as threads:
        answers = list(threads.map(lambda messages: create(client, messages, max_tokens=1), prompts))
    prefix = answers[0].usage.prompt_tokens - 7  # the digit, and the template's six tokens after it
    assert sorted(map(cached, answers)) == [0] + [prefix] * 7


def test_a_stream_joins_to_the_whole_answer_and_hides_the_stop_string(client):
    messages = user("What is the capital of France?")
    whole = create(client, messages, stop="nce is Pa")
    chunks = list(create(client, messages, stop=["nce is Pa"], stream=True))
    assert whole.choices[0].message.content == "The capital of Fra"
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "The capital of Fra"
    assert whole.choices[0].finish_reason == chunks[-1].choices[0].finish_reason == "stop"


def test_a_downloaded_model_is_served_with_the_hub_offline(smollm2):
    with Server(SMOLLM2, "--device", "cpu", env={"HF_HUB_OFFLINE": "1"}) as server:
        assert [model.id for model in sdk(server).models.list()] == [SMOLLM2]
