"""Tests LoRA adapters that requests choose, against the logprobs of plain llama-server."""

import asyncio
import shutil
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations

import numpy as np
import pytest

from preheat.backends.llamacpp.launch import Launcher
from preheat.backends.llamacpp.server.flags import Flags
from preheat.backends.llamacpp.server.supervisor import LlamaServer
from tests.support.chat import CHAT, ask, body, cached, explain, fresh_key, post, prompt_tokens, refusal, user
from tests.support.gguf_files import write_adapter, write_tiny
from tests.support.llama import PlainLlama
from tests.support.managed import LOGPROBS, SYSTEM, assert_same_logprobs, details, serve
from tests.support.server import Server, bearer

QUESTION = {"messages": [SYSTEM, *user("Which adapter is this?")], **LOGPROBS}
CHOICES = {"base": (0, 0), "a": (1, 0), "b": (0, 1), "both": (1, 1), "part of a": (0.3, 0)}
OFF_BY_DEFAULT = "--lora-init-without-apply"
EXACT = "--flash-attn off"  # on a CPU, flash attention rounds a single token differently from a batch


def lora(*scales):
    return [{"id": adapter_id, "scale": scale} for adapter_id, scale in enumerate(scales)]


def write_adapters(folder, architecture="llama"):
    return [write_adapter(folder / f"{name}.gguf", architecture, seed) for seed, name in enumerate("ab")]


def plain_answers(program, model, adapters):
    """Returns plain llama-server's cold answer for each of `CHOICES`. No two would pass for each other."""
    with PlainLlama(program, model, "-t", 1, *EXACT.split(), "--lora", ",".join(map(str, adapters))) as plain:
        answers = {
            name: plain.http.post(CHAT, json=body(**QUESTION, lora=lora(*scales), cache_prompt=False)).json()
            for name, scales in CHOICES.items()
        }
    for one, another in combinations(answers.values(), 2):
        with pytest.raises(AssertionError):
            assert_same_logprobs(one, another)
    return answers


def check_answer(server, key, expected, *, hits, **fields):
    """Asks the question, and checks its logprobs, and that it finds either the system prompt or nothing cached."""
    answer = ask(server, key, **QUESTION, **fields)
    assert_same_logprobs(answer, expected)
    assert cached(answer) > len(SYSTEM["content"]) if hits else cached(answer) == 0


@pytest.fixture(scope="module")
def adapters(tmp_path_factory):
    return write_adapters(tmp_path_factory.mktemp("adapters"))


@pytest.fixture(scope="module")
def expected(llama_server, gguf, adapters):
    return plain_answers(llama_server, gguf["llama"], adapters)


@pytest.fixture(scope="module")
def server(llama_server, gguf, adapters, tmp_path_factory):
    flags = f"{EXACT} --lora {adapters[0]},{adapters[1]} {OFF_BY_DEFAULT}"
    with serve(gguf["llama"], tmp_path_factory.mktemp("cache"), flags) as server:
        yield server


def test_five_choices_share_two_slots_and_each_hits_only_its_own_state(server, expected):
    key = fresh_key()
    restores_before = details(server)["restores"]
    breakpoint_at_end = {"cache_control": {"ttl": "1h"}}  # so that a slot is saved however fast the model computes
    for hits in (False, True):
        for name, scales in CHOICES.items():
            check_answer(server, key, expected[name], hits=hits, lora=lora(*scales), **breakpoint_at_end)
    assert details(server)["restores"] >= restores_before + 3


def test_choices_that_arrive_together_do_not_share_a_prefill(server, expected):
    key = fresh_key()
    names = [*CHOICES] * 2
    with ThreadPoolExecutor(len(names)) as threads:
        answers = threads.map(lambda name: ask(server, key, **QUESTION, lora=lora(*CHOICES[name])), names)
    for name, answer in zip(names, answers, strict=True):
        assert_same_logprobs(answer, expected[name])


@pytest.mark.parametrize(
    ("name", "spellings"),
    [
        ("base", [None, [], lora(0), lora(-0.0, 0.0), lora(1e-60)]),
        ("both", [lora(1, 1), lora(1.0, 1.0)[::-1]]),
        ("part of a", [lora(0.3), lora(0.3, 0), lora(float(np.float32(0.3)))]),
    ],
)
def test_equal_choices_share_their_cache_however_they_are_spelled(server, expected, name, spellings):
    key = fresh_key()
    for index, spelling in enumerate(spellings):
        check_answer(server, key, expected[name], hits=index > 0, lora=spelling)


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        ("completions", {"prompt": SYSTEM["content"], "max_tokens": 1}),
        ("responses", {"input": SYSTEM["content"], "max_output_tokens": 1}),
        ("messages", {"messages": user(SYSTEM["content"]), "max_tokens": 1}),
    ],
)
def test_the_other_apis_choose_adapters_too(server, route, fields):
    headers = bearer(fresh_key())
    responses = [
        server.http.post(f"/v1/{route}", json={"model": "any", "lora": choice} | fields, headers=headers)
        for choice in (lora(1), lora(0, 1))
    ]
    assert [response.headers["x-preheat-miss-reason"] for response in responses] == ["first_seen", "other_adapters"]


def test_a_miss_is_blamed_on_adapters_only_within_its_own_scope(server):
    key = fresh_key()
    length = prompt_tokens(ask(server, key, **QUESTION, lora=lora(0.7)))
    found = explain(server, key, **QUESTION)
    assert (found["reason"], found["lost_tokens"]["other_adapters"]) == ("other_adapters", length)
    assert explain(server, key, **QUESTION, cache_salt="another")["reason"] == "first_seen"
    assert explain(server, fresh_key(), **QUESTION)["reason"] == "first_seen"

    ask(server, key, **QUESTION)
    report = server.http.get("/cache/misses", headers=bearer(key)).json()
    assert report["recent"][0]["reason"] == "other_adapters"
    assert "one choice of lora" in str(report["costliest"])


@pytest.mark.parametrize(
    ("choice", "param", "cause"),
    [
        (lora(0, 0, 1), "lora", "adapter 2, but this model has ids 0 to 1"),
        ([{"id": -1, "scale": 1}], "lora[0].id", "greater than or equal to 0"),
        ([{"id": True, "scale": 1}], "lora[0].id", "integer"),
        ([{"id": 0}], "lora[0].scale", "required"),
        (lora(1, 1e39), "lora[1].scale", "100"),
        (lora("much"), "lora[0].scale", "number"),
        (lora(1) * 2, "lora", "twice"),
        ("a.gguf", "lora", "list"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_choice_is_refused_with_its_cause(server, choice, param, cause):
    error = refusal(post(server, lora=choice))
    assert error["param"] == param
    assert cause in error["message"]


def test_the_largest_scales_do_not_bring_llama_server_down(server):
    for scale in (100, -100):
        ask(server, **QUESTION | {"temperature": 1}, lora=lora(scale, scale))
    assert details(server)["restarts"] == 0


def test_the_embedded_engine_refuses_adapters(tiny_server):
    assert "cannot apply lora" in refusal(post(tiny_server, lora=lora(1)))["message"]
    ask(tiny_server, lora=[])


@pytest.mark.slow
def test_an_upstream_is_sent_the_choice_unless_its_kind_would_ignore_it(server, tmp_path):
    config = tmp_path / "preheat.toml"
    table = '[models.{0}]\nsource = "{1}/v1"\nupstream_kind = "{0}"\n'
    config.write_text("".join(table.format(kind, server.url) for kind in ("preheat", "vllm")))
    with Server("--config", config) as router:
        for route in (CHAT, "/v1/messages"):  # the one is relayed, and the other bridged
            for model, cause in {"preheat": "names adapter 2", "vllm": "cannot apply lora"}.items():
                response = router.http.post(route, json=body(model=model, lora=lora(0, 0, 1)))
                assert response.status_code == 400
                assert cause in response.text


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["llama", "qwen35"])
def test_the_cache_follows_adapters_whose_files_are_swapped_or_replaced(llama_server, gguf, tmp_path, architecture):
    model = gguf[architecture]
    first, second = write_adapters(tmp_path, architecture)
    expected = plain_answers(llama_server, model, [first, second])
    with serve(model, tmp_path / "cache", f"{EXACT} --lora {first},{second}") as server:
        check_answer(server, "key", expected["both"], hits=False)
        check_answer(server, "key", expected["a"], hits=False, lora=lora(1))
        check_answer(server, "key", expected["base"], hits=False, lora=[])
        check_answer(server, "key", expected["both"], hits=True, lora=lora(1, 1))

    moved = shutil.copy(first, tmp_path / "moved.gguf")
    shutil.copy(second, first)
    with serve(model, tmp_path / "cache", f"{EXACT} --lora-scaled {first}:0,{moved}:1") as server:
        check_answer(server, "key", expected["b"], hits=False, lora=lora(1))
        check_answer(server, "key", expected["a"], hits=True)
        check_answer(server, "key", expected["both"], hits=True, lora=lora(1, 1))
        check_answer(server, "key", expected["base"], hits=True, lora=[])


@pytest.mark.slow
def test_an_embedding_model_leaves_adapters_off_when_told_to_and_takes_no_choice(llama_server, adapters, tmp_path):
    model = write_tiny(tmp_path / "embedder.gguf", settings={"pooling_type": 3})
    fields = {"model": "any", "input": "Which adapter is this?"}
    with PlainLlama(llama_server, model, "--embeddings", "-t", 1) as plain:
        [base] = plain.http.post("/v1/embeddings", json=fields).json()["data"]
    with serve(model, tmp_path / "cache", f"--lora {adapters[0]} {OFF_BY_DEFAULT}") as server:
        [ours] = server.http.post("/v1/embeddings", json=fields).json()["data"]
        assert refusal(server.http.post("/v1/embeddings", json=fields | {"lora": lora(1)}))["param"] == "lora"
    np.testing.assert_allclose(ours["embedding"], base["embedding"], atol=1e-3)


def launch(program, model, *flags):
    """Starts and stops a llama-server, and returns what was learned about it."""

    async def run():
        server = LlamaServer(str(program), model)
        try:
            return await Launcher(server, Flags.checked(["-t", "1", "-c", "512", *map(str, flags)])).launch()
        finally:
            await server.close()

    return asyncio.run(run())


@pytest.mark.slow
def test_the_first_releases_cache_is_read_only_if_it_holds_the_default_adapters(llama_server, gguf, adapters):
    assert launch(llama_server, gguf["llama"], "--lora", adapters[0]).former_identity
    assert launch(llama_server, gguf["llama"], "--lora", adapters[0], OFF_BY_DEFAULT).former_identity is None


@pytest.mark.slow
def test_an_activated_lora_is_applied_with_no_cache_and_says_so(llama_server, gguf, tmp_path):
    adapter = write_adapter(tmp_path / "activated.gguf", invocation_tokens=[40, 41])
    invoked = [*range(50, 90), 40, 41, *range(50, 70)]
    requests = [{"prompt": tokens, "max_tokens": 1, "temperature": 0} for tokens in (invoked, [*invoked, 40, 41, 60])]
    with PlainLlama(llama_server, gguf["llama"], "-t", 1, *EXACT.split(), "--lora", adapter) as plain:
        cold = [request | {"n_probs": 1, "cache_prompt": False} for request in requests]
        expected = [plain.http.post("/completion", json=request).json() for request in cold]
    with serve(gguf["llama"], tmp_path / "cache", f"{EXACT} --lora {adapter}") as server:
        for request, plain_answer in zip(requests, expected, strict=True):
            answer = server.http.post("/v1/completions", json=request | {"logprobs": 1})
            assert (cached(answer.json()), answer.headers["x-preheat-skipped"]) == (0, "cache")
            logprob = answer.json()["choices"][0]["logprobs"]["token_logprobs"][0]
            assert logprob == pytest.approx(plain_answer["completion_probabilities"][0]["logprob"], abs=1e-3)
        base = [server.http.post("/v1/completions", json=requests[0] | {"lora": []}).json() for _ in range(2)]
        assert cached(base[1]) > 0
