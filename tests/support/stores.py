"""These classes run real Valkey or Redis servers on free loopback ports, for the tests and the benchmarks."""

import subprocess
import tempfile
from contextlib import ExitStack

import valkey

from tests.support.llama import free_port
from tests.support.server import wait_until

_CLUSTER_NODES = 3
_CLUSTER_SLOTS = 16384


class Valkey:
    """This is one server, which saves nothing. A test may `kill` it, and `start` it again on the same port."""

    def __init__(self, program, *flags, config=()):
        """Starts the server. `config` may hold the path of a configuration file, which the flags override."""
        self.port = free_port()
        self.url = f"valkey://127.0.0.1:{self.port}"
        self.client = valkey.Valkey(port=self.port)
        self._folder = tempfile.TemporaryDirectory(prefix="preheat-valkey-")
        base_flags = ["--port", self.port, "--bind", "127.0.0.1", "--dir", self._folder.name, "--save", ""]
        self._command = list(map(str, [program, *config, *base_flags, *flags]))
        self.start()

    @property
    def nodes(self):
        """Returns a list of just this server, so that a test can treat it like a `Cluster`."""
        return [self]

    def start(self):
        self.process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL)
        wait_until(self._is_answering)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def _is_answering(self):
        if self.process.poll() is not None:
            raise RuntimeError(f"{self._command} exited with {self.process.returncode}")
        try:
            return self.client.ping()
        except valkey.AuthenticationError:  # A server that asks for a password is up.
            return True
        except valkey.ConnectionError:
            return False

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self._folder.cleanup()


class Cluster(ExitStack):
    """This is a cluster of three primaries, which split the hash slots evenly."""

    def __init__(self, program):
        super().__init__()
        bus_ports = [free_port() for _ in range(_CLUSTER_NODES)]
        flags = ["--cluster-enabled", "yes", "--cluster-node-timeout", 1000]
        self.nodes = [self.enter_context(Valkey(program, *flags, "--cluster-port", port)) for port in bus_ports]
        self.url = self.nodes[0].url
        for number, (node, bus_port) in enumerate(zip(self.nodes, bus_ports, strict=True)):
            first_slot = _CLUSTER_SLOTS * number // _CLUSTER_NODES
            last_slot = _CLUSTER_SLOTS * (number + 1) // _CLUSTER_NODES - 1
            node.client.execute_command("CLUSTER", "ADDSLOTSRANGE", first_slot, last_slot)
            self.nodes[0].client.execute_command("CLUSTER", "MEET", "127.0.0.1", node.port, bus_port)
        wait_until(self._has_formed)

    def _has_formed(self):
        return all(node.client.execute_command("CLUSTER INFO")["cluster_state"] == "ok" for node in self.nodes)


def snapshot_keys(store):
    """Returns the keys of all the snapshots in a `Valkey` or a `Cluster`."""
    return [key for node in store.nodes for key in node.client.keys("preheat:1:snapshot:*")]
