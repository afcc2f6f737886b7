"""Every release must hit on the files that earlier ones wrote. Never make them again."""

import shutil

import pytest

from tests.support.chat import ask, cached, prompt_tokens, text, user
from tests.support.models import EXPORTS, FIXTURES, HYBRID, tiny
from tests.support.server import Server

FOX = "The quick brown fox jumps over the lazy dog."


def serve(model, fixture, tmp_path):
    folder = shutil.copytree(FIXTURES / fixture, tmp_path / "cache", copy_function=shutil.copyfile)
    return Server(model, "--device", "cpu", "--cache-dir", folder)


@pytest.mark.parametrize(
    ("model", "fixture", "prompts", "computed"),
    [
        (tiny("qwen3"), "snapshots-v1", [FOX, "The quick brown fox jumps over a helpful user."], 0),
        (tiny(HYBRID), "snapshots-v1-kinds", [FOX], 0),
        (EXPORTS / "llama", "snapshots-v1-kinds", [FOX], 1),
    ],
    ids=["f16", "convolution", "onnx"],
)
def test_version_1_of_text(model, fixture, prompts, computed, tmp_path):
    with serve(model, fixture, tmp_path) as server:
        for content in prompts:
            warm, cold = (ask(server, messages=user(content), cache_salt=salt) for salt in ("", content))
            assert (cached(warm), text(warm)) == (prompt_tokens(warm) - computed, text(cold))


def test_version_1_of_cross_attention(tmp_path):
    files = {"file": (EXPORTS / "speech.flac").read_bytes()}
    with serve(EXPORTS / "moonshine", "snapshots-v1-kinds", tmp_path) as server:
        warm, cold = (
            server.http.post("/v1/audio/transcriptions", files=files, data={"cache_salt": salt}) for salt in ("", "a")
        )
    assert [own.headers["x-preheat-cache-tier"] for own in (warm, cold)] == ["disk", "none"]
    assert warm.json()["text"] == cold.json()["text"]
