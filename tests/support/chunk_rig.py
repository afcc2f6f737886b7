"""A `ChunkRig` joins a simulated vLLM to a real chunk server and cache, and lets a test drive them without `await`."""

import asyncio
import tempfile
from pathlib import Path

from preheat.backends.vllm.chunks import ChunkServer
from preheat.cache import WriteOptions, open_cache
from preheat.cache.snapshot.folder import inspect
from preheat.config import Settings
from preheat.identity import CacheScope, derive_namespace
from preheat.utils.units import MIB
from tests.support.simulated_vllm import SimulatedVllm

SLOW_PREFILL_SECONDS = 600
"""A prefill looks this slow unless a test says otherwise, so that every tier is worth reading."""


class _NothingElsewhere:
    """This `PurgeListener` holds nothing."""

    async def forget(self, tenant):
        pass

    async def purge_elsewhere(self, tenant):
        pass


class ChunkRig:
    """The event loop runs only inside `run`."""

    def __init__(self, layout, slot_count=512, context=4096, segments=2, **settings):
        self._folder = tempfile.TemporaryDirectory(prefix="preheat-")  # A socket's path must be short.
        self._runner = asyncio.Runner()
        self._engine_options = {"layout": layout, "slot_count": slot_count, "context": context, "segments": segments}
        self.cache_dir = Path(self._folder.name) / "cache"
        self.server = self.call(ChunkServer, Path(self._folder.name))
        self.cache = None
        self.start_engine()
        self.open_cache(**settings)

    def run(self, work):
        return self._runner.run(work)

    def start_engine(self, **changes):
        self.engine = SimulatedVllm(self.server.socket_path, **self._engine_options | changes)
        self.facts = self.run(self.server.greeted(bytes(32)))

    def open_cache(self, **settings):
        """Opens the cache afresh on the same folder, and empties the region, as a restart does."""
        if self.cache:
            self.run(self.cache.close())
        settings = Settings(**{"cache_dir": self.cache_dir, "ram_cache": 64 * MIB, "disk_cache": 64 * MIB} | settings)
        self.cache = self.call(open_cache, settings, [self.facts.identity], _NothingElsewhere(), has_upstreams=False)
        self.server.attach(self.cache)
        self.engine.forget()

    def namespace(self, tenant="a"):
        return derive_namespace(self.facts.identity, CacheScope(tenant))

    def ticket(self, tenant="a", **write_options):
        return self.server.open_ticket(self.namespace(tenant), WriteOptions(**write_options))

    def ask(self, prompt, ticket=None, *, keeps_region=False, **answer_options):
        """Has the engine answer a prompt, waits until that is stored, and returns the ticket's report."""
        if not keeps_region:
            self.engine.forget()
        report = self.run(self.answer(prompt, ticket or self.ticket(), **answer_options))
        self.settle()
        return report

    async def answer(self, prompt, ticket, prefill_seconds=SLOW_PREFILL_SECONDS, **answer_options):
        await self.engine.answer(prompt, ticket, prefill_seconds=prefill_seconds, **answer_options)
        report = await ticket.report()
        ticket.close()
        return report

    def calibrate(self, tokens_per_second):
        """Has the server measure an engine of this speed."""

        async def prefill(tokens, ticket):
            self.engine.forget()
            await self.engine.answer(tokens, ticket, prefill_seconds=len(tokens) / tokens_per_second)

        with self.engine.stopped_clock():
            self.run(self.server.calibrate(prefill, 1025))

    def settle(self):
        self.run(self.engine.settle())
        self.run(self.server.drain(10))

    def stored_bytes(self, tier):
        return self.cache.prefixes.usage()[tier].bytes

    def snapshots(self):
        """Waits for the queued writes, and returns each snapshot's path and run, in the order of their positions."""
        while self.cache.prefixes.usage()["disk"].details["queued_bytes"]:
            self.run(asyncio.sleep(0.001))
        found = [(path, inspect(str(path))[0].run) for path in self.cache_dir.rglob("*.snapshot")]
        return sorted(found, key=lambda snapshot: snapshot[1].token_start)

    def call(self, function, *arguments, **options):
        """Calls a function on the event loop."""

        async def call():
            return function(*arguments, **options)

        return self.run(call())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.run(self.server.close())
        self.engine.client.close()
        self.run(self.cache.close())
        self._runner.close()
        self._folder.cleanup()
