"""Prompts of an exact length, and timed requests over HTTP."""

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

WORDS = ("time", "year", "way", "day", "world", "life", "hand", "part", "child", "eye", "place", "work", "week")


@dataclass(frozen=True)
class Timing:
    first_token: float
    """Seconds to the first chunk, which both preheat and llama-server send with the first token."""
    total: float
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    text: str

    @property
    def decode_rate(self) -> float:
        return (self.completion_tokens - 1) / (self.total - self.first_token)


class Prompts:
    """Random words, one token each. The model's own tokenizer checks the count."""

    def __init__(self, model: str, seed: str = "") -> None:
        folder = find_model(model, TEXT_FILES)
        self.text = read_text_model(folder, read_json(folder / "config.json")["vocab_size"])
        self._random = random.Random(seed)
        start = _conversation(" day", " day")
        turn = [{"role": role, "content": " day"} for role in ("assistant", "user")]
        self.turn_overhead = len(self.tokens(start + turn)) - len(self.tokens(start)) - len(turn)
        """The tokens that the template adds to a reply and the next question."""

    def words(self, count: int) -> str:
        return "".join(f" {word}" for word in self._random.choices(WORDS, k=count))

    def branches(self, shared: int, new: int, count: int) -> list[list[dict[str, str]]]:
        """Conversations of `shared + new` tokens, of which exactly the first `shared` are common to all."""
        a, b = (self.tokens(_conversation(" day", f" {word}")) for word in WORDS[:2])
        common = next(at for at, (x, y) in enumerate(zip(a, b, strict=True)) if x != y)
        system = self.words(shared - common + 1)
        questions = [f" {word}{self.words(new - (len(a) - common))}" for word in islice(cycle(WORDS), count)]
        conversations = [_conversation(system, question) for question in questions]
        if {len(self.tokens(conversation)) for conversation in conversations} != {shared + new}:
            raise ValueError("this tokenizer does not make one token of each word")
        return conversations

    def tokens(self, messages: list[dict[str, Any]]) -> list[int]:
        return self.text.prompt(Conversation(tuple(Message(**message) for message in messages)))


def _conversation(system: str, question: str) -> list[dict[str, str]]:
    return [{"role": "system", "content": system}, {"role": "user", "content": question}]


def timed(http: httpx.Client, messages: list[dict[str, str]], max_tokens: int = 1, **fields: Any) -> Timing:
    body = {"messages": messages, "max_tokens": max_tokens, "temperature": 0, **fields}
    content = json.dumps(body | {"stream": True, "stream_options": {"include_usage": True}})
    chunks, first = [], None
    start = time.perf_counter()
    with http.stream("POST", "/v1/chat/completions", content=content) as response:
        for line in response.raise_for_status().iter_lines():
            if line.startswith("data: {"):
                first = first or time.perf_counter() - start
                chunks.append(json.loads(line.removeprefix("data: ")))
    total = time.perf_counter() - start
    usage = chunks.pop()["usage"]
    text = "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks)
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    return Timing(first or total, total, usage["prompt_tokens"], cached, usage["completion_tokens"], text)
