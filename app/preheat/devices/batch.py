"""The input of one step, which is the new tokens of several sequences and where their KV goes, and its output."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, chain, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from preheat.kv_layout import PAGE_SIZE, pages_for

Floats = NDArray[np.float32]
TokenSet = NDArray[np.bool_]
"""A set has an entry for each token of the vocabulary, and perhaps more."""


class SamplingStep(NamedTuple):
    """Everything that decides one token, given its logits. The host and a device choose the same token from it."""

    vocabulary: int
    """Only this many logits count. A model's may be padded beyond its tokenizer's."""
    temperature: float = 0.0
    """A temperature of 0 takes the likeliest token."""
    top_k: int = 0
    """A top-k of 0 keeps all tokens."""
    top_p: float = 1.0
    min_p: float = 0.0
    bias: Mapping[int, float] = {}
    """These amounts are added to the logits of their tokens."""
    uniform: float = 0.0
    """This random number, from 0 to below 1, says how far through the tokens' summed weights the chosen one lies."""
    repetition_penalty: float = 1.0
    seen: TokenSet | None = None
    """The repetition penalty applies to these tokens."""
    allowed: Callable[[], TokenSet] | None = None
    """It returns the only tokens that may come next. That is slow, so a device calls it once it has work queued."""
    top_logprobs: int | None = None
    """If set, the token comes with its logprob, and with those of so many of the likeliest tokens."""

    @property
    def is_plain(self) -> bool:
        """This is true if the step has no set of tokens and wants no logprobs."""
        return self.seen is None and self.allowed is None and self.top_logprobs is None


class ScoredToken(NamedTuple):
    """A token with the model's own logprobs, from before any bias, penalty, constraint or temperature."""

    token: int
    logprob: float
    top: Sequence[tuple[int, float]]
    """These are the likeliest tokens with their logprobs, in descending order."""


def log_softmax(logits: Floats) -> Floats:
    """Returns the logprob of each token, from one row of logits."""
    shifted = logits - logits.max()
    logprobs: Floats = shifted - np.log(np.exp(shifted).sum())
    return logprobs


def score_token(logits: Floats, token: int, top_count: int) -> ScoredToken:
    """Returns a token with its logprob, and with those of the `top_count` likeliest tokens."""
    logprobs = log_softmax(logits)
    top_tokens = np.argpartition(-logprobs, top_count)[:top_count]
    top_tokens = top_tokens[np.argsort(-logprobs[top_tokens])]
    top = list(zip(top_tokens.tolist(), logprobs[top_tokens].tolist(), strict=True))
    return ScoredToken(token, float(logprobs[token]), top)


ChunkResult = Floats | int | ScoredToken
"""A step gives a chunk its logits, or its next token if the device has sampled that."""


def pending_token(logit_row: int) -> int:
    """Returns the placeholder for the token that the step before, which is still under way, samples in this logit row.

    Only a launcher that `runs_ahead` takes such tokens.
    """
    return -1 - logit_row


class SequenceChunk(NamedTuple):
    """One sequence's new tokens: a chunk of its prompt in prefill, or a single token in decode."""

    tokens: Sequence[int]
    start: int
    """This is the position of the first new token. The KV of all tokens before it is in the pages already."""
    page_table: Sequence[int]
    wants_logits: bool
    """If set, the step gives the logits that follow the last new token."""
    sampling: SamplingStep | None = None
    """If set, the device may sample the next token itself, and give that in place of the logits."""
    state_index: int = 0
    """The store keeps the sequence's recurrent state, as it is at `start`, under this index."""
    wants_hidden_state: bool = True
    """Unless this is set for some chunk, a device may leave the last hidden states out of the output."""
    window_table: Sequence[int] = ()
    """This is the page table in the store's `windows`. Pages that lie wholly before the window are `NULL_PAGE`."""
    is_scored: bool = False
    """If set, the prompt's own tokens are to be scored, which takes the last hidden state of every row."""

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


@dataclass(frozen=True)
class Batch:
    """The chunks of one step. Their tokens, laid end to end, are the rows of the step's tensors."""

    chunks: Sequence[SequenceChunk]

    @cached_property
    def tokens(self) -> list[int]:
        return list(chain.from_iterable(chunk.tokens for chunk in self.chunks))

    @cached_property
    def positions(self) -> list[int]:
        """For each row, this is its token's position in its sequence."""
        return list(chain.from_iterable(range(chunk.start, chunk.end) for chunk in self.chunks))

    @cached_property
    def slot_mapping(self) -> list[int]:
        """For each row, this is the slot that takes its KV: page * PAGE_SIZE + the offset in that page."""
        slots: list[int] = []
        for chunk in self.chunks:
            chunk_slots: list[int] = []
            for page in chunk.page_table[chunk.start // PAGE_SIZE : pages_for(chunk.end)]:
                chunk_slots += range(page * PAGE_SIZE, (page + 1) * PAGE_SIZE)
            offset = chunk.start % PAGE_SIZE
            slots += chunk_slots[offset : offset + len(chunk.tokens)]
        return slots

    @cached_property
    def convolution_records(self) -> list[int]:
        """Each row has three numbers here: its sequence's state index, and its chunk's rows before and after it."""
        records: list[int] = []
        for chunk in self.chunks:
            last = len(chunk.tokens) - 1
            for rows_before in range(last + 1):
                records += (chunk.state_index, rows_before, last - rows_before)
        return records

    @cached_property
    def chunk_rows(self) -> list[range]:
        """For each chunk, these are the rows of its tokens."""
        offsets = accumulate([len(chunk.tokens) for chunk in self.chunks], initial=0)
        return [range(start, stop) for start, stop in pairwise(offsets)]

    @cached_property
    def logit_rows(self) -> list[int]:
        """These are the last rows of the chunks that want logits."""
        return [rows[-1] for rows, chunk in zip(self.chunk_rows, self.chunks, strict=True) if chunk.wants_logits]

    @cached_property
    def sampling_steps(self) -> list[SamplingStep]:
        """There is one for each logit row, or none at all if any sequence needs its logits on the host."""
        steps = [chunk.sampling for chunk in self.chunks if chunk.wants_logits and chunk.sampling]
        return steps if len(steps) == len(self.logit_rows) else []

    @cached_property
    def in_windows(self) -> "Batch":
        """This is the batch as the store's `windows` see it. They sample nothing."""
        return Batch([chunk._replace(page_table=chunk.window_table, sampling=None) for chunk in self.chunks])

    @property
    def is_scored(self) -> bool:
        return any(chunk.is_scored for chunk in self.chunks)

    @property
    def is_decode(self) -> bool:
        """This is true when every chunk is a single token that wants logits."""
        return len(self.logit_rows) == len(self.tokens)


class ModelOutput(NamedTuple):
    """The output of a step, with an entry for every chunk that wanted logits, in the batch's order."""

    last_hidden_states: Sequence[Floats]
    results: Sequence[ChunkResult]
    all_hidden_states: Floats | None = None
    """A batch that `is_scored` has the last hidden state of each of its rows here."""


class PendingOutput(NamedTuple):
    """A step that has been submitted."""

    result: Callable[[], ModelOutput]
    """Calling it waits until the step's KV is in its pages, and returns the output. Call it once."""
