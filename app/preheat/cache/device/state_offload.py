"""The `CheckpointQueue` copies a state pool's checkpoints to the lower tiers, a part at a time."""

import time
from collections import deque
from collections.abc import Container, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from math import inf
from typing import NamedTuple

from preheat.cache.context import CacheContext
from preheat.cache.device.offload import MAX_TIER_WAIT_SECONDS, copy_thread
from preheat.cache.device.state_kinds import PARTS_AHEAD, StateKind
from preheat.cache.index.tree import Node
from preheat.cache.tiers.base import AnyTier
from preheat.kv_layout import Rows


@dataclass(eq=False)
class Turn:
    """This stands for one request, whose last checkpoints are there for its conversation's next turn."""

    prompt_length: int


@dataclass(eq=False)
class HeldCheckpoint:
    """This is a state pool's record of one checkpoint that is on the device."""

    position: int
    parts: Sequence[Node]
    blocks: Sequence[int]
    saved_tokens: int
    """It lay this many tokens after the checkpoint before, when it was taken."""
    is_new: bool = False
    """The request that took it is still running, so it cannot be offloaded yet."""
    is_expendable: bool = False
    """No later prompt is expected to need it, so it is among the first of its tenant's to be evicted."""
    turn: Turn | None = None
    """The checkpoint is one of this turn's last, and the next turn has not begun."""

    @property
    def tenant(self) -> str:
        return self.parts[0].namespace.tenant


class _Job(NamedTuple):
    """This is what remains to be done for one queued checkpoint."""

    queued_at: float
    unstarted: deque[Node]
    tiers: Sequence[AnyTier]


class _Copy(NamedTuple):
    """This is one part on its way from the device to the host."""

    checkpoint: HeldCheckpoint
    job: _Job
    part: Node
    page: Future[Rows]


class CheckpointQueue:
    """The queue never makes its caller wait. While a checkpoint is queued, its pool must keep it or `discard` it."""

    def __init__(self, context: CacheContext, tiers: Sequence[AnyTier], kind: StateKind) -> None:
        self._context = context
        self._tiers = tiers
        self._kind = kind
        self._jobs: dict[HeldCheckpoint, _Job] = {}  # The oldest comes first.
        self._copies: deque[_Copy] = deque()
        self._waiting_since: float | None = None

    def __contains__(self, checkpoint: object) -> bool:
        return checkpoint in self._jobs

    def __bool__(self) -> bool:
        return bool(self._jobs or self._copies)

    @property
    def lag(self) -> float:
        """Returns how many seconds the oldest checkpoint has waited."""
        with self._context.lock:
            oldest = next(iter(self._jobs.values()), None)
        return time.monotonic() - oldest.queued_at if oldest else 0.0

    def is_wanted(self, checkpoint: HeldCheckpoint) -> bool:
        """Says whether `add` would find any part to copy."""
        return bool(self._new_job(checkpoint).unstarted)

    def add(self, checkpoint: HeldCheckpoint) -> None:
        """Queues the parts that some tier lacks."""
        job = self._new_job(checkpoint)
        if job.unstarted:
            self._jobs.setdefault(checkpoint, job)

    def discard(self, checkpoint: HeldCheckpoint) -> None:
        """Takes a checkpoint out of the queue. Parts that are being copied will not be written."""
        self._jobs.pop(checkpoint, None)

    def clear(self) -> None:
        """Gives up on every queued checkpoint, as is needed when the device is lost."""
        with self._context.lock:
            self._jobs.clear()
            self._copies.clear()

    def advance(self, unsaved_pages: Container[Node], *, force: bool) -> bool:
        """Starts to copy one more part, and writes the finished ones to the tiers. Returns whether anything moved.

        A tier takes a checkpoint only after the page that it follows, so it waits while that is in `unsaved_pages`.
        With `force`, it does not hold parts back for a tier that is behind, and that tier may then drop them.
        """
        moved = len(self._copies) < PARTS_AHEAD and self._start_part(unsaved_pages)
        while self._copies and self._copies[0].page.done() and (force or not self._should_wait_for_a_tier()):
            self._write_to_tiers(self._copies.popleft())
            moved = True
        return moved

    def _new_job(self, checkpoint: HeldCheckpoint) -> _Job:
        """Returns a job for the parts that some tier lacks. A tier that could never hold them all is given none."""
        size = self._kind.stored_bytes(checkpoint.position)
        quota = self._context.quotas.get(checkpoint.tenant, inf)
        tiers = [tier for tier in self._tiers if size <= min(tier.table.capacity, quota)]
        lacking = deque(part for part in checkpoint.parts if any(tier.lacks(part) for tier in tiers))
        return _Job(time.monotonic(), lacking, tiers)

    def _should_wait_for_a_tier(self) -> bool:
        """Says whether a tier is behind, but has not stalled. A part that it dropped would spoil the checkpoint."""
        if not any(tier.is_queue_half_full for tier in self._tiers):
            self._waiting_since = None
            return False
        self._waiting_since = self._waiting_since or time.monotonic()
        return time.monotonic() - self._waiting_since < MAX_TIER_WAIT_SECONDS

    def _start_part(self, unsaved_pages: Container[Node]) -> bool:
        """Starts to copy the next part of the oldest checkpoint that is ready. Returns whether any was."""
        with self._context.lock:
            for checkpoint, job in self._jobs.items():  # noqa: B007
                if job.unstarted and job.unstarted[0].parent not in unsaved_pages:
                    break
            else:
                return False
            part = job.unstarted.popleft()
            if not any(tier.wants(part) for tier in job.tiers):
                self._end_if_done(checkpoint, job)
                return True
        # Another thread may free the blocks now, but only this one could fill them again.
        pending_part = self._kind.read_part(checkpoint.blocks, part.tokens)
        self._copies.append(_Copy(checkpoint, job, part, copy_thread.submit(pending_part)))
        return True

    def _write_to_tiers(self, copy: _Copy) -> None:
        """Writes a finished copy, unless its checkpoint was discarded meanwhile."""
        page = copy.page.result()
        with self._context.lock:
            if self._jobs.get(copy.checkpoint) is not copy.job:
                return
            for tier in copy.job.tiers:
                tier.write([copy.part], [page], self._kind.layout_of(copy.part.tokens))
                if copy.checkpoint.is_expendable:
                    tier.table.mark_expendable([copy.part])
            self._end_if_done(copy.checkpoint, copy.job)

    def _end_if_done(self, checkpoint: HeldCheckpoint, job: _Job) -> None:
        if not job.unstarted and not any(copy.job is job for copy in self._copies):
            del self._jobs[checkpoint]
