"""Chooses a sequence's next token from its logits."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from preheat.chat import Sampling
from preheat.devices.base import Floats
from preheat.errors import Unavailable

_GREEDY_BELOW = 1e-5


class Sampler:
    """Applies bias and penalties, then temperature, top-k, top-p and min-p, in transformers' order."""

    def __init__(self, asked: Sampling, defaults: Sampling, prompt: Sequence[int], vocabulary: int) -> None:
        self._asked = asked
        self._vocabulary = vocabulary
        self._temperature = _first(asked.temperature, defaults.temperature, 1.0)
        self._top_k = int(_first(asked.top_k, defaults.top_k, 0))
        self._top_p = _first(asked.top_p, defaults.top_p, 1.0)
        self._min_p = _first(asked.min_p, defaults.min_p, 0.0)
        self._repetition = _first(asked.repetition_penalty, defaults.repetition_penalty, 1.0)
        self._random = np.random.default_rng(None if asked.seed is None else asked.seed % 2**64)
        self._biased = (
            np.fromiter(asked.logit_bias, np.intp),
            np.fromiter(asked.logit_bias.values(), np.float32),
        )
        self._generated: Counter[int] = Counter()
        self._seen = np.zeros(vocabulary, bool)
        if self._repetition != 1:
            self._seen[np.asarray(prompt)] = True

    def sample(self, logits: Floats, allowed: NDArray[np.bool_] | None = None) -> int:
        scores = self._adjusted(logits)
        if allowed is not None:
            scores[~allowed[: len(scores)]] = -np.inf
        token = int(scores.argmax())
        if not np.isfinite(scores[token]):
            raise Unavailable("The model's logits are not finite; its weights may be damaged.", code="bad_logits")
        if self._temperature >= _GREEDY_BELOW:
            tokens, weights = self._candidates(np.exp((scores - scores[token]) / self._temperature))
            totals = np.cumsum(weights, dtype=np.float64)
            token = int(tokens[np.searchsorted(totals, self._random.random() * totals[-1], side="right")])
        self._generated[token] += 1
        self._seen[token] = True
        return token

    def _adjusted(self, logits: Floats) -> Floats:
        scores = logits[: self._vocabulary].copy()  # a model's rows may be padded beyond its tokenizer's
        scores[self._biased[0]] += self._biased[1]
        if self._repetition != 1:
            seen = scores[self._seen]
            scores[self._seen] = np.where(seen > 0, seen / self._repetition, seen * self._repetition)
        if self._asked.presence_penalty or self._asked.frequency_penalty:
            counts = np.fromiter(self._generated.values(), np.float32)
            penalties = self._asked.presence_penalty + self._asked.frequency_penalty * counts
            scores[np.fromiter(self._generated, np.intp)] -= penalties
        return scores

    def _candidates(self, weights: Floats) -> tuple[NDArray[np.intp], Floats]:
        """`weights` are probabilities up to a factor, and the largest is 1."""
        if 0 < self._top_k < len(weights):
            tokens = np.sort(np.argpartition(weights, -self._top_k)[-self._top_k :])
            weights = weights[tokens]
        else:
            tokens = np.arange(len(weights))
        floor = self._min_p
        if self._top_p < 1:
            total = weights.sum(dtype=np.float64)
            # Tokens this light cannot together fill what top-p leaves out, so they need no sorting.
            heavy = np.sort(weights[weights >= min((1 - self._top_p) * total / len(weights), 1)])[::-1]
            last = np.searchsorted(np.cumsum(heavy, dtype=np.float64), self._top_p * total)
            floor = max(floor, float(heavy[min(last, len(heavy) - 1)]))
        if floor:
            kept = weights >= floor
            return tokens[kept], weights[kept]
        return tokens, weights


def _first(asked: float | None, default: float | None, neutral: float) -> float:
    return next(value for value in (asked, default, neutral) if value is not None)
