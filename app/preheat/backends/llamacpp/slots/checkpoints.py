"""Tracks llama-server's in-slot checkpoints: the only positions to which a hybrid or sliding-window slot can rewind.

llama-server does not list its checkpoints, so this module follows the rules by which it takes and drops them. The
result only guides decisions. What is cached and reported always comes from llama-server itself.
"""

from collections import deque
from typing import NamedTuple

LAST_CHECKPOINT_LAG = 4
"""llama-server takes a checkpoint this many tokens before a prompt's end, and another one micro-batch earlier."""
MIN_SPACING = 64
"""Some builds take no checkpoint within this many tokens of the previous one, or of the prompt's start."""
LONG_PROMPT_INTERVAL = 8192
"""llama-server may take a checkpoint each time it has computed this many tokens of a long prompt."""
MAX_REWIND_GAP = LAST_CHECKPOINT_LAG + MIN_SPACING + 16
"""A checkpoint serves the positions up to this many tokens after it, since so few are cheap to compute again."""

_MAX_CHECKPOINTS_PER_TURN = 8  # the most that one more turn is likely to add


class CheckpointRules(NamedTuple):
    """The options of llama-server that decide its in-slot checkpoints, with its defaults."""

    limit: int = 32
    """A slot keeps this many checkpoints, and drops the oldest for a new one. With 0 it takes none."""
    micro_batch: int = 512


class _Checkpoint(NamedTuple):
    position: int
    is_certain: bool
    """False if only some builds take this checkpoint. It is then never relied on, but may push an older one out."""


class InSlotCheckpoints:
    """The checkpoints that one slot is believed to have, oldest first."""

    def __init__(self, rules: CheckpointRules) -> None:
        self._rules = rules
        self._checkpoints: deque[_Checkpoint] = deque(maxlen=rules.limit)

    def __len__(self) -> int:
        """Returns an upper bound on the number of checkpoints in the slot."""
        return len(self._checkpoints)

    def deepest(self, position: int) -> int:
        """Returns the position of the last certain checkpoint at or before `position`, or 0 if there is none."""
        certain = (checkpoint.position for checkpoint in self._checkpoints if checkpoint.is_certain)
        return max((candidate for candidate in certain if candidate <= position), default=0)

    def can_rewind_to(self, position: int) -> bool:
        """Says whether the slot can cheaply be made to end at `position`.

        A request computes at least one token, so the checkpoint has to be before that position.
        """
        return self._rules.limit > 0 and position - self.deepest(position - 1) <= MAX_REWIND_GAP

    def is_about_to_lose(self, position: int) -> bool:
        """Says whether the next turn's checkpoints may push out the one that serves `position`."""
        serving = self.deepest(position)
        newer = [checkpoint for checkpoint in self._checkpoints if checkpoint.position > serving]
        return len(newer) >= self._rules.limit - _MAX_CHECKPOINTS_PER_TURN

    def record_rewind(self, position: int) -> None:
        """Records that the slot has gone back to `position`, which drops the checkpoints after it."""
        while self._checkpoints and self._checkpoints[-1].position > position:
            self._checkpoints.pop()

    def record_prefill(self, start: int, end: int) -> None:
        """Records that the slot has computed a prompt of `end` tokens, of which it reused the first `start`."""
        last = end - LAST_CHECKPOINT_LAG
        for position in range(start, last, LONG_PROMPT_INTERVAL):
            self._add_uncertain(position)
        if last - self._rules.micro_batch > start:
            self._add_certain(last - self._rules.micro_batch)
        self._add_uncertain(max(last - 1, start))  # newer builds add one where the last user message starts
        self._add_certain(max(last, start))

    def _add_certain(self, position: int) -> None:
        if position > self.deepest(position) + MIN_SPACING:
            self._checkpoints.append(_Checkpoint(position, is_certain=True))

    def _add_uncertain(self, position: int) -> None:
        if all(checkpoint.position != position for checkpoint in self._checkpoints):
            self._checkpoints.append(_Checkpoint(position, is_certain=False))
