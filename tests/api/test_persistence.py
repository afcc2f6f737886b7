"""Tests the RAM and disk tiers through a real server: restarts, crashes, eviction, expiry and purges."""

import random
import resource
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import pytest
from safetensors.numpy import load_file, save_file

from preheat.cache import SnapshotFolder
from preheat.cache.snapshot.folder import load
from tests.support.chat import ask, cached, prompt_tokens, text, user
from tests.support.models import SMOLLM2, altered, tiny
from tests.support.server import FAULTY, Server, bearer, wait_until

TINY_MODEL = tiny("qwen3")
STORY = user("The quick brown fox jumps over the lazy dog, § by §. " * 25)


def serve(folder, *flags, model=TINY_MODEL, **options):
    """Starts a server whose disk tier is in `folder`. It runs on the CPU unless the flags say otherwise."""
    return Server(model, "--device", "cpu", "--cache-dir", folder, *flags, **options)


def tier(server, name):
    """Returns one tier's figures from /cache/stats."""
    return server.stats()["tiers"][name]


def wait_for_disk(server):
    """Waits until the device's pages have been offloaded to RAM, and the disk has no writes left in its queue."""

    def caught_up():
        stats = server.stats()
        tiers = stats["tiers"]
        bytes_to_offload = tiers["device"]["bytes"] / 2  # the CPU holds float32, and the lower tiers float16
        page_bytes = bytes_to_offload / stats["pages"]["cached"]
        missing_bytes = bytes_to_offload - tiers["ram"]["bytes"]
        return missing_bytes < page_bytes and not tiers["disk"]["queued_bytes"]

    wait_until(caught_up)


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["terminate", "kill"])
def test_a_conversation_hits_after_a_restart_with_the_same_text(smollm2, tmp_path, ending):
    messages = [{"role": "system", "content": "Be brief. " * 30}, *user("What is the capital of France?")]
    with serve(tmp_path, model=SMOLLM2) as server:
        first = ask(server, messages=messages, max_tokens=16)
        if ending == "kill":
            wait_for_disk(server)
            server.process.kill()
        else:
            server.process.terminate()
        server.process.wait()
    with serve(tmp_path, model=SMOLLM2) as server:
        follow_up = [*messages, first["choices"][0]["message"], *user("And of Spain?")]
        warm = ask(server, messages=follow_up, max_tokens=16, cache_salt="")
        cold = ask(server, messages=follow_up, max_tokens=16, cache_salt="cold")
        assert cached(warm) == tier(server, "disk")["hit_tokens"] == first["usage"]["total_tokens"] - 1
        assert text(warm) == text(cold)
        repeat = ask(server, messages=messages, max_tokens=16)
        assert (cached(repeat), text(repeat)) == (prompt_tokens(first), text(first))


@pytest.mark.parametrize(("tier_name", "other_tier_flag"), [("ram", "--disk-cache"), ("disk", "--ram-cache")])
def test_a_prompt_pushed_out_of_a_small_pool_hits_with_the_same_text(tmp_path, tier_name, other_tier_flag):
    with serve(tmp_path, "--device-cache", "1MiB", other_tier_flag, "0") as server:
        first = ask(server, messages=STORY, max_tokens=12)
        ask(server, messages=user("§" * 500), cache_salt="flood")
        with ThreadPoolExecutor(4) as threads:
            repeats = list(threads.map(lambda _: ask(server, messages=STORY, max_tokens=12), range(4)))
        length = prompt_tokens(first)
        assert {(cached(answer), text(answer)) for answer in repeats} == {(length, text(first))}
        assert tier(server, tier_name)["hit_tokens"] == length  # the four requests shared one load
    assert any(tmp_path.iterdir()) == (tier_name == "disk")


@pytest.mark.slow
@pytest.mark.parametrize(("writer", "reader"), [("gpu", "cpu"), ("cpu", "gpu"), ("cuda", "gpu"), ("cpu", "cuda")])
def test_a_snapshot_written_on_one_device_loads_on_the_other(request, adapter, tmp_path, writer, reader):
    if "cuda" in (writer, reader):
        request.getfixturevalue("triton")
    longer = [*STORY, *user("And then?")]
    with serve(tmp_path, "--device", writer, "--device-cache", "4MiB") as server:
        first = ask(server, messages=STORY, max_tokens=8)
    with serve(tmp_path, "--device", reader, "--device-cache", "4MiB") as server:
        repeat = ask(server, messages=STORY, max_tokens=8)
        assert (cached(repeat), text(repeat)) == (prompt_tokens(first), text(first))
        assert text(ask(server, messages=longer)) == text(ask(server, messages=longer, cache_salt="cold"))


@pytest.mark.slow
def test_kill_9_at_any_moment_leaves_only_whole_snapshots(tmp_path):
    rng = random.Random(0)
    answers = {}

    def flood(server):
        """Sends new prompts, and records their replies, until the server dies."""
        with suppress(httpx.TransportError):
            for _ in range(5000):
                content = f"{len(answers)} {STORY[0]['content']}"
                answers[content] = text(ask(server, messages=user(content)))

    def kill_a_server_while_it_writes():
        with serve(tmp_path) as server, ThreadPoolExecutor(1) as threads:
            enough_answers = len(answers) + 3
            bytes_before = tier(server, "disk")["bytes"]
            flooding = threads.submit(flood, server)
            wait_until(lambda: len(answers) >= enough_answers and tier(server, "disk")["bytes"] > bytes_before)
            time.sleep(rng.random() / 10)
            server.process.kill()
            flooding.result()

    for _ in range(4):
        kill_a_server_while_it_writes()
    with serve(tmp_path) as server:
        assert all(load(path) for path in SnapshotFolder(tmp_path).scan()[0])
        assert {content: text(ask(server, messages=user(content))) for content in answers} == answers
        assert tier(server, "disk")["hit_tokens"] > 0
        assert tier(server, "disk")["faults"]["damaged"] == 0


def test_weights_replaced_under_the_same_name_miss(tmp_path):
    model = altered("llama-biased", tmp_path / "model")
    folder = tmp_path / "cache"
    with serve(folder, model=model) as server:
        ask(server, messages=STORY)
    weights = load_file(model / "model.safetensors")
    weights["model.layers.0.self_attn.v_proj.weight"] *= -1
    save_file(weights, model / "model.safetensors")
    with serve(folder, model=model) as server:
        assert cached(ask(server, messages=STORY)) == 0
        assert tier(server, "disk")["faults"]["other_weights"] > 0
        assert "weights that are not being served" in server.log


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux, to limit another process's files")
def test_writes_that_the_system_refuses_fail_no_request(tmp_path):
    with serve(tmp_path) as server:
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (10_000, 10_000))
        first = ask(server, messages=STORY)
        wait_until(lambda: tier(server, "disk")["faults"]["write_errors"])
        assert text(ask(server, messages=STORY)) == text(first)
        assert "File too large" in server.log
    assert not list(tmp_path.rglob("*.partial"))


def test_a_second_server_on_a_folder_only_reads_it_until_the_first_stops(tmp_path):
    with serve(tmp_path) as first:
        answer = ask(first, messages=STORY)
        wait_for_disk(first)
        with serve(tmp_path) as second:
            assert cached(ask(second, messages=STORY)) == prompt_tokens(answer)
            assert tier(second, "disk")["faults"]["folder_in_use"] == 1
            assert "read-only for now" in second.log
            first.stop()
            wait_until(lambda: tier(second, "disk")["writable"])


def test_a_slow_load_does_not_hold_other_requests_up(tmp_path):
    with serve(tmp_path / "cache") as server:
        first = ask(server, messages=STORY)
    (tmp_path / "slow").touch()
    with (
        serve(tmp_path / "cache", env={"FAULTS": str(tmp_path)}, program=[FAULTY]) as server,
        ThreadPoolExecutor() as threads,
    ):
        loading = threads.submit(ask, server, messages=STORY)
        wait_until((tmp_path / "held").exists)
        ask(server, "another tenant")
        assert not loading.done()
        (tmp_path / "slow").unlink()
        assert cached(loading.result()) == prompt_tokens(first)


def test_prompts_expire_from_a_running_server(tmp_path):
    with serve(tmp_path, "--cache-max-age", "1s") as server:
        ask(server, messages=STORY)
        wait_until(lambda: not any(figures["bytes"] for figures in server.stats()["tiers"].values()))
        wait_until(lambda: not list(tmp_path.rglob("*.snapshot")))
        assert cached(ask(server, messages=STORY)) == 0


def test_a_tenant_purges_only_its_own_cache_and_the_admin_purges_any(tmp_path):
    config = tmp_path / "preheat.toml"
    config.write_text('admin_key = "root"\n' + "".join(f'[tenants.{name}]\nkeys = "{name}"\n' for name in "abc"))

    def purge(key, query=""):
        return server.http.delete(f"/cache{query}", headers=bearer(key))

    def tenants_with_cache():
        """Returns the one-letter names of the tenants that have bytes in any tier, as one string."""
        names = ""
        for name, tenant in server.stats("root")["tenants"].items():
            if any(figures["bytes"] for figures in tenant["tiers"].values()):
                names += name
        return names

    with serve(tmp_path / "cache", "--config", config) as server:
        for key in "abc":
            ask(server, key, messages=STORY, cache_salt="salt")
    with serve(tmp_path / "cache", "--config", config) as server:
        refused = [(None, ""), ("a", "?tenant=b"), ("root", "?tenant=d"), ("root", "?tenant="), ("root", "?name=a")]
        assert [purge(*request).status_code for request in refused] == [401, 403, 404, 404, 400]
        assert tenants_with_cache() == "abc"
        assert "faults" not in server.stats("a")["tiers"]["disk"]

        assert purge("a").json()["purged_bytes"]["disk"] > 0
        assert tenants_with_cache() == "bc"
        purge("root", "?tenant=c")
        assert tenants_with_cache() == "b"
        assert [cached(ask(server, key, messages=STORY, cache_salt="salt")) > 0 for key in "ab"] == [False, True]

        assert purge("root").json()["tenant"] is None
        assert tenants_with_cache() == ""
    assert not list(tmp_path.rglob("*.snapshot"))
