"""A `TrackedRequest` is the client's record of one of vLLM's requests, and knows what of it preheat still lacks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from . import protocol
from .layout import Chunk, ChunkLayout


class ScheduledRequest(Protocol):
    """This is what the client needs of one of vLLM's requests, and of its chunks in the region."""

    id: str
    prompt_length: int
    named_length: int | None
    uncached_reason: str | None
    may_load: bool

    @property
    def tokens(self) -> Sequence[int]:
        """Returns the prompt, and the reply so far."""

    @property
    def junction(self) -> int:
        """Returns the position at which vLLM keeps a checkpoint because another prompt branches off, or else 0."""

    def is_in_region(self, chunk: Chunk) -> bool: ...

    def pin(self, chunks: Sequence[Chunk]) -> tuple[int, list[int]]:
        """Keeps chunks in the region until the end of a new job, and returns that job and their slots."""

    def reserve(self, chunks: Sequence[Chunk], earlier: Sequence[Chunk]) -> bool:
        """Has vLLM find slots for those chunks that the region lacks. Returns whether a call of `load` will follow.

        None of the `earlier` chunks makes way for them, since they would be of no use without those.
        """


class Unstored(NamedTuple):
    """The region has these spans and checkpoints, and preheat does not."""

    end: int
    """The spans reach up to this position."""
    checkpoints: list[int]
    chunks: list[Chunk]


@dataclass
class TrackedRequest:
    """The client keeps this from a request's arrival until all its chunks have been sent."""

    scheduled: ScheduledRequest
    stub: protocol.TicketStub
    sent_tokens: int = 0
    """preheat has been told so many tokens. It is 0 until the request has been opened."""
    held: int = 0
    """preheat was told that vLLM's own caches have so many tokens, and loads only what follows them."""
    on_device: int = 0
    """The GPU had so many tokens at the last look-up, and the region had the next `from_region`."""
    from_region: int = 0
    waits_until: float = 0
    offer: protocol.Offer | None = None
    length_to_load: int = 0
    """This is the offer that has yet to be taken up."""
    reserved_length: int = 0
    stored_length: int = 0
    stored_checkpoints: set[int] = field(default_factory=set)
    cached: int = 0
    finished_at: float = math.inf

    @property
    def has_reply(self) -> bool:
        return len(self.scheduled.tokens) > self.scheduled.prompt_length

    @property
    def is_finished(self) -> bool:
        return self.finished_at < math.inf

    def take_reply(self) -> str:
        """Returns the tokens that preheat has not been told yet, encoded for a message."""
        tokens = self.scheduled.tokens[self.sent_tokens :]
        self.sent_tokens += len(tokens)
        return protocol.encode_tokens(tokens)

    def unstored(self, layout: ChunkLayout, store_limit: int) -> Unstored:
        """Finds the spans that follow on from what preheat has, and the checkpoints that those lead to."""
        scheduled = self.scheduled
        limit = min(store_limit, len(scheduled.tokens))
        end = self.stored_length
        chunks: list[Chunk] = []
        while end + layout.span_tokens <= limit:
            span = layout.span_chunks(end + layout.span_tokens)
            if not all(map(scheduled.is_in_region, span)):
                break
            chunks += span
            end += layout.span_tokens

        checkpoints = []
        for position in self._likely_checkpoints(layout):
            if position <= limit and layout.span_start(position) <= end:
                checkpoint = layout.checkpoint_chunks(position)
                if all(map(scheduled.is_in_region, checkpoint)):
                    chunks += checkpoint
                    checkpoints.append(position)
        return Unstored(end, checkpoints, list(dict.fromkeys(chunks)))  # The windows of two checkpoints may overlap.

    def _likely_checkpoints(self, layout: ChunkLayout) -> list[int]:
        """Returns the positions at which vLLM may have kept a checkpoint that preheat lacks."""
        if not layout.has_checkpoints:
            return []
        scheduled = self.scheduled
        junction = layout.span_start(scheduled.junction)
        lengths = [self.cached, junction, scheduled.prompt_length - 1, scheduled.prompt_length]
        if self.is_finished:
            lengths.append(len(scheduled.tokens) - 1)
        return sorted(set(map(layout.hit_position, lengths)) - self.stored_checkpoints - {0})
