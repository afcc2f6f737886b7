"""Reads a request's body within limits, as JSON whatever its content type says."""

import asyncio
from typing import Any

from fastapi import Request
from starlette.requests import ClientDisconnect

from preheat.errors import InvalidRequest, TooLarge, TooSlow
from preheat.safe_json import parse_json
from preheat.units import KIB, format_size

BODY_SECONDS = 60
_PARSE_INLINE = 64 * KIB


async def read_body(request: Request, limit: int) -> dict[str, Any]:
    too_large = TooLarge(f"The body is larger than {format_size(limit)} (--max-body).", code="body_too_large")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    if (encoding := request.headers.get("content-encoding", "identity")).lower() != "identity":
        raise InvalidRequest(f"Content-Encoding {encoding[:40]!r} is not supported. Send the body uncompressed.")
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > limit:
                    raise too_large
    except TimeoutError:
        raise TooSlow(f"The body did not arrive within {BODY_SECONDS} seconds.") from None
    except ClientDisconnect:
        raise InvalidRequest("The connection closed before the body was complete.") from None
    request.scope["meter"].body_bytes = len(body)
    return (
        _json_object(bytes(body)) if len(body) <= _PARSE_INLINE else await asyncio.to_thread(_json_object, bytes(body))
    )


def _json_object(body: bytes) -> dict[str, Any]:
    try:
        value = parse_json(body)
    except UnicodeDecodeError as error:
        raise InvalidRequest(f"The body is not UTF-8, at byte {error.start}.", code="invalid_json") from None
    except ValueError as error:
        raise InvalidRequest(f"The body cannot be read as JSON: {error}.", code="invalid_json") from None
    if not isinstance(value, dict):
        raise InvalidRequest("The body must be a JSON object.", code="invalid_json")
    return value
