"""Gives each request its `RequestStats` and preheat's response headers, and counts and logs it when it ends."""

import logging
import math
import time
from collections.abc import Sequence
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from preheat.api.errors import is_anthropic_client
from preheat.api.routes.metrics import Metrics
from preheat.telemetry.request_stats import RequestStats

logger = logging.getLogger("preheat.requests")

_HUNG_UP_STATUS = 499  # nginx logs this for a client that left before the response was complete
_KNOWN_METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")
_POLLED_ROUTES = ("/health", "/metrics", "/cache/stats", "/cache/misses")  # their successes would drown the log
_MAX_LOGGED_ID_LENGTH = 100  # an upstream may choose the id
_MAX_LISTED_PATHS = 16  # a proxy refuses an answer whose headers take more than a few KiB
_MAX_PATH_LENGTH = 120


def stats_of(scope: Scope) -> RequestStats:
    """Returns the stats that `AccessLogMiddleware` has attached to a request."""
    request_stats: RequestStats = scope["request_stats"]
    return request_stats


class AccessLogMiddleware:
    """Wraps the whole application, so that refused and abandoned requests are counted too."""

    def __init__(self, app: ASGIApp, metrics: Metrics, *, log_requests: bool) -> None:
        self._app = app
        self._metrics = metrics
        self._log_requests = log_requests

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["request_stats"] = stats = RequestStats()
        status = _HUNG_UP_STATUS
        is_complete = False

        async def send_and_observe(message: Message) -> None:
            nonlocal status, is_complete
            if message["type"] == "http.response.start":
                status = message["status"]
                _add_headers(message, stats, is_anthropic=is_anthropic_client(scope))
            else:
                is_complete = not message.get("more_body")
            await send(message)

        try:
            await self._app(scope, receive, send_and_observe)
        except Exception:
            status = 500
            is_complete = True
            stats.error = "internal"
            raise
        finally:
            self._record(scope, stats, status if is_complete else _HUNG_UP_STATUS)

    def _record(self, scope: Scope, stats: RequestStats, status: int) -> None:
        """Counts and logs a request by its route's pattern, so that no text of the client's enters metrics or log."""
        route = getattr(scope.get("route"), "path", "unknown")
        self._metrics.record(stats, route, status)
        if not self._log_requests or (route in _POLLED_ROUTES and status == 200):
            return
        fields = {
            "id": stats.id[:_MAX_LOGGED_ID_LENGTH],
            "method": scope["method"] if scope["method"] in _KNOWN_METHODS else "other",
            "route": route,
            "status": status,
            "error": stats.error,
            "tenant": stats.tenant,
            "model": stats.model,
            "prompt_tokens": stats.prompt_tokens,
            "cached_tokens": stats.cached_tokens,
            "tier": stats.tier if stats.cached_tokens else None,
            "miss": stats.miss.reason if stats.miss else None,
            "completion_tokens": stats.completion_tokens or None,
            "first_token_ms": None if stats.first_token is None else _milliseconds(stats.first_token),
            "total_ms": _milliseconds(time.monotonic() - stats.began),
        }
        logger.info("request", extra={"fields": {name: value for name, value in fields.items() if value is not None}})


def _add_headers(response_start: Message, stats: RequestStats, *, is_anthropic: bool) -> None:
    """Adds the request's id, its rate limits, and its hit and miss to a response, replacing headers of those names."""
    # An upstream's own id stands, since its operator knows the request by that.
    upstream_id = dict(response_start["headers"]).get(b"x-request-id")
    if upstream_id:
        stats.id = upstream_id.decode()
    headers = stats.headers | {"x-request-id": stats.id}
    if stats.cached_tokens is not None:
        headers["x-preheat-cached-tokens"] = str(stats.cached_tokens)
        headers["x-preheat-cache-tier"] = stats.tier
    if is_anthropic:
        headers["request-id"] = stats.id
    if stats.miss:
        headers["x-preheat-miss-reason"] = stats.miss.reason
        if stats.miss.place:
            headers["x-preheat-miss-place"] = stats.miss.place
    if stats.lifetime:
        headers["x-preheat-cache-ttl"] = str(math.ceil(stats.lifetime))
    if stats.skipped:
        headers["x-preheat-skipped"] = _list_of_paths(stats.skipped)
    added = {name.encode(): value.encode() for name, value in headers.items()}
    kept = [(name, value) for name, value in response_start["headers"] if name not in added]
    response_start["headers"] = [*kept, *added.items()]


def _list_of_paths(json_paths: Sequence[str]) -> str:
    """Writes JSON paths as a header's value. They can hold a client's own keys, so they are bounded and escaped."""
    distinct = list(dict.fromkeys(json_paths))
    listed = [quote(json_path[:_MAX_PATH_LENGTH], safe="[]$") for json_path in distinct[:_MAX_LISTED_PATHS]]
    if len(distinct) > len(listed):
        listed.append(f"and {len(distinct) - len(listed)} more")
    return ", ".join(listed)


def _milliseconds(seconds: float) -> float:
    return round(seconds * 1000, 1)
