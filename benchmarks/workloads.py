"""The workloads that preheat and its peer are compared on. Each gives one figure, for any OpenAI-compatible server."""

import asyncio
import json
import re
import time
from dataclasses import dataclass
from itertools import pairwise
from statistics import median

from benchmarks.client import Prompts

Messages = list[dict[str, str]]
NEW = 64  # tokens in a turn
_SETTLE = 1.0  # seconds after filling the cache, in which either server may finish saving


@dataclass(frozen=True)
class Stream:
    sent: float
    arrivals: list[float]
    """When each piece of the answer came. Both servers send the first with the first token."""
    tokens: int

    @property
    def first_token(self) -> float:
        return self.arrivals[0] - self.sent


class Workloads:
    """Two that are made alike send the same requests."""

    def __init__(self, port: int, prompts: Prompts, length: int, rounds: int) -> None:
        self._port = port
        self._prompts = prompts
        self._length = length
        self._rounds = range(rounds)

    async def conversations(self, count: int = 16, turns: int = 3) -> float:
        """Milliseconds to the first token, when conversations that share half their prompt take turns."""
        talks = self._branches(self._length // 2, count)
        for talk in talks:
            await self._ask(talk)
        await asyncio.sleep(_SETTLE)
        return 1000 * median([(await self._ask(self._turn(talk))).first_token for _ in range(turns) for talk in talks])

    async def streams(self, count: int = 8, tokens: int = 256, **fields: float) -> float:
        """Tokens a second in all, on one cached prefix."""
        talks = self._branches(self._length - 16, count)
        await asyncio.gather(*map(self._ask, talks))
        await asyncio.sleep(_SETTLE)
        rates = []
        for _ in self._rounds:
            streams = await asyncio.gather(*(self._ask(talk, tokens, **fields) for talk in talks))
            seconds = max(own.arrivals[-1] for own in streams) - min(own.sent for own in streams)
            rates.append(sum(own.tokens for own in streams) / seconds)
        return median(rates)

    async def burst(self) -> float:
        """Milliseconds to the last first token of 8 requests on one cold prefix."""
        times = []
        for _ in self._rounds:
            streams = await asyncio.gather(*map(self._ask, self._branches(self._length - 16, 8)))
            times.append(max(own.arrivals[0] for own in streams) - min(own.sent for own in streams))
        return 1000 * median(times)

    async def one_conversation(self, length: int | None = None) -> float:
        """Milliseconds to the first token of a turn."""
        return 1000 * median(own.first_token for own in await self.turns(5 * len(self._rounds), length))

    async def turns(self, count: int, length: int | None = None) -> list[Stream]:
        talk = await self._cached(length)
        return [await self._ask(self._turn(talk)) for _ in range(count)]

    async def decode(self, tokens: int = 128) -> float:
        """Tokens a second of one stream."""
        talk = await self._cached()
        streams = [await self._ask(talk, tokens) for _ in self._rounds]
        return median((own.tokens - 1) / (own.arrivals[-1] - own.arrivals[0]) for own in streams)

    async def prefill(self) -> float:
        """Tokens a second of a cold prompt."""
        streams = [await self._ask(self._branches(self._length - 16, 1)[0]) for _ in self._rounds]
        return self._length / median(own.first_token for own in streams)

    async def repeat(self) -> float:
        """Milliseconds to the first token of an exact repeat, for which preheat runs only the model's head."""
        talk, times = await self._cached(), []
        for _ in range(21):
            times.append((await self._ask(talk)).first_token)
            await asyncio.sleep(0.01)
        return 1000 * median(times)

    async def stall(self) -> float:
        """The longest pause of 8 streams, in milliseconds, while a cold prompt of 4 times the length is computed."""
        talks, [long] = self._branches(self._length - 16, 8), self._branches(4 * self._length - 16, 1, 4 * self._length)
        await asyncio.gather(*map(self._ask, talks))
        arrivals: list[list[float]] = [[] for _ in talks]
        running = [asyncio.create_task(self._ask(talk, 2000, own)) for talk, own in zip(talks, arrivals, strict=True)]
        await asyncio.sleep(0.2)
        await self._ask(long)
        await asyncio.sleep(_SETTLE)
        if any(task.done() for task in running):
            raise RuntimeError("a stream ended before the prompt did")
        for task in running:
            task.cancel()
        return 1000 * max(after - before for own in arrivals for before, after in pairwise(own))

    async def _cached(self, length: int | None = None) -> Messages:
        [talk] = self._branches((length or self._length) - 16, 1, length)
        await self._ask(talk)
        await asyncio.sleep(_SETTLE)
        return talk

    def _branches(self, shared: int, count: int, length: int | None = None) -> list[Messages]:
        return self._prompts.branches(shared, (length or self._length) - shared, count)

    def _turn(self, talk: Messages) -> Messages:
        """It grows by `NEW` tokens, of which the template writes some."""
        for role, words in (("assistant", NEW // 2), ("user", NEW // 2 - self._prompts.turn_overhead)):
            talk.append({"role": role, "content": self._prompts.words(words)})
        return talk

    async def _ask(self, talk: Messages, tokens: int = 1, arrivals: list[float] | None = None, **more: float) -> Stream:
        """On a bare socket, since an HTTP library would add a millisecond."""
        fields = {"max_tokens": tokens, "temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
        endless = {"logit_bias": dict.fromkeys(self._prompts.text.end_tokens, -100)} if tokens > 1 else {}
        body = json.dumps({"messages": talk} | fields | endless | more).encode()
        head = b"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % len(body)
        reader, writer = await asyncio.open_connection("127.0.0.1", self._port)
        try:
            await asyncio.sleep(0.002)  # the server accepts the connection
            sent, received, arrivals = time.perf_counter(), b"", [] if arrivals is None else arrivals
            writer.write(head + body)
            while b"[DONE]" not in received[-40:]:
                if not (piece := await reader.read(1 << 16)) or b'"error":' in piece:
                    raise RuntimeError(f"the request failed: {piece[-400:]!r}")
                received = received[-2000:] + piece
                if b"data: {" in piece:
                    arrivals.append(time.perf_counter())
        finally:
            writer.close()
        return Stream(sent, arrivals, int(re.findall(rb'"completion_tokens":(\d+)', received)[-1]))
