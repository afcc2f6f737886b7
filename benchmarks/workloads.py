"""Defines the workloads on which preheat and its peers are compared.

Each workload gives one figure, and runs against any OpenAI-compatible server on a loopback port.
"""

import asyncio
import time
from itertools import pairwise
from statistics import median
from typing import Any

from benchmarks.client import Messages, Prompts
from benchmarks.streaming import RequestFailedError, Stream, send

TURN_TOKENS = 64  # what one turn adds to a conversation
LONG_PROMPT_FACTOR = 4  # a long prompt has this many times the tokens of the others
LONGEST_REPLY = 3900  # 8 such replies fit the KV room beside a long prompt, and last 5 s at 800 tokens a second
_QUESTION_TOKENS = 16  # the end of a prompt, in which conversations on one prefix differ
_SETTLE_SECONDS = 1.0  # the pause after filling the cache, in which any server may finish saving it


class Workloads:
    """Runs workloads against one server, with prompts of `length` tokens unless a workload says otherwise.

    Two instances that are made with the same arguments, and the same seed for `prompts`, send the same requests.
    With `as_token_ids`, the client applies the chat template and the tokenizer, and posts to /v1/completions.
    """

    def __init__(self, port: int, prompts: Prompts, length: int, rounds: int, *, as_token_ids: bool = False) -> None:
        self._port = port
        self._prompts = prompts
        self._length = length
        self._rounds = rounds
        self._as_token_ids = as_token_ids
        self.answered: list[Stream] = []
        """The records of all requests that have ended, timed or not."""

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

    async def streams(self, count: int = 8, tokens: int = 256, **fields: Any) -> float:
        """Returns the total tokens a second of concurrent streams on one cached prefix."""
        conversations = self._on_one_prefix(count)
        await asyncio.gather(*map(self._ask, conversations))
        await asyncio.sleep(_SETTLE_SECONDS)
        return median([await self._total_rate(conversations, tokens, **fields) for _ in range(self._rounds)])

    async def unrelated_streams(self, count: int = 32, tokens: int = 256) -> float:
        """Returns the total tokens a second of concurrent streams whose prompts are cold, and new in every round.

        The prompts have 7 times `length` in all, so that they and their replies fit the KV room.
        """
        length = 7 * self._length // count
        rates = []
        for _ in range(self._rounds):
            conversations = [self._on_one_prefix(1, length)[0] for _ in range(count)]
            rates.append(await self._total_rate(conversations, tokens))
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

    async def long_conversation(self) -> float:
        """Returns the same as `one_conversation`, for a conversation that starts with a long prompt."""
        return await self.one_conversation(LONG_PROMPT_FACTOR * self._length)

    async def turns(self, count: int, length: int | None = None) -> list[Stream]:
        """Caches a new conversation, and returns the records of its next `count` turns."""
        messages = await self._cached_conversation(length)
        return [await self._take_turn(messages) for _ in range(count)]

    async def decode(self, tokens: int = 128) -> float:
        """Returns the tokens a second that one stream generates after a cached prompt."""
        messages = await self._cached_conversation()
        rates = []
        for _ in range(self._rounds):
            stream = await self._ask(messages, tokens)
            untimed_tokens = max(1, len(self._prompts.text.tokenizer.encode(stream.first_text)))
            rates.append((stream.tokens - untimed_tokens) / (stream.arrivals[-1] - stream.arrivals[0]))
        return median(rates)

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
        """Returns the longest pause in any of 8 streams, in milliseconds, during a long cold prompt."""
        conversations = self._on_one_prefix(8)
        [long_prompt] = self._on_one_prefix(1, LONG_PROMPT_FACTOR * self._length)
        await asyncio.gather(*map(self._ask, conversations))

        streams = [Stream() for _ in conversations]
        async with asyncio.TaskGroup() as group:
            tasks = [
                group.create_task(self._ask(messages, LONGEST_REPLY, stream))
                for messages, stream in zip(conversations, streams, strict=True)
            ]
            while True:  # until all streams have been decoding for a moment
                have_started = all(stream.arrivals for stream in streams)
                await asyncio.sleep(0.1)
                if have_started:
                    break
            await self._ask(long_prompt)
            await asyncio.sleep(_SETTLE_SECONDS)
            end = time.perf_counter()
            were_running = [task.cancel() for task in tasks]
        if not all(were_running):
            raise RuntimeError("a stream ended before the measurement did")
        pauses = (later - earlier for stream in streams for earlier, later in pairwise([*stream.arrivals, end]))
        return 1000 * max(pauses)

    async def _total_rate(self, conversations: list[Messages], tokens: int, **fields: Any) -> float:
        """Sends all conversations at once, and returns the tokens a second from then until the last reply's end."""
        streams = await asyncio.gather(*(self._ask(messages, tokens, **fields) for messages in conversations))
        seconds = max(stream.arrivals[-1] for stream in streams) - min(stream.sent for stream in streams)
        return sum(stream.tokens for stream in streams) / seconds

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

    async def _ask(self, messages: Messages, tokens: int = 1, stream: Stream | None = None, **fields: Any) -> Stream:
        """Streams a reply of exactly `tokens` tokens. It is greedy, unless `fields` say otherwise.

        A caller that will cancel the request passes its own `stream`, and so keeps what was recorded until then.
        """
        stream = stream or Stream()
        body: dict[str, Any] = {"max_tokens": tokens, "temperature": 0, **fields}
        if tokens > 1:
            # Banning the end tokens makes the reply run to its limit.
            body["logit_bias"] = dict.fromkeys(self._prompts.text.end_tokens, -100)
        if self._as_token_ids:
            await send(self._port, "/v1/completions", body | {"prompt": self._prompts.tokens(messages)}, stream)
        else:
            await send(self._port, "/v1/chat/completions", body | {"messages": messages}, stream)
        if tokens > 1 and stream.tokens != tokens:
            raise RequestFailedError(f"a reply has {stream.tokens} tokens, and not {tokens}")
        self.answered.append(stream)
        return stream
