"""The self-test at start-up: learns what this llama-server's slots hold, and proves that they can be restored.

A slot file has no checksum, and llama-server restores a wrong one without complaint. So the probe saves a slot,
rebuilds its file as the cache would, restores that, and compares what the two compute. It also proves that clearing a
slot drops its in-slot checkpoints, which would otherwise pass state between tenants.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice
from math import isclose
from typing import NamedTuple

import numpy as np

from preheat.backends.llamacpp.http.bodies import prefill_body
from preheat.backends.llamacpp.http.client import LlamaClient
from preheat.backends.llamacpp.slot_file.format import SlotFormat
from preheat.backends.llamacpp.slot_file.parser import SavedSlot, UnknownSlotFile, parse_slot_file
from preheat.backends.llamacpp.slot_file.staging import Staging
from preheat.backends.llamacpp.slot_file.writer import SlotWriter
from preheat.errors import EngineLost, RequestError
from preheat.kv_layout import Chunks, Rows
from preheat.utils.throughput import MedianThroughput, Throughput
from preheat.utils.units import MIB

PROBE_LENGTH = 75
"""The probe's prompt has this many tokens, since some builds take no in-slot checkpoint before the 64th."""

_TEXT = "The quick brown fox jumps over the lazy dog, and 12 of the 345 hens follow it home. " * 8
_CUT_LENGTH = 21  # a prefix that ends inside a page
_EXTRA_TOKENS = 8
_FAST_PREFILL_SECONDS = 0.05  # for a prompt of `_CUT_LENGTH` tokens
_MEASURED_PREFILL_TOKENS = 2048
_FILE_SIZE_GUESSES = (32 * MIB, 2048 * MIB)
_OTHER_BATCH_TOLERANCE = 0.1  # between logprobs from batches of different lengths, which round differently


@dataclass(frozen=True)
class ProbeResult:
    """What the probe has learned about one model on one build of llama-server."""

    tokens: Sequence[int]
    """The probe's prompt, which others use as a source of valid tokens."""
    format: SlotFormat | None = None
    """The format of the slot files, or None if slots cannot be saved and restored."""
    fallback: str | None = None
    """The reason why `format` is None, if it is."""
    state_bytes: int = 0
    """The size of a checkpoint's state after the probe's prompt."""
    has_draft: bool = False
    """True if a slot file also holds a draft model's state."""
    is_portable: bool = True
    """False if the state has a part that grows and is not understood, which may depend on the number of slots."""
    saves_checkpoints: bool = False
    """True if a slot file holds the in-slot checkpoints too, in a form that restores."""
    takes_checkpoints: bool = False
    """True if the model needs checkpoints, and llama-server takes in-slot ones for it."""
    checkpoints_outlive_restore: bool = False
    """True if a slot keeps its in-slot checkpoints when it is erased and restored."""
    checkpoints_leak: bool = False
    """True if a slot keeps its in-slot checkpoints even when preheat clears them."""


class _Outcome(NamedTuple):
    """What a prompt gave: how many of its tokens were reused, and the logprob of the likeliest next token."""

    reused: int
    logprob: float


class _Mismatch(Exception):
    """A restored slot did not compute what the original did."""


class Probe:
    """Runs experiments on a llama-server that serves no requests yet. Slot 0 is the original, the last its copy."""

    def __init__(self, client: LlamaClient, staging: Staging) -> None:
        self._client = client
        self._staging = staging

    async def run(self, slot_count: int) -> ProbeResult:
        """Runs the self-test. If it fails, the result has no format, and says why."""
        tokens = await self._prompt_tokens()
        try:
            await self._prefill(0, tokens)
            saved = await self._save(0)
            if saved.format.needs_checkpoints:
                return await self._test_checkpoints(saved, slot_count - 1)
            return await self._test_pages(saved, slot_count - 1)
        except EngineLost:
            raise
        except UnknownSlotFile as error:
            fallback = f"the slot file cannot be read: {error}"
        except _Mismatch:
            fallback = "a restored slot does not compute what the original does"
        except (RequestError, OSError) as error:
            fallback = f"slots cannot be saved and restored: {error}"
        return ProbeResult(tokens, fallback=fallback, checkpoints_leak=await self._leaks_without_restoring(tokens))

    async def measure_token_bytes(self) -> int:
        """Returns the bytes of KV that each token of context takes.

        If the slot file is not understood, its growth with the prompt gives an upper bound.
        """
        tokens = await self._prompt_tokens()
        file_sizes = []
        for length in (_EXTRA_TOKENS, 2 * _EXTRA_TOKENS):
            await self._prefill(0, tokens[:length])
            data = await self._saved_bytes(0)
            try:
                return _parse_any_attention(data).format.layout.token_bytes
            except UnknownSlotFile:
                file_sizes.append(len(data))
        return (file_sizes[1] - file_sizes[0]) // _EXTRA_TOKENS

    async def measure_prefill_rate(self, result: ProbeResult, context: int) -> Throughput:
        """Returns the rate of prefill, with a first measurement in it if the engine is fast.

        On a large GPU, computing a prompt can beat restoring it, and the first request should already know that. An
        engine that is slow over a short prompt gains from any restore, and is spared the measurement.
        """

        async def prefill_seconds(prompt: Sequence[int]) -> float:
            answer = await self._client.call("/completion", prefill_body(prompt, 0) | {"cache_prompt": False})
            return float(answer["timings"]["prompt_ms"]) / 1000

        rate = MedianThroughput()
        if result.format and await prefill_seconds(result.tokens[:_CUT_LENGTH]) <= _FAST_PREFILL_SECONDS:
            prompt = list(islice(cycle(result.tokens), min(_MEASURED_PREFILL_TOKENS, context - 2)))
            timings = [await prefill_seconds(prompt) for _ in range(2)]  # the first run may compile kernels
            rate.record(len(prompt), min(timings))
        return rate

    async def _test_pages(self, saved: SavedSlot, copy_slot: int) -> ProbeResult:
        """Proves that a prefix that is cut from a saved slot restores, on a model with only full attention."""
        branch = _branch_after(saved.tokens, _CUT_LENGTH) + saved.tokens[:_CUT_LENGTH]
        original = await self._prefill(0, branch)
        await self._restore(copy_slot, saved, _CUT_LENGTH, Chunks())
        _check_same(original, await self._prefill(copy_slot, branch), _CUT_LENGTH)
        return ProbeResult(saved.tokens, saved.format, has_draft=saved.has_draft)

    async def _test_checkpoints(self, saved: SavedSlot, copy_slot: int) -> ProbeResult:
        """Proves that pages and a checkpoint restore, and learns how the in-slot checkpoints behave."""
        tokens = saved.tokens
        longer = tokens + tokens[-_EXTRA_TOKENS:]
        original = await self._prefill(0, longer)
        saved_longer = await self._save(0)
        # A true recurrent state has a fixed size.
        has_unknown_part = saved.format.is_recurrent and saved_longer.state.size != saved.state.size
        result = ProbeResult(
            tokens,
            saved.format,
            state_bytes=saved.state.size,
            has_draft=saved.has_draft,
            is_portable=not has_unknown_part,
        )
        result = await self._test_clearing(result, saved)

        await self._restore(copy_slot, saved, len(tokens), saved.state)
        _check_same(original, await self._prefill(copy_slot, longer), len(tokens))

        if saved.earlier_states and result.is_portable:
            position = max(saved.earlier_states)
            await self._restore(copy_slot, saved, position, saved.earlier_states[position])
            resumed = await self._prefill(copy_slot, longer)
            is_close = abs(resumed.logprob - original.logprob) < _OTHER_BATCH_TOLERANCE
            result = replace(result, saves_checkpoints=resumed.reused == position and is_close)
        return result

    async def _test_clearing(self, result: ProbeResult, saved: SavedSlot) -> ProbeResult:
        """Adds to the result whether llama-server takes in-slot checkpoints, and what makes it drop them.

        Slot 0 must have the checkpoints of `saved`. A restored recurrent state cannot go back by itself, and nor can
        a sliding window that is cut to one cell. So if a branch off such a state reuses any token, it has found an
        in-slot checkpoint.
        """
        tokens = saved.tokens
        cut = _parse_any_attention(_build_file(saved, len(tokens), saved.state), window_cells=1)
        branch = _branch_after(tokens, len(tokens) - 2)

        await self._restore(0, cut, len(tokens), cut.state, clear_checkpoints=False)
        after_restore = await self._prefill(0, branch)
        after_prefill = await self._prefill(0, _branch_after(branch, len(branch) - 1, also_unlike=tokens))
        await self._restore(0, cut, len(tokens), cut.state)
        after_clearing = await self._prefill(0, branch)
        return replace(
            result,
            checkpoints_outlive_restore=after_restore.reused > 0,
            takes_checkpoints=after_prefill.reused > 0,
            checkpoints_leak=after_clearing.reused > 0,
        )

    async def _leaks_without_restoring(self, tokens: list[int]) -> bool:
        """Says whether in-slot checkpoints survive clearing, by a test that needs no save or restore.

        After a first prompt and the clearing, the slot gets a second, longer prompt. A branch then leaves that one
        before its own checkpoints, but after the place of the first prompt's.
        """
        await self._client.call("/completion", prefill_body(tokens, 0) | {"cache_prompt": False})
        await self._client.clear_checkpoints(0, tokens)
        second = _branch_after(tokens, 1) + tokens + tokens
        await self._prefill(0, second)
        shared = PROBE_LENGTH + _EXTRA_TOKENS
        outcome = await self._prefill(0, _branch_after(second, shared))
        # Full attention reuses all that is shared. Any other model may reuse only the clearing prompt's two tokens.
        return outcome.reused not in (0, 1, 2, shared)

    async def _prompt_tokens(self) -> list[int]:
        answer = await self._client.call("/tokenize", {"content": _TEXT, "add_special": True})
        return list(answer["tokens"][:PROBE_LENGTH])

    async def _prefill(self, slot: int, tokens: Sequence[int]) -> _Outcome:
        answer = await self._client.call("/completion", prefill_body(tokens, slot) | {"n_probs": 1})
        likeliest = answer["completion_probabilities"][0]["top_logprobs"][0]
        return _Outcome(answer["timings"]["cache_n"], likeliest["logprob"])

    async def _saved_bytes(self, slot: int) -> Rows:
        """Saves the slot, and returns its file's bytes.

        The file's size is not known yet. If a save fails, a larger guess passes over a folder that was too small.
        """
        for size in _FILE_SIZE_GUESSES:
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
        return _parse_any_attention(await self._saved_bytes(slot))

    async def _restore(
        self, slot: int, saved: SavedSlot, length: int, state: Chunks, *, clear_checkpoints: bool = True
    ) -> None:
        """Restores the first `length` tokens of a saved slot, with `state` as the checkpoint after them."""
        data = _build_file(saved, length, state)
        file = self._staging.for_restoring(len(data))
        try:
            file.buffer[: len(data)] = data
            if clear_checkpoints:
                await self._client.clear_checkpoints(slot, saved.tokens)
            await self._client.erase(slot)
            await self._client.restore(slot, file)
        finally:
            file.remove()


def _build_file(saved: SavedSlot, length: int, state: Chunks) -> Rows:
    """Builds a slot file from the first `length` tokens of a saved slot and a state, as the cache would."""
    writer = SlotWriter(saved.format, saved.tokens[:length], state.size)
    data = np.empty(writer.size, np.uint8)
    writer.write_all(data, saved.rows(slice(length)), state)
    return data


def _check_same(original: _Outcome, restored: _Outcome, shared: int) -> None:
    """Raises `_Mismatch` unless a slot and its restored copy both reused `shared` tokens, and agree on the next.

    They have computed the same batch, so they must agree closely.
    """
    is_close = isclose(original.logprob, restored.logprob, rel_tol=0.02, abs_tol=0.01)
    if not (is_close and original.reused == restored.reused == shared):
        raise _Mismatch


def _parse_any_attention(data: Rows, window_cells: int | None = None) -> SavedSlot:
    """Parses a file with values, or else without: nothing in a file says that its attention is latent (MLA)."""
    try:
        return parse_slot_file(data, window_cells=window_cells)
    except UnknownSlotFile:
        return parse_slot_file(data, has_values=False, window_cells=window_cells)


def _branch_after(tokens: Sequence[int], shared: int, also_unlike: Sequence[int] = ()) -> list[int]:
    """Returns the first `shared` tokens, and then one that neither `tokens` nor `also_unlike` has at that position."""
    taken = {tokens[shared], *also_unlike[shared : shared + 1]}
    return [*tokens[:shared], next(token for token in tokens if token not in taken)]
