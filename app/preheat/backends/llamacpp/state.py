"""How a slot's state goes into the cache and comes back, for each kind of model."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from preheat.backends.llamacpp.slot_file import SlotFormat, UnknownSlotFile, parse, read_tokens
from preheat.cache.exchange import Deposit, Fetched, PagedExchange, WholeExchange
from preheat.cache.finding import Finding
from preheat.cache.identity import Namespace
from preheat.cache.prefix_cache import PrefixCache
from preheat.cache.promotion import Speeds


class State:
    """None is kept: a slot serves its own namespace's next request, and is erased for any other.

    Its methods wait and copy, so they run on a thread.
    """

    mode = "slot affinity"
    is_kept = False
    can_rewind = False
    """Whether a slot is known to serve a prompt that shares only the start of its tokens."""
    token_bytes = 0
    """Where that is known."""

    def find(self, namespace: Namespace, tokens: Sequence[int]) -> Finding:
        return Finding()

    def fetch(self, namespace: Namespace, tokens: Sequence[int], held: int) -> Fetched | None:
        """State for a prefix of `tokens`, where that beats computing all but the `held` ones."""
        return None

    def write(self, file: Path, tokens: Sequence[int], fetched: Fetched) -> None:
        """Make what `fetch` gave into a slot file."""

    def keep(self, file: Path, deposit: Deposit) -> list[int]:
        """Put a saved slot in the cache. Returns its tokens."""
        return []


class Pages(State):
    mode = "pages"
    is_kept = can_rewind = True

    def __init__(self, cache: PrefixCache, speeds: Speeds, format_: SlotFormat) -> None:
        self.token_bytes = format_.layout.token_bytes
        self._format = format_
        self._exchange = PagedExchange(cache, format_.layout, speeds)

    def find(self, namespace: Namespace, tokens: Sequence[int]) -> Finding:
        return self._exchange.find(namespace, tokens)

    def fetch(self, namespace: Namespace, tokens: Sequence[int], held: int) -> Fetched | None:
        return self._exchange.fetch(namespace, tokens, held)

    def write(self, file: Path, tokens: Sequence[int], fetched: Fetched) -> None:
        self._format.write(file, tokens[: fetched.length], fetched.rows)

    def keep(self, file: Path, deposit: Deposit) -> list[int]:
        state = parse(np.asarray(np.memmap(file, np.uint8, "r")))  # only the new pages are read
        if state.format.planes != self._format.planes:
            raise UnknownSlotFile("its layout has changed")
        self._exchange.store(deposit, state.tokens, state.rows)
        return state.tokens


class Snapshots(State):
    mode = "whole snapshots"
    is_kept = True

    def __init__(self, cache: PrefixCache, speeds: Speeds) -> None:
        self._exchange = WholeExchange(cache, speeds)

    def find(self, namespace: Namespace, tokens: Sequence[int]) -> Finding:
        return self._exchange.find(namespace, tokens)

    def fetch(self, namespace: Namespace, tokens: Sequence[int], held: int) -> Fetched | None:
        return self._exchange.fetch(namespace, tokens, held)

    def write(self, file: Path, tokens: Sequence[int], fetched: Fetched) -> None:
        if read_tokens(fetched.rows[0]) != tokens[: fetched.length]:
            raise UnknownSlotFile("it holds other tokens")
        file.write_bytes(fetched.rows[0].data)

    def keep(self, file: Path, deposit: Deposit) -> list[int]:
        data = np.asarray(np.memmap(file, np.uint8, "r"))
        tokens = read_tokens(data)
        self._exchange.store(deposit, tokens, data)
        return tokens
