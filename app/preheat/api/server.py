"""This module runs the server process: it binds the socket, reloads at SIGHUP, and drains before it exits."""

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
from preheat.api.banner import banner_text
from preheat.api.connection import CLIENT_TIMEOUT_SECONDS, LimitedConnection
from preheat.config import Settings
from preheat.errors import StartupError
from preheat.gateway import Gateway
from preheat.utils.memory import share_one_heap

logger = logging.getLogger(__name__)

_WANTED_OPEN_FILES = 10_240
_GRACE_SECONDS = 10
"""After the drain, the requests that it cut short get this long to send their errors to their clients."""


def serve(settings: Settings, reload: Callable[[], Settings] | None = None) -> None:
    """Serves until SIGTERM or SIGINT. At each SIGHUP it calls `reload`, which reads the settings again."""
    if not (settings.tenants or settings.allow_remote or is_loopback(settings.host)):
        raise StartupError(
            f"With no tenants, anyone who reaches {settings.host} could use the server. Configure tenants, "
            "or pass --allow-remote."
        )
    # The socket is bound first, so that a taken port is reported before a long download.
    with _bind(settings.host, settings.port) as listener:
        _raise_file_limit()
        share_one_heap()
        _Server(Gateway(settings), reload).run([listener])


def _raise_file_limit() -> None:
    """Raises the limit on open files, which is often 1,024, since each relayed stream takes two sockets."""
    with suppress(ImportError, ValueError, OSError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = _WANTED_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _WANTED_OPEN_FILES)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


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
    """It starts the gateway before uvicorn accepts connections, and closes it after the drain."""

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
            timeout_keep_alive=CLIENT_TIMEOUT_SECONDS,
            timeout_graceful_shutdown=int(gateway.settings.drain_time) + _GRACE_SECONDS,
        )
        super().__init__(config)
        self._gateway = gateway
        self._read_settings = reload
        self._reload_wanted = asyncio.Event()

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        try:
            if hasattr(signal, "SIGHUP"):
                asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, self._reload_wanted.set)
            await self._gateway.start()
            gc.freeze()  # the index can be millions of objects, and each full collection would visit them all
            reloader = asyncio.create_task(self._reload_when_wanted())
            try:
                await super().serve(sockets)
            finally:
                reloader.cancel()
        finally:
            await self._gateway.close()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        host, port = self.servers[0].sockets[0].getsockname()[:2]
        banner = banner_text(self._gateway, f"[{host}]" if ":" in host else host, port)
        if self._gateway.settings.log_format == "json":
            logger.info(banner)
        else:
            print(banner, flush=True)

    async def _reload_when_wanted(self) -> None:
        """Reloads the settings after each SIGHUP. One that came during start-up is served first."""
        while self._read_settings:
            await self._reload_wanted.wait()
            self._reload_wanted.clear()
            try:
                await self._gateway.reload(await asyncio.to_thread(self._read_settings))
            except StartupError as error:
                logger.error("Nothing was reloaded: %s", error)
            except Exception:  # a revoked key would stay valid if one failure ended all later reloads
                logger.exception("The reload failed")

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Unlike uvicorn's, this leaves the exit status 0. A second signal ends the drain."""
        self.force_exit = self.should_exit
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        seconds = self._gateway.settings.drain_time
        if self.server_state.tasks:
            logger.info("Stopping: %d requests get %g s to finish", len(self.server_state.tasks), seconds)
        for backend in self._gateway.backends.values():
            backend.begin_drain()
        drain = asyncio.create_task(super().shutdown(sockets))
        await asyncio.wait([drain], timeout=seconds)
        await self._gateway.close()
        await drain
