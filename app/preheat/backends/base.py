"""The one interface that every kind of backend has."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator

from preheat.cache.identity import ModelIdentity, Scope
from preheat.chat import ChatRequest, Event


class Backend(ABC):
    """Answers for one model."""

    kind: str
    device: str
    identity: ModelIdentity | None = None
    """Of the state that it keeps in the cache, if it keeps any."""
    context: int
    """The most tokens of prompt and reply together."""

    @property
    @abstractmethod
    def fault(self) -> str | None:
        """Why it cannot answer, if it cannot."""

    @property
    @abstractmethod
    def summary(self) -> str:
        """A line for the start-up banner."""

    @abstractmethod
    def chat(self, request: ChatRequest, scope: Scope) -> AsyncGenerator[Event, None]:
        """The answer's events, or a `RequestError`. Closing the generator stops the work."""

    @abstractmethod
    def close(self) -> None:
        """Fail the requests that are left, and stop. It may block, and may be called again."""
