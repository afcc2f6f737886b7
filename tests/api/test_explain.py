"""Tests /cache/explain, which says how much of a prompt is cached, and where it diverges from what was sent before."""

import pytest

from preheat.frontend.text_model import read_text_model
from tests.support.chat import ask, cached, explain, fresh_key, post, prompt_tokens, user, words
from tests.support.models import tiny
from tests.support.server import Server, bearer, wait_until
from tests.support.tools import CLOCK, WEATHER

RULES = words(300, "rules")


def dated(time, opening="The time in Zürich is 2026-01-05 "):
    """Returns a conversation whose system prompt has a timestamp before its long, stable part."""
    return [{"role": "system", "content": f"{opening}{time}.\n{RULES}"}, *user("Hello")]


def tool_named(name):
    return {"type": "function", "function": {"name": name}}


@pytest.fixture
def server(any_server):
    return any_server


def test_a_changed_timestamp_is_located_to_the_character(server):
    key = fresh_key()
    assert explain(server, key, messages=dated("09:41"))["reason"] == "first_seen"
    ask(server, key, messages=dated("09:41"))

    report = explain(server, key, messages=dated("09:57"))
    divergence = report["divergence"]
    assert (report["reason"], divergence["place"], divergence["character"]) == ("diverged", "messages[0].content", 36)
    assert divergence["before"].endswith("Zürich is 2026-01-05 09:")
    assert (divergence["after"][:4], divergence["cached_after"]) == ("57.\n", None)

    answer = ask(server, key, messages=dated("09:57"))
    assert cached(answer) == report.get("cached_tokens", cached(answer)) < 60  # a router's report counts no tokens


def test_a_divergence_is_located_inside_a_token_of_several_characters(smollm2_server):
    key = fresh_key()
    ask(smollm2_server, key, messages=dated("Saturday", " Today is "), max_tokens=1)
    divergence = explain(smollm2_server, key, messages=dated("Sunday", " Today is "))["divergence"]
    assert (divergence["place"], divergence["character"]) == ("messages[0].content", len(" Today is S"))


def test_the_same_text_in_other_tokens_is_no_divergence(smollm2, smollm2_server):
    key = fresh_key()
    tokenizer = read_text_model(smollm2).tokenizer
    letter_by_letter = [*tokenizer.encode_raw(RULES), *map(tokenizer.token_id, "Saturday")]
    smollm2_server.http.post("/v1/completions", json={"prompt": letter_by_letter, "max_tokens": 0}, headers=bearer(key))
    assert explain(smollm2_server, key, prompt=f"{RULES}Saturday and more")["reason"] == "first_seen"
    assert explain(smollm2_server, key, prompt=f"{RULES}Sunday and more")["reason"] == "diverged"


def test_a_change_at_the_first_character_is_told_apart_from_an_unrelated_prompt(server):
    key = fresh_key()
    ask(server, key, messages=dated("09:41", opening=""))
    assert explain(server, key, messages=dated("10:41", opening=""))["divergence"]["character"] == 0
    assert explain(server, key, messages=[{"role": "system", "content": "Unrelated"}])["reason"] == "first_seen"


def test_a_changed_tool_is_named(server):
    key = fresh_key()
    ask(server, key, tools=[WEATHER, CLOCK, tool_named("abacus")])
    changed = [WEATHER, CLOCK, tool_named("zither")]
    assert explain(server, key, messages=user("Hello"), tools=changed)["divergence"]["place"] == "tools[2]"


def test_prompts_that_only_start_alike_are_unrelated(server):
    key = fresh_key()
    ask(server, key, messages=[{"role": "system", "content": "You are a poet."}, *user("Hello")])
    lawyer = [{"role": "system", "content": "You are a lawyer."}, *user("Hello")]
    assert explain(server, key, messages=lawyer)["reason"] == "first_seen"

    ask(server, key, messages=[{"role": "system", "content": f"You are a poet. {RULES}"}, *user("Hello")])
    lawyer[0]["content"] = f"You are a lawyer. {words(300, 'law')}"
    assert explain(server, key, messages=lawyer)["reason"] == "first_seen"
    lawyer[0]["content"] = f"You are a lawyer. {RULES}"
    key = fresh_key()
    ask(server, key, messages=[{"role": "system", "content": f"You are a poet. {RULES}"}, *user("Hello")])
    assert explain(server, key, messages=lawyer)["divergence"]["character"] == len("You are a ")


def test_a_tool_that_is_gone_is_blamed_on_the_tools(server):
    key = fresh_key()
    a, b, c = map(tool_named, "abc")
    ask(server, key, messages=dated("09:41"), tools=[a, b, c])
    assert explain(server, key, messages=dated("09:41"), tools=[a, b])["divergence"]["place"] == "tools"
    assert explain(server, key, messages=dated("09:41"), tools=[a, c])["divergence"]["place"] == "tools[1]"


def test_a_request_that_has_lost_all_its_tools_is_blamed_on_the_tools(local_server):
    key = fresh_key()
    ask(local_server, key, messages=dated("09:41"), tools=[CLOCK])
    assert explain(local_server, key, messages=dated("09:41"))["divergence"]["place"] == "tools"


@pytest.mark.parametrize(("reply", "character"), [("a", 0), ("user", 0), (" One too", 6), ("One two three", 7)])
def test_a_change_near_the_end_of_a_long_conversation_is_located(server, reply, character):
    def conversation(text):
        return [*dated("09:41"), {"role": "assistant", "content": text}, *user("a")]

    key = fresh_key()
    ask(server, key, messages=conversation(" One two" if reply.startswith(" ") else "One two"))
    divergence = explain(server, key, messages=conversation(reply))["divergence"]
    assert (divergence["place"], divergence["character"]) == ("messages[2].content", character)


def test_a_change_in_a_later_content_part_is_named(server):
    def rules_and_then(text):
        return user([{"type": "text", "text": RULES}, {"type": "text", "text": text}])

    key = fresh_key()
    ask(server, key, messages=rules_and_then("one two"))
    divergence = explain(server, key, messages=rules_and_then("one ten"))["divergence"]
    assert (divergence["place"], divergence["character"]) == ("messages[0].content[1].text", 5)


def test_explain_changes_nothing_and_sees_no_other_namespace_or_purged_prompt(server):
    key = fresh_key()
    ask(server, key, messages=dated("09:41"))
    requests = server.stats()["requests"]
    assert explain(server, key, messages=dated("09:57")) == explain(server, key, messages=dated("09:57"))
    assert server.stats()["requests"] == requests

    empty_report = explain(server, fresh_key(), messages=dated("09:57"))
    assert (empty_report["tiers"], empty_report["reason"], empty_report["divergence"]) == ({}, "first_seen", None)
    assert explain(server, key, messages=dated("09:57"), cache_salt="other") == empty_report

    server.http.delete("/cache").raise_for_status()
    assert explain(server, key, messages=dated("09:57")) == empty_report


def test_explain_takes_the_body_of_any_route_and_predicts_the_hit(local_server):
    key = fresh_key()
    ask(local_server, key, messages=dated("09:41"))
    instructions = dated("09:57")[0]["content"]
    assert explain(local_server, key, instructions=instructions, input="Hello")["divergence"]["place"] == "instructions"
    assert explain(local_server, key, prompt=f"<|im_start|>system\n{instructions}")["divergence"]["place"] == "prompt"

    report = explain(local_server, key, messages=dated("09:41"))
    repeat = ask(local_server, key, messages=dated("09:41"))
    assert report["tiers"] == {"device": cached(repeat)}
    assert report["reason"] is None


def test_a_tenant_may_opt_in_to_the_cached_text_and_lost_tokens_add_up(tmp_path):
    (tmp_path / "config.toml").write_text("[tenants.a]\nkeys = ['a']\nexplain_cached_text = true")
    with Server(tiny("qwen3"), "--device", "cpu", "--config", tmp_path / "config.toml") as server:
        first = ask(server, "a", messages=dated("09:41"))
        assert explain(server, "a", messages=dated("09:57"))["divergence"]["cached_after"].startswith("41.\n")

        second = ask(server, "a", messages=dated("09:57"))
        lost = {cause: tokens for cause, tokens in server.stats("a")["lost_tokens"].items() if tokens}
        assert lost == {"first_seen": prompt_tokens(first), "diverged": prompt_tokens(second) - cached(second)}

        assert server.http.post("/cache/explain", json={"prompt": "a"}, headers=bearer("b")).status_code == 401


def test_a_prompt_past_the_maximum_age_is_reported_as_expired():
    with Server(tiny("qwen3"), "--device", "cpu", "--cache-max-age", "1s") as server:
        post(server, messages=dated("09:41")).raise_for_status()
        wait_until(lambda: not any(tier["bytes"] for tier in server.stats()["tiers"].values()))
        report = explain(server, messages=dated("09:41"))
        assert report["lost_tokens"] == {"expired": report["prompt_tokens"]}
        post(server, messages=dated("09:41")).raise_for_status()
        [row] = server.http.get("/cache/misses").json()["costliest"]
        assert (row["reason"], row["suggestion"]) == ("expired", 'cache_max_age = "1h"')
