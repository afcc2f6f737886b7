"""Answers chat and completions through a managed llama-server."""

import asyncio
import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from preheat.backends.base import Capabilities, StoredState
from preheat.backends.llamacpp.adapter_misses import AdapterMisses, with_adapters_blamed
from preheat.backends.llamacpp.http.bodies import prompt_body, sampling_body, stops_of_our_own
from preheat.backends.llamacpp.http.chunks import ReplyReader
from preheat.backends.llamacpp.http.client import ENGINE_NAME
from preheat.backends.llamacpp.landmarks import Landmarks
from preheat.backends.llamacpp.launch import Launcher
from preheat.backends.llamacpp.model.gguf import read_infill_format
from preheat.backends.llamacpp.prompt_codec import LlamaPromptCodec
from preheat.backends.llamacpp.schemas.rewrite import lost_places
from preheat.backends.llamacpp.server.flags import Flags
from preheat.backends.llamacpp.server.supervisor import LlamaServer
from preheat.backends.llamacpp.slots.generation import SlotGeneration
from preheat.backends.llamacpp.slots.pool import SlotPrompt
from preheat.backends.llamacpp.slots.transfers import COUNTERS
from preheat.backends.managed.backend import ManagedBackend
from preheat.backends.token_backend import Generation, TokenBackend
from preheat.cache import Cache, LookupResult, WriteOptions
from preheat.chat import OutputConstraint
from preheat.errors import EngineLost, RequestError
from preheat.frontend.engine_request import EngineRequest, PrefillDone, PrefillStarted, SequenceFinished
from preheat.frontend.input_processor import InputProcessor
from preheat.identity import ModelIdentity, Namespace, private_namespace

logger = logging.getLogger(__name__)

# At shutdown, the slots get a fixed time to be saved, plus a multiple of the time that their saves should take.
_SHUTDOWN_BASE_SECONDS = 30
_SHUTDOWN_SAVE_FACTOR = 10  # rewinding, and writing to the disk, take several times the save itself
_SHUTDOWN_POLL_SECONDS = 0.01

_PART_TYPES_BY_MODALITY = {"vision": "image_url", "audio": "input_audio"}


class LlamaBackend(ManagedBackend, TokenBackend):
    """Serves a GGUF text model. llama-server computes, and a `SlotCache` moves its slots to and from the tiers.

    When llama-server is restarted, all that describes the process is made anew: the slot cache, the codec and the
    input processor.
    """

    kind = "llama.cpp"
    device = "llama-server"
    context: int
    identity: ModelIdentity
    _server: LlamaServer

    def __init__(self, server: LlamaServer, flags: Flags) -> None:
        self._server = server
        self._launcher = Launcher(server, flags)
        self._generations: list[SlotGeneration] = []
        """The generations that are waiting or running, in their order of arrival."""
        self._media_requests = 0
        self._is_attached = False

    @property
    def summary(self) -> str:
        build = self._launched.props["build_info"]
        slots = len(self._slot_cache.slots.all)
        return f"llama.cpp {build}, {slots} slots of {self.context:,} tokens, cached as {self._cache_mode}"

    @property
    def details(self) -> Mapping[str, object]:
        slot_cache = self._slot_cache
        transfer_counts = slot_cache.transfers.counts if slot_cache.transfers else dict.fromkeys(COUNTERS, 0)
        return {
            "build": self._launched.props["build_info"],
            "pid": self._server.pid,
            "slots": len(slot_cache.slots.all),
            "cache_mode": self._cache_mode,
            "fallback": slot_cache.engine.probe.fallback,
            "in_slot_checkpoints": self._launched.has_in_slot_checkpoints,
            **transfer_counts,
            "restarts": self._server.restarts,
            "media_requests": self._media_requests,
            "adapter_scales": self._launched.adapters.default_scales,
        }

    @property
    def _cache_mode(self) -> str:
        """Names the form in which the model's state is cached. With slot affinity, it never leaves its slot."""
        engine = self._slot_cache.engine
        if engine.needs_checkpoints:
            return "pages and checkpoints"
        return "pages" if engine.is_paged else "slot affinity"

    async def start(self) -> None:
        await self._server.start(self._launch)

    def attach(self, cache: Cache) -> None:
        super().attach(cache)
        self._slot_cache = self._launched.build_slot_cache(cache.prefixes)
        self._is_attached = True
        self._server.supervise(self._relaunch, self._on_tick, self._is_in_use)

    async def open_choices(self, engine_request: EngineRequest) -> list[Generation]:
        request = engine_request.request
        # This is read before the wait, so that a restart during the wait is noticed when the generation starts.
        slot_cache = self._slot_cache
        common_body, prompt = await self._codec.run(self._body_and_prompt, engine_request)
        if prompt.has_media:
            self._media_requests += 1
        cached_otherwise = await self._adapter_misses.longest_hit(slot_cache, engine_request, prompt)
        self._adapter_misses.note_use(prompt)
        end_tokens = frozenset() if request.ignore_eos else engine_request.infill_end_tokens
        choices = []
        for choice in range(request.choices):
            body = common_body | sampling_body(engine_request, choice, self.context)
            reader = ReplyReader(request.logprobs, stops_of_our_own(engine_request), end_tokens, request.min_tokens)
            choices.append(self._generate_choice(SlotGeneration(slot_cache, prompt, body, reader), cached_otherwise))
        return choices

    async def find(self, engine_request: EngineRequest) -> LookupResult:
        prompt = await self._codec.run(self._slot_prompt, engine_request)
        lookup = self._slot_cache.add_slot_hits(prompt, await self._slot_cache.find_in_tiers(prompt))
        cached_otherwise = await self._adapter_misses.longest_hit(self._slot_cache, engine_request, prompt)
        return with_adapters_blamed(lookup, cached_otherwise)

    def narrow_namespace(self, engine_request: EngineRequest) -> EngineRequest:
        """Moves a prompt to the namespace of its adapters. An earlier release stored only the default ones' KV."""
        adapters = self._launched.adapters
        scales = adapters.scales(engine_request.request.adapters)
        if not scales:
            return engine_request
        if not adapters.is_cacheable(scales):
            return self._uncached(engine_request)
        return replace(
            engine_request,
            namespace=adapters.namespace(engine_request.namespace, scales),
            base_namespace=engine_request.namespace,
            former_namespace=engine_request.former_namespace if scales == adapters.default_scales else None,
        )

    def unenforced_keywords(self, constraint: OutputConstraint) -> list[str]:
        return lost_places(constraint)

    def needs_reply_check(self, constraint: OutputConstraint) -> bool:
        """Has every promise checked, since llama-server may drop a whole grammar without a word."""
        return constraint.schema is not None or any(tool.strict for tool in constraint.tools)

    def shared_searches(self, engine_request: EngineRequest) -> list[tuple[Namespace, StoredState]]:
        """Also searches the namespace in which an earlier release stored this scope's snapshots."""
        searches = super().shared_searches(engine_request)
        transfers = self._slot_cache.transfers
        if engine_request.former_namespace and transfers:
            former_state = StoredState.WHOLE_SLOTS if transfers.store.former_is_whole else StoredState.PAGES
            searches.append((engine_request.former_namespace, former_state))
        return searches

    async def forget(self, tenant: str | None) -> None:
        self._codec.forget(tenant)
        self._landmarks.forget(tenant)
        self._adapter_misses.forget(tenant)
        await asyncio.to_thread(self._server.staging.drop_spare)

    async def _launch(self) -> None:
        """Starts llama-server, and sets up all that depends on what the new process reports."""
        launched = await self._launcher.launch()
        self._launched = launched
        client = self._server.client
        vocabulary = await client.vocabulary_size()
        infill_format = await asyncio.to_thread(read_infill_format, self._server.model)
        self.context = launched.context
        self.identity = launched.identity
        needs_checkpoints = launched.engine.needs_checkpoints
        modalities = launched.props.get("modalities", {})
        self.capabilities = Capabilities(
            media={part_type for modality, part_type in _PART_TYPES_BY_MODALITY.items() if modalities.get(modality)},
            stored_state=StoredState.PAGES_AND_CHECKPOINTS if needs_checkpoints else StoredState.PAGES,
            applies_adapters=True,
        )
        self._adapter_misses = AdapterMisses(launched.adapters)
        self._codec = LlamaPromptCodec(client.blocking, launched.props, vocabulary)
        self._codec.infill_format = infill_format
        self._landmarks = Landmarks(self._codec, needs_checkpoints=needs_checkpoints)
        self.input_processor = InputProcessor(
            self._codec,
            self.identity,
            self.context,
            engine_parses_chat=True,
            former_identity=launched.former_identity,
        )

    async def _relaunch(self) -> None:
        """Replaces a llama-server that has ended. Its slots went with it, so the new one gets a new slot cache."""
        await self._launch()
        self._slot_cache = self._launched.build_slot_cache(self.cache.prefixes)

    def _on_tick(self) -> None:
        """Lets the present slot cache, which every restart replaces, save and clear its idle slots."""
        self._slot_cache.maintain_idle_slots()

    def _uncached(self, engine_request: EngineRequest) -> EngineRequest:
        """Returns a prompt that neither reads nor writes any cache, and whose answer says so."""
        request = engine_request.request
        return replace(
            engine_request,
            request=replace(request, unrendered=(*request.unrendered, "cache")),
            namespace=private_namespace(self.identity, engine_request.namespace.tenant),
            former_namespace=None,
            write_options=WriteOptions(max_cached_tokens=0),
            breakpoints=(),
        )

    def _body_and_prompt(self, engine_request: EngineRequest) -> tuple[dict[str, Any], SlotPrompt]:
        """Does both blocking steps of starting a prompt, so that they take one trip to a thread."""
        return prompt_body(engine_request), self._slot_prompt(engine_request)

    def _slot_prompt(self, engine_request: EngineRequest) -> SlotPrompt:
        adapter_scales = self._launched.adapters.scales(engine_request.request.adapters)
        return self._landmarks.slot_prompt(engine_request, adapter_scales)

    def _is_in_use(self) -> bool:
        return self._slot_cache.is_busy or any(generation.is_running for generation in self._generations)

    async def _generate_choice(self, generation: SlotGeneration, cached_otherwise: int) -> Generation:
        """Starts a generation, and yields its outputs. Closing the generator tells the generation to stop.

        `cached_otherwise` is the number of the prompt's tokens that would hit with other adapters.
        """
        self._server.raise_if_unavailable()
        if generation.slot_cache is not self._slot_cache:  # it was made for a llama-server that has since been replaced
            raise EngineLost(ENGINE_NAME)
        earlier = list(self._generations)
        self._generations.append(generation)
        try:
            await generation.begin(earlier)
            while True:
                output = await generation.events.get()
                if isinstance(output, RequestError):
                    self._raise_if_closing()
                    raise output
                if cached_otherwise and isinstance(output, PrefillStarted | PrefillDone):
                    output = replace(output, lookup=with_adapters_blamed(output.lookup, cached_otherwise))
                yield output
                if isinstance(output, SequenceFinished):
                    return
        finally:
            self._abandon(generation)

    def _abandon(self, generation: SlotGeneration) -> None:
        """Marks a generation as no longer read. One that has a slot stays listed until it has given the slot back."""
        generation.is_abandoned = True
        if generation.task:
            generation.task.add_done_callback(lambda _: self._generations.remove(generation))
        else:
            generation.prefilled.set()  # others may be waiting for a prefill that will now never run
            self._generations.remove(generation)

    async def _close(self) -> None:
        was_running = self._is_attached and not self.unavailable_reason
        self._server.stop_supervising()
        for generation in self._generations:
            generation.is_abandoned = True
        if was_running:
            await self._server.end_if_frozen(probes=1)  # saving from a frozen process would only run out the time
            await self._save_slots()
        await self._server.close()

    async def _save_slots(self) -> None:
        """Saves the slots' unsaved tokens at shutdown, and gives up with a warning if that takes too long."""
        slot_cache = self._slot_cache
        lengths = [slot.contents.length for slot in slot_cache.slots.all if slot.contents]
        expected_seconds = sum(slot_cache.engine.costs.save_seconds(length) for length in lengths)
        timeout_seconds = _SHUTDOWN_BASE_SECONDS + _SHUTDOWN_SAVE_FACTOR * expected_seconds
        try:
            async with asyncio.timeout(timeout_seconds):
                while slot_cache.save_for_shutdown() or slot_cache.is_busy:
                    await asyncio.sleep(_SHUTDOWN_POLL_SECONDS)
        except TimeoutError:
            logger.warning(
                "llama-server's slots were not all saved in %d s, so the next start computes the rest", timeout_seconds
            )
