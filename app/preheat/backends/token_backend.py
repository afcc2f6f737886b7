"""From a call to its events, around an engine that takes tokens and gives text."""

import asyncio
from abc import abstractmethod
from collections import Counter
from collections.abc import AsyncGenerator, Collection, Sequence
from contextlib import aclosing

from preheat.backends.base import Backend
from preheat.cache import LookupResult
from preheat.chat import GenerationRequest, RawRequest
from preheat.errors import InvalidRequest, Unavailable
from preheat.events import Cause, ChatEvent, ChoiceEnded, Delta, Event, Explanation, Finished, PromptUsage, Started
from preheat.frontend.engine_request import EngineOutput, EngineRequest, PrefillDone
from preheat.frontend.input_processor import InputProcessor, with_sorted_tools
from preheat.frontend.misses import locate, lost_tokens
from preheat.frontend.off_loop import in_one_go, off_loop
from preheat.frontend.output_processor import OutputProcessor
from preheat.identity import CacheScope, Namespace
from preheat.text.grammar import check_schemas

Generation = AsyncGenerator[EngineOutput, None]


class TokenBackend(Backend):
    input_processor: InputProcessor
    media: Collection[str] = ()
    """The types of part, besides text, that the model reads."""
    answers_repeats = True
    """Whether a prompt that is cached to its end has no token to compute."""
    labels: bytes | None = None
    """If it keeps state in pages whose tokens are labels: what those start with."""

    def __init__(self, *, sort_tools: bool) -> None:
        self._sort_tools = sort_tools

    @abstractmethod
    async def generate(self, task: EngineRequest) -> list[Generation]:
        """One for each choice. They start when first asked, in order, and share a prefill. Closing one stops it."""

    @abstractmethod
    async def find(self, task: EngineRequest) -> LookupResult: ...

    async def check_reply(self, task: EngineRequest, deltas: Sequence[Delta]) -> bool:
        """An engine that cannot enforce every schema raises a `RequestError` here, for a reply that breaks one.

        Returns False if the reply is to end as one that was cut short.
        """
        return True

    def look_ups(self, task: EngineRequest) -> list[tuple[Namespace, bytes | None]]:
        """Returns the namespaces to search in the shared tier, each with what its labels start with, if it has any."""
        return [(task.namespace, self.labels)]

    async def answer(self, call: RawRequest, scope: CacheScope) -> AsyncGenerator[Event, None]:
        tasks = await self._tasks(call, scope)
        count = tasks[0].request.choices
        generations = [generation for task in tasks for generation in await self.generate(task)]
        choices = [OutputProcessor(at, tasks[at // count]) for at in range(len(generations))]
        prefills: dict[int, PrefillDone] = {}
        started: Started | None = None
        events: list[ChatEvent] = []
        async with aclosing(_merged(generations)) as outputs:
            async for number, output in outputs:
                if not isinstance(output, PrefillDone):
                    choice = choices[number]
                    events += choice.read(output)
                    if choice.is_complete and not await self.check_reply(tasks[number // count], choice.deltas):
                        events[-1] = ChoiceEnded(number, "length")
                elif number % count == 0:  # a prompt's first choice computes it for the others
                    prefills[number // count] = output
                if started is None and len(prefills) == len(tasks):
                    yield (started := await self._started(tasks, prefills))
                if started:
                    for event in events:
                        yield event
                    events.clear()
        assert started
        yield Finished(started.usage, sum(c.tokens for c in choices), sum(c.reasoning_tokens for c in choices))

    async def explain(self, call: RawRequest, scope: CacheScope) -> Explanation:
        task, *others = await self._tasks(call, scope)
        if others or (task.conversation and task.conversation.has_media):
            raise InvalidRequest("Only one prompt, with no media, can be explained.", param=task.request.prompt_field)
        lookup, length = await self.find(task), len(task.tokens)
        cached = min(lookup.cached, length if self.answers_repeats else length - 1)
        tiers = {
            tier: tokens
            for tier, tokens in PromptUsage.of(length, cached, lookup.tokens_by_tier, 0).hits.items()
            if tokens
        }
        lost = await lost_tokens(self.input_processor, task, lookup, length, cached)
        divergence = await locate(self.input_processor, task, lookup) if "diverged" in lost else None
        return Explanation("tokens", length, tiers, lost, divergence)

    async def _tasks(self, call: RawRequest, scope: CacheScope) -> list[EngineRequest]:
        if self.fault:
            raise Unavailable(self.fault)

        async def make() -> list[EngineRequest]:
            request = await off_loop(self._request, call)
            return [await self.input_processor.make(request, prompt, scope) for prompt in request.prompts]

        if self.input_processor.codec.is_in_process:
            tasks = in_one_go(make) if call.may_block else await asyncio.to_thread(in_one_go, make)
        else:
            tasks = await make()
        if self.cache.is_shared:
            searches = [
                self.cache.discover(namespace, task.tokens, labels)
                for task in tasks
                if task.write_options.max_cached_tokens
                for namespace, labels in self.look_ups(task)
            ]
            await asyncio.gather(*searches)
        return tasks

    def _request(self, call: RawRequest) -> GenerationRequest:
        request = call.parse(self.media)
        check_schemas(request.constraint)
        return with_sorted_tools(request) if self._sort_tools else request

    async def _started(self, tasks: list[EngineRequest], prefills: dict[int, PrefillDone]) -> Started:
        hits: Counter[str] = Counter()
        lost: Counter[Cause] = Counter()
        usages = [prefills[at].usage for at in range(len(tasks))]
        for at, (task, usage) in enumerate(zip(tasks, usages, strict=True)):
            hits.update(usage.hits)
            lost.update(await lost_tokens(self.input_processor, task, prefills[at].lookup, usage.tokens, usage.cached))
        total = PromptUsage(sum(usage.tokens for usage in usages), hits, sum(usage.written for usage in usages))
        return Started(total, lost, tasks[0].tokens, len(tasks) * tasks[0].request.choices)


async def _merged(generations: Sequence[Generation]) -> AsyncGenerator[tuple[int, EngineOutput], None]:
    if len(generations) == 1:
        async with aclosing(generations[0]) as outputs:
            async for output in outputs:
                yield 0, output
        return
    arrivals: asyncio.Queue[tuple[int, EngineOutput] | asyncio.Task[None]] = asyncio.Queue()

    async def pump(number: int) -> None:
        async with aclosing(generations[number]) as outputs:
            async for output in outputs:
                arrivals.put_nowait((number, output))

    pumps = {asyncio.create_task(pump(number)): None for number in range(len(generations))}
    for task in pumps:
        task.add_done_callback(arrivals.put_nowait)
    try:
        while pumps:
            if isinstance(arrival := await arrivals.get(), tuple):
                yield arrival
            else:
                del pumps[arrival]
                arrival.result()
    finally:
        for task in pumps:
            task.cancel()
        await asyncio.gather(*pumps, return_exceptions=True)
