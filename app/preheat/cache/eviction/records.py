"""A `ReuseRecord` is what the eviction policy knows of a run of pages, since the last request that used them."""

from dataclasses import dataclass, field
from enum import IntEnum, auto

from preheat.cache.eviction.exchanges import Ending, Exchange


class ReuseClass(IntEnum):
    """The policy measures, for each of these classes, how soon its pages are used again."""

    NEVER_REUSED = 0
    REUSED_ONCE = auto()
    REUSED_A_FEW_TIMES = auto()
    """The pages, or the conversation that they continue, were reused 2 or 3 times."""
    REUSED_OFTEN = auto()
    AFTER_TOOL_CALL = auto()
    AFTER_END_OF_TURN = auto()
    PARTIAL_PAGE = auto()
    """The page is new and partial, so a conversation's next turn replaces it."""
    DROPPED = auto()
    """The conversation went on without these pages, as it does when a template drops a reply's reasoning."""
    BRANCHED_FROM = auto()
    """Another prompt branched off before these pages. It may be an edit, a summary, or another conversation."""


_CLASSES_BY_COUNT = (
    ReuseClass.NEVER_REUSED,
    ReuseClass.REUSED_ONCE,
    ReuseClass.REUSED_A_FEW_TIMES,
    ReuseClass.REUSED_A_FEW_TIMES,
    ReuseClass.REUSED_OFTEN,
)
_CLASS_BY_ENDING = {Ending.TOOL_CALL: ReuseClass.AFTER_TOOL_CALL, Ending.END_OF_TURN: ReuseClass.AFTER_END_OF_TURN}


@dataclass(eq=False, slots=True)
class ReuseRecord:
    """A record says that one request used a run of pages, and when later requests came back to them."""

    tenant: str
    arrived: float
    time: float
    """The request arrived at `arrived`, and left the pages to the cache at this time."""
    num_pages: int
    new_pages: int = 0
    """The last so many of the pages were first used by this request, or by one that ran beside it."""
    reuse_count: int = 0
    """The pages, or the conversation that they continue, had been reused this many times by then."""
    pace: float | None = None
    """This is a moving average of the logarithms of the gaps between those uses, in seconds."""
    is_partial_page: bool = False
    is_shared: bool = False
    """This is True once several conversations were seen to use the pages, as they do a system prompt."""
    ends_request: bool = False
    """This is True if the request's last whole page is in the run."""
    exchange: Exchange | None = None
    """Shared pages have none, since no one reply tells when they will be used again."""
    returns: list[tuple[float, int]] = field(default_factory=list)
    """Each later request that reused some of the pages adds a pair: after how many seconds, and how many pages."""
    left_behind_as: ReuseClass | None = None
    """If the first of those requests used only some of the pages, the rest have been in this class since."""

    @property
    def ending(self) -> Ending | None:
        return self.exchange.ending if self.exchange else None

    @property
    def first_class(self) -> ReuseClass:
        """Returns the class that the pages are in until a request comes back to any of them."""
        if self.is_partial_page:
            return ReuseClass.PARTIAL_PAGE
        if (ending := self.ending) in _CLASS_BY_ENDING:
            return _CLASS_BY_ENDING[ending]
        return _CLASSES_BY_COUNT[min(self.reuse_count, len(_CLASSES_BY_COUNT) - 1)]
