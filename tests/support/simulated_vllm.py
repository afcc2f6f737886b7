"""A `SimulatedVllm` drives the real module's client over a real region, for the tests of faults and for a benchmark.

It stands in for vLLM's scheduler and for its table of the region's slots. It has no GPU cache, and evicts nothing.
A chunk's "KV" is a pattern that depends on every token up to the chunk's end, so a hit can be checked byte for byte.
"""

import asyncio
import itertools
import mmap
import os
import random
import time
from contextlib import contextmanager

import numpy as np

from preheat.backends.vllm.plugin.channel import Channel
from preheat.backends.vllm.plugin.client import TierClient
from preheat.backends.vllm.plugin.layout import PAGE_TOKENS, ChunkLayout, Group
from preheat.backends.vllm.plugin.protocol import PARAMS_KEY, Greeting, TicketStub

STEP_SECONDS = 0.001
"""vLLM sleeps for this long after a step that has computed nothing."""
STALE = 0xEE
"""A slot starts out full of this byte, which stands for what another tenant has left in it."""


def dense_layout(slot_bytes, chunk_tokens=16):
    return ChunkLayout((Group(0, chunk_tokens, None, [(0, slot_bytes)]),), slot_bytes, chunk_tokens)


class SimulatedRequest:
    """This is a `ScheduledRequest`."""

    may_load = True
    junction = 0

    def __init__(self, engine, prompt, salt, named_length):
        self.id = str(next(engine.numbers))
        self.tokens = list(prompt)
        self.prompt_length = len(prompt)
        self.named_length = named_length
        self.uncached_reason = None if named_length is None else "it has media"
        self._engine = engine
        self._hashes = [hash(salt)]
        self._contents = [0]

    def key(self, chunk):
        """Returns what names a chunk in the region, and the number from which its bytes are made."""
        while (start := (len(self._hashes) - 1) * PAGE_TOKENS) < chunk.end:
            page = tuple(self.tokens[start : start + PAGE_TOKENS])
            self._hashes.append(hash((self._hashes[-1], page)))
            self._contents.append(hash((self._contents[-1], page)))
        page_count = chunk.end // PAGE_TOKENS
        return (self._hashes[page_count], chunk.group), self._contents[page_count] // 4 + chunk.group

    def is_in_region(self, chunk):
        return chunk.end <= len(self.tokens) and self.key(chunk)[0] in self._engine.ready

    def pin(self, chunks):
        job = next(self._engine.numbers)
        self._engine.jobs[job] = {}
        self._engine.pinned_jobs.add(job)
        return job, [self._engine.ready[self.key(chunk)[0]] for chunk in chunks]

    def reserve(self, chunks, earlier):
        engine = self._engine
        lacking = [chunk for chunk in chunks if not self.is_in_region(chunk)]
        reserved = {chunk: (self.key(chunk)[0], engine.free_slots.pop()) for chunk in lacking}
        if reserved:
            engine.reservations.append((self.id, reserved))
        return bool(reserved)


class SimulatedVllm:
    """It runs on the event loop."""

    def __init__(self, socket_path, layout, slot_count, *, context=4096, segments=1, settings="{}"):
        self.layout = layout
        self.numbers = itertools.count()
        self.ready = {}
        """This has the slot of each chunk that the region holds."""
        self.free_slots = random.Random(0).sample(range(slot_count), slot_count)
        self.reservations = []
        self.jobs = {}
        """For each unfinished job, this has the key and the slot of each chunk that it loads."""
        self.pinned_jobs = set()
        self.held_back = []
        """These are the events and the slots of the loads that were given up."""
        self.skew = 0
        """A test adds to this to make time pass."""
        self.seconds_to_hit = 0
        self._stopped_at = None
        self._pattern = np.arange(layout.slot_bytes // 8)
        self._groups = {group.number: group for group in layout.groups}
        self._slots = []
        descriptors = [os.memfd_create("region") for _ in range(segments)]
        for descriptor in descriptors:
            os.ftruncate(descriptor, slot_count // segments * layout.slot_bytes)
            segment = np.frombuffer(mmap.mmap(descriptor, 0), np.uint8)
            segment[:] = STALE
            self._slots += list(segment.reshape(-1, layout.slot_bytes))
        greeting = Greeting("0", "float16", settings, context, layout.groups, layout.slot_bytes, layout.hit_tokens)
        self.client = TierClient(Channel(socket_path, greeting, descriptors), layout, self._now)
        for descriptor in descriptors:
            os.close(descriptor)

    def forget(self):
        """Empties the region, as if vLLM had evicted everything."""
        self.free_slots += self.ready.values()
        self.ready.clear()

    @contextmanager
    def stopped_clock(self):
        """Lets no time pass but `skew`, so that a prefill takes exactly the seconds that it is given."""
        self._stopped_at = time.monotonic()
        yield
        self._stopped_at = None

    async def answer(self, prompt, ticket, reply=(7,), named_length=None, prefill_seconds=0):
        """Answers a request, and returns how many tokens it did not compute. Their bytes must be right."""
        started = time.perf_counter()
        request = SimulatedRequest(self, prompt, ticket.cache_salt, named_length)
        self.client.add(request, TicketStub(**ticket.transfer_params[PARAMS_KEY]))
        self.client.note_hit(request.id, 0, self._hit(request))
        while self.client.is_waiting(request.id):
            await self.step()
        self._end_jobs()
        self.seconds_to_hit = time.perf_counter() - started
        hit = self._hit(request)
        self.client.note_hit(request.id, 0, hit)
        for chunk in self.layout.chunks_to_resume(0, hit):
            key, content = request.key(chunk)
            for extent, expected in self._kv(chunk, content):
                assert np.array_equal(self._slots[self.ready[key]][extent], expected), f"{chunk} has the wrong bytes"

        self.client.admit(request.id, hit)
        self.skew += prefill_seconds
        for position in (self.client.offered_junction(request.id), self.layout.hit_position(len(prompt) - 1)):
            self._compute(request, self.layout.chunks_to_resume(0, position))
        request.junction = self.client.offered_junction(request.id)
        request.tokens += reply
        await self.step()
        length = len(request.tokens) - 1
        span_ends = range(self.layout.span_tokens, length + 1, self.layout.span_tokens)
        self._compute(request, [chunk for end in span_ends for chunk in self.layout.span_chunks(end)])
        self.client.finish(request.id)
        await self.step()
        return hit

    async def step(self):
        self._end_jobs()
        self.client.step()
        for request_id, reserved in self.reservations:
            job = next(self.numbers)
            self.jobs[job] = reserved
            self.client.load(job, request_id, list(reserved), [slot for _, slot in reserved.values()])
        self.reservations.clear()
        await asyncio.sleep(STEP_SECONDS)

    async def settle(self):
        """Steps for as long as vLLM would after its last request."""
        while self.jobs or self.client.has_pending_work:
            await self.step()

    def _now(self):
        return (self._stopped_at or time.monotonic()) + self.skew

    def _end_jobs(self):
        for job, loaded, released in self.client.take_finished_jobs():
            self.pinned_jobs.discard(job)
            failed = []
            for chunk, (key, slot) in self.jobs.pop(job).items():
                if loaded is None or chunk in loaded:
                    self.ready[key] = slot
                else:
                    failed.append(slot)
            if released:
                self.held_back.append((released, failed))
            else:
                self.free_slots += failed

    def _hit(self, request):
        layout = self.layout
        spans_end = 0
        while spans_end < request.prompt_length and all(
            map(request.is_in_region, layout.span_chunks(spans_end + layout.span_tokens))
        ):
            spans_end += layout.span_tokens
        limit = min(spans_end + layout.span_tokens - 1, request.prompt_length - layout.has_checkpoints)
        positions = range(layout.hit_position(limit), 0, -layout.hit_step)
        return next((each for each in positions if all(map(request.is_in_region, layout.checkpoint_chunks(each)))), 0)

    def _kv(self, chunk, content):
        """Yields each part of a slot that a chunk fills, with its bytes."""
        pattern = (self._pattern + content).view(np.uint8)
        for start, stop in self._groups[chunk.group].extents:
            yield slice(start, stop), pattern[start:stop]

    def _compute(self, request, chunks):
        for chunk in itertools.filterfalse(request.is_in_region, chunks):
            key, content = request.key(chunk)
            self.ready[key] = self.free_slots.pop()
            for extent, kv in self._kv(chunk, content):
                self._slots[self.ready[key]][extent] = kv
        job = next(self.numbers)
        self.jobs[job] = {}
        self.client.note_push(job, request.id)
