"""Decides which sequences hold pages, and how many tokens each computes in a step."""

from collections import Counter, deque
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import count

from preheat.backends.embedded.sequence import EngineSequence
from preheat.cache import Lease, PagePool, PendingLoad, PrefixCache
from preheat.devices.base import AnyStore
from preheat.identity import Namespace
from preheat.kv_layout import PAGE_SIZE
from preheat.utils.throughput import Throughput
from preheat.utils.tokens import common_prefix

_STALL = 0.03  # seconds of prefill in a step that has streams waiting; a GPU at idle clocks takes far longer
_LEAST_CHUNK = 64  # a smaller one is inefficient, and tells little of the speed of prefill
_HEAVY_CONTEXT = 8192  # tokens, at which a row's attention costs about as much as the rest of it


class Scheduler:
    def __init__(self, cache: PrefixCache, pool: PagePool, store: AnyStore, max_rows: int, max_sequences: int) -> None:
        self.running: dict[EngineSequence, Lease | PendingLoad] = {}
        """These sequences hold pages, the oldest first."""
        self.preemptions = 0
        self._cache = cache
        self.pool = pool
        self._store = store
        self._max_rows = max_rows
        self._max_sequences = max_sequences
        self._waiting: dict[str, deque[EngineSequence]] = {}
        self._last_turn: dict[str, int] = {}
        self._turns = count(1)
        self._work_rate = Throughput()

    def __iter__(self) -> Iterator[EngineSequence]:
        return iter([*self.running, *(sequence for queue in self._waiting.values() for sequence in queue)])

    @property
    def leases(self) -> dict[EngineSequence, Lease]:
        """These are the running sequences that can compute, since they wait for no lower tier."""
        return {sequence: hold for sequence, hold in self.running.items() if isinstance(hold, Lease)}

    def add(self, sequence: EngineSequence) -> None:
        self._waiting.setdefault(sequence.tenant, deque()).append(sequence)

    def remove(self, sequence: EngineSequence, *, used: bool = True, is_sound: bool = True) -> None:
        """Forget a sequence. What it has computed stays cached, but for the state of a step that has failed."""
        if lease := self.running.get(sequence):
            try:
                if isinstance(lease, Lease):
                    lease.commit(sequence.tokens, sequence.computed)
                    if is_sound:
                        self.keep_state(sequence, lease)
            finally:
                del self.running[sequence]
                lease.release(used=used)
        else:
            self._stop_waiting(sequence)

    def keep_state(self, sequence: EngineSequence, lease: Lease) -> None:
        read = partial(self._store.read_state, sequence.slot)
        lease.keep_state(sequence.tokens, sequence.computed, read)

    def admit(self) -> None:
        """Starts waiting sequences. Tenants take turns, the one with the fewest running first.

        A much shorter sequence may pass one that does not fit, but gives its room back when that one's wait is over.
        """
        if not self._waiting:
            return
        active = Counter(sequence.tenant for sequence in self.running)
        queues = {tenant: deque(queue) for tenant, queue in self._waiting.items()}
        blocked: list[EngineSequence] = []
        while queues:
            tenant = min(queues, key=lambda name: (active[name], self._last_turn.get(name, 0)))
            sequence = queues[tenant].popleft()
            if not queues[tenant]:
                del queues[tenant]
            if (blocked and 2 * len(sequence.tokens) > len(blocked[-1].tokens)) or self._follows_another(sequence):
                continue
            if self._start_by_making_room(sequence, active):
                active[tenant] += 1
                self._last_turn[tenant] = next(self._turns)
                for passed in blocked:
                    passed.passers.add(sequence)
            elif len(self.running) == self._max_sequences:
                return
            else:
                blocked.append(sequence)

    def promote(self) -> bool:
        """Bring one more run of pages up for each sequence that is loading. Returns whether any moved."""
        moved = False
        for sequence, pending in list(self.running.items()):
            if not isinstance(pending, PendingLoad):
                continue
            moved |= pending.advance()
            if pending.has_ended:
                moved = True
                sequence.promoted += pending.loaded
                pending.release(used=False)
                del self.running[sequence]
                if not self._lease(sequence, load=pending.may_retry):
                    self._waiting.setdefault(sequence.tenant, deque()).appendleft(sequence)
        return moved

    def plan(self, waited: float) -> dict[EngineSequence, int]:
        """How many tokens each sequence computes now: one for all that decode, and a chunk of prefill.

        The streams have `waited` so many seconds already, as when room was made for a long prompt.
        """
        for sequence in list(self.running):
            while (lease := self.running.get(sequence)) and not lease.grow(len(sequence.tokens)):
                self._preempt(self._newest_of(self.pool.in_use.most_common(1)[0][0]))

        ready = self.leases
        plan = {sequence: 1 for sequence in ready if sequence.remaining == 1}
        prefilling: dict[str, list[EngineSequence]] = {}
        for sequence in ready:
            if sequence.remaining > 1:
                prefilling.setdefault(sequence.tenant, []).append(sequence)
        budget = self._max_rows
        if plan and prefilling:
            budget = min(self._chunk_beside_streams(prefilling.values(), _STALL - waited), budget - len(plan))
        by_need = sorted(prefilling.values(), key=lambda group: sum(sequence.remaining for sequence in group))
        for served, group in enumerate(by_need):
            chunks = _share_out(group, budget // (len(by_need) - served))
            chunks = {sequence: sequence.within_cut(rows) for sequence, rows in chunks.items()}
            budget -= sum(chunks.values())
            plan |= chunks
        return plan

    def record(self, plan: dict[EngineSequence, int], seconds: float) -> None:
        """A step took so long. Call it before the sequences move on."""
        if max(plan.values()) >= _LEAST_CHUNK:
            self.pool.cost_model.compute.record(sum(plan.values()), seconds)
            self._work_rate.record(sum(rows * _weight(sequence) for sequence, rows in plan.items()), seconds)

    def _chunk_beside_streams(self, groups: Iterable[list[EngineSequence]], seconds: float) -> int:
        """Streams stall for as long as a step takes."""
        per_row = self._work_rate.seconds_for(max(_weight(sequence) for group in groups for sequence in group))
        chunks = max(int(seconds / per_row) // _LEAST_CHUNK, 1) if per_row else 1
        return min(chunks * _LEAST_CHUNK, self._max_rows // 4)

    def _follows_another(self, sequence: EngineSequence) -> bool:
        """Whether to wait while a running sequence of the same namespace computes a prefix of this one."""
        if sequence.follows:
            leader, shared = sequence.follows
            if leader in self.running and leader.computed < shared:
                return True
        leaders = [
            (other, min(common_prefix(sequence.tokens, other.tokens), other.write_options.max_cached_tokens))
            for other in self._prefilling(sequence.namespace)
        ]
        sequence.follows = None
        if leaders := [(other, shared) for other, shared in leaders if shared > other.computed]:
            leader, shared = max(leaders, key=lambda pair: pair[1])
            gain = shared - self._cache.resumable(self.pool, sequence.namespace, sequence.tokens)
            # A few tokens are cheaper to compute again than to wait a step for.
            if gain >= PAGE_SIZE or (gain > 0 and shared == len(sequence.tokens)):
                sequence.follows = (leader, shared)
                if self.pool.state_pool:
                    leader.cuts.add(shared)
        return sequence.follows is not None

    def _prefilling(self, namespace: Namespace) -> list[EngineSequence]:
        return [s for s in self.running if s.computed < s.prompt_length and s.namespace == namespace]

    def _start_by_making_room(self, sequence: EngineSequence, active: Counter[str]) -> bool:
        """`active` counts each tenant's running sequences, and is kept up to date."""
        sequence.awaited.intersection_update(self.running)
        sequence.passers.intersection_update(self.running)
        while not self._start(sequence):
            busiest, most = active.most_common(1)[0]
            if most >= active[sequence.tenant] + 2:  # so the busiest tenant gives one up, and is still not behind
                victim = self._newest_of(busiest)
            elif not sequence.awaited and (passers := [each for each in self.running if each in sequence.passers]):
                victim = passers[-1]
            else:
                sequence.awaited = sequence.awaited or set(self.running)
                return False
            self._preempt(victim)
            active[victim.tenant] -= 1
        sequence.awaited, sequence.passers = set(), set()
        return True

    def _start(self, sequence: EngineSequence) -> bool:
        if len(self.running) == self._max_sequences or not self._lease(sequence, load=True):
            return False
        self._stop_waiting(sequence)
        return True

    def _lease(self, sequence: EngineSequence, *, load: bool) -> bool:
        lease = self._cache.acquire(self.pool, sequence.namespace, sequence.tokens, sequence.write_options, load=load)
        if lease:
            self.running[sequence] = lease
            sequence.computed = lease.cached
            if isinstance(lease, Lease):
                sequence.count_hits(lease)
                if self.pool.state_pool:
                    self._restore_state(sequence, lease, self.pool.state_pool.layout.token_bytes * PAGE_SIZE)
        return lease is not None

    def _restore_state(self, sequence: EngineSequence, lease: Lease, size: int) -> None:
        """On a miss the buffers are zeroed. Where this prompt leaves an earlier one, another may too."""
        taken = {other.slot for other in self.leases if other is not sequence}
        sequence.slot = min(set(range(self._max_sequences)) - taken)
        self._store.write_state(sequence.slot, lease.state or bytes(size))
        sequence.cuts |= {sequence.prompt_length, min(lease.lookup.known_tokens, sequence.prompt_length)}

    def _stop_waiting(self, sequence: EngineSequence) -> None:
        self._waiting[sequence.tenant].remove(sequence)
        if not self._waiting[sequence.tenant]:
            del self._waiting[sequence.tenant]

    def _newest_of(self, tenant: str) -> EngineSequence:
        return next(sequence for sequence in reversed(self.running) if sequence.tenant == tenant)

    def _preempt(self, victim: EngineSequence) -> None:
        """Its pages become cached ones, so it resumes from whichever are still there."""
        self.remove(victim, used=False)
        self._waiting.setdefault(victim.tenant, deque()).appendleft(victim)
        self.preemptions += 1


def _weight(sequence: EngineSequence) -> float:
    return 1 + sequence.computed / _HEAVY_CONTEXT


def _share_out(sequences: list[EngineSequence], budget: int) -> dict[EngineSequence, int]:
    """One tenant's prefill. Short prompts go first, but the oldest always gets half, and so ends in time."""
    oldest = sequences[0]
    chunks = Counter({oldest: min(oldest.remaining, -(-budget // 2))})
    short = sorted((s for s in sequences if s.remaining <= budget), key=lambda s: s.remaining)
    for sequence in [*short, *sequences]:
        chunks[sequence] += min(sequence.remaining - chunks[sequence], budget - chunks.total())
    return +chunks
