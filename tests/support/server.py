"""Runs a real `preheat serve` process on a free loopback port, for the tests and the benchmarks."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx

START_SECONDS = 600
POLL_SECONDS = 0.02
FAULTY = Path(__file__).with_name("faulty.py")  # a `program` for `Server`, with faults that a test can switch on


def clean_environment(**extra):
    """Returns this process's environment with `extra` added, and without the developer's own preheat settings."""
    return {key: value for key, value in os.environ.items() if not key.startswith("PREHEAT_")} | extra


def wait_until(condition, seconds=60):
    """Polls `condition` until its value is true, and returns that. The limit only keeps a broken test from hanging."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"still waiting after {seconds} s")
        time.sleep(POLL_SECONDS)
    return value


class Server:
    """A server in a child process, with a temporary cache folder. Leaving its `with` block stops it.

    `url` is its address, without /v1, and `http` is a client for that address.
    """

    def __init__(self, *arguments, env=None, program=("-m", "preheat"), command=None):
        """Starts `preheat serve` with these arguments, and waits until it listens.

        `program` is what this Python runs as `preheat`. `command` replaces both Python and the program.
        """
        self._folder = tempfile.TemporaryDirectory(prefix="preheat-server-")
        self._log = Path(self._folder.name, "log")
        launcher = command or [sys.executable, *map(str, program)]
        command_line = [*launcher, "serve", "--port", "0", *map(str, arguments)]
        self.cache_dir = Path(self._folder.name, "cache")  # a --cache-dir among the arguments overrides this
        env = clean_environment(**{"PREHEAT_CACHE_DIR": str(self.cache_dir)} | (env or {}))
        with self._log.open("w") as log:
            self.process = subprocess.Popen(command_line, stdout=log, stderr=log, env=env)
        try:
            self.url = wait_until(self._announced_url, START_SECONDS)
        except BaseException:
            self.process.kill()
            raise
        self.http = httpx.Client(base_url=self.url, timeout=START_SECONDS, trust_env=False)

    def _announced_url(self):
        """Returns the address in the server's banner, or None if the banner has not been printed yet."""
        if self.process.poll() is not None:
            raise RuntimeError(f"the server exited with {self.process.returncode}:\n{self.log}")
        found = re.search(r"serving at (http://\S+?)/v1", self.log)
        return found[1] if found else None

    @property
    def log(self):
        """Returns all that the server has written to its standard output and standard error."""
        return self._log.read_text()

    def stats(self, key=None):
        """Returns /cache/stats, as the holder of this API key sees it."""
        return self.http.get("/cache/stats", headers=bearer(key)).raise_for_status().json()

    def reload(self):
        """Sends SIGHUP, and waits until the log says whether the configuration was reloaded."""
        before = self.log.lower().count("reloaded")
        self.process.send_signal(signal.SIGHUP)
        wait_until(lambda: self.log.lower().count("reloaded") > before)

    def stop(self, seconds=60):
        """Sends SIGTERM and returns the exit status. A server that takes longer than `seconds` is killed."""
        self.process.terminate()
        try:
            return self.process.wait(seconds)
        finally:
            self.process.kill()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.http.close()
        self.stop()
        self._folder.cleanup()


def bearer(key):
    """Returns the headers that send this API key, or no headers if there is no key."""
    return {"Authorization": f"Bearer {key}"} if key else {}
