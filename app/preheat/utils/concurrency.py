"""This module waits for several pieces of asynchronous work at once."""

import asyncio
from collections.abc import Awaitable


async def finish_all(*work: Awaitable[object]) -> None:
    """Lets all the work run to its end, even if some fails, and then raises the first failure in the order given."""
    for outcome in await asyncio.gather(*work, return_exceptions=True):
        if isinstance(outcome, BaseException):
            raise outcome
