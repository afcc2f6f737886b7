"""`Costs` weighs loading a prefix into vLLM against computing it, from the speed of prefill that vLLM has shown."""

import logging
import random
from collections.abc import Awaitable, Callable

from preheat.backends.vllm.plugin.layout import ChunkLayout
from preheat.cache import CostModel
from preheat.utils.throughput import MedianThroughput, Throughput

logger = logging.getLogger(__name__)

_ROUND_TRIP_SECONDS = 0.01
"""However small it is, a load takes a few of vLLM's idle steps: to ask, to fill the region, and to empty it."""
_COPY_BYTES_PER_SECOND = 16e9
"""A load's bytes go to the region, on several threads, and then over the bus to the GPU, at about this rate in all."""
_SECONDS_PER_CHUNK = 50e-6
"""The scheduler and the session spend about this long on each chunk that is loaded."""
_MAX_LOAD_SECONDS = 60

_FIRST_PROBE_TOKENS = 64
_MAX_PROBE_TOKENS = 8192
_PROBE_TOKEN_IDS = range(32, 128)
_TELLING_SECONDS = 0.05
"""A shorter prefill's time is mostly fixed, and would make vLLM look slower than it is."""


class Costs:
    """These are the costs of one model on one vLLM. Any thread may call them."""

    def __init__(self) -> None:
        self._prefill = MedianThroughput()
        self._min_measured_tokens = _MAX_PROBE_TOKENS

    def model_for(self, layout: ChunkLayout) -> CostModel:
        chunk_bytes = max(group.stored_bytes for group in layout.groups)
        upload = Throughput(chunk_bytes, chunk_bytes / _COPY_BYTES_PER_SECOND + _SECONDS_PER_CHUNK)
        return CostModel(self._prefill, upload)

    @property
    def round_trip_tokens(self) -> int:
        """Returns how many tokens vLLM computes in the time that even the smallest load takes."""
        seconds_per_token = self._prefill.seconds_for(1)
        return int(_ROUND_TRIP_SECONDS / seconds_per_token) if seconds_per_token else 0

    def load_seconds(self, tokens: int) -> float:
        """Returns how long vLLM is to wait for a load. preheat gives a slow one up sooner, unless it has stalled."""
        computing_seconds = self._prefill.seconds_for(tokens)
        return _MAX_LOAD_SECONDS if computing_seconds is None else min(2 + 4 * computing_seconds, _MAX_LOAD_SECONDS)

    def record_prefill(self, tokens: int, seconds: float) -> None:
        if tokens >= self._min_measured_tokens:
            self._prefill.record(tokens, seconds)

    async def calibrate(self, time_prefill: Callable[[list[int]], Awaitable[float | None]], max_tokens: int) -> None:
        """Times ever longer prompts until one is long enough to tell, so that even the first request is weighed."""
        max_tokens = min(max_tokens, _MAX_PROBE_TOKENS)
        self._min_measured_tokens = _MAX_PROBE_TOKENS + 1
        tokens = min(_FIRST_PROBE_TOKENS, max_tokens)
        while True:
            # The first prompt of each size may compile kernels.
            timings = [await time_prefill(random.choices(_PROBE_TOKEN_IDS, k=tokens)) for _ in range(2)]
            seconds = min(filter(None, timings), default=None)
            if seconds is None or seconds >= _TELLING_SECONDS or tokens == max_tokens:
                break
            tokens = min(4 * tokens, max_tokens)
        self._min_measured_tokens = tokens
        if seconds is None:
            logger.warning("vLLM's prefill could not be timed, so for now whatever is cached is loaded")
        else:
            self.record_prefill(tokens, seconds)
            logger.debug("vLLM computes %d tokens of a prompt each second", tokens / seconds)
