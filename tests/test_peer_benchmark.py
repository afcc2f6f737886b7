"""The comparison with the peers times what it claims to, and each of its ratios comes from one run."""

import asyncio
import json
import math
import sys

import numpy as np
import psutil
import pytest

from benchmarks.bare_model import BareModel, open_weights
from benchmarks.chart import Panel, gather_panels
from benchmarks.check_devices import agree
from benchmarks.contenders import Contender, Setup
from benchmarks.embedded_agents import table
from benchmarks.launch import Launch, StartError
from benchmarks.random_checkpoint import write_checkpoint
from benchmarks.random_text import whole_words
from benchmarks.results import Run, ServerResult
from benchmarks.roofline import ATTENTION, EXPERTS, Roofline
from benchmarks.rows import ROWS
from benchmarks.shapes import SHAPES
from benchmarks.streaming import RequestFailedError, Stream, StreamReader
from preheat.devices import open_device
from preheat.devices.batch import Batch
from preheat.utils.hub import read_json
from tests.support.gguf_files import CHATML
from tests.support.models import tiny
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


def test_the_agents_table_sets_times_and_rates_against_the_peers_best():
    run = run_of(
        ("27b", "llama-server", "small", {"follow-up": 600, "cold": 2000}),
        ("27b", "llama-server", "large", {"follow-up": 900, "cold": 2500}),
        ("27b", "preheat", "cuda", {"follow-up": 100, "cold": 10_000}),
    )
    assert "| 600.0 | 900.0 | 100.0 (6.00x) |" in table(run)
    assert "| 2,000.0 | 2,500.0 | 10,000.0 (4.00x) |" in table(run)


@pytest.mark.parametrize(("shape", "billions"), [("qwen3.5-27b", 26.9), ("qwen3-30b-a3b", 30.5), ("gemma4-31b", 30.7)])
def test_a_published_shape_has_its_text_models_parameters(shape, billions):
    parameters = sum(math.prod(tensor.shape) for tensor in SHAPES[shape](None).tensors.values())
    assert round(parameters / 1e9, 1) == billions


def random_model(folder, shape, layers=None):
    """Writes a tiny checkpoint, and returns its weights and its first layers on the CPU device."""
    write_checkpoint(folder, SHAPES[shape](None), tiny("qwen3"), CHATML)
    weights = open_weights(str(folder), layers)
    return weights, BareModel.load(weights, open_device("cpu"), pages=8, sequences=1)


@pytest.mark.parametrize("shape", ["qwen3.5-tiny", "qwen3-moe-tiny", "gemma4-tiny"])
def test_a_random_checkpoint_loads_and_halves_the_logits_of_all_but_words(tmp_path, shape):
    _, bare = random_model(tmp_path, shape)
    [logits] = bare.runner.run(Batch([bare.chunk(range(20), 0, [0, 1])])).results
    is_word = whole_words(list(read_json(tmp_path / "tokenizer.json")["model"]["vocab"]))
    assert logits[~is_word].std() == pytest.approx(0.5, rel=0.2)


def test_the_roofline_counts_only_the_chosen_experts_of_the_layers_that_run(tmp_path):
    weights, bare = random_model(tmp_path, "qwen3-moe-tiny", layers=1)
    work = Roofline(weights, bare.model.cache_spec).work(Batch([bare.chunk([0], 31, range(8))]))
    chosen_weights = 2 * 3 * 256 * 128
    assert work[EXPERTS].multiply_adds == chosen_weights
    assert work[EXPERTS].moved_bytes == chosen_weights / 2 + chosen_weights / 128 * 2
    assert work[ATTENTION].moved_bytes == 32 * bare.model.cache_spec.row_layout.token_bytes


@pytest.mark.parametrize(("factor", "agrees"), [(1.001, True), (1.05, False), (np.nan, False)])
def test_devices_disagree_if_one_row_does(factor, agrees):
    reference = np.ones((100, 8), np.float32)
    results = reference.copy()
    results[37] *= factor
    assert agree({"KV": results}, {"KV": reference}, max_error=0.01) == agrees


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
