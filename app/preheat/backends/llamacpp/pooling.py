"""Answers embeddings or reranking through a managed llama-server. Such a model keeps no state to cache."""

import asyncio
from collections.abc import Mapping
from operator import itemgetter
from typing import Any

from preheat.backends.base import Capabilities, PoolingBackend
from preheat.backends.llamacpp.adapters import turn_off_unapplied
from preheat.backends.llamacpp.model.gguf import ModelFacts, Purpose
from preheat.backends.llamacpp.server import flags as flag_names
from preheat.backends.llamacpp.server.flags import Flags
from preheat.backends.llamacpp.server.sizing import MAX_SLOTS, SMALL_CONTEXT
from preheat.backends.llamacpp.server.supervisor import LlamaServer
from preheat.backends.llamacpp.slots.pool import SlotPool
from preheat.backends.managed.backend import ManagedBackend
from preheat.chat import GenerationRequest, check_tokens
from preheat.events import Pooled
from preheat.identity import CacheScope

_INPUTS_PER_TURN = 16  # a larger request is sent in parts, so that other tenants get their turns in between


class LlamaPoolingBackend(ManagedBackend, PoolingBackend):
    """Serves a GGUF embedding or reranking model. Tenants take turns at the whole server, a few inputs at a time.

    With a decoder model, llama-server reuses the prefix that a slot holds from one input for the next. The slots are
    therefore erased whenever the cache scope changes, so that no tenant's speed tells of another's inputs.
    """

    kind = "llama.cpp"
    device = "llama-server"
    _server: LlamaServer

    def __init__(self, server: LlamaServer, flags: Flags, facts: ModelFacts, purpose: Purpose) -> None:
        self.capabilities = Capabilities(tasks=(purpose,))
        self._server = server
        self._flags = flags
        self._facts = facts
        self._purpose = purpose
        self._turns = SlotPool(1)
        """The whole server counts as one slot here, which gives it the slots' fair queue."""
        self._last_scope: CacheScope | None = None
        """The scope whose inputs the slots may hold. With None, they are erased before the next turn."""

    @property
    def summary(self) -> str:
        return f"llama.cpp {self._build}, on /v1/{self._purpose}, for inputs of up to {self.context:,} tokens"

    @property
    def details(self) -> Mapping[str, object]:
        server = self._server
        return {"build": self._build, "pid": server.pid, "slots": self._slot_count, "restarts": server.restarts}

    async def start(self) -> None:
        await self._server.start(self._set_up)
        self._server.supervise(self._set_up, lambda: None, self._is_in_use)

    async def pool(self, request: GenerationRequest, scope: CacheScope) -> Pooled:
        if any(isinstance(prompt, tuple) for prompt in request.prompts):
            await asyncio.to_thread(self._check_tokens, request)
        values: list[list[float]] = []
        tokens = 0
        for start in range(0, len(request.prompts), _INPUTS_PER_TURN):
            inputs = request.prompts[start : start + _INPUTS_PER_TURN]
            if request.query is None:
                answer = await self._take_turn(scope, {"input": inputs})
                values += [result["embedding"] for result in _in_input_order(answer["data"])]
            else:
                answer = await self._take_turn(scope, {"query": request.query, "documents": inputs})
                values += [[result["relevance_score"]] for result in _in_input_order(answer["results"])]
            tokens += answer["usage"]["prompt_tokens"]
        return Pooled(values, tokens)

    async def forget(self, tenant: str | None) -> None:
        if self._last_scope and tenant in (None, self._last_scope.tenant):
            self._last_scope = None

    async def _set_up(self) -> None:
        """Starts llama-server, at first and after each crash, and notes what the new process reports."""
        props = await self._server.launch(self._launch_flags())
        await turn_off_unapplied(self._server.client, self._flags)
        self._build = props["build_info"]
        self._slot_count = props["total_slots"]
        self._vocabulary = await self._server.client.vocabulary_size()
        self.context = props["default_generation_settings"]["n_ctx"]
        self._last_scope = None

    def _launch_flags(self) -> list[str]:
        """Returns the operator's flags, with the mode, the slots and the context that this model needs."""
        flags = self._flags
        slots = flags.count(*flag_names.SLOTS) or MAX_SLOTS
        default_slot_context = min(self._facts.context or SMALL_CONTEXT, SMALL_CONTEXT)
        total_context = flags.count(*flag_names.CONTEXT) or slots * default_slot_context
        mode = "--reranking" if self._purpose == "rerank" else "--embeddings"
        words = [*flags.words, mode, "-np", str(slots), "-c", str(total_context)]
        if self._facts.reads_input_whole and not flags.has(*flag_names.MICRO_BATCH):
            batch_tokens = str(total_context // slots)  # the longest input must fit in one micro-batch
            words += ["-b", batch_tokens, "-ub", batch_tokens]
        return words

    def _is_in_use(self) -> bool:
        return not self._turns.free

    def _check_tokens(self, request: GenerationRequest) -> None:
        """Refuses an input that is given as token ids, if the model lacks one of them."""
        for prompt in request.prompts:
            if isinstance(prompt, tuple):
                check_tokens(prompt, self._vocabulary, request.prompt_field)

    async def _take_turn(self, scope: CacheScope, body: dict[str, Any]) -> Any:
        """Waits for the tenant's turn, sends one body, and returns llama-server's answer.

        The turn lasts until llama-server has answered, even if the client hangs up.
        """
        self._server.raise_if_unavailable()
        turn = await self._turns.acquire(scope.tenant, lambda free_slots: free_slots[0])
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


def _in_input_order(results: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return sorted(results, key=itemgetter("index"))
