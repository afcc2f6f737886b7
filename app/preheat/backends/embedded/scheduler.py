"""Decides which sequences hold pages, and so can compute in a step.

A sequence waits in its tenant's queue until it is admitted. It then holds either a `PendingLoad`, while its prefix
comes up from a lower tier, or a `Lease`, with which it can compute. When pages or blocks run out, a sequence is
preempted, and goes back to its queue.
"""

import time
from collections import Counter, deque
from collections.abc import Iterator

from preheat.backends.embedded.checkpointer import Checkpointer
from preheat.backends.embedded.chunking import MIN_CHUNK_TOKENS, Chunker, Schedule
from preheat.backends.embedded.sequence import EngineSequence
from preheat.backends.scheduling import Prefill, TenantTurns
from preheat.cache import Exchange, Lease, PagePool, PendingLoad, PrefixCache
from preheat.kv_layout import PAGE_SIZE, pages_for

_MAX_OFFLOAD_WAIT_SECONDS = 5.0


class Scheduler:
    """Shares one model's pages and steps out fairly between tenants."""

    def __init__(self, cache: PrefixCache, pool: PagePool, max_batch_tokens: int, max_sequences: int) -> None:
        self.pool = pool
        self.running: dict[EngineSequence, Lease | PendingLoad] = {}
        """These sequences hold pages. The oldest comes first."""
        self.chunker = Chunker(max_batch_tokens)
        self.checkpointer = Checkpointer(pool.state_pool.kind, max_batch_tokens) if pool.state_pool else None
        self.preemptions = 0
        self.needs_offload = False
        """This is true if this step has left a sequence waiting until more has been offloaded."""
        self.is_recurrent = pool.state_pool is not None and not pool.state_pool.kind.can_rewind
        """This is true if steps overwrite some of the model's state, so that none can be undone or repeated."""
        self._cache = cache
        self._max_sequences = max_sequences
        if pool.state_pool and self.is_recurrent:  # Each running sequence holds one state.
            self._max_sequences = min(max_sequences, pool.state_pool.kind.max_running_blocks)
        self._waits_for_flight = False  # If true, a preemption waits for the step in flight, and none may follow that.
        self._room_owner: EngineSequence | None = None  # It has preempted others, and waits for their offload.
        self._waiting: dict[str, deque[EngineSequence]] = {}  # by tenant; no queue is empty
        self._exchanges: dict[EngineSequence, Exchange] = {}
        self._turns = TenantTurns()

    def __iter__(self) -> Iterator[EngineSequence]:
        """Iterates over a copy of the running and waiting sequences, so that the caller may remove some."""
        sequences = list(self.running)
        for queue in self._waiting.values():
            sequences += queue
        return iter(sequences)

    @property
    def leases(self) -> dict[EngineSequence, Lease]:
        """These are the running sequences that can compute, since they wait for no lower tier."""
        return {sequence: hold for sequence, hold in self.running.items() if isinstance(hold, Lease)}

    def followers_to_start(self) -> list[EngineSequence]:
        """Returns the waiting sequences whose leader has computed their prefix since the latest `admit`."""
        waiting = [sequence for queue in self._waiting.values() for sequence in queue]
        return [each for each in waiting if each.leader and each.leader[0].computed >= each.leader[1]]

    def add(self, sequence: EngineSequence) -> None:
        self._exchanges[sequence] = self._cache.open_exchange(sequence.namespace, sequence.tokens)
        self._queue_of(sequence).append(sequence)

    def remove(self, sequence: EngineSequence, *, used: bool = True, checkpoint: bool = True) -> None:
        """Forgets a sequence. The KV that it has computed stays cached.

        `used` goes to the lease's `release`. Pass `checkpoint=False` after a failed step, which may have left the
        recurrent state half advanced.
        """
        exchange = self._exchanges.pop(sequence)
        sequence.land()
        hold = self.running.get(sequence)
        if hold is None:
            self._stop_waiting(sequence)
            return
        try:
            if isinstance(hold, Lease):
                hold.commit(sequence.tokens, sequence.computed)
                if checkpoint and self.checkpointer:
                    self.checkpointer.stop(sequence, hold, has_ended=used)
        finally:
            del self.running[sequence]
            hold.release(used=used, exchange=exchange)

    def preempt(self, victim: EngineSequence) -> None:
        """Puts a running sequence first in its queue. It later resumes from whichever of its pages are still cached."""
        exchange = self._exchanges[victim]
        self.remove(victim, used=False)
        self._exchanges[victim] = exchange
        self._queue_of(victim).appendleft(victim)
        self.preemptions += 1

    def admit(self) -> None:
        """Starts waiting sequences. Tenants take turns, and the one with the fewest running sequences goes first.

        A sequence may overtake one that does not fit if it is at most half as long. It gives its room back when that
        one's wait is over.
        """
        self.needs_offload = False
        self._waits_for_flight = False
        if not self._waiting:
            return
        for follower in self.followers_to_start():
            follower.leader = None
        reserved = 0  # pages, for the sequences that wait for offloading
        running_by_tenant = Counter(sequence.tenant for sequence in self.running)
        if not self._start_room_owner(running_by_tenant):
            return
        untried = {tenant: deque(queue) for tenant, queue in self._waiting.items()}
        blocked: list[EngineSequence] = []  # These did not fit, and each is at most half as long as the one before.
        while untried:
            tenant = self._turns.next_tenant(untried, running_by_tenant)
            sequence = untried[tenant].popleft()
            if not untried[tenant]:
                del untried[tenant]
            too_long_to_overtake = bool(blocked) and 2 * len(sequence.tokens) > len(blocked[-1].tokens)
            if too_long_to_overtake or self._waits_for_leader(sequence):
                continue
            pages = pages_for(len(sequence.tokens))
            if reserved and pages + reserved > self.pool.store.pages - self.pool.in_use.total():
                continue
            if self._waits_for_offload(sequence):
                reserved += pages
                continue
            if self._start_by_making_room(sequence, running_by_tenant):
                running_by_tenant[tenant] += 1
                self._turns.record_turn(tenant)
                for overtaken in blocked:
                    overtaken.overtakers.add(sequence)
            elif self._room_owner or len(self.running) == self._max_sequences:
                return
            else:
                blocked.append(sequence)

    def advance_loads(self) -> bool:
        """Brings some more pages up for each sequence that is loading. Returns whether any made progress."""
        progressed = False
        for sequence, pending in list(self.running.items()):
            if not isinstance(pending, PendingLoad):
                continue
            progressed |= pending.advance()
            if pending.has_ended:
                # The pages are on the device now, so a new look-up finds them and gives a lease.
                progressed = True
                sequence.loaded_tokens += pending.loaded
                pending.release(used=False)
                del self.running[sequence]
                if not self._acquire_pages(sequence, load=pending.may_retry):
                    self._collect_offload_request()
                    self._queue_of(sequence).appendleft(sequence)
        return progressed

    def schedule(self, stalled_seconds: float) -> Schedule:
        """Returns the next step's work: one token for each decoding sequence, and a chunk of prefill.

        Decoding has been stalled for `stalled_seconds` already, for example while room was made for a long prompt.
        """
        self._grow_leases()
        if self._waits_for_flight:
            return {}
        leases = self.leases
        schedule = self.chunker.schedule(leases, stalled_seconds)
        if self.pool.state_pool and not self.is_recurrent:
            schedule = _within_window_pages(schedule, leases)
            self._collect_offload_request()
        return schedule

    def record_step(self, schedule: Schedule, seconds: float) -> None:
        """Learns the speed of prefill from a step's duration. Call it before the sequences' `computed` moves on."""
        if max(schedule.values()) >= MIN_CHUNK_TOKENS:
            self.pool.cost_model.compute.record(sum(schedule.values()), seconds)
            self.chunker.record_step(schedule, seconds)

    def _grow_leases(self) -> None:
        """Gives every running sequence pages for all its tokens, preempting the tenant that holds the most."""
        for sequence in list(self.running):
            # The sequence may itself be preempted, here or for an earlier one.
            while sequence in self.running and (in_use := self._grow(sequence)):
                [(largest_tenant, _)] = in_use.most_common(1)
                if not self._try_to_preempt(self._newest_of(largest_tenant)):
                    return

    def _grow(self, sequence: EngineSequence) -> Counter[str] | None:
        """Makes room for a sequence's next token. If a pool has none, it returns what each tenant holds of it."""
        hold = self.running[sequence]
        if not hold.grow(sequence.length):
            return self.pool.in_use
        state_pool = self.pool.state_pool
        if state_pool and isinstance(hold, Lease) and hold.state:
            return None if hold.state.grow(sequence.computed, sequence.length) else state_pool.blocks.in_use
        return None

    def _collect_offload_request(self) -> bool:
        """Sets `needs_offload`, and returns True, if the state pool has just refused blocks that offloading frees."""
        state_pool = self.pool.state_pool
        if not (state_pool and state_pool.needs_offload):
            return False
        state_pool.needs_offload = False
        self.needs_offload = True
        return True

    def _waits_for_leader(self, sequence: EngineSequence) -> bool:
        """Returns whether a sequence should wait, since a running one is computing a prefix that they share."""
        if sequence.unfinished_scores:
            return False
        if sequence.leader:
            leader, shared = sequence.leader
            if leader in self.running and leader.computed < shared:
                return True
        sequence.leader = None
        candidates = self._possible_leaders(sequence)
        if not candidates:
            return False
        leader, shared = max(candidates.items(), key=lambda candidate: candidate[1])
        saved_tokens = shared - self._cache.resumable(self.pool, sequence.namespace, sequence.tokens)
        is_exact_repeat = saved_tokens > 0 and shared == len(sequence.tokens)
        if saved_tokens < PAGE_SIZE and not is_exact_repeat:
            return False  # A few tokens are cheaper to compute again than to wait a step for.
        sequence.leader = (leader, shared)
        leader.checkpoints.positions.add(shared)
        return True

    def _waits_for_offload(self, sequence: EngineSequence) -> bool:
        """Returns whether a prompt should wait, since its room is in pages that have yet to be offloaded.

        Evicting those would offload them all at once, which for a long prompt stalls decoding for up to seconds.
        """
        pool = self.pool
        unused = pool.store.pages - pool.in_use.total()
        ready = unused - len(pool.offload.queued) - len(self.running)  # Each running sequence may need another page.
        needed = pages_for(len(sequence.tokens))
        is_decoding = any(len(other.tokens) > other.prompt_length for other in self.running)
        if needed <= ready or not pool.offload.queued or not is_decoding:
            return False
        if not sequence.unfinished_scores:
            needed -= self._cache.resumable(pool, sequence.namespace, sequence.tokens) // PAGE_SIZE
        if needed <= max(ready, pool.layout.run_pages) or needed > unused:
            return False
        sequence.wanted_room_at = sequence.wanted_room_at or time.monotonic()
        waits = time.monotonic() - sequence.wanted_room_at < _MAX_OFFLOAD_WAIT_SECONDS
        self.needs_offload |= waits
        return waits

    def _possible_leaders(self, sequence: EngineSequence) -> dict[EngineSequence, int]:
        """Finds the namespace's sequences that are still prefilling a shared prefix, each with that prefix's length."""
        leaders = {}
        for other in self.running:
            if other.computed < other.prompt_length:
                prefill = Prefill(other.namespace, other.tokens, other.write_options.max_cached_tokens)
                shared = prefill.reusable_by(sequence.namespace, sequence.tokens)
                # Recurrent state can become a checkpoint only at the end of a step that is yet to be submitted.
                if shared > (other.submitted if self.is_recurrent else other.computed):
                    leaders[other] = shared
        return leaders

    def _start_room_owner(self, running_by_tenant: Counter[str]) -> bool:
        """Starts the sequence for which others were preempted, if there is one. Returns False while it has to wait.

        No other may start meanwhile. The preempted ones would take the room back, only to be preempted again.
        """
        owner = self._room_owner
        if owner is None:
            return True
        if self._start(owner):
            running_by_tenant[owner.tenant] += 1
            self._turns.record_turn(owner.tenant)
        elif self._collect_offload_request():
            return False
        self._room_owner = None
        return True

    def _start_by_making_room(self, sequence: EngineSequence, running_by_tenant: Counter[str]) -> bool:
        """Starts a sequence, preempting others where that is fair. It takes those off `running_by_tenant`."""
        sequence.waiting_for.intersection_update(self.running)
        sequence.overtakers.intersection_update(self.running)
        has_preempted = False
        while not self._start(sequence):
            if self._collect_offload_request():
                if has_preempted:
                    self._room_owner = sequence
                return False
            victim = self._victim_for(sequence, running_by_tenant)
            if victim is None:
                sequence.waiting_for = sequence.waiting_for or set(self.running)
                return False
            if not self._try_to_preempt(victim):
                return False
            has_preempted = True
            running_by_tenant[victim.tenant] -= 1
        return True

    def _victim_for(self, sequence: EngineSequence, running_by_tenant: Counter[str]) -> EngineSequence | None:
        """Returns a running sequence that may fairly be preempted for a waiting one, if there is any."""
        [(busiest_tenant, most_running)] = running_by_tenant.most_common(1)
        # With a lead of two, the busiest tenant can give a sequence up and still not be behind.
        if most_running >= running_by_tenant[sequence.tenant] + 2:
            return self._newest_of(busiest_tenant)
        if sequence.waiting_for:
            return None
        return next((other for other in reversed(self.running) if other in sequence.overtakers), None)

    def _start(self, sequence: EngineSequence) -> bool:
        """Moves a sequence from waiting to running, and returns True, if there is room for it."""
        if len(self.running) == self._max_sequences or not self._acquire_pages(sequence, load=True):
            return False
        self._stop_waiting(sequence)
        sequence.wanted_room_at = None
        sequence.waiting_for.clear()
        sequence.overtakers.clear()
        return True

    def _acquire_pages(self, sequence: EngineSequence, *, load: bool) -> bool:
        """Asks the cache for the sequence's longest prefix and room for the rest. Returns whether there was room."""
        scores = sequence.unfinished_scores
        hold = self._cache.acquire(
            self.pool,
            sequence.namespace,
            sequence.tokens,
            sequence.write_options,
            load=load,
            max_reused=scores.position if scores else None,
        )
        if hold is None:
            return False
        self.running[sequence] = hold
        sequence.computed = hold.cached
        if isinstance(hold, Lease):
            sequence.count_hits(hold)
            if self.checkpointer:
                self.checkpointer.start(sequence, hold)
        return True

    def _queue_of(self, sequence: EngineSequence) -> deque[EngineSequence]:
        """Returns the queue of the sequence's tenant, for the caller to put the sequence in."""
        return self._waiting.setdefault(sequence.tenant, deque())

    def _stop_waiting(self, sequence: EngineSequence) -> None:
        if sequence is self._room_owner:
            self._room_owner = None
        self._waiting[sequence.tenant].remove(sequence)
        if not self._waiting[sequence.tenant]:
            del self._waiting[sequence.tenant]

    def _newest_of(self, tenant: str) -> EngineSequence:
        return next(sequence for sequence in reversed(self.running) if sequence.tenant == tenant)

    def _try_to_preempt(self, victim: EngineSequence) -> bool:
        """Preempts a sequence and returns True, unless the step in flight must be finished first.

        That step takes recurrent state past the sequence's last known token. Without the token that it samples, the
        sequence could not resume from that state, and would compute its whole reply again.
        """
        if self.is_recurrent and victim.logit_row is not None:
            self._waits_for_flight = True
            return False
        self.preempt(victim)
        return True


def _within_window_pages(schedule: Schedule, leases: dict[EngineSequence, Lease]) -> Schedule:
    """Gets the pages of sliding layers that each chunk needs, and shortens a chunk for which there are too few.

    A sequence whose last chunk is in flight sits out instead, since its window will slide once that has landed.
    """
    fitted = {}
    for sequence, tokens in schedule.items():
        state = leases[sequence].state
        assert state
        fitting = state.reach(sequence.computed, sequence.submitted + tokens) - sequence.submitted
        if fitting == tokens or not sequence.in_flight:
            fitted[sequence] = fitting
    return fitted
