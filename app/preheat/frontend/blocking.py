"""Runs blocking work either on the event loop or on a thread."""

import asyncio
from collections.abc import Callable
from typing import TypeVar, TypeVarTuple

Arguments = TypeVarTuple("Arguments")
Result = TypeVar("Result")


async def run_blocking(work: Callable[[*Arguments], Result], *arguments: *Arguments, inline: bool) -> Result:
    """Calls `work` at once if `inline`, and otherwise on a thread of the loop's shared pool.

    Quick work is best run inline, since a trip to a thread and back takes longer than rendering most prompts.
    """
    if inline:
        return work(*arguments)
    return await asyncio.to_thread(work, *arguments)
