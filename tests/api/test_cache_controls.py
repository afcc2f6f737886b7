"""Tests the request fields that steer the cache (breakpoints, pins, retention), and the headers that report a hit."""

import pytest

from tests.support.chat import ask, cached, explain, fresh_key, open_stream, post, prompt_tokens, user, words
from tests.support.models import tiny
from tests.support.server import Server, wait_until
from tests.support.tools import CLOCK, WEATHER

EXPLICIT = {"prompt_cache_options": {"mode": "explicit"}}
# Either field sets a breakpoint: the first is OpenAI's spelling, and the second is Anthropic's.
BREAKPOINTS = {"prompt_cache_breakpoint": {"mode": "explicit"}, "cache_control": {"type": "ephemeral"}}


def text_part(text):
    return {"type": "text", "text": text}


def written(answer):
    """Returns the number of prompt tokens that the request wrote to the cache."""
    return answer["usage"]["prompt_tokens_details"]["cache_write_tokens"]


def count_tokens(server, text):
    """Returns the length of the text in tokens, with no chat template around it."""
    return prompt_tokens(server.http.post("/v1/completions", json={"prompt": text, "max_tokens": 1}).json())


@pytest.mark.parametrize("field", BREAKPOINTS)
def test_explicit_mode_caches_exactly_up_to_the_last_breakpoint(local_server, field):
    key = fresh_key()
    prefix = words(200, 0) + "."
    messages = user([text_part(prefix) | {field: BREAKPOINTS[field]}, text_part(words(100, 1))])
    prefix_tokens = count_tokens(local_server, f"<|im_start|>user\n{prefix}")

    first = ask(local_server, key, messages=messages, **EXPLICIT)
    second = ask(local_server, key, messages=messages, **EXPLICIT)
    assert (cached(first), written(first)) == (0, prefix_tokens)
    assert (cached(second), written(second)) == (prefix_tokens, 0)
    assert first["choices"] == second["choices"]
    assert explain(local_server, key, messages=messages, **EXPLICIT)["reason"] == "not_written"


def test_a_breakpoint_on_a_tool_follows_its_definition(local_server):
    tools = [WEATHER | {"cache_control": BREAKPOINTS["cache_control"]}, CLOCK]
    key = fresh_key()
    ask(local_server, key, tools=tools, **EXPLICIT)
    up_to_breakpoint = explain(local_server, key, messages=user("Hello"), tools=tools)["cached_tokens"]

    # To find where the first tool ends, another tenant caches the whole prompt and then leaves the second tool out.
    other_key = fresh_key()
    whole = ask(local_server, other_key, tools=tools)
    up_to_second_tool = explain(local_server, other_key, messages=user("Hello"), tools=[WEATHER])["cached_tokens"]
    assert up_to_breakpoint + len("\n") == up_to_second_tool < prompt_tokens(whole)


def test_explicit_mode_without_a_breakpoint_neither_reads_nor_writes(local_server):
    key = fresh_key()
    messages = user(words(200, 0))
    answers = [ask(local_server, key, messages=messages, **fields) for fields in (EXPLICIT, {}, EXPLICIT)]
    assert [(cached(answer), bool(written(answer))) for answer in answers] == [(0, False), (0, True), (0, False)]


def test_headers_give_the_request_id_and_the_hit(local_server):
    def reported_hit(response):
        return int(response.headers["x-preheat-cached-tokens"]), response.headers["x-preheat-cache-tier"]

    key = fresh_key()
    cold = post(local_server, key)
    warm = post(local_server, key)
    with open_stream(local_server, key) as streamed:
        streamed.read()
    refused = post(local_server, key, n=0)

    assert len({response.headers["x-request-id"] for response in (cold, warm, streamed, refused)}) == 4
    assert reported_hit(cold) == (0, "none")
    assert reported_hit(warm) == reported_hit(streamed) == (cached(warm.json()), "device")


@pytest.fixture(params=["embedded", "llama.cpp"])
def start_server(request, tmp_path):
    """Returns a function that starts a server, always on the same cache folder.

    The disk is the server's largest tier, and has room for about six prompts.
    """
    if request.param == "llama.cpp":
        request.getfixturevalue("llama_server")
        arguments = [request.getfixturevalue("gguf")["llama"], "--llama-args", "-np 1 -t 1"]
    else:
        arguments = [tiny("qwen3"), "--device", "cpu", "--device-cache", "512KiB"]
    return lambda: Server(*arguments, "--cache-dir", tmp_path, "--ram-cache", 0, "--disk-cache", "1200KiB")


def prompt(seed):
    return user(words(300, seed))


def is_cached(server, seed):
    """Says whether the whole of `prompt(seed)` would hit, bar the last token, which llama.cpp always computes."""
    explanation = explain(server, messages=prompt(seed))
    return explanation["cached_tokens"] >= explanation["prompt_tokens"] - 1


@pytest.mark.slow
def test_a_pin_survives_a_restart_and_a_flood_and_ends_on_time(start_server):
    with start_server() as server:
        ask(server, messages=prompt("long"), prompt_cache_options={"ttl": "30m"})
        ask(server, messages=prompt("short"), prompt_cache_options={"ttl": "1s"})
        ask(server, messages=prompt("none"))
    with start_server() as server:
        assert all(is_cached(server, seed) for seed in ("long", "short", "none"))
        wait_until(lambda: server.stats()["pins"] == {"active": 1, "broken": 0})

        for seed in range(30):
            ask(server, messages=prompt(seed))
        assert [is_cached(server, seed) for seed in ("long", "short", "none")] == [True, False, False]

        assert explain(server, messages=prompt("none"))["reason"] == "evicted"
        answer = ask(server, messages=prompt("none"))
        assert server.stats()["lost_tokens"]["evicted"] == prompt_tokens(answer) - cached(answer)


def test_in_memory_retention_hits_and_never_reaches_the_disk(start_server, tmp_path):
    with start_server() as server:
        ask(server, messages=prompt(0), prompt_cache_retention="in_memory")
        repeat = ask(server, messages=prompt(0), prompt_cache_retention="in_memory")
        assert cached(repeat) >= prompt_tokens(repeat) - 1
    assert not list(tmp_path.glob("tenant-*/*"))
