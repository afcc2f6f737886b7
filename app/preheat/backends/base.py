"""The one interface that every kind of backend has."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Collection, Mapping
from typing import Literal

from preheat.cache import Cache
from preheat.chat import RawRequest
from preheat.config import ModelSettings
from preheat.events import Event, Explanation
from preheat.identity import CacheScope, ModelIdentity

Isolation = Literal["enforced", "delegated", "absent"]
POOLING = ("embeddings", "rerank")
TRANSCRIPTIONS = "audio/transcriptions"


class Backend(ABC):
    """Answers for one configured source. The event loop owns it."""

    kind: str
    routes: Collection[str] = ("chat/completions", "completions", "responses")
    """Those under /v1 that it answers."""
    device: str | None = None
    context: int | None = None
    """The most tokens of prompt and reply together."""
    identity: ModelIdentity | None = None
    """Of the state that it keeps in the cache, if it keeps any."""
    cache: Cache
    """It is set by `attach`, before the first request."""
    follows_purge_marks = False
    """Whether its requests depend on the marks of purges, which must then outlive a restart even with no disk tier."""

    @property
    def isolation(self) -> Isolation:
        """Who keeps tenants' caches apart: preheat, the engine at preheat's request, or no one."""
        return "enforced"

    @property
    def names(self) -> list[str] | None:
        """The models that it offers, if they are not simply its configured name."""
        return None

    @property
    def details(self) -> Mapping[str, object]:
        """What the operator's figures show besides the above."""
        return {}

    @property
    @abstractmethod
    def fault(self) -> str | None:
        """Why it cannot answer, if it cannot."""

    @property
    @abstractmethod
    def summary(self) -> str:
        """A line for the start-up banner."""

    @abstractmethod
    def answer(self, call: RawRequest, scope: CacheScope) -> AsyncGenerator[Event, None]:
        """The answer's events, or a `RequestError`. Closing the generator stops the work."""

    @abstractmethod
    async def explain(self, call: RawRequest, scope: CacheScope) -> Explanation:
        """What of the call would hit, and why the rest would not. It computes and changes nothing."""

    def knows_response(self, tenant: str, response_id: str) -> bool:
        return False

    async def start(self) -> None:  # noqa: B027
        """Whatever part of start-up needs the event loop."""

    def attach(self, cache: Cache) -> None:
        """Takes the cache, which is opened after `start`, when every model has its identity and its memory."""
        self.cache = cache

    async def forget(self, tenant: str | None) -> None:  # noqa: B027
        """A tenant's cache, or all, is being purged. Drop what the backend itself holds of it."""

    async def purge_elsewhere(self, tenant: str | None) -> None:  # noqa: B027
        """Pass a purge on to the servers behind it, where they take one."""

    def reload(self, model: ModelSettings) -> None:  # noqa: B027
        """Take up changed keys."""

    @abstractmethod
    async def close(self) -> None:
        """Fail the requests that are left, save what is unsaved, and stop. It may be called again."""
