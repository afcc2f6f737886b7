"""Starts llama-server for a text model, with a context that fits, and builds what looks after its slots."""

import asyncio
import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from preheat.backends.llamacpp import flags as names
from preheat.backends.llamacpp.costs import Costs
from preheat.backends.llamacpp.engine import SlotEngine
from preheat.backends.llamacpp.flags import Flags
from preheat.backends.llamacpp.gguf import ModelFacts, content_hash, shards
from preheat.backends.llamacpp.identity import first_release_identity, model_identity, uses_long_rope
from preheat.backends.llamacpp.probe import PROBE_LENGTH, Probe, ProbeResult
from preheat.backends.llamacpp.process import free_device_memory
from preheat.backends.llamacpp.rewinds import RewindRules
from preheat.backends.llamacpp.server import LlamaServer
from preheat.backends.llamacpp.sizing import AGENT_CONTEXT, MOST_SLOTS, SMALL_CONTEXT, Room, Size, choose_size
from preheat.backends.llamacpp.slot_cache import SlotCache
from preheat.backends.llamacpp.slot_store import SlotStore
from preheat.backends.llamacpp.slots import Slots
from preheat.backends.llamacpp.staging import Staging
from preheat.backends.llamacpp.transfers import Transfers
from preheat.cache import PrefixCache
from preheat.errors import StartupError
from preheat.identity import ModelIdentity
from preheat.kv_layout import PAGE_SIZE
from preheat.utils.memory import available_memory
from preheat.utils.units import format_size

logger = logging.getLogger(__name__)

_MEASURING_CONTEXT = 2048


@dataclass(frozen=True)
class Launched:
    props: Mapping[str, Any]
    engine: SlotEngine
    staging: Staging
    window: int | None
    """A checkpoint needs this many tokens of a sliding window, or all that were saved if it is None."""
    identity: ModelIdentity
    former_identity: ModelIdentity | None
    has_checkpoints: bool
    """It is False if llama-server's in-slot checkpoints are turned off."""

    @property
    def context(self) -> int:
        return _context_of(self.props)

    def slot_cache(self, cache: PrefixCache) -> SlotCache:
        """Builds what moves this llama-server's slots to and from the cache."""
        engine, transfers = self.engine, None
        if slot_format := engine.probe.format:
            kept_cells = self.window + PAGE_SIZE if self.window else None
            was_whole = _was_whole(engine.probe)
            store = SlotStore(
                cache, self.staging, slot_format, engine.costs.cost_model, window=kept_cells, former_is_whole=was_whole
            )
            transfers = Transfers(engine, store, self.staging, cache)
        return SlotCache(engine, Slots(self.props["total_slots"]), transfers, cache)


class Launcher:
    def __init__(self, server: LlamaServer, flags: Flags) -> None:
        self._server = server
        self._flags = flags
        self._probe = Probe(server.client, server.staging)
        self._size_flags: list[str] | None = None

    async def launch(self) -> Launched:
        """All but the size is learned afresh, since the program or the model may have been replaced."""
        server, flags = self._server, self._flags
        fingerprint = await asyncio.to_thread(content_hash, server.model)
        facts = await asyncio.to_thread(ModelFacts.read, server.model)
        if self._size_flags is None:
            self._size_flags = await self._choose_size(facts)
        limit = flags.count(*names.CHECKPOINTS)
        rules = RewindRules()._replace(micro_batch=flags.count(*names.MICRO_BATCH) or RewindRules().micro_batch)
        rules = rules if limit is None else rules._replace(limit=limit)

        props, probe = await self._launch_and_examine(rules)
        if probe.checkpoints_leak:
            logger.warning(
                "This llama-server keeps a slot's checkpoints after it is cleared, which could pass state between "
                "tenants. They are turned off, so %s resumes only from preheat's own",
                server.model.name,
            )
            rules = rules._replace(limit=0)
            props, probe = await self._launch_and_examine(rules)
        if probe.fallback:
            logger.warning(
                "%s falls back to slot affinity, with nothing in the tiers: %s", server.model, probe.fallback
            )
        window = None if flags.has("--swa-full") else facts.sliding_window
        engine = await self._engine(props, probe, rules, window)
        identity, former = await asyncio.to_thread(self._identities, fingerprint, props, probe, facts)
        if fingerprint != await asyncio.to_thread(content_hash, server.model):
            raise StartupError(f"{server.model} changed while it was loading. Start again.")
        return Launched(props, engine, server.staging, window, identity, former, rules.limit > 0)

    async def _launch_and_examine(self, rules: RewindRules) -> tuple[Mapping[str, Any], ProbeResult]:
        assert self._size_flags is not None
        words = [*self._flags.words_without(*names.CHECKPOINTS), *self._size_flags]
        props = await self._server.launch([*words, "--ctx-checkpoints", str(rules.limit)])
        return props, await self._probe.examine(props["total_slots"])

    async def _choose_size(self, facts: ModelFacts) -> list[str]:
        """Returns flags for whichever of the slots and the context the operator has left open."""
        flags, name = self._flags, self._server.model.name
        slots = flags.count(*names.SLOTS)
        slot_flags = [] if flags.has(*names.SLOTS) else ["-np", str(MOST_SLOTS)]
        if flags.has(*names.CONTEXT):
            return slot_flags
        if facts.context is None:
            logger.warning("%s does not state its context, so it gets %d tokens. -c sets it", name, SMALL_CONTEXT)
        own_context = facts.context or SMALL_CONTEXT
        size = Size(slots or MOST_SLOTS, own_context)
        if own_context > SMALL_CONTEXT:
            token_bytes, room = await self._measure()
            size = choose_size(own_context, token_bytes, room, slots if slot_flags else size.slots)
            level = logging.WARNING if size.context < min(own_context, AGENT_CONTEXT) else logging.INFO
            message = "%s gets %d slots of %s tokens. Its own context is %s, and its KV takes %s a token. %s"
            advice = '--llama-args "-np SLOTS -c TOKENS_IN_ALL" chooses otherwise'
            figures = (size.slots, f"{size.context:,}", f"{own_context:,}", format_size(token_bytes))
            logger.log(level, message, name, *figures, advice)
        return ["-np", str(size.slots)] * bool(slot_flags) + ["-c", str(size.slots * size.context)]

    async def _measure(self) -> tuple[int, Room]:
        """Loads the model with a small context, to see what a token takes and how much memory the weights leave.

        The projector is left out, since some builds cannot save a slot with it.
        """
        server, flags = self._server, self._flags
        projector = flags.value(*names.PROJECTOR)
        projector_bytes = await asyncio.to_thread(os.path.getsize, projector) if projector else 0
        weights = await asyncio.to_thread(lambda: sum(shard.stat().st_size for shard in shards(server.model)))
        host, before = available_memory(), await self._free_device_memory()
        slots = flags.count(*names.SLOTS) or MOST_SLOTS
        words = flags.words_without(*names.SLOTS, *names.PROJECTOR)
        await server.launch([*words, "-np", str(slots), "-c", str(slots * _MEASURING_CONTEXT)])
        token_bytes = await self._probe.token_bytes()
        loaded = await self._free_device_memory() if before else {}
        return token_bytes, Room.left(before, loaded, host, weights).less(projector_bytes)

    async def _free_device_memory(self) -> dict[str, int]:
        """Returns it for the GPUs that the operator's flags let llama-server use."""
        chosen = self._flags.value("-dev", "--device")
        if chosen == "none" or self._flags.count("-ngl", "--gpu-layers", "--n-gpu-layers") == 0:
            return {}
        devices = await asyncio.to_thread(free_device_memory, self._server.program)
        return {name: free for name, free in devices.items() if chosen is None or name in chosen.split(",")}

    async def _engine(
        self, props: Mapping[str, Any], probe: ProbeResult, rules: RewindRules, window: int | None
    ) -> SlotEngine:
        format_ = probe.format

        def slot_bytes(length: int) -> int:
            if format_ is None:
                return 0
            state_bytes = probe.state_bytes
            if format_.has_window:
                saved_cells = min(length, window + 2 * rules.micro_batch) if window else length
                state_bytes = max(state_bytes * saved_cells // PROBE_LENGTH, state_bytes)
            return length * format_.layout.token_bytes + state_bytes

        costs = Costs(await self._probe.compute_rate(probe, _context_of(props)), slot_bytes)
        return SlotEngine(self._server.client, probe, rules, costs)

    def _identities(
        self, fingerprint: bytes, props: Mapping[str, Any], probe: ProbeResult, facts: ModelFacts
    ) -> tuple[ModelIdentity, ModelIdentity | None]:
        build, context, format_ = props["build_info"], _context_of(props), probe.format
        slots = None if probe.is_portable else props["total_slots"]
        is_long_rope = uses_long_rope(facts, context)
        identity = model_identity(fingerprint, build, format_, self._flags, is_long_rope=is_long_rope, slots=slots)
        if format_ is None:
            return identity, None
        whole = _was_whole(probe)
        return identity, first_release_identity(fingerprint, build, format_, self._flags, facts, context, whole=whole)


def _context_of(props: Mapping[str, Any]) -> int:
    return int(props["default_generation_settings"]["n_ctx"])


def _was_whole(probe: ProbeResult) -> bool:
    """The first release stored a slot whole if anything followed its attention state."""
    return probe.has_draft or bool(probe.format and probe.format.needs_checkpoints)
