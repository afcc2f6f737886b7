"""The `TierClient` follows each request through vLLM's scheduler, and has preheat load and store its chunks.

It knows none of vLLM's classes, and never waits: a request that needs an answer is passed over until it has one, or
until its time is up.

vLLM *pushes* each new chunk to a tier, one by one while it decodes. The client takes that only as a sign to look at
the region. It then pins and sends what preheat lacks, in bulk, whether that is new or was a hit in vLLM's own caches.
"""

import logging
import math
import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from . import protocol
from .channel import Channel
from .layout import Chunk, ChunkLayout
from .request import ScheduledRequest, TrackedRequest

logger = logging.getLogger(f"vllm.{__name__}")  # vLLM prints only the loggers under its own.

_OFFER_SECONDS = 2.0
"""A request waits this long for its offer."""
_LATE_OFFER_SECONDS = 10.0
"""Only the offer says what to store, so the record of a request that has ended waits this long for it."""
_MIN_STORE_TOKENS = 256
"""A running request's spans are sent once they have so many tokens, since each store makes a snapshot."""


class FinishedJob(NamedTuple):
    job: int
    loaded: Sequence[Chunk] | None = None
    """Only these chunks of a load arrived. It is None if the whole job succeeded."""
    released: threading.Event | None = None
    """The slots of a load that was given up may not be used again until this is set."""


class _PendingLoad(NamedTuple):
    request: TrackedRequest
    chunks: Sequence[Chunk]
    length: int
    deadline: float


class TierClient:
    """Only the scheduler's thread calls it."""

    def __init__(self, channel: Channel, layout: ChunkLayout, clock: Callable[[], float] = time.monotonic) -> None:
        self._channel = channel
        self._layout = layout
        self._clock = clock
        self._requests: dict[str, TrackedRequest] = {}
        self._due: dict[str, TrackedRequest] = {}
        """These requests may have something to load or to store in the next step."""
        self._prefilling: dict[str, float | None] = {}
        """Each has the time at which its prefill began, or None if it has shared a step with another's."""
        self._expected_replies = 0
        self._pushed_jobs: list[int] = []
        self._store_jobs: set[int] = set()
        self._loads: dict[int, _PendingLoad] = {}
        self._abandoned_loads: dict[int, threading.Event] = {}
        self._finished_jobs: list[FinishedJob] = []

    @property
    def has_pending_work(self) -> bool:
        """Says whether the scheduler must go on stepping, apart from the jobs of which it knows itself."""
        return bool(self._due) or self._channel.has_unsent

    def add(self, scheduled: ScheduledRequest, stub: protocol.TicketStub) -> None:
        self._requests[scheduled.id] = TrackedRequest(scheduled, stub)

    def is_waiting(self, request_id: str) -> bool:
        """Says whether a request is to be passed over in this step, since it waits for an offer or a load."""
        request = self._requests.get(request_id)
        if request is None or not request.waits_until:
            return False
        self._receive()
        if request.waits_until and self._clock() > request.waits_until:
            logger.warning("preheat did not answer in time, so a prompt is computed")
            request.waits_until = request.length_to_load = 0
        return bool(request.waits_until)

    def is_in_short_prefill(self, request_id: str) -> bool:
        """Says whether a request has few tokens to compute before its first one, and so should store nothing yet.

        vLLM goes through the whole prompt to offload its new blocks. Only a long prefill leaves the CPU time for that.
        A model with checkpoints cannot wait, since vLLM soon reuses their blocks.
        """
        request = self._requests.get(request_id)
        if request is None or self._layout.has_checkpoints:
            return False
        computed = request.scheduled.prompt_length - request.on_device - request.from_region
        return not request.has_reply and computed <= request.stub.round_trip_tokens

    def offered_junction(self, request_id: str) -> int:
        """Returns the position at which preheat has seen a request's prompt branch off another, or else 0."""
        request = self._requests.get(request_id)
        return request.offer.junction if request and request.offer else 0

    def note_hit(self, request_id: str, on_device: int, from_region: int) -> None:
        """Takes note of what vLLM's own caches have. The first time, it asks preheat for more."""
        request = self._requests.get(request_id)
        if request is None or self._channel.is_closed:
            return
        request.on_device, request.from_region = on_device, from_region
        if request.sent_tokens:
            return
        scheduled = request.scheduled
        request.held = on_device + from_region
        request.sent_tokens = len(scheduled.tokens)
        loadable = scheduled.prompt_length if scheduled.named_length is None else scheduled.named_length
        gain = self._layout.hit_position(loadable) - request.held
        is_waiting = scheduled.may_load and gain > request.stub.round_trip_tokens
        if is_waiting:
            request.waits_until = self._clock() + _OFFER_SECONDS
        tokens = protocol.encode_tokens(scheduled.tokens[:])
        naming = (scheduled.named_length, scheduled.uncached_reason)
        self._ask(protocol.Opened(request_id, request.stub.ticket, tokens, *naming, request.held, is_waiting))

    def admit(self, request_id: str, cached: int) -> None:
        """Takes note that a request's prefill begins, after `cached` tokens."""
        request = self._requests.get(request_id)
        if request is None or not request.sent_tokens or request.has_reply:
            return
        request.cached = cached
        self._channel.send(protocol.Admitted(request_id, cached, min(request.from_region, cached)))
        started = None if self._prefilling else self._clock()
        self._prefilling = dict.fromkeys([*self._prefilling, request_id], started)

    def note_push(self, job: int, request_id: str) -> None:
        """Takes note of new chunks in the region. Their job keeps them there until the next step has pinned them."""
        self._pushed_jobs.append(job)
        self._due[request_id] = self._requests[request_id]

    def finish(self, request_id: str) -> None:
        """Takes note that a request has ended, and that all its chunks have reached the region."""
        if request := self._requests.get(request_id):
            request.finished_at = self._clock()
            self._due[request_id] = request

    def load(self, job: int, request_id: str, chunks: Sequence[Chunk], slots: Sequence[int]) -> None:
        """Asks preheat to fill the slots that vLLM has reserved."""
        request = self._requests[request_id]
        self._loads[job] = _PendingLoad(request, chunks, request.reserved_length, request.waits_until)
        self._ask(protocol.Load(job, request_id, protocol.place(chunks, slots)))

    def step(self) -> None:
        """Starts the loads and the stores that are due. Call it in each of the scheduler's steps."""
        self._channel.flush()
        self._report_prefills()
        for request_id, request in list(self._due.items()):
            if self._advance(request):
                del self._due[request_id]
        self._release_pushed_jobs()

    def take_finished_jobs(self) -> list[FinishedJob]:
        self._receive()
        for job, load in list(self._loads.items()):
            if self._clock() > load.deadline:
                del self._loads[job]
                self._abandoned_loads[job] = threading.Event()
                self._finished_jobs.append(FinishedJob(job, (), self._abandoned_loads[job]))
        finished, self._finished_jobs = self._finished_jobs, []
        return finished

    def drain(self) -> None:
        """Waits until preheat has let go of every slot."""
        self._release_pushed_jobs()
        while self._store_jobs or self._loads or self._abandoned_loads:
            self._channel.wait()
            self._channel.flush()
            self._receive()

    def close(self) -> None:
        self._channel.close()

    def _advance(self, request: TrackedRequest) -> bool:
        """Does what is due for a request, and returns False if that has to wait for a later step."""
        if not request.sent_tokens or self._channel.is_closed:
            if request.is_finished:
                del self._requests[request.scheduled.id]
            return True
        if request.offer is None:
            if self._clock() <= request.finished_at + _LATE_OFFER_SECONDS:
                return False
            logger.warning("preheat did not answer in time, so a prompt is not stored")
        elif request.length_to_load and not request.is_finished:
            if self._finished_jobs:  # vLLM still counts the chunks of a load that has failed as on their way.
                return False
            self._reserve(request, request.offer)
        else:
            self._store(request, request.offer)
        if request.is_finished:
            scheduled = request.scheduled
            self._channel.send(protocol.Closed(scheduled.id, request.take_reply(), scheduled.junction))
            del self._requests[scheduled.id]
        return True

    def _reserve(self, request: TrackedRequest, offer: protocol.Offer) -> None:
        request.reserved_length, request.length_to_load = request.length_to_load, 0
        chunks = self._layout.chunks_to_resume(request.held, request.reserved_length)
        region_hits = self._layout.chunks_to_resume(request.on_device, request.held) if request.from_region else []
        is_loading = request.scheduled.reserve(chunks, region_hits)
        request.waits_until = self._clock() + offer.load_seconds if is_loading else 0

    def _store(self, request: TrackedRequest, offer: protocol.Offer) -> None:
        """Sends what the region has and preheat lacks, if that is enough for a snapshot or nothing more will come."""
        start = request.stored_length
        end, checkpoints, chunks = request.unstored(self._layout, offer.store_limit)
        if chunks and (checkpoints or request.is_finished or end - start >= _MIN_STORE_TOKENS):
            scheduled = request.scheduled
            job, slots = scheduled.pin(chunks)
            self._store_jobs.add(job)
            request.stored_length = end
            request.stored_checkpoints.update(checkpoints)
            placements = protocol.place(chunks, slots)
            self._ask(protocol.Store(job, scheduled.id, request.take_reply(), start, end, checkpoints, placements))

    def _report_prefills(self) -> None:
        for request_id, started in list(self._prefilling.items()):
            request = self._requests[request_id]
            if request.has_reply and started is not None:
                self._channel.send(protocol.Prefilled(request_id, request.cached, self._clock() - started))
            if request.has_reply or request.is_finished:
                del self._prefilling[request_id]

    def _release_pushed_jobs(self) -> None:
        self._finished_jobs += map(FinishedJob, self._pushed_jobs)
        self._pushed_jobs.clear()

    def _ask(self, message: protocol.Message) -> None:
        self._expected_replies += 1
        self._channel.send(message)

    def _receive(self) -> None:
        if not self._expected_replies:
            return
        for message in self._channel.receive():
            self._expected_replies -= 1
            match message:
                case protocol.Offer():
                    self._take_offer(message)
                case protocol.Loaded():
                    self._end_load(message)
                case protocol.Stored(job):
                    self._store_jobs.remove(job)
                    self._finished_jobs.append(FinishedJob(job))
        if self._channel.is_closed:
            self._go_on_alone()

    def _take_offer(self, offer: protocol.Offer) -> None:
        if request := self._requests.get(offer.request):
            request.offer = offer
            request.stored_length = offer.stored_length
            request.stored_checkpoints.update(offer.stored_checkpoints)
            self._load_next(request, offer.length)

    def _end_load(self, loaded: protocol.Loaded) -> None:
        if released := self._abandoned_loads.pop(loaded.job, None):
            released.set()
            return
        load = self._loads.pop(loaded.job)
        if loaded.is_whole:
            self._finished_jobs.append(FinishedJob(loaded.job))
        else:
            checkpoint = set(self._layout.checkpoint_chunks(load.length))
            arrived = [chunk for chunk in load.chunks if chunk.end <= loaded.length and chunk not in checkpoint]
            self._finished_jobs.append(FinishedJob(loaded.job, None if len(arrived) == len(load.chunks) else arrived))
            # The tiers may have dropped what they could not read.
            load.request.stored_length = min(load.request.stored_length, loaded.length)
            load.request.stored_checkpoints.clear()
        self._load_next(load.request, loaded.next_length)

    def _load_next(self, request: TrackedRequest, length: int) -> None:
        """Has the next step load up to `length`, if the request still waits. With 0, it ends the wait."""
        if length and request.waits_until and not request.is_finished:
            request.length_to_load = length
            request.waits_until = math.inf
            self._due[request.scheduled.id] = request
        else:
            request.waits_until = 0

    def _go_on_alone(self) -> None:
        """Ends every job and every wait, once preheat has gone."""
        logger.warning("preheat has closed its socket, so only vLLM's own caches are used from now on")
        self._expected_replies = 0
        for job in [*self._loads, *self._abandoned_loads]:
            self._end_load(protocol.Loaded(job, is_whole=False))
        self._finished_jobs += map(FinishedJob, self._store_jobs)
        self._store_jobs.clear()
        for request in self._requests.values():
            request.waits_until = 0
