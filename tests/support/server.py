"""A real `preheat serve` process on a free loopback port. The benchmarks use it too."""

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
FAULTY = Path(__file__).with_name("faulty.py")


def clean_environment(**extra):
    return {key: value for key, value in os.environ.items() if not key.startswith("PREHEAT_")} | extra


def wait_until(condition, seconds=60):
    """Polls for a true value, and returns it. The limit only keeps a broken test from hanging."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"still waiting after {seconds} s")
        time.sleep(0.02)
    return value


class Server:
    def __init__(self, *arguments, env=None, program=("-m", "preheat"), command=None):
        self._folder = tempfile.TemporaryDirectory(prefix="preheat-server-")
        self._log = Path(self._folder.name, "log")
        command = [*(command or [sys.executable, *map(str, program)]), "serve", "--port", "0", *map(str, arguments)]
        self.cache_dir = Path(self._folder.name, "cache")  # unless the arguments name one
        env = clean_environment(PREHEAT_CACHE_DIR=str(self.cache_dir), **env or {})
        with self._log.open("w") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log, env=env)
        try:
            self.url = wait_until(self._announced_url, START_SECONDS)
        except BaseException:
            self.process.kill()
            raise
        self.http = httpx.Client(base_url=self.url, timeout=START_SECONDS, trust_env=False)

    def _announced_url(self):
        if self.process.poll() is not None:
            raise RuntimeError(f"the server exited with {self.process.returncode}:\n{self.log}")
        found = re.search(r"serving at (http://\S+?)/v1", self.log)
        return found and found[1]

    @property
    def log(self):
        return self._log.read_text()

    def stats(self, key=None):
        return self.http.get("/cache/stats", headers=bearer(key)).raise_for_status().json()

    def reload(self):
        """SIGHUP, and a wait for the outcome."""
        before = self.log.lower().count("reloaded")
        self.process.send_signal(signal.SIGHUP)
        wait_until(lambda: self.log.lower().count("reloaded") > before)

    def stop(self, seconds=60):
        """SIGTERM. Returns the exit status."""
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
    return {"Authorization": f"Bearer {key}"} if key else {}
