"""Shares work out over the CPU's cores.

BLAS has threads for matrix products, but NumPy does all else on one core, and in prefill that is a third of the
work. So a step of many rows runs on threads of our own, with BLAS held to one. A step of few rows leaves it to
BLAS, whose threads start in a fraction of the time.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from itertools import pairwise
from typing import TypeVar

from threadpoolctl import ThreadpoolController

Task = TypeVar("Task")

_MANY_ROWS = 16
_ALIGNMENT = 16


class Cores:
    def __init__(self) -> None:
        self._blas = ThreadpoolController().select(user_api="blas").lib_controllers
        # A BLAS that cannot be told, such as Apple's, keeps all the work.
        self._count: int = max((library.num_threads for library in self._blas), default=1)
        self._pool = ThreadPoolExecutor(max(self._count - 1, 1), thread_name_prefix="cpu")
        self._own = 1

    def expect(self, rows: int) -> None:
        own = self._count if rows >= _MANY_ROWS else 1
        if own != self._own:
            self._own = own
            for library in self._blas:
                library.set_num_threads(self._count // own)

    def split(self, size: int) -> list[slice]:
        """A slice of `range(size)` for each thread."""
        inner = (size * part // self._own // _ALIGNMENT * _ALIGNMENT for part in range(self._own))
        return [slice(*ends) for ends in pairwise(sorted({*inner, size}))]

    def run(self, work: Callable[[Task], None], tasks: Sequence[Task]) -> None:
        queue = iter(tasks)

        def drain() -> None:
            for task in queue:
                work(task)

        helpers = [self._pool.submit(drain) for _ in range(min(self._own, len(tasks)) - 1)]
        try:
            drain()
        finally:
            if helpers:
                wait(helpers)
        for helper in helpers:
            helper.result()
