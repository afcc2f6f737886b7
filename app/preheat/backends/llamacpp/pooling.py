"""Answers embeddings or reranking through a managed llama-server. Such a model keeps no state to cache."""

import asyncio
from collections.abc import Mapping
from operator import itemgetter
from typing import Any

from preheat.backends.base import Capabilities, PoolingBackend
from preheat.backends.llamacpp import flags as names
from preheat.backends.llamacpp.flags import Flags
from preheat.backends.llamacpp.gguf import ModelFacts, Purpose
from preheat.backends.llamacpp.server import LlamaServer
from preheat.backends.llamacpp.sizing import MOST_SLOTS, SMALL_CONTEXT
from preheat.backends.llamacpp.slots import Slots
from preheat.chat import GenerationRequest, check_tokens
from preheat.events import Pooled
from preheat.identity import CacheScope

_INPUTS_A_TURN = 16
_INDEX = itemgetter("index")


class LlamaPoolingBackend(PoolingBackend):
    """Tenants take turns at the whole server, a few inputs at a time.

    A decoder's slots would reuse one input's prefix for the next, so they are erased between scopes.
    """

    kind = "llama.cpp"
    device = "llama-server"

    def __init__(self, server: LlamaServer, flags: Flags, facts: ModelFacts, purpose: Purpose) -> None:
        self.capabilities = Capabilities(tasks=(purpose,))
        self._server = server
        self._flags = flags
        self._facts = facts
        self._purpose = purpose
        self._turns = Slots(1)
        self._last_scope: CacheScope | None = None

    @property
    def unavailable_reason(self) -> str | None:
        return self._server.fault

    @property
    def summary(self) -> str:
        return f"llama.cpp {self._build}, on /v1/{self._purpose}, for inputs of up to {self.context:,} tokens"

    @property
    def details(self) -> Mapping[str, object]:
        server = self._server
        return {"build": self._build, "pid": server.pid, "slots": self._slot_count, "restarts": server.restarts}

    async def start(self) -> None:
        await self._server.start(self._set_up)
        self._server.supervise(self._set_up, lambda: None, lambda: self._turns.all[0].holder is not None)

    async def pool(self, request: GenerationRequest, scope: CacheScope) -> Pooled:
        if any(isinstance(prompt, tuple) for prompt in request.prompts):
            await asyncio.to_thread(self._check_tokens, request)
        values: list[list[float]] = []
        tokens = 0
        for start in range(0, len(request.prompts), _INPUTS_A_TURN):
            inputs = request.prompts[start : start + _INPUTS_A_TURN]
            if request.query is None:
                answer = await self._take_a_turn(scope, {"input": inputs})
                values += [result["embedding"] for result in sorted(answer["data"], key=_INDEX)]
            else:
                answer = await self._take_a_turn(scope, {"query": request.query, "documents": inputs})
                values += [[result["relevance_score"]] for result in sorted(answer["results"], key=_INDEX)]
            tokens += answer["usage"]["prompt_tokens"]
        return Pooled(values, tokens)

    async def forget(self, tenant: str | None) -> None:
        if self._last_scope and tenant in (None, self._last_scope.tenant):
            self._last_scope = None

    async def close(self) -> None:
        await self._server.close()

    async def _set_up(self) -> None:
        flags, client = self._flags, self._server.client
        slots = flags.count(*names.SLOTS) or MOST_SLOTS
        total = flags.count(*names.CONTEXT) or slots * min(self._facts.context or SMALL_CONTEXT, SMALL_CONTEXT)
        words = [*flags.words, "--reranking" if self._purpose == "rerank" else "--embeddings"]
        words += ["-np", str(slots), "-c", str(total)]
        if self._facts.reads_input_whole and not flags.has(*names.MICRO_BATCH):
            words += ["-b", str(total // slots), "-ub", str(total // slots)]
        props = await self._server.launch(words)
        self._build, self._slot_count = props["build_info"], props["total_slots"]
        self._vocabulary = (await client.call("/v1/models"))["data"][0]["meta"]["n_vocab"]
        self.context = props["default_generation_settings"]["n_ctx"]
        self._last_scope = None

    def _check_tokens(self, request: GenerationRequest) -> None:
        for prompt in request.prompts:
            if isinstance(prompt, tuple):
                check_tokens(prompt, self._vocabulary, request.prompt_field)

    async def _take_a_turn(self, scope: CacheScope, body: dict[str, Any]) -> Any:
        """A turn lasts until llama-server has answered, even if its client hangs up."""
        self._server.check()
        turn = await self._turns.acquire(scope.tenant, lambda free: free[0])
        work = asyncio.create_task(self._compute(scope, body))
        work.add_done_callback(lambda _: self._turns.release(turn))
        return await asyncio.shield(work)

    async def _compute(self, scope: CacheScope, body: dict[str, Any]) -> Any:
        client = self._server.client
        if scope != self._last_scope:
            for slot in range(self._slot_count):
                await client.erase(slot)
            self._last_scope = scope
        return await client.call(f"/v1/{self._purpose}", body)
