"""Shares work out over the CPU's cores.

BLAS has threads for matrix products, but NumPy does all else on one core, and in prefill that is a third of the
work. So a step of many rows runs on threads of our own, with BLAS held to one. A step of few rows leaves the cores to
BLAS, whose threads start in a fraction of the time.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from itertools import pairwise
from typing import TypeVar

from threadpoolctl import ThreadpoolController

Task = TypeVar("Task")

_MIN_ROWS_FOR_THREADS = 16
_SLICE_ALIGNMENT = 16  # elements


class Cores:
    """A thread pool that takes the cores over from BLAS for large steps, and hands them back for small ones."""

    def __init__(self) -> None:
        self._blas = ThreadpoolController().select(user_api="blas").lib_controllers
        # A BLAS whose threads cannot be limited, such as Apple's, is not listed, and so keeps all the work.
        self._cores: int = max((library.num_threads for library in self._blas), default=1)
        self._pool = ThreadPoolExecutor(max(self._cores - 1, 1), thread_name_prefix="cpu")
        self._threads = 1  # that `run` uses at present, the caller's included

    def prepare_for(self, rows: int) -> None:
        """Gives the cores to this pool or to BLAS, whichever suits a step of so many rows."""
        threads = self._cores if rows >= _MIN_ROWS_FOR_THREADS else 1
        if threads != self._threads:
            self._threads = threads
            for library in self._blas:
                library.set_num_threads(self._cores // threads)

    def split(self, size: int) -> list[slice]:
        """Cuts `range(size)` into at most one slice for each thread."""
        if self._threads == 1:
            return [slice(0, size)]
        even_starts = (size * thread // self._threads for thread in range(self._threads))
        starts = {start - start % _SLICE_ALIGNMENT for start in even_starts}
        return [slice(start, stop) for start, stop in pairwise(sorted({*starts, size}))]

    def run(self, work: Callable[[Task], None], tasks: Sequence[Task]) -> None:
        """Calls `work` on every task, on this thread and the pool's, and returns when all are done."""
        if self._threads == 1:
            for task in tasks:
                work(task)
            return
        queue = iter(tasks)

        def drain() -> None:
            for task in queue:
                work(task)

        helpers = [self._pool.submit(drain) for _ in range(min(self._threads, len(tasks)) - 1)]
        try:
            drain()
        finally:
            if helpers:
                wait(helpers)
        for helper in helpers:
            helper.result()
