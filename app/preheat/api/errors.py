"""Turns errors into responses. The status is the same on every route, and each protocol chooses the body."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fastapi import Request
from fastapi.responses import JSONResponse
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.types import Scope

from preheat import errors

_KINDS: dict[type[errors.RequestError], tuple[int, str, dict[str, str]]] = {
    errors.InvalidRequest: (400, "invalid_request_error", {}),
    errors.Unauthorized: (401, "invalid_request_error", {"WWW-Authenticate": "Bearer"}),
    errors.Forbidden: (403, "invalid_request_error", {}),
    errors.NotFound: (404, "invalid_request_error", {}),
    errors.TooSlow: (408, "invalid_request_error", {"Connection": "close"}),
    errors.TooLarge: (413, "invalid_request_error", {}),
    errors.Overloaded: (429, "rate_limit_error", {"Retry-After": "1"}),
    errors.BadGateway: (502, "server_error", {}),
    errors.Unavailable: (503, "server_error", {}),
}


def _kind(error: errors.RequestError) -> tuple[int, str, dict[str, str]]:
    return next(kind for cls, kind in _KINDS.items() if isinstance(error, cls))


def error_body(error: errors.RequestError) -> dict[str, Any]:
    kind = _kind(error)[1]
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}


def error_code(error: errors.RequestError) -> str:
    """For the figures and the log."""
    return error.code or _kind(error)[1]


class _Problem(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorBody(BaseModel):
    error: _Problem


@dataclass(frozen=True)
class ErrorFormat:
    """How one API writes an error."""

    model: type[BaseModel]
    """It describes `body` in the OpenAPI document."""
    body: Callable[[errors.RequestError], dict[str, Any]]
    stream_event: Callable[[errors.RequestError], dict[str, Any]]
    """Writes an error that comes after a stream's 200 has been sent."""


OPENAI_ERRORS = ErrorFormat(ErrorBody, body=error_body, stream_event=error_body)


def error_response(error: errors.RequestError, error_format: ErrorFormat = OPENAI_ERRORS) -> JSONResponse:
    status, _, headers = _kind(error)
    return JSONResponse(error_format.body(error), status, headers)


def fail_request(scope: Scope, error: errors.RequestError, error_format: ErrorFormat) -> JSONResponse:
    """Notes the error for the request's log line and the metrics, and returns the response that reports it."""
    scope["request_stats"].error = error_code(error)
    return error_response(error, error_format)


async def on_request_error(request: Request, error: errors.RequestError) -> JSONResponse:
    return fail_request(request.scope, error, OPENAI_ERRORS)


async def on_routing_error(request: Request, error: HTTPException) -> JSONResponse:
    path = request.scope["path"][:200]
    message = f"{error.detail}: {request.method} {path}."
    if error.status_code == 404 and not path.startswith("/v1/"):
        message += " An OpenAI client's base_url must end in /v1."
    return JSONResponse(error_body(errors.InvalidRequest(message)), error.status_code, error.headers)
