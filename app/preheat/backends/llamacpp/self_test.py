"""Finds out what this llama-server's slots hold, and proves that they survive the round trip."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from math import isclose

import numpy as np

from preheat.backends.llamacpp.client import EngineLost, LlamaClient
from preheat.backends.llamacpp.slot_file import MoreThanAttention, SlotFormat, UnknownSlotFile, parse
from preheat.backends.llamacpp.wire import prefill_body
from preheat.cache.promotion import Speeds
from preheat.cache.rate import Rate
from preheat.errors import RequestError

_TEXT = "The quick brown fox jumps over the lazy dog, and 12 of the 345 hens follow it home. " * 8
_LENGTH, _CUT = 45, 21  # the cut is inside a page
_NOISE = 0.03  # seconds; a restore is three calls and a file
_FAST_SECONDS, _MEASURED_LENGTH = 0.05, 2048


@dataclass(frozen=True)
class Findings:
    format: SlotFormat | None = None
    """Set if slots can be cut into pages."""
    whole: bool = False
    """Whether they can be restored whole, at least."""
    fallback: str | None = None
    """Why neither."""


async def examine(client: LlamaClient, slots: int) -> Findings:
    tokens = await _probe_tokens(client)
    branch = tokens[:_CUT] + tokens[:4:-1][: _LENGTH - _CUT]
    branch[_CUT] = next(token for token in tokens if token != tokens[_CUT])
    try:
        with client.slot_file() as file:
            await _probe(client, 0, tokens)
            await client.save(0, file)
            try:
                state = parse(np.fromfile(file, np.uint8))
                findings, prompt, shared = Findings(state.format), branch, _CUT
                state.format.write(file, tokens[:_CUT], state.rows(slice(_CUT)))
            except MoreThanAttention:
                findings, prompt, shared = Findings(whole=True), tokens + branch[_CUT:], _LENGTH
            # The slot itself and its restored copy compute the same batch, so they must agree closely.
            own = await _probe(client, 0, prompt)
            await client.restore(slots - 1, file)
            restored = await _probe(client, slots - 1, prompt)
        if not (own[0] == restored[0] == shared and isclose(own[1], restored[1], rel_tol=0.02, abs_tol=0.01)):
            return Findings(fallback="a restored slot does not compute what the original does")
    except EngineLost:
        raise
    except UnknownSlotFile as error:
        return Findings(fallback=f"the slot file cannot be read: {error}")
    except (RequestError, OSError) as error:
        return Findings(fallback=f"slots cannot be saved and restored: {error}")
    return findings


async def measure(client: LlamaClient, findings: Findings, context: int) -> Speeds:
    """On a large GPU, computing a prompt beats restoring it, and the first request should already know that.

    An engine that takes long over a short prompt gains from any restore, and is spared the measurement.
    """

    async def prefill(prompt: list[int]) -> float:
        await client.erase(0)
        return float((await client.call("/completion", prefill_body(prompt, 0)))["timings"]["prompt_ms"]) / 1000

    tokens = await _probe_tokens(client)
    if not findings.format or await prefill(tokens) > _FAST_SECONDS:
        return Speeds(noise=_NOISE)
    prompt = list(islice(cycle(tokens), min(_MEASURED_LENGTH, context - 2)))
    computing = min([await prefill(prompt) for _ in range(2)])  # the first may compile kernels
    with client.slot_file() as file:
        await client.save(0, file)
        rows = await asyncio.to_thread(lambda: parse(np.fromfile(file, np.uint8)).rows(slice(None)))
        started = time.monotonic()
        await asyncio.to_thread(findings.format.write, file, prompt, rows)
        await client.restore(0, file)
    return Speeds(Rate(len(prompt), computing), Rate(rows.nbytes, time.monotonic() - started), _NOISE)


async def _probe_tokens(client: LlamaClient) -> list[int]:
    return list((await client.call("/tokenize", {"content": _TEXT, "add_special": True}))["tokens"][:_LENGTH])


async def _probe(client: LlamaClient, slot: int, tokens: Sequence[int]) -> tuple[int, float]:
    """How many tokens the slot had, and the log-probability of the likeliest next one."""
    result = await client.call("/completion", prefill_body(tokens, slot) | {"n_probs": 1})
    return result["timings"]["cache_n"], result["completion_probabilities"][0]["top_logprobs"][0]["logprob"]
