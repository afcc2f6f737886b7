"""A `Session` answers the messages of one run of vLLM. Nothing of it runs on the event loop.

Its own thread reads the socket. Look-ups and loads each have a few threads, and stores have one, so that a request's
spans reach the tiers in order.
"""

import logging
import socket
import threading
from array import array
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, BinaryIO, Protocol

from preheat.backends.vllm.chunks.costs import Costs
from preheat.backends.vllm.chunks.region import Region
from preheat.backends.vllm.chunks.ticket import PromptReport, Ticket
from preheat.backends.vllm.plugin import protocol
from preheat.backends.vllm.plugin.layout import ChunkLayout
from preheat.cache import Exchange, LookupResult, PrefixCache, SpanConnector, SpanLoad, WriteContext
from preheat.identity import Namespace
from preheat.utils.executor import DaemonExecutor

logger = logging.getLogger(__name__)

_LOOKUP_THREADS = 8
_LOAD_THREADS = 8


class Host(Protocol):
    """This is what a session needs of its server. It calls these from its own threads."""

    costs: Costs

    @property
    def prefixes(self) -> PrefixCache: ...

    def claim(self, session: "Session", ticket_id: str) -> tuple[Ticket, int] | None:
        """Returns a ticket that was opened for this session, and the place of its next report."""

    def discover(self, namespace: Namespace, tokens: "array[int]") -> None: ...

    def call_soon(self, callback: Callable[[], None]) -> None:
        """Has the event loop make a call."""


@dataclass
class _Request:
    """This is the session's record of one of vLLM's requests."""

    opened: protocol.Opened
    ticket: Ticket
    report_index: int
    prompt: "array[int]"
    reply: "array[int]" = field(default_factory=lambda: array("I"))
    """Only the thread that stores extends this."""
    exchange: Exchange | None = None
    lookup: Future[LookupResult] = field(default_factory=Future)
    load: SpanLoad | None = None
    loaded: Counter[str] = field(default_factory=Counter)
    is_admitted: bool = False

    @property
    def write_context(self) -> WriteContext | None:
        """Returns None if nothing may be read or stored, as after a purge."""
        context = self.ticket.write_context
        return context._replace(exchange=self.exchange) if context and context.purge_token.is_current else None

    @property
    def named_prompt(self) -> "array[int]":
        return self.prompt[: self.opened.named_length]

    @property
    def store_limit(self) -> int:
        limit = self.ticket.write_options.max_cached_tokens
        return limit if self.opened.named_length is None else min(limit, self.opened.named_length)


class Session:
    """It closes the socket only once every job has ended, since vLLM then takes all the slots back."""

    def __init__(self, host: Host, connection: socket.socket, greeting: protocol.Greeting, region: Region) -> None:
        self.greeting = greeting
        self.layout: ChunkLayout = greeting.layout
        self.region_tokens = _tokens_that_fit(self.layout, region.slot_count, greeting.context)
        """The region can take a prefix of so many tokens at once, or else a whole context."""
        self._host = host
        self._connection = connection
        self._region = region
        self._requests: dict[str, _Request] = {}
        self._send_lock = threading.Lock()
        self._running_loads: set[int] = set()
        self._queued_slots: dict[int, int] = {}
        """This counts the slots that each unfinished store has pinned."""
        self._lookups = DaemonExecutor("vllm-lookup", _LOOKUP_THREADS)
        self._loads = DaemonExecutor("vllm-load", _LOAD_THREADS)
        self._stores = DaemonExecutor("vllm-store", 1)

    @property
    def is_idle(self) -> bool:
        """Says whether every request that vLLM has opened has been stored."""
        return not self._requests

    @property
    def connector(self) -> SpanConnector:
        layout = self.layout
        return SpanConnector(
            self._host.prefixes, layout.span_tokens, layout.span_bytes, has_checkpoints=layout.has_checkpoints
        )

    def answered_requests(self, namespace: Namespace) -> set[str]:
        """Returns a namespace's requests that have been answered, and are still on their way to the tiers."""
        return {
            request_id
            for request_id, request in list(self._requests.items())
            if request.ticket.closed.done() and (context := request.write_context) and context.namespace == namespace
        }

    def serve(self, lines: BinaryIO) -> None:
        """Answers messages until vLLM has gone or `stop` is called, and then waits for the jobs that are left."""
        try:
            with suppress(ConnectionError):
                for line in lines:
                    if line.endswith(b"\n"):  # Otherwise vLLM died as it wrote.
                        self._dispatch(protocol.decode(line))
        finally:
            for threads in (self._lookups, self._loads, self._stores):
                threads.shutdown()
            self._requests.clear()
            self._region.close()

    def stop(self) -> None:
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_RD)

    def _dispatch(self, message: protocol.Message) -> None:
        match message:
            case protocol.Opened():
                self._open(message)
            case protocol.Load(job):
                work = partial(self._load, self._requests[message.request], message)
                self._loads.submit(self._answer, work, protocol.Loaded(job, is_whole=False))
            case protocol.Store(job):
                self._queued_slots[job] = len(message.placements)
                work_to_store = partial(self._store, self._requests[message.request], message)
                self._stores.submit(self._answer, work_to_store, protocol.Stored(job))
            case protocol.Admitted() if request := self._requests.get(message.request):
                if not request.is_admitted:  # A request that was preempted is admitted again.
                    request.is_admitted = True
                    _after(request.lookup, partial(self._report, request, message))
            case protocol.Prefilled() if request := self._requests.get(message.request):
                self._host.costs.record_prefill(message.start, len(request.prompt), message.seconds)
                self._host.call_soon(partial(request.ticket.add_prefill, message.seconds))
            case protocol.Closed() if request := self._requests.get(message.request):
                # The backend may be placing the request's pins until it closes the ticket.
                record = partial(self._stores.submit, self._close, request, message)
                _after(request.lookup, partial(_after, request.ticket.closed, record))

    def _answer(self, work: Callable[[], protocol.Message], fallback: protocol.Message) -> None:
        """Sends the result of some work. vLLM needs an answer even if that fails."""
        try:
            answer = work()
        except Exception:
            logger.exception("The cache failed one of vLLM's requests, which goes on without it")
            answer = fallback
        with self._send_lock, suppress(OSError):
            self._connection.sendall(protocol.encode(answer))

    def _open(self, opened: protocol.Opened) -> None:
        nothing = protocol.Offer(opened.request)
        claim = self._host.claim(self, opened.ticket)
        if claim is None:
            self._lookups.submit(self._answer, lambda: nothing, nothing)
            return
        request = _Request(opened, *claim, protocol.decode_tokens(opened.tokens))
        self._requests[opened.request] = request
        self._lookups.submit(self._answer, partial(self._look_up, request), nothing)

    def _look_up(self, request: _Request) -> protocol.Offer:
        opened = request.opened
        lookup = LookupResult()
        try:
            context = request.write_context
            if context is None:
                return protocol.Offer(opened.request)
            tokens = request.named_prompt
            request.exchange = self._host.prefixes.open_exchange(context.namespace, request.prompt)
            if request.store_limit:
                self._host.discover(context.namespace, tokens)
            lookup = self.connector.find(context.namespace, tokens)
            stored = self.connector.renew(context, tokens)
            length = self._plan(request) if opened.is_waiting else 0
            store_limit = request.store_limit if self._host.prefixes.has_lower_tiers else 0
            load_seconds = self._host.costs.load_seconds(opened.held, length)
            return protocol.Offer(opened.request, length, load_seconds, store_limit, *stored, self._junction(lookup))
        finally:
            request.lookup.set_result(lookup)

    def _junction(self, lookup: LookupResult) -> int:
        """Returns where a checkpoint would have served a prompt that leaves a cached one, or else 0."""
        position = self.layout.hit_position(self.layout.span_start(lookup.known_tokens))
        return position if lookup.other_continuation and position > lookup.cached else 0

    def _plan(self, request: _Request) -> int:
        """Plans the request's next load, and returns the position that it would reach, or else 0."""
        request.load = None
        if context := request.write_context:
            # vLLM can compute the last token again from its KV, but not from a checkpoint after it.
            limit = min(self.region_tokens, len(request.prompt) - self.layout.has_checkpoints)
            tokens = request.named_prompt[:limit]
            costs = self._host.costs
            cost_model = partial(costs.model_for, self.layout)
            request.load = self.connector.plan(
                context.namespace, tokens, request.opened.held, cost_model, costs.round_trip_tokens
            )
        return request.load.length if request.load else 0

    def _load(self, request: _Request, message: protocol.Load) -> protocol.Loaded:
        load, request.load = request.load, None
        if load is None or request.write_context is None:  # vLLM has gone on without it, or the tenant was purged.
            return protocol.Loaded(message.job, is_whole=False)

        slots = protocol.slots_by_chunk(message.placements)
        spans = self._region.memory_of_spans(slots, load.start, load.length)
        checkpoint = self._region.memory_of(self.layout.checkpoint_chunks(load.length), slots)
        self._running_loads.add(message.job)
        try:
            # Loads that run together slow each other, but so would their prompts on the GPU.
            result = load.run(spans.get, checkpoint, lambda: len(self._running_loads))
        finally:
            self._running_loads.remove(message.job)
        if result.is_whole or not load.has_checkpoint:
            request.loaded += result.hits
        next_length = self._plan(request) if result.may_retry else 0
        if next_length <= result.length and not load.has_checkpoint:
            request.load, next_length = None, 0
        return protocol.Loaded(message.job, result.is_whole, self.layout.span_start(result.length), next_length)

    def _report(self, request: _Request, admitted: protocol.Admitted) -> None:
        """Shares the tokens that vLLM did not compute out among the tiers, and passes that on to the ticket."""
        request.load = None
        cached = min(admitted.cached, len(request.prompt) - 1)
        unassigned = min(admitted.from_region, cached)
        hits = Counter(device=cached - unassigned)
        for tier, count in request.loaded.items():
            hits[tier] = min(count, unassigned)
            unassigned -= hits[tier]
        hits["ram"] += unassigned
        report = PromptReport(request.prompt.tolist(), request.lookup.result(), +hits, request.opened.uncached_reason)
        self._host.call_soon(partial(request.ticket.add_report, request.report_index, report))

    def _store(self, request: _Request, message: protocol.Store) -> protocol.Stored:
        try:
            request.reply += protocol.decode_tokens(message.reply)
            if context := request.write_context:
                slots = protocol.slots_by_chunk(message.placements)
                spans = self._region.memory_of_spans(slots, message.start, message.end)
                checkpoints = {
                    position: self._region.memory_of(self.layout.checkpoint_chunks(position), slots)
                    for position in message.checkpoints
                }
                tokens = (request.prompt + request.reply)[: max([message.end, *checkpoints])]
                # Waiting for a slow tier keeps slots pinned, so it must stop before vLLM runs out of them.
                may_wait = 2 * sum(list(self._queued_slots.values())) <= self._region.slot_count
                self.connector.store(context._replace(may_wait=may_wait), tokens, spans.get, checkpoints)
        finally:
            del self._queued_slots[message.job]
        return protocol.Stored(message.job)

    def _close(self, request: _Request, message: protocol.Closed) -> None:
        try:
            if context := request.write_context:
                tokens = request.prompt + request.reply + protocol.decode_tokens(message.reply)
                # A pin cannot reach past the last position from which the prompt itself could resume.
                pinnable = self.layout.hit_position(min(len(request.prompt) - 1, request.store_limit))
                context = context._replace(write_options=context.write_options.up_to(pinnable))
                needed = {request.ticket.shared_length, message.junction, len(request.prompt) - 1, len(tokens)}
                self.connector.record(context, tokens[: request.store_limit], needed)
        except Exception:
            logger.exception("The cache could not record one of vLLM's requests")
        finally:
            self._requests.pop(message.request, None)


def _after(future: Future[Any], callback: Callable[[], object]) -> None:
    future.add_done_callback(lambda _: callback())


def _tokens_that_fit(layout: ChunkLayout, slot_count: int, context: int) -> int:
    """Returns the length of the longest prefix, up to the context, whose spans and checkpoint fit in so many slots."""
    spare_slots = slot_count - len(layout.checkpoint_chunks(context))
    span_slots = len(layout.span_chunks(layout.span_tokens))
    if spare_slots < 0:
        return 0
    if spare_slots >= context // layout.span_tokens * span_slots:
        return context
    return spare_slots // span_slots * layout.span_tokens
