"""`PrefillSpeed` predicts how long vLLM takes to compute a stretch of a prompt, from the prefills that it has timed."""

from collections import defaultdict, deque
from functools import partial
from itertools import chain, permutations
from statistics import median
from typing import NamedTuple

_KEPT_PREFILLS = 5
"""So many are kept at each depth, so that a run of like prompts does not displace what the others have shown."""
_TELLING_RATIO = 2
"""Two prefills show how the speed falls only if one lies so many times as deep in its prompt as the other."""


class _Prefill(NamedTuple):
    position: float
    """This is the mean position of its tokens."""
    token_seconds: float


class PrefillSpeed:
    """A token attends to all before it, so its time rises in a straight line with its position.

    That matters: on a GPU, a prompt of 32,768 tokens takes half as long again for each token as one of 8,192. The line
    is fitted with medians, since a few prefills also include compiling, or work for other requests.
    """

    def __init__(self) -> None:
        self._prefills_by_depth: dict[int, deque[_Prefill]] = defaultdict(partial(deque, maxlen=_KEPT_PREFILLS))
        self._first_token_seconds: float | None = None
        self._slope = 0.0

    def record(self, start: int, end: int, seconds: float) -> None:
        """Takes note of a prefill from one position to another. Only one thread at a time may call it."""
        depth = (start + end).bit_length()
        self._prefills_by_depth[depth].append(_Prefill((start + end) / 2, seconds / (end - start)))
        prefills = list(chain.from_iterable(self._prefills_by_depth.values()))
        slopes = [
            (deep.token_seconds - shallow.token_seconds) / (deep.position - shallow.position)
            for shallow, deep in permutations(prefills, 2)
            if deep.position >= _TELLING_RATIO * shallow.position
        ]
        self._slope = max(median(slopes), 0) if slopes else 0
        self._first_token_seconds = max(
            median(each.token_seconds - self._slope * each.position for each in prefills), 0
        )

    def token_seconds(self, start: int, end: int) -> float | None:
        """Returns the mean seconds for each token between two positions, or None until a prefill has been timed."""
        if self._first_token_seconds is None:
            return None
        return self._first_token_seconds + self._slope * (start + end) / 2
