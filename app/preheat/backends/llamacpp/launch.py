"""Starts llama-server for a text model, with a context that fits in memory, and builds what manages its slots."""

import asyncio
import logging
import os
import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from preheat.backends.llamacpp.adapters import Adapters
from preheat.backends.llamacpp.model.gguf import ModelFacts, content_hash, shards
from preheat.backends.llamacpp.model.identity import first_release_identity, model_identity, uses_long_rope
from preheat.backends.llamacpp.probe import PROBE_LENGTH, Probe, ProbeResult
from preheat.backends.llamacpp.server import flags as flag_names
from preheat.backends.llamacpp.server.flags import Flags
from preheat.backends.llamacpp.server.program import free_device_memory
from preheat.backends.llamacpp.server.sizing import (
    AGENT_CONTEXT,
    MAX_SLOTS,
    SMALL_CONTEXT,
    KVBudget,
    SlotSize,
    choose_size,
)
from preheat.backends.llamacpp.server.supervisor import LlamaServer
from preheat.backends.llamacpp.slot_file.staging import Staging
from preheat.backends.llamacpp.slots.cache import SlotCache
from preheat.backends.llamacpp.slots.checkpoints import CheckpointRules
from preheat.backends.llamacpp.slots.costs import Costs
from preheat.backends.llamacpp.slots.engine import SlotEngine
from preheat.backends.llamacpp.slots.pool import SlotPool
from preheat.backends.llamacpp.slots.store import SlotStore
from preheat.backends.llamacpp.slots.transfers import Transfers
from preheat.cache import PrefixCache
from preheat.errors import StartupError
from preheat.identity import ModelIdentity
from preheat.kv_layout import PAGE_SIZE
from preheat.utils.memory import available_memory
from preheat.utils.units import format_size

logger = logging.getLogger(__name__)

_MEASURING_CONTEXT = 2048  # tokens in each slot, while the model is loaded only to be measured


@dataclass(frozen=True)
class Launched:
    """A running llama-server, and all that was learned about it. A restart makes a new one."""

    props: Mapping[str, Any]
    """llama-server's answer to `/props`."""
    engine: SlotEngine
    staging: Staging
    sliding_window: int | None
    """The number of tokens of a sliding window that a checkpoint needs, or None to keep all that were saved."""
    identity: ModelIdentity
    former_identity: ModelIdentity | None
    """The identity under which release 0.1.0 stored this model's state, if that state can still be used."""
    adapters: Adapters
    has_in_slot_checkpoints: bool
    """False if llama-server's in-slot checkpoints are turned off."""

    @property
    def context(self) -> int:
        """The number of tokens that each slot can hold."""
        return _slot_context(self.props)

    def build_slot_cache(self, cache: PrefixCache) -> SlotCache:
        """Builds the `SlotCache` that moves this llama-server's slots to and from the cache."""
        engine = self.engine
        transfers = None
        if engine.probe.format:
            store = SlotStore(
                cache,
                self.staging,
                engine.probe.format,
                engine.costs.cost_model,
                window_cells=self.sliding_window + PAGE_SIZE if self.sliding_window else None,
                former_is_whole=_was_stored_whole(engine.probe),
            )
            transfers = Transfers(engine, store, self.staging, cache)
        return SlotCache(engine, SlotPool(self.props["total_slots"]), transfers, cache)


class Launcher:
    """Launches one model's llama-server, at start-up and after each crash."""

    def __init__(self, server: LlamaServer, flags: Flags) -> None:
        self._server = server
        self._flags = flags
        self._probe = Probe(server.client, server.staging)
        self._size_flags: list[str] | None = None

    async def launch(self) -> Launched:
        """Starts llama-server, probes it, and works out the model's identity.

        The slots and their context are chosen only once. All else is learned afresh at each launch, since the program
        or the model's file may have been replaced.
        """
        model_path = self._server.model
        fingerprint = await asyncio.to_thread(content_hash, model_path)
        facts = await asyncio.to_thread(ModelFacts.read, model_path)
        if self._size_flags is None:
            self._size_flags = await self._choose_size_flags(facts)

        rules = _checkpoint_rules(self._flags)
        launched_at_ns = time.time_ns()
        props, probe = await self._start_and_probe(self._size_flags, rules)
        if probe.checkpoints_leak:
            logger.warning(
                "This llama-server keeps a slot's checkpoints after it is cleared, which could pass state between "
                "tenants. They are turned off, so %s resumes only from preheat's own",
                model_path.name,
            )
            rules = rules._replace(limit=0)
            props, probe = await self._start_and_probe(self._size_flags, rules)
        if probe.fallback:
            logger.warning("%s falls back to slot affinity, with nothing in the tiers: %s", model_path, probe.fallback)

        sliding_window = None if self._flags.has("--swa-full") else facts.sliding_window
        prefill_rate = await self._probe.measure_prefill_rate(probe, _slot_context(props))
        costs = Costs(prefill_rate, partial(_estimate_slot_bytes, probe, rules, sliding_window))
        engine = SlotEngine(self._server.client, probe, rules, costs)
        identity, former_identity = await asyncio.to_thread(self._identities, fingerprint, props, probe, facts)
        adapters = await Adapters.read(self._server.client, self._flags, launched_at_ns=launched_at_ns)
        if former_identity and not _has_default_adapters(former_identity, adapters, self._flags):
            former_identity = None
        if fingerprint != await asyncio.to_thread(content_hash, model_path):
            raise StartupError(f"{model_path} changed while it was loading. Start again.")
        return Launched(
            props,
            engine,
            self._server.staging,
            sliding_window,
            identity,
            former_identity,
            adapters,
            has_in_slot_checkpoints=rules.limit > 0,
        )

    async def _start_and_probe(
        self, size_flags: list[str], rules: CheckpointRules
    ) -> tuple[Mapping[str, Any], ProbeResult]:
        words = self._flags.words_without(*flag_names.CHECKPOINTS)
        props = await self._server.launch([*words, *size_flags, "--ctx-checkpoints", str(rules.limit)])
        return props, await self._probe.run(props["total_slots"])

    async def _choose_size_flags(self, facts: ModelFacts) -> list[str]:
        """Returns flags for whichever of the number of slots and the context the operator has left open."""
        flags = self._flags
        slots_are_given = flags.has(*flag_names.SLOTS)
        if flags.has(*flag_names.CONTEXT):
            return [] if slots_are_given else ["-np", str(MAX_SLOTS)]

        name = self._server.model.name
        if facts.context is None:
            logger.warning("%s does not state its context, so it gets %d tokens. -c sets it", name, SMALL_CONTEXT)
        model_context = facts.context or SMALL_CONTEXT
        size = SlotSize(flags.count(*flag_names.SLOTS) or MAX_SLOTS, model_context)
        if model_context > SMALL_CONTEXT:
            token_bytes, budget = await self._measure_memory(size.slots)
            size = choose_size(model_context, token_bytes, budget, size.slots if slots_are_given else None)
            logger.log(
                logging.WARNING if size.context < min(model_context, AGENT_CONTEXT) else logging.INFO,
                "%s gets %d slots of %s tokens. Its own context is %s, and its KV takes %s a token. "
                '--llama-args "-np SLOTS -c TOKENS_IN_ALL" chooses otherwise',
                name,
                size.slots,
                f"{size.context:,}",
                f"{model_context:,}",
                format_size(token_bytes),
            )
        context_flags = ["-c", str(size.slots * size.context)]
        return context_flags if slots_are_given else ["-np", str(size.slots), *context_flags]

    async def _measure_memory(self, slot_count: int) -> tuple[int, KVBudget]:
        """Loads the model with a small context, and returns a token's bytes of KV and the memory that is left for KV.

        The projector is not loaded, since some builds cannot save a slot with it. Its file's size is counted instead.
        """
        server = self._server
        projector = self._flags.value(*flag_names.PROJECTOR)
        projector_bytes = await asyncio.to_thread(os.path.getsize, projector) if projector else 0
        weight_bytes = await asyncio.to_thread(lambda: sum(shard.stat().st_size for shard in shards(server.model)))
        host_free = available_memory()
        gpus_before = await self._free_gpu_memory()

        words = self._flags.words_without(*flag_names.SLOTS, *flag_names.PROJECTOR)
        await server.launch([*words, "-np", str(slot_count), "-c", str(slot_count * _MEASURING_CONTEXT)])
        token_bytes = await self._probe.measure_token_bytes()
        gpus_after = await self._free_gpu_memory() if gpus_before else {}
        budget = KVBudget.after_loading(gpus_before, gpus_after, host_free, weight_bytes)
        return token_bytes, budget.without(projector_bytes)

    async def _free_gpu_memory(self) -> dict[str, int]:
        """Returns the free bytes of each GPU that the operator's flags let llama-server use."""
        allowed = self._flags.value(*flag_names.DEVICE)
        if allowed == "none" or self._flags.count(*flag_names.GPU_LAYERS) == 0:
            return {}
        devices = await asyncio.to_thread(free_device_memory, self._server.program)
        return {name: free for name, free in devices.items() if allowed is None or name in allowed.split(",")}

    def _identities(
        self, fingerprint: bytes, props: Mapping[str, Any], probe: ProbeResult, facts: ModelFacts
    ) -> tuple[ModelIdentity, ModelIdentity | None]:
        """Returns the model's identity, and the one that release 0.1.0 gave it. This may hash an adapter's file."""
        build = props["build_info"]
        context = _slot_context(props)
        identity = model_identity(
            fingerprint,
            build,
            probe.format,
            self._flags,
            is_long_rope=uses_long_rope(facts, context),
            slot_count=None if probe.is_portable else props["total_slots"],
        )
        if probe.format is None:
            return identity, None
        former_identity = first_release_identity(
            fingerprint, build, probe.format, self._flags, facts, context, stored_whole=_was_stored_whole(probe)
        )
        return identity, former_identity


def _has_default_adapters(former_identity: ModelIdentity, adapters: Adapters, flags: Flags) -> bool:
    """Says whether what release 0.1.0 stored under this identity is surely the KV of today's default adapters.

    That release let llama-server apply adapters that were meant to be off, and could miss a file in the flags.
    """
    if adapters.fingerprints and flags.has(*flag_names.ADAPTERS_OFF):
        return False
    return all(fingerprint in former_identity.settings for fingerprint in adapters.fingerprints)


def _slot_context(props: Mapping[str, Any]) -> int:
    return int(props["default_generation_settings"]["n_ctx"])


def _checkpoint_rules(flags: Flags) -> CheckpointRules:
    defaults = CheckpointRules()
    limit = flags.count(*flag_names.CHECKPOINTS)
    return CheckpointRules(
        limit=defaults.limit if limit is None else limit,
        micro_batch=flags.count(*flag_names.MICRO_BATCH) or defaults.micro_batch,
    )


def _estimate_slot_bytes(probe: ProbeResult, rules: CheckpointRules, sliding_window: int | None, length: int) -> int:
    """Estimates the size of the state of a slot that holds `length` tokens, from the probe's own save."""
    if probe.format is None:
        return 0
    state_bytes = probe.state_bytes
    if probe.format.has_window:  # this state grows until llama-server drops old cells, which it does in batches
        saved_cells = min(length, sliding_window + 2 * rules.micro_batch) if sliding_window else length
        state_bytes = max(state_bytes * saved_cells // PROBE_LENGTH, state_bytes)
    return length * probe.format.layout.token_bytes + state_bytes


def _was_stored_whole(probe: ProbeResult) -> bool:
    """Says whether release 0.1.0 stored such slots whole, as it did if anything followed their attention section."""
    return probe.has_draft or (probe.format is not None and probe.format.needs_checkpoints)
