"""Tests `preheat warm` against running servers: after it, the first real user must hit."""

import json
import re

import pytest

from tests.support.chat import ask, cached, fresh_key, prompt_tokens, user, words
from tests.support.commands import run_client
from tests.support.llama import PlainLlama
from tests.support.models import HYBRID, tiny
from tests.support.server import Server, bearer
from tests.support.upstream import USAGE, Upstream

SYSTEM = f"{words(600, 1).strip()}."


def conversation(question, system=SYSTEM):
    return [{"role": "system", "content": system}, *user(question)]


def hit_rate_of_first_user(server, key, system=SYSTEM, **fields):
    answer = ask(server, key, messages=conversation("What is new?", system), **fields)
    return cached(answer) / prompt_tokens(answer)


def save(path, *bodies):
    path.write_text("\n".join(map(json.dumps, bodies)))
    return path


@pytest.fixture
def prompt_file(tmp_path):
    path = tmp_path / "prompt.txt"
    path.write_text(f"{SYSTEM}\n")
    return path


@pytest.fixture(scope="module")
def upstream():
    with Upstream() as upstream:
        yield upstream


@pytest.fixture(scope="module")
def server(upstream, tmp_path_factory):
    """Serves a hybrid model and a stand-in upstream, to two tenants, of which one has almost no room."""
    config = tmp_path_factory.mktemp("warm") / "config.toml"
    config.write_text(f"""
        models.hybrid.source = '{tiny(HYBRID)}'
        models.relayed.source = '{upstream.url}'
        tenants.team = {{ keys = 'team', partition_by = 'user' }}
        tenants.cramped = {{ keys = 'cramped', cache_quota = '1KiB' }}
    """)
    with Server("--device", "cpu", "--config", config) as server:
        yield server


def test_the_first_user_hits_a_system_prompt_from_a_text_file(local_server, prompt_file):
    key = fresh_key()
    first = run_client("warm", f"{local_server.url}/v1/", key, prompt_file)
    assert first.exit_code == 0, first.output
    assert re.fullmatch(r"\[1/1\] .*prompt.txt: \d+ tokens cached \(0 hit already\), in [\d.]+ s\n", first.output)
    assert hit_rate_of_first_user(local_server, key) > 0.85
    again = run_client("warm", local_server.url, key, "-", input=prompt_file.read_text())
    assert re.search(r"\(\d\d\d hit already\)", again.output)


@pytest.mark.parametrize(
    "body",
    [
        {"messages": conversation("Hi"), "stream": True, "stream_options": {"include_usage": True}, "n": 3},
        {"instructions": SYSTEM, "input": "Hi", "stream": True, "max_output_tokens": 500},
    ],
    ids=["chat", "responses"],
)
def test_the_first_user_hits_a_saved_body_of_any_api(tiny_server, tmp_path, body):
    key = fresh_key()
    result = run_client("warm", tiny_server.url, key, save(tmp_path / "saved.json", body | {"model": "any"}))
    assert re.search(r": \d\d\d tokens cached \(0 hit already\)", result.output), result.output
    assert hit_rate_of_first_user(tiny_server, key) > 0.85


def test_a_raw_prompt_is_warmed_and_pinned(tiny_server, tmp_path):
    key, pins = fresh_key(), tiny_server.stats()["pins"]["active"]
    run_client("warm", tiny_server.url, key, "--ttl", "12h", save(tmp_path / "saved.json", {"prompt": SYSTEM}))
    answer = tiny_server.http.post("/v1/completions", json={"prompt": f"{SYSTEM} And"}, headers=bearer(key)).json()
    assert cached(answer) / prompt_tokens(answer) > 0.95
    assert tiny_server.stats()["pins"]["active"] == pins + 1


@pytest.mark.parametrize("system", [SYSTEM, f"{SYSTEM}\n"], ids=["stripped", "verbatim"])
def test_a_hybrid_model_hits_whether_or_not_the_application_strips_the_file(server, prompt_file, system):
    salt = fresh_key()
    options = ("--model", "hybrid", "--cache-salt", salt, "--user", "u1")
    assert run_client("warm", server.url, "team", *options, prompt_file).exit_code == 0
    assert hit_rate_of_first_user(server, "team", system, model="hybrid", cache_salt=salt, user="u1") > 0.85


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["lfm2", "gemma2"])
def test_a_gguf_that_needs_checkpoints_hits(llama_server, gguf, prompt_file, architecture):
    with Server(gguf[architecture], "--llama-args", "-np 2 -t 1") as server:
        for system in (SYSTEM, f"{SYSTEM}\n"):
            key = fresh_key()
            result = run_client("warm", server.url, key, prompt_file)
            assert result.exit_code == 0, result.output
            assert hit_rate_of_first_user(server, key, system) > 0.85


@pytest.mark.slow
def test_a_real_upstream_hits(llama_server, gguf, prompt_file):
    with PlainLlama(llama_server, gguf["llama"], "-np", 1, "-t", 1) as llama, Server(f"{llama.url}/v1") as server:
        assert "tokens sent" in run_client("warm", server.url, None, prompt_file).output
        assert "completion_tokens=1 " in server.log
        assert hit_rate_of_first_user(server, None) > 0.85


@pytest.mark.parametrize("limit", ["max_tokens", "max_completion_tokens"])
def test_an_upstream_that_refuses_prewarm_is_asked_for_one_token(server, upstream, prompt_file, limit):
    def answer_strictly(request):
        for field in sorted(request.body.keys() - {"model", "messages", "cache_salt", limit}, reverse=True):
            return 400, {"error": {"message": "Unknown parameter.", "param": field}}
        return 200, {"choices": [{"finish_reason": "length"}], "usage": USAGE}

    upstream.answer = answer_strictly
    result = run_client("warm", server.url, "team", "--model", "relayed", prompt_file)
    assert (result.exit_code, "10 tokens sent (4 hit already)" in result.output) == (0, True)
    assert upstream.received[-1].body[limit] == 1


def test_an_upstreams_error_cannot_command_the_terminal(server, upstream, prompt_file):
    upstream.answer = lambda _: (400, {"error": {"message": "\x1b]0;title\x07No."}})
    result = run_client("warm", server.url, "team", "--model", "relayed", prompt_file, color=True)
    assert (result.exit_code, result.stderr) == (1, f"{prompt_file}: \\x1b]0;title\\x07No. (HTTP 400)\n")


def test_a_prompt_that_the_server_does_not_keep_is_a_failure(server, prompt_file):
    result = run_client("warm", server.url, "cramped", "--model", "hybrid", prompt_file)
    assert result.exit_code == 1
    assert re.search(r": 0 of \d+ tokens cached", result.stdout)
    assert "cache_quota" in result.stderr


def test_bad_files_and_refused_bodies_lose_none_of_the_others(server, tmp_path):
    salt = fresh_key()
    bodies = [{"model": "hybrid", "messages": 5}, {"messages": user("Hi")}]
    saved = save(tmp_path / "saved.jsonl", *bodies, {"model": "hybrid", "messages": conversation("Hi")})
    result = run_client("warm", server.url, "team", "--cache-salt", salt, tmp_path / "absent", tmp_path, saved)
    assert result.exit_code == 1
    assert result.stdout.endswith("Warmed 1 of 5 requests.\n")
    absent, folder, invalid, unnamed = result.stderr.splitlines()
    assert "absent: No such file" in absent
    assert "Is a directory" in folder
    assert "saved.jsonl:1: Invalid messages" in invalid
    assert "--model" in unnamed
    assert hit_rate_of_first_user(server, "team", model="hybrid", cache_salt=salt) > 0.85


@pytest.mark.parametrize(("key", "message"), [(None, "needs a key. Set PREHEAT_API_KEY"), ("wrong", "refused the key")])
def test_a_missing_or_wrong_key_is_reported_once(server, prompt_file, key, message):
    result = run_client("warm", server.url, key, prompt_file, prompt_file)
    assert (result.exit_code, result.stdout, result.stderr.count(message)) == (1, "", 1)
