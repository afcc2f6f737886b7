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
    """Serves a hybrid model and a stand-in upstream, to a tenant with room and to one with almost none."""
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
        {
            "system": [{"type": "text", "text": SYSTEM, "cache_control": {"type": "ephemeral"}}],
            "messages": user("Hi"),
            "stream": True,
            "max_tokens": 32_000,
        },
    ],
    ids=["chat", "responses", "messages"],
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
def test_a_gguf_that_needs_checkpoints_hits_more_prompts_than_it_has_slots(llama_server, gguf, tmp_path, architecture):
    prompts = {tmp_path / f"{seed}.txt": f"{words(900 + 300 * seed, seed).strip()}\n" for seed in range(4)}
    for path, text in prompts.items():
        path.write_text(text)
    with Server(gguf[architecture], "--llama-args", "-np 2 -t 1") as server:
        result = run_client("warm", server.url, None, *prompts)
        assert result.exit_code == 0, result.output
        for text in prompts.values():
            assert hit_rate_of_first_user(server, None, text) > 0.9
            assert hit_rate_of_first_user(server, None, text.strip()) > 0.9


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
    assert (result.exit_code, result.stderr) == (1, f"{prompt_file}: \\u001b]0;title\\u0007No. (HTTP 400)\n")


def test_a_prompt_that_the_server_does_not_keep_is_a_failure(server, prompt_file):
    result = run_client("warm", server.url, "cramped", "--model", "hybrid", prompt_file)
    assert result.exit_code == 1
    assert re.search(r": 0 of \d+ tokens cached", result.stdout)
    assert "cache_quota" in result.stderr


@pytest.mark.slow
def test_prompts_that_push_each_other_out_are_a_failure(tmp_path):
    saved = save(tmp_path / "saved.jsonl", *({"prompt": words(600, seed)} for seed in range(6)))
    tiers = ("--device-cache", "1MiB", "--ram-cache", 0, "--disk-cache", 0)
    with Server(tiny("qwen3"), "--device", "cpu", *tiers) as server:
        result = run_client("warm", server.url, None, saved)
    assert result.exit_code == 1
    assert "Later prompts pushed out" in result.stderr


def test_explicit_mode_is_kept_and_what_it_leaves_out_is_no_failure(tiny_server, tmp_path):
    system = {"role": "system", "content": SYSTEM, "prompt_cache_breakpoint": {}}
    body = {"messages": [system, *user(words(200, 2))], "prompt_cache_options": {"mode": "explicit"}}
    result = run_client("warm", tiny_server.url, fresh_key(), save(tmp_path / "saved.json", body))
    assert result.exit_code == 0
    kept, total = map(int, re.search(r": (\d+) of (\d+) tokens cached", result.stdout).groups())
    assert 200 <= total - kept < 230


def test_a_rate_limit_is_waited_out(server, upstream, prompt_file):
    answers = iter([(429, {"error": {"message": "Slow down."}}), (200, {"choices": [], "usage": USAGE})])
    upstream.answer = lambda _: next(answers)
    assert run_client("warm", server.url, "team", "--model", "relayed", prompt_file).exit_code == 0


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
