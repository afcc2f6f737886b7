"""Requests that must fail alone, and leave the server to the others."""

import json
import random
import socket
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from preheat.text.schema_limits import MAX_DEPTH, exceeded_limit
from tests.support.chat import CHAT, ENDLESS, ask, body, open_stream, post, refusal, user
from tests.support.harmful import references_to_a_stored_item, replayed_calls
from tests.support.models import tiny
from tests.support.schemas import json_schema_format, object_of_references, reference_chain
from tests.support.server import FAULTY, Server, bearer, wait_until
from tests.support.upstream import Upstream

KEYWORDS = [
    "type",
    "properties",
    "items",
    "prefixItems",
    "required",
    "enum",
    "const",
    "anyOf",
    "oneOf",
    "allOf",
    "$ref",
]
KEYWORDS += ["$defs", "pattern", "format", "minLength", "maxLength", "minItems", "maxItems", "minimum", "multipleOf"]
KEYWORDS += ["additionalProperties", "a"]
ODD_VALUES = [None, True, False, -1, 0, 3, 1e300, 10**30, "", "string", "array", "object", "uri", "(", "^a{2}$", "\0é"]
ODD_VALUES += ["#", "#/$defs/a", "#/items/0", {}, [], {"type": "string"}, {"$ref": "#"}]


def anchored_chain(length):
    definitions = {f"d{n}": {"$anchor": f"a{n}", "items": {"$ref": f"#a{n + 1}"}} for n in range(length)}
    return {"$ref": "#a0", "$defs": definitions | {"last": {"$anchor": f"a{length}"}}}


def under(schema):
    return {"response_format": json_schema_format(schema)}


@pytest.mark.parametrize(
    ("schema", "limit"),
    [
        (reference_chain(1000), "512 levels"),
        (reference_chain(1000, is_cycle=True), "512 levels"),
        (anchored_chain(3000), "512 levels"),
        ({"type": "string", "pattern": "[a-z]?" * 20_000}, "4,096 characters"),
    ],
    ids=["chain", "cycle", "anchors", "pattern"],
)
def test_a_schema_over_a_limit_is_refused_by_name(local_server, schema, limit):
    assert limit in refusal(post(local_server, **under(schema)))["message"]
    explained = local_server.http.post("/cache/explain", json={"messages": user("Hello")} | under(schema))
    assert limit in refusal(explained)["message"]
    assert local_server.http.get("/health").status_code == 200


def test_the_deepest_schema_that_is_allowed_compiles(tiny_server):
    length = MAX_DEPTH // 3 - 2
    assert exceeded_limit(reference_chain(length + 2))
    ask(tiny_server, **under(reference_chain(length)))


def test_a_schema_may_be_wide_and_recursive():
    definitions = {f"d{number}": object_of_references(number, "shared") for number in range(2000)} | {
        "dshared": object_of_references("shared")
    }
    assert not exceeded_limit(object_of_references(*range(2000)) | {"$defs": definitions})


def test_a_fault_in_one_reply_ends_it_alone(tmp_path):
    options = {"env": {"FAULTS": str(tmp_path)}, "program": [FAULTY]}
    with Server(tiny("mistral"), "--device", "cpu", **options) as server:
        body = {"prompt": [30, 40, 50], "max_tokens": 20, "temperature": 0}
        assert "\ufffd" in server.http.post("/v1/completions", json=body).json()["choices"][0]["text"]
        (tmp_path / "garble").touch()
        assert "This reply" in refusal(post(server), 503)["message"]
        assert server.http.get("/health").status_code == 200
        ask(server)


@pytest.mark.parametrize(
    ("fields", "limit"),
    [
        ({"messages": user(["a"] * 400_000)}, "300,000 strings"),
        ({"unknown": [[]] * 1_000_000}, "300,000 strings"),
        ({"unknown": [0] * 2_500_000}, "2,000,000 values"),
        ({"cache_salt": "a" * 8_000_000}, "4096 characters"),
        ({"user": "a" * 5000}, "4096 characters"),
        ({"tools": [{"type": "function", "function": {"name": f"f{n}"}} for n in range(3000)]}, "2048 items"),
        ({"n": 128, "top_logprobs": 20}, "limit of 512"),
        ({"messages": replayed_calls(40, arrays=10_000)}, "arguments together"),
    ],
    ids=["parts", "arrays", "numbers", "salt", "user", "tools", "logprobs", "arguments"],
)
def test_a_body_over_a_limit_is_refused_by_name(team, fields, limit):
    assert limit in refusal(post(team, "free", **fields))["message"]


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    """It waits two seconds for a client, and takes the usual 16 MiB of a body."""
    config = tmp_path_factory.mktemp("team") / "preheat.toml"
    config.write_text(
        """
        tenants.free = { keys = "free" }
        tenants.limited = { keys = "limited", max_concurrent = 3 }
        tenants.single = { keys = "single", max_concurrent = 1 }
        """
    )
    program = ["-c", "import preheat.api.connection as c, preheat.cli; c.PATIENCE = 2; preheat.cli.main()"]
    with Server(tiny("qwen3"), "--device", "cpu", "--config", config, program=program) as server:
        server.http.headers["connection"] = "close"
        yield server


def connect(server):
    return socket.create_connection(("127.0.0.1", server.http.base_url.port), timeout=60)


def test_punctuation_in_text_counts_for_nothing(team):
    ask(team, "free", unknown='[{"a", ' * 1_000_000)


def test_references_are_bounded_once_expanded(team):
    make_body = references_to_a_stored_item(team, "free")
    for count, reason in ((3000, "context length"), (9000, "limit of 16 MiB")):
        response = team.http.post("/v1/responses", json=make_body(count), headers=bearer("free"))
        assert reason in refusal(response)["message"]


def test_a_long_answer_is_whole(team):
    choices = ask(team, "free", n=25, top_logprobs=20, **ENDLESS | {"max_tokens": 20})["choices"]
    assert {len(entry["top_logprobs"]) for choice in choices for entry in choice["logprobs"]["content"]} == {20}
    assert len(choices) == 25


def test_choices_and_explaining_count_against_a_tenants_limit(team):
    with open_stream(team, "limited", n=3, **ENDLESS):
        explained = team.http.post("/cache/explain", json=body(), headers=bearer("limited"))
        assert [response.status_code for response in (explained, post(team, "limited"))] == [429, 429]
        ask(team, "free")
    wait_until(lambda: post(team, "limited", n=8).status_code == 200)


def test_a_dozen_explanations_at_once_are_held_to_the_tenants_limit(team):
    def explain_status(_):
        return team.http.post("/cache/explain", json=body(), headers=bearer("single")).status_code

    with open_stream(team, "single", **ENDLESS), ThreadPoolExecutor(12) as threads:
        assert list(threads.map(explain_status, range(12))) == [429] * 12


def test_a_flood_of_many_choices_fills_the_queue_and_leaves_room_for_another_tenant(team):
    content = json.dumps(body(stream=True, n=128, top_logprobs=4, **ENDLESS))
    head = f"POST {CHAT} HTTP/1.1\r\nauthorization: Bearer free\r\ncontent-length: {len(content)}\r\n\r\n"
    refusals = team.log.count("status=429")
    with ExitStack() as connections:
        for _ in range(400):
            connections.enter_context(connect(team)).sendall((head + content).encode())
        wait_until(lambda: team.log.count("status=429") - refusals >= 390)
        wait_until(lambda: post(team, "single").status_code == 200)
    wait_until(lambda: post(team, "free").status_code == 200)


def test_a_salt_is_not_kept_with_a_response_that_is_not_stored():
    """The store is smaller than these salts together, so it would have dropped the first response to keep them."""
    with Server(tiny("qwen3"), "--device", "cpu", "--response-store", "128KiB") as server:

        def respond(**fields):
            return server.http.post("/v1/responses", json={"input": "Hello", "max_output_tokens": 1} | fields)

        first = respond().json()["id"]
        assert "4096 characters" in refusal(respond(store=False, cache_salt="a" * 8_000_000))["message"]
        for number in range(60):
            respond(store=False, cache_salt=f"{number:4096}").raise_for_status()
        assert server.http.get(f"/v1/responses/{first}").status_code == 200


def test_a_router_refuses_too_many_parts_and_relays_as_many_as_are_allowed():
    with Upstream() as first, Upstream() as second, Server(first.url, second.url) as router:
        assert "300,000 strings" in refusal(post(router, messages=user(["a"] * 400_000)))["message"]
        assert first.received + second.received == []
        ask(router, messages=user(["a"] * 270_000))
        [relayed] = first.received + second.received
        assert relayed.body["messages"] == user(["a"] * 270_000)


def test_large_headers_get_431_and_ordinary_ones_pass(team):
    responses = [team.http.get("/health", headers={"cookie": "a" * size}) for size in (60_000, 2_000_000)]
    assert (responses[0].status_code, "64 KiB" in refusal(responses[1], 431)["message"]) == (200, True)


@pytest.mark.parametrize("sent", [b"", b"GET /health HTTP/1.1\r\nhost: a", b"GET /health HTTP/1.1\r\n\r\nGET /"])
def test_a_connection_that_brings_no_request_is_closed(team, sent):
    with connect(team) as connection:
        connection.sendall(sent)
        received = connection.makefile("rb").read()
    assert received.count(b"HTTP/1.1 ") == sent.count(b"\r\n\r\n")


def test_a_stream_that_is_never_read_is_ended(team):
    content = json.dumps(body(stream=True, n=25, top_logprobs=20, **ENDLESS))
    head = f"POST {CHAT} HTTP/1.1\r\nauthorization: Bearer limited\r\ncontent-length: {len(content)}\r\n\r\n"
    hang_ups = team.log.count("status=499")
    with connect(team) as connection:
        connection.sendall((head + content).encode())
        wait_until(lambda: team.log.count("status=499") > hang_ups)
        wait_until(lambda: post(team, "limited").status_code == 200)


def random_schema(chance, depth=0):
    """Returns a schema, or something like one: any keyword may have any kind of value."""
    if depth > 3 or chance.random() < 0.25:
        return chance.choice(ODD_VALUES)
    if chance.random() < 0.2:
        return [random_schema(chance, depth + 1) for _ in range(chance.randrange(3))]
    return {keyword: random_schema(chance, depth + 1) for keyword in chance.sample(KEYWORDS, chance.randrange(4))}


def test_any_schema_gets_an_answer_or_a_400(local_server):
    chance, statuses = random.Random(0), Counter()
    for _ in range(150):
        schema = {keyword: random_schema(chance, 1) for keyword in chance.sample(KEYWORDS, 2)}
        function = {"name": "f", "parameters": schema, "strict": chance.random() < 0.3}
        tools = {
            "tools": [{"type": "function", "function": function}],
            "tool_choice": chance.choice(["auto", "required"]),
        }
        response = post(local_server, max_tokens=20, **chance.choice([under(schema), tools]))
        assert response.status_code in (200, 400), (schema, response.text)
        statuses[response.status_code] += 1
    assert min(statuses[200], statuses[400]) > 15
