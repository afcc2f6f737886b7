"""Runs mixed traffic, with a harmful tenant, streams, hang-ups and purges, against two replicas with tiny budgets.

It fails at any wrong answer, error or leak, and if the harmful tenant slows the others down too much.
"""

import argparse
import json
import random
import shutil
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from statistics import median
from typing import Any

import httpx
import psutil

from benchmarks.devices import DEVICES
from benchmarks.harmful_tenant import SPEECH_MODEL, HarmfulTenant
from preheat.cache import TIER_NAMES
from preheat.utils.units import MIB
from tests.support.chat import CHAT, cached, user, words
from tests.support.models import EXPORTS, tiny
from tests.support.server import Server, bearer, wait_until
from tests.support.stores import Valkey

TENANTS = "abcd"
CLIENTS = 6
MODEL = "any"  # the name that the tests' bodies have
NEAR_TIE = 0.05
"""Two log-probabilities that are this close may differ by rounding alone."""
MAX_SLOWDOWN = 2
"""The harmful tenant may multiply the others' median time to the first token by at most this."""
MAX_GROWTH = 0.05
"""Resident memory may grow by at most this share from the third quarter of the run to the last."""
MEMORY_SAMPLES = 200
CONFIG = """
admin_key = "admin"
device_cache = "2MiB"
ram_cache = "2MiB"
disk_cache = "4MiB"
response_store = "1MiB"
shared_timeout = "2s"
tenants.a = { keys = "a", cache_quota = "1MiB" }
tenants.b = { keys = "b", max_concurrent = 1 }
tenants.c.keys = "c"
tenants.d.keys = "d"
tenants.harmful.keys = "harmful"
"""
CONTROLS = [{}] * 5 + [
    {"prompt_cache_options": {"ttl": "5s"}},
    {"prompt_cache_retention": "in_memory"},
    {"cache_salt": "other"},
    {"n": 2},
]


class Client:
    """It holds one conversation after another, as random tenants and on random replicas."""

    def __init__(self, servers: list[Server], seed: int) -> None:
        self.counts: Counter[str] = Counter()
        self.first_tokens: list[tuple[float, float]] = []
        """For each stream, this has the time at which it was sent and the seconds until its first token."""
        self._servers = servers
        self._random = random.Random(seed)

    def run(self, until: float) -> None:
        rng = self._random
        while time.monotonic() < until:
            tenant = rng.choice(TENANTS)
            messages = [{"role": "system", "content": words(400, rng.randrange(3))}]
            for _ in range(rng.randint(1, 5)):
                messages += user(words(rng.choice([20, 150]), rng.randrange(8)))
                messages.append({"role": "assistant", "content": self._turn(tenant, messages) or "No answer."})
            if rng.random() < 0.02:
                self._count(rng.choice(self._servers).http.delete("/cache", headers=bearer(tenant)), "purges")

    def _turn(self, tenant: str, messages: list[dict[str, str]]) -> str | None:
        """Sends the conversation in one of four ways. Returns the reply's text, if that way reads it."""
        rng = self._random
        headers = bearer(tenant)
        http = rng.choice(self._servers).http
        roll = rng.random()
        body = {"model": MODEL, "messages": messages, "max_tokens": rng.randint(1, 24), "temperature": 0}
        body |= rng.choice(CONTROLS)
        if roll < 0.1:
            self.counts["hang-ups"] += 1
            with suppress(httpx.TimeoutException):
                http.post(CHAT, json=body | {"max_tokens": 500}, headers=headers, timeout=rng.uniform(0.001, 0.05))
        elif roll < 0.4:
            self._stream(http, body, headers)
        elif roll < 0.5:
            fields = {"model": MODEL, "input": messages, "max_output_tokens": 4}
            self._count(http.post("/v1/responses", json=fields, headers=headers))
        else:
            body |= {"top_logprobs": 2}
            warm = http.post(CHAT, json=body, headers=headers)
            if self._count(warm):
                if cached(warm.json()) and roll < 0.7:
                    uncached = {"prompt_cache_options": {"mode": "explicit"}}
                    self._compare(warm.json(), http.post(CHAT, json=body | uncached, headers=bearer("d")))
                return str(warm.json()["choices"][0]["message"]["content"])
        return None

    def _stream(self, http: httpx.Client, body: dict[str, Any], headers: dict[str, str]) -> None:
        """Times a stream's first token, and sometimes hangs up before its end."""
        sent = time.monotonic()
        with http.stream("POST", CHAT, json=body | {"stream": True}, headers=headers) as response:
            if self._count(response, "streams"):  # the 200 comes with the first token
                self.first_tokens.append((sent, time.monotonic() - sent))
            for line in response.iter_lines():
                if response.is_success and line.startswith('data: {"error"'):
                    self.counts["failures"] += 1
                if self._random.random() < 0.02:
                    self.counts["hang-ups"] += 1
                    break

    def _compare(self, warm: dict[str, Any], cold: httpx.Response) -> None:
        """Checks that a cached answer has the tokens and log-probabilities of one that used no cache."""
        if not self._count(cold):
            return
        self.counts["compared"] += 1
        if cached(cold.json()):
            self.counts["wrong"] += 1
        warm_tokens, cold_tokens = (answer["choices"][0]["logprobs"]["content"] for answer in (warm, cold.json()))
        for warm_token, cold_token in zip(warm_tokens, cold_tokens, strict=False):
            if abs(warm_token["logprob"] - cold_token["logprob"]) > NEAR_TIE:
                self.counts["wrong"] += 1
            if warm_token["bytes"] != cold_token["bytes"]:
                best, second = (candidate["logprob"] for candidate in cold_token["top_logprobs"])
                self.counts["near-ties" if best - second < NEAR_TIE else "wrong"] += 1
                return

    def _count(self, response: httpx.Response, kind: str = "answers") -> bool:
        """Counts a response as `kind`, as rate-limited or as a failure. Returns whether it succeeded."""
        self.counts[{200: kind, 429: "limited"}.get(response.status_code, "failures")] += 1
        return response.is_success


def soak(model: object, valkey: str, seconds: float, seed: int, device: str = "cpu") -> dict[str, Any]:
    """Runs the clients against two replicas that share one Valkey, and returns the report."""
    with ExitStack() as stack:
        config = Path(stack.enter_context(tempfile.TemporaryDirectory()), "preheat.toml")
        sources = {MODEL: model, SPEECH_MODEL: EXPORTS / "moonshine"}
        tables = [f"models.{name}.source = {json.dumps(str(source))}" for name, source in sources.items()]
        config.write_text(CONFIG + "\n".join(tables))
        store = stack.enter_context(Valkey(valkey, "--maxmemory", "16mb"))
        arguments = ["--config", config, "--device", device, "--shared-cache", store.url]
        servers = [stack.enter_context(Server(*arguments, env={"OPENBLAS_NUM_THREADS": "1"})) for _ in range(2)]

        clients = [Client(servers, seed * CLIENTS + number) for number in range(CLIENTS)]
        harmful = HarmfulTenant(servers, seconds)
        resident_mib = []
        until = time.monotonic() + seconds
        with ThreadPoolExecutor(CLIENTS + 1) as threads:
            runs = [threads.submit(client.run, until) for client in (*clients, harmful)]
            while time.monotonic() < until:
                resident_mib.append(
                    sum(psutil.Process(server.process.pid).memory_info().rss for server in servers) / MIB
                )
                time.sleep(seconds / MEMORY_SAMPLES)
        for run in runs:
            run.result()

        with suppress(TimeoutError):
            wait_until(lambda: not any(server.stats("admin")["pages"]["in_use"] for server in servers), 20)
        replicas = [server.stats("admin") for server in servers]
        quarter = len(resident_mib) // 4
        return {
            **sum((client.counts for client in clients), harmful.counts),
            "first token in ms, quiet and harmed": _median_first_tokens(clients, harmful),
            "in use": sum(stats["pages"]["in_use"] for stats in replicas),
            "tracebacks": sum(server.log.count("Traceback") for server in servers),
            "hit tokens": {tier: sum(stats["tiers"][tier]["hit_tokens"] for stats in replicas) for tier in TIER_NAMES},
            "MiB by quarter": [round(median(resident_mib[number * quarter :][:quarter]), 1) for number in range(4)],
        }


def _median_first_tokens(clients: list[Client], harmful: HarmfulTenant) -> list[float]:
    """Returns the milliseconds while the harmful tenant was quiet, and those while it was at work."""
    quiet: list[float] = []
    harmed: list[float] = []
    for client in clients:
        for sent, seconds in client.first_tokens:
            (harmed if harmful.is_at_work(sent) else quiet).append(seconds)
    return [round(median(waits or [0]) * 1000, 1) for waits in (quiet, harmed)]


def problems(report: dict[str, Any]) -> list[str]:
    """Returns what went wrong, and what the run should have done and did not. Nothing here depends on speed."""
    found = [name for name in ("failures", "wrong", "in use", "tracebacks") if report.get(name)]
    return found + [f"no {name}" for name in ("compared", "hang-ups", "streams", "refused") if not report.get(name)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=tiny("qwen3"), help="the budgets suit the tests' tiny models")
    parser.add_argument("--device", choices=DEVICES, default="cpu")
    parser.add_argument("--valkey", default=shutil.which("valkey-server") or "redis-server")
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    report = soak(arguments.model, arguments.valkey, arguments.seconds, arguments.seed, arguments.device)
    print(json.dumps(report, indent=1))
    *_, third_quarter, last_quarter = report["MiB by quarter"]
    quiet, harmed = report["first token in ms, quiet and harmed"]
    found = problems(report)
    if last_quarter > third_quarter * (1 + MAX_GROWTH):
        found.append("memory grows")
    if harmed > quiet * MAX_SLOWDOWN:
        found.append("one tenant slows the others")
    if found:
        raise SystemExit(f"The soak has failed: {', '.join(found)}.")


if __name__ == "__main__":
    main()
