"""These values say what a request asks of the cache: how much of its prompt is kept, where, and for how long."""

import sys
from dataclasses import dataclass, replace
from math import inf
from typing import NamedTuple


class Retention(NamedTuple):
    """A retention limits where a page may be kept, and for how long."""

    durable: bool = True
    """A durable page may leave this process's memory, for the disk or the shared tier."""
    max_age: float = inf
    """The page may stay for this many seconds after its last use. The operator's limit holds too."""

    def widened(self, other: "Retention | None") -> "Retention":
        """Returns the more generous value of each field, which a page follows if several requests have sent it."""
        if other is None or other == self:
            return self
        return Retention(self.durable or other.durable, max(self.max_age, other.max_age))


class Pin(NamedTuple):
    """A pin asks the cache to keep the first `length` tokens of a prompt for at least so many seconds."""

    length: int
    seconds: float


@dataclass(frozen=True)
class WriteOptions:
    """These options apply to all that one request stores."""

    retention: Retention = Retention()
    max_cached_tokens: int = sys.maxsize
    """The tokens after these are not cached."""
    pins: tuple[Pin, ...] = ()

    def up_to(self, length: int) -> "WriteOptions":
        """Returns these options with every pin cut to at most `length` tokens."""
        if not length:
            return replace(self, pins=())
        return replace(self, pins=tuple(Pin(min(pin.length, length), pin.seconds) for pin in self.pins))

    def after(self, earlier: "WriteOptions", shared: int) -> "WriteOptions":
        """Adds the pins of an earlier request that was not stored yet, over the `shared` tokens that both start with.

        Of several pins with one duration, only the longest is kept.
        """
        shortest_first = sorted([*self.pins, *earlier.up_to(shared).pins])
        longest_by_seconds = {pin.seconds: pin for pin in shortest_first}
        return replace(self, pins=tuple(longest_by_seconds.values()))
