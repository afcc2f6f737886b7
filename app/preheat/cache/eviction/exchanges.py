"""An `Exchange` is one prompt and its reply. It tells the eviction policy when the one came, and how the other ended.

The engine knows the first, and the parser of replies the second. Either may come before the pages are cached: the
embedded engine gives its pages up before the reply's end is parsed, and llama-server's slot is saved long after.
"""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from preheat.identity import Namespace
from preheat.utils.fair_lru import FairLRU

_MAX_OPEN_EXCHANGES = 1 << 14
_SAMPLED_TOKENS = 64


class Ending(Enum):
    """The way a reply ends says who is to act next, and so how soon its conversation will be back."""

    TOOL_CALL = auto()
    """A program runs the tool, and sends the result."""
    END_OF_TURN = auto()
    """The model had tools and called none, so an agent waits for its user."""
    NO_TOOLS = auto()
    """The request offered no tools, so the ending says nothing."""


@dataclass(eq=False, slots=True)
class Exchange:
    """An engine gets one when a request arrives, and passes it on with the request's pages."""

    arrived: float
    ending: Ending | None = None
    """It is None until the reply has ended, and for good if the client hangs up."""


class OpenExchanges:
    """These are the exchanges whose replies have not ended. Any thread may call it, without the cache's lock."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._by_prompt: FairLRU[int, list[Exchange]] = FairLRU(_MAX_OPEN_EXCHANGES)

    def open(self, namespace: Namespace, prompt: Sequence[int], now: float) -> Exchange:
        """Returns a new exchange. A request with several choices opens one for each."""
        exchange = Exchange(now)
        key = _fingerprint(namespace, prompt)
        with self._lock:
            exchanges = self._by_prompt.get(namespace.tenant, key) or []
            exchanges.append(exchange)
            self._by_prompt.put(namespace.tenant, key, exchanges, len(exchanges))
        return exchange

    def end(self, namespace: Namespace, prompt: Sequence[int], ending: Ending) -> None:
        """Ends all of a prompt's open exchanges. It stores nothing, so it leaves no trace of a purged request."""
        key = _fingerprint(namespace, prompt)
        with self._lock:
            exchanges = self._by_prompt.get(namespace.tenant, key) or []
            self._by_prompt.discard(namespace.tenant, key)
        for exchange in exchanges:
            exchange.ending = ending

    def forget(self, tenant: str | None) -> None:
        """Drops one tenant's exchanges, or all."""
        with self._lock:
            self._by_prompt.forget(tenant)


def _fingerprint(namespace: Namespace, prompt: Sequence[int]) -> int:
    """Hashes a prompt's length, its end, and an even sample of the rest, so that a long prompt takes no longer.

    If two running prompts of one namespace have the same fingerprint, one may get the other's ending. That can change
    only the order in which their pages are evicted.
    """
    stride = len(prompt) // _SAMPLED_TOKENS + 1
    return hash((namespace.key, len(prompt), *prompt[::stride], *prompt[-_SAMPLED_TOKENS:]))
