"""Writes the OpenAPI document. Routes read their own bodies, so FastAPI has to be told what those are."""

from collections.abc import Sequence
from typing import Any

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from preheat.api.body import JSON_BODY, BodyFormat
from preheat.api.errors import OPENAI_ERRORS, ErrorFormat
from preheat.api.protocol import PROTOCOLS, Protocol
from preheat.api.routes.inference import EXPLAIN_PATH
from preheat.api.translator import Json

_REFERENCE = "#/components/schemas/{model}"


def describe(app: FastAPI) -> dict[str, Any]:
    """Returns FastAPI's document for the app, completed with each protocol's bodies and errors."""
    description = (
        "Answers under /v1 have OpenAI's shapes, or Anthropic's under /v1/messages. docs/api.md describes the rest."
    )
    document = get_openapi(title=app.title, version=app.version, description=description, routes=app.routes)
    document["servers"] = [{"url": "."}]  # the routes lie beside this document, under any prefix of a proxy
    schemes = {
        "key": {"type": "http", "scheme": "bearer"},
        "x-api-key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
    }
    document["components"] = {"schemas": _schemas(), "securitySchemes": schemes}
    document["security"] = [*({name: []} for name in schemes), {}]
    paths = document["paths"]
    for path, operations in paths.items():
        for method, operation in operations.items():
            steps = [step.strip("{}") for step in path.split("/") if step]
            operation["operationId"] = "_".join([method, *steps])
            operation["responses"].pop("422", None)
            operation["responses"]["default"] = _error_response(OPENAI_ERRORS)
    for protocol in PROTOCOLS:
        _describe_protocol(paths[f"/v1/{protocol.route}"]["post"], protocol)
    explained_bodies = [protocol.body_models[0] for protocol in PROTOCOLS if protocol.recognizes]
    paths[EXPLAIN_PATH]["post"]["requestBody"] = _request_body(JSON_BODY, explained_bodies)
    return document


def _describe_protocol(operation: Json, protocol: Protocol) -> None:
    operation["requestBody"] = _request_body(protocol.body_format, protocol.body_models)
    operation["responses"]["default"] = _error_response(protocol.errors)
    media_types = operation["responses"]["200"]["content"]
    if protocol.may_answer_in_plain_text:
        media_types["text/plain"] = {}
    if not protocol.token_count_json:
        media_types["text/event-stream"] = {}


def _schemas() -> Json:
    """Returns the JSON schema of every body and error, by its class's name."""
    models = [OPENAI_ERRORS.model]
    for protocol in PROTOCOLS:
        models += [protocol.errors.model, *protocol.body_models]
    _, schema = models_json_schema([(model, "validation") for model in dict.fromkeys(models)], ref_template=_REFERENCE)
    definitions: Json = schema["$defs"]
    return definitions


def _request_body(body_format: BodyFormat, models: Sequence[type[BaseModel]]) -> Json:
    return {"required": True, "content": {body_format.media_type: _any_of(models)}}


def _error_response(errors: ErrorFormat) -> Json:
    return {"description": "An error", "content": {"application/json": _any_of([errors.model])}}


def _any_of(models: Sequence[type[BaseModel]]) -> Json:
    references = [{"$ref": _REFERENCE.format(model=model.__name__)} for model in models]
    return {"schema": references[0] if len(references) == 1 else {"anyOf": references}}
