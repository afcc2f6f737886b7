"""Checks that a `preheat` command which was installed without any extras can serve a model.

.ci/installed runs this module with the command as its arguments. Pytest does not collect it.
"""

import os
import subprocess
import sys

from tests.support.chat import ask, cached, prompt_tokens
from tests.support.models import EXPORTS, tiny
from tests.support.server import Server


def check_serves_with_a_cache_hit(command, device):
    with Server(tiny("qwen3"), "--device", device, "--device-cache", "4MiB", command=command) as server:
        assert cached(ask(server)) == 0
        repeat = ask(server)
        assert cached(repeat) == prompt_tokens(repeat)
        assert server.stats()["models"]["qwen3"]["device"].startswith(device)
        server.http.get("/cache").raise_for_status()  # the dashboard's page has to be in the wheel


def check_names_the_missing_extra(command):
    refused = subprocess.run([*command, "serve", "--port", "0", EXPORTS / "llama"], capture_output=True, text=True)
    assert "needs the extra `onnx`" in refused.stderr, refused.stderr


def main():
    command = sys.argv[1:]
    del os.environ["PYTHONPATH"]  # the installed command must not import anything from this checkout
    for device in ("cpu", "gpu"):
        check_serves_with_a_cache_hit(command, device)
    check_names_the_missing_extra(command)
    print(f"{command[0]} answers on both devices")


if __name__ == "__main__":
    main()
