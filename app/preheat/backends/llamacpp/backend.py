"""Runs llama-server, restarts it, and answers through it."""

import asyncio
import json
import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from preheat.backends.base import Backend
from preheat.backends.llamacpp.client import EngineLost, LlamaClient
from preheat.backends.llamacpp.flags import check_flags, command_line, state_settings
from preheat.backends.llamacpp.gguf import content_hash, find_gguf
from preheat.backends.llamacpp.job import Job
from preheat.backends.llamacpp.keeper import IDLE_SECONDS, Keeper
from preheat.backends.llamacpp.process import LlamaProcess, find_program
from preheat.backends.llamacpp.prompts import Prompts
from preheat.backends.llamacpp.self_test import examine, measure
from preheat.backends.llamacpp.slots import Slots
from preheat.backends.llamacpp.state import Pages, Snapshots, State
from preheat.backends.llamacpp.wire import messages_body, reply_schema, sampling_body
from preheat.backends.local.backend import Generation, LocalBackend
from preheat.backends.local.prompts import TaskMaker
from preheat.backends.local.task import Ended, Task
from preheat.cache.finding import Finding
from preheat.cache.identity import ModelIdentity
from preheat.cache.prefix_cache import PrefixCache
from preheat.config import ModelSettings, Settings
from preheat.errors import RequestError, StartupError, Unavailable

logger = logging.getLogger(__name__)

LAYOUT_VERSION = 1
_TICK = 0.1
_LONGEST_PAUSE = 30  # seconds between tries to restart
_CLOSE_SECONDS = 30
_MEDIA = {"vision": "image_url", "audio": "input_audio"}


def open_llamacpp(models: Mapping[str, ModelSettings], settings: Settings, cache: PrefixCache) -> dict[str, Backend]:
    program = find_program(settings.llama_server)
    flags = {name: check_flags([*settings.llama_args, *model.llama_args]) for name, model in models.items()}
    return {
        name: LlamaBackend(program, find_gguf(model.source[0]), flags[name], cache, sort_tools=model.sort_tools)
        for name, model in models.items()
    }


class LlamaBackend(LocalBackend):
    kind = "llama.cpp"
    device = "llama-server"
    answers_repeats = False
    context: int
    identity: ModelIdentity

    def __init__(
        self, program: str, model: Path, flags: Sequence[str], cache: PrefixCache, *, sort_tools: bool
    ) -> None:
        super().__init__(sort_tools=sort_tools)
        self._model = model
        self._flags = flags
        self._cache = cache
        self._process = LlamaProcess(program)
        self._client = LlamaClient(self._process.socket)
        self._fault: str | None = "llama-server is starting."
        self._jobs: list[Job] = []
        self._counts = Counter(restarts=0, media_requests=0)
        self._supervisor: asyncio.Task[None] | None = None
        self._closing: asyncio.Task[None] | None = None

    @property
    def fault(self) -> str | None:
        return self._fault

    @property
    def summary(self) -> str:
        slots = len(self._keeper.slots.all)
        return f"llama.cpp {self._build}, {slots} slots of {self.context:,} tokens, cached as {self._keeper.state.mode}"

    @property
    def details(self) -> Mapping[str, object]:
        keeper = self._keeper
        facts = {"build": self._build, "pid": self._process.pid, "slots": len(keeper.slots.all)}
        return {**facts, "cache_mode": keeper.state.mode, "fallback": self._fallback, **keeper.counts, **self._counts}

    async def start(self) -> None:
        await self._launch()
        self._supervisor = asyncio.create_task(self._supervise())

    async def generate(self, task: Task) -> list[Generation]:
        keeper = self._keeper
        shared: dict[str, Any] = {}
        if task.request.format.is_forced:
            shared["json_schema"] = await asyncio.to_thread(reply_schema, task.request.format)
        snapshots = []
        if task.conversation and not task.tokens:
            if not self._counts["media_requests"]:
                logger.info("A request has media. Such requests are served from an erased slot, and are not cached")
            self._counts["media_requests"] += 1
            shared |= messages_body(task.dialect.adapt(task.conversation)) | {"reasoning_format": "none"}
        elif keeper.state.is_kept and not keeper.state.can_rewind:
            wanted = (*task.breakpoints, await self._prompts.history_length(task))
            snapshots = [at for at in wanted if at <= task.terms.limit]
        bodies = [shared | sampling_body(task, choice, self.context) for choice in range(task.request.choices)]
        return [self._generation(Job(keeper, task, body, snapshots)) for body in bodies]

    async def find(self, task: Task) -> Finding:
        return await self._keeper.find(task.namespace, task.tokens)

    async def _generation(self, job: Job) -> Generation:
        if self._fault or job.keeper is not self._keeper:
            raise Unavailable(self._fault) if self._fault else EngineLost()
        earlier = list(self._jobs)
        self._jobs.append(job)
        try:
            await job.begin(earlier)
            while True:
                event = await job.events.get()
                if isinstance(event, RequestError):
                    raise Unavailable(self._fault) if self._closing and self._fault else event
                yield event
                if isinstance(event, Ended):
                    return
        finally:
            job.abandoned = True
            if job.task:
                job.task.add_done_callback(lambda _: self._jobs.remove(job))
            else:
                job.prefilled.set()
                self._jobs.remove(job)

    async def forget(self, tenant: str | None) -> None:
        self._prompts.forget(tenant)
        for job in self._jobs:
            job.purged |= tenant in (None, job.namespace.tenant)
        for slot in self._keeper.slots.all:
            if slot.contents and tenant in (None, slot.contents.namespace.tenant):
                slot.contents.purged = True  # it serves no one now, and is erased as soon as it is free

    async def close(self) -> None:
        self._closing = self._closing or asyncio.create_task(self._close())
        await self._closing

    async def _close(self) -> None:
        was_running, self._fault = not self._fault, "The server is shutting down."
        if self._supervisor:
            self._supervisor.cancel()
        for job in self._jobs:
            job.abandoned = True
        with suppress(TimeoutError):
            async with asyncio.timeout(_CLOSE_SECONDS):
                while was_running and (
                    self._keeper.save_free_slots(0) or any(s.holder for s in self._keeper.slots.all)
                ):
                    await asyncio.sleep(0.01)
        await self._client.close()
        await asyncio.to_thread(self._process.close)

    async def _launch(self) -> None:
        """Everything is learned afresh, since the program or the model may have been replaced."""
        process, client = self._process, self._client
        try:
            fingerprint = await asyncio.to_thread(content_hash, self._model)
            process.start(command_line(self._model, self._flags, process.socket, process.folder))
            props = await self._wait_until_ready()
            findings = await examine(client, props["total_slots"])
            self.context = props["default_generation_settings"]["n_ctx"]
            speeds = await measure(client, findings, self.context)
            vocabulary = (await client.call("/v1/models"))["data"][0]["meta"]["n_vocab"]
            if fingerprint != await asyncio.to_thread(content_hash, self._model):
                raise StartupError(f"{self._model} changed while it was loading. Start again.")
        except (RequestError, OSError) as error:
            status = await asyncio.to_thread(process.kill)
            said = f"It ended with status {status}, having said:\n{process.last_output}"
            raise StartupError(
                f"llama-server cannot serve {self._model}. {said if isinstance(error, EngineLost) else error}"
            ) from error

        self._build, self._fallback = props["build_info"], findings.fallback
        self.media = {part for modality, part in _MEDIA.items() if props.get("modalities", {}).get(modality)}
        state = State()
        if findings.format:
            state = Pages(self._cache, speeds, findings.format)
        elif findings.whole:
            state = Snapshots(self._cache, speeds)
        else:
            logger.warning("%s falls back to slot affinity, with nothing in the tiers: %s", self._model, self._fallback)
        # A whole snapshot names its number of slots. Pages are put into a new file each time.
        layout = [plane.head.hex() for plane in findings.format.planes] if findings.format else props["total_slots"]
        settings = [self._build, self.context, layout, await asyncio.to_thread(state_settings, self._flags)]
        self.identity = ModelIdentity(fingerprint, LAYOUT_VERSION, state.mode, range(0), json.dumps(settings))
        self.labels = b"" if isinstance(state, Snapshots) else None
        self._prompts = Prompts(client, props, vocabulary)
        self.maker = TaskMaker(self._prompts, self.identity, self.context, writes_markers=False)
        slots, books = Slots(props["total_slots"]), self._cache.books
        self._keeper = Keeper(client, slots, state, speeds, books, files_in_memory=process.is_in_memory)
        self._fault = None

    async def _wait_until_ready(self) -> Mapping[str, Any]:
        while self._process.pid:
            with suppress(RequestError):
                return dict(await self._client.call("/props"))
            await asyncio.sleep(_TICK / 5)
        raise EngineLost

    async def _supervise(self) -> None:
        while True:
            await asyncio.sleep(_TICK)
            if self._process.pid:
                self._keeper.save_free_slots(IDLE_SECONDS)
                continue
            self._fault = str(EngineLost())
            status = await asyncio.to_thread(self._process.kill)
            logger.error("llama-server ended with status %s, and is being restarted", status)
            # Old jobs must fail against the old process: they know nothing of the new one's slots.
            while any(job.is_running for job in self._jobs) or self._keeper.save_free_slots(float("inf")):
                await asyncio.sleep(_TICK / 5)
            self._counts["restarts"] += 1
            pause = 0.5
            while self._fault:
                try:
                    await self._launch()
                except StartupError as error:
                    logger.error("%s", error)
                    await asyncio.sleep(pause := min(2 * pause, _LONGEST_PAUSE))
