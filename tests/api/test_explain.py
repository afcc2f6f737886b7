import pytest

from tests.support.chat import ask, cached, explain, fresh_key, post, prompt_tokens, user, words
from tests.support.models import tiny
from tests.support.server import Server, bearer, wait_until
from tests.support.tools import CLOCK, WEATHER

RULES = words(300, "rules")


def dated(time, opening="The time in Zürich is 2026-01-05 "):
    return [{"role": "system", "content": f"{opening}{time}.\n{RULES}"}, *user("Hello")]


@pytest.fixture(scope="module")
def router(tiny_server):
    with Server(f"{tiny_server.url}/v1") as server:
        yield server


@pytest.fixture(params=["tiny_server", "tiny_llama", "router"])
def server(request):
    return request.getfixturevalue(request.param)


def test_a_timestamp_is_located_to_the_character(server):
    key = fresh_key()
    assert explain(server, key, messages=dated("09:41"))["reason"] == "first_seen"
    ask(server, key, messages=dated("09:41"))
    found = explain(server, key, messages=dated("09:57"))
    divergence = found["divergence"]
    assert (found["reason"], divergence["place"], divergence["character"]) == ("diverged", "messages[0].content", 36)
    assert divergence["before"].endswith("Zürich is 2026-01-05 09:")
    assert (divergence["after"][:4], divergence["cached_after"]) == ("57.\n", None)
    answer = ask(server, key, messages=dated("09:57"))
    assert cached(answer) == found.get("cached_tokens", cached(answer)) < 60


def test_it_is_located_inside_a_real_models_token(smollm2_server):
    key = fresh_key()
    ask(smollm2_server, key, messages=dated("Saturday", " Today is "), max_tokens=1)
    divergence = explain(smollm2_server, key, messages=dated("Sunday", " Today is "))["divergence"]
    assert (divergence["place"], divergence["character"]) == ("messages[0].content", len(" Today is S"))


def test_so_is_one_that_opens_the_prompt(server):
    key = fresh_key()
    ask(server, key, messages=dated("09:41", ""))
    assert explain(server, key, messages=dated("10:41", ""))["divergence"]["character"] == 0
    assert explain(server, key, messages=[{"role": "system", "content": "Unrelated"}])["reason"] == "first_seen"


def test_a_changed_tool_or_a_later_part_is_named(server):
    key, tools = fresh_key(), [WEATHER, CLOCK, {"type": "function", "function": {"name": "abacus"}}]
    ask(server, key, tools=tools)
    changed = [*tools[:2], {"type": "function", "function": {"name": "zither"}}]
    assert explain(server, key, messages=user("Hello"), tools=changed)["divergence"]["place"] == "tools[2]"
    ask(server, key := fresh_key(), messages=user([{"type": "text", "text": text} for text in (RULES, "one two")]))
    found = explain(server, key, messages=user([{"type": "text", "text": text} for text in (RULES, "one ten")]))
    assert (found["divergence"]["place"], found["divergence"]["character"]) == ("messages[0].content[1].text", 5)


def test_it_changes_nothing_stays_in_its_namespace_and_is_purged(server):
    key = fresh_key()
    ask(server, key, messages=dated("09:41"))
    requests = server.stats()["requests"]
    assert explain(server, key, messages=dated("09:57")) == explain(server, key, messages=dated("09:57"))
    assert server.stats()["requests"] == requests
    nothing = explain(server, fresh_key(), messages=dated("09:57"))
    assert (nothing["tiers"], nothing["reason"], nothing["divergence"]) == ({}, "first_seen", None)
    assert explain(server, key, messages=dated("09:57"), cache_salt="other") == nothing
    server.http.delete("/cache").raise_for_status()
    assert explain(server, key, messages=dated("09:57")) == nothing


def test_it_takes_any_routes_body_and_foretells_the_hit(local_server):
    key = fresh_key()
    ask(local_server, key, messages=dated("09:41"))
    instructions = dated("09:57")[0]["content"]
    assert explain(local_server, key, instructions=instructions, input="Hello")["divergence"]["place"] == "instructions"
    assert explain(local_server, key, prompt=f"<|im_start|>system\n{instructions}")["divergence"]["place"] == "prompt"
    found = explain(local_server, key, messages=dated("09:41"))
    assert found["tiers"] == {"device": cached(ask(local_server, key, messages=dated("09:41")))}
    assert found["reason"] is None


def test_a_tenant_may_opt_in_to_the_cached_text_and_lost_tokens_add_up(tmp_path):
    (tmp_path / "config.toml").write_text("[tenants.a]\nkeys = ['a']\nexplain_cached_text = true")
    with Server(tiny("qwen3"), "--device", "cpu", "--config", tmp_path / "config.toml") as server:
        first = ask(server, "a", messages=dated("09:41"))
        assert explain(server, "a", messages=dated("09:57"))["divergence"]["cached_after"].startswith("41.\n")
        second = ask(server, "a", messages=dated("09:57"))
        lost = {cause: tokens for cause, tokens in server.stats("a")["lost_tokens"].items() if tokens}
        assert lost == {"first_seen": prompt_tokens(first), "diverged": prompt_tokens(second) - cached(second)}
        assert server.http.post("/cache/explain", json={"prompt": "a"}, headers=bearer("b")).status_code == 401


def test_a_prompt_past_its_age_is_said_to_have_expired():
    with Server(tiny("qwen3"), "--device", "cpu", "--cache-max-age", "1s") as server:
        post(server, messages=dated("09:41")).raise_for_status()
        wait_until(lambda: not any(tier["bytes"] for tier in server.stats()["tiers"].values()))
        found = explain(server, messages=dated("09:41"))
        assert found["lost_tokens"] == {"expired": found["prompt_tokens"]}
