"""A translator turns one request's body into a `GenerationRequest`, and the backend's answer into its API's JSON."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from preheat.chat import GenerationRequest
from preheat.errors import PromptTooLong, RequestError
from preheat.events import ChatEvent, Pooled, PromptFacts

if TYPE_CHECKING:
    from preheat.api.openai.responses.store import ResponseHistory

Json = dict[str, Any]


@dataclass(frozen=True)
class TranslatorInput:
    """A request's body, with what a translator must know of the server to read it."""

    fields: Mapping[str, Any]
    model: str
    max_messages: int
    media: Collection[str] = ()
    """The types of content part, besides text, that the model reads."""
    history: "ResponseHistory | None" = None
    """The tenant's stored responses, for an API whose requests can continue one."""


class Translator:
    """Reads the body in its constructor, which raises a `RequestError` if the body is not valid.

    Reading a large body is slow, so a translator may be made on a worker thread.
    """

    request: GenerationRequest

    def __init__(self, source: TranslatorInput) -> None:
        self.model = source.model
        self.id = secrets.token_hex(16)
        self.created = int(time.time())
        self.skipped: list[str] = []
        """These are the JSON paths of what the body holds and the answer does without. A header names them."""


class GenerationTranslator(Translator, ABC):
    """Writes a generated answer, either with one call of `whole` or with one call of `chunks` for each event."""

    ending = b"data: [DONE]\n\n"
    """These bytes close a stream that has succeeded."""

    @abstractmethod
    def whole(self, events: Sequence[ChatEvent]) -> Json | str:
        """Returns the body of an answer that is not streamed. A string is sent as plain text."""

    @abstractmethod
    def chunks(self, event: ChatEvent) -> list[Json]:
        """Returns the server-sent events that stand for one of the backend's events."""

    def accept(self, accepted: PromptFacts) -> None:
        """Learns what is known of the prompt before its prefill. An upstream tells nothing that early."""

    def keep_alive(self) -> list[Json]:
        """Returns the events that fill a silence in a stream, or none if a comment will do."""
        return []

    def explain_overflow(self, error: PromptTooLong) -> RequestError:
        """Returns the error to report for a prompt that is too long."""
        return error

    def commit(self) -> None:
        """Stores what later requests may refer to. Unlike `whole` and `chunks`, it always runs on the event loop."""

    def abort(self, error: RequestError) -> list[Json]:
        """Returns the events that close a failed stream, or none if the protocol's plain error event will do."""
        return []


class PoolingTranslator(Translator, ABC):
    """Writes the answer of an embedding or reranking model, which is never streamed."""

    @abstractmethod
    def whole(self, pooled: Pooled) -> Json: ...
