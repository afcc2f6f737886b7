"""Runs the prompt codec's work on threads, and keeps that work from outlasting its request or a purge."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Generic, TypeVar

from preheat.utils.fair_lru import FairLRU

Key = TypeVar("Key")
Value = TypeVar("Value")
Result = TypeVar("Result")


@dataclass(eq=False)
class CodecJob:
    """One piece of work on a thread. A thread cannot be interrupted, so the event loop sets these flags for it."""

    is_abandoned: bool = False
    may_remember: bool = True


class CodecJobs:
    """The jobs that are under way. The event loop starts them, and each thread can ask for its own."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._under_way: set[CodecJob] = set()
        self._of_thread = threading.local()

    @property
    def current(self) -> CodecJob:
        """This is the calling thread's job."""
        job: CodecJob = self._of_thread.job
        return job

    async def run(self, work: Callable[[], Result]) -> Result:
        job = CodecJob()

        def run_as_job() -> Result:
            self._of_thread.job = job
            return work()

        self._under_way.add(job)
        try:
            return await asyncio.get_running_loop().run_in_executor(self._executor, run_as_job)
        finally:
            # After a hang-up, the thread is still at work here.
            job.is_abandoned = True
            job.may_remember = False
            self._under_way.remove(job)

    def note_purge(self) -> None:
        """Lets the jobs that are under way finish, but remember nothing. Call it before each `JobMemory.forget`."""
        for job in self._under_way:
            job.may_remember = False


class JobMemory(Generic[Key, Value]):
    """A `FairLRU` for what jobs have learned of tenants' prompts. It has a lock, since the event loop may purge it."""

    def __init__(self, budget: int, jobs: CodecJobs) -> None:
        self._entries: FairLRU[Key, Value] = FairLRU(budget)
        self._jobs = jobs
        self._lock = threading.Lock()

    def get(self, tenant: str, key: Key) -> Value | None:
        with self._lock:
            return self._entries.get(tenant, key)

    def put(self, tenant: str, key: Key, value: Value, size: int = 1) -> None:
        with self._lock:
            if self._jobs.current.may_remember:
                self._entries.put(tenant, key, value, size)

    def forget(self, tenant: str | None) -> None:
        with self._lock:
            self._entries.forget(tenant)
