"""Mixed tenants, a harmful one, streams, hang-ups and purges on tiny budgets. It fails at any wrong answer or leak."""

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

from benchmarks.harmful_tenant import SPEECH_MODEL, HarmfulTenant
from tests.support.chat import CHAT, cached, user, words
from tests.support.models import EXPORTS, tiny
from tests.support.server import Server, bearer, wait_until
from tests.support.stores import Valkey

TENANTS, CLIENTS = "abcd", 6
MODEL = "any"  # the name that the tests' bodies have
NEAR_TIE = 0.05  # between two tokens' log-probabilities
MOST_SLOWDOWN = 2  # of the others' median first token, beside the harmful tenant
MOST_GROWTH = 0.05  # of resident memory, from the third quarter of the run to the last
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
    def __init__(self, servers: list[Server], seed: int) -> None:
        self.counts: Counter[str] = Counter()
        self.first_tokens: list[tuple[float, float]] = []
        """Each stream's is here with the time at which it was sent."""
        self._servers = servers
        self._random = random.Random(seed)

    def run(self, until: float) -> None:
        chance = self._random
        while time.monotonic() < until:
            tenant = chance.choice(TENANTS)
            messages = [{"role": "system", "content": words(400, chance.randrange(3))}]
            for _ in range(chance.randint(1, 5)):
                messages += user(words(chance.choice([20, 150]), chance.randrange(8)))
                messages.append({"role": "assistant", "content": self._turn(tenant, messages)})
            if chance.random() < 0.02:
                self._count(chance.choice(self._servers).http.delete("/cache", headers=bearer(tenant)), "purges")

    def _turn(self, tenant: str, messages: list[dict[str, str]]) -> str:
        chance, headers = self._random, bearer(tenant)
        http, roll = chance.choice(self._servers).http, chance.random()
        body = {"model": MODEL, "messages": messages, "max_tokens": chance.randint(1, 24), "temperature": 0}
        body |= chance.choice(CONTROLS)
        if roll < 0.1:
            self.counts["hang-ups"] += 1
            with suppress(httpx.TimeoutException):
                http.post(CHAT, json=body | {"max_tokens": 500}, headers=headers, timeout=chance.uniform(0.001, 0.05))
        elif roll < 0.4:
            sent = time.monotonic()
            with http.stream("POST", CHAT, json=body | {"stream": True}, headers=headers) as response:
                if self._count(response, "streams"):  # the 200 comes with the first token
                    self.first_tokens.append((sent, time.monotonic() - sent))
                for line in response.iter_lines():
                    self.counts["failures"] += response.is_success and line.startswith('data: {"error"')
                    if chance.random() < 0.02:
                        self.counts["hang-ups"] += 1
                        break
        elif roll < 0.5:
            fields = {"model": MODEL, "input": messages, "max_output_tokens": 4}
            self._count(http.post("/v1/responses", json=fields, headers=headers))
        else:
            body |= {"top_logprobs": 2}
            if self._count(warm := http.post(CHAT, json=body, headers=headers)):
                if cached(warm.json()) and roll < 0.7:
                    uncached = {"prompt_cache_options": {"mode": "explicit"}}
                    self._compare(warm.json(), http.post(CHAT, json=body | uncached, headers=bearer("d")))
                return str(warm.json()["choices"][0]["message"]["content"])
        return "No answer."

    def _compare(self, warm: dict[str, Any], cold: httpx.Response) -> None:
        if not self._count(cold):
            return
        self.counts["compared"] += 1
        self.counts["wrong"] += bool(cached(cold.json()))
        ours, theirs = (answer["choices"][0]["logprobs"]["content"] for answer in (warm, cold.json()))
        for a, b in zip(ours, theirs, strict=False):
            self.counts["wrong"] += abs(a["logprob"] - b["logprob"]) > NEAR_TIE
            if a["bytes"] != b["bytes"]:
                best, second = (own["logprob"] for own in b["top_logprobs"])
                self.counts["near-ties" if best - second < NEAR_TIE else "wrong"] += 1
                return

    def _count(self, response: httpx.Response, kind: str = "answers") -> bool:
        self.counts[{200: kind, 429: "limited"}.get(response.status_code, "failures")] += 1
        return response.is_success


def soak(model: object, valkey: str, seconds: float, seed: int, device: str = "cpu") -> dict[str, Any]:
    """Two replicas on one Valkey."""
    with ExitStack() as stack:
        config = Path(stack.enter_context(tempfile.TemporaryDirectory()), "preheat.toml")
        sources = {MODEL: model, SPEECH_MODEL: EXPORTS / "moonshine"}
        tables = [f"models.{name}.source = {json.dumps(str(source))}" for name, source in sources.items()]
        config.write_text(CONFIG + "\n".join(tables))
        store = stack.enter_context(Valkey(valkey, "--maxmemory", "16mb"))
        arguments = ["--config", config, "--device", device, "--shared-cache", store.url]
        servers = [stack.enter_context(Server(*arguments, env={"OPENBLAS_NUM_THREADS": "1"})) for _ in range(2)]
        clients, memory = [Client(servers, seed * CLIENTS + at) for at in range(CLIENTS)], []
        harmful = HarmfulTenant(servers, seconds)
        until = time.monotonic() + seconds
        with ThreadPoolExecutor(CLIENTS + 1) as threads:
            runs = [threads.submit(client.run, until) for client in (*clients, harmful)]
            while time.monotonic() < until:
                memory.append(sum(psutil.Process(server.process.pid).memory_info().rss for server in servers) / 2**20)
                time.sleep(seconds / 200)
        for run in runs:
            run.result()
        with suppress(TimeoutError):
            wait_until(lambda: not any(server.stats("admin")["pages"]["in_use"] for server in servers), 20)
        stats, quarter = [server.stats("admin") for server in servers], len(memory) // 4
        waits: dict[bool, list[float]] = {False: [], True: []}
        for sent, wait in (each for client in clients for each in client.first_tokens):
            waits[harmful.is_at_work(sent)].append(wait)
        return {
            **sum((client.counts for client in clients), harmful.counts),
            "first token in ms, quiet and harmed": [round(median(own or [0]) * 1000, 1) for own in waits.values()],
            "in use": sum(own["pages"]["in_use"] for own in stats),
            "tracebacks": sum(server.log.count("Traceback") for server in servers),
            "hit tokens": {tier: sum(own["tiers"][tier]["hit_tokens"] for own in stats) for tier in stats[0]["tiers"]},
            "MiB by quarter": [round(median(memory[at * quarter :][:quarter]), 1) for at in range(4)],
        }


def problems(report: dict[str, Any]) -> list[str]:
    found = [name for name in ("failures", "wrong", "in use", "tracebacks") if report.get(name)]
    return found + [f"no {name}" for name in ("compared", "hang-ups", "streams", "refused") if not report.get(name)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=tiny("qwen3"), help="the budgets suit the tests' tiny models")
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--valkey", default=shutil.which("valkey-server") or "redis-server")
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    report = soak(arguments.model, arguments.valkey, arguments.seconds, arguments.seed, arguments.device)
    print(json.dumps(report, indent=1))
    *_, before, after = report["MiB by quarter"]
    quiet, harmed = report["first token in ms, quiet and harmed"]
    found = problems(report) + ["memory grows"] * (after > before * (1 + MOST_GROWTH))
    if found := found + ["one tenant slows the others"] * (harmed > quiet * MOST_SLOWDOWN):
        raise SystemExit(f"The soak has failed: {', '.join(found)}.")


if __name__ == "__main__":
    main()
