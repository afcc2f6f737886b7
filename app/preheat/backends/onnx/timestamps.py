"""This module makes Whisper's timestamp tokens well-formed while it decodes, and reads segments off them.

A timed transcript is a series of segments, each of which is a timestamp, some text and another timestamp:

    <|0.00|> It is cold today. <|2.40|><|2.40|> We are going home. <|4.10|><|endoftext|>
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from preheat.devices.base import Floats

_SECONDS_PER_TOKEN = 0.02
_LATEST_FIRST_START_SECONDS = 1  # a window starts with speech


class TimedText(NamedTuple):
    """These positions of a window's tokens hold one segment's text. The times count from the window's start."""

    positions: slice
    start: float
    end: float


@dataclass(frozen=True)
class Timestamps:
    """The timestamps are a model's last tokens. Its text is in those before the end token."""

    first_token: int
    end_token: int

    def constrain(self, logits: Floats, tokens: Sequence[int], window_seconds: float) -> None:
        """Bans each token that cannot follow `tokens`, in place."""
        stamps = [token for token in tokens if token >= self.first_token]
        is_inside_segment = len(stamps) % 2 == 1
        logits[self.end_token + 1 : self.first_token] = -np.inf
        if is_inside_segment and tokens[-1] >= self.first_token:  # a segment has just opened, and needs its text
            logits[self.first_token :] = -np.inf
            return

        earliest = stamps[-1] + is_inside_segment if stamps else self.first_token
        latest = self._token_at(window_seconds if tokens else min(window_seconds, _LATEST_FIRST_START_SECONDS))
        logits[self.first_token : earliest] = -np.inf
        logits[latest + 1 :] = -np.inf
        if not is_inside_segment:
            logits[: self.end_token] = -np.inf
        # The chance that a timestamp comes next is spread over many tokens, so their sum competes with the best other.
        if not tokens or np.logaddexp.reduce(logits[self.first_token :]) > logits[: self.first_token].max():
            logits[: self.first_token] = -np.inf

    def segments(self, tokens: Sequence[int], window_seconds: float) -> Iterator[TimedText]:
        """Yields the segments of constrained tokens. One that was never closed lasts to the window's end."""
        stamps = [position for position, token in enumerate(tokens) if token >= self.first_token]
        for opening, closing in zip(stamps[::2], [*stamps[1::2], None], strict=False):
            end = window_seconds if closing is None else self._seconds_at(tokens[closing])
            yield TimedText(slice(opening + 1, closing), self._seconds_at(tokens[opening]), end)

    def _token_at(self, seconds: float) -> int:
        return self.first_token + int(seconds / _SECONDS_PER_TOKEN)

    def _seconds_at(self, token: int) -> float:
        return (token - self.first_token) * _SECONDS_PER_TOKEN
