"""Answers chat and completions through a managed vLLM."""

import asyncio
import time
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing

from preheat.backends.base import Capabilities, RelayingBackend
from preheat.backends.managed.backend import ManagedBackend
from preheat.backends.relay import RawRequest
from preheat.backends.relaying.requests import with_sorted_tools
from preheat.backends.vllm.answer import Engine, VllmAnswer
from preheat.backends.vllm.bodies import check_request, has_media, prompt_fields
from preheat.backends.vllm.chunks import ChunkServer
from preheat.backends.vllm.launch import Launcher
from preheat.backends.vllm.priming import Primer
from preheat.backends.vllm.prompts import PromptReader, engine_prompt
from preheat.backends.vllm.server.supervisor import VllmServer
from preheat.cache import Cache
from preheat.config.settings import UpstreamKind
from preheat.errors import EngineLost, InvalidRequest
from preheat.events import Explanation, PromptUsage, RelayEvent
from preheat.frontend.prompt_codec import checked_array
from preheat.identity import CacheScope, ModelIdentity, derive_namespace
from preheat.utils.tokens import digest_tokens
from preheat.utils.units import format_size

_SHUTDOWN_DRAIN_SECONDS = 30
_UNLINKED_SECONDS = 10  # a vLLM whose engine core has died gets this long to say why, and to end by itself


class VllmBackend(ManagedBackend, RelayingBackend):
    """Serves a checkpoint on vLLM, whose offloading keeps the KV in the tiers.

    The other APIs are bridged to chat completions. vLLM's own stored responses would know no tenants and no purges.
    """

    kind = "vllm"
    device = "vLLM"
    capabilities = Capabilities(
        media=("image_url", "input_audio"),  # vLLM refuses one that its model cannot read
        relayed_routes=("chat/completions", "completions"),
        keeps_relayed_state=True,
    )
    context: int
    identity: ModelIdentity
    _server: VllmServer

    def __init__(
        self, name: str, server: VllmServer, launcher: Launcher, *, sorts_tools: bool, fetches_media: bool
    ) -> None:
        self._name = name
        self._server = server
        self._launcher = launcher
        self._sorts_tools = sorts_tools
        self._fetches_media = fetches_media
        self._chunks: ChunkServer | None = None
        self._in_flight = 0
        self._last_linked = 0.0

    @property
    def summary(self) -> str:
        parsers = self._launcher.parsers
        return (
            f"vLLM {self._engine.launched.facts.version}, {self.context:,} tokens, cached as {self._cache_mode} "
            f"through {format_size(self._launcher.region_bytes)} of shared memory; "
            f"tool parser {parsers.tools or 'none'}, reasoning parser {parsers.reasoning or 'none'}"
        )

    @property
    def details(self) -> Mapping[str, object]:
        facts = self._engine.launched.facts
        return {
            "version": facts.version,
            "pid": self._server.pid,
            "cache_mode": self._cache_mode,
            "block_tokens": facts.hit_tokens,
            "region_bytes": self._launcher.region_bytes,
            "tool_parser": self._launcher.parsers.tools,
            "reasoning_parser": self._launcher.parsers.reasoning,
            "restarts": self._server.restarts,
        }

    @property
    def server_kinds(self) -> set[UpstreamKind]:
        return {"vllm"}

    @property
    def _cache_mode(self) -> str:
        return "pages and checkpoints" if self._engine.launched.facts.has_checkpoints else "pages"

    async def start(self) -> None:
        self._chunks = ChunkServer(self._server.folder)
        await self._server.start(self._launch)

    def attach(self, cache: Cache) -> None:
        super().attach(cache)
        self._engine.chunks.attach(cache)
        if text := self._launcher.files.text:
            text.token_memory.max_age = cache.prefixes.max_age
        self._server.supervise(self._launch, self._on_tick, self._is_in_use)

    async def relay(self, request: RawRequest, scope: CacheScope) -> AsyncGenerator[RelayEvent, None]:
        request = self._checked(request)
        answer = VllmAnswer(self._engine, self.cache.prefixes, request, derive_namespace(self.identity, scope))
        if not self._is_in_use():
            self._server.note_activity()
        self._in_flight += 1
        try:
            async with aclosing(answer.events()) as events:
                async for event in events:
                    yield event
        except EngineLost:
            self._raise_if_closing()
            raise
        finally:
            self._in_flight -= 1

    async def explain(self, request: RawRequest, scope: CacheScope) -> Explanation:
        """Looks in the tiers. vLLM's own caches cannot be asked, and hold little that the tiers do not."""
        request = await self._checked(request).with_prompts()
        assert request.parsed
        engine = self._engine
        if len(request.parsed.prompts) > 1 or has_media(request.fields):
            raise InvalidRequest("Only one prompt, with no media, can be explained.", param=request.parsed.prompt_field)
        namespace = derive_namespace(self.identity, scope)
        tokens = await self._tokenize(request)
        if not tokens:
            raise InvalidRequest("The model makes no tokens of the prompt.", param=request.parsed.prompt_field)
        options, _ = await engine.prompts.write_options(request.parsed, namespace)
        lookup = await engine.chunks.find(namespace, tokens)
        hit_tokens = engine.launched.facts.hit_tokens
        cached = min(lookup.cached, len(tokens)) // hit_tokens * hit_tokens if options.max_cached_tokens else 0
        cached = min(cached, len(tokens) - 1)
        hits = PromptUsage.of(len(tokens), cached, lookup.tokens_by_tier, 0).hits
        prompt = engine_prompt(request.parsed, tokens, namespace, options)
        lost, divergence = await engine.prompts.diagnose(prompt, lookup, cached)
        tiers = {tier: count for tier, count in hits.items() if count}
        return Explanation("tokens", len(tokens), tiers, lost, digest_tokens(tokens), divergence)

    async def count_tokens(self, request: RawRequest) -> int:
        return len(await self._tokenize(await self._checked(request).with_prompts()))

    async def forget(self, tenant: str | None) -> None:
        """vLLM's own caches cannot drop one tenant's blocks. The next tickets have another salt, so those never hit."""
        self._engine.primer.forget(tenant)
        if text := self._launcher.files.text:
            text.token_memory.forget(tenant)

    async def _launch(self) -> None:
        """Starts vLLM, and sets up all that depends on what the new process reports."""
        server, chunks = self._server, self._chunks
        assert chunks
        launched = await self._launcher.launch(server, chunks)
        self.context = launched.context
        self.identity = launched.facts.identity
        prompts = await asyncio.to_thread(PromptReader, self._launcher.files.text, launched.facts, self.context)
        self._engine = Engine(self._name, server, chunks, launched, prompts, Primer(server.client, chunks))

    def _checked(self, request: RawRequest) -> RawRequest:
        """Returns the request with its tools in the order in which they are sent, unless it must be refused."""
        self._server.raise_if_unavailable()
        check_request(request, fetches_media=self._fetches_media)
        return with_sorted_tools(request) if self._sorts_tools else request

    async def _tokenize(self, request: RawRequest) -> Sequence[int]:
        fields = prompt_fields(request.fields)
        if request.parsed and request.parsed.prompts:
            prompt = request.parsed.prompts[0]
            if isinstance(prompt, tuple):
                return checked_array(prompt, self._launcher.files.vocabulary, "prompt")
            if isinstance(prompt, str):  # the body may have it in a list
                fields["prompt"] = prompt
        return await self._server.client.tokenize(fields, is_large=request.is_large)

    def _on_tick(self) -> None:
        self._engine.primer.expire(self.cache.prefixes.max_age)
        if self._engine.chunks.is_linked:
            self._last_linked = time.monotonic()
        elif self._server.is_draining or time.monotonic() - self._last_linked > _UNLINKED_SECONDS:
            self._server.abort("has lost its link to the cache")
            self._last_linked = time.monotonic()  # a process that holds a GPU takes a while to end

    def _is_in_use(self) -> bool:
        return self._in_flight > 0 or self._engine.primer.is_busy

    async def _close(self) -> None:
        was_running = not self.unavailable_reason
        self._server.stop_supervising()
        if self._chunks and was_running:
            await self._server.client.close()  # vLLM drops the requests that are left, and hands over their chunks
            await self._chunks.drain(_SHUTDOWN_DRAIN_SECONDS)
        await self._server.close()
        if self._chunks:
            await self._chunks.close()
