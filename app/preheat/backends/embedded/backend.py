"""The embedded engine, as the event loop sees it."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import suppress
from dataclasses import dataclass

from preheat.backends.base import Backend
from preheat.backends.embedded.engine import Engine
from preheat.backends.embedded.reply import Emit, Reply
from preheat.backends.embedded.sequence import Sequence
from preheat.backends.embedded.worker import Worker
from preheat.backends.text_files import TextModel
from preheat.cache.identity import ModelIdentity, Scope, derive_namespace
from preheat.chat import Call, Event, Finished
from preheat.errors import RequestError


@dataclass(frozen=True)
class LoadedModel:
    engine: Engine
    text: TextModel
    identity: ModelIdentity
    context: int
    pool_tokens: int


class EmbeddedBackend(Backend):
    kind = "embedded"
    context: int

    def __init__(self, model: LoadedModel, worker: Worker, device: str) -> None:
        self.device = device
        self.context = min(model.context, model.pool_tokens)
        self.identity = model.identity
        self._model = model
        self._worker = worker

    @property
    def fault(self) -> str | None:
        return self._worker.fault

    @property
    def summary(self) -> str:
        capped = f" (of {self._model.context:,}; raise --device-cache)" if self.context < self._model.context else ""
        return f"context {self.context:,} tokens{capped}, room for {self._model.pool_tokens:,} on the device"

    async def answer(self, call: Call, scope: Scope) -> AsyncGenerator[Event, None]:
        loop = asyncio.get_running_loop()
        events: asyncio.Queue[Event | RequestError] = asyncio.Queue()

        def emit(event: Event | RequestError) -> None:
            with suppress(RuntimeError):  # the loop has closed, so no one is listening
                loop.call_soon_threadsafe(events.put_nowait, event)

        sequence = await asyncio.to_thread(self._prepare, call, scope, emit)
        self._worker.submit(self._model.engine, sequence)
        try:
            while True:
                event = await events.get()
                if isinstance(event, RequestError):
                    raise event
                yield event
                if isinstance(event, Finished):
                    return
        finally:
            sequence.cancelled = True

    async def close(self) -> None:
        await asyncio.to_thread(self._worker.stop)

    def _prepare(self, call: Call, scope: Scope, emit: Emit) -> Sequence:
        model, request = self._model, call.chat(media=())
        prompt = model.text.prompt(request.messages)
        reply = Reply(request, prompt, model.text, self.context, emit)
        return Sequence(prompt, derive_namespace(model.identity, scope), reply)
