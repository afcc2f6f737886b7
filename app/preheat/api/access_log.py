"""Gives each request a meter and an id, and counts and logs it when it ends."""

import logging
import time

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from preheat.api.routes.metrics import Metrics
from preheat.telemetry.request_stats import Meter

logger = logging.getLogger("preheat.requests")

_HUNG_UP = 499  # as nginx has it
_METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")
_POLLED = ("/health", "/metrics", "/cache/stats")


def meter_of(scope: Scope) -> Meter:
    meter: Meter = scope["meter"]
    return meter


class Observe:
    def __init__(self, app: ASGIApp, metrics: Metrics, *, logs: bool) -> None:
        self._app = app
        self._metrics = metrics
        self._logs = logs

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["meter"] = meter = Meter()
        status, is_whole = _HUNG_UP, False

        async def watch(message: Message) -> None:
            nonlocal status, is_whole
            if message["type"] == "http.response.start":
                status = message["status"]
                # An upstream's own id stands, since its operator knows the request by that.
                meter.id = dict(message["headers"]).get(b"x-request-id", b"").decode() or meter.id
                headers = meter.headers | {"x-request-id": meter.id}
                if meter.cached_tokens is not None:
                    headers |= {"x-preheat-cached-tokens": str(meter.cached_tokens), "x-preheat-cache-tier": meter.tier}
                own = {name.encode(): value.encode() for name, value in headers.items()}
                message["headers"] = [*(pair for pair in message["headers"] if pair[0] not in own), *own.items()]
            else:
                is_whole = not message.get("more_body")
            await send(message)

        try:
            await self._app(scope, receive, watch)
        except Exception:
            status, is_whole, meter.error = 500, True, "internal"
            raise
        finally:
            self._end(scope, meter, status if is_whole else _HUNG_UP)

    def _end(self, scope: Scope, meter: Meter, status: int) -> None:
        """A client's own spelling of a method or a path is its text, and stays out of both."""
        route = getattr(scope.get("route"), "path", "unknown")
        self._metrics.record(meter, route, status)
        if not self._logs or (route in _POLLED and status == 200):
            return
        fields = {
            "id": meter.id[:100],
            "method": scope["method"] if scope["method"] in _METHODS else "other",
            "route": route,
            "status": status,
            "error": meter.error,
            "tenant": meter.tenant,
            "model": meter.model,
            "prompt_tokens": meter.prompt_tokens,
            "cached_tokens": meter.cached_tokens,
            "tier": meter.tier if meter.cached_tokens else None,
            "completion_tokens": meter.completion_tokens or None,
            "first_token_ms": meter.first_token and round(meter.first_token * 1000, 1),
            "total_ms": round((time.monotonic() - meter.began) * 1000, 1),
        }
        logger.info("request", extra={"fields": {name: own for name, own in fields.items() if own is not None}})
