"""A plain llama-server on a free loopback port. The benchmarks use it too."""

import socket
import subprocess
from contextlib import suppress

import httpx

from tests.support.server import START_SECONDS, wait_until


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class PlainLlama:
    def __init__(self, program, model, *flags, port=None):
        self.port = port or free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        command = [program, "-m", model, "--port", self.port, *flags]
        self.process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        no_reuse = httpx.Limits(max_keepalive_connections=0)  # it closes a connection after a stream, unannounced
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

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.http.close()
        self.process.kill()
        self.process.wait()
