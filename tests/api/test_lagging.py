"""Tests what clients get when the engine makes tokens faster than the event loop sends them."""

import re

import pytest

from tests.support import lagging
from tests.support.chat import CHAT, ENDLESS, ask, fresh_key, open_stream, payloads, streamed_choices, text, user
from tests.support.models import altered, tiny_token
from tests.support.server import Server, bearer, wait_until

TOKENS = 40
# Each token of these replies is one letter.
LETTERS = {"logit_bias": {tiny_token(letter): 100 for letter in "abcdefgh"}, "temperature": 1, "seed": 1}
# Each API has the fields that ask for a reply, and the way to the text in one of its events.
APIS = {
    CHAT: (
        {"messages": user("Hello"), "max_tokens": TOKENS},
        lambda event: event["choices"][0]["delta"].get("content"),
    ),
    "/v1/completions": ({"prompt": "Hello", "max_tokens": TOKENS}, lambda event: event["choices"][0]["text"]),
    "/v1/responses": ({"input": "Hello", "max_output_tokens": TOKENS}, lambda event: event.get("delta")),
    "/v1/messages": (
        {"messages": user("Hello"), "max_tokens": TOKENS},
        lambda event: event.get("delta", {}).get("text"),
    ),
}


@pytest.fixture(scope="module")
def lagging_server(tmp_path_factory):
    model = altered("qwen3", tmp_path_factory.mktemp("model"), max_position_embeddings=1_000_000)
    with Server(model, "--device", "cpu", program=[lagging.__file__]) as server:
        yield server


def streamed_texts(server, route):
    fields, text_of = APIS[route]
    body = {"model": "any", "stream": True, "temperature": 0} | fields
    response = server.http.post(route, json=body, headers=bearer(fresh_key())).raise_for_status()
    return [text_of(event) for event in payloads(response.iter_lines()) if event != "[DONE]" and text_of(event)]


@pytest.mark.parametrize("route", APIS)
def test_every_api_streams_the_same_text_in_fewer_events(lagging_server, tiny_server, route):
    texts = streamed_texts(lagging_server, route)
    assert "".join(texts) == "".join(streamed_texts(tiny_server, route))
    assert 1 < len(texts) <= TOKENS // lagging.PILE_TOKENS + 2


def test_the_first_token_comes_alone_and_a_stop_string_ends_the_text_inside_a_run(lagging_server, tiny_server):
    letters = text(ask(tiny_server, fresh_key(), max_tokens=TOKENS, **LETTERS))
    stop = letters[25:30]
    _, *choices, ending = streamed_choices(lagging_server, fresh_key(), max_tokens=TOKENS, stop=stop, **LETTERS)
    assert choices[0].delta.content == letters[0]
    assert "".join(choice.delta.content for choice in choices) == letters[: letters.index(stop)]
    assert ending.finish_reason == "stop"


def test_each_token_keeps_its_own_logprobs(lagging_server):
    _, *choices, _ = streamed_choices(lagging_server, max_tokens=TOKENS, logprobs=True, **LETTERS)
    assert len(choices) == TOKENS
    assert all([entry.token for entry in choice.logprobs.content] == [choice.delta.content] for choice in choices)


def test_a_stream_that_is_cut_off_is_charged_for_its_tokens_and_not_for_its_events(lagging_server):
    received = ""
    with open_stream(lagging_server, **ENDLESS | LETTERS) as response:
        for line in response.iter_lines():
            received += "".join(event["choices"][0]["delta"]["content"] for event in payloads([line]))
            if len(received) > 20 * lagging.PILE_TOKENS:
                break
    logged = wait_until(lambda: re.search(r"status=499.* completion_tokens=(\d+)", lagging_server.log))
    assert int(logged[1]) >= len(received)
