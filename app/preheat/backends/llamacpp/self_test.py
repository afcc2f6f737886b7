"""Finds out what this llama-server's slots hold, and proves that they survive the round trip."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import isclose

import numpy as np

from preheat.backends.llamacpp.client import EngineLost, LlamaClient
from preheat.backends.llamacpp.slot_file import MoreThanAttention, SlotFormat, UnknownSlotFile, parse
from preheat.backends.llamacpp.wire import prefill_body
from preheat.errors import RequestError

_TEXT = "The quick brown fox jumps over the lazy dog, and 12 of the 345 hens follow it home. " * 8
_LENGTH, _CUT = 45, 21  # the cut is inside a page


@dataclass(frozen=True)
class Findings:
    format: SlotFormat | None = None
    """Set if slots can be cut into pages."""
    whole: bool = False
    """Whether they can be restored whole, at least."""
    fallback: str | None = None
    """Why neither."""


async def examine(client: LlamaClient, slots: int) -> Findings:
    tokens = (await client.call("/tokenize", {"content": _TEXT, "add_special": True}))["tokens"][:_LENGTH]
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


async def _probe(client: LlamaClient, slot: int, tokens: Sequence[int]) -> tuple[int, float]:
    """How many tokens the slot had, and the log-probability of the likeliest next one."""
    result = await client.call("/completion", prefill_body(tokens, slot) | {"n_probs": 1})
    return result["timings"]["cache_n"], result["completion_probabilities"][0]["top_logprobs"][0]["logprob"]
