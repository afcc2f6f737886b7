"""Gives each request a meter and an id, and counts and logs it when it ends."""

import logging
import time

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from preheat.api.routes.metrics import Metrics
from preheat.telemetry.request_stats import RequestStats

logger = logging.getLogger("preheat.requests")

_HUNG_UP = 499  # as nginx has it
_METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")
_POLLED = ("/health", "/metrics", "/cache/stats")


def stats_of(scope: Scope) -> RequestStats:
    request_stats: RequestStats = scope["request_stats"]
    return request_stats


class AccessLogMiddleware:
    def __init__(self, app: ASGIApp, metrics: Metrics, *, logs: bool) -> None:
        self._app = app
        self._metrics = metrics
        self._logs = logs

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["request_stats"] = request_stats = RequestStats()
        status, is_whole = _HUNG_UP, False

        async def watch(message: Message) -> None:
            nonlocal status, is_whole
            if message["type"] == "http.response.start":
                status = message["status"]
                # An upstream's own id stands, since its operator knows the request by that.
                request_stats.id = dict(message["headers"]).get(b"x-request-id", b"").decode() or request_stats.id
                headers = request_stats.headers | {"x-request-id": request_stats.id}
                if request_stats.cached_tokens is not None:
                    headers |= {
                        "x-preheat-cached-tokens": str(request_stats.cached_tokens),
                        "x-preheat-cache-tier": request_stats.tier,
                    }
                own = {name.encode(): value.encode() for name, value in headers.items()}
                message["headers"] = [*(pair for pair in message["headers"] if pair[0] not in own), *own.items()]
            else:
                is_whole = not message.get("more_body")
            await send(message)

        try:
            await self._app(scope, receive, watch)
        except Exception:
            status, is_whole, request_stats.error = 500, True, "internal"
            raise
        finally:
            self._end(scope, request_stats, status if is_whole else _HUNG_UP)

    def _end(self, scope: Scope, request_stats: RequestStats, status: int) -> None:
        """A client's own spelling of a method or a path is its text, and stays out of both."""
        route = getattr(scope.get("route"), "path", "unknown")
        self._metrics.record(request_stats, route, status)
        if not self._logs or (route in _POLLED and status == 200):
            return
        fields = {
            "id": request_stats.id[:100],
            "method": scope["method"] if scope["method"] in _METHODS else "other",
            "route": route,
            "status": status,
            "error": request_stats.error,
            "tenant": request_stats.tenant,
            "model": request_stats.model,
            "prompt_tokens": request_stats.prompt_tokens,
            "cached_tokens": request_stats.cached_tokens,
            "tier": request_stats.tier if request_stats.cached_tokens else None,
            "completion_tokens": request_stats.completion_tokens or None,
            "first_token_ms": request_stats.first_token and round(request_stats.first_token * 1000, 1),
            "total_ms": round((time.monotonic() - request_stats.began) * 1000, 1),
        }
        logger.info("request", extra={"fields": {name: own for name, own in fields.items() if own is not None}})
