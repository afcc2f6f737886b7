import threading

import pytest

from preheat.utils.executor import DaemonExecutor

TIMEOUT_SECONDS = 30


def test_a_with_block_ends_once_the_work_has_run_in_order():
    done = []
    with DaemonExecutor("test", 1) as executor:
        for number in range(5):
            executor.submit(done.append, number)
    assert done == [0, 1, 2, 3, 4]


def test_an_error_reaches_its_future_and_later_work_still_runs():
    with DaemonExecutor("test", 1) as executor:
        failed = executor.submit(int, "ff")
        assert executor.submit(int, "ff", base=16).result(TIMEOUT_SECONDS) == 255
    with pytest.raises(ValueError, match="invalid literal"):
        failed.result()


def test_a_hung_call_blocks_neither_a_drain_nor_a_shutdown_that_does_not_wait():
    release = threading.Event()
    executor = DaemonExecutor("test", 1)
    try:
        executor.submit(release.wait, TIMEOUT_SECONDS)
        queued = executor.submit(int)
        assert not executor.drain(0.01)
        executor.shutdown(wait=False, cancel_futures=True)
        assert queued.cancelled()
    finally:
        release.set()
