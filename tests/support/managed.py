"""Starts a real preheat that manages its own llama-server, and holds conversations with it."""

from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

from tests.support.chat import ask, fresh_key, user, words
from tests.support.server import Server

SYSTEM = {"role": "system", "content": words(600, "system")}
LOGPROBS = {"logprobs": True, "top_logprobs": 5}


def serve(model, cache_dir, llama_args="", *arguments, **options):
    """Starts preheat on a GGUF, with two slots and one thread unless `llama_args` say otherwise."""
    return Server(model, "--cache-dir", cache_dir, "--llama-args", f"-np 2 -t 1 {llama_args}", *arguments, **options)


def with_fault(fault):
    """Returns the options with which `serve` injects one of `faulty_llama.py`'s faults."""
    return {"env": {"FAULT": fault}, "program": [Path(__file__).with_name("faulty_llama.py")]}


def details(server):
    """Returns what `/cache/stats` says of the server's first model."""
    return next(iter(server.stats()["models"].values()))


def signal_every_process(server, number):
    """Sends a signal to preheat and to all that it has started, as systemd does by default."""
    preheat = psutil.Process(server.process.pid)
    for process in [preheat, *preheat.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def is_running(process):
    """Says whether a process is alive. An orphan that has ended may never be reaped, in a container."""
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def assert_same_logprobs(warm, cold):
    """Compares the top logprobs of two answers' first tokens.

    Batches of other sizes round differently, which the tolerance allows. A wrong state is off by 0.1 or more.
    """
    np.testing.assert_allclose(_first_top_logprobs(warm), _first_top_logprobs(cold), atol=0.02)


def _first_top_logprobs(answer):
    first_token = answer["choices"][0]["logprobs"]["content"][0]
    return [alternative["logprob"] for alternative in first_token["top_logprobs"]]


class Conversation:
    """A chat that starts with the shared system prompt, and grows by a question and its reply at each turn."""

    def __init__(self, label, **fields):
        """The `label` opens each question, so that conversations differ. The `fields` go in each request."""
        self.label = label
        self.messages = [SYSTEM]
        self.last = None
        self.fields = {"max_tokens": 8} | fields

    def turn(self, server, key=None):
        """Asks the next question. Returns the answer, and how many of its prompt's tokens the last turn computed."""
        self.messages += user(f"{self.label} {words(80, len(self.messages))}")
        computed_before = self.last["usage"]["total_tokens"] - 1 if self.last else 0
        self.last = ask(server, key, messages=self.messages, **self.fields)
        self.messages.append(self.last["choices"][0]["message"])
        return self.last, computed_before

    def cold(self, server):
        """Asks the last question again as a new tenant, for whom nothing is cached."""
        return ask(server, fresh_key(), messages=self.messages[:-1], **self.fields)
