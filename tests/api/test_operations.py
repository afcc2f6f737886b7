"""Tests what an operator relies on: per-tenant limits, reloading the configuration, CORS, metrics and the log."""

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

ORIGIN = "https://chat.example.com"
CONFIG = f"""
admin_key = "admin"
log_format = "json"
cors_origins = ["{ORIGIN}/"]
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
    """Writes CONFIG to a file, and returns its path."""
    path = tmp_path_factory.mktemp("config") / "preheat.toml"
    path.write_text(CONFIG)
    return path


@pytest.fixture(scope="module")
def server(config):
    with Server("--config", config) as server:
        yield server


def read_metrics(server, key=None):
    """Returns the samples of /metrics. Each is keyed by its name, and then its label values in alphabetical order."""
    text = server.http.get("/metrics", headers=bearer(key)).raise_for_status().text
    metrics = {}
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            metrics[sample.name, *sorted(sample.labels.values())] = sample.value
    return metrics


def test_max_concurrent_refuses_a_tenants_extra_request_until_its_client_hangs_up(server):
    with open_stream(server, "narrow-key", model="a", n=8, **ENDLESS) as running:
        assert running.headers["x-ratelimit-remaining-requests"] == "0"
        response = post(server, "narrow-key", model="a")
        ask(server, "free-key", model="a")
    assert refusal(response, 429)["code"] == "rate_limit_exceeded"
    assert (response.headers["retry-after"], response.headers["x-ratelimit-limit-requests"]) == ("1", "1")
    wait_until(lambda: post(server, "narrow-key", model="a").status_code == 200)


def test_tokens_per_minute_counts_prompts_and_replies_but_not_refused_requests(server):
    refusal(post(server, "slow-key", model="a", messages=user(words(9000, 0))))  # too long for the context
    first = post(server, "slow-key", model="a", messages=user(words(600, 0)), **ENDLESS | {"max_tokens": 600})
    assert 400 < int(first.headers["x-ratelimit-remaining-tokens"]) < int(first.headers["x-ratelimit-limit-tokens"])
    with pytest.raises(openai.RateLimitError) as caught:
        sdk(server, "slow-key").responses.create(model="a", input="Hello")
    headers = caught.value.response.headers
    # The first request overdrew the tenant's 600 tokens, and the debt is paid off at 10 tokens a second.
    debt = first.json()["usage"]["total_tokens"] - 600
    assert debt / 20 < int(headers["retry-after"]) <= debt / 10 + 1
    assert (headers["x-ratelimit-remaining-tokens"], headers["x-ratelimit-reset-tokens"][-1]) == ("0", "s")


def test_a_tenant_sees_and_reaches_only_its_models(server):
    assert [model.id for model in sdk(server, "narrow-key").models.list()] == ["a"]
    assert refusal(post(server, "narrow-key", model="b"), 404)["message"].endswith("may use: a.")
    assert server.stats("narrow-key")["models"].keys() == {"a"}


def test_a_tenant_reaches_only_its_models_among_those_of_one_upstream(tmp_path):
    (tmp_path / "config.toml").write_text("tenants.t = { keys = 'k', models = 'cheap' }")
    with (
        Upstream(models=["cheap", "dear"]) as upstream,
        Server(upstream.url, "--config", tmp_path / "config.toml") as server,
    ):
        assert [post(server, "k", model=name).status_code for name in ("cheap", "dear", None)] == [200, 404, 400]


def test_sighup_swaps_keys_and_keeps_the_cache_and_a_bad_file_changes_nothing(server, config):
    fields = {"model": "a", "messages": user(words(300, "reload"))}
    ask(server, "free-key", **fields)
    key_file = config.with_name("key")
    key_file.write_text("rotated\n")
    rotated = CONFIG.replace('"free-key"', f"'file:{key_file}'")
    without_tenants = CONFIG.partition("tenants.")[0]
    try:
        config.write_text(rotated + "tenants.new.keys = 'new-key'\nport = 1")
        server.reload()
        for broken in ("[tenants", without_tenants):
            config.write_text(broken)
            server.reload()

        answer = ask(server, "rotated", **fields)
        assert cached(answer) == prompt_tokens(answer)
        assert [post(server, key, model="a").status_code for key in ("free-key", "new-key")] == [401, 200]
        assert server.log.count("Nothing was reloaded") == 2
    finally:
        config.write_text(CONFIG)
        server.reload()


SIGHUP_WHILE_STARTING = """
import asyncio, signal
from preheat.cli import main
from preheat.gateway import Gateway

async def signalled_start(gateway, start=Gateway.start):
    signal.raise_signal(signal.SIGHUP)
    await asyncio.sleep(0.2)
    await start(gateway)

Gateway.start = signalled_start
main()
"""


def test_a_sighup_during_start_up_is_served_afterwards_and_later_ones_still_revoke_keys(tmp_path):
    config = tmp_path / "config.toml"
    config.write_text("tenants.a.keys = 'old'")
    with (
        Upstream() as upstream,
        Server(upstream.url, "--config", config, program=["-c", SIGHUP_WHILE_STARTING]) as server,
    ):
        wait_until(lambda: "Reloaded keys" in server.log)
        config.write_text("tenants.a.keys = 'new'")
        server.reload()
        assert [post(server, key).status_code for key in ("old", "new")] == [401, 200]


def test_cors_allows_only_a_listed_origin(server):
    def preflight(origin):
        wanted = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization,x-any"}
        return server.http.options("/v1/chat/completions", headers={"Origin": origin} | wanted)

    assert preflight(ORIGIN).headers["access-control-allow-origin"] == ORIGIN
    assert "access-control-allow-origin" not in preflight("https://other.example.com").headers
    refused = server.http.get("/v1/models", headers={"Origin": ORIGIN})
    assert refused.status_code == 401
    assert "x-request-id" in refused.headers["access-control-expose-headers"]


def test_each_request_logs_one_line_that_holds_no_client_text_or_key(server):
    response = post(server, "free-key", model="a", messages=user("Rumpelstiltskin"), user="Rumpelstiltskin")
    wrong_key = post(server, "Rumpelstiltskin")
    wrong_model = post(server, "free-key", model="Rumpelstiltskin")
    wrong_route = server.http.get("/Rumpelstiltskin?Rumpelstiltskin")
    wait_until(lambda: wrong_route.headers["x-request-id"] in server.log)

    lines = {line.get("id"): line for line in map(json.loads, server.log.splitlines())}
    line = lines[response.headers["x-request-id"]]
    expected = {"route": "/v1/chat/completions", "status": 200, "tenant": "free", "model": "a"}
    assert line == line | expected | {"prompt_tokens": prompt_tokens(response.json())}
    errors = [lines[refused.headers["x-request-id"]].get("error") for refused in (wrong_key, wrong_model)]
    assert errors == ["invalid_api_key", "model_not_found"]
    assert not any(secret in server.log for secret in ("Rumpelstiltskin", "-key"))


def test_metrics_need_the_admin_key(server):
    assert [server.http.get("/metrics", headers=bearer(key)).status_code for key in (None, "free-key")] == [401, 403]


def test_metrics_agree_with_the_answers(server):
    # No other test gets an answer from model "b", so its figures are this test's alone.
    first = ask(server, "free-key", model="b", logit_bias={40: 100})
    ask(server, "free-key", model="b", logit_bias={40: 100})
    post(server, "free-key", model="b", n=0)

    def metrics_with_the_refusal():
        metrics = read_metrics(server, "admin")
        return metrics if metrics.get(("preheat_errors_total", "invalid_value")) else None

    metrics = wait_until(metrics_with_the_refusal)
    tokens = [metrics[("preheat_prompt_tokens_total", *sorted(["free", "b", tier]))] for tier in ("none", "device")]
    assert tokens == [prompt_tokens(first)] * 2
    assert [metrics["preheat_first_token_seconds_count", "b", warmth] for warmth in ("cold", "warm")] == [1, 1]
    assert metrics["preheat_per_token_seconds_count", "b"] == 2
    assert metrics["preheat_completion_tokens_total", "b", "free"] == 8
    assert metrics["preheat_tier_bytes", "device"] > metrics["preheat_queue_requests", "b"] == 0


def test_in_open_mode_no_client_can_add_a_metric_label_and_a_listed_origin_gets_in():
    def series_after_a_new_client():
        """Sends a new key, model name and path, and returns the series that /metrics has afterwards."""
        ask(server, fresh_key(), model=fresh_key())
        server.http.get(f"/{fresh_key()}")
        return read_metrics(server).keys()

    with Server(tiny("qwen3"), "--device", "cpu", "--cors-origins", f"{ORIGIN}, http://a.example") as server:
        series_after_a_new_client()
        assert series_after_a_new_client() == series_after_a_new_client()

        origins = (ORIGIN, "https://other.example.com")
        statuses = [server.http.get("/v1/models", headers={"Origin": origin}).status_code for origin in origins]
        assert statuses == [200, 403]
        assert " INFO request id=req_" in server.log
