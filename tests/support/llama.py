"""Runs llama-server with no preheat in front of it, for tests and benchmarks to compare with."""

import socket
import subprocess
from contextlib import suppress

import httpx

from tests.support.server import START_SECONDS, wait_until


def free_port():
    """Returns a loopback port that was free a moment ago."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class PlainLlama:
    """A llama-server on a loopback port. It is up once it is constructed, and is killed when its `with` block ends."""

    def __init__(self, program, model, *flags, port=None):
        self.port = port or free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        command = [program, "-m", model, "--port", self.port, *flags]
        self.process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        # llama-server closes a connection after a stream without saying so.
        no_reuse = httpx.Limits(max_keepalive_connections=0)
        self.http = httpx.Client(base_url=self.url, timeout=START_SECONDS, trust_env=False, limits=no_reuse)
        try:
            wait_until(self._is_up, START_SECONDS)
        except BaseException:
            self.process.kill()
            raise

    def _is_up(self):
        if self.process.poll() is not None:
            raise RuntimeError(f"llama-server exited with {self.process.returncode}")
        with suppress(httpx.TransportError):
            return self.http.get("/health").status_code == 200
        return False

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.http.close()
        self.process.kill()
        self.process.wait()
