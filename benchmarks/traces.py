"""Reads, varies and makes up the request traces that `benchmarks.eviction` replays.

Each line of a trace is a JSON object with `timestamp` (ms), `input_length`, and `hash_ids`. That has an id for each
block of the prompt, where equal ids mean equal prefixes. Mooncake's traces have this form. A request that offered
tools also has `end_turn`, which is false if its reply called one.
"""

import json
import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import count, islice
from math import log
from operator import attrgetter
from pathlib import Path

_START_WINDOW_SECONDS = 3600


@dataclass(frozen=True)
class TracedRequest:
    """A request arrives at `time`, in seconds, with a prompt of `length` tokens in these blocks."""

    time: float
    length: int
    blocks: list[int]
    has_tools: bool = False
    calls_tool: bool = False


Trace = list[TracedRequest]


def read_trace(path: Path) -> Trace:
    trace = []
    for line in filter(str.strip, path.read_text().splitlines()):
        fields = json.loads(line)
        if fields["hash_ids"]:
            request = TracedRequest(fields["timestamp"] / 1000, fields["input_length"], fields["hash_ids"])
            trace.append(replace(request, has_tools="end_turn" in fields, calls_tool=fields.get("end_turn") is False))
    return merge([trace])


def merge(traces: Iterable[Trace]) -> Trace:
    """Interleaves traces, which then share no block. Blocks are numbered from 0, so that they can serve as tokens."""
    numbers: dict[tuple[int, int], int] = {}
    requests = [
        replace(request, blocks=[numbers.setdefault((source, block), len(numbers)) for block in request.blocks])
        for source, trace in enumerate(traces)
        for request in trace
    ]
    return sorted(requests, key=attrgetter("time"))


def variants(trace: Trace) -> Iterator[tuple[str, Trace]]:
    """Yields other traces that are made of the same conversations, each with its name.

    A conversation here is the requests that have one first block.
    """
    by_first_block: dict[int, Trace] = {}
    for request in trace:
        by_first_block.setdefault(request.blocks[0], []).append(request)
    conversations = list(by_first_block.values())
    yield "odd conversations", merge(conversations[::2])
    yield "even conversations", merge(conversations[1::2])
    for seed in (1, 2):
        rng = random.Random(seed)
        yield f"other starts, seed {seed}", merge(_started_at_random(requests, rng) for requests in conversations)
    for factor in (0.1, 10):
        yield f"time scaled by {factor}", [replace(request, time=request.time * factor) for request in trace]


def _started_at_random(conversation: Trace, rng: random.Random) -> Trace:
    shift = rng.uniform(0, _START_WINDOW_SECONDS) - conversation[0].time
    return [replace(request, time=request.time + shift) for request in conversation]


def synthetic_agents(seed: int, conversations: int, block_tokens: int) -> Trace:
    """Makes up agents that share a system prompt, and start a minute apart on average.

    Each has a pace of its own, of 1 to 30 seconds for a tool call. One reply in five ends the turn. The user then takes
    minutes, and may leave, or have the conversation summarized.
    """
    rng = random.Random(seed)
    new_blocks = count()
    system_prompt = list(islice(new_blocks, 4))
    trace = []
    for _ in range(conversations):
        time = rng.uniform(0, 60 * conversations)
        log_pace = rng.uniform(0, log(30))
        blocks = system_prompt
        while True:
            blocks = blocks + list(islice(new_blocks, rng.randint(1, 3)))
            calls_tool = rng.random() < 0.8
            trace.append(TracedRequest(time, len(blocks) * block_tokens, blocks, True, calls_tool))
            time += rng.lognormvariate(log_pace, 0.5) if calls_tool else rng.lognormvariate(log(200), 1)
            if not calls_tool and rng.random() < 0.2:
                break
            if not calls_tool and rng.random() < 0.15:
                blocks = system_prompt
    return merge([trace])
