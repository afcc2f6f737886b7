"""The routes under /v1, and /cache/explain. No other route can reach a model or an upstream."""

import asyncio
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from typing import Any
from urllib.parse import quote

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from preheat.api.access_log import stats_of
from preheat.api.answers import (
    BackendAnswer,
    BridgedAnswer,
    GeneratedAnswer,
    PooledAnswer,
    RelayedAnswer,
    RoutedRequest,
)
from preheat.api.auth import api_key
from preheat.api.body import read_json
from preheat.api.defaults import with_defaults
from preheat.api.delivery import Delivery, long_json
from preheat.api.errors import fail_request, is_anthropic_client
from preheat.api.openai.responses.store import ResponseHistory, ResponseStore
from preheat.api.openai.unsupported import KINDS_WITHOUT_ADAPTERS
from preheat.api.protocol import PROTOCOLS, STORED_RESPONSE, Fields, Protocol, explained_protocol
from preheat.api.routes.misses import MissView, quote_json
from preheat.api.routes.stored import STORED_ROUTES, answer_stored
from preheat.api.translator import Json, TranslatorInput
from preheat.backends.base import Backend, GeneratingBackend, PoolingBackend, RelayingBackend
from preheat.backends.relay import RawRequest
from preheat.errors import InvalidRequest, NotFound, RequestError
from preheat.events import Explanation
from preheat.gateway import Gateway
from preheat.tenancy.tenants import Tenant
from preheat.utils.safe_json import LARGE_BYTES

EXPLAIN_PATH = "/cache/explain"

Endpoint = Callable[..., Awaitable[Response]]


class InferenceRoutes:
    """Finds each request's tenant and backend, and chooses how it is answered.

    The public methods are endpoints. They have comments in place of docstrings, which FastAPI would publish.
    """

    def __init__(self, gateway: Gateway, store: ResponseStore) -> None:
        self._gateway = gateway
        self._store = store

    def api_router(self) -> APIRouter:
        """Returns the route of each API in the table."""
        router = APIRouter()
        for protocol in PROTOCOLS:
            router.post(f"/v1/{protocol.route}", summary=protocol.summary)(self._protocol_endpoint(protocol))
        return router

    def router(self) -> APIRouter:
        """Returns the other routes."""
        router = APIRouter()
        for (method, action), summary in STORED_ROUTES.items():
            path = f"/v1/{STORED_RESPONSE.route}/{{id}}{action}"
            router.add_api_route(path, self._stored_response_endpoint(action), methods=[method], summary=summary)
        summary = "Say how much of a request would hit, and why the rest would not"
        router.post(EXPLAIN_PATH, summary=summary)(self.explain)
        router.get("/v1/models", summary="List the models")(self.list_models)
        router.get("/v1/models/{name:path}", summary="Describe a model")(self.retrieve_model)
        return router

    async def answer(self, request: Request, protocol: Protocol) -> Response:
        # Every request to one of the APIs in the table starts here.
        try:
            tenant = await self._identify(request)
            fields = await protocol.body_format.read(request, self._gateway.settings.max_body)
            routed = self._route(request, tenant, protocol, fields)
            answer = self._choose_answer(request, routed, protocol.route)
        except RequestError as error:
            return fail_request(request.scope, error, protocol.errors)
        return Delivery(answer, is_streamed=routed.wants_stream)

    async def answer_about_response(self, request: Request, response_id: str, action: str) -> Response:
        # A response that preheat has not stored itself may be an upstream's.
        tenant = await self._identify(request)
        stored = self._store.get(tenant.name, response_id)
        if stored and stored.body:
            return await asyncio.to_thread(long_json, answer_stored(request, action, self._store, tenant.name, stored))
        fields = {"stream": request.query_params.get("stream") == "true"}
        routed = self._route(request, tenant, STORED_RESPONSE, fields, response_id)
        path = f"{STORED_RESPONSE.route}/{response_id}{action}?{request.scope['query_string'].decode()}"
        return Delivery(self._choose_answer(request, routed, path), is_streamed=routed.wants_stream)

    async def explain(self, request: Request, api: str | None = None) -> Response:
        tenant = await self._identify(request)
        fields = await read_json(request, self._gateway.settings.max_body)
        routed = self._route(request, tenant, explained_protocol(fields, api), fields)
        explanation = await self._choose_answer(request, routed, routed.protocol.route).explain()
        last_sent = None
        if miss := self._gateway.misses.last_sent(routed.scope, routed.model, explanation.prompt_key):
            last_sent = (await MissView.open(self._gateway, tenant, routed.scope)).recent_row(miss)
        body = {"model": routed.model} | _explanation_json(explanation, tenant) | {"last_sent": last_sent}
        return JSONResponse(body, headers={"x-preheat-tenant": quote(tenant.name)})

    async def list_models(self, request: Request) -> dict[str, Any]:
        offered = self._gateway.offered(await self._identify(request))
        cards = [self._model_card(request, name, model) for name, model in offered.items()]
        page = {"has_more": False} if is_anthropic_client(request.scope) else {}
        return {"object": "list", "data": cards} | page

    async def retrieve_model(self, request: Request, name: str) -> dict[str, Any]:
        tenant = await self._identify(request)
        model = self._gateway.resolve(name, tenant)
        return self._model_card(request, name if name in self._gateway.offered(tenant) else model, model)

    def _protocol_endpoint(self, protocol: Protocol) -> Endpoint:
        """Binds `answer` to a protocol. FastAPI would take any further parameter for part of the request."""

        async def endpoint(request: Request) -> Response:
            return await self.answer(request, protocol)

        return endpoint

    def _stored_response_endpoint(self, action: str) -> Endpoint:
        async def endpoint(request: Request, id: str) -> Response:
            return await self.answer_about_response(request, id, action)

        return endpoint

    async def _identify(self, request: Request) -> Tenant:
        """Returns the sender's tenant, once any purge of it on another replica has been applied here too."""
        tenant = self._gateway.tenants.identify(api_key(request.headers))
        stats_of(request.scope).tenant = tenant.name
        await self._gateway.cache.purger.apply_remote_purges(tenant.name)
        return tenant

    def _route(
        self, request: Request, tenant: Tenant, protocol: Protocol, fields: Fields, response_id: str | None = None
    ) -> RoutedRequest:
        """Finds the model and the cache scope that a body is for, and checks that the model speaks its API."""
        gateway, stats = self._gateway, stats_of(request.scope)
        envelope = protocol.envelope.read(fields)
        cache_scope = tenant.scope(envelope.cache_salt, envelope.partition_fields)
        purge_token = gateway.cache.prefixes.purge_token(tenant.name)

        previous = None
        if response_id is None:
            response_id = protocol.previous_response_id(fields)
            stored = self._store.get(tenant.name, response_id)
            previous = stored if stored and stored.body else None
        # A response that preheat has not stored can only be continued by the upstream that has.
        model = gateway.resolve(envelope.model, tenant, None if previous else response_id)
        stats.model = model
        backend = gateway.backends[model]
        if not _serves(backend, protocol):
            served = ", ".join(f"/v1/{other.route}" for other in PROTOCOLS if _serves(backend, other))
            message = f"{model} does not answer on /v1/{protocol.route}. It has: {served}."
            raise NotFound(message, code="unsupported_route", param="model")
        if fields.get("lora") and not _applies_adapters(backend):
            message = f"{model} cannot apply lora. Only a GGUF model that generates text can, on llama-server."
            raise InvalidRequest(message, code="unsupported_parameter", param="lora")

        if protocol.default_paths is not None:
            fields = with_defaults(fields, gateway.defaults(model), protocol.default_paths)
        history = ResponseHistory(self._store, cache_scope, previous, purge_token, stats.body_bytes)
        body = TranslatorInput(fields, model, gateway.settings.max_messages, backend.capabilities.media, history)
        wants_stream = envelope.stream and protocol.can_stream
        return RoutedRequest(protocol, body, tenant, cache_scope, purge_token, stats, response_id, wants_stream)

    def _choose_answer(self, request: Request, routed: RoutedRequest, upstream_path: str) -> BackendAnswer:
        """Chooses between generating, pooling, relaying and bridging, by the interface that the backend has."""
        backend = self._gateway.backends[routed.model]
        if isinstance(backend, GeneratingBackend):
            return GeneratedAnswer(self._gateway, routed, backend)
        if isinstance(backend, PoolingBackend):
            return PooledAnswer(self._gateway, routed, backend)
        assert isinstance(backend, RelayingBackend)
        relayed_routes = backend.capabilities.relayed_routes
        if routed.protocol.is_bridged or (relayed_routes is not None and routed.protocol.route not in relayed_routes):
            return BridgedAnswer(self._gateway, routed, backend, request.headers)
        assert routed.protocol.relay, "`_route` refuses an API that cannot be relayed"
        raw = RawRequest(
            request.method,
            upstream_path,
            routed.body.fields,
            request.headers,
            routed.protocol.relay,
            choices=routed.choices,
            response_id=routed.response_id,
            is_large=routed.stats.body_bytes > LARGE_BYTES,
        )
        return RelayedAnswer(self._gateway, routed, backend, raw)

    def _model_card(self, request: Request, name: str, model: str) -> Json:
        """Describes a model in OpenAI's fields, and to a client of Anthropic's API in that API's too."""
        started, context = self._gateway.started, self._gateway.backends[model].context
        card = {"id": name, "object": "model", "created": started, "owned_by": "preheat", "max_model_len": context}
        if not is_anthropic_client(request.scope):
            return card
        return card | {
            "type": "model",
            "display_name": name,
            "created_at": datetime.fromtimestamp(started, UTC).isoformat(),
            "lifecycle": "active",
            "max_input_tokens": context,
        }


def _serves(backend: Backend, protocol: Protocol) -> bool:
    if isinstance(backend, RelayingBackend) and not (protocol.relay or protocol.is_bridged):
        return False
    return protocol.task in backend.capabilities.tasks


def _applies_adapters(backend: Backend) -> bool:
    if isinstance(backend, RelayingBackend):
        return not backend.server_kinds & KINDS_WITHOUT_ADAPTERS
    return backend.capabilities.applies_adapters


def _explanation_json(explanation: Explanation, tenant: Tenant) -> Json:
    divergence = None
    if found := explanation.divergence:
        divergence = {"place": found.place, "character": found.character} | quote_json(found, tenant)
    unit = explanation.unit
    body: Json = {
        f"prompt_{unit}": explanation.length,
        f"cached_{unit}": sum(explanation.tiers.values()),
        "tiers": explanation.tiers,
        "reason": next((cause for cause in explanation.lost if cause != "recomputed"), None),
        f"lost_{unit}": explanation.lost,
        "divergence": divergence,
    }
    if unit == "characters":  # only an upstream's prompts are measured so
        body["replica"] = explanation.replica
    return body
