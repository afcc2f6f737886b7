"""Hang-ups, overload, faults and the end of the process."""

import json
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import pytest

from tests.support.chat import CHAT, ENDLESS, ask, body, open_stream, payloads, post, user, wait_for_idle
from tests.support.models import altered, tiny
from tests.support.server import FAULTY, Server, clean_environment, wait_until
from tests.support.upstream import Upstream


@pytest.fixture
def faults(tmp_path):
    (tmp_path / "faults").mkdir()
    return tmp_path / "faults"


@pytest.fixture
def start(tmp_path, faults):
    """A server whose context is so long that an endless reply outlasts any test."""
    model = altered("qwen3", tmp_path / "model", max_position_embeddings=1_000_000)
    return lambda *more: Server(model, "--device", "cpu", *more, env={"FAULTS": str(faults)}, program=[FAULTY])


@contextmanager
def held(faults):
    (faults / "hold").touch()
    try:
        yield lambda: wait_until((faults / "held").exists)
    finally:
        (faults / "hold").unlink()


def connect(server, key="", **fields):
    """Sends a request, and leaves the connection to the caller."""
    content = json.dumps(body(**fields)).encode()
    connection = socket.create_connection(("127.0.0.1", httpx.URL(server.url).port))
    head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {key}\r\nContent-Length: {len(content)}"
    connection.sendall(head.encode() + b"\r\n\r\n" + content)
    return connection


@pytest.mark.parametrize("stream", [False, True])
def test_a_hang_up_stops_the_work_at_any_stage(start, faults, stream):
    with start("--max-queue", "1") as server:
        with connect(server, stream=stream, **ENDLESS):
            wait_until(lambda: server.stats()["requests"] == 1)
        wait_for_idle(server)

        with held(faults) as step_is_held:
            with connect(server, stream=stream, messages=user("§" * 4000), **ENDLESS):
                step_is_held()
                with connect(server, "another tenant", stream=stream, **ENDLESS):
                    wait_until(lambda: (faults / "submitted").read_text() == "3")
            # With room for one request, this gets as far as its 400 only when both are gone.
            wait_until(lambda: post(server, logit_bias={-1: 0}).status_code == 400)
        wait_for_idle(server)
        stats = server.stats()
        assert stats["requests"] == 1
        assert stats["pages"]["cached"] >= 512 // 16  # the chunk that was under way
        assert "Traceback" not in server.log


def test_a_full_queue_gives_429_but_not_to_a_tenant_within_its_share(start):
    with start("--max-queue", "2") as server, connect(server, **ENDLESS), connect(server, **ENDLESS):
        wait_until(lambda: server.stats()["requests"] == 2)
        for stream in (False, True):
            response = post(server, stream=stream)
            assert (response.status_code, response.headers["Retry-After"]) == (429, "1")
        assert post(server, "another tenant").status_code == 200


def test_comments_keep_a_silent_stream_alive(start, faults):
    with start() as server:
        (faults / "hold").touch()
        with open_stream(server) as response:
            lines = response.iter_lines()
            assert next(lines) == ": keep-alive"
            (faults / "hold").unlink()
            assert payloads(lines)[-1] == "[DONE]"


def test_a_lost_device_fails_requests_and_turns_health_red(adapter, start, faults):
    with start("--device", "gpu", "--device-cache", "64MiB") as server, ThreadPoolExecutor() as threads:
        whole = threads.submit(post, server, **ENDLESS)
        with open_stream(server, **ENDLESS) as response:
            wait_until(lambda: server.stats()["requests"] == 2)
            assert server.http.get("/health").status_code == 200
            (faults / "lose").touch()
            assert "device is lost" in payloads(response.iter_lines())[-1]["error"]["message"]
        assert whole.result().status_code == post(server).status_code == 503
        assert server.http.get("/health").status_code == 503
        assert server.stats()["pages"]["in_use"] == 0


def test_a_failed_step_fails_its_requests_and_nothing_more(start, faults):
    with start() as server:
        (faults / "bug").touch()
        assert post(server).status_code == 503
        assert ask(server)["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
        assert server.stats()["pages"]["in_use"] == 0


def test_sigterm_lets_requests_finish(start, faults):
    with start() as server, ThreadPoolExecutor() as threads:
        with held(faults) as step_is_held:
            answer = threads.submit(ask, server)
            step_is_held()
            server.process.terminate()
            wait_until(lambda: "Stopping" in server.log)
        assert answer.result()["usage"]["completion_tokens"] == 4
        assert server.process.wait(60) == 0


def test_what_outlasts_the_drain_gets_an_error(start):
    with start("--drain-time", "0") as server, ThreadPoolExecutor() as threads:
        whole = threads.submit(post, server, **ENDLESS)
        with open_stream(server, **ENDLESS) as response:
            wait_until(lambda: server.stats()["requests"] == 2)
            server.process.terminate()
            assert "shutting down" in payloads(response.iter_lines())[-1]["error"]["message"]
        assert whole.result().status_code == 503
        assert server.process.wait(60) == 0


def test_a_relayed_request_that_outlasts_the_drain_gets_an_error():
    gate = threading.Event()
    with Upstream() as upstream, Server(upstream.url, "--drain-time", "0") as server, ThreadPoolExecutor() as threads:
        upstream.answer = lambda _: [gate]
        waiting = threads.submit(post, server)
        wait_until(lambda: upstream.received)
        server.process.terminate()
        assert waiting.result().status_code == 503
        assert server.process.wait(60) == 0
        gate.set()


def refused(*arguments):
    command = [sys.executable, "-m", "preheat", "serve", str(tiny("qwen3")), *arguments]
    result = subprocess.run(command, capture_output=True, text=True, env=clean_environment(), timeout=120)
    assert result.returncode != 0
    assert "Traceback" not in result.stderr
    return result.stderr


def test_start_up_errors_are_plain_messages(tiny_server):
    assert "--allow-remote" in refused("--host", "0.0.0.0")
    assert "already in use" in refused("--port", str(httpx.URL(tiny_server.url).port))
    assert "--device-cache" in refused("--device-cashe", "1g")


def test_the_banner_says_where_and_on_what(tiny_server):
    for fact in (f"{tiny_server.url}/v1", "device   cpu", "device 4 GiB", "context 4,096"):
        assert fact in tiny_server.log
