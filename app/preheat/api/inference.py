"""OpenAI's routes. Those below are all that can reach an upstream."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response

from preheat.api.auth import api_key
from preheat.api.body import read_body
from preheat.api.chat_request import Envelope, parse_chat, parse_envelope
from preheat.api.chat_response import ChatWriter
from preheat.api.delivery import StreamedAnswer, WholeAnswer
from preheat.chat import CHAT_ROUTE, Call
from preheat.gateway import Gateway

_WITH_BODY = (CHAT_ROUTE, "completions", "embeddings", "responses")
_OF_A_RESPONSE = (("GET", ""), ("DELETE", ""), ("POST", "/cancel"), ("GET", "/input_items"))


def inference_routes(gateway: Gateway) -> APIRouter:
    router = APIRouter(prefix="/v1")
    settings = gateway.settings

    def endpoint(route: str) -> Callable[[Request], Awaitable[Response]]:
        async def answer(request: Request) -> Response:
            tenant = gateway.tenants.identify(api_key(request.headers))
            if response_id := request.path_params.get("id"):
                fields: dict[str, Any] = {}
                envelope = Envelope(stream=request.query_params.get("stream") == "true")
            else:
                fields = await read_body(request, settings.max_body)
                envelope = parse_envelope(fields)
                response_id = envelope.previous_response_id if route == "responses" else None
            call = Call(
                method=request.method,
                route=route.format(id=response_id),
                fields=fields,
                query=request.url.query,
                headers=request.headers,
                response_id=response_id,
                parse=partial(parse_chat, fields, settings.max_messages),
            )
            model = gateway.resolve(envelope.model, tenant, response_id)
            writer = ChatWriter(model, include_usage=envelope.stream_options.include_usage)
            events = gateway.answer(model, call, tenant.scope(envelope.cache_salt, envelope.labels))
            return (StreamedAnswer if envelope.stream else WholeAnswer)(events, writer)

        return answer

    for route in _WITH_BODY:
        router.add_api_route(f"/{route}", endpoint(route), methods=["POST"])
    for method, suffix in _OF_A_RESPONSE:
        router.add_api_route(f"/responses/{{id}}{suffix}", endpoint(f"responses/{{id}}{suffix}"), methods=[method])

    def describe(name: str, model: str) -> dict[str, Any]:
        card = {"id": name, "object": "model", "created": gateway.started, "owned_by": "preheat"}
        return card | {"max_model_len": gateway.backends[model].context}

    @router.get("/models")
    async def list_models(request: Request) -> dict[str, Any]:
        gateway.tenants.identify(api_key(request.headers))
        return {"object": "list", "data": [describe(*names) for names in gateway.offered.items()]}

    @router.get("/models/{name:path}")
    async def retrieve_model(request: Request, name: str) -> dict[str, Any]:
        model = gateway.resolve(name, gateway.tenants.identify(api_key(request.headers)))
        return describe(name if name in gateway.offered else model, model)

    return router
