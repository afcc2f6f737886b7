"""Tests signals that reach an engine as well as preheat. tests/real_vllm has the same for vLLM."""

import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.chat import ask, open_stream, payloads, post, refusal, user
from tests.support.managed import details, is_running, serve, signal_every_process
from tests.support.server import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("llama_server")]

UNBLOCKING_WRAPPER = f"""#!{sys.executable}
import os, signal, sys
signal.pthread_sigmask(signal.SIG_SETMASK, [])
os.execvp("llama-server", ["llama-server", *sys.argv[1:]])
"""


def test_signals_to_every_process_let_a_stream_finish_and_the_slots_be_saved(gguf, tmp_path):
    with serve(gguf["llama"], tmp_path) as server:
        engine = psutil.Process(details(server)["pid"])
        signal_every_process(server, signal.SIGHUP)
        with open_stream(server, max_tokens=200) as response:
            lines = response.iter_lines()
            next(lines)
            engine.suspend()  # so that the stream cannot end before the signal
            signal_every_process(server, signal.SIGTERM)
            wait_until(lambda: "Stopping: 1 requests" in server.log)
            engine.resume()
            *_, last_chunk, done = payloads(lines)
        assert (last_chunk["choices"][0]["finish_reason"], done) == ("length", "[DONE]")
        assert server.process.wait(60) == 0
        assert not is_running(engine)
        assert "llama-server" not in server.log.partition("Reloaded")[2]
    assert list(tmp_path.rglob("*.snapshot"))


def test_an_engine_that_does_take_sigterm_fails_its_requests_before_the_drain_is_over(gguf, tmp_path):
    wrapper = tmp_path / "wrapper"
    wrapper.write_text(UNBLOCKING_WRAPPER)
    wrapper.chmod(0o755)
    flags = ["--llama-server", wrapper, "--drain-time", "1h"]
    with serve(gguf["llama"], tmp_path / "cache", "", *flags) as server, ThreadPoolExecutor() as threads:
        server.http.timeout = 60
        ask(server)
        unstreamed = threads.submit(post, server, messages=user("Another"), max_tokens=None)
        with open_stream(server, max_tokens=None) as response:
            wait_until(lambda: server.stats()["requests"] == 3)
            signal_every_process(server, signal.SIGTERM)
            assert payloads(response.iter_lines())[-1]["error"]["code"] == "engine_lost"
        assert refusal(unstreamed.result(), 503)["code"] == "engine_lost"
        assert server.process.wait(60) == 0
        assert not any(word in server.log for word in ("Traceback", "restarted"))
