"""Tests replicas that share their cache through a real Valkey, and the salts that routers send to upstreams."""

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


def replica(url, *flags, timeout="5s"):
    """Starts a server whose shared tier is the Valkey at this URL."""
    return Server(tiny("qwen3"), "--device", "cpu", "--shared-cache", url, "--shared-timeout", timeout, *flags)


def shared_tier(server):
    """Returns the shared tier's figures from /cache/stats."""
    return server.stats()["tiers"]["shared"]


def wait_until_cached(server, key, messages):
    """Waits until the server would find the whole prompt in its cache."""
    wait_until(lambda: explain(server, key, messages=messages)["reason"] is None)


@pytest.fixture(scope="module", params=[Valkey, Cluster])
def team(request, valkey_server):
    """Starts a single Valkey or a cluster, and two replicas that share it. Yields the store and both replicas."""
    with ExitStack() as stack:
        store = stack.enter_context(request.param(valkey_server))
        first = stack.enter_context(replica(store.url, timeout="1s"))
        second = stack.enter_context(replica(store.url, timeout="1s"))
        yield store, first, second


def test_a_prefix_computed_on_one_replica_hits_on_the_other_with_the_same_text(team):
    store, first, second = team
    key = fresh_key()
    messages = user(words(3500, 0))
    cold = ask(first, key, messages=messages, max_tokens=12)
    wait_until_cached(second, key, messages)
    response = post(second, key, messages=messages, max_tokens=12)
    assert (text(response.json()), cached(response.json())) == (text(cold), prompt_tokens(cold))
    assert response.headers["x-preheat-cache-tier"] == "shared"
    assert cached(ask(second, fresh_key(), messages=messages)) == 0
    assert shared_tier(second)["cluster"] == (len(store.nodes) > 1)
    assert 0 < shared_tier(first)["bytes"] < shared_tier(first)["capacity_bytes"]


def test_a_purge_on_one_replica_reaches_the_local_tiers_of_the_other_at_once(team):
    store, first, second = team
    purged, kept = fresh_key(), fresh_key()
    messages = user(words(300, 0))
    tenants_before = second.stats()["tenants"].keys()
    fields = {"input": "a", "max_output_tokens": 1}
    stored = second.http.post("/v1/responses", json=fields, headers=bearer(purged)).json()
    [purged_tenant] = second.stats()["tenants"].keys() - tenants_before
    for key in (purged, kept):
        ask(second, key, messages=messages)
        wait_until_cached(first, key, messages)

    first.http.delete("/cache", params={"tenant": purged_tenant}).raise_for_status()
    assert second.http.get(f"/v1/responses/{stored['id']}", headers=bearer(purged)).status_code == 404
    assert [bool(cached(ask(second, key, messages=messages))) for key in (purged, kept)] == [False, True]

    first.http.delete("/cache").raise_for_status()
    wait_until(lambda: not any(tier["bytes"] for tier in second.stats()["tiers"].values()))
    assert not snapshot_keys(store)


@pytest.mark.slow
@pytest.mark.parametrize("failure", ["kill", "freeze"])
def test_losing_valkey_under_load_fails_no_request_and_sharing_resumes_when_it_returns(team, failure):
    store, first, second = team
    node = store.nodes[-1]
    key = fresh_key()
    done = threading.Event()
    counter = count()
    answers = []

    def send_until_done(server):
        while not done.is_set():
            answers.append(ask(server, key, messages=user(words(300, next(counter) // 3))))

    def let_requests_pass():
        wanted = len(answers) + 15
        wait_until(lambda: len(answers) >= wanted)

    with ThreadPoolExecutor(2) as threads:
        clients = [threads.submit(send_until_done, server) for server in (first, second)]
        try:
            let_requests_pass()
            if failure == "kill":
                node.kill()
            else:
                node.process.send_signal(signal.SIGSTOP)
            wait_until(lambda: shared_tier(first)["fault"] and shared_tier(second)["fault"])
            let_requests_pass()
            assert first.http.get("/health").status_code == 200
        finally:
            done.set()
            if failure == "kill":
                node.start()
            else:
                node.process.send_signal(signal.SIGCONT)
    for client in clients:
        client.result()  # this raises if any of its requests failed

    def is_shared_again():
        unused_seed = -next(counter) - 0.5
        messages = user(words(300, unused_seed))
        ask(first, key, messages=messages)
        time.sleep(0.3)  # if the write to Valkey takes longer, `wait_until` tries again with another prompt
        return explain(second, key, messages=messages)["reason"] is None

    wait_until(is_shared_again)
    assert "Traceback" not in first.log + second.log


@pytest.mark.slow
def test_a_replica_that_was_off_during_a_purge_carries_it_out_once(valkey_server, tmp_path):
    with Valkey(valkey_server) as store, replica(store.url) as other:
        hits = []
        for purge in (True, False, False):
            with replica(store.url, "--cache-dir", tmp_path) as server:
                hits.append(bool(cached(ask(server))))
            if purge:
                other.http.delete("/cache").raise_for_status()
            elif keys := snapshot_keys(store):
                store.client.unlink(*keys)  # so that the next hit can only come from the replica's own disk
    assert hits == [False, False, True]


@pytest.mark.slow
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


def test_a_replica_starts_without_valkey_reports_an_incomplete_purge_and_hides_the_password():
    with replica(f"redis://:hunter2@127.0.0.1:{free_port()}") as server:
        ask(server)
        assert "shared cache is not" in refusal(server.http.delete("/cache"), 503)["message"]
        assert "down for now" in server.log
        assert "hunter2" not in server.log + str(server.stats())


def write_self_signed_certificate(folder):
    """Writes a certificate for 127.0.0.1 and its private key, and returns the paths of both."""
    openssl = shutil.which("openssl")
    if not openssl:
        missing("openssl is not on PATH")
    certificate = folder / "certificate"
    key_file = folder / "private"
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost -addext subjectAltName=IP:127.0.0.1"
    command = [openssl, *request.split(), "-keyout", key_file, "-out", certificate]
    subprocess.run(command, check=True, capture_output=True)
    return certificate, key_file


@pytest.mark.slow
def test_a_replica_connects_with_tls_and_a_password_and_refuses_an_unknown_certificate(valkey_server, tmp_path):
    certificate, key_file = write_self_signed_certificate(tmp_path)
    port = free_port()
    flags = ["--tls-port", port, "--tls-cert-file", certificate, "--tls-key-file", key_file, "--tls-auth-clients", "no"]
    with Valkey(valkey_server, *flags, "--requirepass", "secret"):
        with replica(f"valkeys://:secret@127.0.0.1:{port}?ssl_ca_certs={certificate}") as server:
            ask(server)
            wait_until(lambda: shared_tier(server)["bytes"])
        with replica(f"valkeys://:secret@127.0.0.1:{port}") as server:
            assert "certificate" in shared_tier(server)["fault"]


def salt_sent(router, upstream, key):
    """Sends a request through the router, and returns the `cache_salt` with which it reached the upstream."""
    ask(router, key)
    return upstream.received[-1].body["cache_salt"]


@pytest.mark.slow
def test_a_purge_changes_only_its_tenants_salt_and_the_change_outlives_a_restart(tmp_path):
    (tmp_path / "preheat.toml").write_text('salt_key = "secret"\ntenants.a.keys = ["a"]\ntenants.b.keys = ["b"]')
    with Upstream() as upstream:
        arguments = (upstream.url, "--config", tmp_path / "preheat.toml", "--cache-dir", tmp_path / "new")
        with Server(*arguments, "--disk-cache", 0) as router:
            before = {key: salt_sent(router, upstream, key) for key in "ab"}
            router.http.delete("/cache", headers=bearer("a")).raise_for_status()
            after = {key: salt_sent(router, upstream, key) for key in "ab"}
        with Server(*arguments) as router:
            assert {key: salt_sent(router, upstream, key) for key in "ab"} == after

    # A tenant that was never purged keeps the salt that released versions derive.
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


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["embedded", "llama.cpp", "onnx"])
def test_a_prompt_in_use_is_shared_again_after_valkey_loses_everything(valkey_server, backend, request):
    if backend == "llama.cpp":
        request.getfixturevalue("llama_server")
        arguments = [request.getfixturevalue("gguf")["qwen35"], "--llama-args", "-np 1 -t 1"]
    elif backend == "onnx":
        arguments = [EXPORTS / "llama", "--device", "cpu"]
    else:
        arguments = [tiny("qwen3"), "--device", "cpu"]
    messages = user(words(900, 0))
    with Valkey(valkey_server) as store:
        arguments += ["--shared-cache", store.url, "--shared-timeout", "5s"]
        with Server(*arguments) as first, Server(*arguments) as second:
            ask(first, messages=messages)
            wait_until(lambda: len(snapshot_keys(store)) >= 2 and not shared_tier(first)["queued_bytes"])
            store.client.flushall()

            def is_shared_again():
                if backend == "llama.cpp":  # a prompt that is still in the slot does not go through the tiers
                    ask(first, messages=user("Another prompt takes the only slot."))
                ask(first, messages=messages)
                explanation = explain(second, messages=messages)
                return explanation["cached_tokens"] >= 0.9 * explanation["prompt_tokens"]

            wait_until(is_shared_again, seconds=30)
