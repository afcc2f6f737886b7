"""Requests that must fail alone, and leave the server to the others."""

import pytest

from preheat.text.schema_limits import MAX_DEPTH, exceeded_limit
from tests.support.chat import ask, post, refusal, user
from tests.support.models import tiny
from tests.support.server import FAULTY, Server


def holding(*names):
    properties = {f"p{name}": {"$ref": f"#/$defs/d{name}"} for name in names}
    return {"type": "object", "properties": properties}


def chain(length, *, is_cycle=False):
    definitions = {f"d{number}": holding(number + 1) for number in range(length)}
    return holding(0) | {"$defs": definitions | {f"d{length}": holding(0) if is_cycle else {"type": "null"}}}


def anchored_chain(length):
    definitions = {f"d{n}": {"$anchor": f"a{n}", "items": {"$ref": f"#a{n + 1}"}} for n in range(length)}
    return {"$ref": "#a0", "$defs": definitions | {"last": {"$anchor": f"a{length}"}}}


def under(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}}


@pytest.mark.parametrize(
    ("schema", "limit"),
    [
        (chain(1000), "512 levels"),
        (chain(1000, is_cycle=True), "512 levels"),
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
    assert exceeded_limit(chain(length + 2))
    ask(tiny_server, **under(chain(length)))


def test_a_schema_may_be_wide_and_recursive():
    definitions = {f"d{number}": holding(number, "shared") for number in range(2000)} | {"dshared": holding("shared")}
    assert not exceeded_limit(holding(*range(2000)) | {"$defs": definitions})


def test_a_fault_in_one_reply_ends_it_alone(tmp_path):
    options = {"env": {"FAULTS": str(tmp_path)}, "program": [FAULTY]}
    with Server(tiny("mistral"), "--device", "cpu", **options) as server:
        body = {"prompt": [30, 40, 50], "max_tokens": 20, "temperature": 0}
        assert "\ufffd" in server.http.post("/v1/completions", json=body).json()["choices"][0]["text"]
        (tmp_path / "garble").touch()
        assert "This reply" in refusal(post(server), 503)["message"]
        assert server.http.get("/health").status_code == 200
        ask(server)
