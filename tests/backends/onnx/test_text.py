"""Optimum's export of a tiny Llama, behind a real server."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import jsonschema
import numpy as np
import pytest
from huggingface_hub import HfApi

from preheat.backends.onnx import open_onnx
from preheat.backends.onnx.files import find_export, is_onnx
from preheat.backends.onnx.graph import DecodeSession, Graph
from preheat.config import ModelSettings
from preheat.errors import StartupError
from tests.support.chat import (
    ENDLESS,
    ask,
    cached,
    explain,
    fresh_key,
    open_stream,
    payloads,
    prompt_tokens,
    refusal,
    sdk,
    text,
    user,
    words,
)
from tests.support.models import EXPORTS, tiny
from tests.support.server import Server
from tests.support.tools import PLACE

LLAMA = EXPORTS / "llama"
SYSTEM = {"role": "system", "content": words(300, "system")}


@pytest.fixture(scope="module")
def server():
    with Server(LLAMA) as server:
        yield server


def test_greedy_text_is_transformers_cold_warm_and_after_a_restart(tmp_path):
    for tiers in (["none", "ram"], ["disk"]):
        with Server(LLAMA, "--cache-dir", tmp_path) as server:
            for number, case in enumerate(json.loads((LLAMA / "cases.json").read_text())):
                for tier in tiers:
                    create = sdk(server, f"key{number}").chat.completions.with_raw_response.create
                    raw = create(model="any", messages=case["messages"], temperature=0, max_tokens=24)
                    assert (raw.parse().choices[0].message.content, raw.headers["x-preheat-cache-tier"]) == (
                        case["greedy"],
                        tier,
                    )
                    assert raw.parse().usage.prompt_tokens_details.cached_tokens == (tier != "none") * (
                        len(case["tokens"]) - 1
                    )


def test_a_branch_and_a_turn_hit_to_the_token_with_the_cold_text(server):
    key, letters = fresh_key(), {"logit_bias": {ord("k") - 33: 100}}
    first = ask(server, key, messages=[SYSTEM, *user("one")], **letters)
    turn, branch = [SYSTEM, *user("one"), first["choices"][0]["message"], *user("two")], [SYSTEM, *user("zero")]
    assert explain(server, key, messages=branch)["divergence"]["place"] == "messages[1].content"
    for messages, least in [(turn, first["usage"]["total_tokens"] - 1), (branch, prompt_tokens(first) - 12)]:
        foretold = explain(server, key, messages=messages)["cached_tokens"]
        warm, cold = (ask(server, own, messages=messages, max_tokens=12) for own in (key, fresh_key()))
        assert (text(warm), cached(cold), cached(warm)) == (text(cold), 0, foretold)
        assert cached(warm) >= least


def test_a_burst_prefills_once_and_hang_ups_free_their_places(server):
    key = fresh_key()
    for _ in range(10):
        with open_stream(server, key, **ENDLESS) as response:
            next(response.iter_lines())
    with ThreadPoolExecutor(8) as threads:
        answers = list(threads.map(lambda n: ask(server, key, messages=[SYSTEM, *user(str(n))]), range(8)))
    assert sorted(map(cached, answers))[1] > 200
    assert "Traceback" not in server.log


def test_it_samples_streams_and_constrains_as_the_embedded_engine_does(server):
    format_ = {"type": "json_schema", "json_schema": {"schema": PLACE}}
    fields = {"response_format": format_, "reasoning_effort": "none", "temperature": 1, "seed": 1, "max_tokens": 99}
    choices = ask(server, n=3, logprobs=True, **fields)["choices"]
    for choice in choices:
        jsonschema.validate(json.loads(choice["message"]["content"]), PLACE)
    with open_stream(server, **fields) as response:
        deltas = [chunk["choices"][0]["delta"] for chunk in payloads(response.iter_lines())[:-1]]
    assert "".join(delta.get("content", "") for delta in deltas) == choices[0]["message"]["content"]
    form = {"file": ("a.wav", b"RIFF")}
    assert refusal(server.http.post("/v1/audio/transcriptions", files=form), 404)["code"] == "unsupported_route"


def test_a_steps_present_is_the_next_steps_past_without_a_copy():
    run = DecodeSession(Graph(LLAMA / "model.onnx"))
    run.feed([1, 2, 3])
    _, *presents = (own.data_ptr() for own in run._binding.get_outputs())
    assert [own.data_ptr() for own in run._past] == presents
    rows = run.rows(slice(3))
    for token in range(50):
        run.feed([token])
    np.testing.assert_array_equal(run.rows(slice(3)), rows)


def test_an_export_is_found_by_its_folder_or_graph_and_known_by_its_content(tmp_path):
    shutil.copytree(LLAMA, folder := tmp_path / "copy")
    (folder / "onnx").mkdir()
    graph = (folder / "model.onnx").rename(folder / "onnx/model.onnx")
    assert [is_onnx(str(own)) for own in (folder, graph, tiny("qwen3"))] == [True, True, False]
    assert find_export(str(graph)) == find_export(str(folder))
    assert find_export(str(folder)).fingerprint() == find_export(str(LLAMA)).fingerprint()
    graph.write_bytes(graph.read_bytes()[:-1] + b"!")
    assert find_export(str(folder)).fingerprint() != find_export(str(LLAMA)).fingerprint()


@pytest.mark.parametrize(
    ("name", "source", "message"),
    [
        ("model.onnx", "llama/config.json", "cannot load"),
        ("other.onnx", "llama/model.onnx", "one of: other.onnx"),
        ("model.onnx", "whisper/encoder_model.onnx", "the input input_features"),
        ("decoder_model_merged.onnx", "whisper/decoder_model_merged.onnx", "no encoder_model"),
    ],
)
def test_what_cannot_be_served_is_refused_with_the_reason(tmp_path, name, source, message):
    shutil.copytree(LLAMA, tmp_path, ignore=shutil.ignore_patterns("*.onnx"), dirs_exist_ok=True)
    shutil.copy(EXPORTS / source, tmp_path / name)
    with pytest.raises(StartupError, match=message):
        open_onnx({"a": ModelSettings(source=[str(tmp_path)])}, None)


def test_a_hub_that_fails_is_reported_and_not_taken_for_a_repository_without_an_export(monkeypatch):
    monkeypatch.setattr(HfApi, "model_info", Mock(side_effect=TimeoutError("The read timed out.")))
    with pytest.raises(StartupError, match="The read timed out"):
        is_onnx("owner/never-downloaded")
