"""Where a slot of a hybrid or sliding-window model can go back to, by llama-server's own in-slot checkpoints.

llama-server does not list them, so this follows the rules by which it takes and drops them. The result only guides
decisions: what is cached and reported always comes from llama-server itself.
"""

from collections import deque
from typing import NamedTuple

LAG = 4
"""It takes a checkpoint this many tokens before a prompt's end, and another one micro-batch earlier."""
SPACING = 64
"""Some builds take none within so many tokens of the one before, or of the start."""
PERIOD = 8192
"""It may take one after each so many tokens of a long prompt."""
REACH = LAG + SPACING + 16
"""A checkpoint this close before a position is as good as one at it."""

_TURN_MARGIN = 8  # the most checkpoints that one more turn is likely to add


class RewindRules(NamedTuple):
    limit: int = 32
    """A slot keeps so many checkpoints, and drops the oldest."""
    micro_batch: int = 512


class _Point(NamedTuple):
    position: int
    is_certain: bool


class Rewinds:
    def __init__(self, rules: RewindRules) -> None:
        self._micro_batch = rules.micro_batch
        self._limit = rules.limit
        self._points: deque[_Point] = deque(maxlen=rules.limit)

    def __len__(self) -> int:
        """The slot has at most so many checkpoints."""
        return len(self._points)

    def deepest(self, position: int) -> int:
        """Returns the last position, up to this one, that the slot can go back to."""
        return max(
            (point.position for point in self._points if point.is_certain and point.position <= position), default=0
        )

    def reaches(self, position: int) -> bool:
        """Says whether the slot can cheaply be made to end here. That takes computing at least one token."""
        return self._limit > 0 and position - self.deepest(position - 1) <= REACH

    def is_about_to_lose(self, position: int) -> bool:
        deepest = self.deepest(position)
        return sum(point.position > deepest for point in self._points) >= self._limit - _TURN_MARGIN

    def go_back(self, position: int) -> None:
        while self._points and self._points[-1].position > position:
            self._points.pop()

    def note_prefill(self, start: int, end: int) -> None:
        """Records that the slot has computed a prompt of `end` tokens, having reused `start` of them."""
        for position in range(start, end - LAG, PERIOD):
            self._add_possible(position)
        if end - LAG - self._micro_batch > start:
            self._add(end - LAG - self._micro_batch)
        self._add_possible(max(end - LAG - 1, start))  # newer builds add the last user message's start
        self._add(max(end - LAG, start))

    def _add(self, position: int) -> None:
        if position > self.deepest(position) + SPACING:
            self._points.append(_Point(position, True))

    def _add_possible(self, position: int) -> None:
        """Such a checkpoint is never counted on, but it may push an older one out. A position has at most one."""
        if all(point.position != position for point in self._points):
            self._points.append(_Point(position, False))
