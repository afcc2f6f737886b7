"""OpenAI's routes, and the one that explains their hits. No other can reach an upstream."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import asdict, dataclass
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from preheat.api.access_log import stats_of
from preheat.api.auth import api_key
from preheat.api.body import BRIEF_BODY, read_body, read_form
from preheat.api.delivery import StreamedAnswer, WholeAnswer, long_json
from preheat.api.openai.chat import ChatTranslator
from preheat.api.openai.completions import CompletionsTranslator
from preheat.api.openai.fields import Envelope
from preheat.api.openai.pooling import EmbeddingsTranslator, RerankTranslator
from preheat.api.openai.responses.request import Continuing
from preheat.api.openai.responses.store import ResponseStore
from preheat.api.openai.responses.translator import ResponsesTranslator
from preheat.api.openai.transcriptions import TranscriptionTranslator
from preheat.api.routes.stored import answer_stored
from preheat.api.translator import Translator
from preheat.backends.base import POOLING, TRANSCRIPTIONS
from preheat.chat import RawRequest
from preheat.errors import NotFound
from preheat.events import Explanation
from preheat.gateway import Gateway
from preheat.identity import CacheScope
from preheat.telemetry.request_stats import RequestStats
from preheat.tenancy.tenants import Tenant
from preheat.utils.safe_json import LARGE_BYTES

_WITH_BODY = {
    "chat/completions": "Answer a conversation",
    "completions": "Continue text or tokens",
    TRANSCRIPTIONS: "Transcribe audio",
    "embeddings": "Embed text",
    "rerank": "Rank documents by their relevance to a query",
    "responses": "Create a response",
}
_OF_A_RESPONSE = {
    ("GET", ""): "Get a response",
    ("DELETE", ""): "Delete a response",
    ("POST", "/cancel"): "Cancel an upstream's background response",
    ("GET", "/input_items"): "List a response's input",
}
_TRANSLATORS: dict[str, type[Translator]] = {
    "completions": CompletionsTranslator,
    TRANSCRIPTIONS: TranscriptionTranslator,
    "embeddings": EmbeddingsTranslator,
    "rerank": RerankTranslator,
}
_WITH_SCHEMAS = {"tools", "response_format", "text"}

Endpoint = Callable[..., Awaitable[Response]]


@dataclass(frozen=True)
class _Addressed:
    model: str
    call: RawRequest
    scope: CacheScope
    translator: Translator
    is_streamed: bool
    tenant: Tenant
    request_stats: RequestStats


def inference_routes(gateway: Gateway, store: ResponseStore) -> APIRouter:
    router = APIRouter()
    settings = gateway.settings

    async def identify(request: Request) -> Tenant:
        tenant = gateway.tenants.identify(api_key(request.headers))
        stats_of(request.scope).tenant = tenant.name
        await gateway.cache.purger.apply_remote_purges(tenant.name)
        return tenant

    def address(
        request: Request, tenant: Tenant, route: str, fields: dict[str, Any], response_id: str | None = None
    ) -> _Addressed:
        envelope = Envelope.read(fields)
        scope = tenant.scope(envelope.cache_salt, envelope.labels)
        previous, purge_token = None, gateway.cache.prefixes.purge_token(tenant.name)
        if route == "responses":
            response_id = Continuing.read(fields).previous_response_id
            previous = found if (found := store.get(tenant.name, response_id)) and found.body else None
        model = gateway.resolve(envelope.model, tenant, None if previous else response_id)
        request_stats = stats_of(request.scope)
        request_stats.model = model
        if route in _WITH_BODY and route not in (routes := gateway.backends[model].routes):
            message = f"{model} does not answer on /v1/{route}. It has: {', '.join(f'/v1/{own}' for own in routes)}."
            raise NotFound(message, code="unsupported_route", param="model")
        translator: Translator
        if route == "responses":
            translator = ResponsesTranslator(
                fields, model, settings.max_messages, store, scope, previous, purge_token, request_stats.body_bytes
            )
        else:
            kind = _TRANSLATORS.get(route, ChatTranslator)
            translator = kind(fields, model, settings.max_messages)
        is_quick = request_stats.body_bytes <= BRIEF_BODY and response_id is None and not fields.keys() & _WITH_SCHEMAS
        may_block = is_quick and not any(gateway.queues.values())
        query = request.scope["query_string"].decode()
        is_large = request_stats.body_bytes > LARGE_BYTES
        call = RawRequest(
            request.method, route, fields, query, request.headers, response_id, translator.parse, may_block, is_large
        )
        return _Addressed(
            model, call, scope, translator, envelope.stream and route not in POOLING, tenant, request_stats
        )

    def deliver(to: _Addressed) -> Response:
        events = gateway.answer(to.model, to.call, to.scope, to.tenant, to.request_stats)
        return (StreamedAnswer if to.is_streamed else WholeAnswer)(events, to.translator)

    def with_body(route: str) -> Endpoint:
        async def answer(request: Request) -> Response:
            tenant = await identify(request)
            read = read_form if route == TRANSCRIPTIONS else read_body
            return deliver(address(request, tenant, route, await read(request, settings.max_body)))

        return answer

    def of_a_response(action: str) -> Endpoint:
        async def answer(request: Request, id: str) -> Response:
            tenant = await identify(request)
            if (stored := store.get(tenant.name, id)) and stored.body:
                return await asyncio.to_thread(long_json, answer_stored(request, action, store, tenant.name, stored))
            fields = {"stream": request.query_params.get("stream") == "true"}
            return deliver(address(request, tenant, f"responses/{id}{action}", fields, id))

        return answer

    for route, summary in _WITH_BODY.items():
        router.add_api_route(f"/v1/{route}", with_body(route), methods=["POST"], summary=summary)
    for (method, action), summary in _OF_A_RESPONSE.items():
        router.add_api_route(f"/v1/responses/{{id}}{action}", of_a_response(action), methods=[method], summary=summary)

    @router.post("/cache/explain", summary="Say how much of a request would hit, and why the rest would not")
    async def explain(request: Request) -> Response:
        tenant = await identify(request)
        fields = await read_body(request, settings.max_body)
        to = address(request, tenant, _route_of(fields), fields)
        explanation = await gateway.explain(to.model, to.call, to.scope, tenant, to.request_stats)
        return JSONResponse({"model": to.model} | _explained(explanation, tenant))

    def describe(name: str, model: str) -> dict[str, Any]:
        card = {"id": name, "object": "model", "created": gateway.started, "owned_by": "preheat"}
        return card | {"max_model_len": gateway.backends[model].context}

    @router.get("/v1/models", summary="List the models")
    async def list_models(request: Request) -> dict[str, Any]:
        offered = gateway.offered(await identify(request))
        return {"object": "list", "data": [describe(*names) for names in offered.items()]}

    @router.get("/v1/models/{name:path}", summary="Describe a model")
    async def retrieve_model(request: Request, name: str) -> dict[str, Any]:
        model = gateway.resolve(name, tenant := await identify(request))
        return describe(name if name in gateway.offered(tenant) else model, model)

    return router


def _route_of(fields: dict[str, Any]) -> str:
    given = {name for name, value in fields.items() if value is not None}
    if "messages" not in given and given & {"input", "instructions", "previous_response_id"}:
        return "responses"
    return "completions" if "prompt" in given and "messages" not in given else "chat/completions"


def _explained(explanation: Explanation, tenant: Tenant) -> dict[str, Any]:
    unit, divergence = explanation.unit, explanation.divergence and asdict(explanation.divergence)
    if divergence and not tenant.sees_cached_text:
        divergence["cached_after"] = None
    return {
        f"prompt_{unit}": explanation.length,
        f"cached_{unit}": sum(explanation.tiers.values()),
        "tiers": explanation.tiers,
        "reason": next((cause for cause in explanation.lost if cause != "recomputed"), None),
        f"lost_{unit}": explanation.lost,
        "divergence": divergence,
    } | ({"replica": explanation.replica} if unit == "characters" else {})
