"""Splits the time to a first token into phases, from three readings of the clock in vLLM's engine core.

vLLM loads this file as a plug-in, in its own environment, so it imports nothing of preheat's.
"""

import json
import os
import time
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

PHASES = (
    "until the engine core has the tokens",
    "until its prefill is scheduled",
    "until the core has the first token",
    "until the client has it",
)
_MODULE = Path(__file__).stem
_READINGS_VARIABLE = "BENCHMARK_CLOCK_READINGS"


class PhaseLog:
    """This is the folder in which any number of vLLMs find the plug-in, and leave their readings."""

    def __init__(self, folder: Path) -> None:
        self._readings = folder / "readings.jsonl"
        package = folder / f"{_MODULE}-0.dist-info"
        package.mkdir(parents=True)
        (package / "METADATA").write_text(f"Name: {_MODULE}\nVersion: 0\n")
        (package / "entry_points.txt").write_text(f"[vllm.general_plugins]\n{_MODULE} = {_MODULE}:watch_scheduler\n")
        (folder / f"{_MODULE}.py").symlink_to(__file__)
        python_path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
        self.environment = {"PYTHONPATH": python_path, _READINGS_VARIABLE: str(self._readings)}

    def medians(self, requests: Sequence[tuple[float, float]]) -> list[float]:
        """Returns the median seconds of each phase, for requests that ran alone from one time to another."""
        readings = [json.loads(line) for line in self._readings.read_text().splitlines()]
        timelines = [
            [sent, *in_core, answered]
            for sent, answered in requests
            for in_core in readings
            if sent < in_core[0] and in_core[-1] < answered
        ]
        durations = [[end - start for start, end in pairwise(timeline)] for timeline in timelines]
        return [median(phase) for phase in zip(*durations, strict=True)]


def watch_scheduler() -> None:
    """vLLM calls this in each of its processes. On Linux, they all share the clock with the client."""
    from vllm.v1.core.sched.scheduler import Scheduler

    add_request, schedule, update_from_output = Scheduler.add_request, Scheduler.schedule, Scheduler.update_from_output
    descriptor = os.open(os.environ[_READINGS_VARIABLE], os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    unanswered: dict[str, tuple[Any, list[float]]] = {}

    def timed_add_request(self: Any, request: Any) -> None:
        unanswered[request.request_id] = (request, [time.perf_counter()])
        add_request(self, request)

    def timed_schedule(self: Any, *arguments: Any, **options: Any) -> Any:
        step = schedule(self, *arguments, **options)
        for request_id, (_, readings) in unanswered.items():
            if len(readings) == 1 and request_id in step.num_scheduled_tokens:
                readings.append(time.perf_counter())
        return step

    def timed_update_from_output(self: Any, *arguments: Any, **options: Any) -> Any:
        outputs = update_from_output(self, *arguments, **options)
        for request_id, (request, readings) in list(unanswered.items()):
            if request.num_output_tokens:
                os.write(descriptor, f"{[*readings, time.perf_counter()]}\n".encode())
                del unanswered[request_id]
        return outputs

    Scheduler.add_request = timed_add_request
    Scheduler.schedule = timed_schedule
    Scheduler.update_from_output = timed_update_from_output
