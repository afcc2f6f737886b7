"""The server process: its socket, its banner, and an orderly end."""

import asyncio
import gc
import logging
import socket
from contextlib import closing
from types import FrameType

import uvicorn

from preheat.api.app import create_app
from preheat.api.auth import is_loopback
from preheat.config import Settings
from preheat.errors import StartupError
from preheat.gateway import Gateway
from preheat.units import format_duration, format_size

logger = logging.getLogger(__name__)

_LAST_WORDS_SECONDS = 10  # after the drain, for the errors of what it cut short to reach their clients


def serve(settings: Settings) -> None:
    if not (settings.tenants or settings.allow_remote or is_loopback(settings.host)):
        raise StartupError(
            f"With no tenants, anyone who reaches {settings.host} could use the server. Configure tenants, "
            "or pass --allow-remote."
        )
    # Bound first, so that a taken port is reported before a long download.
    with _bind(settings.host, settings.port) as listener, closing(Gateway(settings)) as gateway:
        gc.freeze()  # the index can be millions of objects, and each full collection would visit them all
        _Server(gateway).run([listener])


def _bind(host: str, port: int) -> socket.socket:
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except (OSError, TypeError) as error:
        listener.close()
        raise StartupError(f"Cannot listen on {host}, port {port}: {error}. Change --host or --port.") from error
    return listener


class _Server(uvicorn.Server):
    def __init__(self, gateway: Gateway) -> None:
        config = uvicorn.Config(
            create_app(gateway),
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="warning",
            access_log=False,
            timeout_keep_alive=75,  # longer than clients' pools keep a connection, so they close first
            timeout_graceful_shutdown=int(gateway.settings.drain_time) + _LAST_WORDS_SECONDS,
        )
        super().__init__(config)
        self._gateway = gateway

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        host, port = self.servers[0].sockets[0].getsockname()[:2]
        print(_banner(self._gateway, f"[{host}]" if ":" in host else host, port), flush=True)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Unlike uvicorn's, this leaves the exit status 0. A second signal ends the drain."""
        self.force_exit = self.should_exit
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        seconds = self._gateway.settings.drain_time
        if self.server_state.tasks:
            logger.info("Stopping: %d requests get %g s to finish", len(self.server_state.tasks), seconds)
        drain = asyncio.create_task(super().shutdown(sockets))
        await asyncio.wait([drain], timeout=seconds)
        await asyncio.to_thread(self._gateway.close)
        await drain


def _banner(gateway: Gateway, host: str, port: int) -> str:
    tenants, usage = gateway.settings.tenants, gateway.cache.usage()
    rows = [("model", f"{name}: {backend.summary}") for name, backend in gateway.backends.items()]
    rows += [("device", name) for name in dict.fromkeys(backend.device for backend in gateway.backends.values())]
    budgets = (f"{name} {format_size(tier.capacity_bytes)}" for name, tier in usage.items())
    rows.append(("cache", ", ".join(budgets)))
    age = f"up to {format_duration(gateway.settings.cache_max_age)} after their last use"
    if "disk" not in usage:
        rows.append(("prompts", f"stay in memory only, {age}"))
    else:
        locked = "" if usage["disk"].details["writable"] else " (read-only for now)"
        rows.append(("prompts", f"stay in {gateway.settings.cache_dir}{locked}, {age}"))
    rows.append(("tenants", ", ".join(tenants) or "open mode: each API key has a cache of its own"))
    lines = [f"  {label:<8} {text}" for label, text in rows]
    return "\n".join([f"preheat is serving at http://{host}:{port}/v1", *lines])
