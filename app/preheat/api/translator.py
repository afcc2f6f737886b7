"""What a route knows of its wire format. There is one for each request."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from preheat.api.errors import error_body
from preheat.chat import GenerationRequest
from preheat.errors import RequestError
from preheat.events import ChatEvent, Finished, Logprob

Json = dict[str, Any]


class Translator(ABC):
    """A backend that relays the request never calls `parse`, and gives no event that needs translating."""

    ending = b"data: [DONE]\n\n"

    def __init__(self, fields: Mapping[str, Any], model: str, max_messages: int) -> None:
        self.fields = fields
        self.model = model
        self.max_messages = max_messages
        self.id = secrets.token_hex(16)
        self.created = int(time.time())

    @abstractmethod
    def parse(self, media: Collection[str]) -> GenerationRequest: ...

    @abstractmethod
    def whole(self, events: Sequence[ChatEvent]) -> Json | str: ...

    @abstractmethod
    def chunks(self, event: ChatEvent) -> list[Json]: ...

    def commit(self) -> None:  # noqa: B027
        """Stores what later requests may refer to. Unlike `whole` and `chunks`, it always runs on the event loop."""

    def failure(self, error: RequestError) -> list[Json]:
        """What ends a stream that has begun."""
        return [error_body(error)]


def completion_usage(end: Finished) -> Json:
    return {
        "prompt_tokens": end.prompt.tokens,
        "completion_tokens": end.completion_tokens,
        "total_tokens": end.prompt.tokens + end.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": end.prompt.cached, "cache_write_tokens": end.prompt.written},
        "completion_tokens_details": {"reasoning_tokens": end.reasoning_tokens},
    }


def logprob_json(entry: Logprob, *, with_top: bool = True) -> Json:
    own = {"token": entry.token.decode(errors="replace"), "bytes": list(entry.token), "logprob": entry.logprob}
    return own | ({"top_logprobs": [logprob_json(other, with_top=False) for other in entry.top]} if with_top else {})
