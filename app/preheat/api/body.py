"""Reads a request's body within limits: as a form where a route takes one, and else as JSON, whatever its type."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Any, NamedTuple

from fastapi import Request
from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect

from preheat.errors import InvalidRequest, TooLarge, TooSlow
from preheat.utils.safe_json import parse_json
from preheat.utils.units import KIB, MIB, format_size

BODY_SECONDS = 60
BRIEF_BODY = 64 * KIB
"""Up to here, a trip to a thread costs more than it spares the event loop."""
_MOST_FILES = 8


async def read_body(request: Request, limit: int) -> dict[str, Any]:
    body = await _read(request, limit)
    request.scope["request_stats"].body_bytes = len(body)
    return _json_object(body) if len(body) <= BRIEF_BODY else await asyncio.to_thread(_json_object, body)


async def read_form(request: Request, limit: int) -> dict[str, Any]:
    """A file is its bytes, which never touch the disk. An empty field is absent."""
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise InvalidRequest("Send a multipart form; with curl, write -F file=@speech.mp3.", param="file")
    body = await _read(request, limit)

    async def pieces() -> AsyncGenerator[bytes, None]:
        for at in range(0, len(body), MIB):
            yield body[at : at + MIB]
            await asyncio.sleep(0)

    parser = MultiPartParser(request.headers, pieces(), max_files=_MOST_FILES)
    parser.spool_max_size = limit + 1
    try:
        form = await parser.parse()
    except (MultiPartException, ValueError) as error:
        raise InvalidRequest(f"The form cannot be read: {error}", param="file") from None
    return {key: own.file.read() if isinstance(own, UploadFile) else own for key, own in form.items() if own != ""}


class BodyFormat(NamedTuple):
    """How a route's body is encoded. `read` takes the request and the most bytes allowed, and returns the fields."""

    media_type: str
    read: Callable[[Request, int], Awaitable[dict[str, Any]]]


JSON_BODY = BodyFormat("application/json", read_body)
FORM_BODY = BodyFormat("multipart/form-data", read_form)


async def _read(request: Request, limit: int) -> bytes:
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
    return bytes(body)


def _json_object(body: bytes) -> dict[str, Any]:
    try:
        value = parse_json(body)
    except UnicodeDecodeError as error:
        position = body.find(error.object) + error.start  # the error is of one piece of the body
        raise InvalidRequest(f"The body is not UTF-8, at byte {position}.", code="invalid_json") from None
    except ValueError as error:
        raise InvalidRequest(f"The body cannot be read as JSON: {error}.", code="invalid_json") from None
    if not isinstance(value, dict):
        raise InvalidRequest("The body must be a JSON object.", code="invalid_json")
    return value
