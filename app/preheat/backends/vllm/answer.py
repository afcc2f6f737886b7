"""Sends one request to vLLM under its ticket, and passes the answer on, with what the prompt found in the cache."""

import asyncio
import math
import re
from collections import Counter
from collections.abc import AsyncGenerator
from contextlib import aclosing, closing
from dataclasses import dataclass, replace
from functools import partial

from preheat.backends.relay import RawRequest
from preheat.backends.relaying.answers import read_answer
from preheat.backends.relaying.requests import relayed_headers
from preheat.backends.vllm.bodies import engine_body, has_breakpoints, wants_streamed_usage
from preheat.backends.vllm.chunks import ChunkServer, PromptReport, Ticket
from preheat.backends.vllm.launch import Launched
from preheat.backends.vllm.priming import Primed, Primer
from preheat.backends.vllm.prompts import WHOLE_PROMPT, PromptReader, engine_prompt
from preheat.backends.vllm.server.client import ENGINE_NAME
from preheat.backends.vllm.server.supervisor import VllmServer
from preheat.cache import PrefixCache, WriteOptions
from preheat.errors import EngineLost, RequestError
from preheat.events import (
    Cause,
    PromptFacts,
    PromptUsage,
    RelayedBody,
    RelayedEvent,
    RelayEvent,
    Started,
    UpstreamUsage,
)
from preheat.frontend.blocking import run_blocking
from preheat.frontend.input_processor import write_options_for
from preheat.identity import Namespace, private_namespace
from preheat.utils.tokens import digest_tokens

_REPORT_SECONDS = 1  # a report is sent before the first token, so only a broken link to vLLM's module takes so long
_HEAD_START_SECONDS = 0.001  # the event loop sends the request in this time, and vLLM takes longer to read it
# Inside a JSON string these quotes would be escaped, so a reply's text cannot match.
_CACHED_TOKENS = re.compile(rb'"prompt_tokens_details":\{"cached_tokens":(\d+)')
_TOOL_CALL_ENDING = b'"finish_reason":"tool_calls"'
_ABORTED_ENDING = b'"finish_reason":"abort"'  # an engine core that is told to stop cuts its replies short with this
_USAGE_ONLY_CHUNK = b'"choices":[]'


@dataclass(frozen=True)
class Engine:
    """These are the parts through which a request reaches one run of vLLM."""

    model_name: str
    server: VllmServer
    chunks: ChunkServer
    launched: Launched
    prompts: PromptReader
    primer: Primer


class VllmAnswer:
    """Relays one request. It makes no other call to vLLM first, unless its system prompt is to be primed."""

    def __init__(self, engine: Engine, prefixes: PrefixCache, request: RawRequest, namespace: Namespace) -> None:
        assert request.parsed, "a backend that keeps the cache is given the parsed request"
        self._engine = engine
        self._prefixes = prefixes
        self._request = request
        self._parsed = request.parsed
        """It may lack the prompts until `_read_prompts` has been called."""
        self._namespace = namespace
        self._purge_token = prefixes.purge_token(namespace.tenant)
        self._reader = request.rules.usage_reader(request.choices)
        self._primed = Primed()
        self._skipped: list[str] = []
        self._usage: PromptUsage | None = None
        self._calls_tool = False
        self._has_begun = asyncio.Event()

    async def events(self) -> AsyncGenerator[RelayEvent, None]:
        """Yields what the prompt found, if vLLM has taken it, and then the answer."""
        engine, request = self._engine, self._request
        options = write_options_for(self._parsed.caching, [], WHOLE_PROMPT)
        if not self._parsed.caching.caches_whole_prompt:  # the breakpoints decide what may be stored at all
            await self._read_prompts()
            options = await self._options_with_breakpoints()
        if engine.launched.facts.has_checkpoints:
            self._primed = await engine.primer.prime(request.fields, self._namespace, options, self._purge_token)
        if not self._purge_token.is_current:
            options = WriteOptions(max_cached_tokens=0)
        with closing(engine.chunks.open_ticket(self._namespace_for(options), options)) as ticket:
            ticket.shared_length = self._primed.length
            write_body = partial(engine_body, request, engine.model_name, engine.launched.context, ticket)
            body = await run_blocking(write_body, inline=not request.is_large)
            diagnosis = asyncio.create_task(self._diagnose(ticket))
            try:
                async with aclosing(self._answer(body, ticket, diagnosis)) as events:
                    async for event in events:
                        yield event
            finally:
                diagnosis.cancel()
                if self._reader.is_complete:
                    ticket.note_reply(has_tools=bool(request.fields.get("tools")), calls_tool=self._calls_tool)

    def _namespace_for(self, options: WriteOptions) -> Namespace:
        """Gives a prompt that is not to be cached a random namespace, since vLLM's own caches will keep it anyway."""
        if options.max_cached_tokens:
            return self._namespace
        return private_namespace(self._engine.launched.facts.identity, self._namespace.tenant)

    async def _answer(
        self, body: bytes, ticket: Ticket, diagnosis: asyncio.Task[list[RelayEvent]]
    ) -> AsyncGenerator[RelayEvent, None]:
        server, request = self._engine.server, self._request
        is_first = True
        async with (
            server.client.send(f"/v1/{request.path}", body, relayed_headers(request)) as response,
            aclosing(read_answer(response, self._reader)) as events,
        ):
            if response.status >= 500:
                await self._raise_if_engine_is_lost()
            async for event in events:
                server.note_activity()
                if isinstance(event, RelayedBody | RelayedEvent) and _ABORTED_ENDING in event.content:
                    raise EngineLost(ENGINE_NAME)
                if response.status == 200 and is_first:
                    is_first = False
                    for finding in await self._findings(ticket, diagnosis):
                        yield finding
                if isinstance(event, RelayedEvent) and self._reader.has_failed:
                    await self._raise_if_engine_is_lost()
                if passed_on := self._for_client(event):
                    yield passed_on
                if isinstance(event, RelayedBody):
                    return
        if not self._reader.is_complete:
            raise EngineLost(ENGINE_NAME)

    async def _raise_if_engine_is_lost(self) -> None:
        """vLLM's HTTP server outlives its engine core for a moment, and blames that on each request."""
        try:
            await self._engine.server.client.call("/health")
        except RequestError:
            raise EngineLost(ENGINE_NAME) from None

    def _for_client(self, event: RelayEvent) -> RelayEvent | None:
        """Returns a piece of the answer as the client gets it, or None for usage that only preheat has asked for."""
        if isinstance(event, UpstreamUsage):  # without a report, only vLLM's own caches can have hit
            return replace(event, tier="device")
        assert isinstance(event, RelayedBody | RelayedEvent)
        self._calls_tool = self._calls_tool or _TOOL_CALL_ENDING in event.content
        is_usage_only = isinstance(event, RelayedEvent) and _USAGE_ONLY_CHUNK in event.content
        if is_usage_only and not wants_streamed_usage(self._request.fields):
            return None
        if self._usage is None or (found := _CACHED_TOKENS.search(event.content)) is None:
            return event
        # vLLM takes a system prompt that was computed for this very request for a hit, and counts only one prompt's.
        cached = self._usage.cached
        if not (self._primed.report or len(self._parsed.prompts) > 1):
            cached = min(int(found[1]), self._usage.tokens - 1)  # it computes the last token, even if that has hit
        counts = f'{cached},"cache_write_tokens":{self._usage.written}'.encode()
        return replace(event, content=event.content[: found.start(1)] + counts + event.content[found.end(1) :])

    async def _findings(self, ticket: Ticket, diagnosis: asyncio.Task[list[RelayEvent]]) -> list[RelayEvent]:
        """Returns what the diagnosis has found, or nothing if vLLM has not reported the prompt.

        vLLM's beam search makes requests of its own, which carry no ticket.
        """
        if not any(ticket.reports):
            seconds = 0 if self._request.fields.get("use_beam_search") else _REPORT_SECONDS
            try:
                await asyncio.wait_for(ticket.report(), seconds)
            except TimeoutError:
                return []
        self._has_begun.set()
        return await diagnosis

    async def _diagnose(self, ticket: Ticket) -> list[RelayEvent]:
        """Reads the prompt, places its breakpoints and explains its miss, while vLLM tokenizes and computes."""
        await asyncio.sleep(_HEAD_START_SECONDS)
        await self._read_prompts()
        if ticket.write_options.max_cached_tokens == WHOLE_PROMPT:
            ticket.write_options = await self._options_with_breakpoints()
        await ticket.report()
        if self._request.choices > 1:  # the prompts that vLLM has begun by its first token are those that count
            await self._has_begun.wait()
        reports = list(filter(None, ticket.reports))
        if len(reports) > 1:  # a prompt's choices share one prefill
            reports = list({digest_tokens(report.tokens): report for report in reversed(reports)}.values())[::-1]
        if not reports:
            return []
        options = ticket.write_options = ticket.write_options.up_to(max(len(report.tokens) for report in reports))
        started = await self._started([self._before_priming(report) for report in reports], options)
        self._usage = started.usage
        max_age = min(self._prefixes.max_age, options.retention.max_age)
        lifetimes = {pin.length: min(pin.seconds, max_age) for pin in sorted(options.pins)}
        context = self._engine.launched.context
        facts = PromptFacts(started.usage.tokens, digest_tokens(started.prompt), context, lifetimes, self._skipped)
        return [facts, started]

    async def _read_prompts(self) -> None:
        self._request = await self._request.with_prompts()
        assert self._request.parsed
        self._parsed = self._request.parsed

    async def _options_with_breakpoints(self) -> WriteOptions:
        options, are_placed = await self._engine.prompts.write_options(self._parsed, self._namespace)
        if not are_placed or (not self._parsed.prompts and has_breakpoints(self._request.fields)):
            self._skipped.append("cache_control")
        return options

    def _before_priming(self, report: PromptReport) -> PromptReport:
        """Returns the report as it would have been, had the system prompt not been sent ahead of the request."""
        earlier = self._primed.report
        if earlier is None or sum(report.hits.values()) > self._primed.length:
            return report
        return replace(report, lookup=earlier.lookup, hits=earlier.hits)

    async def _started(self, reports: list[PromptReport], options: WriteOptions) -> Started:
        """Adds up the hits and misses of all the request's prompts."""
        hits: Counter[str] = Counter()
        lost: Counter[Cause] = Counter()
        first_divergence = None
        written = 0
        hit_tokens = self._engine.launched.facts.hit_tokens
        for report in reports:
            cached = sum(report.hits.values())
            stored = replace(options, max_cached_tokens=cached) if report.uncached_reason else options
            prompt = engine_prompt(self._parsed, report.tokens, self._namespace, stored)
            lost_of_prompt, divergence = await self._engine.prompts.diagnose(prompt, report.lookup, cached)
            hits.update(report.hits)
            lost.update(lost_of_prompt)
            first_divergence = first_divergence or divergence
            # A prompt that hits whole has its last token computed again, which stores nothing.
            new_blocks = min(len(report.tokens), stored.max_cached_tokens) // hit_tokens - math.ceil(
                cached / hit_tokens
            )
            written += max(new_blocks, 0) * hit_tokens
        usage = PromptUsage(sum(len(report.tokens) for report in reports), hits, written)
        return Started(usage, lost, reports[0].tokens, self._request.choices, first_divergence)
