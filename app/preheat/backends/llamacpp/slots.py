"""What each of llama-server's slots holds, and who gets one next."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from preheat.cache.identity import Namespace, common_prefix
from preheat.cache.terms import USUAL_TERMS, Terms


@dataclass(eq=False)
class Contents:
    """Replaced when the slot is erased or restored."""

    namespace: Namespace
    tokens: list[int]
    """A guide for choosing slots. What is cached and reported comes from llama-server itself."""
    prompt_length: int = 0
    unsaved: bool = False
    purged: bool = False
    terms: Terms = USUAL_TERMS
    """For what is unsaved."""


@dataclass(eq=False)
class Slot:
    number: int
    contents: Contents | None = None
    """None if it is empty, or holds what no one may use: it is erased before its next request either way."""
    holder: str | None = None
    used: float = field(default_factory=time.monotonic)

    def shares(self, namespace: Namespace, tokens: Sequence[int]) -> int:
        own = self.contents
        return common_prefix(own.tokens, tokens) if own and not own.purged and own.namespace == namespace else 0

    def is_continued_by(self, namespace: Namespace, tokens: Sequence[int]) -> bool:
        """Whether taking it would cost it no more than some of its reply."""
        return bool(self.contents and self.shares(namespace, tokens) >= max(self.contents.prompt_length, 1))


@dataclass(eq=False)
class _Waiter:
    tenant: str
    choose: Callable[[list[Slot]], Slot]
    granted: asyncio.Future[Slot]


class Slots:
    def __init__(self, count: int) -> None:
        self.all = [Slot(number) for number in range(count)]
        self._waiters: list[_Waiter] = []
        self._served: dict[str, float] = {}

    async def acquire(self, tenant: str, choose: Callable[[list[Slot]], Slot]) -> Slot:
        """Tenants take turns, the one with the fewest slots first. `choose` picks among the free ones."""
        waiter = _Waiter(tenant, choose, asyncio.get_running_loop().create_future())
        self._waiters.append(waiter)
        self._grant()
        try:
            return await waiter.granted
        except asyncio.CancelledError:
            if not waiter.granted.cancelled():
                self.release(waiter.granted.result())
            raise

    def release(self, slot: Slot) -> None:
        slot.holder = None
        self._grant()

    def _grant(self) -> None:
        self._waiters = [waiter for waiter in self._waiters if not waiter.granted.done()]
        while self._waiters and (free := [slot for slot in self.all if slot.holder is None]):
            held = Counter(slot.holder for slot in self.all)
            waiter = min(self._waiters, key=lambda own: (held[own.tenant], self._served.get(own.tenant, 0)))
            self._waiters.remove(waiter)
            slot = waiter.choose(free)
            slot.holder, self._served[waiter.tenant] = waiter.tenant, time.monotonic()
            waiter.granted.set_result(slot)
