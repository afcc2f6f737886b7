"""Splits the time to a warm first token into stages, in a real server. Figures are medians over a conversation's turns.

This module is also the server that it measures: with MARKS_FILE set, it runs preheat and records when each stage ends.
"""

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

from benchmarks.agent_turns import AgentWorkloads
from benchmarks.client import Prompts
from benchmarks.devices import DEVICES
from benchmarks.streaming import Stream
from benchmarks.workloads import Workloads
from preheat.backends.embedded.runner import ModelOutput, PendingOutput, Runner
from preheat.backends.embedded.worker import Worker
from preheat.backends.token_backend import TokenBackend
from preheat.cli import main as run_preheat
from preheat.devices.batch import Batch
from tests.support.server import Server

STAGES = ("HTTP and JSON", "template and tokens", "hashes, look-up and pages", "the model", "the first chunk")


def serve(marks_file: Path) -> None:
    """Runs preheat, and at its exit writes a mark for each time that a request passed from one stage to the next.

    A mark is a reading of `time.perf_counter`, which is the same clock in the client's process.
    """
    marks: list[float] = []

    def marked(function: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps a function so that it records a mark when it is called."""

        def wrapper(*arguments: Any) -> Any:
            marks.append(time.perf_counter())
            return function(*arguments)

        return wrapper

    submit_step = marked(Runner.submit)

    def submit_and_mark_result(runner: Runner, batch: Batch) -> PendingOutput:
        """Makes the model's stage last from the submission of a step until its output has come back."""
        pending = submit_step(runner, batch)

        def result() -> ModelOutput:
            output = pending.result()
            marks.append(time.perf_counter())
            return output

        return PendingOutput(result)

    TokenBackend.generate = marked(TokenBackend.generate)
    Worker.submit = marked(Worker.submit)
    Runner.submit = submit_and_mark_result
    try:
        run_preheat()
    finally:
        marks_file.write_text(json.dumps(marks))


def stage_milliseconds(turn: Stream, marks: list[float]) -> dict[str, float]:
    """Returns how long each stage of a turn took, from the marks between its request and its first token."""
    first_chunk = turn.arrivals[0]
    marks_of_turn = [mark for mark in marks if turn.sent < mark < first_chunk]
    accepted, submitted, first_step, *_, last_result = marks_of_turn  # a long turn may take several steps
    boundaries = [turn.sent, accepted, submitted, first_step, last_result, first_chunk]
    durations = [1000 * (end - start) for start, end in pairwise(boundaries)]
    return dict(zip(STAGES, durations, strict=True))


def open_workloads(name: str, port: int, prompts: Prompts, length: int) -> Workloads:
    if name in ("chat", "token-ids"):
        return Workloads(port, prompts, length, rounds=1, as_token_ids=name == "token-ids")
    workloads = AgentWorkloads(port, prompts, length, rounds=1)
    workloads.has_breakpoints = name == "agent-with-breakpoints"
    return workloads


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--device", choices=DEVICES, required=True)
    parser.add_argument("--length", type=int, default=8192)
    parser.add_argument("--turns", type=int, default=15)
    parser.add_argument("--workload", choices=["chat", "token-ids", "agent", "agent-with-breakpoints"], default="chat")
    arguments = parser.parse_args()

    with TemporaryDirectory() as folder:
        marks_file = Path(folder, "marks")
        instrumented = {"program": ("-m", "benchmarks.timeline"), "env": {"MARKS_FILE": str(marks_file)}}
        with Server(arguments.model, "--device", arguments.device, **instrumented) as server:
            port = urlsplit(server.url).port or 0
            workloads = open_workloads(arguments.workload, port, Prompts(arguments.model), arguments.length)
            turns = asyncio.run(workloads.turns(arguments.turns))
        marks = json.loads(marks_file.read_text())

    rows = [stage_milliseconds(turn, marks) for turn in turns]
    for stage in STAGES:
        print(f"{stage:28}{median(row[stage] for row in rows):8.2f} ms")
    outside_the_model = median(sum(row.values()) - row["the model"] for row in rows)
    print(f"{'outside the model':28}{outside_the_model:8.2f} ms")
    print("each turn: " + " ".join(f"{1000 * turn.first_token:.1f}" for turn in turns))


if __name__ == "__main__":
    if "MARKS_FILE" in os.environ:
        serve(Path(os.environ["MARKS_FILE"]))
    else:
        main()
