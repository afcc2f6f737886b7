"""Every release must hit on the snapshots that earlier ones wrote. Never regenerate the fixtures that hold them."""

import shutil

import pytest

from preheat.identity import CacheScope, ModelIdentity, derive_namespace
from tests.support.chat import ask, cached, prompt_tokens, text, user
from tests.support.managed import LOGPROBS, assert_same_logprobs, details
from tests.support.models import EXPORTS, FIXTURES, HYBRID, tiny
from tests.support.needs import missing
from tests.support.server import Server

FOX = "The quick brown fox jumps over the lazy dog."

LLAMA_CPP_BUILD = "b1-3c585b3"
"""This is conda-forge's llama.cpp 9222, which wrote the fixtures."""
ROPE_SETTINGS = (
    '{"rope_type":"default","rope_theta":THETA,"partial_rotary_factor":1.0,"factor":1.0,"low_freq_factor":1.0,'
    '"high_freq_factor":4.0,"original_max_position_embeddings":8192}'
)
GGUF_PLANES = ", ".join(['"010000008000000000000000"'] * 4)
"""These are the type and the row size of the keys and of the values, in each of the tiny GGUF's two layers."""
FINGERPRINTS = {
    "qwen3": "289d476217b35df2b46a709bd4e459faea5e3fbc38adfd63647dc8872ad4e734",
    "lfm2": "2b5fd012b6cd358b8b0faaa75b5fd4cbef831785022185a12d7331ec37339be2",
    "llama.onnx": "13b3dd2f3cb6075b750c3d830b703efbdde4d6ba8b01cb1fa1a4cb499e86d9ed",
    "moonshine.onnx": "c5b1f1a7ad7776104332e8dea42963512990f123c479f659ce9c6f2f5d378640",
    "llama.gguf": "f71e3ae3cec59b889614c2906e808e17b0a6b3424fce3b8e8409a3cae9044ba5",
    "lfm2.gguf": "007e1d7bbacfe42201981e6d7f7cf114a89c02de7bf014d7424ae0d657d3f990",
    "gemma2.gguf": "20a2cb7c849be19ea109aecc39882e58180a730f39af1eb7fff9adefcc98e5c1",
}
NAMESPACE_KEY_IN_HEADER = slice(64, 96)


def namespace_key(model, layout_version, dtype, num_layers, settings):
    identity = ModelIdentity(bytes.fromhex(FINGERPRINTS[model]), layout_version, dtype, range(num_layers), settings)
    return derive_namespace(identity, CacheScope("anonymous")).key


def namespace_keys_in(folder, subfolders="*"):
    """Returns the namespace keys of the snapshots under a folder, read without preheat's own decoder."""
    return {file.read_bytes()[NAMESPACE_KEY_IN_HEADER] for file in folder.glob(f"{subfolders}/**/*.snapshot")}


def serve_on_copy_of(fixture, model, tmp_path):
    """Starts a server whose cache folder is a copy of a fixture."""
    folder = shutil.copytree(FIXTURES / fixture, tmp_path / "cache", copy_function=shutil.copyfile)
    return Server(model, "--device", "cpu", "--cache-dir", folder)


@pytest.mark.parametrize(
    ("model", "fixture", "prompts", "computed_tokens"),
    [
        (tiny("qwen3"), "snapshots-v1", [FOX, "The quick brown fox jumps over a helpful user."], 0),
        (tiny(HYBRID), "snapshots-v1-kinds", [FOX], 0),
        (EXPORTS / "llama", "snapshots-v1-kinds", [FOX], 1),
    ],
    ids=["f16", "convolution", "onnx"],
)
def test_version_1_snapshots_of_text_hit_and_give_the_same_answer(model, fixture, prompts, computed_tokens, tmp_path):
    with serve_on_copy_of(fixture, model, tmp_path) as server:
        for prompt in prompts:
            warm = ask(server, messages=user(prompt), cache_salt="")
            cold = ask(server, messages=user(prompt), cache_salt=prompt)
            assert cached(warm) == prompt_tokens(warm) - computed_tokens
            assert text(warm) == text(cold)


def test_version_1_snapshots_of_cross_attention_hit_and_give_the_same_transcript(tmp_path):
    files = {"file": (EXPORTS / "speech.flac").read_bytes()}
    with serve_on_copy_of("snapshots-v1-kinds", EXPORTS / "moonshine", tmp_path) as server:
        warm = server.http.post("/v1/audio/transcriptions", files=files, data={"cache_salt": ""})
        cold = server.http.post("/v1/audio/transcriptions", files=files, data={"cache_salt": "a"})
    assert [response.headers["x-preheat-cache-tier"] for response in (warm, cold)] == ["disk", "none"]
    assert warm.json()["text"] == cold.json()["text"]


@pytest.mark.parametrize("model", ["llama", "lfm2", "gemma2"])
def test_version_1_snapshots_of_llama_cpp_hit_and_are_stored_again_under_the_new_identity(
    llama_server, model, tmp_path
):
    gguf = FIXTURES / "gguf" / f"{model}.gguf"
    with serve_on_copy_of("snapshots-v1-llamacpp", gguf, tmp_path) as server:
        if details(server)["build"] != LLAMA_CPP_BUILD:
            missing("only llama.cpp 9222 from conda-forge can use the snapshots that it wrote")
        assert "slots of 16,384 tokens" in server.log  # The slots that wrote the fixtures had 8,192.
        warm = ask(server, messages=user(FOX), cache_salt="", **LOGPROBS)
        cold = ask(server, messages=user(FOX), cache_salt="cold", **LOGPROBS)
        assert cached(warm) >= prompt_tokens(warm) - len("^assistant\n")
        assert_same_logprobs(warm, cold)
    for file in (FIXTURES / "snapshots-v1-llamacpp").glob("*/*.snapshot"):
        (tmp_path / "cache" / file.parent.name / file.name).unlink()
    with Server(gguf, "--cache-dir", tmp_path / "cache", "--llama-args", "-np 1 -c 512") as server:
        assert cached(ask(server, messages=user(FOX))) >= cached(warm)


def test_the_namespaces_of_version_1_snapshots_follow_from_the_documented_identities():
    whole_slot_settings = f'["{LLAMA_CPP_BUILD}", 8192, 4, []]'
    assert namespace_keys_in(FIXTURES, "snapshots-v1*") == {
        namespace_key("qwen3", 1, "f16", 2, ROPE_SETTINGS.replace("THETA", "10000.0")),
        namespace_key("lfm2", 1, "f16", 1, ROPE_SETTINGS.replace("THETA", "1000000.0")),
        namespace_key("llama.onnx", 1, "onnx", 2, ""),
        namespace_key("moonshine.onnx", 1, "onnx", 2, ""),
        namespace_key("llama.gguf", 1, "pages", 0, f'["{LLAMA_CPP_BUILD}", 8192, [{GGUF_PLANES}], []]'),
        namespace_key("lfm2.gguf", 1, "whole snapshots", 0, whole_slot_settings),
        namespace_key("gemma2.gguf", 1, "whole snapshots", 0, whole_slot_settings),
    }


def test_a_ggufs_identity_has_the_build_the_planes_and_only_the_flags_that_change_kv(llama_server, tmp_path):
    flags = "-np 3 -c 3072 -t 1 --rope-freq-base 500"
    with Server(FIXTURES / "gguf" / "llama.gguf", "--cache-dir", tmp_path, "--llama-args", flags) as server:
        ask(server, messages=user(FOX))
        build = details(server)["build"]
    settings = f'{{"build": "{build}", "planes": [{GGUF_PLANES}], "flags": [["--rope-freq-base", "500"]]}}'
    assert namespace_keys_in(tmp_path) == {namespace_key("llama.gguf", 2, "ggml", 0, settings)}
