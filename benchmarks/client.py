"""Makes prompts of an exact length in tokens, and times chat requests over HTTP."""

import json
import random
import time
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any

import httpx

from preheat.chat import Conversation, Message
from preheat.frontend.text_model import TEXT_FILES, read_text_model
from preheat.utils.hub import find_model, read_json

# With a space before it, each of these words is one token in the tokenizers that the benchmarks use.
WORDS = ("time", "year", "way", "day", "world", "life", "hand", "part", "child", "eye", "place", "work", "week")

Messages = list[dict[str, str]]


@dataclass(frozen=True)
class Timing:
    """The times, token counts and reply of one streamed request."""

    first_token: float
    """Seconds until the first chunk, which both preheat and llama-server send with the first token."""
    total: float
    """Seconds until the end of the stream."""
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    text: str

    @property
    def decode_rate(self) -> float:
        """Returns the tokens a second that were generated after the first."""
        return (self.completion_tokens - 1) / (self.total - self.first_token)


class Prompts:
    """Makes prompts of random one-token words. The same seed and the same calls give the same prompts."""

    def __init__(self, model: str, seed: str = "") -> None:
        folder = find_model(model, TEXT_FILES)
        self.text = read_text_model(folder, read_json(folder / "config.json")["vocab_size"])
        self._random = random.Random(seed)
        self.turn_overhead = self._count_turn_overhead()

    def reseed(self, seed: str) -> None:
        """Starts the prompts afresh from a seed, which is much quicker than reading the tokenizer again."""
        self._random.seed(seed)

    def words(self, count: int) -> str:
        """Returns random text of `count` tokens."""
        return "".join(f" {word}" for word in self._random.choices(WORDS, k=count))

    def branches(self, shared: int, new: int, count: int) -> list[Messages]:
        """Returns `count` conversations of `shared + new` tokens, of which exactly the first `shared` are common.

        The model's own tokenizer checks the length of the first, from which the others differ only in their words.
        """
        # Two tiny conversations that differ only in their one-word question show where the template puts it.
        probe, other_probe = (self.tokens(_conversation(" day", f" {word}")) for word in WORDS[:2])
        before_question = _first_difference(probe, other_probe)
        from_question_on = len(probe) - before_question
        template_before_question = before_question - 1  # the probe's system prompt is one word

        system = self.words(shared - template_before_question)
        # The questions open with different words, so that the common prefix ends just before them.
        openings = islice(cycle(WORDS), count)
        questions = [f" {opening}{self.words(new - from_question_on)}" for opening in openings]
        conversations = [_conversation(system, question) for question in questions]
        if len(self.tokens(conversations[0])) != shared + new:
            raise ValueError("this tokenizer does not make one token of each word")
        return conversations

    def tokens(self, messages: list[dict[str, Any]]) -> list[int]:
        """Returns the prompt that the model's chat template and tokenizer make of these messages."""
        return self.text.prompt(Conversation(tuple(Message(**message) for message in messages)))

    def _count_turn_overhead(self) -> int:
        """Returns the number of tokens that the chat template adds to a reply and the next question."""
        start = _conversation(" day", " day")
        turn = [{"role": "assistant", "content": " day"}, {"role": "user", "content": " day"}]
        content_tokens = len(turn)
        return len(self.tokens(start + turn)) - len(self.tokens(start)) - content_tokens


def _conversation(system: str, question: str) -> Messages:
    return [{"role": "system", "content": system}, {"role": "user", "content": question}]


def _first_difference(first: list[int], second: list[int]) -> int:
    """Returns the first index at which two prompts of one length differ."""
    return next(index for index, (left, right) in enumerate(zip(first, second, strict=True)) if left != right)


def timed(http: httpx.Client, messages: Messages, max_tokens: int = 1, **fields: Any) -> Timing:
    """Streams a greedy chat request and times it. The body is encoded before the clock starts."""
    body = {"messages": messages, "max_tokens": max_tokens, "temperature": 0, **fields}
    content = json.dumps(body | {"stream": True, "stream_options": {"include_usage": True}})
    chunks = []
    first_token = None
    start = time.perf_counter()
    with http.stream("POST", "/v1/chat/completions", content=content) as response:
        for line in response.raise_for_status().iter_lines():
            if line.startswith("data: {"):
                if first_token is None:
                    first_token = time.perf_counter() - start
                chunks.append(json.loads(line.removeprefix("data: ")))
    total = time.perf_counter() - start

    usage = chunks.pop()["usage"]
    return Timing(
        first_token=first_token or total,
        total=total,
        prompt_tokens=usage["prompt_tokens"],
        cached_tokens=usage["prompt_tokens_details"]["cached_tokens"],
        completion_tokens=usage["completion_tokens"],
        text="".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks),
    )
