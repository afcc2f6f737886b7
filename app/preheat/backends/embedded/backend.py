"""The embedded engine, as the event loop sees it."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from preheat.backends.base import Capabilities, StoredState
from preheat.backends.embedded.engine import Engine
from preheat.backends.embedded.sequence import EngineSequence
from preheat.backends.embedded.worker import Worker
from preheat.backends.token_backend import Generation, TokenBackend
from preheat.cache import Cache, LookupResult, PrefixCache
from preheat.errors import RequestError
from preheat.frontend.engine_request import EngineOutput, EngineRequest, SequenceFinished
from preheat.frontend.input_processor import InputProcessor
from preheat.frontend.sequence_decoder import SequenceDecoder, constraint_for
from preheat.frontend.text_model import TextModel
from preheat.identity import ModelIdentity
from preheat.text.grammar import Constraint

_MOST_BOUNDARIES = 64  # the latest of a prompt's get snapshots


@dataclass(frozen=True)
class LoadedModel:
    make_engine: Callable[[PrefixCache], Engine]
    text: TextModel
    identity: ModelIdentity
    context: int
    pool_tokens: int


class EmbeddedBackend(TokenBackend):
    kind = "embedded"
    context: int

    def __init__(self, model: LoadedModel, worker: Worker, device: str, *, sort_tools: bool = False) -> None:
        """`sort_tools` has no effect here, since tools are sorted before a request reaches any backend."""
        self.device = device
        self.context = min(model.context, model.pool_tokens)
        self.identity = model.identity
        self.input_processor = InputProcessor(model.text, model.identity, self.context)
        self._model = model
        self._worker = worker

    def attach(self, cache: Cache) -> None:
        super().attach(cache)
        self._engine = self._model.make_engine(cache.prefixes)
        self._engine.outbox.loop = asyncio.get_running_loop()
        self._worker.add(self._engine)
        self._pool = self._engine.scheduler.pool
        stored_state = StoredState.PAGES_AND_CHECKPOINTS if self._pool.state_pool else StoredState.PAGES
        self.capabilities = Capabilities(answers_repeats=True, stored_state=stored_state)

    @property
    def unavailable_reason(self) -> str | None:
        return self._worker.fault

    @property
    def summary(self) -> str:
        capped = f" (of {self._model.context:,}; raise --device-cache)" if self.context < self._model.context else ""
        return f"context {self.context:,} tokens{capped}, room for {self._model.pool_tokens:,} on the device"

    async def open_choices(self, engine_request: EngineRequest) -> list[Generation]:
        constraint = await constraint_for(engine_request, self._model.text)
        return [
            self._generation(engine_request, choice, constraint) for choice in range(engine_request.request.choices)
        ]

    async def find(self, engine_request: EngineRequest) -> LookupResult:
        return await asyncio.to_thread(
            self.cache.prefixes.find, engine_request.namespace, engine_request.tokens, self._pool
        )

    async def close(self) -> None:
        await asyncio.to_thread(self._worker.stop)

    async def _generation(
        self, engine_request: EngineRequest, choice: int, constraint: Constraint | None
    ) -> Generation:
        outputs: asyncio.Queue[EngineOutput | RequestError] = asyncio.Queue()
        emit = partial(self._engine.outbox.post, outputs.put_nowait)
        reply = SequenceDecoder(
            engine_request, choice, self._model.text, self.context, constraint and constraint.copy(), emit
        )
        sequence = EngineSequence(engine_request.tokens, engine_request.namespace, reply, engine_request.write_options)
        if self._pool.state_pool:
            sequence.cuts = {
                *engine_request.breakpoints,
                *self._model.text.boundaries(engine_request.tokens)[-_MOST_BOUNDARIES:],
            }
        self._worker.submit(self._engine, sequence)
        try:
            while True:
                output = await outputs.get()
                if isinstance(output, RequestError):
                    raise output
                yield output
                if isinstance(output, SequenceFinished):
                    return
        finally:
            sequence.cancelled = True
