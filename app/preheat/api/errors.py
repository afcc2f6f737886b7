"""Turns errors into responses. The status is the same on every route, and each protocol chooses the body."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from fastapi import Request
from fastapi.responses import JSONResponse
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.types import Scope

from preheat import errors

_UNDER_A_PREFIX = re.compile(r"(?!/v1/|/cache/)/.+/(v1|cache|health|metrics)(/|$)")


@dataclass(frozen=True)
class _HttpError:
    """Says how one class of `RequestError` appears over HTTP."""

    status: int
    openai_type: str
    anthropic_type: str
    headers: Mapping[str, str] = field(default_factory=dict)


_HTTP_ERRORS: dict[type[errors.RequestError], _HttpError] = {
    errors.InvalidRequest: _HttpError(400, "invalid_request_error", "invalid_request_error"),
    errors.Unauthorized: _HttpError(
        401, "invalid_request_error", "authentication_error", {"WWW-Authenticate": "Bearer"}
    ),
    errors.Forbidden: _HttpError(403, "invalid_request_error", "permission_error"),
    errors.NotFound: _HttpError(404, "invalid_request_error", "not_found_error"),
    errors.TooSlow: _HttpError(408, "invalid_request_error", "timeout_error", {"Connection": "close"}),
    errors.TooLarge: _HttpError(413, "invalid_request_error", "invalid_request_error"),
    errors.Overloaded: _HttpError(429, "rate_limit_error", "rate_limit_error", {"Retry-After": "1"}),
    errors.BadGateway: _HttpError(502, "server_error", "api_error"),
    errors.Unavailable: _HttpError(503, "server_error", "overloaded_error"),
}


def _http_error(error: errors.RequestError) -> _HttpError:
    return next(http_error for error_class, http_error in _HTTP_ERRORS.items() if isinstance(error, error_class))


def error_body(error: errors.RequestError) -> dict[str, Any]:
    """Writes an error in OpenAI's format."""
    openai_type = _http_error(error).openai_type
    return {"error": {"message": str(error), "type": openai_type, "param": error.param, "code": error.code}}


def _anthropic_error_body(error: errors.RequestError) -> dict[str, Any]:
    """Writes an error in Anthropic's format. Its clients shorten a conversation when they read "prompt is too long"."""
    message = str(error)
    if isinstance(error, errors.PromptTooLong):
        message = f"prompt is too long: {error.prompt_tokens} tokens > {error.context - 1} maximum"
    elif error.code == errors.PromptTooLong.CODE:
        message = f"prompt is too long. {message}"
    return {"type": "error", "error": {"type": _http_error(error).anthropic_type, "message": message}}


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


class _AnthropicProblem(BaseModel):
    """`message` says what was wrong, and names the field at fault."""

    type: str
    message: str


class AnthropicErrorBody(BaseModel):
    """A request to the Messages API that fails gets this body."""

    type: Literal["error"]
    error: _AnthropicProblem


@dataclass(frozen=True)
class ErrorFormat:
    """How one API writes an error."""

    model: type[BaseModel]
    """This model describes the result of `body` in the OpenAPI document."""
    body: Callable[[errors.RequestError], dict[str, Any]]
    stream_event: Callable[[errors.RequestError], dict[str, Any]]
    """Writes an error that comes after a stream's 200 has been sent."""


OPENAI_ERRORS = ErrorFormat(ErrorBody, body=error_body, stream_event=error_body)
ANTHROPIC_ERRORS = ErrorFormat(AnthropicErrorBody, body=_anthropic_error_body, stream_event=_anthropic_error_body)


def is_anthropic_client(scope: Scope) -> bool:
    """Recognizes a client of Anthropic's API by its route, or by the header that its SDKs send on every route."""
    return "/v1/messages" in scope["path"] or any(name == b"anthropic-version" for name, _ in scope["headers"])


def client_errors(scope: Scope) -> ErrorFormat:
    """Returns the format for an error that belongs to no protocol."""
    return ANTHROPIC_ERRORS if is_anthropic_client(scope) else OPENAI_ERRORS


def error_response(error: errors.RequestError, error_format: ErrorFormat) -> JSONResponse:
    http_error = _http_error(error)
    return JSONResponse(error_format.body(error), http_error.status, http_error.headers)


def fail_request(scope: Scope, error: errors.RequestError, error_format: ErrorFormat) -> JSONResponse:
    """Notes the error for the request's log line and the metrics, and returns the response that reports it."""
    scope["request_stats"].error = error_code(error)
    return error_response(error, error_format)


async def on_request_error(request: Request, error: errors.RequestError) -> JSONResponse:
    """Reports an error from a route that belongs to no protocol, such as an admin route."""
    return fail_request(request.scope, error, client_errors(request.scope))


async def on_routing_error(request: Request, error: HTTPException) -> JSONResponse:
    """Reports an unknown path or method, with a hint at the most common cause."""
    path = request.scope["path"][:200]
    message = f"{error.detail}: {request.method} {path}."
    if error.status_code == 404 and path.startswith("/v1/v1/"):
        message += " An Anthropic client's base URL must not end in /v1."
    elif error.status_code == 404 and _UNDER_A_PREFIX.match(path):
        message += " preheat's routes have no prefix, so a proxy that adds one must remove it."
    elif error.status_code == 404 and not path.startswith("/v1/"):
        message += " An OpenAI client's base_url must end in /v1."
    problem = errors.NotFound(message) if error.status_code == 404 else errors.InvalidRequest(message)
    return JSONResponse(client_errors(request.scope).body(problem), error.status_code, error.headers)
