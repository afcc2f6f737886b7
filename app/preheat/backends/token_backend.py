"""Takes a parsed request to its events, around an engine that is given tokens and gives back text."""

import asyncio
from abc import abstractmethod
from collections import Counter
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

from preheat.backends.base import GeneratingBackend, StoredState
from preheat.cache import LookupResult
from preheat.chat import GenerationRequest
from preheat.errors import InvalidRequest
from preheat.events import Cause, ChatEvent, ChoiceEnded, Delta, Explanation, Finished, PromptUsage, Started
from preheat.frontend.engine_request import EngineOutput, EngineRequest, PrefillDone, PrefillStarted, SequenceFinished
from preheat.frontend.input_processor import InputProcessor
from preheat.frontend.misses import locate, lost_tokens
from preheat.frontend.output_processor import OutputProcessor
from preheat.identity import CacheScope, Namespace

Generation = AsyncGenerator[EngineOutput, None]
"""An engine's outputs for one choice."""


class TokenBackend(GeneratingBackend):
    """Does what all text engines share: templates, tokens, parsing of replies, and the reasons for misses."""

    input_processor: InputProcessor

    @abstractmethod
    async def open_choices(self, engine_request: EngineRequest) -> list[Generation]:
        """Returns a generation for each choice of one prompt.

        They start when they are first read, in order, and share one prefill. Closing a generation stops it.
        """

    @abstractmethod
    async def find(self, engine_request: EngineRequest) -> LookupResult:
        """Looks a prompt up in the cache, without loading or computing any of it."""

    async def check_reply(self, engine_request: EngineRequest, deltas: Sequence[Delta]) -> bool:
        """An engine that cannot enforce every schema raises a `RequestError` here, for a reply that breaks one.

        Returns False if the reply is to end as one that was cut short.
        """
        return True

    def shared_searches(self, engine_request: EngineRequest) -> list[tuple[Namespace, StoredState]]:
        """Returns the namespaces in which the shared tier may hold a prompt, each with the form of its state."""
        return [(engine_request.namespace, self.capabilities.stored_state)]

    async def generate(
        self, request: GenerationRequest, scope: CacheScope, may_block: bool
    ) -> AsyncGenerator[ChatEvent, None]:
        engine_requests = await self._prepare(request, scope, may_block)
        generations: list[Generation] = []
        for engine_request in engine_requests:
            generations += await self.open_choices(engine_request)
        # Choices are numbered through all prompts: the first prompt's come first.
        processors = [
            OutputProcessor(choice, engine_requests[choice // request.choices]) for choice in range(len(generations))
        ]
        prefills: dict[int, PrefillDone] = {}
        started: Started | None = None
        pending: list[ChatEvent] = []  # `Started` must be the first event, and waits for every prompt's prefill
        async with aclosing(_merged(generations)) as outputs:
            async for choice, output in outputs:
                prompt_index = choice // request.choices
                if isinstance(output, PrefillStarted):
                    continue
                if not isinstance(output, PrefillDone):
                    processor = processors[choice]
                    pending += processor.read(output)
                    if processor.is_complete and not await self.check_reply(
                        engine_requests[prompt_index], processor.deltas
                    ):
                        pending[-1] = ChoiceEnded(choice, "length")
                    if isinstance(output, SequenceFinished):
                        self._note_reply(engine_requests[prompt_index], pending[-1])
                elif choice % request.choices == 0:  # a prompt's first choice computes it for the others
                    prefills[prompt_index] = output
                if started is None and len(prefills) == len(engine_requests):
                    started = await self._started(engine_requests, prefills)
                    yield started
                if started:
                    for event in pending:
                        yield event
                    pending.clear()
        assert started
        completion_tokens = sum(processor.tokens for processor in processors)
        reasoning_tokens = sum(processor.reasoning_tokens for processor in processors)
        yield Finished(started.usage, completion_tokens, reasoning_tokens)

    async def explain(self, request: GenerationRequest, scope: CacheScope, may_block: bool) -> Explanation:
        engine_request, *others = await self._prepare(request, scope, may_block)
        if others or (engine_request.conversation and engine_request.conversation.has_media):
            raise InvalidRequest("Only one prompt, with no media, can be explained.", param=request.prompt_field)
        lookup = await self.find(engine_request)
        length = len(engine_request.tokens)
        cached = min(lookup.cached, length if self.capabilities.answers_repeats else length - 1)
        hits = PromptUsage.of(length, cached, lookup.tokens_by_tier, 0).hits
        tiers = {tier: tokens for tier, tokens in hits.items() if tokens}
        input_processor = self.input_processor
        lost = await lost_tokens(input_processor, engine_request, lookup, length, cached)
        divergence = None
        if "diverged" in lost:
            divergence = await input_processor.codec.run(locate, input_processor, engine_request, lookup)
        return Explanation("tokens", length, tiers, lost, divergence)

    async def _prepare(self, request: GenerationRequest, scope: CacheScope, may_block: bool) -> list[EngineRequest]:
        """Tokenizes each prompt, and learns what other replicas have stored of it."""
        input_processor = self.input_processor
        engine_requests = await input_processor.codec.run(input_processor.process, request, scope, may_block=may_block)
        if self.cache.is_shared:
            searches = [
                self.cache.discover(namespace, engine_request.tokens, stored_state.value)
                for engine_request in engine_requests
                if engine_request.write_options.max_cached_tokens
                for namespace, stored_state in self.shared_searches(engine_request)
            ]
            await asyncio.gather(*searches)
        return engine_requests

    def _note_reply(self, engine_request: EngineRequest, ended: ChatEvent) -> None:
        """Tells the cache how a reply ended, since a conversation comes back sooner after a tool call."""
        calls_tool = isinstance(ended, ChoiceEnded) and ended.reason == "tool_calls"
        has_tools = bool(engine_request.request.constraint.tools)
        self.cache.prefixes.note_reply(
            engine_request.namespace, engine_request.tokens, has_tools=has_tools, calls_tool=calls_tool
        )

    async def _started(self, engine_requests: list[EngineRequest], prefills: dict[int, PrefillDone]) -> Started:
        """Adds up the hits and misses of all the request's prompts."""
        hits: Counter[str] = Counter()
        lost: Counter[Cause] = Counter()
        prompt_tokens = written_tokens = 0
        for index, engine_request in enumerate(engine_requests):
            usage, lookup = prefills[index].usage, prefills[index].lookup
            prompt_tokens += usage.tokens
            written_tokens += usage.written
            hits.update(usage.hits)
            lost.update(await lost_tokens(self.input_processor, engine_request, lookup, usage.tokens, usage.cached))
        first = engine_requests[0]
        choices = len(engine_requests) * first.request.choices
        return Started(PromptUsage(prompt_tokens, hits, written_tokens), lost, first.tokens, choices)


async def _merged(generations: Sequence[Generation]) -> AsyncGenerator[tuple[int, EngineOutput], None]:
    """Yields the outputs of all generations as they arrive, each with its choice. One failure stops them all."""
    if len(generations) == 1:
        async with aclosing(generations[0]) as outputs:
            async for output in outputs:
                yield 0, output
        return
    arrivals: asyncio.Queue[tuple[int, EngineOutput] | asyncio.Task[None]] = asyncio.Queue()

    async def forward(choice: int) -> None:
        async with aclosing(generations[choice]) as outputs:
            async for output in outputs:
                arrivals.put_nowait((choice, output))

    running = [asyncio.create_task(forward(choice)) for choice in range(len(generations))]
    for task in running:
        task.add_done_callback(arrivals.put_nowait)
    try:
        while running:
            arrival = await arrivals.get()
            if isinstance(arrival, tuple):
                yield arrival
            else:
                running.remove(arrival)
                arrival.result()
    finally:
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)
