"""These tests check that a real server tells the eviction policy how its replies end."""

import random

import pytest

from tests.support.chat import ask, cached, prompt_tokens, user, words
from tests.support.models import tiny
from tests.support.server import Server
from tests.support.tools import CLOCK

MAX_ROUNDS = 40
HITS_IN_A_ROW = 8
CALLING = {"tool_choice": {"type": "function", "function": {"name": "clock"}}, "max_tokens": 100}
ANSWERING = {"max_tokens": 1}


@pytest.fixture(params=["embedded", "embedded hybrid", "llama.cpp", "llama.cpp hybrid"])
def small_server(request):
    """Serves a tiny model whose cache has room for about three of the conversations below, in all."""
    is_hybrid = "hybrid" in request.param
    if "embedded" in request.param:
        model, size = (tiny("lfm2"), "730KiB") if is_hybrid else (tiny("qwen3"), "2600KiB")
        flags = ["--device", "cpu", "--device-cache", size, "--ram-cache", "0"]
    else:
        request.getfixturevalue("llama_server")
        model = request.getfixturevalue("gguf")["lfm2" if is_hybrid else "llama"]
        flags = ["--llama-args", "-np 1 -t 1", "--ram-cache", "560KiB" if is_hybrid else "1000KiB"]
    with Server(model, *flags, "--disk-cache", "0") as server:
        yield server


def tool_result_hits(server, rng):
    """Starts five conversations, and says whether the one that called a tool is still cached when it comes back.

    That is the first or the second, so at least three newer ones end their turns while it waits.
    """

    def reply_to(messages, fields):
        return ask(server, messages=messages, tools=[CLOCK], reasoning_effort="none", **fields)

    caller = rng.randrange(2)
    for number in range(5):
        messages = user(words(700, rng.random()))
        answer = reply_to(messages, CALLING if number == caller else ANSWERING)
        if number == caller:
            question_tokens = prompt_tokens(answer)
            call = answer["choices"][0]["message"]
            result = {"role": "tool", "tool_call_id": call["tool_calls"][0]["id"], "content": "noon"}
            continued = [*messages, call, result]
    return cached(reply_to(continued, ANSWERING)) >= 0.9 * question_tokens


@pytest.mark.slow
def test_a_conversation_that_waits_for_a_tool_outlives_newer_ones_whose_turns_have_ended(small_server):
    rng = random.Random(0)
    hits = [tool_result_hits(small_server, rng)]
    assert not hits[0], "with nothing learnt yet, the least recently used conversation goes"
    # A conversation that is much later than any before it counts as gone, so a stall of the machine may cost a round.
    while hits[-HITS_IN_A_ROW:] != [True] * HITS_IN_A_ROW:
        assert len(hits) < MAX_ROUNDS, hits
        hits.append(tool_result_hits(small_server, rng))
