"""The `ChunkServer` of one model listens for the module in its vLLM, over any number of restarts."""

import asyncio
import itertools
import json
import logging
import os
import socket
import threading
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from preheat.backends.base import StoredState
from preheat.backends.vllm import plugin
from preheat.backends.vllm.chunks.costs import Costs
from preheat.backends.vllm.chunks.region import Region
from preheat.backends.vllm.chunks.session import Session
from preheat.backends.vllm.chunks.ticket import Ticket
from preheat.backends.vllm.plugin import protocol
from preheat.cache import Cache, LookupResult, PrefixCache, WriteOptions
from preheat.errors import Unavailable
from preheat.identity import ModelIdentity, Namespace

logger = logging.getLogger(__name__)

_LAYOUT_VERSION = 1
_MODULE_NAME = "preheat_tier"
_GREETING_SECONDS = 60
_REPORT_SECONDS = 5
_STORE_SECONDS = 20
_CLOSED_TICKET_SECONDS = 10
"""A closed ticket is honoured for this long, since a short answer may overtake the module's first message."""
_POLL_SECONDS = 0.01


@dataclass(frozen=True)
class EngineFacts:
    """This is what a running vLLM has said of itself."""

    version: str
    identity: ModelIdentity
    hit_tokens: int
    """Its hits are multiples of this."""
    has_checkpoints: bool
    """It is set for a hybrid or a sliding window, whose prompts can resume only where vLLM kept their state."""
    region_tokens: int
    """Its region holds a prefix of so many tokens, or else a whole context."""


class _OpenTicket(NamedTuple):
    ticket: Ticket
    session: Session | None
    """The ticket's namespace is of this session's identity, which another run of vLLM may not have."""
    report_indexes: Iterator[int]


class ChunkServer:
    """The event loop makes it and calls it, except for the methods of `Host`."""

    def __init__(self, folder: Path) -> None:
        """Starts to listen. The folder must be private, and is left for the caller to remove."""
        self.costs = Costs()
        self.facts: EngineFacts | None = None
        self.python_path = folder / "modules"
        """This goes on vLLM's PYTHONPATH. It holds nothing but the module."""
        self.python_path.mkdir()
        (self.python_path / _MODULE_NAME).symlink_to(Path(plugin.__file__).parent)
        self._loop = asyncio.get_running_loop()
        self._cache: Cache | None = None
        self._tickets: dict[str, _OpenTicket] = {}
        self._connected: Session | None = None
        """This is the newest session, until it ends."""
        self._session: Session | None = None
        """This is the one that `facts` describe, until it ends."""
        self._threads: list[threading.Thread] = []
        self.socket_path = str(folder / "chunks.sock")
        self._listener = socket.create_server(self.socket_path, family=socket.AF_UNIX)
        self._listener.setblocking(False)
        self._acceptor = self._loop.create_task(self._accept())

    @property
    def is_linked(self) -> bool:
        """Says whether the vLLM that `facts` describe is still connected. It never connects a second time."""
        return self._session is not None

    def transfer_config(self, engine_id: str, region_bytes: int) -> str:
        """Returns the value of vLLM's `--kv-transfer-config`."""
        module = f"{_MODULE_NAME}.connector"
        offloading = {
            "spec_name": "PreheatSpec",
            "spec_module_path": module,
            "cpu_bytes_to_use": region_bytes,
            "eviction_policy": "PreheatPolicy",
            "cache_policy_module_path": module,
            "offload_prompt_only": False,
            "secondary_tiers": [{"type": "PreheatTier", "module_path": module, "socket_path": self.socket_path}],
        }
        config = {
            "engine_id": engine_id,
            "kv_connector": "PreheatConnector",
            "kv_connector_module_path": module,
            "kv_role": "kv_both",
            "kv_load_failure_policy": "recompute",
            "kv_connector_extra_config": offloading,
        }
        return json.dumps(config)

    async def greeted(self, fingerprint: bytes, settings: str = "") -> EngineFacts:
        """Takes up the vLLM that has just started, or raises `TimeoutError` if its module has not connected.

        `fingerprint` hashes the weights, and `settings` spells out the flags that may change KV.
        """
        async with asyncio.timeout(_GREETING_SECONDS):
            while (session := self._connected) is None:
                await asyncio.sleep(_POLL_SECONDS)
        greeting, layout = session.greeting, session.layout
        all_settings = json.dumps({"engine": json.loads(greeting.settings), "flags": settings})
        identity = ModelIdentity(fingerprint, _LAYOUT_VERSION, f"vllm-{greeting.dtype}", range(0), all_settings)
        if session.region_tokens < greeting.context:
            message = "vLLM's offloading region is smaller than its context, so at most %d tokens are loaded at once"
            logger.warning(message, session.region_tokens)
        if layout.has_checkpoints and layout.hit_step != layout.hit_tokens:
            message = "vLLM keeps this model's state at multiples of %d tokens, and only those of %d are stored"
            logger.warning(message, layout.hit_tokens, layout.hit_step)
        self._session = session
        self.facts = EngineFacts(
            greeting.version, identity, layout.hit_step, layout.has_checkpoints, session.region_tokens
        )
        return self.facts

    def attach(self, cache: Cache) -> None:
        """Takes the cache, and times its disk, since a GPU outruns the speed that is guessed for that."""
        self._cache = cache
        cache.prefixes.measure_reads()

    async def calibrate(self, prefill: Callable[[list[int], Ticket], Awaitable[None]], context: int) -> None:
        """Measures the speed of prefill. `prefill` has vLLM answer a prompt with one token."""

        async def time_prefill(tokens: list[int]) -> float | None:
            ticket = self._new_ticket()
            try:
                await prefill(tokens, ticket)
                with suppress(TimeoutError):
                    await asyncio.wait_for(ticket.wait_until(lambda: bool(ticket.prefill_seconds)), _REPORT_SECONDS)
            finally:
                ticket.close()
            return ticket.prefill_seconds

        await self.costs.calibrate(time_prefill, context - 1)

    def open_ticket(self, namespace: Namespace, write_options: WriteOptions) -> Ticket:
        """Returns the ticket of a request that begins now. The namespace must be of the identity in `facts`."""
        ticket = self._new_ticket()
        ticket.bind(self.prefixes, namespace, write_options)
        return ticket

    async def find(self, namespace: Namespace, tokens: Sequence[int]) -> LookupResult:
        """Reports what the tiers have of a prompt, and changes nothing.

        vLLM hands a request's chunks over after its answer, so this first waits for those of the namespace.
        """
        session = self._running_session()
        unstored = session.answered_requests(namespace)
        deadline = self._loop.time() + _STORE_SECONDS
        while unstored and self._loop.time() < deadline:
            await asyncio.sleep(_POLL_SECONDS)
            unstored &= session.answered_requests(namespace)
        await self._discover(namespace, tokens)
        return await asyncio.to_thread(session.connector.find, namespace, tokens)

    def checkpoint_position(self, length: int) -> int:
        """Returns the position at which a prompt of this length leaves a checkpoint, or 0 if it is too short."""
        return self._running_session().layout.hit_position(max(length - 1, 0))

    async def has_checkpoint(self, namespace: Namespace, tokens: Sequence[int]) -> bool:
        """Says whether the tiers have the checkpoint that a prompt of exactly these tokens would leave, if any."""
        connector = self._running_session().connector
        prefix = tokens[: self.checkpoint_position(len(tokens))]
        if await asyncio.to_thread(connector.has_checkpoint, namespace, prefix):
            return True
        await self._discover(namespace, prefix)
        return await asyncio.to_thread(connector.has_checkpoint, namespace, prefix)

    async def drain(self, seconds: float) -> None:
        """Waits until the requests that vLLM has begun are in the tiers, or for at most so many seconds."""
        try:
            async with asyncio.timeout(seconds):
                while self._connected and not self._connected.is_idle:
                    await asyncio.sleep(_POLL_SECONDS)
        except TimeoutError:
            logger.warning("vLLM's last requests were not stored within %g s", seconds)

    async def close(self) -> None:
        """Stops listening, and waits for the copies that are under way. It may be called again."""
        self._acceptor.cancel()
        await asyncio.wait([self._acceptor])
        self._listener.close()
        if session := self._connected:
            session.stop()
        for thread in self._threads:
            await asyncio.to_thread(thread.join, _GREETING_SECONDS)

    # The next four are the methods of `Host`, which any thread may call.

    @property
    def prefixes(self) -> PrefixCache:
        assert self._cache, "the cache is attached before the first request"
        return self._cache.prefixes

    def claim(self, session: Session, ticket_id: str) -> tuple[Ticket, int] | None:
        entry = self._tickets.get(ticket_id)
        return (entry.ticket, next(entry.report_indexes)) if entry and entry.session is session else None

    def discover(self, namespace: Namespace, tokens: Sequence[int]) -> None:
        if self._cache and self._cache.is_shared:
            asyncio.run_coroutine_threadsafe(self._discover(namespace, tokens), self._loop).result()

    def call_soon(self, callback: Callable[[], None]) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(callback)

    def _running_session(self) -> Session:
        if self._session is None:
            raise Unavailable("vLLM is restarting. Try again in a moment.")
        return self._session

    def _new_ticket(self) -> Ticket:
        ticket = Ticket(self.costs.round_trip_tokens, self._retire)
        self._tickets[ticket.id] = _OpenTicket(ticket, self._session, itertools.count())
        if self._session is None:
            ticket.close()
        return ticket

    def _retire(self, ticket: Ticket) -> None:
        self._loop.call_later(_CLOSED_TICKET_SECONDS, self._tickets.pop, ticket.id, None)

    async def _discover(self, namespace: Namespace, tokens: Sequence[int]) -> None:
        assert self._cache
        assert self.facts
        stored_state = StoredState.PAGES_AND_CHECKPOINTS if self.facts.has_checkpoints else StoredState.PAGES
        await self._cache.discover(namespace, tokens, stored_state.value)

    async def _accept(self) -> None:
        while True:
            connection, _ = await self._loop.sock_accept(self._listener)
            connection.setblocking(True)
            thread = threading.Thread(target=self._serve, args=[connection], name="vllm-session", daemon=True)
            self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
            thread.start()

    def _serve(self, connection: socket.socket) -> None:
        """Maps the region of a vLLM that has connected, and answers it until it goes, on a thread of its own."""
        session = None
        with connection, connection.makefile("rb") as lines:
            try:
                _, descriptors, _, _ = socket.recv_fds(connection, 1, protocol.MAX_SEGMENTS)
                try:
                    greeting = protocol.decode(lines.readline())
                    assert isinstance(greeting, protocol.Greeting)
                    region = Region(descriptors, greeting.layout)
                finally:
                    for descriptor in descriptors:
                        os.close(descriptor)
                session = self._connected = Session(self, connection, greeting, region)
                session.serve(lines)
            except Exception:
                logger.exception("The link to vLLM's offloading has failed, so its KV no longer reaches the cache")
        if session:
            self.call_soon(lambda: self._forget(session))

    def _forget(self, session: Session) -> None:
        """Lets go of a session that has ended, and so of its region. Its tickets will get no more reports."""
        if self._connected is session:
            self._connected = None
        if self._session is session:
            self._session = None
        for entry in list(self._tickets.values()):
            if entry.session is session:
                entry.ticket.close()
                del self._tickets[entry.ticket.id]
