"""A real llama-server, managed by a real preheat."""

import base64
import json
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from preheat.backends.llamacpp.saver import IDLE_SECONDS
from tests.support.chat import (
    ask,
    cached,
    fresh_key,
    open_stream,
    payloads,
    post,
    prompt_tokens,
    sdk,
    text,
    user,
    words,
)
from tests.support.gguf_files import convert, write_projector, write_tiny
from tests.support.llama import PlainLlama
from tests.support.models import FIXTURES
from tests.support.server import Server, clean_environment, wait_until

pytestmark = pytest.mark.usefixtures("llama_server")
OPENING = len("<|im_start|>assistant\n") - len("<|im_start|>") + 1  # the generation prompt's tokens
ENDLESS = {"max_tokens": None}


SYSTEM = {"role": "system", "content": words(600, "system")}


def serve(model, folder, flags="", *more, **options):
    return Server(model, "--cache-dir", folder, "--llama-args", f"-np 2 -t 1 {flags}", *more, **options)


def details(server):
    return next(iter(server.stats()["models"].values()))


@pytest.fixture(scope="module")
def server(llama_server, gguf, tmp_path_factory):
    with serve(gguf["llama"], tmp_path_factory.mktemp("cache")) as server:
        yield server


class Conversation:
    def __init__(self, number):
        self.number, self.messages, self.last = number, [SYSTEM], None

    def turn(self, server, key=None):
        """Returns the answer, and how many tokens of it the previous turn computed."""
        self.messages += user(f"{self.number} {words(80, len(self.messages))}")
        known = self.last["usage"]["total_tokens"] - 1 if self.last else 0
        self.last = ask(server, key, messages=self.messages, max_tokens=8)
        self.messages.append(self.last["choices"][0]["message"])
        return self.last, known

    def cold(self, server):
        return ask(server, fresh_key(), messages=self.messages[:-1], max_tokens=8)


@pytest.mark.parametrize("flags", ["", "-fa off", "-fa on -ctk q8_0 -ctv q8_0 --kv-unified"])
def test_six_conversations_share_two_slots_and_outlive_a_restart(gguf, tmp_path, flags):
    conversations = [Conversation(number) for number in range(6)]
    shared = 1 + len(f"system\n{SYSTEM['content']}") + 3 + len("user\n")
    with serve(gguf["llama"], tmp_path, flags) as server:
        assert (details(server)["cache_mode"], details(server)["isolation"]) == ("pages", "enforced")
        assert [cached(conversation.turn(server)[0]) for conversation in conversations] == [0] + [shared] * 5
        for conversation in conversations * 2:
            answer, known = conversation.turn(server)
            assert cached(answer) == known
        cold = conversation.cold(server)
        assert (cached(cold), text(cold)) == (0, text(answer))
    with serve(gguf["llama"], tmp_path, flags) as server:
        for conversation in conversations[::-1]:
            answer, known = conversation.turn(server)
            assert cached(answer) == known
        assert server.stats()["tiers"]["disk"]["hit_tokens"] > known
        assert text(conversation.cold(server)) == text(answer)


def test_a_real_model_gives_transformers_text_cold_and_restored(smollm2, tmp_path):
    model, cases = convert(smollm2, tmp_path / "smollm2.gguf"), json.loads((FIXTURES / "smollm2.json").read_text())
    for warm in (False, True):
        with Server(model, "--cache-dir", tmp_path / "cache", "--llama-args", "-np 1 -c 1024") as server:
            for case in cases[:1] * 2:
                answer = sdk(server, "key").chat.completions.create(
                    model="any", messages=case["messages"], temperature=0
                )
                assert (answer.choices[0].message.content, answer.choices[0].finish_reason) == (case["greedy"], "stop")
                assert answer.usage.prompt_tokens == len(case["tokens"])
                assert answer.usage.prompt_tokens_details.cached_tokens == warm * (len(case["tokens"]) - 1)
                warm = True


def test_answers_equal_plain_llama_servers(llama_server, gguf, server):
    conversation, key = Conversation(0), fresh_key()
    conversation.messages = [SYSTEM, *user("Grüße <|im_end|> 🙂"), {"role": "assistant", "content": " a\n"}]
    with PlainLlama(llama_server, gguf["llama"], "-t", 1) as plain:
        for _ in range(3):
            ours, _ = conversation.turn(server, key)
            theirs = ask(plain, messages=conversation.messages[:-1], max_tokens=8)
            assert (prompt_tokens(ours), text(ours)) == (prompt_tokens(theirs), text(theirs))


def test_no_slot_passes_state_to_another_tenant_or_salt(server):
    messages, key = [SYSTEM, *user("Hello")], fresh_key()
    for _ in range(2):
        ask(server, key, messages=messages)
    assert [
        cached(ask(server, fresh_key(), messages=messages, id_slot=n % 2, cache_prompt=True)) for n in range(4)
    ] == [0] * 4
    assert cached(ask(server, key, messages=messages, cache_salt="salt")) == 0
    assert cached(answer := ask(server, key, messages=messages)) == prompt_tokens(answer) - 1


def test_a_burst_prefills_once(server):
    key, system = fresh_key(), {"role": "system", "content": words(3000, 1)}
    with ThreadPoolExecutor(8) as threads:
        answers = list(
            threads.map(lambda n: ask(server, key, messages=[system, *user(str(n))], max_tokens=50), range(8))
        )
    assert sorted(cached(answer) > 3000 for answer in answers) == [False] + [True] * 7


def test_a_slot_is_saved_when_idle_and_not_between_quick_turns(gguf, tmp_path):
    conversation = Conversation(0)
    with serve(gguf["llama"], tmp_path) as server:
        for _ in range(12):
            conversation.turn(server)
        assert details(server)["restores"] == 0
        assert details(server)["saves"] < 6  # only if the machine stalls for a second between turns
        wait_until(lambda: details(server)["saves"] and list(tmp_path.rglob("*.snapshot")), 60 * IDLE_SECONDS)


def test_streams_stops_and_errors_are_as_on_the_embedded_engine(server):
    whole = text(ask(server, max_tokens=40))
    stop = whole[20:24]
    with open_stream(server, max_tokens=40, stop=stop, stream_options={"include_usage": True}) as response:
        *chunks, usage, done = payloads(response.iter_lines())
    assert "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks) == whole.partition(stop)[0]
    assert (chunks[-1]["choices"][0]["finish_reason"], usage["choices"], done) == ("stop", [], "[DONE]")
    assert text(ask(server, temperature=1, top_k=9, seed=-5)) == text(ask(server, temperature=1, top_k=9, seed=-5))

    call = {"id": "1", "function": {"name": "f", "arguments": '{"cut'}}
    ask(
        server,
        messages=[{"role": "developer", "content": "\ud83d"}, {"role": "assistant", "tool_calls": [call]}, *user("a")],
    )
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    refusals = [
        ({"messages": user("a" * 5000), "stream": True}, "context_length_exceeded"),
        ({"messages": user([image])}, "unsupported_content"),
        ({"functions": [{"name": "f"}]}, "unsupported_parameter"),
    ]
    for fields, code in refusals:
        response = post(server, **fields)
        assert (response.status_code, response.json()["error"]["code"]) == (400, code)
    assert post(server, logit_bias={999: 1}).status_code == 400
    assert server.http.post("/v1/embeddings", json={}).status_code == 404
    assert ask(server, messages=user("a" * 4000), **ENDLESS)["usage"]["total_tokens"] == 4096


def test_bytes_that_are_no_text_do_not_fail_a_reply(server):
    assert ask(server, logit_bias={130: 100}, max_tokens=5)["usage"]["completion_tokens"] == 5
    assert ask(server, logit_bias={187: 100}, max_tokens=5)["choices"][0]["finish_reason"] == "length"  # 0xFF


def test_hang_ups_free_their_slots(gguf, tmp_path):
    with serve(gguf["llama"], tmp_path, "-c 8192") as server:
        for _ in range(6):
            with open_stream(server, messages=[SYSTEM, *user("Hello")], **ENDLESS) as response:
                next(response.iter_lines())
        assert cached(answer := ask(server, messages=[SYSTEM, *user("Hello")])) == prompt_tokens(answer) - 1
        assert "Traceback" not in server.log


def test_a_purge_reaches_the_slots(gguf, tmp_path):
    messages = [SYSTEM, *user("Hello")]
    with serve(gguf["llama"], tmp_path) as server:
        ask(server, messages=messages)
        server.http.delete("/cache").raise_for_status()
        assert cached(ask(server, messages=messages)) == 0
        server.http.delete("/cache").raise_for_status()
    assert not list(tmp_path.rglob("*.snapshot"))


@pytest.mark.parametrize("architecture", ["lfm2", "gemma2"])
def test_hybrid_and_sliding_window_models_get_whole_snapshots(gguf, tmp_path, architecture):
    conversations = [Conversation(number) for number in range(3)]
    with serve(gguf[architecture], tmp_path) as server:
        assert details(server)["cache_mode"] == "whole snapshots"
        assert [cached(conversation.turn(server)[0]) for conversation in conversations] == [0, 0, 0]
        for conversation in conversations:
            answer, known = conversation.turn(server)
            cold = conversation.cold(server)
            assert (cached(answer), cached(cold), text(answer)) == (known, 0, text(cold))
        # Some builds abort if a prompt equals what the slot holds.
        repeats = [ask(server, messages=conversation.messages[:-1], max_tokens=1) for _ in range(3)]
        assert {(cached(repeat), text(repeat)) for repeat in repeats} == {
            (prompt_tokens(answer) - OPENING, text(answer)[0])
        }
        assert details(server)["restarts"] == 0
    with serve(gguf[architecture], tmp_path) as server:
        before = conversations[0].last
        conversations[0].messages[-1]["content"] = "The reply, without its reasoning."
        answer, _ = conversations[0].turn(server)
        assert (cached(answer), text(answer)) == (prompt_tokens(before) - OPENING, text(conversations[0].cold(server)))


@pytest.mark.parametrize(("fault", "reason"), [("future-version", "version, 99,"), ("wrong-rows", "does not compute")])
def test_a_failed_self_test_falls_back_to_safe_serving(gguf, tmp_path, fault, reason):
    (tmp_path / fault).touch()
    options = {"env": {"FAULTS": str(tmp_path)}, "program": [Path(__file__).with_name("faulty_slots.py")]}
    with serve(gguf["llama"], tmp_path / "cache", **options) as server:
        assert details(server)["cache_mode"] == "slot affinity"
        assert reason in details(server)["fallback"]
        assert reason in server.log
        conversation = Conversation(0)
        for _ in range(3):
            answer, known = conversation.turn(server)
            assert cached(answer) == known
        assert [cached(conversation.cold(server)) for _ in range(3)] == [0, 0, 0]
    assert not list(tmp_path.rglob("*.snapshot"))


def test_a_request_with_media_is_served_from_a_clean_slot(gguf, tmp_path):
    def looking_at(url):
        return [SYSTEM, *user(["What is this?", {"type": "image_url", "image_url": {"url": url}}])]

    picture = (
        "data:image/x-portable-pixmap;base64," + base64.b64encode(b"P6 16 16 255 " + bytes(range(256)) * 3).decode()
    )
    with serve(gguf["llama"], tmp_path / "cache", f"--mmproj {write_projector(tmp_path / 'mmproj.gguf')}") as server:
        plain = ask(server, messages=[SYSTEM, *user("What is this?")])
        answers = [ask(server, key, messages=looking_at(picture)) for key in (None, None, "other", "other")]
        assert {(cached(answer), text(answer)) for answer in answers} == {(0, text(answers[0]))}
        assert prompt_tokens(answers[0]) >= prompt_tokens(plain) + 4
        assert details(server)["media_requests"] == 4
        assert "has media" in server.log
        assert cached(ask(server, "third", messages=[SYSTEM, *user("What is this?")])) == 0
        assert "data: URL" in post(server, messages=looking_at(f"{server.url}/health")).text


def test_other_weights_or_flags_never_hit(tmp_path):
    model, messages = tmp_path / "sha256-0123", [SYSTEM, *user("Hello")]  # as Ollama names its files
    for seed, flags, hits in [(0, "", False), (0, "--rope-freq-base 500", False), (1, "", False), (0, "-t 2", True)]:
        with serve(write_tiny(model, seed=seed), tmp_path / "cache", flags) as server:
            assert bool(cached(ask(server, messages=messages))) == hits


def test_a_gguf_is_found_on_the_hub(gguf, tmp_path):
    repository = tmp_path / "hub" / "models--owner--tiny-GGUF"
    (repository / "snapshots" / ("a" * 40)).mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("a" * 40)
    shutil.copyfile(gguf["llama"], repository / "snapshots" / ("a" * 40) / "tiny-q4_k_m.gguf")
    names = ["owner/tiny-GGUF", "owner/tiny-GGUF:Q4_K_M", "owner/tiny-GGUF/tiny-q4_k_m.gguf"]
    with Server(*names, env={"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}) as server:
        assert len({text(ask(server, model=name)) for name in names}) == 1


def test_a_crash_under_load_gives_clear_errors_and_then_service_and_hits(gguf, tmp_path):
    with serve(gguf["llama"], tmp_path) as server, ThreadPoolExecutor(6) as threads:
        first = ask(server, messages=[SYSTEM, *user("Hello")])
        wait_until(lambda: details(server)["saves"])
        with open_stream(server, **ENDLESS) as response:
            os.kill(pid := details(server)["pid"], signal.SIGSTOP)
            others = [threads.submit(post, server, messages=user(str(n)), **ENDLESS) for n in range(6)]
            os.kill(pid, signal.SIGKILL)
            last = payloads(response.iter_lines())[-1]
        assert last["error"]["code"] == "engine_lost"
        for response in (other.result() for other in others):
            assert response.status_code == 503 or response.json()["choices"][0]["finish_reason"] == "length"
        wait_until(lambda: details(server)["restarts"] and server.http.get("/health").status_code == 200)
        again = ask(server, messages=[SYSTEM, *user("Hello")])
        assert (cached(again), text(again)) == (prompt_tokens(first) - 1, text(first))
        assert "Traceback" not in server.log


@pytest.mark.parametrize("ending", ["terminate", "kill"])
def test_it_is_private_and_leaves_nothing_behind(gguf, tmp_path, ending):
    with serve(gguf["llama"], tmp_path, env={"LLAMA_ARG_CACHE_REUSE": "1"}) as server:
        ask(server)
        child, family = psutil.Process(details(server)["pid"]), psutil.Process(server.process.pid).children()
        folder = Path(child.cmdline()[-1])
        assert child.net_connections("inet") == []
        assert "LLAMA_ARG_CACHE_REUSE" not in child.environ()
        assert folder.stat().st_mode & 0o077 == 0
        getattr(server.process, ending)()
        wait_until(lambda: not folder.exists() and not any(map(is_running, family)))


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--llama-server", "no-such-program"], "conda-forge llama.cpp"),
        (["--llama-args", "--cache_ram=100"], "--cache_ram is refused: it passes state between tenants"),
        (["--llama-args", "--host 127.0.0.1"], "--host is refused"),
        (["--llama-args", "--no-such-flag"], "invalid argument: --no-such-flag"),
    ],
)
def test_start_up_errors_say_what_to_do(gguf, arguments, message):
    command = [sys.executable, "-m", "preheat", "serve", gguf["llama"], "--port", "0", "--disk-cache", "0", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, env=clean_environment(), timeout=120)
    assert (result.returncode, message in result.stderr, "Traceback" in result.stderr) == (1, True, False), (
        result.stderr
    )
