"""Records what each of llama-server's slots holds, and hands free slots to waiting requests."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from preheat.backends.llamacpp.http.bodies import AdapterScales
from preheat.backends.llamacpp.slots.checkpoints import InSlotCheckpoints
from preheat.backends.scheduling import TenantTurns
from preheat.cache import Exchange, PurgeToken, WriteOptions
from preheat.identity import Namespace
from preheat.utils.tokens import common_prefix

MEDIA_MARK = 2**31
"""This token marks where a prompt's first image or audio clip is. No model has such a token."""

_MEDIA_PROTECTION_SECONDS = 600  # a conversation with media keeps its slot until it has been idle for so long


@dataclass(frozen=True)
class SlotPrompt:
    """A request's prompt, as the slots and the cache see it."""

    namespace: Namespace
    adapter_scales: AdapterScales
    former_namespace: Namespace | None
    """The namespace in which release 0.1.0 stored this scope's snapshots, if those can still be used."""
    tokens: list[int]
    """The prompt's tokens. From `MEDIA_MARK` on they are stand-ins, which only match a conversation with its slot."""
    text_length: int
    """The number of tokens before the first image or audio clip, which is all of them if there is none."""
    write_options: WriteOptions
    history_length: int
    """The number of tokens that the conversation's next turn is expected to share with this prompt."""
    shared_ends: tuple[int, ...] = ()
    """The lengths of the prefixes that other conversations may share: the system prompt with tools, and breakpoints."""

    @property
    def has_media(self) -> bool:
        return self.text_length < len(self.tokens)

    @property
    def restorable_tokens(self) -> list[int]:
        """The longest prefix that a restore may supply. It has no media, and the last token must run for its logits."""
        return self.tokens[: min(self.text_length, len(self.tokens) - 1)]


@dataclass(eq=False)
class SlotContents:
    """What a slot is believed to hold. A slot gets a new record when it is erased or restored.

    The record guides the choice of slots and saves. What is cached and reported comes from llama-server itself.
    """

    namespace: Namespace
    adapter_scales: AdapterScales
    """All that the slot computes is computed with these, which are the namespace's."""
    tokens: list[int]
    checkpoints: InSlotCheckpoints
    purge_token: PurgeToken
    unknown_tokens: int = 0
    """The number of tokens that follow `tokens`. A chat reply's token ids are not known until the slot is saved."""
    is_length_known: bool = True
    """False during a reply and after a hang-up, since llama-server then goes on generating for a moment."""
    restored_length: int = 0
    """The number of leading tokens that came from a restore, and were not computed in this slot."""
    cached_length: int = 0
    """The number of leading tokens that the cache could give back, at the least."""
    prompt_length: int = 0
    """The length of the last prompt that was sent to the slot."""
    history_length: int = 0
    """The number of tokens that the conversation's next turn is expected to share with the slot."""
    shared_ends: set[int] = field(default_factory=set)
    """Those of the last prompt's `shared_ends` that are worth a checkpoint."""
    branch_points: set[int] = field(default_factory=set)
    """The positions where this conversation was seen to branch from another."""
    is_unsaved: bool = False
    """True if a request has added tokens that are still to be saved."""
    is_discarded: bool = False
    """True if the last request must leave nothing behind."""
    write_options: WriteOptions = WriteOptions()
    """The retention, limit and pins with which the unsaved tokens will be stored."""
    exchange: Exchange | None = None
    """The exchange of the slot's last request, which goes to the cache with the next save."""

    @property
    def length(self) -> int:
        return len(self.tokens) + self.unknown_tokens

    @property
    def shared_positions(self) -> set[int]:
        """The positions from which other conversations are likely to start, and which so deserve a checkpoint."""
        return self.shared_ends | self.branch_points

    @property
    def is_void(self) -> bool:
        """True if the contents were discarded or purged. The slot then serves no one, and is cleared once free."""
        return self.is_discarded or not self.purge_token.is_current

    @property
    def needs_saving(self) -> bool:
        return self.is_unsaved and not self.is_void and bool(self.tokens)

    @property
    def is_exact(self) -> bool:
        """True if `tokens` is precisely what the slot holds."""
        return self.is_length_known and not self.unknown_tokens


class BackgroundWork(Enum):
    """What preheat is doing with a slot that it holds for no request."""

    SAVING = auto()
    CLEARING = auto()


@dataclass(eq=False)
class Slot:
    """One of llama-server's slots. Only its holder may send it anything."""

    number: int
    contents: SlotContents | None = None
    """None if the slot is empty, or holds what no one may use. Such a slot is cleared before its next request."""
    holder: str | BackgroundWork | None = None
    """The tenant whose request has the slot, or the background work that has it, or None if the slot is free."""
    last_used: float = field(default_factory=time.monotonic)
    is_awaited: bool = False
    """True while a request waits for the slot's background save, which should then be brief."""

    @property
    def is_free(self) -> bool:
        return self.holder is None

    @property
    def is_serving(self) -> bool:
        """True while a request holds the slot."""
        return isinstance(self.holder, str)

    @property
    def idle_seconds(self) -> float:
        """The time since a request last released the slot."""
        return time.monotonic() - self.last_used

    def shared_length(self, prompt: SlotPrompt) -> int:
        """Returns how many leading tokens the slot has in common with the prompt. Another namespace shares none."""
        contents = self.contents
        if contents is None or contents.is_void or contents.namespace != prompt.namespace:
            return 0
        return common_prefix(contents.tokens, prompt.tokens)

    def is_continued_by(self, prompt: SlotPrompt) -> bool:
        """Says whether the prompt is the slot's next turn, and so would overwrite no more than the last reply."""
        if self.contents is None:
            return False
        return self.shared_length(prompt) >= max(self.contents.history_length, 1)

    def has_media_to_lose(self, prompt: SlotPrompt) -> bool:
        """Says whether the prompt would overwrite an active conversation's media, which no tier can give back."""
        contents = self.contents
        if contents is None or contents.is_void or self.idle_seconds > _MEDIA_PROTECTION_SECONDS:
            return False
        if MEDIA_MARK not in contents.tokens:
            return False
        # A prompt that shares half of what follows the first medium is taken to be the same conversation.
        halfway = (contents.tokens.index(MEDIA_MARK) + len(contents.tokens)) // 2
        return self.shared_length(prompt) < halfway


@dataclass(eq=False)
class _Waiter:
    """A request that waits for a slot."""

    tenant: str
    choose: Callable[[Sequence[Slot]], Slot]
    granted: asyncio.Future[Slot]


class SlotPool:
    """All the slots of one llama-server, and the queue for them, which is fair between tenants."""

    def __init__(self, count: int) -> None:
        self.all = [Slot(number) for number in range(count)]
        self._waiters: list[_Waiter] = []
        self._turns = TenantTurns()

    @property
    def free(self) -> list[Slot]:
        return [slot for slot in self.all if slot.is_free]

    @property
    def has_waiters(self) -> bool:
        return any(not waiter.granted.done() for waiter in self._waiters)

    @property
    def is_serving(self) -> bool:
        """True while a request holds any slot."""
        return any(slot.is_serving for slot in self.all)

    @property
    def idle_seconds(self) -> float:
        """The time for which no request has held any slot."""
        return 0.0 if self.is_serving else min(slot.idle_seconds for slot in self.all)

    async def acquire(self, tenant: str, choose: Callable[[Sequence[Slot]], Slot]) -> Slot:
        """Waits for the tenant's turn, and returns the slot that `choose` then picks from the free ones."""
        waiter = _Waiter(tenant, choose, asyncio.get_running_loop().create_future())
        self._waiters.append(waiter)
        self._grant_free_slots()
        try:
            return await waiter.granted
        except asyncio.CancelledError:
            if not waiter.granted.cancelled():  # the slot was granted just before the cancellation
                self.release(waiter.granted.result())
            raise

    def release(self, slot: Slot) -> None:
        slot.holder = None
        slot.is_awaited = False
        self._grant_free_slots()

    def _grant_free_slots(self) -> None:
        self._waiters = [waiter for waiter in self._waiters if not waiter.granted.done()]
        while self._waiters and self.free:
            waiter = self._next_waiter()
            self._waiters.remove(waiter)
            slot = waiter.choose(self.free)
            slot.holder = waiter.tenant
            self._turns.record_turn(waiter.tenant)
            waiter.granted.set_result(slot)

    def _next_waiter(self) -> _Waiter:
        """Returns the first waiter of the tenant whose turn it is."""
        slots_held = Counter(slot.holder for slot in self.all if isinstance(slot.holder, str))
        tenant = self._turns.next_tenant((waiter.tenant for waiter in self._waiters), slots_held)
        return next(waiter for waiter in self._waiters if waiter.tenant == tenant)
