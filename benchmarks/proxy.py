"""What preheat adds in front of upstreams that answer at once, and whether it holds many open streams."""

import argparse
import asyncio
import json
import multiprocessing
import resource
import threading
import time
from contextlib import AsyncExitStack, ExitStack
from statistics import median

import httpx
import psutil

from benchmarks.client import Prompts
from tests.support.chat import CHAT
from tests.support.server import Server
from tests.support.upstream import DONE, FINISH, TEXT, Upstream


def run_upstreams(urls: "multiprocessing.Queue[list[str]]", gate: threading.Event) -> None:
    upstreams = [Upstream() for _ in range(2)]
    for upstream in upstreams:
        whole = upstream.answer
        upstream.answer = lambda got, whole=whole: [TEXT, gate, FINISH, DONE] if got.body.get("stream") else whole(got)
    urls.put([upstream.url for upstream in upstreams])
    time.sleep(600)


async def hold_streams(server: Server, count: int, gate: threading.Event) -> None:
    async with AsyncExitStack() as stack:
        streams = []
        for number in range(count):
            http = await stack.enter_async_context(httpx.AsyncClient(base_url=server.url, verify=False, timeout=60))
            body = {"messages": [{"role": "user", "content": str(number)}], "stream": True}
            chunks = (await stack.enter_async_context(http.stream("POST", CHAT, json=body))).aiter_raw()
            await anext(chunks)
            streams.append(chunks)
        held = sum(own["in_flight"] for own in server.stats()["models"]["upstream"]["replicas"].values())
        memory = psutil.Process(server.process.pid).memory_info().rss / 2**20
        gate.set()
        whole = [b"".join([chunk async for chunk in chunks]).endswith(FINISH + DONE) for chunks in streams]
    print(f"{held} streams open at once, in {memory:.0f} MiB; {sum(whole)} ended whole")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=8000)
    parser.add_argument("--requests", type=int, default=500)
    parser.add_argument("--streams", type=int, default=500)
    arguments = parser.parse_args()
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 10240), hard))

    prompts = Prompts("HuggingFaceTB/SmolLM2-135M-Instruct")
    queue, gate = multiprocessing.Queue(), multiprocessing.Event()
    upstreams = multiprocessing.Process(target=run_upstreams, args=(queue, gate), daemon=True)
    upstreams.start()
    with ExitStack() as stack:
        stack.callback(upstreams.kill)
        urls = queue.get()
        server = stack.enter_context(Server(*urls))
        direct = stack.enter_context(httpx.Client(base_url=urls[0].removesuffix("/v1"), trust_env=False))
        times: tuple[list[float], ...] = ([], [])
        for _ in range(arguments.requests):
            messages = [{"role": "user", "content": prompts.words(arguments.tokens // 20)} for _ in range(20)]
            content = json.dumps({"model": "any", "messages": messages})
            for http, own in zip((direct, server.http), times, strict=True):
                start = time.perf_counter()
                http.post(CHAT, content=content).raise_for_status()
                own.append(time.perf_counter() - start)
        alone, through = (median(own) * 1000 for own in times)
        print(
            f"direct {alone:.2f} ms, through preheat {through:.2f} ms: it adds {through - alone:.2f} ms at the median"
        )
        asyncio.run(hold_streams(server, arguments.streams, gate))


if __name__ == "__main__":
    main()
