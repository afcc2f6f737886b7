"""Keeps computing off the event loop. A trip to a thread and back costs more than rendering most prompts."""

import asyncio
from collections.abc import Callable, Coroutine
from contextvars import ContextVar
from typing import Any, TypeVar

Result = TypeVar("Result")

_stays: ContextVar[bool] = ContextVar("stays", default=False)


async def off_loop(work: Callable[..., Result], *arguments: object) -> Result:
    return work(*arguments) if _stays.get() else await asyncio.to_thread(work, *arguments)


def in_one_go(start: Callable[[], Coroutine[Any, Any, Result]]) -> Result:
    """Run a coroutine that awaits nothing but `off_loop` wholly on this thread."""
    before = _stays.set(True)
    try:
        start().send(None)
    except StopIteration as end:
        result: Result = end.value
        return result
    finally:
        _stays.reset(before)
    raise RuntimeError("a coroutine needed the event loop")
