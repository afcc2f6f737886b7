"""OpenAI's routes."""

from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response

from preheat.api.auth import api_key
from preheat.api.body import read_body
from preheat.api.chat_request import parse_chat
from preheat.api.chat_response import ChatWriter
from preheat.api.delivery import StreamedAnswer, WholeAnswer
from preheat.gateway import Gateway


def inference_routes(gateway: Gateway) -> APIRouter:
    router = APIRouter(prefix="/v1")
    settings = gateway.settings

    def describe(name: str) -> dict[str, Any]:
        card = {"id": name, "object": "model", "created": gateway.started, "owned_by": "preheat"}
        return card | {"max_model_len": gateway.backends[name].context}

    @router.post("/chat/completions")
    async def chat_completions(request: Request) -> Response:
        tenant = gateway.tenants.identify(api_key(request.headers))
        parse = partial(parse_chat, max_messages=settings.max_messages)
        body, chat = await read_body(request, settings.max_body, parse)
        writer = ChatWriter(gateway.resolve(chat.model), include_usage=body.stream_options.include_usage)
        return (StreamedAnswer if body.stream else WholeAnswer)(gateway.chat(tenant, chat), writer)

    @router.get("/models")
    async def list_models(request: Request) -> dict[str, Any]:
        gateway.tenants.identify(api_key(request.headers))
        return {"object": "list", "data": [describe(name) for name in gateway.backends]}

    @router.get("/models/{name:path}")
    async def retrieve_model(request: Request, name: str) -> dict[str, Any]:
        gateway.tenants.identify(api_key(request.headers))
        return describe(gateway.resolve(name))

    return router
