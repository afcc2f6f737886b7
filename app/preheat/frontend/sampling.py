"""Chooses a sequence's next token from its logits. shaders/sample.wgsl does the same for a `SamplingStep`."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from preheat.chat import Sampling
from preheat.devices.base import MAX_BIASES, NO_TOKEN, Floats, SamplingStep
from preheat.errors import Unavailable

_GREEDY_BELOW = 1e-5
_STRETCH = 256  # weights that are summed together, to find the drawn one without a running sum of all


class Sampler:
    """Applies bias and penalties, then temperature, top-k, top-p and min-p, in transformers' order."""

    def __init__(self, asked: Sampling, defaults: Sampling, prompt: Sequence[int], vocabulary: int) -> None:
        temperature = _first(asked.temperature, defaults.temperature, 1.0)
        top_k = int(_first(asked.top_k, defaults.top_k, 0))
        self._asked = asked
        self._draw = SamplingStep(
            vocabulary,
            temperature if temperature >= _GREEDY_BELOW else 0.0,
            top_k if 0 < top_k < vocabulary else 0,
            _first(asked.top_p, defaults.top_p, 1.0),
            _first(asked.min_p, defaults.min_p, 0.0),
            asked.logit_bias,
            0.0,
        )
        self._random: np.random.Generator | None = None
        self._generated: Counter[int] = Counter()
        self._repetition = _first(asked.repetition_penalty, defaults.repetition_penalty, 1.0)
        self._seen = np.zeros(vocabulary if self._repetition != 1 else 0, bool)
        if self._repetition != 1:
            self._seen[np.asarray(prompt)] = True
        if self._draw.temperature:
            self._random = np.random.default_rng(None if asked.seed is None else asked.seed % 2**64)
            self._draw = self._draw._replace(uniform=self._random.random())

    @property
    def draw(self) -> SamplingStep | None:
        """The next choice, if a device can make it."""
        return self._draw if self._repetition == 1 and len(self._draw.bias) <= MAX_BIASES else None

    def choose(self, logits: Floats, allowed: NDArray[np.bool_] | None = None) -> int:
        draw = self._draw
        scores = logits[: draw.vocabulary].copy()  # a model's rows may be padded beyond its tokenizer's
        if self._repetition != 1:
            seen = scores[self._seen]
            scores[self._seen] = np.where(seen > 0, seen / self._repetition, seen * self._repetition)
        if draw.bias:
            scores[np.fromiter(draw.bias, np.intp)] += np.fromiter(draw.bias.values(), np.float32)
        if allowed is not None:
            scores[~allowed[: len(scores)]] = -np.inf
        token = int(scores.argmax())
        if not np.isfinite(scores[token]):
            return NO_TOKEN
        return _drawn(np.exp((scores - scores[token]) / draw.temperature), draw) if draw.temperature else token

    def accept(self, token: int) -> None:
        """Whoever chose it."""
        if token == NO_TOKEN:
            raise Unavailable("The model's logits are not finite; its weights may be damaged.", code="bad_logits")
        asked = self._asked
        if self._repetition != 1:
            self._seen[token] = True
        if asked.presence_penalty or asked.frequency_penalty:
            self._generated[token] += 1
            penalty = asked.presence_penalty + asked.frequency_penalty * self._generated[token]
            self._draw = self._draw._replace(bias={**self._draw.bias, token: asked.logit_bias.get(token, 0) - penalty})
        if self._random:
            self._draw = self._draw._replace(uniform=self._random.random())


def _drawn(weights: Floats, draw: SamplingStep) -> int:
    """`weights` are probabilities up to a factor, and the largest is 1."""
    floor = float(np.partition(weights, -draw.top_k)[-draw.top_k]) if draw.top_k else 0.0
    if draw.top_p < 1:
        total = (weights[weights >= floor] if floor else weights).sum(dtype=np.float64)
        # Tokens this light cannot together fill what top-p leaves out, so they need no sorting.
        heavy = np.sort(weights[weights >= min(max((1 - draw.top_p) * total / len(weights), floor), 1)])[::-1]
        last = np.searchsorted(np.cumsum(heavy, dtype=np.float64), draw.top_p * total)
        floor = float(heavy[min(last, len(heavy) - 1)])
    if floor := max(floor, draw.min_p):
        weights[weights < floor] = 0
    totals = np.cumsum(np.add.reduceat(weights, np.arange(0, len(weights), _STRETCH)), dtype=np.float64)
    stretch = int(np.searchsorted(totals, left := draw.uniform * totals[-1], side="right"))
    within = np.cumsum(weights[stretch * _STRETCH :][:_STRETCH], dtype=np.float64)
    left = min(left - (totals[stretch - 1] if stretch else 0), np.nextafter(within[-1], 0))
    return stretch * _STRETCH + int(np.searchsorted(within, left, side="right"))


def _first(asked: float | None, default: float | None, neutral: float) -> float:
    return next(value for value in (asked, default, neutral) if value is not None)
