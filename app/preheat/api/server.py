"""The server process: its socket, its banner, and an orderly end."""

import asyncio
import gc
import logging
import signal
import socket
from collections.abc import Callable
from contextlib import suppress
from types import FrameType

import uvicorn

from preheat.api.app import create_app
from preheat.api.auth import is_loopback
from preheat.api.connection import PATIENCE, LimitedConnection
from preheat.config import Settings
from preheat.errors import StartupError
from preheat.gateway import Gateway
from preheat.utils.units import format_duration, format_size

logger = logging.getLogger(__name__)

_LAST_WORDS_SECONDS = 10  # after the drain, for the errors of what it cut short to reach their clients


def serve(settings: Settings, reload: Callable[[], Settings] | None = None) -> None:
    """`reload` gives the settings anew, at SIGHUP."""
    if not (settings.tenants or settings.allow_remote or is_loopback(settings.host)):
        raise StartupError(
            f"With no tenants, anyone who reaches {settings.host} could use the server. Configure tenants, "
            "or pass --allow-remote."
        )
    # Bound first, so that a taken port is reported before a long download.
    with _bind(settings.host, settings.port) as listener:
        _raise_file_limit()
        _Server(Gateway(settings), reload).run([listener])


def _raise_file_limit() -> None:
    """A relayed stream takes two sockets, and the usual limit is 1,024."""
    with suppress(ImportError, ValueError, OSError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard % 2**63, 10240)), hard))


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
    def __init__(self, gateway: Gateway, reload: Callable[[], Settings] | None) -> None:
        config = uvicorn.Config(
            create_app(gateway),
            http=LimitedConnection,
            lifespan="off",
            ws="none",
            proxy_headers=False,
            log_config=None,
            log_level="warning",
            access_log=False,
            timeout_keep_alive=PATIENCE,
            timeout_graceful_shutdown=int(gateway.settings.drain_time) + _LAST_WORDS_SECONDS,
        )
        super().__init__(config)
        self._gateway = gateway
        self._read_settings = reload
        self._reloading: asyncio.Task[None] | None = None

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        try:
            if hasattr(signal, "SIGHUP"):
                asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, self._on_hangup)
            await self._gateway.start()
            gc.freeze()  # the index can be millions of objects, and each full collection would visit them all
            await super().serve(sockets)
        finally:
            await self._gateway.close()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        host, port = self.servers[0].sockets[0].getsockname()[:2]
        banner = _banner(self._gateway, f"[{host}]" if ":" in host else host, port)
        if self._gateway.settings.log_format == "json":
            logger.info(banner)
        else:
            print(banner, flush=True)

    def _on_hangup(self) -> None:
        async def reload(before: asyncio.Task[None] | None) -> None:
            if before:
                await before
            try:
                if self._read_settings:
                    await self._gateway.reload(await asyncio.to_thread(self._read_settings))
            except StartupError as error:
                logger.error("Nothing was reloaded: %s", error)

        self._reloading = asyncio.create_task(reload(self._reloading))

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
        await self._gateway.close()
        await drain


def _banner(gateway: Gateway, host: str, port: int) -> str:
    settings, backends, usage = gateway.settings, gateway.backends, gateway.cache.prefixes.usage()
    rows = [("model", f"{name}: {backend.summary}") for name, backend in backends.items()]
    rows += [("device", name) for name in dict.fromkeys(backend.device for backend in backends.values()) if name]
    if budgets := [f"{name} {format_size(tier.capacity_bytes)}" for name, tier in usage.items() if tier.capacity_bytes]:
        place = "memory" if gateway.cache.is_shared else "memory only"
        if "disk" in usage:
            place = f"{settings.cache_dir}{'' if usage['disk'].details['writable'] else ' (read-only for now)'}"
        if gateway.cache.is_shared:
            place += f" and in the shared cache{'' if gateway.cache.is_shared_tier_up else ' (down for now)'}"
        rows.append(("cache", ", ".join(budgets)))
        rows.append(
            ("prompts", f"stay in {place}, up to {format_duration(settings.cache_max_age)} after their last use")
        )
    rows.append(("figures", f"http://{host}:{port}/cache"))
    rows.append(("tenants", ", ".join(settings.tenants) or "open mode: each API key is a tenant"))
    return "\n".join([f"preheat is serving at http://{host}:{port}/v1", *(f"  {k:<8} {text}" for k, text in rows)])
