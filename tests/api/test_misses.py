"""Tests the record of misses, who may read it, and the mends that it suggests."""

import tomllib
from itertools import count

import pytest

from preheat.events import Divergence
from preheat.identity import CacheScope
from preheat.telemetry.misses import Miss, MissRecord
from tests.support import messages as anthropic
from tests.support.chat import ask, cached, explain, fresh_key, post, prompt_tokens, refusal, user, words
from tests.support.models import altered, tiny
from tests.support.server import Server, bearer
from tests.support.upstream import Upstream

RULES = "\n".join(words(60, line).strip() for line in range(20))
TENANTS = """
admin_key = 'admin'
[tenants.plain]
keys = ['plain']
partition_by = 'user'
[tenants.trusting]
keys = ['trusting']
explain_cached_text = true
"""


def system_text(time):
    return f"Current time: 2026-01-05 {time}\n{RULES}"


def dated(time):
    return [{"role": "system", "content": system_text(time)}, *user("Hello")]


def misses(server, key=None, path="", **scope):
    return server.http.get(f"/cache/misses{path}", params=scope, headers=bearer(key)).raise_for_status().json()


def miss_of(server, key, response, **scope):
    return misses(server, key, f"/{response.headers['x-request-id']}", **scope)


def own_costliest(server, key):
    """Returns the costliest places of one tenant. In open mode a key sees every tenant's."""
    tenant = server.http.post("/cache/explain", json={"prompt": "a"}, headers=bearer(key)).headers["x-preheat-tenant"]
    return [row for row in misses(server, key)["costliest"] if row["tenant"] == tenant]


@pytest.fixture
def server(any_server):
    any_server.http.delete("/cache").raise_for_status()
    return any_server


def test_a_miss_is_explained_in_its_headers_by_its_id_and_from_its_body(server):
    key = fresh_key()
    first, second = (post(server, key, messages=dated(time)) for time in ("09:41", "09:57"))
    assert (first.headers["x-preheat-miss-reason"], "x-preheat-miss-place" in first.headers) == ("first_seen", False)
    assert second.headers["x-preheat-miss-reason"] == "diverged"
    assert second.headers["x-preheat-miss-place"] == "messages[0].content"

    row = miss_of(server, key, second)
    assert (row["reason"], row["place"], row["character"]) == ("diverged", "messages[0].content", 28)
    assert row["lost_tokens"] == prompt_tokens(second.json()) - cached(second.json())
    assert (row["quote"]["before"][-3:], row["quote"]["after"][:2]) == ("09:", "57")
    assert misses(server, key)["recent"] == [row, miss_of(server, key, first)]

    repeat = post(server, key, messages=dated("09:57"))
    assert "x-preheat-miss-reason" not in repeat.headers
    assert refusal(server.http.get(f"/cache/misses/{repeat.headers['x-request-id']}"), 404)["code"] == "miss_not_found"
    report = explain(server, key, messages=dated("09:57"))
    assert (report["reason"], report["last_sent"]) == (None, row)
    assert explain(server, key, messages=dated("10:00"))["last_sent"] is None

    server.http.delete("/cache").raise_for_status()
    assert misses(server, key) == {"recent": [], "costliest": []}


def test_places_are_ranked_by_the_tokens_that_they_lost(server):
    key = fresh_key()
    for time in ("09:41", "09:57", "10:03"):
        ask(server, key, messages=dated(time))
    for number in range(4):  # new questions cost the most, and are no loss
        ask(server, key, messages=[dated("10:03")[0], *user(words(1200, number))])
    for number in range(5):
        ask(server, key, messages=[dated("10:03")[0], *user(f"Question {number}: what is the meaning of this?")])
    timestamp, question = own_costliest(server, key)
    assert (timestamp["place"], timestamp["requests"]) == ("messages[0].content", 2)
    assert (question["place"], question["requests"], "suggestion" in question) == ("messages[1].content", 4, False)
    rows = [row for row in misses(server, key)["recent"] if row["place"] == timestamp["place"]]
    assert timestamp["lost_tokens"] == sum(row["lost_tokens"] for row in rows) > question["lost_tokens"]


def test_tools_in_another_order_bring_the_advice_to_sort_them(server):
    key = fresh_key()
    tools = [{"type": "function", "function": {"name": name}} for name in ("abacus", "barometer", "clock")]
    ask(server, key, tools=tools)
    assert miss_of(server, key, post(server, key, tools=tools[::-1]))["suggestion"] == "sort_tools = true"
    other = [tools[0], {"type": "function", "function": {"name": "zither"}}]
    assert "suggestion" not in miss_of(server, key, post(server, key, tools=other))


@pytest.mark.parametrize(
    ("first", "second", "advice"),
    [
        (f"It is 09:41. {words(600, 0)}", f"It is 09:57. {words(600, 0)}", "long line"),
        (f"{RULES}\nOne\n{RULES[::-1]}", f"{RULES}\nTwo\n{RULES.upper()}", None),
    ],
    ids=["inside a long line", "rewritten"],
)
def test_defer_is_not_suggested_where_it_would_not_help(server, first, second, advice):
    key = fresh_key()
    for text in (first, second):
        response = post(server, key, messages=[{"role": "system", "content": text}, *user("Hello")])
    row = miss_of(server, key, response)
    assert (row["reason"], "suggestion" in row) == ("diverged", False)
    assert advice in row["advice"] if advice else "advice" not in row


@pytest.mark.parametrize("backend", ["embedded", "gguf", "upstream"])
def test_the_suggestion_pasted_into_the_config_makes_every_api_hit(backend, request, tmp_path):
    source, flags = tiny("qwen3"), ("--device", "cpu")
    if backend == "gguf":
        request.getfixturevalue("llama_server")
        source, flags = request.getfixturevalue("gguf")["llama"], ("--llama-args", "-np 1 -t 1")
    elif backend == "upstream":
        source = f"{request.getfixturevalue('tiny_server').url}/v1"
    config = tmp_path / "config.toml"
    config.write_text(f"[models.model]\nsource = '{source}'\ndefer = '^Mood: '\n")
    with Server("--config", config, *flags) as server:
        for time in ("09:41", "09:57"):
            ask(server, messages=dated(time))
        [place] = misses(server)["costliest"]
        assert tomllib.loads(place["suggestion"]) == {"defer": ["^Mood: ", "^Current time: "]}
        config.write_text(config.read_text().replace("defer = '^Mood: '", place["suggestion"]))
        server.reload()

        ask(server, messages=dated("10:03"))
        chat = ask(server, messages=dated("11:14"))
        assert cached(chat) > 0.9 * prompt_tokens(chat)
        message = anthropic.create(server, system=system_text("12:25"))
        assert message.usage.cache_read_input_tokens > 0.9 * anthropic.prompt_length(message)
        body = {"instructions": system_text("13:36"), "input": "Hello", "max_output_tokens": 1}
        usage = server.http.post("/v1/responses", json=body).json()["usage"]
        assert usage["input_tokens_details"]["cached_tokens"] > 0.9 * usage["input_tokens"]

        next_turn = [*dated("11:14"), {"role": "assistant", "content": "Yes?"}, *user("More")]
        assert cached(ask(server, messages=next_turn)) >= prompt_tokens(chat)
        if backend != "upstream":  # the moved line is still reported at its place in the request
            divergence = explain(server, messages=dated("11:59"))["divergence"]
            assert (divergence["place"], divergence["character"]) == ("messages[0].content", 28)


def test_text_goes_only_to_the_namespace_that_sent_it_unless_the_tenant_allows_more(tmp_path):
    (tmp_path / "config.toml").write_text(TENANTS)
    with Server(tiny("qwen3"), "--device", "cpu", "--config", tmp_path / "config.toml") as server:
        scope = {"user": "ada", "cache_salt": "pepper"}
        responses = {
            key: [post(server, key, messages=dated(t), **scope) for t in ("09:41", "09:57")][1]
            for key in ("plain", "trusting")
        }
        private = {"quote", "advice", "suggestion"}

        own = miss_of(server, "plain", responses["plain"], **scope)
        assert private <= own.keys()
        assert own["quote"]["cached_after"] is None
        assert misses(server, "plain", **scope)["costliest"][0]["suggestion"] == own["suggestion"]
        public = {name: value for name, value in own.items() if name not in private}
        for key, other_scope in [
            ("plain", {}),
            ("plain", scope | {"user": "bo"}),
            ("plain", {"user": "ada"}),
            ("admin", scope),
        ]:
            assert miss_of(server, key, responses["plain"], **other_scope) == public
            assert "Current time" not in str(misses(server, key, **other_scope))
        assert miss_of(server, "trusting", responses["trusting"])["quote"]["cached_after"].startswith("41")

        assert {row["tenant"] for rows in misses(server, "plain").values() for row in rows} == {"plain"}
        assert {row["tenant"] for row in misses(server, "admin")["costliest"]} == {"plain", "trusting"}
        path = f"/cache/misses/{responses['plain'].headers['x-request-id']}"
        assert server.http.get(path, headers=bearer("trusting")).status_code == 404
        assert server.http.get(path).status_code == 401

        server.http.delete("/cache", headers=bearer("plain")).raise_for_status()
        assert {row["tenant"] for rows in misses(server, "admin").values() for row in rows} == {"trusting"}


def test_in_open_mode_another_key_sees_places_and_no_text(tiny_server):
    key = fresh_key()
    response = [post(tiny_server, key, messages=dated(time)) for time in ("09:41", "09:57")][1]
    for other in (None, fresh_key()):
        row = miss_of(tiny_server, other, response)
        assert (row["place"], "quote" in row, "suggestion" in row) == ("messages[0].content", False, False)


def test_an_eviction_brings_the_suggestion_of_a_larger_tier():
    flags = ("--device-cache", "1MiB", "--ram-cache", "0", "--disk-cache", "0")
    with Server(tiny("qwen3"), "--device", "cpu", *flags) as server:
        room = server.stats()["models"]["qwen3"]["context"]
        first = user(words(100, "first"))
        ask(server, messages=first)
        for number in count():
            if explain(server, messages=first)["reason"]:
                break
            ask(server, messages=user(words(room - 100, number)))
        row = miss_of(server, None, post(server, messages=first))
        assert (row["reason"], tomllib.loads(row["suggestion"])) == ("evicted", {"disk_cache": "16GiB"})


def test_a_template_that_writes_the_date_is_noticed(tmp_path):
    folder = altered("qwen3", tmp_path / "model")
    template = folder / "chat_template.jinja"
    template.write_text("Today: {{ strftime_now('%Y %f') }}\n\n" + template.read_text())  # a new "day" each time
    with Server(folder, "--device", "cpu") as server:
        assert "writes today's date" in server.log
        ask(server)
        row = miss_of(server, None, post(server))
        assert (row["reason"], row["place"], "today's date" in row["advice"]) == ("diverged", "chat_template", True)


def test_an_upstream_that_counts_no_hits_still_has_its_misses_placed():
    with Upstream("library") as upstream, Server(upstream.url) as server:
        upstream.answer = lambda _: (200, {"choices": [{"finish_reason": "stop"}], "usage": {"prompt_tokens": 9}})
        response = [post(server, messages=dated(time)) for time in ("09:41", "09:57")][1]
        row = miss_of(server, None, response)
        assert (row["place"], row["lost_tokens"], row["suggestion"]) == (
            "messages[0].content",
            None,
            "defer = ['^Current time: ']",
        )


def test_the_record_is_bounded_and_one_tenant_cannot_push_out_anothers_misses():
    record = MissRecord(max_age=60)

    def add(tenant, number):
        divergence = Divergence(f"messages[{number}].content", 0, "", "", "")
        miss = Miss.of(f"req_{number}", CacheScope(tenant), "model", 10, {"diverged": 5}, divergence)
        record.record(tenant, miss.request_id, miss, str(number).encode(), is_final=True)

    add("quiet", 0)
    for number in range(20_000):
        add("busy", number)
    assert (record.find("req_0", "busy"), record.find("req_0", "quiet").tenant) == (None, "quiet")
    assert len(record.recent(None, 10**6)) < 20_000
    assert [place.requests for place in record.costliest("quiet", 10, None)] == [1]
