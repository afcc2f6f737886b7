import pytest

from tests.support.chat import ask, cached, explain, fresh_key, open_stream, post, prompt_tokens, user, words
from tests.support.models import tiny
from tests.support.server import Server, wait_until
from tests.support.tools import CLOCK, WEATHER

EXPLICIT = {"prompt_cache_options": {"mode": "explicit"}}
MARKS = {"prompt_cache_breakpoint": {"mode": "explicit"}, "cache_control": {"type": "ephemeral"}}


def part(text, mark=None):
    return {"type": "text", "text": text} | ({mark: MARKS[mark]} if mark else {})


def written(answer):
    return answer["usage"]["prompt_tokens_details"]["cache_write_tokens"]


def tokens_in(server, text):
    return prompt_tokens(server.http.post("/v1/completions", json={"prompt": text, "max_tokens": 1}).json())


@pytest.mark.parametrize("mark", MARKS)
def test_explicit_mode_caches_exactly_up_to_the_last_breakpoint(local_server, mark):
    key, manual = fresh_key(), words(200, 0) + "."
    messages = user([part(manual, mark), part(words(100, 1))])
    length = tokens_in(local_server, f"<|im_start|>user\n{manual}")
    first, second = (ask(local_server, key, messages=messages, **EXPLICIT) for _ in range(2))
    assert [(cached(answer), written(answer)) for answer in (first, second)] == [(0, length), (length, 0)]
    assert first["choices"] == second["choices"]
    assert explain(local_server, key, messages=messages, **EXPLICIT)["reason"] == "not_written"


def test_a_breakpoint_on_a_tool_follows_its_definition(local_server):
    key, tools = fresh_key(), [WEATHER | {"cache_control": MARKS["cache_control"]}, CLOCK]
    ask(local_server, key, tools=tools, **EXPLICIT)
    left = explain(local_server, key, messages=user("Hello"), tools=tools)
    whole = ask(local_server, key := fresh_key(), tools=tools)
    other = explain(local_server, key, messages=user("Hello"), tools=[WEATHER])
    assert left["cached_tokens"] + len("\n") == other["cached_tokens"] < prompt_tokens(whole)


def test_explicit_mode_without_a_breakpoint_neither_reads_nor_writes(local_server):
    key, messages = fresh_key(), user(words(200, 0))
    answers = [ask(local_server, key, messages=messages, **fields) for fields in (EXPLICIT, {}, EXPLICIT)]
    assert [(cached(answer), bool(written(answer))) for answer in answers] == [(0, False), (0, True), (0, False)]


def test_headers_give_the_request_id_and_the_hit(local_server):
    key = fresh_key()
    cold, warm = post(local_server, key), post(local_server, key)
    with open_stream(local_server, key) as streamed:
        streamed.read()
    answers = [cold, warm, streamed, post(local_server, key, n=0)]
    assert len({answer.headers["x-request-id"] for answer in answers}) == 4
    hits = [(int(own.headers["x-preheat-cached-tokens"]), own.headers["x-preheat-cache-tier"]) for own in answers[:3]]
    assert hits == [(0, "none"), *[(cached(warm.json()), "device")] * 2]


@pytest.fixture(params=["embedded", "llama.cpp"])
def serve(request, tmp_path):
    """Starts servers on one folder, whose disk tier is the largest and has room for some six prompts."""
    arguments = [tiny("qwen3"), "--device", "cpu", "--device-cache", "512KiB"]
    if request.param == "llama.cpp":
        request.getfixturevalue("llama_server")
        arguments = [request.getfixturevalue("gguf")["llama"], "--llama-args", "-np 1 -t 1"]
    return lambda: Server(*arguments, "--cache-dir", tmp_path, "--ram-cache", 0, "--disk-cache", "1200KiB")


def is_cached(server, seed):
    found = explain(server, messages=user(words(300, seed)))
    return found["cached_tokens"] >= found["prompt_tokens"] - 1


def test_a_pin_survives_a_restart_and_a_flood_and_ends_on_time(serve):
    with serve() as server:
        ask(server, messages=user(words(300, "long")), prompt_cache_options={"ttl": "30m"})
        ask(server, messages=user(words(300, "short")), prompt_cache_options={"ttl": "1s"})
        ask(server, messages=user(words(300, "none")))
    with serve() as server:
        assert all(is_cached(server, seed) for seed in ("long", "short", "none"))
        wait_until(lambda: server.stats()["pins"] == {"active": 1, "broken": 0})
        for seed in range(30):
            ask(server, messages=user(words(300, seed)))
        assert [is_cached(server, seed) for seed in ("long", "short", "none")] == [True, False, False]
        assert explain(server, messages=user(words(300, "none")))["reason"] == "evicted"
        answer = ask(server, messages=user(words(300, "none")))
        assert server.stats()["lost_tokens"]["evicted"] == prompt_tokens(answer) - cached(answer)


def test_in_memory_hits_and_never_reaches_the_disk(serve, tmp_path):
    with serve() as server:
        for _ in range(2):
            answer = ask(server, messages=user(words(300, 0)), prompt_cache_retention="in_memory")
        assert cached(answer) >= prompt_tokens(answer) - 1
    assert not list(tmp_path.glob("tenant-*/*"))
