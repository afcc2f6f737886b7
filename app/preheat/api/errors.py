"""Turns errors into responses. The status is the same on every route, and each protocol chooses the body."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from fastapi import Request
from fastapi.responses import JSONResponse
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.types import Scope

from preheat import errors


@dataclass(frozen=True)
class _HttpError:
    """Says how one class of `RequestError` appears over HTTP."""

    status: int
    openai_type: str
    headers: Mapping[str, str] = field(default_factory=dict)


_HTTP_ERRORS: dict[type[errors.RequestError], _HttpError] = {
    errors.InvalidRequest: _HttpError(400, "invalid_request_error"),
    errors.Unauthorized: _HttpError(401, "invalid_request_error", {"WWW-Authenticate": "Bearer"}),
    errors.Forbidden: _HttpError(403, "invalid_request_error"),
    errors.NotFound: _HttpError(404, "invalid_request_error"),
    errors.TooSlow: _HttpError(408, "invalid_request_error", {"Connection": "close"}),
    errors.TooLarge: _HttpError(413, "invalid_request_error"),
    errors.Overloaded: _HttpError(429, "rate_limit_error", {"Retry-After": "1"}),
    errors.BadGateway: _HttpError(502, "server_error"),
    errors.Unavailable: _HttpError(503, "server_error"),
}


def _http_error(error: errors.RequestError) -> _HttpError:
    return next(http_error for error_class, http_error in _HTTP_ERRORS.items() if isinstance(error, error_class))


def error_body(error: errors.RequestError) -> dict[str, Any]:
    """Writes an error in OpenAI's format."""
    openai_type = _http_error(error).openai_type
    return {"error": {"message": str(error), "type": openai_type, "param": error.param, "code": error.code}}


def error_code(error: errors.RequestError) -> str:
    """Returns the name under which the metrics and the log report an error."""
    return error.code or _http_error(error).openai_type


class _Problem(BaseModel):
    """`message` says what was wrong, `param` names the field at fault, and `code` is for programs."""

    message: str
    type: str
    param: str | None
    code: str | None


class ErrorBody(BaseModel):
    """A request that fails gets this body, in OpenAI's format."""

    error: _Problem


@dataclass(frozen=True)
class ErrorFormat:
    """How one API writes an error."""

    model: type[BaseModel]
    """This model describes the result of `body` in the OpenAPI document."""
    body: Callable[[errors.RequestError], dict[str, Any]]
    stream_event: Callable[[errors.RequestError], dict[str, Any]]
    """Writes an error that comes after a stream's 200 has been sent."""


OPENAI_ERRORS = ErrorFormat(ErrorBody, body=error_body, stream_event=error_body)


def error_response(error: errors.RequestError, error_format: ErrorFormat = OPENAI_ERRORS) -> JSONResponse:
    http_error = _http_error(error)
    return JSONResponse(error_format.body(error), http_error.status, http_error.headers)


def fail_request(scope: Scope, error: errors.RequestError, error_format: ErrorFormat) -> JSONResponse:
    """Notes the error for the request's log line and the metrics, and returns the response that reports it."""
    scope["request_stats"].error = error_code(error)
    return error_response(error, error_format)


async def on_request_error(request: Request, error: errors.RequestError) -> JSONResponse:
    """Reports an error from a route that belongs to no protocol, such as an admin route."""
    return fail_request(request.scope, error, OPENAI_ERRORS)


async def on_routing_error(request: Request, error: HTTPException) -> JSONResponse:
    """Reports an unknown path or method in OpenAI's format, with a hint at the most common cause."""
    path = request.scope["path"][:200]
    message = f"{error.detail}: {request.method} {path}."
    if error.status_code == 404 and not path.startswith("/v1/"):
        message += " An OpenAI client's base_url must end in /v1."
    return JSONResponse(error_body(errors.InvalidRequest(message)), error.status_code, error.headers)
