"""The prompts that were routed lately, as text. An upstream's cache cannot be seen, so this is what explains a miss."""

import json
import time
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from blake3 import blake3

from preheat.backends.relay import PromptPart, RawRequest
from preheat.events import Cause, Divergence, Explanation
from preheat.text.overlap import shared_start
from preheat.utils.fair_lru import FairLRU
from preheat.utils.units import DAY, MIB

_BUDGET = 64 * MIB
_ENTRY_BYTES = 400  # besides its text
_MOST_PARTS = 4096  # of one prompt; the rest are joined into one
_BRANCHES = 8  # that are compared, of those after one prefix


@dataclass(frozen=True, slots=True)
class _Step:
    part: PromptPart | None
    replica: int
    time: float
    branches: tuple[bytes, ...]


class PromptHistory:
    """A tree of parts, each known by a hash of all before it."""

    def __init__(self, max_age: float) -> None:
        self._max_age = min(max_age, DAY)  # the most that any request may allow
        self._steps: FairLRU[bytes, _Step] = FairLRU(_BUDGET)
        self.forget = self._steps.forget

    def record(self, tenant: str, root: bytes, parts: list[PromptPart], replica: int) -> None:
        now, keys = time.time(), _keys(root, parts)
        # The end first, so that a prefix is forgotten after what extends it.
        for at in reversed(range(len(keys))):
            old, part = self._steps.get(tenant, keys[at]), parts[at - 1] if at else None
            branches = tuple(dict.fromkeys([*keys[at + 1 : at + 2], *(old.branches if old else ())]))[:_BRANCHES]
            size = _ENTRY_BYTES + (len(part.text) if part else 0)
            self._steps.put(tenant, keys[at], _Step(part, replica, now, branches), size)

    def expire(self) -> None:
        oldest = time.time() - self._max_age
        self._steps.expire(lambda step: step.time < oldest)

    def explain(self, tenant: str, root: bytes, parts: list[PromptPart]) -> Explanation:
        steps: list[_Step] = []
        for key in _keys(root, parts):
            if not (step := self._steps.get(tenant, key)):
                break
            steps.append(step)
        known = max(len(steps) - 1, 0)
        length, seen = (sum(len(part.text) for part in some) for some in (parts, parts[:known]))
        last, divergence = steps[-1] if known else None, None
        others = [other for key in steps[-1].branches if (other := self._steps.get(tenant, key))] if steps else []
        if others and known < len(parts):
            ours = parts[known]
            shared, other = max(((_shared(ours, step.part), step) for step in others), key=lambda pair: pair[0])
            theirs = other.part.text if other.part else ""
            if known or shared or ours.text[-32:] == theirs[-32:]:  # else they are unrelated
                seen, last = seen + shared, other if shared else last
                divergence = Divergence.between(ours.place, shared if ours.is_text else None, ours.text, theirs, shared)
        lost: dict[Cause, int] = {"diverged" if divergence else "first_seen": length - seen}
        tiers = {"upstream": seen} if seen else {}
        return Explanation(
            "characters", length, tiers, lost if length > seen else {}, divergence, last.replica if last else None
        )


def parts_of(request: RawRequest) -> list[PromptPart]:
    """Returns a bounded number of parts, so that recording them takes the event loop a bounded time."""
    if request.rules.prompt_parts is None:
        return []
    remaining = request.rules.prompt_parts(request.fields, _dump_large if request.is_large else json.dumps)
    parts = list(islice(remaining, _MOST_PARTS))
    if first := next(remaining, None):
        text = "".join(f"{part.role}:{part.text}\n" for part in chain([first], remaining))
        parts.append(PromptPart(first.place, first.role, text, is_text=False))
    return parts


def _dump_large(value: Any) -> str:
    """Gives the same text as `json.dumps`, and lets the event loop run meanwhile."""
    return "".join(json.JSONEncoder().iterencode(value))


def _keys(root: bytes, parts: list[PromptPart]) -> list[bytes]:
    keys = [blake3(root).digest(16)]
    for part in parts:
        keys.append(blake3(keys[-1] + f"{len(part.role)}:{part.role}{part.text}".encode()).digest(16))
    return keys


def _shared(ours: PromptPart, theirs: PromptPart | None) -> int:
    return shared_start(ours.text, theirs.text) if theirs and theirs.role == ours.role else 0
