"""vLLM loads these four classes by name. They join a `TierClient` to its scheduler and to its offloading."""

import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorMetadata
from vllm.distributed.kv_transfer.kv_connector.v1.offloading_connector import OffloadingConnector
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.kv_offload.base import (
    CanonicalKVCaches,
    LookupResult,
    Medium,
    OffloadingWorker,
    OffloadKey,
    ReqContext,
    ScheduleEndContext,
    make_offload_key,
)
from vllm.v1.kv_offload.cpu.policies.base import CachePolicy, order_request_keys
from vllm.v1.kv_offload.tiering.base import (
    JobResult,
    ParentManager,
    SecondaryTierManager,
    SecondaryTierRequestContext,
    TransferJob,
)
from vllm.v1.kv_offload.tiering.manager import PendingPromotion, TieringOffloadingManager
from vllm.v1.kv_offload.tiering.spec import TieringOffloadingSpec
from vllm.v1.request import Request

from .channel import Channel
from .client import TierClient
from .eviction import RecentChunks
from .greeting import WorkerExtents, build_greeting
from .layout import Chunk
from .protocol import PARAMS_KEY, Greeting, TicketStub

_TIER_INDEX = 0
"""Ours is the only secondary tier."""


class PreheatSpec(TieringOffloadingSpec):
    """In a worker, this subclass notes which bytes of a slot the worker fills."""

    def get_worker(self, kv_caches: CanonicalKVCaches) -> OffloadingWorker:
        self.extents = WorkerExtents.of(self, kv_caches)
        return super().get_worker(kv_caches)


class PreheatPolicy(RecentChunks, CachePolicy):
    """This is the region's eviction policy."""

    def on_request_finished(
        self,
        key_groups: Sequence[Sequence[OffloadKey]],
        insertion_only_keys: set[OffloadKey],
        reused_keys: set[OffloadKey],
        req_context: ReqContext,
    ) -> None:
        self.on_request_access(order_request_keys(key_groups, req_context), req_context)


class PreheatConnector(OffloadingConnector):
    """A tier sees only hashes, one at a time. This subclass shows it whole requests, and lets it hold them back."""

    def __init__(self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        if role == KVConnectorRole.SCHEDULER:
            self._tier: PreheatTier = self.scheduler.manager.secondary_tiers[_TIER_INDEX]

    def get_handshake_metadata(self) -> WorkerExtents:
        """Each worker answers this once it has mapped the region."""
        extents: WorkerExtents = self.connector_worker.spec.extents
        return extents

    def set_xfer_handshake_metadata_pp_aware(self, metadata: Mapping[object, WorkerExtents]) -> None:
        """The scheduler gets the workers' answers here, before its first step."""
        greeting = build_greeting(self._vllm_config, self._kv_cache_config, self._tier.spec, list(metadata.values()))
        self._tier.connect(greeting, self.scheduler.manager)

    def on_new_request(self, request: Request) -> None:
        self._tier.arriving = request
        try:
            super().on_new_request(request)
        finally:
            self._tier.arriving = None

    def get_num_new_matched_tokens(self, request: Request, num_computed_tokens: int) -> tuple[int | None, bool]:
        """Returns None for the tokens while the request waits, by which the scheduler knows to ask again."""
        client = self._tier.client
        if client.is_waiting(request.request_id):
            return None, False
        from_region, is_async = super().get_num_new_matched_tokens(request, num_computed_tokens)
        if from_region is not None:
            client.note_hit(request.request_id, num_computed_tokens, from_region)
            junction = client.offered_junction(request.request_id)
            if junction > max(request.shared_prefix_boundary, num_computed_tokens + from_region):
                request.shared_prefix_boundary = junction
        return (None, False) if client.is_waiting(request.request_id) else (from_region, is_async)

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> KVConnectorMetadata:
        """Keeps vLLM from offloading anything of a short prefill in this step. It catches up in a later one."""
        short_prefills = filter(self._tier.client.is_in_short_prefill, scheduler_output.num_scheduled_tokens)
        states = [self.scheduler._req_status[request_id] for request_id in short_prefills]
        limits = [state.max_offload_tokens for state in states]
        for state in states:
            state.max_offload_tokens = 0
        try:
            return super().build_connector_meta(scheduler_output)
        finally:
            for state, limit in zip(states, limits, strict=True):
                state.max_offload_tokens = limit


class _OffloadedRequest:
    """This is a `ScheduledRequest` of vLLM's."""

    def __init__(
        self, request: Request, context: ReqContext, manager: TieringOffloadingManager, hash_tokens: int
    ) -> None:
        self.id: str = request.request_id
        self.prompt_length: int = request.num_prompt_tokens
        self.named_length, self.uncached_reason = _named_prefix(request)
        self.may_load = not request.skip_reading_external_kv
        self.request = request
        self.reserving: dict[OffloadKey, Chunk] = {}
        """These chunks have got their slots, and vLLM has yet to submit their load."""
        self._context = context
        self._manager = manager
        self._hash_tokens = hash_tokens

    @property
    def tokens(self) -> Sequence[int]:
        tokens: Sequence[int] = self.request.all_token_ids
        return tokens

    @property
    def junction(self) -> int:
        return int(self.request.shared_prefix_boundary)

    def is_in_region(self, chunk: Chunk) -> bool:
        if not self._is_hashed(chunk):
            return False
        return self._manager.primary_tier.lookup(self._key(chunk), self._context) is LookupResult.HIT

    def pin(self, chunks: Sequence[Chunk]) -> tuple[int, list[int]]:
        job = self._manager.create_store_job([self._key(chunk) for chunk in chunks], self._context)
        return job.job_id, job.chunk_ids.tolist()

    def reserve(self, chunks: Sequence[Chunk], earlier: Sequence[Chunk]) -> bool:
        """Takes all the slots in one call, which evicts no chunk that it names.

        vLLM's own way, with a look-up for each chunk, takes several times as long, and spares none of the others.
        """
        by_key = {self._key(chunk): chunk for chunk in filter(self._is_hashed, chunks)}
        keys = [*map(self._key, filter(self.is_in_region, earlier)), *by_key]
        while (reserved := self._manager.primary_tier.prepare_write(keys, self._context)) is None:
            del keys[len(keys) * 7 // 8 :]  # The region is full, so it gets only the start.
        self.reserving = {key: by_key[key] for key in reserved.keys_to_store}
        if self.reserving:
            promotion = PendingPromotion(self._context, reserved.keys_to_store, list(reserved.store_spec.chunk_ids))
            self._manager._pending_load_submissions.setdefault(_TIER_INDEX, {})[self.id] = promotion
        return bool(self.reserving)

    def _is_hashed(self, chunk: Chunk) -> bool:
        """With speculative decoding a hash also covers the next token, so the hashes lag behind the tokens."""
        return chunk.end <= len(self.request.block_hashes) * self._hash_tokens

    def _key(self, chunk: Chunk) -> OffloadKey:
        return make_offload_key(self.request.block_hashes[chunk.end // self._hash_tokens - 1], chunk.group)


class PreheatTier(SecondaryTierManager):
    """The tier passes vLLM's calls on to the client. A request without a ticket never reaches preheat."""

    medium = Medium.STORAGE

    def __init__(self, socket_path: str, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.spec: PreheatSpec = arguments["offloading_spec"]
        self.arriving: Request | None = None
        """The connector puts a request here while vLLM announces it."""
        self._socket_path = socket_path
        self._requests: dict[str, _OffloadedRequest] = {}
        self._loading_keys: dict[int, dict[Chunk, OffloadKey]] = {}

    def connect(self, greeting: Greeting, manager: TieringOffloadingManager) -> None:
        """Hands the region to preheat, and unlinks its files so that no KV outlives the processes."""
        self._manager = manager
        with ExitStack() as files:
            descriptors = []
            for path in _segment_paths(self.spec._scheduler_mmap.mmap_path):
                descriptors.append(files.enter_context(open(path, "r+b", buffering=0)).fileno())
                os.unlink(path)
            self.client = TierClient(Channel(self._socket_path, greeting, descriptors), greeting.layout)

    def on_new_request(self, req_context: ReqContext) -> SecondaryTierRequestContext:
        stub = (req_context.kv_transfer_params or {}).get(PARAMS_KEY)
        if not (stub and self.arriving):
            return SecondaryTierRequestContext(receives_stores=False)
        hash_tokens = self.spec.tokens_per_hash
        request = _OffloadedRequest(self.arriving, req_context, self._manager, hash_tokens)
        self._requests[request.id] = request
        self.client.add(request, TicketStub(**stub))
        return SecondaryTierRequestContext()

    def lookup(self, key: OffloadKey, req_context: ReqContext) -> LookupResult:
        """No chunk is offered singly. The client reserves all those of a load at once."""
        return LookupResult.MISS

    def submit_load(self, job_metadata: TransferJob) -> None:
        request = self._requests[job_metadata.req_context.req_id]
        keys = {request.reserving[key]: key for key in job_metadata.keys}
        request.reserving.clear()
        self._loading_keys[job_metadata.job_id] = keys
        self.client.load(job_metadata.job_id, request.id, list(keys), job_metadata.chunk_ids.tolist())

    def submit_store(self, job_metadata: TransferJob) -> None:
        self.client.note_push(job_metadata.job_id, job_metadata.req_context.req_id)

    def get_finished_jobs(self) -> Iterator[JobResult]:
        for job, loaded, released in self.client.take_finished_jobs():
            keys = self._loading_keys.pop(job, {})
            if loaded is None:
                yield JobResult(job, success=True)
            else:
                yield JobResult(job, False, [keys[chunk] for chunk in loaded], deferred_release=released)

    def serve_external_requests(self, parent: ParentManager) -> None:
        """vLLM calls this in every step, just before it submits the loads for which it has reserved slots."""
        self.client.step()

    def on_schedule_end(self, context: ScheduleEndContext) -> None:
        for request_id in context.new_req_ids:
            if request := self._requests.get(request_id):
                self.client.admit(request_id, request.request.num_computed_tokens)

    def on_request_finished(self, req_context: ReqContext) -> None:
        if self._requests.pop(req_context.req_id, None):
            self.client.finish(req_context.req_id)

    def has_pending_work(self) -> bool:
        return self.client.has_pending_work

    def drain_jobs(self) -> None:
        self.client.drain()

    def shutdown(self) -> None:
        if hasattr(self, "client"):  # vLLM may have failed before the handshake.
            self.client.close()


def _named_prefix(request: Request) -> tuple[int | None, str | None]:
    """Returns how many leading tokens name their KV, and why the others do not. Both are None if all do."""
    if request.lora_request:
        return 0, "it uses a LoRA adapter"
    if request.prompt_embeds is not None:
        return 0, "it has embeddings in the place of tokens"
    if request.mm_features:
        return min(feature.mm_position.offset for feature in request.mm_features), "it has media"
    return None, None


def _segment_paths(first: str) -> Iterator[str]:
    """Yields the files of the region in order. A large region has further ones, with numbers after the first's name."""
    yield first
    yield from itertools.takewhile(os.path.exists, (f"{first}.{number}" for number in itertools.count(1)))
