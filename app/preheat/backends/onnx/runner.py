"""What the text and speech backends have in common: a thread to compute on, and the cache."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import partial
from typing import TypeVar

import onnxruntime as ort

from preheat.backends.base import Backend
from preheat.backends.onnx.files import Export
from preheat.backends.onnx.graph import Graph
from preheat.cache import WriteContext, WriteOptions
from preheat.errors import Unavailable
from preheat.identity import ModelIdentity, Namespace

Result = TypeVar("Result")

LAYOUT_VERSION = 1
_RUNNING = 8  # each holds a copy of its KV, or its whole audio


class OnnxBackend(Backend):
    kind = "onnx"
    device = f"ONNX Runtime {ort.__version__}, on the CPU"
    identity: ModelIdentity
    places_of_one_tenant: int
    """One tenant may run so many requests, which leaves places for the others."""

    def _load(self, export: Export) -> None:
        self._graph = Graph(export.decoder)
        self._fault: str | None = None
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="onnx")
        self._places = asyncio.Semaphore(_RUNNING)
        self._own_places: dict[str, asyncio.Semaphore] = defaultdict(
            partial(asyncio.Semaphore, self.places_of_one_tenant)
        )
        layers = range(len(self._graph.own) // 2)
        self.identity = ModelIdentity(export.fingerprint(), LAYOUT_VERSION, "onnx", layers, "")

    @property
    def fault(self) -> str | None:
        return self._fault

    async def close(self) -> None:
        self._fault = "The server is shutting down."
        await asyncio.wrap_future(self._thread.submit(int))  # what has been queued for the cache

    @asynccontextmanager
    async def _place(self, tenant: str) -> AsyncIterator[None]:
        async with self._own_places[tenant], self._places:
            yield

    async def _compute(self, work: Callable[..., Result], *arguments: object) -> Result:
        """In turn with the other requests' steps. A step that has begun ends, even if its request does not wait."""
        if self._fault:
            raise Unavailable(self._fault)
        return await asyncio.wrap_future(self._thread.submit(work, *arguments))

    def _deposit(self, namespace: Namespace, write_options: WriteOptions) -> WriteContext:
        """For a request that begins now."""
        return WriteContext(namespace, write_options, self.cache.prefixes.purge_token(namespace.tenant))
