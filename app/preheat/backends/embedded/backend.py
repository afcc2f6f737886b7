"""Connects the event loop to the embedded engine, which runs on a worker thread: sequences go in, outputs come out."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from preheat.backends.base import Capabilities, StoredState
from preheat.backends.embedded.engine import Engine
from preheat.backends.embedded.outbox import Inbox
from preheat.backends.embedded.sequence import EngineSequence
from preheat.backends.embedded.worker import Worker
from preheat.backends.token_backend import Generation, TokenBackend
from preheat.cache import Cache, LookupResult, PrefixCache
from preheat.frontend.engine_request import EngineRequest, SequenceFinished
from preheat.frontend.input_processor import InputProcessor
from preheat.frontend.sequence_decoder import SequenceDecoder, constraint_for
from preheat.frontend.text_model import TextModel
from preheat.identity import ModelIdentity
from preheat.text.grammar import Constraint

_MAX_MESSAGE_CHECKPOINTS = 64  # a hybrid model takes a checkpoint after this many of a prompt's last messages


@dataclass(frozen=True)
class LoadedModel:
    """A model whose weights are on the device."""

    make_engine: Callable[[PrefixCache], Engine]
    """The engine needs the cache, which is opened only after every model has loaded."""
    text: TextModel
    identity: ModelIdentity
    context: int
    """The model's own limit on the tokens of one sequence."""
    pool_tokens: int
    """The number of tokens whose KV fits in the model's page pool on the device."""


class EmbeddedBackend(TokenBackend):
    """Serves one model with the embedded engine. The models on one device share a worker thread."""

    kind = "embedded"
    context: int

    def __init__(self, model: LoadedModel, worker: Worker, device: str) -> None:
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
        context = f"context {self.context:,} tokens"
        if self.context < self._model.context:
            context += f" (of {self._model.context:,}; raise --device-cache)"
        return f"{context}, room for {self._model.pool_tokens:,} on the device"

    async def open_choices(self, engine_request: EngineRequest) -> list[Generation]:
        constraint = await constraint_for(engine_request, self._model.text)
        choices = range(engine_request.request.choices)
        return [self._generate_choice(engine_request, choice, constraint) for choice in choices]

    async def find(self, engine_request: EngineRequest) -> LookupResult:
        return await asyncio.to_thread(
            self.cache.prefixes.find, engine_request.namespace, engine_request.tokens, self._pool
        )

    async def close(self) -> None:
        await asyncio.to_thread(self._worker.stop)

    async def _generate_choice(
        self, engine_request: EngineRequest, choice: int, constraint: Constraint | None
    ) -> Generation:
        """Submits one sequence to the engine, and yields its outputs. Closing the generator cancels the sequence."""
        outbox = self._engine.outbox
        inbox = Inbox(outbox.turns)
        emit = partial(outbox.post, inbox.put)
        choice_constraint = constraint.copy() if constraint else None
        decoder = SequenceDecoder(engine_request, choice, self._model.text, self.context, choice_constraint, emit)
        sequence = EngineSequence(
            engine_request.tokens, engine_request.namespace, decoder, engine_request.write_options
        )
        if self._pool.state_pool:
            sequence.checkpoint_positions = self._checkpoint_positions(engine_request)
        self._worker.submit(self._engine, sequence)
        try:
            while True:
                output = await inbox.get()
                yield output
                if isinstance(output, SequenceFinished):
                    return
        finally:
            sequence.cancelled = True

    def _checkpoint_positions(self, engine_request: EngineRequest) -> set[int]:
        """Returns where to keep the recurrent state, which cannot be cut later: at breakpoints and after messages."""
        message_ends = self._model.text.boundaries(engine_request.tokens)
        return {*engine_request.breakpoints, *message_ends[-_MAX_MESSAGE_CHECKPOINTS:]}
