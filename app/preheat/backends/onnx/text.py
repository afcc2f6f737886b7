"""A decoder-only export. Its KV is fetched from the tiers before a request, and stored in them after."""

import asyncio
import time
from collections.abc import Sequence

import numpy as np

from preheat.backends.onnx.files import Export
from preheat.backends.onnx.graph import DecodeSession, layout_of
from preheat.backends.onnx.runner import OnnxBackend
from preheat.backends.token_backend import Generation, TokenBackend
from preheat.cache import Cache, CostModel, LookupResult, PagedConnector, WriteContext
from preheat.devices.base import Floats
from preheat.errors import RequestError, StartupError
from preheat.events import PromptUsage
from preheat.frontend.engine_request import EngineOutput, EngineRequest, PrefillDone
from preheat.frontend.input_processor import InputProcessor
from preheat.frontend.sequence_decoder import SequenceDecoder, constraint_for
from preheat.frontend.text_model import read_text_model
from preheat.kv_layout import PAGE_SIZE
from preheat.text.grammar import Constraint
from preheat.utils.hub import read_json
from preheat.utils.tokens import common_prefix

_CHUNK = 128  # tokens of prefill between other requests' steps
_UNSTATED_CONTEXT = 2048


class TextBackend(OnnxBackend, TokenBackend):
    answers_repeats = False
    places_of_one_tenant = 6
    context: int

    def __init__(self, export: Export, *, sort_tools: bool) -> None:
        TokenBackend.__init__(self, sort_tools=sort_tools)
        config = read_json(export.folder / "config.json")
        self.context = config.get("max_position_embeddings") or config.get("n_positions") or _UNSTATED_CONTEXT
        # Some scalings rotate all keys anew once a prompt is long enough, so a prefix's KV would not hold.
        rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
        if (scaling := rope.get("rope_type") or rope.get("type")) in ("longrope", "su"):
            self.context = config.get("original_max_position_embeddings") or self.context
        elif scaling == "dynamic":
            self.context = rope.get("original_max_position_embeddings") or self.context
        self._load(export)
        if self._graph.cross:
            raise StartupError(f"{export.decoder.name} attends to an encoder, and there is no encoder_model beside it.")
        self._text = read_text_model(export.folder, self._try_out())
        self._cost_model = CostModel()
        self.input_processor = InputProcessor(self._text, self.identity, self.context)
        self._prefilling: dict[asyncio.Event, EngineRequest] = {}

    def attach(self, cache: Cache) -> None:
        super().attach(cache)
        self._exchange = PagedConnector(cache.prefixes, layout_of(self._graph.own, "onnx"), self._cost_model)

    @property
    def summary(self) -> str:
        return f"an ONNX export, context {self.context:,} tokens"

    async def generate(self, task: EngineRequest) -> list[Generation]:
        constraint = await constraint_for(task, self._text)
        return [self._generation(task, choice, constraint) for choice in range(task.request.choices)]

    async def find(self, task: EngineRequest) -> LookupResult:
        return await asyncio.to_thread(self._exchange.find, task.namespace, task.tokens)

    async def _generation(self, task: EngineRequest, choice: int, constraint: Constraint | None) -> Generation:
        outputs: list[EngineOutput] = []
        reply = SequenceDecoder(
            task, choice, self._text, self.context, constraint and constraint.copy(), outputs.append
        )
        deposit, run, tokens = (
            self._deposit(task.namespace, task.write_options),
            DecodeSession(self._graph),
            list(task.tokens),
        )
        async with self._place(task.namespace.tenant):
            try:
                logits, prefilled = await self._prefill(task, run, deposit)

                def advance() -> None:
                    tokens.append(
                        reply.advance(run.feed(tokens[-1:]) if len(tokens) > run.length else logits, prefilled)
                    )

                while not reply.ending:
                    await self._compute(advance)
                    while outputs:
                        yield outputs.pop(0)
            finally:
                stored = self._thread.submit(self._store, deposit, tokens, run)
            await asyncio.wrap_future(stored)
        yield reply.ending

    async def _prefill(
        self, task: EngineRequest, run: DecodeSession, deposit: WriteContext
    ) -> tuple[Floats, PrefillDone]:
        """It waits for earlier requests that are computing its prefix, and caches its own for later ones."""
        tokens, done = task.tokens, asyncio.Event()
        leaders = [event for event, other in self._prefilling.items() if _offers(other, task) >= PAGE_SIZE]
        self._prefilling[done] = task
        try:
            for leader in leaders:
                await leader.wait()
            await self._compute(int)  # a leader that hung up has queued what it had
            lookup = await self.find(task)
            if fetched := await asyncio.to_thread(self._exchange.fetch, task.namespace, tokens[:-1], 0):
                await self._compute(run.restore, fetched.rows)
            cached = run.length
            for start in range(cached, len(tokens), _CHUNK):
                logits = await self._compute(self._feed, run, tokens[start : start + _CHUNK])
        finally:
            self._thread.submit(self._store, deposit, tokens, run)
            del self._prefilling[done]
            done.set()
        written = (
            max(min(len(tokens), task.write_options.max_cached_tokens) - lookup.cached, 0)
            if self.cache.prefixes.has_lower_tiers
            else 0
        )
        return logits, PrefillDone(
            PromptUsage.of(len(tokens), cached, fetched.hits if fetched else {}, written), lookup
        )

    def _feed(self, run: DecodeSession, tokens: Sequence[int]) -> Floats:
        started = time.monotonic()
        logits = run.feed(tokens)
        if len(tokens) == _CHUNK:
            self._cost_model.compute.record(len(tokens), time.monotonic() - started)
        return logits

    def _store(self, deposit: WriteContext, tokens: Sequence[int], run: DecodeSession) -> None:
        self._exchange.store(deposit, tokens[: run.length], run.rows)

    def _try_out(self) -> int:
        """A prompt in two pieces must give what it gives whole. Returns the number of logits."""
        graph, tokens = self._graph, list(range(3, 11))
        try:
            whole = DecodeSession(graph).feed(tokens)
            for graph.continues in (True, False):
                try:
                    (run := DecodeSession(graph)).feed(tokens[:3])
                    run.restore(run.rows(slice(3)))
                    # Graphs that quantize activations depend a little on how tokens are batched.
                    if np.linalg.norm(run.feed(tokens[3:]) - whole) <= 0.15 * np.linalg.norm(whole - whole.mean()):
                        return len(whole)
                except RequestError:
                    if not graph.continues:
                        raise
        except RequestError as error:
            raise StartupError(str(error)) from error
        raise StartupError("Its graph gives other logits after a cached prefix than without one. Export it again.")


def _offers(leader: EngineRequest, task: EngineRequest) -> int:
    is_kin = leader.namespace == task.namespace
    return min(common_prefix(leader.tokens, task.tokens), leader.write_options.max_cached_tokens) if is_kin else 0
