"""SmolLM2-135M-Instruct, behind a real server, through the openai SDK."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from preheat.chat import Conversation, Message
from preheat.frontend.text_model import read_text_model
from tests.support.chat import fresh_key, sdk, user
from tests.support.models import FIXTURES, SMOLLM2
from tests.support.server import Server

SYSTEM = {"role": "system", "content": "You answer briefly. " + "Here is a fact that does not matter. " * 20}


def create(client, messages, **fields):
    fields = {"max_tokens": 16, "temperature": 0} | fields
    return client.chat.completions.create(model="any", messages=messages, **fields)


def cached(answer):
    return answer.usage.prompt_tokens_details.cached_tokens


@pytest.fixture
def client(smollm2_server):
    return sdk(smollm2_server)


def test_greedy_text_equals_transformers_cold_and_warm(client):
    *plain, with_call = json.loads((FIXTURES / "smollm2.json").read_text())
    for _ in range(2):
        for case in plain:
            answer = create(client, case["messages"], max_tokens=24)
            assert answer.choices[0].message.content == case["greedy"]
            assert answer.usage.prompt_tokens == len(case["tokens"])
        # Its template drops a call, which chat does not allow. So this one goes as tokens.
        answer = client.completions.create(model="any", prompt=with_call["tokens"], max_tokens=24, temperature=0)
        assert answer.choices[0].text == with_call["greedy"]


def test_a_repeat_is_cached_whole(client):
    first, repeat = (create(client, [SYSTEM, *user("What is the capital of France?")]) for _ in range(2))
    assert (cached(first), first.usage.prompt_tokens_details.cache_write_tokens) == (0, first.usage.prompt_tokens)
    assert (cached(repeat), repeat.usage.prompt_tokens_details.cache_write_tokens) == (first.usage.prompt_tokens, 0)
    assert repeat.choices == first.choices
    assert first.choices[0].finish_reason == "stop"


def test_a_branch_hits_to_the_exact_token(client, smollm2):
    branches = [[SYSTEM, *user(f"What is the capital of {country}?")] for country in ("France", "Spain")]
    model = read_text_model(smollm2, 49152)
    a, b = (model.prompt(Conversation(tuple(Message(**m) for m in branch))) for branch in branches)
    common = next(at for at in range(len(a)) if a[at] != b[at])
    assert common % 16
    assert [cached(create(client, branch)) for branch in branches] == [0, common]


def test_a_follow_up_hits_through_the_reply(client):
    messages = [SYSTEM, *user("What is the capital of France?")]
    first = create(client, messages)
    second = create(client, [*messages, first.choices[0].message, *user("And of Spain?")])
    assert cached(second) == first.usage.total_tokens - 1  # the end token was sampled, and never computed
    assert "Madrid" in second.choices[0].message.content


def test_another_key_or_salt_gets_nothing(smollm2_server, client):
    messages = [SYSTEM, *user("Hello")]
    length = create(client, messages, max_tokens=1).usage.prompt_tokens
    assert cached(create(sdk(smollm2_server, fresh_key()), messages, max_tokens=1)) == 0
    salted = [create(client, messages, max_tokens=1, extra_body={"cache_salt": salt}) for salt in "aba"]
    assert list(map(cached, salted)) == [0, 0, length]
    assert cached(create(client, messages, max_tokens=1, prompt_cache_key="only a hint")) == length


def test_eight_requests_at_once_compute_their_prefix_once(client):
    with ThreadPoolExecutor(8) as threads:
        answers = list(threads.map(lambda n: create(client, [SYSTEM, *user(str(n))], max_tokens=1), range(8)))
    prefix = answers[0].usage.prompt_tokens - 7  # the digit, and the template's six tokens after it
    assert sorted(map(cached, answers)) == [0] + [prefix] * 7


def test_a_stream_joins_to_the_whole_answer_and_hides_the_stop(client):
    messages = user("What is the capital of France?")
    whole = create(client, messages, stop="nce is Pa")
    chunks = list(create(client, messages, stop=["nce is Pa"], stream=True))
    assert whole.choices[0].message.content == "The capital of Fra"
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "The capital of Fra"
    assert whole.choices[0].finish_reason == chunks[-1].choices[0].finish_reason == "stop"


def test_the_hubs_offline_cache_is_enough(smollm2):
    with Server(SMOLLM2, "--device", "cpu", env={"HF_HUB_OFFLINE": "1"}) as server:
        assert [model.id for model in sdk(server).models.list()] == [SMOLLM2]
