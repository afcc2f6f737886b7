"""Shares the work on one large matrix out over the cores. NumPy releases the GIL while it computes."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

_MAX_THREADS = 8  # More than these would mostly wait for the GIL.


def for_row_blocks(rows: int, block_rows: int, work: Callable[[slice], None]) -> None:
    """Calls `work` on each block of `range(rows)`, in any order and on any thread, and returns when all are done."""
    blocks = [slice(start, min(start + block_rows, rows)) for start in range(0, rows, block_rows)]
    if len(blocks) == 1:
        work(blocks[0])
        return
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS), thread_name_prefix="weights") as pool:
        list(pool.map(work, blocks))
