"""The interfaces of backends. Every backend is a `Backend`, and answers in one of three ways:

GeneratingBackend.generate   a parsed request -> events, which the API's translator writes out
PoolingBackend.pool          a parsed request -> embeddings or scores
RelayingBackend.relay        a request as it came -> another server's answer as it came
"""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Collection, Mapping
from dataclasses import dataclass, replace
from enum import Enum
from typing import Literal

from preheat.backends.relay import RawRequest
from preheat.cache import Cache
from preheat.chat import GenerationRequest, OutputConstraint
from preheat.config import ModelSettings
from preheat.config.settings import UpstreamKind
from preheat.events import Accepted, ChatEvent, Explanation, Pooled, RelayEvent, Started
from preheat.identity import STATE_MARK, CacheScope, ModelIdentity

Isolation = Literal["enforced", "delegated", "absent"]
Task = Literal["text", "embeddings", "rerank", "transcription"]


class StoredState(Enum):
    """The form in which an engine's state lies in the tiers.

    State that cannot be cut is stored in pages whose tokens are labels. Each value is what those labels start with.
    """

    PAGES = None
    """Attention KV alone, which needs no labels."""
    PAGES_AND_CHECKPOINTS = STATE_MARK
    WHOLE_SLOTS = b""
    """One opaque blob for each prompt, as earlier releases stored llama-server's slots."""


@dataclass(frozen=True)
class Capabilities:
    """What the rest of the server needs to know of a backend to give it requests."""

    tasks: tuple[Task, ...] = ("text",)
    """It answers on the routes of every API that has one of these tasks."""
    media: Collection[str] = ()
    """The types of content part, besides text, that the model reads."""
    applies_adapters: bool = False
    """Whether a request may choose LoRA adapters. For a backend that relays, its servers' kind decides instead."""
    answers_repeats: bool = False
    """Whether a prompt that is cached to its end leaves no token to compute."""
    scores_prompts: bool = False
    """Whether it can give the logprobs of a prompt's own tokens."""
    stored_state: StoredState = StoredState.PAGES
    routes_by_tokens: bool = False
    """Whether it chooses a replica by a prompt's tokens, and so needs `RawRequest.conversation`."""
    relayed_routes: Collection[str] | None = None
    """If it relays only some of the APIs that can be relayed, these are their routes. The others are bridged."""
    keeps_relayed_state: bool = False
    """Whether it keeps in the cache what its server computes, and so needs `RawRequest.parsed`."""
    follows_purge_marks: bool = False
    """Whether its requests depend on the marks of purges, which must then outlive a restart even with no disk tier."""


class Backend(ABC):
    """Serves one configured source. Its methods run on the event loop."""

    kind: str
    capabilities = Capabilities()
    """They may change in `start` and `attach`, and when an engine is restarted."""
    device: str | None = None
    context: int | None = None
    """The most tokens of prompt and reply together."""
    identity: ModelIdentity | None = None
    """Identifies the state that it keeps in the cache, if it keeps any."""
    cache: Cache
    """It is set by `attach`, before the first request."""

    @property
    def isolation(self) -> Isolation:
        """Says who keeps tenants' caches apart: preheat, the engine at preheat's request, or no one."""
        return "enforced"

    @property
    def names(self) -> list[str] | None:
        """Lists the models that it offers, if they are not simply its configured name."""
        return None

    @property
    def details(self) -> Mapping[str, object]:
        """Gives the further figures that /cache/stats shows the operator for this backend."""
        return {}

    @property
    @abstractmethod
    def unavailable_reason(self) -> str | None:
        """Says why it cannot answer now, or is None if it can."""

    @property
    @abstractmethod
    def summary(self) -> str:
        """Describes it in one line, for the start-up banner."""

    def unenforced_keywords(self, constraint: OutputConstraint) -> list[str]:
        """Returns the place of each keyword of the fitted schemas that this engine's grammars lack. It may block."""
        return []

    async def start(self) -> None:  # noqa: B027
        """Does the part of start-up that needs the event loop."""

    def attach(self, cache: Cache) -> None:
        """Takes the cache, which is opened after `start`, when every model has its identity and its memory."""
        self.cache = cache

    async def forget(self, tenant: str | None) -> None:  # noqa: B027
        """Drops what the backend itself holds of a tenant's prompts, or of all tenants', during a purge."""

    async def purge_elsewhere(self, tenant: str | None) -> None:  # noqa: B027
        """Passes a purge on to the servers behind it, where they take one."""

    def reload(self, model: ModelSettings) -> None:  # noqa: B027
        """Takes up changed keys."""

    def begin_drain(self) -> None:  # noqa: B027
        """Notes that the server takes no more requests, and will close the backend once the rest have finished."""

    @abstractmethod
    async def close(self) -> None:
        """Fails the requests that are left, saves what is unsaved, and stops. It may be called again."""


class GeneratingBackend(Backend):
    """Runs a model that generates tokens.

    `may_block` says that the prompt is short and the server idle. The backend may then tokenize on the event loop,
    which is quicker than a trip to a thread.
    """

    @abstractmethod
    def generate(
        self, request: GenerationRequest, scope: CacheScope, may_block: bool
    ) -> AsyncGenerator[Accepted | ChatEvent, None]:
        """Yields the answer's events, or raises a `RequestError`. Closing the generator stops the work."""

    async def count_tokens(self, request: GenerationRequest, scope: CacheScope, may_block: bool) -> int:
        """Returns the length of the request's prompt. This way of finding it computes the prompt, and caches it."""
        events = [event async for event in self.generate(replace(request, max_tokens=0), scope, may_block)]
        return next(event.usage.tokens for event in events if isinstance(event, Started))

    @abstractmethod
    async def explain(self, request: GenerationRequest, scope: CacheScope, may_block: bool) -> Explanation:
        """Says how much of the prompt would hit, and why the rest would not. It computes and changes nothing."""


class PoolingBackend(Backend):
    """Runs an embedding or reranking model, which keeps nothing in the cache."""

    @abstractmethod
    async def pool(self, request: GenerationRequest, scope: CacheScope) -> Pooled:
        """Returns an embedding or a score for each of the request's prompts."""


class RelayingBackend(Backend):
    """Passes requests on to other servers, which parse them."""

    @property
    @abstractmethod
    def server_kinds(self) -> set[UpstreamKind]:
        """Says which programs its servers run."""

    @abstractmethod
    def relay(self, request: RawRequest, scope: CacheScope) -> AsyncGenerator[RelayEvent, None]:
        """Yields the upstream's answer, or raises a `RequestError`. Closing the generator hangs up on the upstream."""

    @abstractmethod
    async def explain(self, request: RawRequest, scope: CacheScope) -> Explanation:
        """Says how much of the prompt would hit, or was relayed lately, and where it differs. It changes nothing."""

    async def count_tokens(self, request: RawRequest) -> int | None:
        """Returns the length of a chat request's prompt, or None if only an answer's usage can tell."""
        return None

    def knows_response(self, tenant: str, response_id: str) -> bool:
        """Says whether one of its servers has stored this response for this tenant."""
        return False
