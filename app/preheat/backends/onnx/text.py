"""This module generates text with a decoder-only export, and keeps the KV in the cache's tiers between requests."""

import asyncio
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from preheat.backends.base import Capabilities
from preheat.backends.onnx.files import Export
from preheat.backends.onnx.graph import DecodeSession, Graph, row_layout
from preheat.backends.onnx.runner import DEVICE, KIND, OnnxRunner
from preheat.backends.scheduling import Prefill
from preheat.backends.token_backend import Generation, TokenBackend
from preheat.cache import Cache, CostModel, LookupResult, PagedConnector, WriteContext
from preheat.devices.base import Floats
from preheat.devices.batch import score_token
from preheat.errors import RequestError, StartupError
from preheat.events import PromptUsage
from preheat.frontend.engine_request import EngineOutput, EngineRequest, PrefillDone
from preheat.frontend.input_processor import InputProcessor
from preheat.frontend.prompt_scores import PromptScores, scores_for
from preheat.frontend.sequence_decoder import SequenceDecoder, constraint_for
from preheat.frontend.text_model import read_text_model
from preheat.identity import ModelIdentity
from preheat.kv_layout import PAGE_SIZE
from preheat.text.grammar import Constraint
from preheat.utils.hub import read_json

_PREFILL_CHUNK_TOKENS = 128  # other requests' steps run between the chunks
_DEFAULT_CONTEXT_TOKENS = 2048
_MAX_RUNNING_PER_TENANT = 6

_PROBE_PROMPT = tuple(range(3, 11))
_PROBE_PREFIX_TOKENS = 3
# A graph that quantizes its activations gives slightly different logits when its tokens are batched differently.
_PROBE_RELATIVE_TOLERANCE = 0.15


class TextBackend(TokenBackend):
    """This backend loads a prompt's cached prefix into a session for each choice, and stores the new KV afterwards."""

    kind = KIND
    device = DEVICE
    context: int
    identity: ModelIdentity

    def __init__(self, export: Export) -> None:
        self.context = _usable_context(read_json(export.folder / "config.json"))
        self._runner = OnnxRunner(export, max_running_per_tenant=_MAX_RUNNING_PER_TENANT)
        self._graph = self._runner.graph
        self.identity = self._runner.identity
        if self._graph.cross_attention:
            raise StartupError(f"{export.decoder.name} attends to an encoder, and there is no encoder_model beside it.")
        vocabulary_size = _probe(self._graph)
        probe_logits = DecodeSession(self._graph).feed_for_all_logits(_PROBE_PROMPT)
        self.capabilities = Capabilities(scores_prompts=len(probe_logits) == len(_PROBE_PROMPT))
        self._text_model = read_text_model(export.folder, vocabulary_size)
        self._cost_model = CostModel()
        self.input_processor = InputProcessor(self._text_model, self.identity, self.context)
        self._prefills: dict[asyncio.Event, Prefill] = {}
        """This has each request that is in its prefill, under the event that is set when the prefill ends."""

    def attach(self, cache: Cache) -> None:
        super().attach(cache)
        layout = row_layout(self._graph.self_attention, "onnx")
        self._connector = PagedConnector(cache.prefixes, layout, self._cost_model)

    @property
    def unavailable_reason(self) -> str | None:
        return self._runner.unavailable_reason

    @property
    def summary(self) -> str:
        return f"an ONNX export, context {self.context:,} tokens"

    async def open_choices(self, engine_request: EngineRequest) -> list[Generation]:
        constraint = await constraint_for(engine_request, self._text_model)
        choices = range(engine_request.request.choices)
        return [self._generate_choice(engine_request, choice, constraint) for choice in choices]

    async def find(self, engine_request: EngineRequest) -> LookupResult:
        return await asyncio.to_thread(self._connector.find, engine_request.namespace, engine_request.tokens)

    async def close(self) -> None:
        await self._runner.close()

    async def _generate_choice(
        self, engine_request: EngineRequest, choice: int, constraint: Constraint | None
    ) -> Generation:
        """Yields the outputs of one choice. The KV of the prompt and the reply is stored even after a hang-up."""
        namespace = engine_request.namespace
        outputs: list[EngineOutput] = []
        choice_constraint = constraint.copy() if constraint else None
        decoder = SequenceDecoder(
            engine_request, choice, self._text_model, self.context, choice_constraint, outputs.append
        )
        purge_token = self.cache.prefixes.purge_token(namespace.tenant)
        exchange = self.cache.prefixes.open_exchange(namespace, engine_request.tokens)
        write_context = WriteContext(namespace, engine_request.write_options, purge_token, exchange=exchange)
        session = DecodeSession(self._graph)
        tokens = list(engine_request.tokens)
        scores = scores_for(engine_request, choice, self._text_model)
        async with self._runner.admit(namespace.tenant):
            try:
                prompt_logits, prefill_done = await self._prefill(engine_request, session, write_context, scores)

                def decode_step() -> None:
                    """Appends one sampled token. The first comes from the prefill's logits, with no forward pass."""
                    has_unfed_token = len(tokens) > session.length
                    logits = session.feed(tokens[-1:]) if has_unfed_token else prompt_logits
                    tokens.append(decoder.advance(logits, prefill_done))

                while not decoder.ending:
                    await self._runner.compute(decode_step)
                    while outputs:
                        yield outputs.pop(0)
            finally:
                stored = self._runner.submit(self._store, write_context, tokens, session)
            await asyncio.wrap_future(stored)
        yield decoder.ending

    async def _prefill(
        self,
        engine_request: EngineRequest,
        session: DecodeSession,
        write_context: WriteContext,
        scores: PromptScores | None,
    ) -> tuple[Floats, PrefillDone]:
        """Fills the session with the prompt's KV by chunked prefill, and returns the last logits and the usage.

        A shared prefix is computed once. This waits for the leaders, which are the earlier requests that are computing
        a prefix of this prompt, and stores its own KV before it lets later requests go on. A prompt that is
        scored needs the logits of all its tokens, and so takes nothing from the cache.
        """
        tokens = engine_request.tokens
        leaders_finished = [
            finished
            for finished, prefill in self._prefills.items()
            if not scores and prefill.reusable_by(engine_request.namespace, tokens) >= PAGE_SIZE
        ]
        finished = asyncio.Event()
        self._prefills[finished] = Prefill(
            engine_request.namespace, tokens, engine_request.write_options.max_cached_tokens
        )
        try:
            for leader_finished in leaders_finished:
                await leader_finished.wait()
            await self._runner.drain()  # a leader only queues the storing of its KV, even if it has hung up
            lookup = await self.find(engine_request)
            # The last token is always computed, since the cache does not hold its logits.
            loaded = None
            if not scores:
                loaded = await asyncio.to_thread(self._connector.fetch, engine_request.namespace, tokens[:-1], 0)
            if loaded:
                await self._runner.compute(session.restore, loaded.rows)
            cached_tokens = session.length
            for start in range(cached_tokens, len(tokens), _PREFILL_CHUNK_TOKENS):
                chunk = tokens[start : start + _PREFILL_CHUNK_TOKENS]
                if scores:
                    logits = await self._runner.compute(_score_chunk, session, chunk, scores)
                else:
                    logits = await self._runner.compute(self._prefill_chunk, session, chunk)
        finally:
            self._runner.submit(self._store, write_context, tokens, session)
            del self._prefills[finished]
            finished.set()

        written_tokens = 0
        if self.cache.prefixes.has_lower_tiers:
            cacheable_tokens = min(len(tokens), engine_request.write_options.max_cached_tokens)
            written_tokens = max(cacheable_tokens - lookup.cached, 0)
        usage = PromptUsage.of(len(tokens), cached_tokens, loaded.hits if loaded else {}, written_tokens)
        return logits, PrefillDone(usage, lookup, scores.logprobs if scores else ())

    def _prefill_chunk(self, session: DecodeSession, chunk: Sequence[int]) -> Floats:
        """Feeds one chunk. Full chunks are timed, so that the cost model can weigh loading KV against computing it."""
        started = time.monotonic()
        logits = session.feed(chunk)
        if len(chunk) == _PREFILL_CHUNK_TOKENS:
            self._cost_model.compute.record(len(chunk), time.monotonic() - started)
        return logits

    def _store(self, write_context: WriteContext, tokens: Sequence[int], session: DecodeSession) -> None:
        """Stores the KV of as many of the tokens as the session has been fed."""
        self._connector.store(write_context, tokens[: session.length], session.rows)


def _score_chunk(session: DecodeSession, chunk: Sequence[int], scores: PromptScores) -> Floats:
    """Feeds one chunk, scores the prompt's tokens that follow its rows, and returns the logits of the last row."""
    logits = session.feed_for_all_logits(chunk)
    rows = zip(logits[:, : scores.vocabulary], scores.next_tokens(session.length), strict=False)
    scores.add(score_token(row, token, scores.top_count) for row, token in rows)
    last_logits: Floats = logits[-1].copy()
    return last_logits


def _usable_context(config: Mapping[str, Any]) -> int:
    """Returns the most tokens of a sequence for which a prefix's cached KV stays valid.

    Some RoPE scalings rotate all keys anew once a sequence outgrows the original context, so they are held to that.
    """
    context: int = config.get("max_position_embeddings") or config.get("n_positions") or _DEFAULT_CONTEXT_TOKENS
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    scaling = rope.get("rope_type") or rope.get("type")
    if scaling in ("longrope", "su"):
        return config.get("original_max_position_embeddings") or context
    if scaling == "dynamic":
        return rope.get("original_max_position_embeddings") or context
    return context


def _probe(graph: Graph) -> int:
    """Checks that the graph gives the same logits after a cached prefix as without one, and returns their number.

    If it fails with chunked prefill, that is turned off for the graph, and the check is repeated token by token.
    """
    try:
        expected_logits = DecodeSession(graph).feed(_PROBE_PROMPT)
        try:
            is_consistent = _resumes_correctly(graph, expected_logits)
        except RequestError:
            is_consistent = False
        if not is_consistent:
            graph.supports_chunked_prefill = False
            is_consistent = _resumes_correctly(graph, expected_logits)
    except RequestError as error:
        raise StartupError(str(error)) from error
    if not is_consistent:
        raise StartupError("Its graph gives other logits after a cached prefix than without one. Export it again.")
    return len(expected_logits)


def _resumes_correctly(graph: Graph, expected_logits: Floats) -> bool:
    """Says whether the probe's prompt gives these logits when its prefix has been through the cache's row format."""
    session = DecodeSession(graph)
    session.feed(_PROBE_PROMPT[:_PROBE_PREFIX_TOKENS])
    session.restore(session.rows(slice(_PROBE_PREFIX_TOKENS)))
    logits = session.feed(_PROBE_PROMPT[_PROBE_PREFIX_TOKENS:])
    spread = np.linalg.norm(expected_logits - expected_logits.mean())
    return bool(np.linalg.norm(logits - expected_logits) <= _PROBE_RELATIVE_TOLERANCE * spread)
