"""Tests embeddings and reranking on GGUFs that are made for them, against plain llama-server."""

import numpy as np
import pytest

from tests.support.chat import post, refusal, sdk, words
from tests.support.gguf_files import write_encoder, write_tiny
from tests.support.llama import PlainLlama
from tests.support.server import Server, bearer

CONFIG = """
admin_key = "admin"

[tenants.team]
keys = ["team"]

[tenants.limited]
keys = ["limited"]
tokens_per_minute = 500
"""
TEXTS = [words(30 + seed, seed) for seed in range(40)]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Returns the paths of an encoder and a decoder that embed, and of a reranker."""
    folder = tmp_path_factory.mktemp("pooling")
    return {
        "encoder": write_encoder(folder / "encoder.gguf"),
        "decoder": write_tiny(folder / "decoder.gguf", settings={"pooling_type": 3}),
        "ranker": write_encoder(folder / "ranker.gguf", ranks=True),
    }


@pytest.fixture(scope="module")
def server(llama_server, models):
    config = models["encoder"].with_name("preheat.toml")
    config.write_text(CONFIG)
    with Server(*models.values(), "--config", config, "--llama-args", "-t 1") as server:
        yield server


def send(server, route, key="team", **body):
    return server.http.post(f"/v1/{route}", json=body, headers=bearer(key))


@pytest.mark.parametrize("model", ["encoder", "decoder"])
def test_embeddings_equal_plain_llama_servers(llama_server, models, server, model):
    ours = sdk(server, "team").embeddings.create(model=model, input=TEXTS)
    with PlainLlama(llama_server, models[model], "--embeddings", "-t", 1) as plain:
        theirs = send(plain, "embeddings", input=TEXTS).json()
    assert [item.index for item in ours.data] == list(range(len(TEXTS)))
    expected = [item["embedding"] for item in theirs["data"]]
    np.testing.assert_allclose([item.embedding for item in ours.data], expected, atol=0.005)
    assert ours.usage.prompt_tokens == theirs["usage"]["prompt_tokens"]


def test_an_input_may_be_longer_than_llama_servers_default_batch(server):
    assert sdk(server, "team").embeddings.create(model="encoder", input="a " * 900).usage.prompt_tokens == 902


def test_dimensions_cut_and_renormalize_the_embedding_of_token_ids(server):
    embeddings = sdk(server, "team").embeddings
    whole = embeddings.create(model="encoder", input=[5, 6]).data[0]
    cut = embeddings.create(model="encoder", input=[5, 6], dimensions=8).data[0]
    np.testing.assert_allclose(cut.embedding, whole.embedding[:8] / np.linalg.norm(whole.embedding[:8]), atol=1e-5)


def test_reranking_equals_plain_llama_servers(llama_server, models, server):
    body = {"model": "ranker", "query": "a question", "documents": TEXTS, "top_n": 5}
    ours = send(server, "rerank", return_documents=True, **body).json()["results"]
    with PlainLlama(llama_server, models["ranker"], "--reranking", "-t", 1) as plain:
        theirs = send(plain, "rerank", **body).json()["results"]
    expected_scores = [result["relevance_score"] for result in theirs]
    assert [result["relevance_score"] for result in ours] == pytest.approx(expected_scores, abs=0.005)
    assert [result["document"]["text"] for result in ours] == [TEXTS[result["index"]] for result in theirs]


@pytest.mark.parametrize(
    ("route", "body", "reason"),
    [
        ("embeddings", {"model": "encoder", "input": "a " * 2000}, "llama-server"),
        ("embeddings", {"model": "encoder", "input": [9999]}, "9999"),
        ("embeddings", {"model": "encoder", "input": []}, "input"),
        ("embeddings", {"model": "encoder", "input": "a", "dimensions": 65}, "have 64"),
        ("rerank", {"model": "ranker", "query": "a", "documents": [{"image": "b"}]}, "documents"),
    ],
)
def test_bad_input_is_refused_by_name(server, route, body, reason):
    assert reason in refusal(send(server, route, **body))["message"]


def test_a_model_has_only_its_own_route(server):
    assert post(server, "team", model="encoder").status_code == 404
    assert send(server, "rerank", model="encoder", query="a", documents=["b"]).status_code == 404


def test_keys_and_rate_limits_apply_to_embeddings_and_reranking(server):
    assert send(server, "embeddings", None, model="encoder", input="a").status_code == 401
    assert send(server, "embeddings", "limited", model="encoder", input="a " * 900).status_code == 200
    assert send(server, "rerank", "limited", model="ranker", query="a", documents=["b"]).status_code == 429
