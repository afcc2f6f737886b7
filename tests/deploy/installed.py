"""Checks an installed `preheat` command, which has none of the extras. .ci/installed runs it."""

import os
import subprocess
import sys

from tests.support.chat import ask, cached, prompt_tokens
from tests.support.models import EXPORTS, tiny
from tests.support.server import Server

if __name__ == "__main__":
    del os.environ["PYTHONPATH"]
    for device in ("cpu", "gpu"):
        with Server(tiny("qwen3"), "--device", device, "--device-cache", "4MiB", command=sys.argv[1:]) as server:
            assert cached(ask(server)) == 0
            assert cached(repeat := ask(server)) == prompt_tokens(repeat)
            assert server.stats()["models"]["qwen3"]["device"].startswith(device)
            server.http.get("/cache").raise_for_status()
    refused = subprocess.run([*sys.argv[1:], "serve", "--port", "0", EXPORTS / "llama"], capture_output=True, text=True)
    assert "needs the extra `onnx`" in refused.stderr, refused.stderr
    print(f"{sys.argv[1]} answers on both devices")
