"""Estimates how long it takes to compute, save or restore a prefix, from rates that are measured while serving.

On a large GPU, computing a few hundred tokens again is faster than moving a slot's state. So every save and every
restore is weighed against the prefill that it would spare.
"""

from collections.abc import Callable

from preheat.cache import CostModel
from preheat.utils.throughput import Throughput
from preheat.utils.units import MIB

NOISE_SECONDS = 0.03
"""Two estimates that differ by less than this count as equal, and then the cache is used."""

_UNMEASURED_SECONDS_PER_TOKEN = 0.01  # only a slow engine is left unmeasured at start-up
_MIN_MEASURED_TOKENS = 32
_MIN_MEASURED_BYTES = 16 * MIB  # a smaller transfer's time is mostly that of the HTTP calls
# Until saves and restores are measured, they are taken to move so many bytes in so many seconds.
_PRIOR_BYTES = 16 * MIB
_PRIOR_RESTORE_SECONDS = 0.008
_PRIOR_SAVE_SECONDS = 0.010


class Costs:
    """The cost model of one model on one llama-server."""

    def __init__(self, prefill_rate: Throughput, slot_bytes: Callable[[int], int]) -> None:
        """`slot_bytes` gives the size of the state of a slot that holds a given number of tokens."""
        self.cost_model = CostModel(prefill_rate, Throughput(_PRIOR_BYTES, _PRIOR_RESTORE_SECONDS), NOISE_SECONDS)
        self.slot_bytes = slot_bytes
        self._save_rate = Throughput(_PRIOR_BYTES, _PRIOR_SAVE_SECONDS)

    def compute_seconds(self, token_count: int) -> float:
        """Returns the time to prefill so many tokens. A negative count costs nothing."""
        token_count = max(token_count, 0)
        seconds = self.cost_model.compute.seconds_for(token_count)
        return token_count * _UNMEASURED_SECONDS_PER_TOKEN if seconds is None else seconds

    def save_seconds(self, length: int) -> float:
        """Returns the seconds to save a slot of `length` tokens.

        llama-server writes a slot's whole sequence, however little of it is new, and computes nothing meanwhile.
        """
        return self._save_rate.seconds_for(self.slot_bytes(length)) or 0.0

    def restore_seconds(self, length: int) -> float:
        """Returns the time to restore a slot of `length` tokens from the RAM tier."""
        return self.cost_model.upload_seconds(self.slot_bytes(length))

    def is_worth_restoring(self, length: int, gained_tokens: int) -> bool:
        """Says whether restoring `length` tokens is as fast as computing the `gained_tokens` that a slot lacks."""
        if gained_tokens <= 0:
            return False
        return self.restore_seconds(length) <= self.compute_seconds(gained_tokens) + NOISE_SECONDS

    def is_worth_saving(self, length: int, gained_tokens: int) -> bool:
        """Says whether saving `length` tokens is as fast as computing the `gained_tokens` that the cache lacks.

        Unsaved tokens are computed again each time their conversation returns. Their number grows with each turn, so
        a conversation that goes on is saved in the end.
        """
        if gained_tokens <= 0:
            return False
        return self.save_seconds(length) <= self.compute_seconds(gained_tokens) + NOISE_SECONDS

    def record_prefill(self, token_count: int, seconds: float) -> None:
        if token_count >= _MIN_MEASURED_TOKENS:
            self.cost_model.compute.record(token_count, seconds)

    def record_save(self, size: int, seconds: float) -> None:
        if size >= _MIN_MEASURED_BYTES:
            self._save_rate.record(size, seconds)

    def record_restore(self, size: int, seconds: float) -> None:
        if size >= _MIN_MEASURED_BYTES:
            self.cost_model.upload.record(size, seconds)
