"""Chooses a sequence's next token from its logits, on the host. Each GPU device has a kernel that does the same."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from preheat.chat import Sampling
from preheat.devices.base import MAX_BIASES, NO_TOKEN, Floats
from preheat.devices.batch import SamplingStep, TokenSet
from preheat.errors import Unavailable

_MIN_TEMPERATURE = 1e-5  # Sampling is greedy below this.
_BLOCK_TOKENS = 256  # Weights are summed in blocks of this many, which is faster than a running sum of them all.


class Sampler:
    """Samples one sequence's tokens, and keeps the history that its penalties need.

    It applies penalties and bias, and then temperature, top-k, top-p and min-p, in transformers' order.
    """

    def __init__(self, asked: Sampling, defaults: Sampling, prompt: Sequence[int], vocabulary: int) -> None:
        """`asked` is what the request sets, and `defaults` are the model's values for what it leaves out."""
        temperature = _first_given(asked.temperature, defaults.temperature, 1.0)
        top_k = int(_first_given(asked.top_k, defaults.top_k, 0))
        self._asked = asked
        self._next_step = SamplingStep(
            vocabulary,
            temperature=temperature if temperature >= _MIN_TEMPERATURE else 0.0,
            top_k=top_k if 0 < top_k < vocabulary else 0,
            top_p=_first_given(asked.top_p, defaults.top_p, 1.0),
            min_p=_first_given(asked.min_p, defaults.min_p, 0.0),
            bias=asked.logit_bias,
        )
        self._generated: Counter[int] = Counter()

        repetition_penalty = _first_given(asked.repetition_penalty, defaults.repetition_penalty, 1.0)
        if repetition_penalty != 1:
            seen = np.zeros(vocabulary, bool)
            seen[np.asarray(prompt)] = True
            self._next_step = self._next_step._replace(repetition_penalty=repetition_penalty, seen=seen)
        self._has_penalty = bool(repetition_penalty != 1 or asked.presence_penalty or asked.frequency_penalty)

        self._random: np.random.Generator | None = None
        if self._next_step.temperature:
            self._random = np.random.default_rng(None if asked.seed is None else asked.seed % 2**64)
        self._next_step = self._with_new_uniform(self._next_step)
        self._following_step = self._with_new_uniform(self._next_step)

    @property
    def sampling_step(self) -> SamplingStep | None:
        """With this a device can sample the next token. It is None if only `choose` can."""
        return self._next_step if len(self._next_step.bias) <= MAX_BIASES else None

    @property
    def following_sampling_step(self) -> SamplingStep | None:
        """This is what `sampling_step` will be after the next token, or None if that depends on the token."""
        return None if self._has_penalty or self.sampling_step is None else self._following_step

    def choose(self, logits: Floats, allowed: TokenSet | None = None) -> int:
        """Returns the next token, from among the `allowed` ones, or `NO_TOKEN` if the logits are not finite."""
        step = self._next_step
        scores = logits[: step.vocabulary].copy()
        if step.seen is not None:
            seen = scores[step.seen]
            scores[step.seen] = np.where(seen > 0, seen / step.repetition_penalty, seen * step.repetition_penalty)
        if step.bias:
            scores[np.fromiter(step.bias, np.intp)] += np.fromiter(step.bias.values(), np.float32)
        if allowed is not None:
            scores[~allowed[: len(scores)]] = -np.inf
        likeliest = int(scores.argmax())
        if not np.isfinite(scores[likeliest]):
            return NO_TOKEN
        if not step.temperature:
            return likeliest
        # The weights are the probabilities, scaled so that the largest is 1.
        weights = np.exp((scores - scores[likeliest]) / step.temperature)
        floor = _least_kept_weight(weights, step)
        if floor:
            weights[weights < floor] = 0
        return _token_at_fraction(weights, step.uniform)

    def accept(self, token: int) -> None:
        """Notes the next token, whether `choose` or a device sampled it, and prepares for the one after."""
        if token == NO_TOKEN:
            raise bad_logits()
        asked = self._asked
        step = self._following_step
        if step.seen is not None:
            step.seen[token] = True
        if asked.presence_penalty or asked.frequency_penalty:
            # These two penalties are applied as a bias, which a device can add.
            self._generated[token] += 1
            penalty = asked.presence_penalty + asked.frequency_penalty * self._generated[token]
            step = step._replace(bias={**step.bias, token: asked.logit_bias.get(token, 0) - penalty})
        self._next_step = step
        self._following_step = self._with_new_uniform(step)

    def _with_new_uniform(self, step: SamplingStep) -> SamplingStep:
        return step._replace(uniform=self._random.random()) if self._random else step


def bad_logits() -> Unavailable:
    """Returns the error for a request whose logits are not finite."""
    return Unavailable("The model's logits are not finite; its weights may be damaged.", code="bad_logits")


def _least_kept_weight(weights: Floats, step: SamplingStep) -> float:
    """Returns the floor that top-k, top-p and min-p together put on weights of which the largest is 1."""
    floor = float(np.partition(weights, -step.top_k)[-step.top_k]) if step.top_k else 0.0
    if step.top_p < 1:
        kept = weights[weights >= floor] if floor else weights
        total = kept.sum(dtype=np.float64)
        # Tokens this light cannot together fill what top-p leaves out, so they need no sorting.
        negligible = (1 - step.top_p) * total / len(weights)
        descending = np.sort(weights[weights >= min(max(negligible, floor), 1)])[::-1]
        last = np.searchsorted(np.cumsum(descending, dtype=np.float64), step.top_p * total)
        floor = float(descending[min(last, len(descending) - 1)])
    return max(floor, step.min_p)


def _token_at_fraction(weights: Floats, fraction: float) -> int:
    """Returns the token at which the running sum of the weights passes this fraction of their total."""
    block_sums = np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK_TOKENS))
    block_ends = np.cumsum(block_sums, dtype=np.float64)
    target = fraction * block_ends[-1]
    block = int(np.searchsorted(block_ends, target, side="right"))
    if block:
        target -= block_ends[block - 1]
    first_token = block * _BLOCK_TOKENS
    token_ends = np.cumsum(weights[first_token : first_token + _BLOCK_TOKENS], dtype=np.float64)
    # The two sums round differently, which must not carry the target past the block's last weight.
    target = min(target, np.nextafter(token_ends[-1], 0))
    return first_token + int(np.searchsorted(token_ends, target, side="right"))


def _first_given(asked: float | None, default: float | None, neutral: float) -> float:
    """Returns the request's value, or else the model's default, or else the value that has no effect."""
    return next(value for value in (asked, default, neutral) if value is not None)
