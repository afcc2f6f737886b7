"""Replicas of different releases share one Valkey. Add a dump for each release, and never make an old one again."""

import json
from contextlib import suppress
from pathlib import Path

import pytest

from tests.released.valkey_dump import (
    KEPT_KEY,
    MESSAGES,
    MODELS,
    PURGED_KEY,
    dump,
    purge,
    replica,
    restore,
    write_marks_and_snapshots,
)
from tests.support.chat import ask, cached, post, prompt_tokens, text
from tests.support.server import bearer, wait_until
from tests.support.stores import Valkey

RELEASED_DUMPS = sorted(Path(__file__).with_name("fixtures").glob("valkey-*.json"))
PURGES = "preheat:1:purges"


@pytest.fixture(params=RELEASED_DUMPS, ids=lambda path: path.stem)
def released(request):
    """Gives each release's dump of Valkey in turn."""
    return json.loads(request.param.read_text())


@pytest.fixture(scope="module")
def store(valkey_server):
    with Valkey(valkey_server) as store:
        yield store


@pytest.fixture(scope="module")
def running_server(store):
    with replica(store) as server:
        yield server


@pytest.fixture
def server(running_server, store):
    """The server and Valkey are empty, and the last marks that the server has seen are its own."""
    purge(running_server, "purged")
    purge(running_server)
    store.client.flushall()
    return running_server


def layout(dumped):
    """Returns each key with its type and whether it expires, and each field or member under its key."""
    entries = set()
    for key, entry in dumped["keys"].items():
        entries.add((key, entry["type"], "lasts" if entry["seconds_to_live"] is None else "expires"))
        if entry["type"] != "string":
            entries |= {(key, "holds", member) for member in entry["value"]}
    return entries


@pytest.mark.parametrize("model", MODELS)
def test_a_prompt_that_a_release_stored_hits_and_gets_the_same_answer(server, store, released, model):
    restore(store, released)
    # A look-up that overlaps a purge is discarded, so the restored marks are followed first.
    for key in (KEPT_KEY, PURGED_KEY):
        server.http.get("/v1/models", headers=bearer(key)).raise_for_status()
    response = post(server, KEPT_KEY, model=model, messages=MESSAGES).raise_for_status()
    warm, cold = response.json(), ask(server, KEPT_KEY, model=model, messages=MESSAGES, cache_salt="cold")
    assert response.headers["x-preheat-cache-tier"] == "shared"
    assert (cached(warm), cached(cold)) == (prompt_tokens(warm), 0)
    assert text(warm) == text(cold)


@pytest.mark.parametrize(
    ("marked_name", "still_cached"), [("purged", [KEPT_KEY]), ("", [])], ids=["one tenant", "every tenant"]
)
def test_a_purge_that_a_release_marked_is_carried_out(server, store, released, marked_name, still_cached):
    def keys_that_hit():
        """The prompt stays out of Valkey, so the mark alone can make it miss."""
        fields = {"model": MODELS[0], "messages": MESSAGES, "prompt_cache_retention": "in_memory"}
        return [key for key in (KEPT_KEY, PURGED_KEY) if cached(ask(server, key, **fields))]

    assert keys_that_hit() == []
    assert keys_that_hit() == [KEPT_KEY, PURGED_KEY]
    store.client.hset(PURGES, marked_name, released["keys"][PURGES]["value"][marked_name])
    assert keys_that_hit() == still_cached


def test_marks_and_snapshots_are_written_under_the_names_that_a_release_used(server, store, released):
    def unwritten():
        return layout(released) - layout(dump(store))

    write_marks_and_snapshots(server)
    with suppress(TimeoutError):  # the writes follow the answers; the assertion says what never came
        wait_until(lambda: not unwritten(), seconds=20)
    assert unwritten() == set()
