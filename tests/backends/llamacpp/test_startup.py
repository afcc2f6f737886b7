"""Tests finding a GGUF, checking llama-server's options, and choosing the context."""

import shutil
import subprocess
import sys

import pytest

from preheat.backends.llamacpp.model.sources import choose_file
from preheat.backends.llamacpp.server.flags import Flags
from preheat.backends.llamacpp.server.sizing import KVBudget, choose_size
from preheat.errors import StartupError
from preheat.utils.units import GIB, KIB
from tests.support.chat import ask, cached, prompt_tokens, text, user, words
from tests.support.gguf_files import write_tiny
from tests.support.managed import details
from tests.support.server import Server, clean_environment


@pytest.mark.slow
def test_with_no_flags_an_agents_prompt_fits_and_the_context_is_no_part_of_the_cache(llama_server, tmp_path):
    model = write_tiny(tmp_path / "model.gguf", "qwen35", context=65536)
    messages = user(words(9000, 0))
    with Server(model, "--cache-dir", tmp_path / "cache") as server:
        assert "slots of 65,536 tokens" in server.log
        assert cached(ask(server, messages=messages)) == 0
    with Server(model, "--cache-dir", tmp_path / "cache", "--llama-args", "-np 1 -c 10240") as server:
        answer = ask(server, messages=messages)
        assert cached(answer) >= prompt_tokens(answer) - 4


@pytest.mark.parametrize(
    ("free_gib", "slots", "size"),
    [
        (80, None, (4, 262144)),
        (40, None, (2, 262144)),
        (8, None, (2, 59392)),
        (8, 4, (4, 32768)),
        (3, None, (1, 44032)),
        (0, None, (1, 32768)),
    ],
)
def test_slots_are_given_up_before_an_agents_context(free_gib, slots, size):
    assert choose_size(262144, 64 * KIB, KVBudget(free_gib * GIB, 16 * GIB), slots) == size


def test_a_small_machine_gets_what_fits():
    assert choose_size(262144, 64 * KIB, KVBudget(None, GIB), None) == (1, 14336)


@pytest.mark.parametrize(
    ("files", "tag", "chosen"),
    [
        (["mtp-x-Q8_0.gguf", "x-Q8_0.gguf", "mmproj-Q8_0.gguf"], "Q8_0", "x-Q8_0.gguf"),
        (["x-Q8_0.gguf", "x-Q4_K_M.gguf"], None, "x-Q4_K_M.gguf"),
        (["x-F16.gguf", "x-Q8_0.gguf"], None, "x-Q8_0.gguf"),
        (["README.md", "x-F16.gguf"], None, "x-F16.gguf"),
        (["x-BF16.gguf", "x-F16.gguf"], "f16", "x-F16.gguf"),
        (
            ["Q6_K/x-Q6_K-00002-of-00002.gguf", "Q6_K/x-Q6_K-00001-of-00002.gguf"],
            "Q6_K",
            "Q6_K/x-Q6_K-00001-of-00002.gguf",
        ),
        (["x-Q8_0.gguf"], "Q4_0", None),
    ],
)
def test_a_file_is_chosen_as_llama_cpp_would(files, tag, chosen):
    assert choose_file(files, tag) == chosen


def test_a_gguf_is_found_on_the_hub(llama_server, gguf, tmp_path):
    repository = tmp_path / "hub" / "models--owner--tiny-GGUF"
    revision = repository / "snapshots" / ("a" * 40)
    revision.mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("a" * 40)
    shutil.copyfile(gguf["llama"], revision / "tiny-q8_0.gguf")
    (revision / "mtp-tiny-q8_0.gguf").write_text("This draft would not load.")
    names = ["owner/tiny-GGUF", "hf.co/owner/tiny-GGUF:Q8_0", "owner/tiny-GGUF/tiny-q8_0.gguf"]
    with Server(*names, env={"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}) as server:
        assert len({text(ask(server, model=name)) for name in names}) == 1


@pytest.fixture
def config_file(tmp_path, monkeypatch):
    """Returns the path at which llama.cpp will look for its user's config file."""
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    (tmp_path / "llama.cpp").mkdir()
    return tmp_path / "llama.cpp" / "config.ini"


@pytest.mark.parametrize("flag", ["-ag", "--mcp-servers-config=a.json", "--spec-draft-hf", "--cache-reuse"])
def test_an_option_is_refused_in_a_config_file_as_on_the_command_line(config_file, flag):
    with pytest.raises(StartupError, match="is refused"):
        Flags.checked([flag])
    config_file.write_text(f"[*]\n{flag.lstrip('-').partition('=')[0]} = 1 ; a comment\n")
    with pytest.raises(StartupError, match=r"config\.ini sets"):
        Flags.checked([])


def test_a_config_file_enters_the_identity_where_it_changes_the_state(config_file):
    config_file.write_text("threads = 3\nc = 9000\nrope-freq-base = 500\n[a-preset]\nrope-scale = 2\n")
    flags = Flags.checked([])
    assert (flags.state_settings(), flags.count("-c")) == ([["--rope-freq-base", "500"]], 9000)


def test_a_config_file_cannot_turn_on_the_cache_that_crosses_tenants(llama_server, gguf, config_file):
    config_file.write_text("[*]\ncache-ram = 100\nparallel = 2\n")
    with Server(gguf["llama"]) as server:
        assert details(server)["cache_mode"] == "pages"
        assert [cached(ask(server, str(key), messages=user(words(300, 0)))) for key in range(6)] == [0] * 6


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--llama-server", "no-such-program"], "conda-forge llama.cpp"),
        (["--llama-args", "--cache_ram=100"], "--cache_ram is refused: it passes state between tenants"),
        (["--llama-args", "--host 127.0.0.1"], "--host is refused"),
        (["--llama-args", "--no-such-flag"], "invalid argument: --no-such-flag"),
    ],
)
def test_start_up_errors_say_what_to_do(llama_server, gguf, arguments, message):
    command = [sys.executable, "-m", "preheat", "serve", gguf["llama"], "--port", "0", "--disk-cache", "0", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, env=clean_environment(), timeout=120)
    assert result.returncode == 1, result.stderr
    assert message in result.stderr
    assert "Traceback" not in result.stderr
