"""What a request asks of the cache: how much of it is kept, where, and for how long."""

import sys
from dataclasses import dataclass, replace
from math import inf
from typing import NamedTuple


class Retention(NamedTuple):
    durable: bool = True
    """Whether it may leave this process's memory."""
    max_age: float = inf
    """Seconds after its last use. The operator's limit holds too."""

    def widened(self, other: "Retention | None") -> "Retention":
        """A page that several requests have sent follows the most generous."""
        if other is None or other == self:
            return self
        return Retention(self.durable or other.durable, max(self.max_age, other.max_age))


class Pin(NamedTuple):
    length: int
    """Of the prefix, in tokens."""
    seconds: float
    """The least time that it is kept."""


@dataclass(frozen=True)
class WriteOptions:
    retention: Retention = Retention()
    max_cached_tokens: int = sys.maxsize
    """The tokens after these are not cached."""
    pins: tuple[Pin, ...] = ()

    def up_to(self, length: int) -> "WriteOptions":
        return replace(self, pins=tuple(Pin(min(pin.length, length), pin.seconds) for pin in self.pins if length))

    def after(self, earlier: "WriteOptions", shared: int) -> "WriteOptions":
        """With the pins of a request that it has so many tokens in common with, and that was not cached yet."""
        longest = {pin.seconds: pin for pin in sorted([*self.pins, *earlier.up_to(shared).pins])}
        return replace(self, pins=tuple(longest.values()))
