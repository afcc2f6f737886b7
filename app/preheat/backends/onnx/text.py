"""A decoder-only export. Its KV is fetched from the tiers before a request, and stored in them after."""

import asyncio
import time
from collections.abc import Sequence

import numpy as np

from preheat.backends.onnx.files import Export
from preheat.backends.onnx.graph import DecodeSession, layout_of
from preheat.backends.onnx.runner import DEVICE, KIND, OnnxRunner
from preheat.backends.token_backend import Generation, TokenBackend
from preheat.cache import Cache, CostModel, LookupResult, PagedConnector, WriteContext
from preheat.devices.base import Floats
from preheat.errors import RequestError, StartupError
from preheat.events import PromptUsage
from preheat.frontend.engine_request import EngineOutput, EngineRequest, PrefillDone
from preheat.frontend.input_processor import InputProcessor
from preheat.frontend.sequence_decoder import SequenceDecoder, constraint_for
from preheat.frontend.text_model import read_text_model
from preheat.identity import ModelIdentity
from preheat.kv_layout import PAGE_SIZE
from preheat.text.grammar import Constraint
from preheat.utils.hub import read_json
from preheat.utils.tokens import common_prefix

_CHUNK = 128  # tokens of prefill between other requests' steps
_UNSTATED_CONTEXT = 2048
_MAX_RUNNING_PER_TENANT = 6


class TextBackend(TokenBackend):
    kind = KIND
    device = DEVICE
    context: int
    identity: ModelIdentity

    def __init__(self, export: Export) -> None:
        config = read_json(export.folder / "config.json")
        self.context = config.get("max_position_embeddings") or config.get("n_positions") or _UNSTATED_CONTEXT
        # Some scalings rotate all keys anew once a prompt is long enough, so a prefix's KV would not hold.
        rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
        if (scaling := rope.get("rope_type") or rope.get("type")) in ("longrope", "su"):
            self.context = config.get("original_max_position_embeddings") or self.context
        elif scaling == "dynamic":
            self.context = rope.get("original_max_position_embeddings") or self.context
        self._runner = OnnxRunner(export, max_running_per_tenant=_MAX_RUNNING_PER_TENANT)
        self._graph = self._runner.graph
        self.identity = self._runner.identity
        if self._graph.cross:
            raise StartupError(f"{export.decoder.name} attends to an encoder, and there is no encoder_model beside it.")
        self._text = read_text_model(export.folder, self._try_out())
        self._cost_model = CostModel()
        self.input_processor = InputProcessor(self._text, self.identity, self.context)
        self._prefilling: dict[asyncio.Event, EngineRequest] = {}

    def attach(self, cache: Cache) -> None:
        super().attach(cache)
        self._connector = PagedConnector(cache.prefixes, layout_of(self._graph.own, "onnx"), self._cost_model)

    @property
    def unavailable_reason(self) -> str | None:
        return self._runner.unavailable_reason

    @property
    def summary(self) -> str:
        return f"an ONNX export, context {self.context:,} tokens"

    async def open_choices(self, task: EngineRequest) -> list[Generation]:
        constraint = await constraint_for(task, self._text)
        return [self._generation(task, choice, constraint) for choice in range(task.request.choices)]

    async def find(self, task: EngineRequest) -> LookupResult:
        return await asyncio.to_thread(self._connector.find, task.namespace, task.tokens)

    async def close(self) -> None:
        await self._runner.close()

    async def _generation(self, task: EngineRequest, choice: int, constraint: Constraint | None) -> Generation:
        outputs: list[EngineOutput] = []
        reply = SequenceDecoder(
            task, choice, self._text, self.context, constraint and constraint.copy(), outputs.append
        )
        purge_token = self.cache.prefixes.purge_token(task.namespace.tenant)
        write_context = WriteContext(task.namespace, task.write_options, purge_token)
        run = DecodeSession(self._graph)
        tokens = list(task.tokens)
        async with self._runner.admit(task.namespace.tenant):
            try:
                logits, prefilled = await self._prefill(task, run, write_context)

                def advance() -> None:
                    tokens.append(
                        reply.advance(run.feed(tokens[-1:]) if len(tokens) > run.length else logits, prefilled)
                    )

                while not reply.ending:
                    await self._runner.compute(advance)
                    while outputs:
                        yield outputs.pop(0)
            finally:
                stored = self._runner.submit(self._store, write_context, tokens, run)
            await asyncio.wrap_future(stored)
        yield reply.ending

    async def _prefill(
        self, task: EngineRequest, run: DecodeSession, write_context: WriteContext
    ) -> tuple[Floats, PrefillDone]:
        """It waits for earlier requests that are computing its prefix, and caches its own for later ones."""
        tokens, done = task.tokens, asyncio.Event()
        leaders = [event for event, other in self._prefilling.items() if _offers(other, task) >= PAGE_SIZE]
        self._prefilling[done] = task
        try:
            for leader in leaders:
                await leader.wait()
            await self._runner.drain()  # a leader that hung up has queued what it had
            lookup = await self.find(task)
            if fetched := await asyncio.to_thread(self._connector.fetch, task.namespace, tokens[:-1], 0):
                await self._runner.compute(run.restore, fetched.rows)
            cached = run.length
            for start in range(cached, len(tokens), _CHUNK):
                logits = await self._runner.compute(self._feed, run, tokens[start : start + _CHUNK])
        finally:
            self._runner.submit(self._store, write_context, tokens, run)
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

    def _store(self, write_context: WriteContext, tokens: Sequence[int], run: DecodeSession) -> None:
        self._connector.store(write_context, tokens[: run.length], run.rows)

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
