"""Logs how far a model's weights have loaded, if that takes a while."""

import logging
import time

from preheat.utils.units import format_size

logger = logging.getLogger(__name__)

_INTERVAL_SECONDS = 5.0


class Progress:
    """Counts the bytes of a checkpoint that have been loaded, and logs a line every few seconds."""

    def __init__(self, model_name: str, total_bytes: int) -> None:
        self._model_name = model_name
        self._total_bytes = total_bytes
        self._loaded_bytes = 0
        self._logged_at = time.monotonic()

    def advance(self, byte_count: int) -> None:
        self._loaded_bytes = min(self._loaded_bytes + byte_count, self._total_bytes)
        if time.monotonic() - self._logged_at >= _INTERVAL_SECONDS:
            self._logged_at = time.monotonic()
            percent = 100 * self._loaded_bytes // self._total_bytes
            logger.info("Loading %s: %d%% of %s", self._model_name, percent, format_size(self._total_bytes))
