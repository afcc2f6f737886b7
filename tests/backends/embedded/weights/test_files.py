"""Tests checkpoints whose files disagree with each other, which are read as transformers reads them."""

import ml_dtypes  # noqa: F401  It lets safetensors read bfloat16.
from safetensors.numpy import load_file, save_file

from preheat.backends.embedded.models import describe_model
from preheat.backends.embedded.weights import ModelWeights
from preheat.devices import open_device
from tests.support.chat import ask, text
from tests.support.models import altered
from tests.support.server import Server


def with_a_head(folder, make_head, *, is_tied):
    """Copies the tiny Qwen3, which stores no head, and adds the one that `make_head` makes of its embedding."""
    altered("qwen3", folder, tie_word_embeddings=is_tied)
    tensors = load_file(folder / "model.safetensors")
    tensors["lm_head.weight"] = make_head(tensors["model.embed_tokens.weight"]).copy()
    save_file(tensors, folder / "model.safetensors")
    return folder


def test_a_stored_head_that_differs_is_used_though_the_config_ties_it(tiny_server, tmp_path):
    tied = with_a_head(tmp_path / "tied", lambda embedding: -embedding, is_tied=True)
    untied = with_a_head(tmp_path / "untied", lambda embedding: -embedding, is_tied=False)
    with Server(tied, untied, "--device", "cpu") as server:
        assert text(ask(server, model="tied")) == text(ask(server, model="untied")) != text(ask(tiny_server))
        assert server.log.count("its lm_head differs from its embedding") == 1


def test_a_stored_head_that_equals_the_embedding_takes_no_memory_of_its_own(tmp_path, caplog):
    weights = ModelWeights(with_a_head(tmp_path, lambda embedding: embedding, is_tied=True))
    model = describe_model(weights.config)
    model.load(weights, open_device("cpu"))
    assert model._head is model.embedding
    assert not caplog.text


def test_the_log_says_that_a_single_file_is_read_and_not_the_shards_beside_it(tmp_path, caplog):
    folder = altered("mistral", tmp_path)
    assert "model.norm.weight" in ModelWeights(folder)
    assert not caplog.text
    save_file(
        {"stray": load_file(folder / "model-00001-of-00002.safetensors").popitem()[1]}, folder / "model.safetensors"
    )
    assert "stray" in ModelWeights(folder)
    assert "The weights are read from model.safetensors" in caplog.text
