"""The OpenAPI document. Routes read their own bodies, so FastAPI must be told of those."""

from typing import Any

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from preheat.api.openai.chat import ChatBody
from preheat.api.openai.completions import CompletionsBody
from preheat.api.openai.fields import Envelope
from preheat.api.openai.pooling import EmbeddingsBody, RerankBody
from preheat.api.openai.responses.request import ResponsesBody
from preheat.api.openai.transcriptions import TranscriptionBody

_FORM = "/v1/audio/transcriptions"
_BODIES: dict[str, list[type[BaseModel]]] = {
    "/v1/chat/completions": [ChatBody],
    "/v1/completions": [CompletionsBody],
    "/v1/responses": [ResponsesBody],
    _FORM: [TranscriptionBody],
    "/v1/embeddings": [EmbeddingsBody, Envelope],  # an upstream may take other inputs
    "/v1/rerank": [RerankBody, Envelope],
    "/cache/explain": [ChatBody, CompletionsBody, ResponsesBody],
}
_REFERENCE = "#/components/schemas/{model}"


class _Problem(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorBody(BaseModel):
    error: _Problem


def describe(app: FastAPI) -> dict[str, Any]:
    description = "Answers under /v1 have OpenAI's shapes. docs/api.md describes the rest."
    document = get_openapi(title=app.title, version=app.version, description=description, routes=app.routes)
    models: dict[type[BaseModel], None] = dict.fromkeys(
        [ErrorBody, *(model for own in _BODIES.values() for model in own)]
    )
    schemas = models_json_schema([(model, "validation") for model in models], ref_template=_REFERENCE)[1]["$defs"]
    document["components"] = {"schemas": schemas, "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}}
    document["security"] = [{"key": []}, {}]
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            operation["operationId"] = "_".join([method, *(step.strip("{}") for step in path.split("/") if step)])
            responses = operation["responses"]
            responses.pop("422", None)
            responses["default"] = {"description": "An error", "content": _json([ErrorBody])}
            if path in _BODIES:
                operation["requestBody"] = {"required": True, "content": _json(_BODIES[path])}
            if path == _FORM:
                operation["requestBody"]["content"] = {"multipart/form-data": _json(_BODIES[path])["application/json"]}
                responses["200"]["content"]["text/plain"] = {}
            if path in _BODIES and path.startswith("/v1/"):
                responses["200"]["content"]["text/event-stream"] = {}
    return document


def _json(models: list[type[BaseModel]]) -> dict[str, Any]:
    references = [{"$ref": _REFERENCE.format(model=model.__name__)} for model in models]
    return {"application/json": {"schema": {"anyOf": references} if references[1:] else references[0]}}
