"""Real Valkey or Redis servers on free loopback ports. The benchmarks use them too."""

import subprocess
import tempfile
from contextlib import ExitStack, suppress

import valkey

from tests.support.llama import free_port
from tests.support.server import wait_until


class Valkey:
    def __init__(self, program, *flags, config=()):
        self.port = free_port()
        self.url = f"valkey://127.0.0.1:{self.port}"
        self.client = valkey.Valkey(port=self.port)
        self._folder = tempfile.TemporaryDirectory(prefix="preheat-valkey-")
        own = ["--port", self.port, "--bind", "127.0.0.1", "--dir", self._folder.name, "--save", ""]
        self._command = list(map(str, [program, *config, *own, *flags]))
        self.start()

    @property
    def nodes(self):
        return [self]

    def start(self):
        self.process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL)
        wait_until(self._answers)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def _answers(self):
        if self.process.poll() is not None:
            raise RuntimeError(f"{self._command} exited with {self.process.returncode}")
        with suppress(valkey.ConnectionError):
            try:
                return self.client.ping()
            except valkey.AuthenticationError:
                return True

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self._folder.cleanup()


class Cluster(ExitStack):
    def __init__(self, program):
        super().__init__()
        buses = [free_port() for _ in range(3)]
        flags = ["--cluster-enabled", "yes", "--cluster-node-timeout", 1000, "--cluster-port"]
        self.nodes = [self.enter_context(Valkey(program, *flags, bus)) for bus in buses]
        self.url = self.nodes[0].url
        for at, (node, bus) in enumerate(zip(self.nodes, buses, strict=True)):
            node.client.execute_command("CLUSTER", "ADDSLOTSRANGE", 16384 * at // 3, 16384 * (at + 1) // 3 - 1)
            self.nodes[0].client.execute_command("CLUSTER", "MEET", "127.0.0.1", node.port, bus)
        wait_until(
            lambda: all(node.client.execute_command("CLUSTER INFO")["cluster_state"] == "ok" for node in self.nodes)
        )


def snapshot_keys(store):
    return [key for node in store.nodes for key in node.client.keys("preheat:1:snapshot:*")]
