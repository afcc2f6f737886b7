"""Finds out what this llama-server's slots hold, and proves that they can be restored and cleared."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice
from math import isclose
from typing import NamedTuple

import numpy as np

from preheat.backends.llamacpp.client import EngineLost, LlamaClient
from preheat.backends.llamacpp.slot_file import SavedSlot, SlotFormat, UnknownSlotFile, parse
from preheat.backends.llamacpp.slot_writer import SlotWriter
from preheat.backends.llamacpp.staging import Staging
from preheat.backends.llamacpp.wire import prefill_body
from preheat.errors import RequestError
from preheat.kv_layout import Chunks, Rows
from preheat.utils.throughput import MedianThroughput, Throughput
from preheat.utils.units import MIB

PROBE_LENGTH = 75
"""Some builds take no in-slot checkpoint before the 64th token."""

_TEXT = "The quick brown fox jumps over the lazy dog, and 12 of the 345 hens follow it home. " * 8
_CUT = 21  # it is inside a page
_EXTENSION = 8
_FAST_SECONDS, _MEASURED_LENGTH = 0.05, 2048
_PROBE_FILE_BYTES = 32 * MIB
_MISMATCH = "a restored slot does not compute what the original does"


@dataclass(frozen=True)
class ProbeResult:
    tokens: Sequence[int]
    """These are valid tokens of the model."""
    format: SlotFormat | None = None
    """It is set if slots can be saved and restored."""
    fallback: str | None = None
    """Otherwise this says why not."""
    state_bytes: int = 0
    has_draft: bool = False
    is_portable: bool = True
    """It is False if the state has a part that grows and is not understood, which may name the number of slots."""
    saves_checkpoints: bool = False
    """It is True if a saved file holds llama-server's in-slot checkpoints, in a form that restores."""
    can_rewind: bool = False
    """It is True if a model that needs checkpoints gets them inside a slot."""
    checkpoints_outlive_restore: bool = False
    checkpoints_leak: bool = False
    """It is True if clearing a slot did not drop its checkpoints."""


class _Outcome(NamedTuple):
    reused: int
    logprob: float

    def agrees_with(self, other: "_Outcome") -> bool:
        return isclose(self.logprob, other.logprob, rel_tol=0.02, abs_tol=0.01)


class Probe:
    def __init__(self, client: LlamaClient, staging: Staging) -> None:
        self._client = client
        self._staging = staging

    async def examine(self, slots: int) -> ProbeResult:
        tokens = await self._tokens()
        try:
            await self._run(0, tokens)
            saved = await self._save(0)
            if saved.format.needs_checkpoints:
                return await self._examine_checkpoints(saved, slots - 1)
            return await self._examine_pages(saved, slots - 1)
        except EngineLost:
            raise
        except UnknownSlotFile as error:
            fallback = f"the slot file cannot be read: {error}"
        except _Mismatch:
            fallback = _MISMATCH
        except (RequestError, OSError) as error:
            fallback = f"slots cannot be saved and restored: {error}"
        return ProbeResult(tokens, fallback=fallback, checkpoints_leak=await self._leaks_without_restoring(tokens))

    async def token_bytes(self) -> int:
        """Returns the bytes of KV that each token of context takes, or an upper bound if the file is not understood."""
        sizes = []
        for length in (_EXTENSION, 2 * _EXTENSION):
            await self._run(0, (await self._tokens())[:length])
            data = await self._saved_bytes(0)
            try:
                return _parse_any(data).format.layout.token_bytes
            except UnknownSlotFile:
                sizes.append(len(data))
        return (sizes[1] - sizes[0]) // _EXTENSION

    async def compute_rate(self, result: ProbeResult, context: int) -> Throughput:
        """On a large GPU, computing a prompt can beat restoring it, and the first request should already know that.

        An engine that takes long over a short prompt gains from any restore, and is spared the measurement.
        """

        async def prefill(prompt: Sequence[int]) -> float:
            answer = await self._client.call("/completion", prefill_body(prompt, 0) | {"cache_prompt": False})
            return float(answer["timings"]["prompt_ms"]) / 1000

        rate = MedianThroughput()
        if result.format and await prefill(result.tokens[:_CUT]) <= _FAST_SECONDS:
            prompt = list(islice(cycle(result.tokens), min(_MEASURED_LENGTH, context - 2)))
            rate.record(len(prompt), min([await prefill(prompt) for _ in range(2)]))  # the first may compile kernels
        return rate

    async def _examine_pages(self, saved: SavedSlot, other_slot: int) -> ProbeResult:
        branch = _branched(saved.tokens, _CUT) + saved.tokens[:_CUT]
        original = await self._run(0, branch)
        await self._restore(other_slot, saved, _CUT, Chunks())
        _compare(original, await self._run(other_slot, branch), _CUT)
        return ProbeResult(saved.tokens, saved.format, has_draft=saved.has_draft)

    async def _examine_checkpoints(self, saved: SavedSlot, other_slot: int) -> ProbeResult:
        tokens = saved.tokens
        longer = tokens + tokens[-_EXTENSION:]
        original = await self._run(0, longer)
        saved_longer = await self._save(0)
        grows = saved_longer.state.size != saved.state.size and saved.format.is_recurrent
        result = ProbeResult(
            tokens, saved.format, state_bytes=saved.state.size, has_draft=saved.has_draft, is_portable=not grows
        )
        result = await self._examine_clearing(result, saved)
        await self._restore(other_slot, saved, len(tokens), saved.state)
        _compare(original, await self._run(other_slot, longer), len(tokens))
        if saved.earlier_states and result.is_portable:
            position = max(saved.earlier_states)
            await self._restore(other_slot, saved, position, saved.earlier_states[position])
            resumed = await self._run(other_slot, longer)
            # This batch is a few tokens longer than the original's, so it rounds differently.
            is_close = abs(resumed.logprob - original.logprob) < 0.1
            result = replace(result, saves_checkpoints=resumed.reused == position and is_close)
        return result

    async def _examine_clearing(self, result: ProbeResult, saved: SavedSlot) -> ProbeResult:
        """A restored state cannot go back by itself. If a branch off it reuses any token, a checkpoint was left.

        Slot 0 has the checkpoints of `saved`. Its window is cut to one cell, so that it cannot go back either.
        """
        tokens = saved.tokens
        cut = _parse_any(self._file_of(saved, len(tokens), saved.state), window=1)
        branch = _branched(tokens, len(tokens) - 2)

        await self._restore(0, cut, len(tokens), cut.state, clear=False)
        outlive = (await self._run(0, branch)).reused > 0
        can_rewind = (await self._run(0, _branched(branch, len(branch) - 1, unlike=tokens))).reused > 0
        await self._restore(0, cut, len(tokens), cut.state)
        leak = (await self._run(0, branch)).reused > 0
        return replace(result, can_rewind=can_rewind, checkpoints_outlive_restore=outlive, checkpoints_leak=leak)

    async def _leaks_without_restoring(self, tokens: list[int]) -> bool:
        """After the clearing, a second prompt goes back to before its own checkpoints, and past the first one's."""
        await self._client.call("/completion", prefill_body(tokens, 0) | {"cache_prompt": False})
        await self._client.clear_checkpoints(0, tokens)
        second = _branched(tokens, 1) + 2 * tokens
        await self._run(0, second)
        shared = PROBE_LENGTH + _EXTENSION
        return (await self._run(0, _branched(second, shared))).reused not in (0, 1, 2, shared)

    async def _tokens(self) -> list[int]:
        answer = await self._client.call("/tokenize", {"content": _TEXT, "add_special": True})
        return list(answer["tokens"][:PROBE_LENGTH])

    async def _run(self, slot: int, tokens: Sequence[int]) -> _Outcome:
        answer = await self._client.call("/completion", prefill_body(tokens, slot) | {"n_probs": 1})
        likeliest = answer["completion_probabilities"][0]["top_logprobs"][0]
        return _Outcome(answer["timings"]["cache_n"], likeliest["logprob"])

    async def _saved_bytes(self, slot: int) -> Rows:
        """The size is not known yet. A folder that turns out to be too small is passed over by asking for more."""
        for size in (_PROBE_FILE_BYTES, 64 * _PROBE_FILE_BYTES):
            file = self._staging.for_saving(size)
            try:
                await self._client.save(slot, file)
                return np.fromfile(file.path, np.uint8)
            except EngineLost:
                raise
            except RequestError as error:
                failure = error
            finally:
                file.remove()
        raise failure

    async def _save(self, slot: int) -> SavedSlot:
        return _parse_any(await self._saved_bytes(slot))

    @staticmethod
    def _file_of(saved: SavedSlot, length: int, state: Chunks) -> Rows:
        writer = SlotWriter(saved.format, saved.tokens[:length], state.size)
        data = np.empty(writer.size, np.uint8)
        writer.write_all(data, saved.rows(slice(length)), state)
        return data

    async def _restore(self, slot: int, saved: SavedSlot, length: int, state: Chunks, *, clear: bool = True) -> None:
        data = self._file_of(saved, length, state)
        file = self._staging.for_restoring(len(data))
        try:
            file.buffer[: len(data)] = data
            if clear:
                await self._client.clear_checkpoints(slot, saved.tokens)
            await self._client.erase(slot)
            await self._client.restore(slot, file)
        finally:
            file.remove()


class _Mismatch(Exception):
    pass


def _compare(original: _Outcome, restored: _Outcome, shared: int) -> None:
    """The slot itself and its restored copy compute the same batch, so they must agree closely."""
    if not (original.reused == restored.reused == shared and original.agrees_with(restored)):
        raise _Mismatch


def _parse_any(data: Rows, window: int | None = None) -> SavedSlot:
    """Nothing in a file says that its attention is latent, and so has no values."""
    try:
        return parse(data, window=window)
    except UnknownSlotFile:
        return parse(data, has_values=False, window=window)


def _branched(tokens: Sequence[int], shared: int, unlike: Sequence[int] = ()) -> list[int]:
    """Returns the first `shared` tokens, and then one that neither sequence has there."""
    taken = {tokens[shared], *unlike[shared : shared + 1]}
    return [*tokens[:shared], next(token for token in tokens if token not in taken)]
