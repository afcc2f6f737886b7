"""These are the messages between vLLM's scheduler and preheat. Each is one line of JSON on a Unix socket.

    vLLM                                      preheat
    the region's descriptors, Greeting   ──>
    Opened                               ──>  looks the prompt up
                                         <──  Offer
    Load, with empty slots               ──>  fills the slots
                                         <──  Loaded
    Admitted, Prefilled                  ──>
    Store, with pinned slots             ──>  copies the slots
                                         <──  Stored
    Closed                               ──>

preheat may touch a job's slots until it has answered the job, or has closed the socket, and never after that.
"""

import base64
import json
from array import array
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from .layout import Chunk, ChunkLayout, Group

PARAMS_KEY = "preheat"
"""A request's `kv_transfer_params` have the fields of its `TicketStub` under this key."""

MAX_SEGMENTS = 64
"""vLLM keeps its region in at most so many files."""

Placements = Sequence[tuple[int, int, int]]
"""Each has a chunk's group, its end, and its slot."""


class TicketStub(NamedTuple):
    """This is the part of a ticket that travels through vLLM's API with the request."""

    ticket: str
    round_trip_tokens: int
    """vLLM computes so many tokens in the time of the smallest load. A prompt that lacks no more waits for no offer."""


class Greeting(NamedTuple):
    version: str
    dtype: str
    settings: str
    """This spells out whatever else in vLLM's configuration decides the bytes of a chunk."""
    context: int
    groups: Sequence[Group]
    slot_bytes: int
    hit_tokens: int

    @property
    def layout(self) -> ChunkLayout:
        return ChunkLayout(tuple(Group(*group) for group in self.groups), self.slot_bytes, self.hit_tokens)


class Opened(NamedTuple):
    """A request has come to its first look-up."""

    request: str
    ticket: str
    tokens: str
    named_length: int | None
    """Only so many leading tokens name their KV. It is None if all do."""
    uncached_reason: str | None
    """This says why the other tokens do not."""
    held: int
    """vLLM's own caches have so many tokens."""
    is_waiting: bool
    """The request waits for the offer, and would load what it names."""


class Offer(NamedTuple):
    request: str
    length: int = 0
    """It pays to load the prompt up to this position. It is 0 if nothing does."""
    load_seconds: float = 0
    """vLLM is to give the load up after this long."""
    store_limit: int = 0
    """Nothing after this position is to be stored."""
    stored_length: int = 0
    """No tier lacks any span before this position."""
    stored_checkpoints: Sequence[int] = ()
    """Nor does any lack the checkpoints at these."""
    junction: int = 0
    """A cached prompt branches off after this position, so vLLM is to keep a checkpoint here."""


class Load(NamedTuple):
    """This asks for those of the offered chunks that the region lacks."""

    job: int
    request: str
    placements: Placements


class Loaded(NamedTuple):
    job: int
    is_whole: bool
    length: int = 0
    """Of a load that is not whole, only the spans before this position have arrived."""
    next_length: int = 0
    """This is a new offer, in the place of one that turned out to be lost."""


class Admitted(NamedTuple):
    """vLLM has begun to compute the prompt."""

    request: str
    cached: int
    from_region: int
    """So many of the cached tokens came from the region, and the rest were on the GPU."""


class Prefilled(NamedTuple):
    """vLLM has computed the rest of the prompt, and no other prompt meanwhile."""

    request: str
    start: int
    """It began at this position."""
    seconds: float


class Store(NamedTuple):
    """This hands over the spans that end after `start` and up to `end`, and the checkpoints at these positions."""

    job: int
    request: str
    reply: str
    """These are the tokens that have been generated since the last message."""
    start: int
    end: int
    checkpoints: Sequence[int]
    placements: Placements


class Stored(NamedTuple):
    job: int


class Closed(NamedTuple):
    """The request has ended, and all of its stores have been sent."""

    request: str
    reply: str
    junction: int
    """Another prompt was seen to branch off at this position, or it is 0."""


Message = Greeting | Opened | Offer | Load | Loaded | Admitted | Prefilled | Store | Stored | Closed

_KINDS = {kind.__name__: kind for kind in Message.__args__}


def encode(message: Message) -> bytes:
    return json.dumps([type(message).__name__, *message], separators=(",", ":")).encode() + b"\n"


def decode(line: bytes | bytearray) -> Message:
    kind, *fields = json.loads(line)
    message: Message = _KINDS[kind](*fields)
    return message


def encode_tokens(tokens: Iterable[int]) -> str:
    """Returns tokens as base64, which is many times faster to write and to read than a list of numbers."""
    return base64.b64encode(array("I", tokens)).decode()


def decode_tokens(text: str) -> "array[int]":
    return array("I", base64.b64decode(text))


def place(chunks: Iterable[Chunk], slots: Iterable[int]) -> Placements:
    return [(*chunk, slot) for chunk, slot in zip(chunks, slots, strict=True)]


def slots_by_chunk(placements: Placements) -> dict[Chunk, int]:
    return {Chunk(group, end): slot for group, end, slot in placements}
