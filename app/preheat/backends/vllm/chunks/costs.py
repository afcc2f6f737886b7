"""`Costs` weighs loading a prefix into vLLM against computing it, from the speed of prefill that vLLM has shown."""

import logging
import random
from collections.abc import Awaitable, Callable

from preheat.backends.vllm.chunks.prefill_speed import PrefillSpeed
from preheat.backends.vllm.plugin.layout import ChunkLayout
from preheat.cache import CostModel
from preheat.utils.throughput import Throughput

logger = logging.getLogger(__name__)

# These three are fitted to loads into vLLM on an H200, whose host was a slow one.
_ROUND_TRIP_SECONDS = 0.02
"""However small it is, a load takes several of vLLM's steps: to ask, to fill the region, to empty it, and to go on."""
_BUS_BYTES_PER_SECOND = 35e9
"""Once a load is in the region, it goes to the GPU at about this rate."""
_SECONDS_PER_CHUNK = 70e-6
"""The scheduler, the worker and the session spend about this long on each chunk that is loaded."""
_MAX_LOAD_SECONDS = 60

_FIRST_PROBE_TOKENS = 64
_MAX_PROBE_TOKENS = 65536
_PROBE_FACTOR = 4
_PROBE_TOKEN_IDS = range(32, 128)
_LAST_PROBE_SECONDS = 0.25
"""The probe before one of this length is still long enough to tell. A shorter one's time is mostly fixed."""


class Costs:
    """These are the costs of one model on one vLLM. Any thread may read them."""

    def __init__(self) -> None:
        self._prefill = PrefillSpeed()
        self._min_measured_tokens: int | None = None
        """Shorter prefills would make vLLM look slower than it is. It is None until the end of a calibration."""

    def model_for(self, layout: ChunkLayout, start: int, end: int) -> CostModel:
        """Returns the costs of the tokens between two positions of a prompt."""
        token_seconds = self._prefill.token_seconds(start, end)
        compute = Throughput() if token_seconds is None else Throughput(1, token_seconds)
        chunk_bytes = max(group.stored_bytes for group in layout.groups)
        upload = Throughput(chunk_bytes, chunk_bytes / _BUS_BYTES_PER_SECOND + _SECONDS_PER_CHUNK)
        return CostModel(compute, upload)

    @property
    def round_trip_tokens(self) -> int:
        """Returns about how many tokens vLLM computes in the time that even the smallest load takes."""
        token_seconds = self._prefill.token_seconds(0, self._min_measured_tokens or 0)
        return int(_ROUND_TRIP_SECONDS / token_seconds) if token_seconds else 0

    def load_seconds(self, start: int, end: int) -> float:
        """Returns how long vLLM is to wait for a load. preheat gives a slow one up sooner, unless it has stalled."""
        token_seconds = self._prefill.token_seconds(start, end)
        if token_seconds is None:
            return _MAX_LOAD_SECONDS
        return min(2 + 4 * (end - start) * token_seconds, _MAX_LOAD_SECONDS)

    def record_prefill(self, start: int, end: int, seconds: float) -> None:
        if self._min_measured_tokens and end - start >= self._min_measured_tokens:
            self._prefill.record(start, end, seconds)

    async def calibrate(self, time_prefill: Callable[[list[int]], Awaitable[float | None]], max_tokens: int) -> None:
        """Times ever longer prompts and keeps the last two, so that even the first request is weighed."""
        self._min_measured_tokens = None
        timings: dict[int, float] = {}
        for tokens in _probe_lengths(min(max_tokens, _MAX_PROBE_TOKENS)):
            # The first prompt of each size may compile kernels.
            attempts = [await time_prefill(random.choices(_PROBE_TOKEN_IDS, k=tokens)) for _ in range(2)]
            seconds = min(filter(None, attempts), default=None)
            if seconds is None:
                break
            timings[tokens] = seconds
            if seconds >= _LAST_PROBE_SECONDS:
                break
        lengths = list(timings)[-2:]
        for length in lengths:
            self._prefill.record(0, length, timings[length])
            logger.debug("vLLM computes a prompt of %d tokens in %.0f ms", length, timings[length] * 1000)
        self._min_measured_tokens = min(lengths, default=_FIRST_PROBE_TOKENS)
        if not timings:
            logger.warning("vLLM's prefill could not be timed, so for now whatever is cached is loaded")


def _probe_lengths(longest: int) -> list[int]:
    """Returns lengths that rise by a constant factor up to the longest."""
    lengths = [longest]
    while lengths[0] >= _PROBE_FACTOR * _FIRST_PROBE_TOKENS:
        lengths.insert(0, lengths[0] // _PROBE_FACTOR)
    return lengths
