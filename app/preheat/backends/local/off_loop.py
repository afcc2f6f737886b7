"""Keeps computing off the event loop. A trip to a thread and back costs more than rendering most prompts."""

import asyncio
from collections.abc import Callable, Coroutine
from contextvars import ContextVar
from typing import Any, TypeVar

Result = TypeVar("Result")

_is_away: ContextVar[bool] = ContextVar("is_away", default=False)


async def off_loop(work: Callable[..., Result], *arguments: object) -> Result:
    return work(*arguments) if _is_away.get() else await asyncio.to_thread(work, *arguments)


async def in_one_trip(start: Callable[[], Coroutine[Any, Any, Result]]) -> Result:
    """Run a coroutine that awaits nothing but `off_loop` wholly on a thread."""

    def run() -> Result:
        _is_away.set(True)
        try:
            start().send(None)
        except StopIteration as end:
            result: Result = end.value
            return result
        raise RuntimeError("a coroutine needed the event loop")

    return await asyncio.to_thread(run)
