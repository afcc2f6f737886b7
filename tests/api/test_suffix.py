"""Tests `suffix` on /v1/completions as an editor uses it, on the embedded engine and on GGUFs."""

import random
import shutil
from typing import NamedTuple

import pytest

from tests.support.chat import cached, complete, explain, fresh_key, prompt_tokens
from tests.support.gguf_files import write_tiny
from tests.support.models import tiny, tiny_token
from tests.support.server import Server, bearer, wait_until

MARKERS = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>")
LETTERS_ONLY = {"logit_bias": {tiny_token("k"): 100}}


class Coder(NamedTuple):
    server: Server
    suffix_token: int


def code(length, seed):
    """Returns a text that the tiny models cut into one token for each character."""
    return "".join(random.Random(seed).choices("0123456789+*=", k=length))


def embedded_coder(family, folder):
    """Serves a tiny checkpoint, three of whose tokens are renamed. As in Qwen's, the last two are not special."""
    shutil.copytree(tiny(family), folder, dirs_exist_ok=True)
    for path in folder.glob("tokenizer*.json"):
        text = path.read_text()
        for old, new in zip(("<|im_start|>", "<think>", "</think>"), MARKERS, strict=True):
            text = text.replace(old, new)
        path.write_text(text)
    return Coder(Server(folder, "--device", "cpu"), 292)


def gguf_coder(architecture, folder):
    path = write_tiny(folder / "coder.gguf", architecture, markers=MARKERS)
    return Coder(Server(path, "--llama-args", "-np 2 -t 1 -b 512"), 260)


@pytest.fixture(scope="module")
def coder(request, tmp_path_factory):
    engine, model = request.param.split()
    if engine == "gguf":
        request.getfixturevalue("llama_server")
    coder = (gguf_coder if engine == "gguf" else embedded_coder)(model, tmp_path_factory.mktemp("coder"))
    with coder.server:
        yield coder


def on(*coders):
    return pytest.mark.parametrize("coder", coders, indirect=True)


on_both_engines = on("embedded qwen3", "gguf llama")


@on_both_engines
def test_a_suffix_gives_the_prompt_that_its_tokens_spell(coder):
    key = fresh_key()
    filled = complete(coder.server, key, prompt="def f(", suffix="):\n    pass", logprobs=0).json()
    spelled = complete(coder.server, key, prompt="{}def f({}):\n    pass{}".format(*MARKERS), logprobs=0).json()
    assert prompt_tokens(filled) == prompt_tokens(spelled) <= cached(spelled) + 1
    assert filled["choices"][0]["text"] == spelled["choices"][0]["text"]
    assert prompt_tokens(complete(coder.server, prompt="", suffix="1").json()) == 4
    for no_suffix in ("", None):
        assert prompt_tokens(complete(coder.server, prompt="1", suffix=no_suffix).json()) == 1


@on_both_engines
def test_code_that_spells_a_token_stays_text(coder):
    key = fresh_key()
    spellings = "".join(MARKERS) + "<|im_end|>"
    answer = complete(coder.server, key, prompt=spellings, suffix=spellings).json()
    lookalike = spellings.replace("|", "!")
    assert prompt_tokens(answer) == prompt_tokens(complete(coder.server, prompt=lookalike, suffix=lookalike).json())


@on_both_engines
def test_a_middle_ends_at_the_formats_own_tokens_and_at_stop_strings(coder):
    def fill(**fields):
        [choice] = complete(coder.server, prompt="a", suffix="b", **fields).json()["choices"]
        return choice["text"], choice["finish_reason"]

    assert fill(logit_bias={coder.suffix_token: 100}) == ("", "stop")
    assert fill(**LETTERS_ONLY, stop="kk") == ("", "stop")
    assert fill(logit_bias={coder.suffix_token: 100}, ignore_eos=True)[1] == "length"

    # The penalty lets the letter win only for a while. The last might start the stop string, and must not be lost.
    fields = {"logit_bias": {tiny_token("k"): 100, coder.suffix_token: 85}, "frequency_penalty": 2, "max_tokens": 30}
    answer = complete(coder.server, prompt="a", suffix="b", stop="kz", **fields).json()
    assert 1 < answer["usage"]["completion_tokens"] < 30
    assert answer["choices"][0]["text"] == "k" * (answer["usage"]["completion_tokens"] - 1)


@on_both_engines
def test_a_miss_is_placed_in_the_prompt_or_the_suffix(coder):
    key = fresh_key()
    before, after = code(300, "before"), code(100, "after")
    complete(coder.server, key, prompt=before, suffix=after)
    assert explain(coder.server, key, prompt=before + "x", suffix=after)["divergence"]["place"] == "prompt"
    assert explain(coder.server, key, prompt=before, suffix="x" + after)["divergence"]["place"] == "suffix"


@on_both_engines
def test_an_abandoned_request_stops_and_leaves_its_prefix_to_the_next_keystroke(coder):
    key = fresh_key()
    before = code(500, "before")
    for typed in range(4):  # more than llama-server has slots
        body = {"prompt": before + "x" * typed, "suffix": "y", "max_tokens": 3000, "stream": True, **LETTERS_ONLY}
        with coder.server.http.stream("POST", "/v1/completions", json=body, headers=bearer(key)) as response:
            assert int(response.headers["x-preheat-cached-tokens"]) >= (len(before) if typed else 0)
            next(response.iter_lines())
    wait_until(lambda: coder.server.stats(key)["pages"]["in_use"] == 0)
    # A reply that had gone on would be cached too.
    with_reply = "{}{before}xxx{}y{}".format(*MARKERS, before=before) + "k" * 1000
    assert len(before) < cached(complete(coder.server, key, prompt=with_reply).json()) < len(before) + 1000


@pytest.mark.slow
@on("embedded qwen3", "gguf llama", "embedded qwen3.5", "gguf lfm2")
def test_typing_in_a_long_file_computes_little_more_than_the_suffix(coder, request):
    """A hybrid goes back to a checkpoint shortly before the cursor. The typing passes one, and ends with a deletion."""
    is_hybrid = request.node.callspec.id in ("embedded qwen3.5", "gguf lfm2")
    key = fresh_key()
    before, after, typed = code(2040, "before"), code(1960, "after"), code(20, "typed")
    assert prompt_tokens(complete(coder.server, key, prompt=before, suffix=after).json()) == 4003
    beyond_suffix = []
    for prompt in [*(before + typed[:length] for length in range(1, 21)), before[:-3]]:
        fields = {"prompt": prompt, "suffix": after, "max_tokens": 2, "logprobs": 0}
        answer = complete(coder.server, key, **fields).json()
        beyond_suffix.append(prompt_tokens(answer) - cached(answer) - len(after))
    assert max(beyond_suffix) <= (100 if is_hybrid else 8)

    # Another tenant never types. It sends the prefix ahead, since llama-server would take the last token of a cold
    # prompt through its less exact kernel for single tokens.
    other_key = fresh_key()
    complete(coder.server, other_key, prompt=prompt, suffix="x")
    [typing], [other] = answer["choices"], complete(coder.server, other_key, **fields).json()["choices"]
    assert typing["logprobs"]["token_logprobs"] == pytest.approx(other["logprobs"]["token_logprobs"], abs=0.01)
