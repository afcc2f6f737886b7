"""A real preheat in front of its own llama-server, and conversations to hold with it."""

from pathlib import Path

import numpy as np

from tests.support.chat import ask, fresh_key, user, words
from tests.support.server import Server

SYSTEM = {"role": "system", "content": words(600, "system")}
LOGPROBS = {"logprobs": True, "top_logprobs": 5}


def serve(model, folder, flags="", *more, **options):
    return Server(model, "--cache-dir", folder, "--llama-args", f"-np 2 -t 1 {flags}", *more, **options)


def with_fault(fault):
    """Returns the options with which `serve` injects one of `faulty_llama.py`'s faults."""
    return {"env": {"FAULT": fault}, "program": [Path(__file__).with_name("faulty_llama.py")]}


def details(server):
    return next(iter(server.stats()["models"].values()))


def assert_same_logprobs(warm, cold):
    """Compares the first token's. Batches of other sizes round differently, and a wrong state is off by 0.1 or more."""
    warm_top, cold_top = (answer["choices"][0]["logprobs"]["content"][0]["top_logprobs"] for answer in (warm, cold))
    np.testing.assert_allclose(*([each["logprob"] for each in top] for top in (warm_top, cold_top)), atol=0.02)


class Conversation:
    def __init__(self, number, **fields):
        """The `fields` go in each request."""
        self.number, self.messages, self.last = number, [SYSTEM], None
        self.fields = {"max_tokens": 8} | fields

    def turn(self, server, key=None):
        """Returns the answer, and how many tokens of it the previous turn computed."""
        self.messages += user(f"{self.number} {words(80, len(self.messages))}")
        known = self.last["usage"]["total_tokens"] - 1 if self.last else 0
        self.last = ask(server, key, messages=self.messages, **self.fields)
        self.messages.append(self.last["choices"][0]["message"])
        return self.last, known

    def cold(self, server):
        return ask(server, fresh_key(), messages=self.messages[:-1], **self.fields)
