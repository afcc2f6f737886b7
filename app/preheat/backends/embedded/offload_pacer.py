"""Decides when, between steps, the device's thread offloads pages to the lower tiers.

Offloading competes with requests for the interpreter, and an agent's next request often follows at once. So it starts
in a pause, or after a while without one, and then goes on until nothing is left.
"""

import time

from preheat.cache import PagePool

PAUSE_SECONDS = 0.02
"""The engine counts as pausing once it has computed nothing for this long."""

_START_WITHIN_SECONDS = 0.25  # Offloading starts without a pause once a page has waited this long.
_SHARE_OF_A_STEP = 0.05  # It then takes this share of each step's time.
_OVERDUE_SECONDS = 1.0
_OVERDUE_TURN_SECONDS = 0.02  # Overdue pages hold decoding up for this long, or for a step's time if that is longer.


class OffloadPacer:
    """Gives one pool's offload queue its turns."""

    def __init__(self, pool: PagePool) -> None:
        self.is_busy = False
        """This is true from when offloading starts until the queue is empty."""
        self._pool = pool
        self._last_computed = 0.0

    def note_step(self, *, computed: bool) -> None:
        """Decides whether offloading starts now, given whether the step has computed anything."""
        now = time.monotonic()
        queue = self._pool.offload
        if computed:
            self._last_computed = now
        if not queue:
            self.is_busy = False
        elif not self.is_busy:
            self.is_busy = now - self._last_computed > PAUSE_SECONDS or queue.lag > _START_WITHIN_SECONDS

    def offload(self, step_seconds: float) -> bool:
        """Takes a turn, and returns whether any pages moved.

        A turn moves one run of pages, more after a long step, and yet more when pages are overdue.
        """
        queue = self._pool.offload
        moved = False
        if self.is_busy:
            is_overdue = queue.lag > _OVERDUE_SECONDS
            turn_seconds = max(step_seconds, _OVERDUE_TURN_SECONDS) if is_overdue else step_seconds * _SHARE_OF_A_STEP
            deadline = time.monotonic() + turn_seconds
            moved = queue.advance()
            while time.monotonic() < deadline and queue.advance(wait=is_overdue):
                pass
            self.is_busy = bool(queue)
        self._pool.offload_checkpoints()
        return moved
