"""Decides when, between steps, the device's thread copies pages out for the lower tiers.

Saving competes with requests for the interpreter, and an agent's next request often follows at once. So it starts in a
pause, or after a while without one, and then goes on until nothing is left.
"""

import time

from preheat.cache import PagePool

# In seconds.
PAUSE = 0.02
_START_WITHIN = 0.25
_OVERDUE = 1.0
_OVERDUE_TURN = 0.02  # for which streams then wait, unless their steps take longer

_SHARE_OF_A_STEP = 0.05


class OffloadPacer:
    def __init__(self, pool: PagePool) -> None:
        self.is_busy = False
        """Whether it has pages to copy now."""
        self._pool = pool
        self._last_computed = 0.0

    def note_step(self, *, computed: bool) -> None:
        now, offload = time.monotonic(), self._pool.offload
        if computed:
            self._last_computed = now
        self.is_busy = bool(offload) and (
            self.is_busy or now - self._last_computed > PAUSE or offload.lag > _START_WITHIN
        )

    def save(self, step_seconds: float) -> bool:
        """One run of pages, more after a long step, and yet more when they are overdue. Returns whether any moved."""
        offload, moved = self._pool.offload, False
        if self.is_busy:
            is_overdue = offload.lag > _OVERDUE
            seconds = max(step_seconds, _OVERDUE_TURN) if is_overdue else step_seconds * _SHARE_OF_A_STEP
            deadline = time.monotonic() + seconds
            moved = offload.advance()
            while time.monotonic() < deadline and offload.advance(wait=is_overdue):
                pass
            self.is_busy = bool(offload)
        if (state_pool := self._pool.state_pool) and state_pool.offload:
            state_pool.save(offload)
        return moved
