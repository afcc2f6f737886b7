"""Threads for background work, which can hang, as a disk's can."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, TypeVar

Result = TypeVar("Result")


class DaemonExecutor:
    """Start jobs in order. Unlike the standard pool's threads, they do not keep the process from ending."""

    def __init__(self, name: str, count: int) -> None:
        self._jobs: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        self._count = count
        self._unstarted = [threading.Thread(target=self._work, name=name, daemon=True) for _ in range(count)]

    def submit(self, job: Callable[[], Result]) -> Future[Result]:
        with suppress(IndexError):
            self._unstarted.pop().start()
        future: Future[Result] = Future()
        self._jobs.put((future, job))
        return future

    def drain(self, seconds: float) -> bool:
        """Wait for a single thread's jobs so far. Returns whether they ended in time."""
        return not wait([self.submit(lambda: None)], seconds).not_done

    def stop(self) -> None:
        for _ in range(self._count):
            self._jobs.put(None)

    def _work(self) -> None:
        while item := self._jobs.get():
            _run(*item)
            del item  # or an idle thread would keep its last job's pages


def _run(future: Future[Any], job: Callable[[], Any]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(job())
        except Exception as error:
            future.set_exception(error)
