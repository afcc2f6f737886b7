"""What a request costs at an agent's size, at ten times that, and over each limit, under a cap on memory.

It needs Linux, for the cap. The model is tiny, so the figures are the gateway's own.
"""

import argparse
import json
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import httpx
import psutil

from preheat.units import GIB, MIB
from tests.support.chat import CHAT, body, user
from tests.support.models import TINY_END, altered
from tests.support.server import Server

_MEMORY_CAP = 3 * GIB
_CONTEXT = 131_072
_REFUSAL_SECONDS = 1.0
_POLL_SECONDS = 0.01

Fields = dict[str, Any]


class Case(NamedTuple):
    fields: Callable[[int], Fields]
    usual: int
    excessive: int

    def content(self, size: int) -> str:
        return json.dumps(body(**self.fields(size)))


def _under(schema: Fields) -> Fields:
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}}


def _reference_chain(length: int) -> Fields:
    def pointing_to(number: int) -> Fields:
        return {"type": "object", "properties": {"next": {"$ref": f"#/$defs/d{number}"}}}

    definitions = {f"d{number}": pointing_to(number + 1) for number in range(length)}
    return _under(pointing_to(0) | {"$defs": definitions | {f"d{length}": {"type": "null"}}})


def _tools(count: int) -> Fields:
    return {"tools": [{"type": "function", "function": {"name": f"f{number}"}} for number in range(count)]}


def _choices(count: int) -> Fields:
    return {"n": count, "top_logprobs": 20, "max_tokens": 32, "logit_bias": {TINY_END: -100}}


CASES = {
    "messages": Case(lambda count: {"messages": user("a") * count}, 200, 20_000),
    "parts": Case(lambda count: {"messages": user(["a"] * count)}, 100, 3_000_000),
    "arrays in an unknown field": Case(lambda count: {"unknown": [[]] * count}, 1000, 4_000_000),
    "tools": Case(_tools, 30, 3000),
    "characters of a salt": Case(lambda length: {"cache_salt": "a" * length}, 64, 8_000_000),
    "choices with 20 logprobs": Case(_choices, 2, 128),
    "references in a chain": Case(_reference_chain, 10, 1000),
    "items of a pattern": Case(lambda count: _under({"type": "string", "pattern": "[a-z]?" * count}), 30, 20_000),
}


class Cost(NamedTuple):
    status: int
    seconds: float
    added_bytes: int
    longest_health_check: float

    def __str__(self) -> str:
        return f"{self.status} in {self.seconds * 1000:,.0f} ms, +{self.added_bytes / MIB:.0f} MiB"


def measure(server: Server, content: str) -> Cost:
    """It goes to `/cache/explain` unless it asks for a format or choices, so that no prefill is counted."""
    process, done = psutil.Process(server.process.pid), threading.Event()
    sizes, waits = [process.memory_info().rss], [0.0]

    def watch() -> None:
        while not done.wait(_POLL_SECONDS):
            sizes.append(process.memory_info().rss)
            waits.append(server.http.get("/health").elapsed.total_seconds())

    route = CHAT if '"response_format"' in content or '"top_logprobs"' in content else "/cache/explain"
    data, watcher = content.encode(), threading.Thread(target=watch)
    watcher.start()
    started = time.monotonic()
    try:
        status = server.http.post(route, content=data, timeout=30).status_code
    except httpx.TransportError:
        status = 0
    seconds = time.monotonic() - started
    done.set()
    watcher.join()
    return Cost(status, seconds, max(*sizes, process.memory_info().rss) - sizes[0], max(waits))


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print("| | usual | at that | at ten times | excessive | at that | the longest `/health` |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    late = []
    folder = tempfile.TemporaryDirectory()
    model = altered("qwen3", Path(folder.name), max_position_embeddings=_CONTEXT)
    for name, case in CASES.items():
        with Server(model, "--device", "cpu", "--device-cache", "64MiB") as server:
            psutil.Process(server.process.pid).rlimit(psutil.RLIMIT_DATA, (_MEMORY_CAP, _MEMORY_CAP))
            measure(server, case.content(1))
            costs = [measure(server, case.content(size)) for size in (case.usual, 10 * case.usual, case.excessive)]
        usual, tenfold, excessive = costs
        stall = max(cost.longest_health_check for cost in costs)
        cells = (name, f"{case.usual:,}", usual, tenfold, f"{case.excessive:,}", excessive, f"{stall * 1000:.0f} ms")
        print(f"| {' | '.join(map(str, cells))} |")
        if excessive.status != 400 or excessive.seconds > _REFUSAL_SECONDS:
            late.append(name)
    if late:
        raise SystemExit(f"These were not refused within a second: {', '.join(late)}.")


if __name__ == "__main__":
    main()
