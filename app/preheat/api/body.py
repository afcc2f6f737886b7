"""Reads a request's body within limits: as a form where a route takes one, and else as JSON, whatever its type."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Any, NamedTuple

from fastapi import Request
from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect

from preheat.api.quick_json import parse_request_json
from preheat.errors import InvalidRequest, TooLarge, TooSlow
from preheat.utils.units import KIB, MIB, format_size

BODY_TIMEOUT_SECONDS = 60
INLINE_BODY_BYTES = 64 * KIB
"""A body of up to this many bytes is parsed on the event loop, since a trip to a thread would cost more."""
_MAX_FILES = 8


async def read_json(request: Request, limit: int) -> dict[str, Any]:
    """Returns the fields of a body that is a JSON object."""
    body = await _read_bytes(request, limit)
    request.scope["request_stats"].body_bytes = len(body)
    if len(body) <= INLINE_BODY_BYTES:
        return _parse_object(body)
    return await asyncio.to_thread(_parse_object, body)


async def read_form(request: Request, limit: int) -> dict[str, Any]:
    """Returns the fields of a multipart form, with each file as its bytes. An empty field counts as left out.

    A field whose name ends in `[]` may be repeated, and gives a list.
    """
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise InvalidRequest("Send a multipart form; with curl, write -F file=@speech.mp3.", param="file")
    body = await _read_bytes(request, limit)

    async def chunks() -> AsyncGenerator[bytes, None]:
        for start in range(0, len(body), MIB):
            yield body[start : start + MIB]
            await asyncio.sleep(0)  # the parser runs on the event loop, so other requests get a turn between chunks

    parser = MultiPartParser(request.headers, chunks(), max_files=_MAX_FILES)
    parser.spool_max_size = limit + 1  # so that no upload ever touches the disk
    try:
        form = await parser.parse()
    except (MultiPartException, ValueError) as error:
        raise InvalidRequest(f"The form cannot be read: {error}", param="file") from None
    fields: dict[str, Any] = {}
    for name, value in form.multi_items():
        content = value.file.read() if isinstance(value, UploadFile) else value
        if content == "":
            continue
        if name.endswith("[]"):
            fields.setdefault(name, []).append(content)
        else:
            fields[name] = content
    return fields


class BodyFormat(NamedTuple):
    """How a route's body is encoded. `read` takes the request and the most bytes allowed, and returns the fields."""

    media_type: str
    read: Callable[[Request, int], Awaitable[dict[str, Any]]]


JSON_BODY = BodyFormat("application/json", read_json)
FORM_BODY = BodyFormat("multipart/form-data", read_form)


async def _read_bytes(request: Request, limit: int) -> bytes:
    """Receives a body, and refuses one that is compressed, too slow to arrive, or over `limit` bytes."""
    if int(request.headers.get("content-length", 0)) > limit:
        raise _too_large(limit)
    encoding = request.headers.get("content-encoding", "identity")
    if encoding.lower() != "identity":
        raise InvalidRequest(f"Content-Encoding {encoding[:40]!r} is not supported. Send the body uncompressed.")
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_TIMEOUT_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > limit:
                    raise _too_large(limit)
    except TimeoutError:
        raise TooSlow(f"The body did not arrive within {BODY_TIMEOUT_SECONDS} seconds.") from None
    except ClientDisconnect:
        raise InvalidRequest("The connection closed before the body was complete.") from None
    return bytes(body)


def _too_large(limit: int) -> TooLarge:
    return TooLarge(f"The body is larger than {format_size(limit)} (--max-body).", code="body_too_large")


def _parse_object(body: bytes) -> dict[str, Any]:
    try:
        value = parse_request_json(body)
    except UnicodeDecodeError as error:
        position = body.find(error.object) + error.start  # the parser decodes in pieces, and `start` is within one
        raise InvalidRequest(f"The body is not UTF-8, at byte {position}.", code="invalid_json") from None
    except ValueError as error:
        raise InvalidRequest(f"The body cannot be read as JSON: {error}.", code="invalid_json") from None
    if not isinstance(value, dict):
        raise InvalidRequest("The body must be a JSON object.", code="invalid_json")
    return value
