"""The values that an upstream is given. They carry what it must know of an API, so that it names none itself."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from preheat.chat import Conversation, GenerationRequest
from preheat.config.settings import UpstreamKind
from preheat.events import UpstreamUsage

DumpJson = Callable[[Any], str]


class PromptPart(NamedTuple):
    """One piece of a relayed prompt, such as a tool or a message's text."""

    place: str
    """Its JSON path in the request's body."""
    role: str
    text: str
    is_text: bool = True
    """False if `text` is JSON that preheat wrote of a structured value."""
    offset: int = 0
    """The text starts at this character of the field."""


class UsageReader(ABC):
    """Reads along with a relayed answer, to learn its usage, its id, and whether it is complete."""

    def __init__(self, choices: int) -> None:
        self.usage = UpstreamUsage(None, None)
        self.response_id: str | None = None
        """It is set if the upstream has stored the answer, so that later requests can refer to it."""
        self.has_ended = False
        """Whether the last event has come. Clients hang up at it, and do not wait for the upstream to."""
        self.has_failed = False
        """Whether the upstream has reported an error in place of an answer's end."""
        self._unfinished_choices = choices

    @property
    def is_complete(self) -> bool:
        """Whether every choice has its finish reason, or the upstream has itself reported an error."""
        return self._unfinished_choices <= 0

    @abstractmethod
    def read_event(self, event: bytes) -> None:
        """Takes one server-sent event of a streamed answer."""

    @abstractmethod
    def read_body(self, content: bytes) -> None:
        """Takes the body of an answer that is not streamed."""


@dataclass(frozen=True)
class RelayRules:
    """How the requests of one API are passed on to an upstream."""

    usage_reader: type[UsageReader]
    prompt_parts: Callable[[Mapping[str, Any], DumpJson], Iterator[PromptPart]] | None = None
    """Yields a body's prompt, by which it is routed and explained. It is None if no upstream caches the prompt."""
    takes_salt: bool = False
    """Whether the body is given the namespace's salt, for the kinds of upstream that have a field for one."""
    check_isolation: Callable[[Mapping[str, Any]], None] = lambda fields: None
    """Raises a `RequestError` for a field of this API that could reach another tenant's state in the upstream."""
    kinds_without_hit_counts: tuple[UpstreamKind, ...] = ()
    """These kinds of upstream report 0 cached tokens on this API, whatever they had cached."""
    is_follow_up: bool = False
    """Whether requests only ask about an earlier response. They have no body, and its usage is not counted again."""


@dataclass(frozen=True)
class RawRequest:
    """A request as the client sent it."""

    method: str
    path: str
    """The path under /v1/, with the query string if that is to be passed on."""
    fields: Mapping[str, Any]
    headers: Mapping[str, str]
    rules: RelayRules
    choices: int = 1
    response_id: str | None = None
    """The id of the stored response that it continues, or asks about."""
    is_large: bool = False
    """Whether the body is so large that even one pass over it would hold up the event loop."""
    conversation: Conversation | None = None
    """The parsed prompt. It is given only to an upstream that routes by tokens, and only if it can be parsed."""
    parsed: GenerationRequest | None = None
    """It is given only to a backend that keeps its server's state. It has no prompts until those have been read."""
    read_prompts: Callable[[], Awaitable[GenerationRequest]] | None = None
    """This returns `parsed` with its prompts, if preheat can read those. That can wait until the request is sent."""

    async def with_prompts(self) -> "RawRequest":
        """Returns the request with all of it parsed that can be."""
        return replace(self, parsed=await self.read_prompts(), read_prompts=None) if self.read_prompts else self
