"""Where the time to a warm first token goes, in a real server: the medians of one conversation's turns."""

import argparse
import asyncio
import json
import os
import time
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import urlsplit

from benchmarks.client import Prompts
from benchmarks.workloads import Workloads
from preheat.backends.embedded.models.decoder import Decoder
from preheat.backends.embedded.worker import Worker
from preheat.backends.token_backend import TokenBackend
from preheat.cli import main as run_preheat
from tests.support.server import Server

STAGES = ("HTTP and JSON", "template and tokens", "hashes, look-up and pages", "the model", "the first chunk")


def serve(marks_file: Path) -> None:
    """The server's side. It notes when each stage ends, on a clock that processes share."""
    marks: list[float] = []

    def marked(function: Callable[..., Any], *, also_after: bool = False) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            marks.append(time.perf_counter())
            result = function(*arguments)
            if also_after:
                marks.append(time.perf_counter())
            return result

        return call

    TokenBackend.answer = marked(TokenBackend.answer)
    Worker.submit = marked(Worker.submit)
    Decoder.forward = marked(Decoder.forward, also_after=True)
    try:
        run_preheat()
    finally:
        marks_file.write_text(json.dumps(marks))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--device", choices=["cpu", "gpu"], required=True)
    parser.add_argument("--length", type=int, default=8192)
    parser.add_argument("--turns", type=int, default=15)
    arguments = parser.parse_args()

    with TemporaryDirectory() as folder:
        marks_file = Path(folder, "marks")
        side = {"program": ("-m", "benchmarks.timeline"), "env": {"MARKS_FILE": str(marks_file)}}
        with Server(arguments.model, "--device", arguments.device, **side) as server:
            load = Workloads(urlsplit(server.url).port or 0, Prompts(arguments.model), arguments.length, 1)
            turns = asyncio.run(load.turns(arguments.turns))
        marks = json.loads(marks_file.read_text())

    rows = []
    for turn in turns:
        times = [turn.sent, *(mark for mark in marks if turn.sent < mark < turn.arrivals[0]), turn.arrivals[0]]
        rows.append(dict(zip(STAGES, (1000 * (end - start) for start, end in pairwise(times)), strict=True)))
    for stage in STAGES:
        print(f"{stage:28}{median(row[stage] for row in rows):8.2f} ms")
    print(f"{'outside the model':28}{median(sum(row.values()) - row['the model'] for row in rows):8.2f} ms")
    print("each turn: " + " ".join(f"{1000 * turn.first_token:.1f}" for turn in turns))


if __name__ == "__main__":
    if "MARKS_FILE" in os.environ:
        serve(Path(os.environ["MARKS_FILE"]))
    else:
        main()
