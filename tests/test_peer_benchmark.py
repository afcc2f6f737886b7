"""The comparison with the peers times what it claims to, and each of its ratios comes from one run."""

import asyncio
import json
import sys

import psutil
import pytest

from benchmarks.chart import Panel, gather_panels
from benchmarks.contenders import Contender, Setup
from benchmarks.launch import Launch, StartError
from benchmarks.results import Run, ServerResult
from benchmarks.rows import ROWS
from benchmarks.streaming import RequestFailedError, Stream, StreamReader
from tests.support.server import wait_until


def event(**fields):
    return f"data: {json.dumps(fields)}\n\n".encode()


ROLE = event(choices=[{"delta": {"role": "assistant", "content": ""}, "finish_reason": None}])
TEXT = event(choices=[{"delta": {"content": ' say "error": a'}, "finish_reason": None}])
FINISH = event(choices=[{"delta": {}, "finish_reason": "length"}])
USAGE = event(usage={"prompt_tokens": 9, "completion_tokens": 4, "prompt_tokens_details": {"cached_tokens": 8}})
DONE = b"data: [DONE]\n\n\r\n0\r\n\r\n"


def read(*pieces):
    """Returns the record of an answer that arrives in these pieces, after which the connection closes."""

    async def feed():
        stream = Stream()
        reader = StreamReader(stream)
        for piece in pieces:
            reader.data_received(piece)
        reader.connection_lost(None)
        await reader.ended
        return stream

    return asyncio.run(feed())


def test_the_first_token_is_the_first_whole_text_and_not_the_role():
    stream = read(b"HTTP/1.1 200 OK\r\n\r\n", ROLE, TEXT[:45], TEXT[45:] + TEXT, FINISH + USAGE + DONE)
    assert len(stream.arrivals) == 2
    assert stream.first_text == ' say "error": a' * 2
    assert (stream.tokens, stream.prompt_tokens, stream.cached_tokens) == (4, 9, 8)


def test_a_first_token_with_no_text_is_timed_by_the_end_of_its_choice():
    assert len(read(ROLE, FINISH, USAGE + DONE).arrivals) == 2


@pytest.mark.parametrize("ending", [b"", DONE, event(error={"message": "no memory"}) + USAGE + DONE])
def test_an_answer_that_is_cut_off_or_has_an_error_gives_no_figure(ending):
    with pytest.raises(RequestFailedError):
        read(ROLE, TEXT, ending)


def run_of(*servers):
    results = [
        ServerResult(model=model, program=program, variant=variant, figures=figures)
        for model, program, variant, figures in servers
    ]
    return Run(hardware="card", length=8192, rounds=3, servers=results)


def test_a_ratio_is_against_the_peers_best_flags_for_that_model_in_that_run():
    first = run_of(
        ("1b", "preheat", "cuda", {"turn": 10, "decode": 100, "burst": 5}),
        ("1b", "vLLM", "vllm-1", {"turn": 40, "decode": 400}),
        ("1b", "vLLM", "vllm-2", {"turn": 30, "decode": 200}),
        ("8b", "vLLM", "vllm-1", {"turn": 1, "burst": 1}),
    )
    second = run_of(("1b", "preheat", "gpu", {"burst": 8}), ("1b", "llama-server", "llama-1", {"burst": 4}))
    assert gather_panels([first, second], ROWS) == {
        Panel("cuda", "vLLM", "card"): {("turn", "1b"): 3, ("decode", "1b"): 0.25},
        Panel("gpu", "llama-server", "card"): {("burst", "1b"): 0.5},
    }


def test_a_server_that_fails_to_start_is_reported_and_leaves_no_process():
    script = "import subprocess; print(subprocess.Popen(['sleep', '60']).pid); raise SystemExit(3)"
    with Launch(Contender(Setup("1b", 8192), "vLLM", "vllm-1", [sys.executable, "-c", script], ROWS), None) as launch:
        with pytest.raises(StartError, match="exited with 3"):
            launch.wait_until_ready(60)
        orphan = psutil.Process(int(launch.log_end))

    def has_ended():
        try:
            return orphan.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(has_ended, 10)
