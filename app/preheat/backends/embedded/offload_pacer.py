"""Decides when, between steps, the device's thread offloads pages and checkpoints to the lower tiers.

Offloading competes with requests for the interpreter, and an agent's next request often follows at once. So it starts
in a pause, or after a while without one, and then goes on until nothing is left.
"""

import time

from preheat.cache import PagePool

PAUSE_SECONDS = 0.02
"""The engine counts as pausing once it has computed nothing for this long."""

_START_WITHIN_SECONDS = 0.25  # Offloading starts without a pause once a page has waited this long.
_SHARE_OF_A_STEP = 0.05  # It then takes this share of each step's time.
_SHARE_OF_A_STEP_IN_FLIGHT = 0.4  # It takes this much while the device has a step to go on with.
_OVERDUE_SECONDS = 1.0
_OVERDUE_TURN_SECONDS = 0.02  # Overdue pages hold decoding up for this long, or for a step's time if that is longer.
_COPY_SECONDS = 0.01  # A turn that is longer than this has the time to wait for a copy.


class OffloadPacer:
    """Gives one pool's offload queues their turns."""

    def __init__(self, pool: PagePool, *, runs_ahead: bool = False) -> None:
        """An engine that `runs_ahead` offloads mostly during its steps, and leaves the moments after them free."""
        self.is_busy = False
        """This is true from when offloading starts until the queues are empty."""
        self._pool = pool
        self._runs_ahead = runs_ahead
        self._last_computed = 0.0
        self._is_needed = False

    def note_step(self, *, computed: bool, is_needed: bool = False) -> None:
        """Decides whether offloading starts now, given whether the step has computed anything.

        It `is_needed` if a prompt waits for the room. Pages then no longer wait for a tier that is behind.
        """
        now = time.monotonic()
        pool = self._pool
        self._is_needed = is_needed
        if computed:
            self._last_computed = now
        if not pool.has_unsaved:
            self.is_busy = False
        elif not self.is_busy:
            is_pausing = now - self._last_computed > PAUSE_SECONDS
            self.is_busy = is_needed or is_pausing or pool.offload_lag > _START_WITHIN_SECONDS

    def offload(self, step_seconds: float, *, device_has_work: bool = False) -> bool:
        """Takes a turn, and returns whether anything moved.

        A turn moves one run of pages and one part of a checkpoint, more after a long step, and yet more for late pages.
        """
        pool = self._pool
        moved = False
        turn_seconds = self._turn_seconds(step_seconds, device_has_work) if self.is_busy else None
        if turn_seconds is not None:
            deadline = time.monotonic() + turn_seconds
            moved = pool.advance_offload(force=self._is_needed)
            wait = turn_seconds > _COPY_SECONDS
            while time.monotonic() < deadline and pool.advance_offload(wait=wait, force=self._is_needed):
                pass
            self.is_busy = pool.has_unsaved
        return moved

    def _turn_seconds(self, step_seconds: float, device_has_work: bool) -> float | None:
        """Returns how long this turn may go on after its first run, or None to skip it."""
        if self._is_needed:
            return _OVERDUE_TURN_SECONDS
        if self._pool.offload.lag > _OVERDUE_SECONDS:
            return max(step_seconds, _OVERDUE_TURN_SECONDS)
        if device_has_work:
            return step_seconds * _SHARE_OF_A_STEP_IN_FLIGHT
        if (
            self._runs_ahead
            and not self._pool.in_use.total()
            and time.monotonic() - self._last_computed < PAUSE_SECONDS
        ):
            return None
        return step_seconds * _SHARE_OF_A_STEP
