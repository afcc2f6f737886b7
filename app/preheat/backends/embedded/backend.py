"""Connects the event loop to the embedded engine, which runs on a worker thread: sequences go in, outputs come out."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from preheat.backends.base import Capabilities, StoredState
from preheat.backends.embedded.checkpoint_plan import CheckpointPlan
from preheat.backends.embedded.engine import Engine
from preheat.backends.embedded.outbox import Inbox
from preheat.backends.embedded.sequence import EngineSequence
from preheat.backends.embedded.worker import Worker
from preheat.backends.token_backend import Generation, TokenBackend
from preheat.cache import Cache, LookupResult, PrefixCache, StateKind
from preheat.frontend.engine_request import EngineRequest, SequenceFinished
from preheat.frontend.input_processor import InputProcessor
from preheat.frontend.prompt_scores import scores_for
from preheat.frontend.sequence_decoder import SequenceDecoder, constraint_for
from preheat.frontend.text_model import TextModel
from preheat.identity import ModelIdentity
from preheat.text.grammar import Constraint
from preheat.utils.units import format_size

_MAX_MESSAGE_CHECKPOINTS = 64  # Where checkpoints are small, this many of a prompt's last messages have one.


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
    states: StateKind | None = None
    """This describes the state that the model keeps only at checkpoints, if it has any."""


class EmbeddedBackend(TokenBackend):
    """Serves one model with the embedded engine. The models on one device share a worker thread."""

    kind = "embedded"
    context: int

    def __init__(self, model: LoadedModel, worker: Worker, device: str) -> None:
        self.device = device
        self.context = min(model.context, model.pool_tokens)
        self.identity = model.identity
        self.input_processor = InputProcessor(
            model.text, model.identity, self.context, finds_landmarks=bool(model.states and not model.states.is_small)
        )
        self._model = model
        self._worker = worker

    def attach(self, cache: Cache) -> None:
        super().attach(cache)
        self._engine = self._model.make_engine(cache.prefixes)
        self._engine.outbox.loop = asyncio.get_running_loop()
        self._worker.add(self._engine)
        self._pool = self._engine.scheduler.pool
        stored_state = StoredState.PAGES_AND_CHECKPOINTS if self._pool.state_pool else StoredState.PAGES
        self.capabilities = Capabilities(answers_repeats=True, scores_prompts=True, stored_state=stored_state)

    @property
    def unavailable_reason(self) -> str | None:
        return self._worker.fault

    @property
    def summary(self) -> str:
        context = f"context {self.context:,} tokens"
        if self.context < self._model.context:
            context += f" (of {self._model.context:,}; raise --device-cache)"
        summary = f"{context}, room for {self._model.pool_tokens:,} on the device"
        if states := self._model.states:
            size = format_size(len(states.blocks) * states.block_bytes)
            summary += f", and for {len(states.blocks):,} {states.name} ({size})"
        return summary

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
            engine_request.tokens,
            engine_request.namespace,
            decoder,
            engine_request.write_options,
            self._checkpoint_plan(engine_request),
            scores_for(engine_request, choice, self._model.text),
        )
        self._worker.submit(self._engine, sequence)
        try:
            while True:
                output = await inbox.get()
                yield output
                if isinstance(output, SequenceFinished):
                    return
        finally:
            sequence.cancelled = True

    def _checkpoint_plan(self, engine_request: EngineRequest) -> CheckpointPlan:
        """Each breakpoint gets a checkpoint. Where checkpoints are small, so does the end of each message."""
        positions = list(engine_request.breakpoints)
        if self._model.states and self._model.states.is_small:
            positions += self._model.text.boundaries(engine_request.tokens)[-_MAX_MESSAGE_CHECKPOINTS:]
        return CheckpointPlan(len(engine_request.tokens), engine_request.landmarks, positions)
