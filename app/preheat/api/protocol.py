"""The table of the APIs that preheat speaks.

The routes, the OpenAPI document and /cache/explain are all derived from `PROTOCOLS`. A new API is one module, which
holds its body model and its translator, and one row here.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from pydantic import BaseModel

from preheat.api.body import FORM_BODY, JSON_BODY, BodyFormat
from preheat.api.errors import OPENAI_ERRORS, ErrorFormat
from preheat.api.openai import chat, completions, pooling, relay, transcriptions
from preheat.api.openai.fields import Envelope, count_choices
from preheat.api.openai.responses import request as responses_request
from preheat.api.openai.responses import translator as responses
from preheat.api.translator import GenerationTranslator, PoolingTranslator
from preheat.backends.base import Task
from preheat.backends.relay import RelayRules

Fields = Mapping[str, Any]


@dataclass(frozen=True)
class Protocol:
    """Everything that the server knows of one API.

    The functions get a body's fields before validation, and on the event loop, so they must be quick and tolerant.
    """

    route: str
    """The path under /v1/."""
    summary: str
    task: Task
    """Every backend that can do this task answers on the route."""
    body_models: tuple[type[BaseModel], ...]
    """The OpenAPI document describes the body as any one of these."""
    translator: type[GenerationTranslator] | type[PoolingTranslator]
    relay: RelayRules | None
    """An upstream follows these rules when it passes a request on. Without them, no upstream serves the route."""
    body_format: BodyFormat = JSON_BODY
    errors: ErrorFormat = OPENAI_ERRORS
    can_stream: bool = True
    may_answer_in_plain_text: bool = False
    schema_fields: Collection[str] = ()
    """These fields can hold JSON schemas, which are slow to check however short the body is."""
    count_choices: Callable[[Fields], int] = count_choices
    """Returns how many replies a body asks for. Each counts as one request in the model's queue."""
    previous_response_id: Callable[[Fields], str | None] = lambda fields: None
    """Returns the id of the stored response that a body continues."""
    recognizes: Callable[[Fields], bool] | None = None
    """Says whether a body sent to /cache/explain is of this API. Without it, requests cannot be explained."""


CHAT = Protocol(
    route="chat/completions",
    summary="Answer a conversation",
    task="text",
    body_models=(chat.ChatBody,),
    translator=chat.ChatTranslator,
    relay=relay.COMPLETION_RULES,
    schema_fields=("tools", "response_format"),
    recognizes=lambda fields: True,
)
COMPLETIONS = Protocol(
    route="completions",
    summary="Continue text or tokens",
    task="text",
    body_models=(completions.CompletionsBody,),
    translator=completions.CompletionsTranslator,
    relay=relay.COMPLETION_RULES,
    count_choices=completions.count_completions,
    recognizes=completions.is_completions_body,
)
RESPONSES = Protocol(
    route="responses",
    summary="Create a response",
    task="text",
    body_models=(responses_request.ResponsesBody,),
    translator=responses.ResponsesTranslator,
    relay=relay.RESPONSES_RULES,
    errors=responses.RESPONSES_ERRORS,
    schema_fields=("tools", "text"),
    previous_response_id=responses.previous_response_id,
    recognizes=responses.is_responses_body,
)
EMBEDDINGS = Protocol(
    route="embeddings",
    summary="Embed text",
    task="embeddings",
    body_models=(pooling.EmbeddingsBody, Envelope),  # an upstream may take other inputs
    translator=pooling.EmbeddingsTranslator,
    relay=relay.POOLING_RULES,
    can_stream=False,
)
RERANK = Protocol(
    route="rerank",
    summary="Rank documents by their relevance to a query",
    task="rerank",
    body_models=(pooling.RerankBody, Envelope),
    translator=pooling.RerankTranslator,
    relay=relay.POOLING_RULES,
    can_stream=False,
)
TRANSCRIPTIONS = Protocol(
    route="audio/transcriptions",
    summary="Transcribe audio",
    task="transcription",
    body_models=(transcriptions.TranscriptionBody,),
    translator=transcriptions.TranscriptionTranslator,
    relay=None,
    body_format=FORM_BODY,
    may_answer_in_plain_text=True,
)

PROTOCOLS = (CHAT, COMPLETIONS, RESPONSES, EMBEDDINGS, RERANK, TRANSCRIPTIONS)

STORED_RESPONSE = replace(RESPONSES, relay=relay.STORED_RESPONSE_RULES, errors=OPENAI_ERRORS)
"""The routes under /v1/responses/ID take no body, so they are no row. They use this for an upstream's responses."""


def guess_protocol(fields: Fields) -> Protocol:
    """Returns the API of a body that was sent to /cache/explain: the last row that recognizes it."""
    return next(protocol for protocol in reversed(PROTOCOLS) if protocol.recognizes and protocol.recognizes(fields))
