"""Takes a parsed request to its events, around an engine that is given tokens and gives back text."""

import asyncio
from abc import abstractmethod
from collections import Counter
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from functools import partial

from preheat.backends.base import GeneratingBackend, StoredState
from preheat.backends.reply_check import check_reply
from preheat.cache import LookupResult
from preheat.chat import Conversation, GenerationRequest, OutputConstraint
from preheat.errors import InvalidRequest
from preheat.events import (
    Accepted,
    Cause,
    ChatEvent,
    ChoiceEnded,
    Delta,
    Echo,
    Explanation,
    Finished,
    PromptUsage,
    Started,
)
from preheat.frontend.engine_request import EngineOutput, EngineRequest, PrefillDone, PrefillStarted, SequenceFinished
from preheat.frontend.input_processor import InputProcessor
from preheat.frontend.misses import MissDiagnosis, prompt_key
from preheat.frontend.output_processor import OutputProcessor
from preheat.identity import CacheScope, Namespace

Generation = AsyncGenerator[EngineOutput, None]
"""An engine's outputs for one choice."""

MAX_PROMPT_LOGPROBS = 2**20
"""An answer may hold this many logprobs of its prompts' tokens and of their alternatives, over all its choices."""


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

    def needs_reply_check(self, constraint: OutputConstraint) -> bool:
        """Says whether a finished reply may break a promised schema, in spite of the engine's grammar."""
        return constraint.has_unenforced_promise

    async def check_reply(self, engine_request: EngineRequest, deltas: Sequence[Delta]) -> bool:
        """Raises a `RequestError` for a reply that breaks a promised schema.

        Returns False if the reply is to end as one that was cut short.
        """
        request = engine_request.request
        if not self.needs_reply_check(request.constraint):
            return True
        return await asyncio.to_thread(check_reply, request.constraint, deltas, may_be_cut=bool(request.stop))

    def narrow_namespace(self, engine_request: EngineRequest) -> EngineRequest:
        """Returns the prompt in a narrower namespace, if its request has options that change the engine's KV."""
        return engine_request

    def shared_searches(self, engine_request: EngineRequest) -> list[tuple[Namespace, StoredState]]:
        """Returns the namespaces in which the shared tier may hold a prompt, each with the form of its state."""
        return [(engine_request.namespace, self.capabilities.stored_state)]

    async def generate(
        self, request: GenerationRequest, scope: CacheScope, may_block: bool
    ) -> AsyncGenerator[Accepted | ChatEvent, None]:
        engine_requests = await self._prepare(request, scope, may_block)
        if request.scores_prompt:
            self._check_scoring(request, engine_requests)
        generations: list[Generation] = []
        for engine_request in engine_requests:
            generations += await self.open_choices(engine_request)
        diagnoses = [MissDiagnosis(self.input_processor, prompt, may_block) for prompt in engine_requests]
        # Choices are numbered through all prompts: the first prompt's come first.
        processors = [
            OutputProcessor(choice, engine_requests[choice // request.choices]) for choice in range(len(generations))
        ]
        yield self._accepted(engine_requests, diagnoses[0], processors)
        try:
            async with aclosing(self._events(engine_requests, generations, processors, diagnoses)) as events:
                async for event in events:
                    yield event
        finally:
            for diagnosis in diagnoses:
                diagnosis.cancel()

    async def explain(self, request: GenerationRequest, scope: CacheScope, may_block: bool) -> Explanation:
        engine_request, *others = await self._prepare(request, scope, may_block)
        if others or (engine_request.conversation and engine_request.conversation.has_media):
            raise InvalidRequest("Only one prompt, with no media, can be explained.", param=request.prompt_field)
        return await self._explain(engine_request, MissDiagnosis(self.input_processor, engine_request, may_block))

    async def count_tokens(self, request: GenerationRequest, scope: CacheScope, may_block: bool) -> int:
        [prompt] = request.prompts
        if not isinstance(prompt, Conversation) or prompt.has_media:  # only the engine knows the length of a medium
            return await super().count_tokens(request, scope, may_block)
        processor = self.input_processor
        return await processor.codec.run(processor.count_tokens, prompt, scope, may_block=may_block)

    def _check_scoring(self, request: GenerationRequest, engine_requests: list[EngineRequest]) -> None:
        """Refuses to score prompts on an engine that cannot, or if the answer would be too large."""
        if not self.capabilities.scores_prompts:
            raise InvalidRequest(
                f"echo with logprobs needs the logits of every token of the prompt, which {self.kind} does not give "
                "for this model. The embedded engine does: serve the model's Hugging Face checkpoint.",
                code="unsupported_parameter",
                param="echo",
            )
        prompt_tokens = sum(len(engine_request.tokens) for engine_request in engine_requests)
        count = prompt_tokens * request.choices * (1 + (request.logprobs or 0))
        if count > MAX_PROMPT_LOGPROBS:
            raise InvalidRequest(
                f"echo would give {count:,} logprobs, and the limit is {MAX_PROMPT_LOGPROBS:,}. "
                "Send fewer prompts at a time, or lower logprobs or n.",
                param="echo",
            )

    async def _events(
        self,
        engine_requests: list[EngineRequest],
        generations: list[Generation],
        processors: list[OutputProcessor],
        diagnoses: list[MissDiagnosis],
    ) -> AsyncGenerator[ChatEvent, None]:
        """Runs the generations, and turns their outputs into the answer's events."""
        choices_per_prompt = engine_requests[0].request.choices
        prefills: dict[int, PrefillDone] = {}
        started: Started | None = None
        pending: list[ChatEvent] = []  # `Started` must be the first event, and waits for every prompt's prefill
        async with aclosing(_merged(generations)) as outputs:
            async for choice, output in outputs:
                prompt_index, choice_of_prompt = divmod(choice, choices_per_prompt)
                if not isinstance(output, PrefillStarted | PrefillDone):
                    pending += processors[choice].read(output)
                    if isinstance(output, SequenceFinished):
                        pending[-1] = await self._end(engine_requests[prompt_index], processors[choice], pending[-1])
                elif choice_of_prompt == 0:  # a prompt's first choice computes it for the others
                    diagnoses[prompt_index].start(output.lookup)
                    if isinstance(output, PrefillDone):
                        prefills[prompt_index] = output
                if started is None and len(prefills) == len(engine_requests):
                    started = await _started(engine_requests, prefills, diagnoses)
                    yield started
                if started:
                    for event in pending:
                        yield event
                    pending.clear()
        assert started
        completion_tokens = sum(processor.tokens for processor in processors)
        reasoning_tokens = sum(processor.reasoning_tokens for processor in processors)
        yield Finished(started.usage, completion_tokens, reasoning_tokens)

    async def _end(self, engine_request: EngineRequest, processor: OutputProcessor, ended: ChatEvent) -> ChoiceEnded:
        """Checks a reply that has ended, tells the cache how it did, and returns the ending that the client gets."""
        assert isinstance(ended, ChoiceEnded)
        if processor.is_complete and not await self.check_reply(engine_request, processor.deltas):
            ended = ChoiceEnded(ended.choice, "length")
        self.cache.prefixes.note_reply(
            engine_request.namespace,
            engine_request.tokens,
            has_tools=bool(engine_request.request.constraint.tools),
            calls_tool=ended.reason == "tool_calls",
        )
        return ended

    def _accepted(
        self, engine_requests: list[EngineRequest], diagnosis: MissDiagnosis, processors: list[OutputProcessor]
    ) -> Accepted:
        first = engine_requests[0]
        options = first.write_options
        max_age = min(self.cache.prefixes.max_age, options.retention.max_age)
        assert self.context, "a backend that takes tokens knows its context"
        return Accepted(
            prompt_tokens=sum(len(engine_request.tokens) for engine_request in engine_requests),
            prompt_key=prompt_key(first),
            context=self.context,
            lifetimes={pin.length: min(pin.seconds, max_age) for pin in sorted(options.pins)},
            skipped=first.request.unrendered,
            explain=partial(self._explain, first, diagnosis),
            count_generated=lambda: sum(processor.tokens for processor in processors),
        )

    async def _explain(self, engine_request: EngineRequest, diagnosis: MissDiagnosis) -> Explanation:
        """Explains a prompt by the engine's own look-up, or by a new one if the engine has not yet come to it."""
        lookup = diagnosis.lookup or await self.find(engine_request)
        lookup = diagnosis.lookup or lookup  # the engine may have come to it meanwhile
        length = len(engine_request.tokens)
        cached = min(lookup.cached, length if self.capabilities.answers_repeats else length - 1)
        hits = PromptUsage.of(length, cached, lookup.tokens_by_tier, 0).hits
        tiers = {tier: tokens for tier, tokens in hits.items() if tokens}
        lost, divergence = await diagnosis.result(lookup, length, cached)
        return Explanation("tokens", length, tiers, lost, prompt_key(engine_request), divergence)

    async def _prepare(self, request: GenerationRequest, scope: CacheScope, may_block: bool) -> list[EngineRequest]:
        """Tokenizes each prompt, and learns what other replicas have stored of it."""
        input_processor = self.input_processor
        engine_requests = await input_processor.codec.run(input_processor.process, request, scope, may_block=may_block)
        engine_requests = [self.narrow_namespace(engine_request) for engine_request in engine_requests]
        if self.cache.is_shared:
            searches = [
                self.cache.discover(namespace, engine_request.tokens, stored_state.value)
                for engine_request in engine_requests
                if engine_request.write_options.max_cached_tokens
                for namespace, stored_state in self.shared_searches(engine_request)
            ]
            await asyncio.gather(*searches)
        return engine_requests


async def _started(
    engine_requests: list[EngineRequest], prefills: dict[int, PrefillDone], diagnoses: list[MissDiagnosis]
) -> Started:
    """Adds up the hits and misses of all the request's prompts."""
    hits: Counter[str] = Counter()
    lost: Counter[Cause] = Counter()
    first_divergence = None
    prompt_tokens = written_tokens = 0
    for index, diagnosis in enumerate(diagnoses):
        usage = prefills[index].usage
        prompt_tokens += usage.tokens
        written_tokens += usage.written
        hits.update(usage.hits)
        lost_of_prompt, divergence = await diagnosis.result(prefills[index].lookup, usage.tokens, usage.cached)
        lost.update(lost_of_prompt)
        first_divergence = first_divergence or divergence
    first = engine_requests[0]
    choices = len(engine_requests) * first.request.choices
    echoes = [
        Echo(engine_request.echoed_text, prefills[index].prompt_logprobs)
        for index, engine_request in enumerate(engine_requests)
        if engine_request.request.echo
    ]
    usage = PromptUsage(prompt_tokens, hits, written_tokens)
    return Started(usage, lost, first.tokens, choices, first_divergence, echoes)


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
