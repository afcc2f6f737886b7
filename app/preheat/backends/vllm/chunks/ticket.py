"""A `Ticket` tells preheat whose request vLLM is working on, and tells the backend what the request found cached."""

import asyncio
import secrets
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass

from blake3 import blake3

from preheat.backends.vllm.plugin.protocol import PARAMS_KEY, TicketStub
from preheat.cache import LookupResult, PrefixCache, WriteContext, WriteOptions
from preheat.identity import Namespace


@dataclass(frozen=True)
class PromptReport:
    """This is what became of one prompt, up to the start of its prefill."""

    tokens: list[int]
    lookup: LookupResult
    """This is what preheat's tiers had before the request stored anything."""
    hits: Mapping[str, int]
    """This counts the tokens that vLLM did not compute, by tier. Its GPU is `device`, and its region `ram`."""
    uncached_reason: str | None = None
    """This says why some or all of the prompt is kept out of the tiers, as a clause about "it"."""


class Ticket:
    """One ticket serves all the choices and prompts of a request. Only the event loop calls it."""

    def __init__(self, round_trip_tokens: int, on_close: Callable[["Ticket"], None]) -> None:
        """Makes a ticket under which nothing is cached, until `bind` is called."""
        self.id = secrets.token_hex(16)
        self.cache_salt = secrets.token_hex(16)
        """vLLM's own caches keep requests apart by this."""
        self.write_options = WriteOptions(max_cached_tokens=0)
        """Their pins may be changed until the ticket is closed."""
        self.shared_length = 0
        """Other conversations start with so many of the prompt's tokens, so the checkpoint for those is kept."""
        self.reports: list[PromptReport | None] = []
        """Each of vLLM's requests has a place here, in the order of their arrival, which its report fills."""
        self.prefill_seconds: float | None = None
        self.closed: Future[None] = Future()
        """Any thread may follow this."""
        self._stub = TicketStub(self.id, round_trip_tokens)
        self._on_close = on_close
        self._prefixes: PrefixCache | None = None
        self._write_context: WriteContext | None = None
        self._changed = asyncio.Event()

    def bind(self, prefixes: PrefixCache, namespace: Namespace, write_options: WriteOptions) -> None:
        """Lets the request read and write in a namespace, until its tenant is purged."""
        purge_token = prefixes.purge_token(namespace.tenant)
        self.write_options = write_options
        # vLLM's caches never outlive this process, so the count of its purges is enough to make them miss.
        self.cache_salt = blake3(namespace.key + str(purge_token.count).encode()).hexdigest()
        self._prefixes = prefixes
        self._write_context = WriteContext(namespace, write_options, purge_token)

    @property
    def write_context(self) -> WriteContext | None:
        """Any thread may read this."""
        return self._write_context and self._write_context._replace(write_options=self.write_options)

    @property
    def transfer_params(self) -> dict[str, object]:
        """Returns the request's `kv_transfer_params`."""
        params: dict[str, object] = {PARAMS_KEY: self._stub._asdict()}
        if self.write_options.max_cached_tokens < WriteOptions().max_cached_tokens:
            params["max_offload_tokens"] = self.write_options.max_cached_tokens
        return params

    async def report(self, index: int = 0) -> PromptReport | None:
        """Waits for the report of one of vLLM's requests. Returns None if the ticket is closed first."""
        await self.wait_until(lambda: any(self.reports[index : index + 1]))
        return self.reports[index] if index < len(self.reports) else None

    def note_reply(self, *, has_tools: bool, calls_tool: bool) -> None:
        """Tells the eviction policy how the reply ended."""
        if self._prefixes and self._write_context:
            namespace = self._write_context.namespace
            for report in filter(None, self.reports):
                self._prefixes.note_reply(namespace, report.tokens, has_tools=has_tools, calls_tool=calls_tool)

    def close(self) -> None:
        """Says that the answer has ended. Its last chunks are still stored. It may be called again."""
        if not self.closed.done():
            self.closed.set_result(None)
            self._changed.set()
            self._on_close(self)

    async def wait_until(self, condition: Callable[[], bool]) -> None:
        """Waits until a session's news meets the condition, or the ticket is closed."""
        while not (condition() or self.closed.done()):
            self._changed.clear()
            await self._changed.wait()

    def add_report(self, index: int, report: PromptReport) -> None:
        self.reports += [None] * (index + 1 - len(self.reports))
        self.reports[index] = report
        self._changed.set()

    def add_prefill(self, seconds: float) -> None:
        self.prefill_seconds = seconds
        self._changed.set()
