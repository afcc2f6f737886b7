"""Real servers that share a real Valkey."""

import shutil
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import count

import pytest
from blake3 import blake3

from tests.support.chat import ask, cached, explain, fresh_key, post, prompt_tokens, refusal, text, user, words
from tests.support.llama import free_port
from tests.support.models import EXPORTS, tiny
from tests.support.needs import missing
from tests.support.server import Server, bearer, wait_until
from tests.support.stores import Cluster, Valkey, snapshot_keys
from tests.support.upstream import Upstream


def replica(url, *more, patience="5s"):
    return Server(tiny("qwen3"), "--device", "cpu", "--shared-cache", url, "--shared-timeout", patience, *more)


def shared(server):
    return server.stats()["tiers"]["shared"]


def arrives(server, key, messages):
    """Waits until the server has all of a prompt in view."""
    wait_until(lambda: explain(server, key, messages=messages)["reason"] is None)


@pytest.fixture(scope="module", params=[Valkey, Cluster])
def team(request, valkey_server):
    with ExitStack() as stack:
        store = stack.enter_context(request.param(valkey_server))
        yield store, *(stack.enter_context(replica(store.url, patience="1s")) for _ in range(2))


def test_a_prefix_computed_on_one_hits_on_the_other_with_the_same_text(team):
    store, a, b = team
    key, messages = fresh_key(), user(words(3500, 0))
    first = ask(a, key, messages=messages, max_tokens=12)
    arrives(b, key, messages)
    response = post(b, key, messages=messages, max_tokens=12)
    assert (text(response.json()), cached(response.json())) == (text(first), prompt_tokens(first))
    assert response.headers["x-preheat-cache-tier"] == "shared"
    assert cached(ask(b, fresh_key(), messages=messages)) == 0
    assert shared(b)["cluster"] == (len(store.nodes) > 1)
    assert 0 < shared(a)["bytes"] < shared(a)["capacity_bytes"]


def test_a_purge_on_one_reaches_the_others_own_tiers_at_once(team):
    store, a, b = team
    purged, kept, messages = fresh_key(), fresh_key(), user(words(300, 0))
    before = b.stats()["tenants"].keys()
    response = b.http.post("/v1/responses", json={"input": "a", "max_output_tokens": 1}, headers=bearer(purged)).json()
    [name] = b.stats()["tenants"].keys() - before
    for key in (purged, kept):
        ask(b, key, messages=messages)
        arrives(a, key, messages)
    a.http.delete("/cache", params={"tenant": name}).raise_for_status()
    assert b.http.get(f"/v1/responses/{response['id']}", headers=bearer(purged)).status_code == 404
    assert [bool(cached(ask(b, key, messages=messages))) for key in (purged, kept)] == [False, True]
    a.http.delete("/cache").raise_for_status()
    wait_until(lambda: not any(tier["bytes"] for tier in b.stats()["tiers"].values()))
    assert not snapshot_keys(store)


@pytest.mark.parametrize("blow", ["kill", "freeze"])
def test_losing_the_server_under_load_fails_no_request_and_it_is_picked_up_again(team, blow):
    store, a, b = team
    key, done, answered = fresh_key(), threading.Event(), count()

    def load(server):
        while not done.is_set():
            ask(server, key, messages=user(words(300, next(answered) // 3)))

    def let_requests_pass():
        start = next(answered)
        wait_until(lambda: next(answered) > start + 30)

    with ThreadPoolExecutor(2) as threads:
        loads = [threads.submit(load, server) for server in (a, b)]
        try:
            let_requests_pass()
            node = store.nodes[-1]
            node.kill() if blow == "kill" else node.process.send_signal(signal.SIGSTOP)
            wait_until(lambda: shared(a)["fault"] and shared(b)["fault"])
            let_requests_pass()
            assert a.http.get("/health").status_code == 200
        finally:
            done.set()
            node.start() if blow == "kill" else node.process.send_signal(signal.SIGCONT)
    for own in loads:
        own.result()

    def is_shared_again():
        ask(a, key, messages=(messages := user(words(300, -next(answered) - 0.5))))
        time.sleep(0.3)  # if that is too soon for the write, it is only tried again
        return explain(b, key, messages=messages)["reason"] is None

    wait_until(is_shared_again)
    assert "Traceback" not in a.log + b.log


def test_a_replica_that_was_off_during_a_purge_carries_it_out_once(valkey_server, tmp_path):
    with Valkey(valkey_server) as store, replica(store.url) as other:
        hits = []
        for purge in (True, False, False):
            with replica(store.url, "--cache-dir", tmp_path) as server:
                hits.append(bool(cached(ask(server))))
            other.http.delete("/cache").raise_for_status() if purge else store.client.unlink(
                *snapshot_keys(store) or "-"
            )
    assert hits == [False, False, True]


def test_an_upstream_that_cannot_be_purged_does_not_spare_the_shared_cache(valkey_server, tmp_path):
    with Valkey(valkey_server) as store, Server(tiny("qwen3"), "--device", "cpu") as upstream:
        (tmp_path / "preheat.toml").write_text(f"""
            shared_cache = "{store.url}"
            shared_timeout = "5s"
            tenants.acme.keys = ["acme-key"]
            models.near.source = '{tiny("qwen3")}'
            models.far = {{ source = "{upstream.url}/v1", upstream_kind = "preheat", tenant_keys.acme = "there" }}
        """)
        with Server("--config", tmp_path / "preheat.toml", "--device", "cpu") as server:
            ask(server, "acme-key", model="near")
            wait_until(lambda: snapshot_keys(store))
            upstream.stop()
            assert "was not purged" in refusal(server.http.delete("/cache", headers=bearer("acme-key")), 502)["message"]
            assert not snapshot_keys(store)


def test_it_starts_without_the_server_says_that_a_purge_fell_short_and_hides_the_password():
    with replica(f"redis://:hunter2@127.0.0.1:{free_port()}") as server:
        ask(server)
        assert "shared cache is not" in refusal(server.http.delete("/cache"), 503)["message"]
        assert "down for now" in server.log
        assert "hunter2" not in server.log + str(server.stats())


def test_tls_and_a_password(valkey_server, tmp_path):
    certificate, private, port = tmp_path / "certificate", tmp_path / "private", free_port()
    making = "req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost -addext subjectAltName=IP:127.0.0.1"
    openssl = shutil.which("openssl") or missing("openssl is not on PATH")
    subprocess.run([openssl, *making.split(), "-keyout", private, "-out", certificate], check=True, capture_output=True)
    flags = ["--tls-port", port, "--tls-cert-file", certificate, "--tls-key-file", private, "--tls-auth-clients", "no"]
    with Valkey(valkey_server, *flags, "--requirepass", "secret"):
        with replica(f"valkeys://:secret@127.0.0.1:{port}?ssl_ca_certs={certificate}") as server:
            ask(server)
            wait_until(lambda: shared(server)["bytes"])
        with replica(f"valkeys://:secret@127.0.0.1:{port}") as server:
            assert "certificate" in shared(server)["fault"]


def salt_sent(router, upstream, key):
    ask(router, key)
    return upstream.received[-1].body["cache_salt"]


def test_a_purge_changes_only_its_tenants_salt_and_for_good(tmp_path):
    (tmp_path / "preheat.toml").write_text('salt_key = "secret"\ntenants.a.keys = ["a"]\ntenants.b.keys = ["b"]')
    with Upstream() as upstream:
        arguments = (upstream.url, "--config", tmp_path / "preheat.toml", "--cache-dir", tmp_path / "new")
        with Server(*arguments, "--disk-cache", 0) as router:
            before = {key: salt_sent(router, upstream, key) for key in "ab"}
            router.http.delete("/cache", headers=bearer("a")).raise_for_status()
            after = {key: salt_sent(router, upstream, key) for key in "ab"}
        with Server(*arguments) as router:
            assert {key: salt_sent(router, upstream, key) for key in "ab"} == after
    released_key = blake3(b"secret", derive_key_context="preheat upstream salt v1").digest()
    assert after["b"] == before["b"] == blake3(b'["b", "", []]', key=released_key).hexdigest()
    assert after["a"] != before["a"]


def test_routers_agree_on_the_salt_after_a_purge(valkey_server):
    with Valkey(valkey_server) as store, Upstream() as upstream, ExitStack() as stack:
        arguments = (upstream.url, "--shared-cache", store.url, "--shared-timeout", "5s")
        routers = [stack.enter_context(Server(*arguments, env={"PREHEAT_SALT_KEY": "secret"})) for _ in range(2)]
        [before] = {salt_sent(router, upstream, "key") for router in routers}
        routers[0].http.delete("/cache").raise_for_status()
        [after] = {salt_sent(router, upstream, "key") for router in routers}
        assert after != before


@pytest.mark.parametrize("backend", ["embedded", "llama.cpp", "onnx"])
def test_a_prompt_in_use_is_shared_again_after_valkey_loses_everything(valkey_server, backend, request):
    if backend == "llama.cpp":
        request.getfixturevalue("llama_server")
        arguments = [request.getfixturevalue("gguf")["qwen35"], "--llama-args", "-np 1 -t 1"]
    else:
        arguments = [tiny("qwen3") if backend == "embedded" else EXPORTS / "llama", "--device", "cpu"]
    messages = user(words(900, 0))
    with Valkey(valkey_server) as store:
        arguments += ["--shared-cache", store.url, "--shared-timeout", "5s"]
        with Server(*arguments) as first, Server(*arguments) as second:
            ask(first, messages=messages)
            wait_until(lambda: len(snapshot_keys(store)) >= 2 and not shared(first)["queued_bytes"])
            store.client.flushall()

            def is_shared_again():
                ask(first, messages=messages)
                explanation = explain(second, messages=messages)
                return explanation["cached_tokens"] >= 0.9 * explanation["prompt_tokens"]

            wait_until(is_shared_again, 30)
