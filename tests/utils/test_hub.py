"""Tests finding every kind of model on the hub, at its newest revision or a pinned one."""

import pytest
from huggingface_hub import constants

from preheat.backends.llamacpp.model.sources import find_gguf, is_gguf
from preheat.backends.onnx.files import find_export, is_onnx
from preheat.errors import StartupError
from preheat.utils.hub import find_model, list_files
from tests.support.chat import ask, text
from tests.support.hub import Hub, files_in
from tests.support.models import altered, tiny
from tests.support.server import Server
from tests.support.startup import start


@pytest.fixture(scope="module")
def running_hub():
    with Hub() as hub:
        yield hub


@pytest.fixture
def hub(running_hub, tmp_path, monkeypatch):
    """Gives an empty hub, and points this process's client at it, with an empty cache."""
    running_hub.commits.clear()
    running_hub.downloads.clear()
    file_urls = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, running_hub.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", file_urls)
    monkeypatch.setattr(constants, "ENDPOINT", running_hub.url)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    list_files.cache_clear()
    yield running_hub
    list_files.cache_clear()


@pytest.mark.parametrize("shard", ["model.safetensors-0000{}-of-00002.safetensors", "layers-{}.safetensors"])
def test_the_shards_that_the_index_names_are_downloaded_and_no_other_weights(hub, shard):
    files = files_in(tiny("mistral")) | {"consolidated.safetensors": b"the same weights again"}
    index = "model.safetensors.index.json"
    for number in (1, 2):
        usual_name = f"model-0000{number}-of-00002.safetensors"
        files[shard.format(number)] = files.pop(usual_name)
        files[index] = files[index].replace(usual_name.encode(), shard.format(number).encode())
    hub.publish("owner/x", files)
    start("owner/x")
    assert {name for _, name in hub.downloads if name.endswith(".safetensors")} == {shard.format(1), shard.format(2)}


@pytest.mark.parametrize(
    ("method", "quantize", "message"), [("bitsandbytes", None, "bitsandbytes"), ("awq", "int4", "quantized already")]
)
def test_a_quantization_is_refused_before_the_weights_are_downloaded(hub, tmp_path, method, quantize, message):
    hub.publish("owner/x", files_in(altered("qwen3", tmp_path / "x", quantization_config={"quant_method": method})))
    with pytest.raises(StartupError, match=message):
        start("owner/x", quantize=quantize)
    assert ("owner/x", "config.json") in hub.downloads
    assert ("owner/x", "model.safetensors") not in hub.downloads


def files_holding(content, *names):
    return dict.fromkeys(names, content.encode())


@pytest.mark.parametrize(
    ("source", "downloaded"),
    [
        ("owner/x", ["x-Q8_0.gguf"]),
        ("owner/x:f16", ["x-F16.gguf"]),
        ("hf.co/owner/x:Q8_0", ["x-Q8_0.gguf"]),
        ("huggingface.co/owner/x:latest", ["x-Q8_0.gguf"]),
        ("owner/x/x-BF16.gguf", ["x-BF16.gguf"]),
        ("owner/x:Q6_K", ["Q6_K/x-Q6_K-00001-of-00002.gguf", "Q6_K/x-Q6_K-00002-of-00002.gguf"]),
    ],
)
def test_only_the_chosen_gguf_is_downloaded(hub, source, downloaded):
    companions = ["README.md", "mmproj-Q8_0.gguf", "mtp-x-Q8_0.gguf"]
    shards = ["Q6_K/x-Q6_K-00001-of-00002.gguf", "Q6_K/x-Q6_K-00002-of-00002.gguf"]
    names = [*companions, *shards, "x-BF16.gguf", "x-F16.gguf", "x-Q8_0.gguf"]
    hub.publish("owner/x", {name: name.encode() for name in names})
    assert is_gguf(source)
    assert find_gguf(source).as_posix().endswith(f"/{downloaded[0]}")
    assert sorted(name for _, name in hub.downloads) == downloaded


def test_a_checkpoint_with_a_gguf_beside_it_is_no_gguf_unless_one_is_named(hub):
    hub.publish("owner/x", files_holding("", "model.safetensors", "x-Q8_0.gguf"))
    assert not is_gguf("owner/x")
    assert is_gguf("owner/x:Q8_0")


@pytest.mark.parametrize(
    "form",
    ["owner/x@{}", "owner/x@{}:Q8_0", "hf.co/owner/x:Q8_0@{}", "owner/x@{}/x-Q8_0.gguf", "owner/x/x-Q8_0.gguf@{}"],
)
@pytest.mark.parametrize("revision", ["v1.0", "refs/pr/7"])
def test_a_gguf_is_pinned(hub, form, revision):
    hub.publish("owner/x", files_holding("new", "x-Q8_0.gguf", "x-Q4_K_M.gguf"))
    hub.publish("owner/x", files_holding("old", "x-Q8_0.gguf"), revision)
    assert is_gguf(form.format(revision))
    assert find_gguf(form.format(revision)).read_text() == "old"


@pytest.mark.parametrize(
    "source", ["owner/x@refs/pr/7", "owner/x@refs/pr/7/onnx/model.onnx", "owner/x/onnx/model.onnx@refs/pr/7"]
)
def test_an_export_is_pinned(hub, source):
    hub.publish("owner/x", files_holding("new", "model.safetensors"))
    hub.publish("owner/x", files_holding("exported", "config.json", "onnx/model.onnx"), "refs/pr/7")
    assert not is_onnx("owner/x")
    assert not is_gguf(source)
    assert is_onnx(source)
    assert find_export(source).decoder.read_text() == "exported"


def test_a_pinned_revision_is_found_again_with_no_hub(hub, monkeypatch):
    hub.publish("owner/x", files_holding("new", "x-Q8_0.gguf"))
    commit = hub.publish("owner/x", files_holding("old", "x-Q8_0.gguf", "x-F16.gguf"), "release/1")
    sources = ["owner/x", "owner/x@release%2F1", f"owner/x@{commit}"]
    paths = [find_gguf(source) for source in sources]
    assert [path.read_text() for path in paths] == ["new", "old", "old"]
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    list_files.cache_clear()
    assert [find_gguf(source) for source in sources] == paths


def test_a_revision_that_does_not_exist_is_named(hub):
    hub.publish("owner/x", files_holding("{}", "config.json"))
    with pytest.raises(StartupError, match="owner/x@v9 names a revision that the hub lacks"):
        find_model("owner/x@v9", ["*.json"])
    with pytest.raises(StartupError, match="owner/x@v9 names a revision that the hub lacks"):
        is_onnx("owner/x@v9")


def test_a_server_runs_a_pinned_checkpoint_and_reads_a_pinned_tokenizer(hub, tiny_server, tmp_path):
    hub.publish("owner/x", files_holding("This would not load.", "config.json", "tokenizer.json", "model.safetensors"))
    hub.publish("owner/x", files_in(tiny("qwen3")), "v1")
    config = tmp_path / "preheat.toml"
    config.write_text(
        f"""
        models.local = {{ source = "owner/x@v1" }}
        models.relayed = {{ source = "{tiny_server.url}/v1", tokenizer = "owner/x@v1" }}
        """
    )
    environment = {
        "HF_ENDPOINT": hub.url,
        "HF_HOME": str(tmp_path),
        "HF_HUB_CACHE": str(tmp_path / "hub"),
        "HF_HUB_OFFLINE": "0",
    }
    with Server("--config", config, "--device", "cpu", env=environment) as server:
        assert text(ask(server, model="local")) == text(ask(tiny_server))
