"""Answers chat and completions through a managed llama-server."""

import asyncio
import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from preheat.backends.base import Capabilities, StoredState
from preheat.backends.llamacpp.client import EngineLost
from preheat.backends.llamacpp.flags import Flags
from preheat.backends.llamacpp.landmarks import Landmarks
from preheat.backends.llamacpp.launch import Launcher
from preheat.backends.llamacpp.prompt_codec import LlamaPromptCodec
from preheat.backends.llamacpp.schemas import check_reply, promises_a_schema
from preheat.backends.llamacpp.server import LlamaServer
from preheat.backends.llamacpp.slot_generation import SlotGeneration
from preheat.backends.llamacpp.slots import SlotPrompt
from preheat.backends.llamacpp.transfers import COUNTERS
from preheat.backends.llamacpp.wire import prompt_body, sampling_body
from preheat.backends.token_backend import Generation, TokenBackend
from preheat.cache import Cache, LookupResult
from preheat.errors import RequestError, Unavailable
from preheat.events import Delta
from preheat.frontend.engine_request import EngineRequest, SequenceFinished
from preheat.frontend.input_processor import InputProcessor
from preheat.identity import ModelIdentity, Namespace

logger = logging.getLogger(__name__)

_CLOSE_SECONDS = 30
_CLOSE_SECONDS_PER_SAVE_SECOND = 10  # rewinding, and writing to the disk, take several times the save itself
_MEDIA = {"vision": "image_url", "audio": "input_audio"}


class LlamaBackend(TokenBackend):
    kind = "llama.cpp"
    device = "llama-server"
    context: int
    identity: ModelIdentity

    def __init__(self, server: LlamaServer, flags: Flags) -> None:
        self._server = server
        self._launcher = Launcher(server, flags)
        self._jobs: list[SlotGeneration] = []
        self._media_requests = 0
        self._is_attached = False
        self._closing: asyncio.Task[None] | None = None

    @property
    def unavailable_reason(self) -> str | None:
        return self._server.fault

    @property
    def summary(self) -> str:
        slots, build = len(self._keeper.slots.all), self._launched.props["build_info"]
        return f"llama.cpp {build}, {slots} slots of {self.context:,} tokens, cached as {self._cache_mode}"

    @property
    def details(self) -> Mapping[str, object]:
        keeper = self._keeper
        return {
            "build": self._launched.props["build_info"],
            "pid": self._server.pid,
            "slots": len(keeper.slots.all),
            "cache_mode": self._cache_mode,
            "fallback": keeper.engine.probe.fallback,
            "in_slot_checkpoints": self._launched.has_checkpoints,
            **(keeper.transfers.counts if keeper.transfers else dict.fromkeys(COUNTERS, 0)),
            "restarts": self._server.restarts,
            "media_requests": self._media_requests,
        }

    @property
    def _cache_mode(self) -> str:
        engine = self._keeper.engine
        if engine.needs_checkpoints:
            return "pages and checkpoints"
        return "pages" if engine.is_paged else "slot affinity"

    async def start(self) -> None:
        await self._server.start(self._launch)

    def attach(self, cache: Cache) -> None:
        super().attach(cache)
        self._keeper = self._launched.slot_cache(cache.prefixes)
        self._is_attached = True
        self._server.supervise(self._relaunch, lambda: self._keeper.tend(), self._is_in_use)

    async def open_choices(self, engine_request: EngineRequest) -> list[Generation]:
        keeper, request = self._keeper, engine_request.request
        shared, prompt = await self._codec.run(self._body_and_prompt, engine_request)
        self._media_requests += prompt.has_media
        bodies = [shared | sampling_body(engine_request, choice, self.context) for choice in range(request.choices)]
        return [self._generation(SlotGeneration(keeper, prompt, body, request.logprobs)) for body in bodies]

    async def find(self, engine_request: EngineRequest) -> LookupResult:
        prompt = await self._codec.run(self._landmarks.slot_prompt, engine_request)
        return self._keeper.with_slots(prompt, await self._keeper.find_in_tiers(prompt))

    async def check_reply(self, engine_request: EngineRequest, deltas: Sequence[Delta]) -> bool:
        request = engine_request.request
        if not promises_a_schema(request.constraint):
            return True
        return await asyncio.to_thread(check_reply, request.constraint, deltas, may_be_cut=bool(request.stop))

    def shared_searches(self, engine_request: EngineRequest) -> list[tuple[Namespace, StoredState]]:
        """Also searches the namespace in which an earlier release stored this scope's snapshots."""
        searches = super().shared_searches(engine_request)
        transfers = self._keeper.transfers
        if engine_request.former_namespace and transfers:
            former_state = StoredState.WHOLE_SLOTS if transfers.store.former_is_whole else StoredState.PAGES
            searches.append((engine_request.former_namespace, former_state))
        return searches

    async def forget(self, tenant: str | None) -> None:
        self._codec.forget(tenant)
        self._landmarks.forget(tenant)
        await asyncio.to_thread(self._server.staging.drop_spare)

    async def close(self) -> None:
        self._closing = self._closing or asyncio.create_task(self._close())
        await self._closing

    async def _relaunch(self) -> None:
        await self._launch()
        self._keeper = self._launched.slot_cache(self.cache.prefixes)

    async def _launch(self) -> None:
        self._launched = launched = await self._launcher.launch()
        client, props = self._server.client, launched.props
        vocabulary = (await client.call("/v1/models"))["data"][0]["meta"]["n_vocab"]
        self.context, self.identity = launched.context, launched.identity
        needs_checkpoints = launched.engine.needs_checkpoints
        self.capabilities = Capabilities(
            media={part for modality, part in _MEDIA.items() if props.get("modalities", {}).get(modality)},
            stored_state=StoredState.PAGES_AND_CHECKPOINTS if needs_checkpoints else StoredState.PAGES,
        )
        self._codec = LlamaPromptCodec(client.blocking, props, vocabulary)
        self._landmarks = Landmarks(self._codec, needs_checkpoints=needs_checkpoints)
        self.input_processor = InputProcessor(
            self._codec,
            self.identity,
            self.context,
            engine_parses_chat=True,
            former_identity=launched.former_identity,
        )

    def _body_and_prompt(self, engine_request: EngineRequest) -> tuple[dict[str, Any], SlotPrompt]:
        """Does both blocking steps of starting a prompt, so that they take one trip to a thread."""
        return prompt_body(engine_request), self._landmarks.slot_prompt(engine_request)

    def _is_in_use(self) -> bool:
        return self._keeper.is_busy or any(job.is_running for job in self._jobs)

    async def _generation(self, job: SlotGeneration) -> Generation:
        self._server.check()
        if job.keeper is not self._keeper:
            raise EngineLost
        earlier = list(self._jobs)
        self._jobs.append(job)
        try:
            await job.begin(earlier)
            while True:
                event = await job.events.get()
                if isinstance(event, RequestError):
                    if self._closing and self.unavailable_reason:
                        raise Unavailable(self.unavailable_reason)
                    raise event
                yield event
                if isinstance(event, SequenceFinished):
                    return
        finally:
            job.abandoned = True
            if job.task:
                job.task.add_done_callback(lambda _: self._jobs.remove(job))
            else:
                job.prefilled.set()
                self._jobs.remove(job)

    async def _close(self) -> None:
        was_running = self._is_attached and not self.unavailable_reason
        self._server.stop_supervising()
        for job in self._jobs:
            job.abandoned = True
        if was_running:
            await self._server.end_if_frozen(probes=1)
            await self._save_slots()
        await self._server.close()

    async def _save_slots(self) -> None:
        keeper = self._keeper
        lengths = [slot.contents.length for slot in keeper.slots.all if slot.contents]
        seconds = _CLOSE_SECONDS + _CLOSE_SECONDS_PER_SAVE_SECOND * sum(map(keeper.engine.costs.save, lengths))
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while keeper.save_for_shutdown() or keeper.is_busy:
                    await asyncio.sleep(0.01)
                return
        logger.warning("llama-server's slots were not all saved in %d s, so the next start computes the rest", seconds)
