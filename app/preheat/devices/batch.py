"""The input of one step: the new tokens of several sequences, and where their KV goes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

from preheat.kv_layout import PAGE_SIZE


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

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


@dataclass(frozen=True)
class Batch:
    """The chunks of one step. Their tokens, laid end to end, are the rows of the step's tensors."""

    chunks: Sequence[SequenceChunk]

    @cached_property
    def tokens(self) -> list[int]:
        return [token for chunk in self.chunks for token in chunk.tokens]

    @cached_property
    def positions(self) -> list[int]:
        """For each row, this is its token's position in its sequence."""
        return [position for chunk in self.chunks for position in range(chunk.start, chunk.end)]

    @cached_property
    def slot_mapping(self) -> list[int]:
        """For each row, this is the slot that takes its KV: page * PAGE_SIZE + the offset in that page."""
        return [
            chunk.page_table[position // PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE
            for chunk in self.chunks
            for position in range(chunk.start, chunk.end)
        ]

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

    @property
    def is_decode(self) -> bool:
        """This is true when every chunk is a single token that wants logits."""
        return len(self.logit_rows) == len(self.tokens)
