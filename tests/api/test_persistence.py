"""The lower tiers, through a real server."""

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
from tests.support.chat import ask, cached, text, user
from tests.support.models import SMOLLM2, altered, tiny
from tests.support.server import FAULTY, Server, bearer, wait_until

STORY = user("The quick brown fox jumps over the lazy dog, § by §. " * 25)


def serve(folder, *more, model=tiny("qwen3"), **options):  # noqa: B008
    return Server(model, "--device", "cpu", "--cache-dir", folder, *more, **options)


def tier(server, name):
    return server.stats()["tiers"][name]


def wait_for_disk(server):
    """The disk has caught up with RAM, which has caught up with the device."""

    def caught_up():
        stats = server.stats()
        ram, disk = stats["tiers"]["ram"], stats["tiers"]["disk"]
        missing = stats["tiers"]["device"]["bytes"] / 2 - ram["bytes"]  # the CPU holds float32
        return missing < stats["tiers"]["device"]["bytes"] / 2 / stats["pages"]["cached"] and not disk["queued_bytes"]

    wait_until(caught_up)


@pytest.mark.parametrize("ending", ["terminate", "kill"])
def test_a_conversation_hits_after_a_restart_with_the_same_text(smollm2, tmp_path, ending):
    messages = [{"role": "system", "content": "Be brief. " * 30}, *user("What is the capital of France?")]
    with serve(tmp_path, model=SMOLLM2) as server:
        first = ask(server, messages=messages, max_tokens=16)
        if ending == "kill":
            wait_for_disk(server)
        getattr(server.process, ending)()
        server.process.wait()
    with serve(tmp_path, model=SMOLLM2) as server:
        follow_up = [*messages, first["choices"][0]["message"], *user("And of Spain?")]
        warm, cold = (ask(server, messages=follow_up, max_tokens=16, cache_salt=salt) for salt in ("", "cold"))
        assert cached(warm) == tier(server, "disk")["hit_tokens"] == first["usage"]["total_tokens"] - 1
        assert text(warm) == text(cold)
        repeat = ask(server, messages=messages, max_tokens=16)
        assert (cached(repeat), text(repeat)) == (first["usage"]["prompt_tokens"], text(first))


@pytest.mark.parametrize(("name", "off"), [("ram", "--disk-cache"), ("disk", "--ram-cache")])
def test_a_prompt_pushed_out_of_a_small_pool_hits_with_the_same_text(tmp_path, name, off):
    with serve(tmp_path, "--device-cache", "1MiB", off, "0") as server:
        first = ask(server, messages=STORY, max_tokens=12)
        ask(server, messages=user("§" * 500), cache_salt="flood")
        with ThreadPoolExecutor(4) as threads:
            again = list(threads.map(lambda _: ask(server, messages=STORY, max_tokens=12), range(4)))
        length = first["usage"]["prompt_tokens"]
        assert {(cached(answer), text(answer)) for answer in again} == {(length, text(first))}
        assert tier(server, name)["hit_tokens"] == length  # the burst loaded it once
    assert any(tmp_path.iterdir()) == (name == "disk")


@pytest.mark.parametrize(("writer", "reader"), [("gpu", "cpu"), ("cpu", "gpu")])
def test_one_devices_snapshot_loads_on_the_other(adapter, tmp_path, writer, reader):
    longer = [*STORY, *user("And then?")]
    with serve(tmp_path, "--device", writer, "--device-cache", "4MiB") as server:
        first = ask(server, messages=STORY, max_tokens=8)
    with serve(tmp_path, "--device", reader, "--device-cache", "4MiB") as server:
        repeat = ask(server, messages=STORY, max_tokens=8)
        assert (cached(repeat), text(repeat)) == (first["usage"]["prompt_tokens"], text(first))
        assert text(ask(server, messages=longer)) == text(ask(server, messages=longer, cache_salt="cold"))


def test_kill_9_at_any_moment_leaves_only_whole_snapshots(tmp_path):
    chance, answers = random.Random(0), {}

    def flood(server):
        with suppress(httpx.TransportError):
            for _ in range(5000):
                content = f"{len(answers)} {STORY[0]['content']}"
                answers[content] = text(ask(server, messages=user(content)))

    for _ in range(4):
        with serve(tmp_path) as server, ThreadPoolExecutor(1) as threads:
            enough, before = len(answers) + 3, tier(server, "disk")["bytes"]
            running = threads.submit(flood, server)
            wait_until(lambda: len(answers) >= enough and tier(server, "disk")["bytes"] > before)  # noqa: B023
            time.sleep(chance.random() / 10)
            server.process.kill()
            running.result()
    with serve(tmp_path) as server:
        assert all(load(path) for path in SnapshotFolder(tmp_path).scan()[0])
        assert {content: text(ask(server, messages=user(content))) for content in answers} == answers
        assert tier(server, "disk")["hit_tokens"] > 0
        assert tier(server, "disk")["faults"]["damaged"] == 0


def test_weights_replaced_under_the_same_name_miss(tmp_path):
    model, folder = altered("llama-biased", tmp_path / "model"), tmp_path / "cache"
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


def test_a_second_server_on_the_folder_answers_and_says_so(tmp_path):
    with serve(tmp_path) as first:
        answer = ask(first, messages=STORY)
        wait_for_disk(first)
        with serve(tmp_path) as second:
            assert cached(ask(second, messages=STORY)) == answer["usage"]["prompt_tokens"]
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
        assert cached(loading.result()) == first["usage"]["prompt_tokens"]


def test_prompts_expire_from_a_running_server(tmp_path):
    with serve(tmp_path, "--cache-max-age", "1s") as server:
        ask(server, messages=STORY)
        wait_until(lambda: not any(own["bytes"] for own in server.stats()["tiers"].values()))
        wait_until(lambda: not list(tmp_path.rglob("*.snapshot")))
        assert cached(ask(server, messages=STORY)) == 0


def test_a_tenant_purges_its_own_and_the_admin_anyones(tmp_path):
    config = tmp_path / "preheat.toml"
    config.write_text('admin_key = "root"\n' + "".join(f'[tenants.{name}]\nkeys = "{name}"\n' for name in "abc"))

    def purge(key, query=""):
        return server.http.delete(f"/cache{query}", headers=bearer(key))

    def holders():
        tenants = server.stats("root")["tenants"]
        return "".join(name for name, own in tenants.items() if any(t["bytes"] for t in own["tiers"].values()))

    with serve(tmp_path / "cache", "--config", config) as server:
        for key in "abc":
            ask(server, key, messages=STORY, cache_salt="salt")
    with serve(tmp_path / "cache", "--config", config) as server:
        refused = [(None, ""), ("a", "?tenant=b"), ("root", "?tenant=d"), ("root", "?tenant="), ("root", "?name=a")]
        assert [purge(*request).status_code for request in refused] == [401, 403, 404, 404, 400]
        assert holders() == "abc"
        assert "faults" not in server.stats("a")["tiers"]["disk"]
        assert purge("a").json()["purged_bytes"]["disk"] > 0
        assert holders() == "bc"
        purge("root", "?tenant=c")
        assert holders() == "b"
        assert [cached(ask(server, key, messages=STORY, cache_salt="salt")) > 0 for key in "ab"] == [False, True]
        assert purge("root").json()["tenant"] is None
        assert holders() == ""
    assert not list(tmp_path.rglob("*.snapshot"))
