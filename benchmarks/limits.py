"""Measures what a request costs at an agent's size, at ten times that, just under a limit and over it.

It needs Linux, for the cap on the server's memory. The model is tiny, so the figures are the gateway's own.
"""

import argparse
import http.client
import json
import multiprocessing
import socket
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import httpx
import psutil

from preheat.utils.units import GIB, MIB
from tests.support.chat import CHAT, body, user
from tests.support.harmful import references_to_a_stored_item, replayed_calls
from tests.support.models import TINY_END, altered
from tests.support.schemas import json_schema_format, reference_chain
from tests.support.server import Server
from tests.support.upstream import Upstream

EXPLAIN = "/cache/explain"
REFUSALS = (400, 413, 431)

_MEMORY_CAP = 3 * GIB
_CONTEXT = 131_072
_REFUSAL_SECONDS = 1.0
_POLL_SECONDS = 0.01

Fields = dict[str, Any]


class Request(NamedTuple):
    content: bytes
    headers: dict[str, str]


class Case(NamedTuple):
    """One thing that a client controls, and the sizes at which it is measured."""

    request: Callable[[int], Request]
    """It makes the request of a given size."""
    usual: int
    largest: int
    """This size is just under the limit."""
    excessive: int
    route: str = EXPLAIN
    """Most cases go to `/cache/explain`, so that no prefill is counted."""


def _chat(**fields: Any) -> Request:
    return Request(json.dumps(body(**fields)).encode(), {})


def _tools(count: int) -> Request:
    return _chat(tools=[{"type": "function", "function": {"name": f"f{number}"}} for number in range(count)])


def _choices(count: int) -> Request:
    return _chat(n=count, top_logprobs=20, max_tokens=32, logit_bias={TINY_END: -100})


def _pattern(count: int) -> Request:
    return _chat(response_format=json_schema_format({"type": "string", "pattern": "[a-z]?" * count}))


def _chain(length: int) -> Request:
    return _chat(response_format=json_schema_format(reference_chain(length)))


def _parts(count: int) -> Request:
    return _chat(messages=user(["a"] * count))


def _text(length: int) -> Request:
    return _chat(messages=user("a b " * (length // 4)))


CASES = {
    "bytes of text": Case(_text, 10_000, 15_000_000, 20_000_000),
    "bytes of a header": Case(lambda size: Request(_chat().content, {"cookie": "a" * size}), 500, 60_000, 50 * MIB),
    "messages": Case(lambda count: _chat(messages=user("a") * count), 200, 10_000, 20_000),
    "parts": Case(_parts, 100, 10_000, 3_000_000),
    "arrays in an unknown field": Case(lambda count: _chat(unknown=[[]] * count), 1000, 290_000, 4_000_000),
    "numbers in an unknown field": Case(lambda count: _chat(unknown=[0] * count), 20_000, 1_900_000, 5_000_000),
    "lone surrogates in an unknown field": Case(lambda count: _chat(unknown=["\ud800"] * count), 100, 290_000, 10**6),
    "tool calls with 1,000 arrays": Case(
        lambda count: _chat(messages=replayed_calls(count, arrays=1000)), 2, 290, 3500
    ),
    "tools": Case(_tools, 30, 2048, 3000),
    "characters of a salt": Case(lambda length: _chat(cache_salt="a" * length), 64, 4096, 8_000_000),
    "choices with 20 logprobs": Case(_choices, 2, 25, 128, CHAT),
    "references in a chain": Case(_chain, 10, 160, 1000, CHAT),
    "items of a pattern": Case(_pattern, 30, 680, 20_000, CHAT),
}
_ROUTER_CASES = {
    "bytes of text, through a router": Case(_text, 10_000, 15_000_000, 20_000_000, CHAT),
    "parts, through a router": Case(_parts, 100, 290_000, 400_000, CHAT),
}


class Cost(NamedTuple):
    """What one request took of the server."""

    status: int
    seconds: float
    added_bytes: int
    longest_health_check: float

    def __str__(self) -> str:
        return f"{self.status} in {self.seconds * 1000:,.0f} ms, +{self.added_bytes / MIB:.0f} MiB"


def measure(server: Server, route: str, request: Request) -> Cost:
    """Sends one request. Another process watches the server, so that this one's GIL is not mistaken for a stall."""
    headers = request.headers | {"content-length": str(len(request.content))}
    head = f"POST {route} HTTP/1.1\r\n" + "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    message = f"{head}\r\n".encode() + request.content
    to_watcher, from_parent = multiprocessing.Pipe()
    watcher = multiprocessing.Process(target=_watch, args=(server.url, server.process.pid, from_parent))
    watcher.start()
    to_watcher.recv()
    started = time.monotonic()
    with socket.create_connection(("127.0.0.1", server.http.base_url.port), timeout=30) as connection:
        connection.sendall(message)
        response = http.client.HTTPResponse(connection)
        response.begin()
        response.read()
    seconds = time.monotonic() - started
    to_watcher.send("stop")
    added_bytes, longest_health_check = to_watcher.recv()
    watcher.join()
    return Cost(response.status, seconds, added_bytes, longest_health_check)


def _watch(url: str, pid: int, parent: Connection) -> None:
    """Polls the server until told to stop, and sends back the memory that it gained and its slowest `/health`."""
    process = psutil.Process(pid)
    with httpx.Client(base_url=url) as client:
        client.get("/health")
        sizes, waits = [process.memory_info().rss], [0.0]
        parent.send("ready")
        while not parent.poll(_POLL_SECONDS):
            sizes.append(process.memory_info().rss)
            waits.append(client.get("/health").elapsed.total_seconds())
    sizes.append(process.memory_info().rss)
    parent.send((max(sizes) - sizes[0], max(waits)))


@contextmanager
def _capped_server(*arguments: object) -> Iterator[Server]:
    with Server(*arguments, "--device", "cpu", "--device-cache", "256MiB") as server:
        psutil.Process(server.process.pid).rlimit(psutil.RLIMIT_DATA, (_MEMORY_CAP, _MEMORY_CAP))
        yield server


def _servers_and_cases() -> Iterator[tuple[str, Server, Case]]:
    """Yields each case with a new server, so that memory that an earlier case freed hides no growth."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        model = altered("qwen3", folder, max_position_embeddings=_CONTEXT)
        for name, case in CASES.items():
            with _capped_server(model) as server:
                yield name, server, case
        with _capped_server(model) as server:
            make_body = references_to_a_stored_item(server)
            case = Case(lambda count: Request(json.dumps(make_body(count)).encode(), {}), 5, 3000, 9000)
            yield "references to a stored item", server, case
        upstream_urls = [stack.enter_context(Upstream()).url for _ in range(2)]
        for name, case in _ROUTER_CASES.items():
            with _capped_server(*upstream_urls) as router:
                yield name, router, case


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print("| | usual | at that | at ten times | largest | at that | excessive | at that | the longest `/health` |")
    print("|---|" + "--:|" * 8)
    late = []
    for name, server, case in _servers_and_cases():
        measure(server, case.route, case.request(4))
        sizes = (case.usual, 10 * case.usual, case.largest, case.excessive)
        costs = [measure(server, case.route, case.request(size)) for size in sizes]
        usual, tenfold, largest, excessive = costs
        stall = max(cost.longest_health_check for cost in costs)
        cells = [
            name,
            f"{case.usual:,}",
            usual,
            tenfold,
            f"{case.largest:,}",
            largest,
            f"{case.excessive:,}",
            excessive,
        ]
        print(f"| {' | '.join(map(str, cells))} | {stall * 1000:.0f} ms |", flush=True)
        if excessive.status not in REFUSALS or excessive.seconds > _REFUSAL_SECONDS:
            late.append(name)
    if late:
        raise SystemExit(f"These were not refused within a second: {', '.join(late)}.")


if __name__ == "__main__":
    main()
