"""The table of the APIs that preheat speaks.

The routes, the OpenAPI document and /cache/explain are all derived from `PROTOCOLS`. A new API is one module, which
holds its body model and its translator, and one row here.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from pydantic import BaseModel

from preheat.api.anthropic import request as messages_request
from preheat.api.anthropic import translator as messages
from preheat.api.body import FORM_BODY, JSON_BODY, BodyFormat
from preheat.api.defaults import DefaultPaths
from preheat.api.errors import ANTHROPIC_ERRORS, OPENAI_ERRORS, ErrorFormat
from preheat.api.openai import chat, chat_body, completions, pooling, relay, relay_defer, transcriptions
from preheat.api.openai.fields import Envelope, count_choices
from preheat.api.openai.responses import request as responses_request
from preheat.api.openai.responses import translator as responses
from preheat.api.translator import GenerationTranslator, Json, PoolingTranslator
from preheat.backends.base import Task
from preheat.backends.relay import RelayRules
from preheat.errors import InvalidRequest
from preheat.text.deferral import LineSplitter

Fields = Mapping[str, Any]

_PENALTY_PATHS = {"repetition_penalty": ("repetition_penalty", "repeat_penalty")}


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
    """An upstream follows these rules when it passes a request on. Without them, it serves only a bridged API."""
    is_bridged: bool = False
    """An upstream is asked through chat completions, since few speak this API."""
    envelope: type[Envelope] = Envelope
    default_paths: DefaultPaths | None = None
    """Says where the body has the fields of a model's `defaults`. Without it, those do not apply."""
    defer_in_body: Callable[[Fields, LineSplitter], Fields] | None = None
    """Applies `defer` to a body that is relayed."""
    token_count_json: Callable[[int], Json] | None = None
    """A route that has this only counts the prompt's tokens, and this writes its answer."""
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
    body_models=(chat_body.ChatBody,),
    translator=chat.ChatTranslator,
    relay=relay.COMPLETION_RULES,
    default_paths={"max_tokens": ("max_tokens", "max_completion_tokens"), **_PENALTY_PATHS},
    defer_in_body=relay_defer.defer_in_chat_body,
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
    default_paths={"reasoning_effort": (), "chat_template_kwargs": (), "parallel_tool_calls": (), **_PENALTY_PATHS},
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
    default_paths={"max_tokens": ("max_output_tokens",), "reasoning_effort": ("reasoning.effort",)},
    defer_in_body=relay_defer.defer_in_responses_body,
    errors=responses.RESPONSES_ERRORS,
    schema_fields=("tools", "text"),
    previous_response_id=responses.previous_response_id,
    recognizes=responses.is_responses_body,
)
RESPONSES_INPUT_TOKENS = replace(
    RESPONSES,
    route="responses/input_tokens",
    summary="Count the tokens of a response's prompt",
    relay=relay.TOKEN_COUNT_RULES,
    token_count_json=responses.token_count_json,
    can_stream=False,
    recognizes=None,
)
MESSAGES = Protocol(
    route="messages",
    summary="Answer a conversation, in Anthropic's API",
    task="text",
    body_models=(messages_request.MessagesBody,),
    translator=messages.MessagesTranslator,
    relay=None,
    is_bridged=True,
    envelope=messages_request.MessagesEnvelope,
    default_paths={
        "stop": ("stop_sequences", "stop"),
        "parallel_tool_calls": ("parallel_tool_calls", "tool_choice.disable_parallel_tool_use"),
    },
    errors=ANTHROPIC_ERRORS,
    schema_fields=("tools", "output_config", "output_format"),
    recognizes=messages_request.is_messages_body,
)
MESSAGES_COUNT_TOKENS = replace(
    MESSAGES,
    route="messages/count_tokens",
    summary="Count the tokens of a conversation, in Anthropic's API",
    body_models=(messages_request.CountTokensBody,),
    token_count_json=messages.token_count_json,
    can_stream=False,
    recognizes=None,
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

PROTOCOLS = (
    CHAT,
    COMPLETIONS,
    RESPONSES,
    RESPONSES_INPUT_TOKENS,
    MESSAGES,
    MESSAGES_COUNT_TOKENS,
    EMBEDDINGS,
    RERANK,
    TRANSCRIPTIONS,
)

STORED_RESPONSE = replace(
    RESPONSES, relay=relay.STORED_RESPONSE_RULES, errors=OPENAI_ERRORS, default_paths=None, defer_in_body=None
)
"""The routes under /v1/responses/ID take no body, so they are no row. They use this for an upstream's responses."""


def explained_protocol(fields: Fields, route: str | None) -> Protocol:
    """Returns the API of a body that was sent to /cache/explain: the named one, or the last row that recognizes it."""
    explainable = {protocol.route: protocol for protocol in PROTOCOLS if protocol.recognizes}
    if route is None:
        return next(each for each in reversed(PROTOCOLS) if each.recognizes and each.recognizes(fields))
    if route not in explainable:
        raise InvalidRequest(f"api must be one of {', '.join(explainable)}.", param="api")
    return explainable[route]
