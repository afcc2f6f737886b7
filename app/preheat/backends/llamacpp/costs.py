"""The cost model: the seconds that it takes to compute, save or restore a prefix, by rates measured while running."""

from collections.abc import Callable

from preheat.cache import CostModel
from preheat.utils.throughput import Throughput
from preheat.utils.units import MIB

NOISE = 0.03
"""The estimates cannot tell so many seconds apart. Within them, the cache is used."""

_UNMEASURED_TOKEN_SECONDS = 0.01  # an engine is measured at start-up unless it is slow
_FEWEST_MEASURED_TOKENS = 32
_FEWEST_MEASURED_BYTES = 16 * MIB  # a smaller transfer's time is mostly that of the calls


class Costs:
    def __init__(self, compute: Throughput, slot_bytes: Callable[[int], int]) -> None:
        """`slot_bytes` gives the size of a slot that holds so many tokens."""
        self.cost_model = CostModel(compute, Throughput(16 * MIB, 0.008), NOISE)
        self.slot_bytes = slot_bytes
        self._saving = Throughput(16 * MIB, 0.010)

    def compute(self, tokens: int) -> float:
        seconds = self.cost_model.compute.seconds_for(max(tokens, 0))
        return max(tokens, 0) * _UNMEASURED_TOKEN_SECONDS if seconds is None else seconds

    def save(self, length: int) -> float:
        """llama-server writes a slot's whole sequence, however little of it is new, and computes nothing meanwhile."""
        return self._saving.seconds_for(self.slot_bytes(length)) or 0.0

    def restore(self, length: int) -> float:
        return self.cost_model.upload_seconds(self.slot_bytes(length))

    def repays_a_restore(self, length: int, gain: int) -> bool:
        return gain > 0 and self.restore(length) <= self.compute(gain) + NOISE

    def repays_a_save(self, length: int, gain: int) -> bool:
        """Tokens that are left unsaved are computed again at each return, so their cost grows until it passes this."""
        return gain > 0 and self.save(length) <= self.compute(gain) + NOISE

    def record_prefill(self, tokens: int, seconds: float) -> None:
        if tokens >= _FEWEST_MEASURED_TOKENS:
            self.cost_model.compute.record(tokens, seconds)

    def record_save(self, size: int, seconds: float) -> None:
        if size >= _FEWEST_MEASURED_BYTES:
            self._saving.record(size, seconds)

    def record_restore(self, size: int, seconds: float) -> None:
        if size >= _FEWEST_MEASURED_BYTES:
            self.cost_model.upload.record(size, seconds)
