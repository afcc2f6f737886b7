"""These tests serve Optimum's ONNX export of a tiny Llama, and check how exports are found and refused."""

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
    complete,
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
from tests.support.models import EXPORTS, tiny, tiny_token
from tests.support.server import Server
from tests.support.tools import PLACE

LLAMA = EXPORTS / "llama"
SYSTEM = {"role": "system", "content": words(300, "system")}


@pytest.fixture(scope="module")
def server():
    with Server(LLAMA) as server:
        yield server


def test_greedy_text_matches_transformers_cold_warm_and_after_a_restart(tmp_path):
    cases = json.loads((LLAMA / "cases.json").read_text())
    for expected_tiers in (["none", "ram"], ["disk"]):
        with Server(LLAMA, "--cache-dir", tmp_path) as server:
            for number, case in enumerate(cases):
                for tier in expected_tiers:
                    create = sdk(server, f"key{number}").chat.completions.with_raw_response.create
                    raw = create(model="any", messages=case["messages"], temperature=0, max_tokens=24)
                    completion = raw.parse()
                    assert completion.choices[0].message.content == case["greedy"]
                    assert raw.headers["x-preheat-cache-tier"] == tier
                    expected_cached = 0 if tier == "none" else len(case["tokens"]) - 1
                    assert completion.usage.prompt_tokens_details.cached_tokens == expected_cached


def test_a_prompt_is_scored_as_its_tokens_were_when_they_were_generated(server):
    key = fresh_key()
    prompt = [tiny_token(letter) for letter in words(125, "scored").replace(" ", "_")]
    letter = tiny_token("k")
    generated = complete(server, key, prompt=prompt, logprobs=0, logit_bias={letter: 100}).json()
    scored = complete(server, key, prompt=prompt + [letter] * 6, logprobs=0, echo=True, max_tokens=0).json()
    expected, found = (answer["choices"][0]["logprobs"]["token_logprobs"] for answer in (generated, scored))
    assert found[125:] == pytest.approx(expected, abs=0.001)


def test_a_branch_and_a_next_turn_hit_to_the_token_and_give_the_cold_text(server):
    key = fresh_key()
    # A reply of plain letters is tokenized the same way when it comes back in the next turn.
    letter_token = ord("k") - ord("!")
    first = ask(server, key, messages=[SYSTEM, *user("one")], logit_bias={letter_token: 100})
    next_turn = [SYSTEM, *user("one"), first["choices"][0]["message"], *user("two")]
    branch = [SYSTEM, *user("zero")]
    assert explain(server, key, messages=branch)["divergence"]["place"] == "messages[1].content"
    for messages, min_cached in [(next_turn, first["usage"]["total_tokens"] - 1), (branch, prompt_tokens(first) - 12)]:
        predicted_cached = explain(server, key, messages=messages)["cached_tokens"]
        warm = ask(server, key, messages=messages, max_tokens=12)
        cold = ask(server, fresh_key(), messages=messages, max_tokens=12)
        assert text(warm) == text(cold)
        assert cached(cold) == 0
        assert cached(warm) == predicted_cached
        assert cached(warm) >= min_cached


def test_a_burst_prefills_once_even_after_more_hang_ups_than_may_run_together(server):
    key = fresh_key()
    for _ in range(10):
        with open_stream(server, key, **ENDLESS) as response:
            next(response.iter_lines())
    with ThreadPoolExecutor(8) as threads:
        answers = list(threads.map(lambda number: ask(server, key, messages=[SYSTEM, *user(str(number))]), range(8)))
    second_smallest_hit = sorted(map(cached, answers))[1]
    assert second_smallest_hit > 200
    assert "Traceback" not in server.log


def test_sampled_choices_follow_a_schema_and_a_stream_with_the_same_seed_gives_the_same_text(server):
    fields = {
        "response_format": {"type": "json_schema", "json_schema": {"schema": PLACE}},
        "reasoning_effort": "none",
        "temperature": 1,
        "seed": 1,
        "max_tokens": 99,
    }
    choices = ask(server, n=3, logprobs=True, **fields)["choices"]
    for choice in choices:
        jsonschema.validate(json.loads(choice["message"]["content"]), PLACE)
    with open_stream(server, **fields) as response:
        deltas = [chunk["choices"][0]["delta"] for chunk in payloads(response.iter_lines())[:-1]]
    assert "".join(delta.get("content", "") for delta in deltas) == choices[0]["message"]["content"]


def test_a_text_model_refuses_to_transcribe(server):
    form = {"file": ("a.wav", b"RIFF")}
    assert refusal(server.http.post("/v1/audio/transcriptions", files=form), 404)["code"] == "unsupported_route"


def test_the_kv_of_one_step_is_the_next_steps_past_without_a_copy():
    session = DecodeSession(Graph(LLAMA / "model.onnx"))
    session.feed([1, 2, 3])
    _logits, *kv_outputs = session._binding.get_outputs()
    assert [past.data_ptr() for past in session._past] == [output.data_ptr() for output in kv_outputs]


def test_later_steps_leave_the_kv_of_earlier_tokens_unchanged():
    session = DecodeSession(Graph(LLAMA / "model.onnx"))
    session.feed([1, 2, 3])
    rows = session.rows(slice(3))
    for token in range(50):
        session.feed([token])
    np.testing.assert_array_equal(session.rows(slice(3)), rows)


@pytest.fixture
def nested_export(tmp_path):
    """Gives the folder of a copy of the export that has its graph in onnx/, as repositories on the hub do."""
    folder = tmp_path / "copy"
    shutil.copytree(LLAMA, folder)
    (folder / "onnx").mkdir()
    (folder / "model.onnx").rename(folder / "onnx/model.onnx")
    return folder


def test_an_export_is_found_by_its_folder_or_by_its_graph(nested_export):
    graph = nested_export / "onnx/model.onnx"
    assert is_onnx(str(nested_export))
    assert is_onnx(str(graph))
    assert not is_onnx(str(tiny("qwen3")))
    assert find_export(str(graph)) == find_export(str(nested_export))


def test_an_exports_fingerprint_depends_on_its_content_and_not_on_its_path(nested_export):
    original_fingerprint = find_export(str(LLAMA)).fingerprint()
    assert find_export(str(nested_export)).fingerprint() == original_fingerprint
    graph = nested_export / "onnx/model.onnx"
    graph.write_bytes(graph.read_bytes()[:-1] + b"!")
    assert find_export(str(nested_export)).fingerprint() != original_fingerprint


@pytest.mark.parametrize(
    ("graph_name", "copied_file", "message"),
    [
        ("model.onnx", "llama/config.json", "cannot load"),
        ("other.onnx", "llama/model.onnx", "one of: other.onnx"),
        ("model.onnx", "whisper/encoder_model.onnx", "the input input_features"),
        ("decoder_model_merged.onnx", "whisper/decoder_model_merged.onnx", "no encoder_model"),
    ],
)
def test_an_export_that_cannot_be_served_is_refused_with_the_reason(tmp_path, graph_name, copied_file, message):
    shutil.copytree(LLAMA, tmp_path, ignore=shutil.ignore_patterns("*.onnx"), dirs_exist_ok=True)
    shutil.copy(EXPORTS / copied_file, tmp_path / graph_name)
    with pytest.raises(StartupError, match=message):
        open_onnx({"a": ModelSettings(source=[str(tmp_path)])}, None)


def test_a_hub_that_fails_is_reported_and_not_taken_for_a_repository_without_an_export(monkeypatch):
    monkeypatch.setattr(HfApi, "model_info", Mock(side_effect=TimeoutError("The read timed out.")))
    with pytest.raises(StartupError, match="The read timed out"):
        is_onnx("owner/never-downloaded")
