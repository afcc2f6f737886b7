"""This module has a thread pool for background work that may hang, as a read from a failing disk can."""

import threading
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Executor, Future
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple, ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class _WorkItem(NamedTuple):
    future: Future[Any]
    function: Callable[[], Any]

    def run(self) -> None:
        if not self.future.set_running_or_notify_cancel():
            return
        try:
            self.future.set_result(self.function())
        except Exception as error:
            self.future.set_exception(error)


class DaemonExecutor(Executor):
    """This executor starts work in the order that it was submitted, on daemon threads.

    `ThreadPoolExecutor` joins its threads at exit, so one hung call would keep the process from ending. Unlike that
    class, this one does not refuse work after `shutdown`, which may race with a request; such work is never run.
    """

    def __init__(self, name: str, count: int) -> None:
        """It has up to `count` threads with this name. Each submission starts one, until all are running."""
        self._queue: SimpleQueue[_WorkItem | None] = SimpleQueue()  # None tells one thread to end
        self._threads = [threading.Thread(target=self._work, name=name, daemon=True) for _ in range(count)]
        self._unstarted_threads = list(self._threads)

    def submit(
        self, function: Callable[Arguments, Result], /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Future[Result]:
        with suppress(IndexError):  # `pop` is atomic, so no two submitters start the same thread
            self._unstarted_threads.pop().start()
        future: Future[Result] = Future()
        self._queue.put(_WorkItem(future, partial(function, *args, **kwargs)))
        return future

    def drain(self, seconds: float) -> bool:
        """Waits for the work submitted so far, and returns whether it ended in time. It needs a single thread."""
        barrier = self.submit(lambda: None)
        return not futures.wait([barrier], seconds).not_done

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Ends the threads once they have done the queued work. With `wait`, a call that hangs blocks this too."""
        if cancel_futures:
            self._cancel_queued_work()
        for _ in self._threads:
            self._queue.put(None)
        if wait:
            for thread in self._threads:
                if thread.is_alive():
                    thread.join()

    def _cancel_queued_work(self) -> None:
        with suppress(Empty):
            while True:
                if item := self._queue.get_nowait():
                    item.future.cancel()

    def _work(self) -> None:
        while item := self._queue.get():
            item.run()
            del item  # or an idle thread would keep its last work's arguments and result, which may be many pages
