"""Limits, reloading, CORS, metrics and the log."""

import json

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.chat import (
    ENDLESS,
    ask,
    cached,
    fresh_key,
    open_stream,
    post,
    prompt_tokens,
    refusal,
    sdk,
    user,
    words,
)
from tests.support.models import tiny
from tests.support.server import Server, bearer, wait_until
from tests.support.upstream import Upstream

PAGE = "https://chat.example.com"
CONFIG = f"""
admin_key = "admin"
log_format = "json"
cors_origins = ["{PAGE}/"]
device = "cpu"
device_cache = "64MiB"
models.a.source = '{tiny("qwen3")}'
models.b.source = '{tiny("mistral")}'
tenants.narrow = {{ keys = "narrow-key", max_concurrent = 1, models = "a" }}
tenants.slow = {{ keys = "slow-key", tokens_per_minute = 600 }}
tenants.free = {{ keys = "free-key" }}
"""


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    (path := tmp_path_factory.mktemp("config") / "preheat.toml").write_text(CONFIG)
    return path


@pytest.fixture(scope="module")
def server(config):
    with Server("--config", config) as server:
        yield server


def samples(server, key=None):
    text = server.http.get("/metrics", headers=bearer(key)).raise_for_status().text
    found = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
    return {(sample.name, *sorted(sample.labels.values())): sample.value for sample in found}


def test_a_tenant_runs_only_so_many_at_once_and_a_hang_up_frees_its_place(server):
    with open_stream(server, "narrow-key", model="a", n=8, **ENDLESS) as running:
        assert running.headers["x-ratelimit-remaining-requests"] == "0"
        response = post(server, "narrow-key", model="a")
        ask(server, "free-key", model="a")
    assert refusal(response, 429)["code"] == "rate_limit_exceeded"
    assert (response.headers["retry-after"], response.headers["x-ratelimit-limit-requests"]) == ("1", "1")
    wait_until(lambda: post(server, "narrow-key", model="a").status_code == 200)


def test_tokens_a_minute_count_prompts_and_replies_and_not_refusals(server):
    refusal(post(server, "slow-key", model="a", messages=user(words(9000, 0))))
    first = post(server, "slow-key", model="a", messages=user(words(600, 0)), **ENDLESS | {"max_tokens": 600})
    assert 400 < int(first.headers["x-ratelimit-remaining-tokens"]) < int(first.headers["x-ratelimit-limit-tokens"])
    with pytest.raises(openai.RateLimitError) as caught:
        sdk(server, "slow-key").responses.create(model="a", input="Hello")
    headers, debt = caught.value.response.headers, first.json()["usage"]["total_tokens"] - 600
    assert debt / 20 < int(headers["retry-after"]) <= debt / 10 + 1
    assert (headers["x-ratelimit-remaining-tokens"], headers["x-ratelimit-reset-tokens"][-1]) == ("0", "s")


def test_a_tenant_sees_and_reaches_only_its_models(server):
    assert [model.id for model in sdk(server, "narrow-key").models.list()] == ["a"]
    assert refusal(post(server, "narrow-key", model="b"), 404)["message"].endswith("may use: a.")
    assert server.stats("narrow-key")["models"].keys() == {"a"}


def test_that_holds_among_one_upstreams_models(tmp_path):
    (tmp_path / "config.toml").write_text("tenants.t = { keys = 'k', models = 'cheap' }")
    with Upstream(models=["cheap", "dear"]) as up, Server(up.url, "--config", tmp_path / "config.toml") as server:
        assert [post(server, "k", model=name).status_code for name in ("cheap", "dear", None)] == [200, 404, 400]


def test_sighup_swaps_keys_and_keeps_the_cache_and_a_bad_file_changes_nothing(server, config):
    fields = {"model": "a", "messages": user(words(300, "reload"))}
    ask(server, "free-key", **fields)
    (secret := config.with_name("key")).write_text("rotated\n")
    try:
        config.write_text(CONFIG.replace('"free-key"', f"'file:{secret}'") + "tenants.new.keys = 'new-key'\nport = 1")
        server.reload()
        for broken in ("[tenants", CONFIG.partition("tenants.")[0]):
            config.write_text(broken)
            server.reload()
        assert cached(answer := ask(server, "rotated", **fields)) == prompt_tokens(answer)
        assert [post(server, key, model="a").status_code for key in ("free-key", "new-key")] == [401, 200]
        assert server.log.count("Nothing was reloaded") == 2
    finally:
        config.write_text(CONFIG)
        server.reload()


def test_only_a_listed_page_may_call(server):
    def preflight(origin):
        asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization,x-any"}
        return server.http.options("/v1/chat/completions", headers={"Origin": origin} | asking)

    assert preflight(PAGE).headers["access-control-allow-origin"] == PAGE
    assert "access-control-allow-origin" not in preflight("https://other.example.com").headers
    refused = server.http.get("/v1/models", headers={"Origin": PAGE})
    assert (refused.status_code, "x-request-id" in refused.headers["access-control-expose-headers"]) == (401, True)


def test_each_request_is_one_line_with_no_text_or_key(server):
    response = post(server, "free-key", model="a", messages=user("Rumpelstiltskin"), user="Rumpelstiltskin")
    refused = [post(server, "Rumpelstiltskin"), post(server, "free-key", model="Rumpelstiltskin")]
    refused.append(server.http.get("/Rumpelstiltskin?Rumpelstiltskin"))
    wait_until(lambda: refused[-1].headers["x-request-id"] in server.log)
    lines = {line.get("id"): line for line in map(json.loads, server.log.splitlines())}
    line = lines[response.headers["x-request-id"]]
    expected = {"route": "/v1/chat/completions", "status": 200, "tenant": "free", "model": "a"}
    assert line == line | expected | {"prompt_tokens": prompt_tokens(response.json())}
    errors = [lines[own.headers["x-request-id"]].get("error") for own in refused[:2]]
    assert errors == ["invalid_api_key", "model_not_found"]
    assert not any(secret in server.log for secret in ("Rumpelstiltskin", "-key"))


def test_metrics_need_the_admin_and_agree_with_the_answers(server):
    assert [server.http.get("/metrics", headers=bearer(key)).status_code for key in (None, "free-key")] == [401, 403]
    first, _ = (ask(server, "free-key", model="b", logit_bias={40: 100}) for _ in range(2))
    post(server, "free-key", model="b", n=0)
    found = wait_until(lambda: (own := samples(server, "admin")).get(("preheat_errors_total", "invalid_value")) and own)
    tokens = [found[("preheat_prompt_tokens_total", *sorted(["free", "b", tier]))] for tier in ("none", "device")]
    assert tokens == [prompt_tokens(first)] * 2
    assert [found["preheat_first_token_seconds_count", "b", warmth] for warmth in ("cold", "warm")] == [1, 1]
    assert (found["preheat_per_token_seconds_count", "b"], found["preheat_completion_tokens_total", "b", "free"]) == (
        2,
        8,
    )
    assert found["preheat_tier_bytes", "device"] > found["preheat_queue_requests", "b"] == 0


def test_in_open_mode_no_client_can_add_a_label_and_a_listed_page_gets_in():
    def visit():
        ask(server, fresh_key(), model=fresh_key())
        server.http.get(f"/{fresh_key()}")
        return samples(server).keys()

    with Server(tiny("qwen3"), "--device", "cpu", "--cors-origins", f"{PAGE}, http://a.example") as server:
        visit()
        assert visit() == visit()
        pages = (PAGE, "https://other.example.com")
        assert [server.http.get("/v1/models", headers={"Origin": own}).status_code for own in pages] == [200, 403]
        assert " INFO request id=req_" in server.log
