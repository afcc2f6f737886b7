"""Tests how a server starts and stops, and how it copes with hang-ups, overload and faults in the engine."""

import json
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import pytest

from tests.support.chat import CHAT, ENDLESS, ask, body, cached, open_stream, payloads, post, user, wait_for_idle, words
from tests.support.models import altered, tiny
from tests.support.server import FAULTY, Server, clean_environment, wait_until
from tests.support.upstream import Upstream


@pytest.fixture
def faults(tmp_path):
    """Returns the folder in which a test makes files to switch faults on. tests/support/faulty.py lists them."""
    (tmp_path / "faults").mkdir()
    return tmp_path / "faults"


@pytest.fixture
def start_server(tmp_path, faults):
    """Returns a function that starts a server which obeys `faults`.

    The model's context is so long that an endless reply outlasts any test.
    """
    model = altered("qwen3", tmp_path / "model", max_position_embeddings=1_000_000)
    return lambda *flags: Server(model, "--device", "cpu", *flags, env={"FAULTS": str(faults)}, program=[FAULTY])


@contextmanager
def engine_paused(faults):
    """Makes engine steps wait until the block ends. Yields a function that returns once a step is waiting."""
    (faults / "hold").touch()
    try:
        yield lambda: wait_until((faults / "held").exists)
    finally:
        (faults / "hold").unlink()


def send_on_socket(server, key="", **fields):
    """Sends a chat request and returns the open socket, so that the caller can hang up by closing it."""
    content = json.dumps(body(**fields)).encode()
    connection = socket.create_connection(("127.0.0.1", httpx.URL(server.url).port))
    head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {key}\r\nContent-Length: {len(content)}"
    connection.sendall(head.encode() + b"\r\n\r\n" + content)
    return connection


@pytest.mark.parametrize("stream", [False, True])
def test_a_hang_up_stops_the_work_at_any_stage(start_server, faults, stream):
    with start_server("--max-queue", "1") as server:
        # The first client hangs up during decode.
        with send_on_socket(server, stream=stream, **ENDLESS):
            wait_until(lambda: server.stats()["requests"] == 1)
        wait_for_idle(server)

        # The second hangs up during its prefill, and the third while it waits behind the second.
        with engine_paused(faults) as wait_for_paused_step:
            with send_on_socket(server, stream=stream, messages=user("§" * 4000), **ENDLESS):
                wait_for_paused_step()
                with send_on_socket(server, "another tenant", stream=stream, **ENDLESS):
                    wait_until(lambda: (faults / "submitted").read_text() == "3")
            # The queue has room for one request, so this invalid one gets a 429 until both are gone, and then its 400.
            wait_until(lambda: post(server, logit_bias={-1: 0}).status_code == 400)
        wait_for_idle(server)
        stats = server.stats()
        assert stats["requests"] == 1
        assert stats["pages"]["cached"] >= 512 // 16  # the pages of the prefill chunk that was under way are kept
        assert "Traceback" not in server.log


def test_a_full_queue_gives_429_but_not_to_a_tenant_within_its_share(start_server):
    with (
        start_server("--max-queue", "2") as server,
        send_on_socket(server, **ENDLESS),
        send_on_socket(server, **ENDLESS),
    ):
        wait_until(lambda: server.stats()["requests"] == 2)
        for stream in (False, True):
            response = post(server, stream=stream)
            assert (response.status_code, response.headers["Retry-After"]) == (429, "1")
        assert post(server, "another tenant").status_code == 200


def test_sse_comments_keep_a_silent_stream_alive(start_server, faults):
    with start_server() as server:
        (faults / "hold").touch()
        with open_stream(server) as response:
            lines = response.iter_lines()
            assert next(lines) == ": keep-alive"
            (faults / "hold").unlink()
            assert payloads(lines)[-1] == "[DONE]"


@pytest.mark.slow
def test_a_lost_device_fails_requests_and_the_health_check(adapter, start_server, faults):
    with start_server("--device", "gpu", "--device-cache", "64MiB") as server, ThreadPoolExecutor() as threads:
        unstreamed = threads.submit(post, server, **ENDLESS)
        with open_stream(server, **ENDLESS) as response:
            wait_until(lambda: server.stats()["requests"] == 2)
            assert server.http.get("/health").status_code == 200
            (faults / "lose").touch()
            assert "device is lost" in payloads(response.iter_lines())[-1]["error"]["message"]
        assert unstreamed.result().status_code == post(server).status_code == 503
        assert server.http.get("/health").status_code == 503
        assert server.stats()["pages"]["in_use"] == 0


def test_a_failed_step_fails_its_requests_and_nothing_more(start_server, faults):
    with start_server() as server:
        (faults / "bug").touch()
        assert post(server).status_code == 503
        assert cached(ask(server)) == 0
        assert server.stats()["pages"]["in_use"] == 0


def test_sigterm_lets_requests_finish(start_server, faults):
    with start_server() as server, ThreadPoolExecutor() as threads:
        with engine_paused(faults) as wait_for_paused_step:
            answer = threads.submit(ask, server)
            wait_for_paused_step()
            server.process.terminate()
            wait_until(lambda: "Stopping" in server.log)
        assert answer.result()["usage"]["completion_tokens"] == 4
        assert server.process.wait(60) == 0


def test_a_generation_that_outlasts_the_drain_time_gets_an_error(start_server):
    with start_server("--drain-time", "0") as server, ThreadPoolExecutor() as threads:
        unstreamed = threads.submit(post, server, **ENDLESS)
        with open_stream(server, **ENDLESS) as response:
            wait_until(lambda: server.stats()["requests"] == 2)
            server.process.terminate()
            assert "shutting down" in payloads(response.iter_lines())[-1]["error"]["message"]
        assert unstreamed.result().status_code == 503
        assert server.process.wait(60) == 0


@pytest.mark.slow
def test_requests_get_their_errors_after_the_drain_even_if_the_engine_is_stuck_in_a_step(start_server, faults):
    with start_server("--drain-time", "0") as server, ThreadPoolExecutor() as threads:
        unstreamed = threads.submit(post, server, **ENDLESS)
        with open_stream(server, **ENDLESS) as response:
            wait_until(lambda: server.stats()["requests"] == 2)
            with engine_paused(faults) as wait_for_paused_step:
                wait_for_paused_step()
                server.process.terminate()
                assert "shutting down" in payloads(response.iter_lines())[-1]["error"]["message"]
                assert "shutting down" in unstreamed.result().json()["error"]["message"]
        assert (unstreamed.result().status_code, server.process.wait(60)) == (503, 0)
        assert "Traceback" not in server.log


def test_a_relayed_request_that_outlasts_the_drain_time_gets_an_error():
    upstream_may_finish = threading.Event()
    with Upstream() as upstream, Server(upstream.url, "--drain-time", "0") as server, ThreadPoolExecutor() as threads:
        upstream.answer = lambda _: [upstream_may_finish]
        waiting = threads.submit(post, server)
        wait_until(lambda: upstream.received)
        server.process.terminate()
        assert waiting.result().status_code == 503
        assert server.process.wait(60) == 0
        upstream_may_finish.set()


def start_up_error(*arguments):
    """Checks that a server with these arguments exits with no traceback, and returns what it printed."""
    command = [sys.executable, "-m", "preheat", "serve", str(tiny("qwen3")), *arguments]
    result = subprocess.run(command, capture_output=True, text=True, env=clean_environment(), timeout=120)
    assert result.returncode != 0
    assert "Traceback" not in result.stderr
    return result.stderr


def test_start_up_errors_are_plain_messages(tiny_server):
    assert "--allow-remote" in start_up_error("--host", "0.0.0.0")
    assert "already in use" in start_up_error("--port", str(httpx.URL(tiny_server.url).port))
    assert "--device-cache" in start_up_error("--device-cashe", "1g")


def test_the_banner_gives_the_address_device_cache_size_and_context(tiny_server):
    for fact in (f"{tiny_server.url}/v1", "device   cpu", "device 4 GiB", "context 4,096"):
        assert fact in tiny_server.log


@pytest.mark.slow
def test_a_slow_stream_has_its_miss_in_its_headers_and_real_events_meanwhile(start_server, faults):
    def bodies(time):
        system = f"It is {time}.\n{words(300, 'rules')}"
        return {
            "/v1/messages": {"system": system, "messages": user("Hello"), "max_tokens": 2},
            "/v1/responses": {"instructions": system, "input": "Hello", "max_output_tokens": 2},
        }

    with start_server() as server, ThreadPoolExecutor() as threads:
        server.http.post("/v1/messages", json=bodies("09:41")["/v1/messages"]).raise_for_status()
        with engine_paused(faults):  # the engine has then admitted one request, and the other is still in its queue
            requests = [
                server.http.build_request("POST", path, json=b | {"stream": True})
                for path, b in bodies("10:07").items()
            ]
            messages, responses = threads.map(lambda request: server.http.send(request, stream=True), requests)
            for response, place in ((messages, "system"), (responses, "instructions")):
                assert response.headers["x-preheat-miss-reason"] == "diverged"
                assert response.headers["x-preheat-miss-place"] == place
                assert server.http.get(f"/cache/misses/{response.headers['x-request-id']}").json()["character"] == 6

        events = payloads(messages.iter_lines())
        assert [event["type"] for event in events[:2]] == ["message_start", "ping"]
        assert [event["type"] for event in events].count("message_start") == 1
        assert events[-2]["usage"]["cache_read_input_tokens"] > 0
        events = payloads(responses.iter_lines())
        assert [event["type"] for event in events[:3]] == ["response.created", *["response.in_progress"] * 2]
        assert [event["sequence_number"] for event in events] == list(range(len(events)))
        assert len({event["response"]["id"] for event in events if "response" in event}) == 1
