"""This module runs an ONNX export's steps on one thread, for the text backend and the speech backend alike."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import TypeVar

import onnxruntime as ort

from preheat.backends.onnx.files import Export
from preheat.backends.onnx.graph import Graph
from preheat.errors import Unavailable
from preheat.identity import ModelIdentity

Result = TypeVar("Result")

KIND = "onnx"
DEVICE = f"ONNX Runtime {ort.__version__}, on the CPU"
LAYOUT_VERSION = 1
_MAX_RUNNING_REQUESTS = 8  # a running request holds a copy of its KV, or its whole audio, in memory


class OnnxRunner:
    """The runner owns the decoder's graph, and lets a limited number of requests take turns at running it."""

    def __init__(self, export: Export, *, max_running_per_tenant: int) -> None:
        """`max_running_per_tenant` should be below the overall limit, to leave room for other tenants."""
        self.graph = Graph(export.decoder)
        layers = range(self.graph.num_layers)
        self.identity = ModelIdentity(export.fingerprint(), LAYOUT_VERSION, "onnx", layers, "")
        self.unavailable_reason: str | None = None
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="onnx")
        self._running = asyncio.Semaphore(_MAX_RUNNING_REQUESTS)
        self._running_by_tenant: dict[str, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(max_running_per_tenant)
        )

    @asynccontextmanager
    async def admit(self, tenant: str) -> AsyncIterator[None]:
        """Waits until a request of this tenant may run, and counts it as running meanwhile."""
        async with self._running_by_tenant[tenant], self._running:
            yield

    async def compute(self, step: Callable[..., Result], *arguments: object) -> Result:
        """Runs a step after those already queued. A step that has begun runs to its end, even after a hang-up."""
        if self.unavailable_reason:
            raise Unavailable(self.unavailable_reason)
        return await asyncio.wrap_future(self.submit(step, *arguments))

    def submit(self, step: Callable[..., Result], *arguments: object) -> Future[Result]:
        """Queues a step without waiting for it, even during shutdown. This is how KV is stored after a hang-up."""
        return self._thread.submit(step, *arguments)

    async def drain(self) -> None:
        """Waits for every step that has been queued so far."""
        await asyncio.wrap_future(self.submit(lambda: None))

    async def close(self) -> None:
        """Refuses further calls to `compute`, and waits for the steps that are already queued."""
        self.unavailable_reason = "The server is shutting down."
        await self.drain()
