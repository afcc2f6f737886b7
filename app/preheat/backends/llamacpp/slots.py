"""What each of llama-server's slots holds, and who gets one next."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from preheat.backends.llamacpp.rewinds import Rewinds
from preheat.cache import PurgeToken, WriteOptions
from preheat.identity import Namespace
from preheat.utils.tokens import common_prefix

MEDIA_MARK = 2**31
"""No model has this token. It stands where a prompt's first medium is."""
UPKEEP = ""
"""No tenant has this name."""

_MEDIA_PATIENCE = 600  # seconds


@dataclass(frozen=True)
class SlotPrompt:
    """A request's prompt, as slots and the cache see it."""

    namespace: Namespace
    former_namespace: Namespace | None
    """The first release kept this scope's snapshots here."""
    tokens: list[int]
    """From the first medium on they are stand-ins, which only match the conversation with its slot."""
    text_length: int
    """So many tokens come before the first medium."""
    write_options: WriteOptions
    history_length: int
    """The conversation's next turn is expected to share so many of the tokens."""
    shared_ends: tuple[int, ...] = ()
    """Other conversations are likely to share these prefixes: the system prompt with the tools, and breakpoints."""

    @property
    def has_media(self) -> bool:
        return self.text_length < len(self.tokens)

    @property
    def text(self) -> list[int]:
        return self.tokens[: self.text_length]

    @property
    def restorable(self) -> list[int]:
        """The last token must be computed, for its logits."""
        return self.tokens[: min(self.text_length, len(self.tokens) - 1)]


@dataclass(eq=False)
class SlotContents:
    """What a slot is believed to hold. It is replaced when the slot is erased or restored.

    It guides the choice of slots and saves. What is cached and reported comes from llama-server itself.
    """

    namespace: Namespace
    tokens: list[int]
    rewinds: Rewinds
    purge_token: PurgeToken
    unnamed: int = 0
    """So many tokens follow `tokens`. llama-server does not name a chat reply's until the slot is saved."""
    is_length_known: bool = True
    """It is False after a hang-up, since llama-server goes on for a moment."""
    restored_length: int = 0
    cached_length: int = 0
    """The cache could give back at least so many of the tokens."""
    prompt_length: int = 0
    history_length: int = 0
    shared_ends: set[int] = field(default_factory=set)
    branch_points: set[int] = field(default_factory=set)
    unsaved: bool = False
    is_discarded: bool = False
    """It is set if its last request must leave nothing behind."""
    write_options: WriteOptions = WriteOptions()
    """These apply to what is unsaved."""

    @property
    def length(self) -> int:
        return len(self.tokens) + self.unnamed

    @property
    def is_void(self) -> bool:
        """Such a slot serves no one, and is cleared as soon as it is free."""
        return self.is_discarded or not self.purge_token.is_current

    @property
    def needs_saving(self) -> bool:
        return self.unsaved and not self.is_void and bool(self.tokens)

    @property
    def is_exact(self) -> bool:
        return self.is_length_known and not self.unnamed


@dataclass(eq=False)
class Slot:
    number: int
    contents: SlotContents | None = None
    """It is None if the slot is empty, or holds what no one may use. It is cleared before its next request."""
    holder: str | None = None
    """This is the tenant whose request has the slot, or `UPKEEP`."""
    used: float = field(default_factory=time.monotonic)
    is_awaited: bool = False
    """It is set when a request is waiting for the slot's background save, which should then be brief."""

    def shares(self, prompt: SlotPrompt) -> int:
        contents = self.contents
        if contents is None or contents.is_void or contents.namespace != prompt.namespace:
            return 0
        return common_prefix(contents.tokens, prompt.tokens)

    def is_continued_by(self, prompt: SlotPrompt) -> bool:
        """Says whether taking it would cost its conversation no more than the last reply."""
        return bool(self.contents and self.shares(prompt) >= max(self.contents.history_length, 1))

    def has_media_to_lose(self, prompt: SlotPrompt) -> bool:
        """Says whether the prompt would overwrite a living conversation's media, which no tier can give back."""
        contents = self.contents
        if not contents or contents.is_void or time.monotonic() - self.used > _MEDIA_PATIENCE:
            return False
        if MEDIA_MARK not in contents.tokens:
            return False
        return self.shares(prompt) < (contents.tokens.index(MEDIA_MARK) + len(contents.tokens)) // 2


@dataclass(eq=False)
class _Waiter:
    tenant: str
    choose: Callable[[Sequence[Slot]], Slot]
    granted: asyncio.Future[Slot]


class Slots:
    def __init__(self, count: int) -> None:
        self.all = [Slot(number) for number in range(count)]
        self._waiters: list[_Waiter] = []
        self._served: dict[str, float] = {}

    @property
    def has_waiters(self) -> bool:
        return any(not waiter.granted.done() for waiter in self._waiters)

    @property
    def is_serving(self) -> bool:
        return any(slot.holder not in (None, UPKEEP) for slot in self.all)

    @property
    def quiet_seconds(self) -> float:
        """No request has had any slot for so long."""
        return 0.0 if self.is_serving else time.monotonic() - max(slot.used for slot in self.all)

    async def acquire(self, tenant: str, choose: Callable[[Sequence[Slot]], Slot]) -> Slot:
        """Tenants take turns, the one with the fewest slots first. `choose` picks among the free ones."""
        waiter = _Waiter(tenant, choose, asyncio.get_running_loop().create_future())
        self._waiters.append(waiter)
        self._grant()
        try:
            return await waiter.granted
        except asyncio.CancelledError:
            if not waiter.granted.cancelled():
                self.release(waiter.granted.result())
            raise

    def release(self, slot: Slot) -> None:
        slot.holder, slot.is_awaited = None, False
        self._grant()

    def _grant(self) -> None:
        self._waiters = [waiter for waiter in self._waiters if not waiter.granted.done()]
        while self._waiters and (free := [slot for slot in self.all if slot.holder is None]):
            held = Counter(slot.holder for slot in self.all)
            waiter = min(self._waiters, key=lambda each: (held[each.tenant], self._served.get(each.tenant, 0)))
            self._waiters.remove(waiter)
            slot = waiter.choose(free)
            slot.holder, self._served[waiter.tenant] = waiter.tenant, time.monotonic()
            waiter.granted.set_result(slot)
