"""Decides how many tokens each sequence computes in a step.

Each step has one token of every decoding sequence, and as much prefill as does not stall those (chunked prefill).
"""

import time
from collections import Counter
from collections.abc import Iterable

from preheat.backends.embedded.sequence import EngineSequence
from preheat.utils.throughput import Throughput

Schedule = dict[EngineSequence, int]
"""Each of these sequences computes so many tokens in one step."""

MIN_CHUNK_TOKENS = 64
"""A smaller chunk is inefficient, and tells little about the speed of prefill."""

# Prefill aims to stall decoding sequences for at most this long in a step. A GPU at idle clocks takes far longer.
_MAX_STALL_SECONDS = 0.03
_HEAVY_CONTEXT_TOKENS = 8192  # At this context, a token's attention costs about as much as the rest of its work.
# A scored token also takes the head and a softmax, so a tenant that scores gets few tokens in a step.
_MAX_SCORED_TOKENS = 256
_MIN_SHRUNK_TOKENS = 16
_SHRUNK_SECONDS = 60.0


class Chunker:
    """Sizes each step's prefill from the measured speed, and shares it out fairly between tenants."""

    def __init__(self, max_batch_tokens: int) -> None:
        self._max_batch_tokens = max_batch_tokens
        self._prefill_speed = Throughput()  # in tokens, each weighted by `_token_cost`
        self._shrunk_prefill = 0
        self._shrunk_until = 0.0

    def schedule(self, sequences: Iterable[EngineSequence], stalled_seconds: float) -> Schedule:
        """Returns the next step's work for sequences that have their pages, and come with the oldest first."""
        decodes: Schedule = {}
        prefills: dict[str, list[EngineSequence]] = {}  # by tenant
        for sequence in sequences:
            remaining = sequence.remaining
            if remaining == 1:
                decodes[sequence] = 1
            elif remaining > 1:
                prefills.setdefault(sequence.tenant, []).append(sequence)
        if not prefills:
            return decodes

        budget = self._max_batch_tokens - len(decodes)
        if time.monotonic() < self._shrunk_until:
            budget = min(budget, self._shrunk_prefill)
        if decodes:
            rows = self._rows_within(_MAX_STALL_SECONDS - stalled_seconds, prefills)
            budget = min(budget, max(rows - len(decodes), min(MIN_CHUNK_TOKENS, self._max_batch_tokens // 4)))
        max_scored = MIN_CHUNK_TOKENS if decodes else _MAX_SCORED_TOKENS
        return decodes | _share_between_tenants(list(prefills.values()), budget, max_scored)

    def record_step(self, schedule: Schedule, seconds: float) -> None:
        """Learns from the duration of a step that had a chunk of prefill."""
        work = sum(tokens * _token_cost(sequence) for sequence, tokens in schedule.items())
        self._prefill_speed.record(work, seconds)

    def shrink_steps(self, schedule: Schedule) -> bool:
        """Halves prefill for a while, since the device had no memory for this step. Returns whether it could."""
        prefill = sum(tokens for tokens in schedule.values() if tokens > 1)
        if prefill <= _MIN_SHRUNK_TOKENS:
            self._shrunk_until = 0.0  # It was not the prefill that took the memory.
            return False
        self._shrunk_prefill = max(prefill // 2, _MIN_SHRUNK_TOKENS)
        self._shrunk_until = time.monotonic() + _SHRUNK_SECONDS
        return True

    def _rows_within(self, seconds: float, prefills: dict[str, list[EngineSequence]]) -> int:
        """Returns how many rows a step with these prefills computes in about so long, in whole tiles of a GPU.

        An estimate can be far too low, so beyond a quarter of a batch only half of the time is planned for.
        """
        highest_cost = max(_token_cost(sequence) for sequences in prefills.values() for sequence in sequences)
        seconds_per_token = self._prefill_speed.seconds_for(highest_cost)
        rows = int(seconds / seconds_per_token) if seconds_per_token else 0
        rows = min(rows, max(self._max_batch_tokens // 4, rows // 2))
        return rows - rows % (MIN_CHUNK_TOKENS if rows < 4 * MIN_CHUNK_TOKENS else 2 * MIN_CHUNK_TOKENS)


def _token_cost(sequence: EngineSequence) -> float:
    """Estimates the work of a sequence's next token, where a token with no context costs 1."""
    return 1 + sequence.computed / _HEAVY_CONTEXT_TOKENS


def _share_between_tenants(prefills: list[list[EngineSequence]], budget: int, max_scored: int) -> Schedule:
    """Shares a budget of tokens evenly between the tenants' lists of sequences.

    Tenants that need less go first, so that what they leave over goes to the others.
    """

    def need(sequences: list[EngineSequence]) -> int:
        remaining = sum(sequence.remaining for sequence in sequences)
        return min(remaining, max_scored) if any(sequence.unfinished_scores for sequence in sequences) else remaining

    schedule: Schedule = {}
    by_need = sorted(prefills, key=need)
    for tenants_served, sequences in enumerate(by_need):
        share = min(budget // (len(by_need) - tenants_served), need(sequences))
        for sequence, tokens in _share_within_tenant(sequences, share).items():
            schedule[sequence] = sequence.limit_to_next_checkpoint(tokens)
            budget -= schedule[sequence]
    return schedule


def _share_within_tenant(sequences: list[EngineSequence], budget: int) -> Schedule:
    """Shares out one tenant's tokens. Short prompts go first, but the oldest always gets half, and so ends in time."""
    oldest = sequences[0]
    chunks = Counter({oldest: min(oldest.remaining, (budget + 1) // 2)})
    short = [sequence for sequence in sequences if sequence.remaining <= budget]
    short.sort(key=lambda sequence: sequence.remaining)
    for sequence in [*short, *sequences]:
        chunks[sequence] += min(sequence.remaining - chunks[sequence], budget - chunks.total())
    return {sequence: tokens for sequence, tokens in chunks.items() if tokens > 0}
