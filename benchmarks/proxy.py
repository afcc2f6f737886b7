"""Measures the latency that preheat adds in front of upstreams that answer at once, and holds many streams open."""

import argparse
import asyncio
import json
import multiprocessing
import resource
import threading
import time
from contextlib import AsyncExitStack, ExitStack
from statistics import median
from typing import Any

import httpx
import psutil

from benchmarks.client import Prompts
from preheat.utils.units import MIB
from tests.support.chat import CHAT
from tests.support.server import Server
from tests.support.upstream import DONE, FINISH, TEXT, Received, Upstream

MESSAGES = 20  # in each timed request
MAX_OPEN_FILES = 10240  # each open stream takes a socket in every process, and two in preheat
UPSTREAM_LIFETIME_SECONDS = 600


def pause_streams(upstream: Upstream, gate: threading.Event) -> None:
    """Makes an upstream's streams wait after their first chunk until the gate is set."""
    answer_at_once = upstream.answer

    def answer(request: Received) -> Any:
        if request.body.get("stream"):
            return [TEXT, gate, FINISH, DONE]
        return answer_at_once(request)

    upstream.answer = answer


def run_upstreams(urls: "multiprocessing.Queue[list[str]]", gate: threading.Event) -> None:
    """Serves two stand-in upstreams and sends their URLs. It runs in its own process, away from the client's GIL."""
    upstreams = [Upstream() for _ in range(2)]
    for upstream in upstreams:
        pause_streams(upstream, gate)
    urls.put([upstream.url for upstream in upstreams])
    time.sleep(UPSTREAM_LIFETIME_SECONDS)


def time_request(http: httpx.Client, content: str) -> float:
    """Returns the seconds that a chat request with this body takes."""
    start = time.perf_counter()
    http.post(CHAT, content=content).raise_for_status()
    return time.perf_counter() - start


def measure_added_latency(direct: httpx.Client, server: Server, prompts: Prompts, requests: int, tokens: int) -> None:
    """Sends each request straight to an upstream and then through preheat, and prints the median times."""
    direct_seconds = []
    relayed_seconds = []
    for _ in range(requests):
        messages = [{"role": "user", "content": prompts.words(tokens // MESSAGES)} for _ in range(MESSAGES)]
        content = json.dumps({"model": "any", "messages": messages})
        direct_seconds.append(time_request(direct, content))
        relayed_seconds.append(time_request(server.http, content))
    direct_ms = median(direct_seconds) * 1000
    relayed_ms = median(relayed_seconds) * 1000
    added_ms = relayed_ms - direct_ms
    print(f"direct {direct_ms:.2f} ms, through preheat {relayed_ms:.2f} ms: it adds {added_ms:.2f} ms at the median")


async def hold_streams(server: Server, count: int, gate: threading.Event) -> None:
    """Opens `count` streams at once and reads preheat's memory, then lets them end and counts the complete ones."""
    async with AsyncExitStack() as stack:
        streams = []
        for number in range(count):
            # The URL is plain HTTP, and `verify=False` saves each client from loading the CA certificates.
            http = await stack.enter_async_context(httpx.AsyncClient(base_url=server.url, verify=False, timeout=60))
            body = {"messages": [{"role": "user", "content": str(number)}], "stream": True}
            response = await stack.enter_async_context(http.stream("POST", CHAT, json=body))
            chunks = response.aiter_raw()
            await anext(chunks)
            streams.append(chunks)

        replicas = server.stats()["models"]["upstream"]["replicas"]
        in_flight = sum(replica["in_flight"] for replica in replicas.values())
        memory_mib = psutil.Process(server.process.pid).memory_info().rss / MIB

        gate.set()
        complete = 0
        for chunks in streams:
            rest = b"".join([chunk async for chunk in chunks])
            if rest.endswith(FINISH + DONE):
                complete += 1
    print(f"{in_flight} streams open at once, in {memory_mib:.0f} MiB; {complete} ended whole")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=8000)
    parser.add_argument("--requests", type=int, default=500)
    parser.add_argument("--streams", type=int, default=500)
    arguments = parser.parse_args()
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard_limit, MAX_OPEN_FILES), hard_limit))

    prompts = Prompts("HuggingFaceTB/SmolLM2-135M-Instruct")
    queue = multiprocessing.Queue()
    gate = multiprocessing.Event()
    upstreams = multiprocessing.Process(target=run_upstreams, args=(queue, gate), daemon=True)
    upstreams.start()
    with ExitStack() as stack:
        stack.callback(upstreams.kill)
        urls = queue.get()
        server = stack.enter_context(Server(*urls))
        direct = stack.enter_context(httpx.Client(base_url=urls[0].removesuffix("/v1"), trust_env=False))
        measure_added_latency(direct, server, prompts, arguments.requests, arguments.tokens)
        asyncio.run(hold_streams(server, arguments.streams, gate))


if __name__ == "__main__":
    main()
