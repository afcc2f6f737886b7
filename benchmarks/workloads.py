"""Defines the workloads on which preheat and llama-server are compared.

Each workload gives one figure, and runs against any OpenAI-compatible server on a loopback port.
"""

import asyncio
import json
import re
import time
from dataclasses import dataclass
from itertools import pairwise
from statistics import median

from benchmarks.client import Messages, Prompts

TURN_TOKENS = 64  # what one turn adds to a conversation
_QUESTION_TOKENS = 16  # the end of a prompt, in which conversations on one prefix differ
_SETTLE_SECONDS = 1.0  # the pause after filling the cache, in which either server may finish saving it
_ACCEPT_SECONDS = 0.002  # the pause after connecting, so that the server's accept is not timed
_READ_BYTES = 1 << 16
_TAIL_BYTES = 2000  # enough of a stream's end to hold its usage chunk


@dataclass(frozen=True)
class Stream:
    """The record of one streamed request. Its times are readings of `time.perf_counter`."""

    sent: float
    arrivals: list[float]
    """When each piece of the answer arrived. Both servers send the first piece with the first token."""
    tokens: int
    """The number of tokens that were generated."""

    @property
    def first_token(self) -> float:
        """Returns the seconds from sending the request to its first token."""
        return self.arrivals[0] - self.sent


class Workloads:
    """Runs workloads against one server, with prompts of `length` tokens unless a workload says otherwise.

    Two instances that are made with the same arguments, and the same seed for `prompts`, send the same requests.
    """

    def __init__(self, port: int, prompts: Prompts, length: int, rounds: int) -> None:
        self._port = port
        self._prompts = prompts
        self._length = length
        self._rounds = rounds

    async def conversations(self, count: int = 16, turns: int = 3) -> float:
        """Returns the median milliseconds to a first token, as conversations that share half a prompt take turns."""
        shared = self._length // 2
        conversations = self._prompts.branches(shared, self._length - shared, count)
        for messages in conversations:
            await self._ask(messages)
        await asyncio.sleep(_SETTLE_SECONDS)
        streams = []
        for _ in range(turns):
            for messages in conversations:
                streams.append(await self._take_turn(messages))
        return 1000 * median(stream.first_token for stream in streams)

    async def streams(self, count: int = 8, tokens: int = 256, **fields: float) -> float:
        """Returns the total tokens a second of concurrent streams on one cached prefix."""
        conversations = self._on_one_prefix(count)
        await asyncio.gather(*map(self._ask, conversations))
        await asyncio.sleep(_SETTLE_SECONDS)
        rates = []
        for _ in range(self._rounds):
            streams = await asyncio.gather(*(self._ask(messages, tokens, **fields) for messages in conversations))
            seconds = max(stream.arrivals[-1] for stream in streams) - min(stream.sent for stream in streams)
            rates.append(sum(stream.tokens for stream in streams) / seconds)
        return median(rates)

    async def burst(self) -> float:
        """Returns the milliseconds until all of 8 concurrent requests on one cold prefix have their first token."""
        seconds = []
        for _ in range(self._rounds):
            streams = await asyncio.gather(*map(self._ask, self._on_one_prefix(8)))
            seconds.append(max(stream.arrivals[0] for stream in streams) - min(stream.sent for stream in streams))
        return 1000 * median(seconds)

    async def one_conversation(self, length: int | None = None) -> float:
        """Returns the median milliseconds to the first token of a turn, in a conversation that runs alone."""
        streams = await self.turns(5 * self._rounds, length)
        return 1000 * median(stream.first_token for stream in streams)

    async def turns(self, count: int, length: int | None = None) -> list[Stream]:
        """Caches a new conversation, and returns the records of its next `count` turns."""
        messages = await self._cached_conversation(length)
        return [await self._take_turn(messages) for _ in range(count)]

    async def decode(self, tokens: int = 128) -> float:
        """Returns the tokens a second that one stream generates after a cached prompt."""
        messages = await self._cached_conversation()
        streams = [await self._ask(messages, tokens) for _ in range(self._rounds)]
        return median((stream.tokens - 1) / (stream.arrivals[-1] - stream.arrivals[0]) for stream in streams)

    async def prefill(self) -> float:
        """Returns the tokens a second at which a cold prompt is computed."""
        streams = []
        for _ in range(self._rounds):
            [messages] = self._on_one_prefix(1)
            streams.append(await self._ask(messages))
        return self._length / median(stream.first_token for stream in streams)

    async def repeat(self) -> float:
        """Returns the milliseconds to the first token of an exact repeat, where preheat runs only the model's head."""
        messages = await self._cached_conversation()
        streams = []
        for _ in range(21):
            streams.append(await self._ask(messages))
            await asyncio.sleep(0.01)
        return 1000 * median(stream.first_token for stream in streams)

    async def stall(self) -> float:
        """Returns the longest pause in any of 8 streams, in milliseconds, during a cold prompt of 4 times `length`."""
        conversations = self._on_one_prefix(8)
        [long_prompt] = self._on_one_prefix(1, 4 * self._length)
        await asyncio.gather(*map(self._ask, conversations))

        arrivals_by_stream: list[list[float]] = [[] for _ in conversations]
        tasks = [
            asyncio.create_task(self._ask(messages, 2000, arrivals))
            for messages, arrivals in zip(conversations, arrivals_by_stream, strict=True)
        ]
        await asyncio.sleep(0.2)  # so that the streams are decoding when the long prompt comes
        await self._ask(long_prompt)
        await asyncio.sleep(_SETTLE_SECONDS)
        if any(task.done() for task in tasks):
            raise RuntimeError("a stream ended before the prompt did")
        for task in tasks:
            task.cancel()

        pauses = []
        for arrivals in arrivals_by_stream:
            pauses += [later - earlier for earlier, later in pairwise(arrivals)]
        return 1000 * max(pauses)

    def _on_one_prefix(self, count: int, length: int | None = None) -> list[Messages]:
        """Returns conversations that share a new prefix, and differ only in a short question at their end."""
        shared = (length or self._length) - _QUESTION_TOKENS
        return self._prompts.branches(shared, _QUESTION_TOKENS, count)

    async def _cached_conversation(self, length: int | None = None) -> Messages:
        """Returns a new conversation, after sending it once so that the server has cached it."""
        [messages] = self._on_one_prefix(1, length)
        await self._ask(messages)
        await asyncio.sleep(_SETTLE_SECONDS)
        return messages

    async def _take_turn(self, messages: Messages) -> Stream:
        """Appends a reply and a question to a conversation, and sends it.

        They add `TURN_TOKENS` tokens, counting those that the chat template writes.
        """
        reply = self._prompts.words(TURN_TOKENS // 2)
        question = self._prompts.words(TURN_TOKENS // 2 - self._prompts.turn_overhead)
        messages.append({"role": "assistant", "content": reply})
        messages.append({"role": "user", "content": question})
        return await self._ask(messages)

    async def _ask(
        self, messages: Messages, tokens: int = 1, arrivals: list[float] | None = None, **fields: float
    ) -> Stream:
        """Streams a reply of `tokens` tokens over a bare socket, since an HTTP library would add a millisecond.

        A caller that will cancel the request passes its own `arrivals`, and so keeps the times recorded until then.
        """
        if arrivals is None:
            arrivals = []
        request = self._encode_request(messages, tokens, fields)
        tail = b""
        reader, writer = await asyncio.open_connection("127.0.0.1", self._port)
        try:
            await asyncio.sleep(_ACCEPT_SECONDS)
            sent = time.perf_counter()
            writer.write(request)
            while b"[DONE]" not in tail[-40:]:
                piece = await reader.read(_READ_BYTES)
                if not piece or b'"error":' in piece:
                    raise RuntimeError(f"the request failed: {piece[-400:]!r}")
                tail = tail[-_TAIL_BYTES:] + piece
                if b"data: {" in piece:
                    arrivals.append(time.perf_counter())
        finally:
            writer.close()
        completion_tokens = int(re.findall(rb'"completion_tokens":(\d+)', tail)[-1])
        return Stream(sent, arrivals, completion_tokens)

    def _encode_request(self, messages: Messages, tokens: int, fields: dict[str, float]) -> bytes:
        """Returns the bytes of an HTTP request for a greedy stream, in whose body `fields` override the defaults."""
        body = {
            "messages": messages,
            "max_tokens": tokens,
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        if tokens > 1:
            # Banning the end tokens makes the reply run to its limit.
            body["logit_bias"] = dict.fromkeys(self._prompts.text.end_tokens, -100)
        content = json.dumps(body | fields).encode()
        head = b"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % len(content)
        return head + content
