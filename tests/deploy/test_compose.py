"""docker/, without a Docker engine: Compose checks the files, and their commands run as plain processes."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from preheat.utils.units import GIB
from tests.support.chat import ask, cached, explain, prompt_tokens, text, user, words
from tests.support.models import tiny
from tests.support.needs import missing
from tests.support.server import Server, bearer, wait_until
from tests.support.stores import Valkey

ROOT = Path(__file__).parents[2]
SECRETS = {"ADMIN_KEY": "admin", "TEAM_KEY": "team", "SALT_KEY": "salt", "VALKEY_PASSWORD": "password"}


def instructions():
    lines = (ROOT / "docker/Dockerfile").read_text().replace("\\\n", " ").splitlines()
    return [line.split(None, 1) for line in lines if line and not line.startswith("#")]


@pytest.fixture
def services():
    program = shutil.which("docker-compose") or missing("docker-compose is not on PATH; conda-forge has it")
    command = [program, "--file", "compose.yaml", "--file", "compose.nvidia.yaml", "config", "--format", "json"]
    env = os.environ | SECRETS | {"MODEL": str(tiny("qwen3"))}
    return json.loads(subprocess.check_output(command, cwd=ROOT / "docker", env=env))["services"]


def test_the_image_copies_what_exists_runs_valid_commands_and_is_not_root():
    included = (ROOT / "docker/Dockerfile.dockerignore").read_text().split()
    for name, rest in instructions():
        if name == "COPY" and not rest.startswith("--from"):
            assert all((ROOT / path).exists() and f"!{path}" in included for path in rest.split()[:-1])
        if name == "RUN":
            subprocess.run(["sh", "-n", "-c", rest], check=True)
    assert int(dict(instructions())["USER"]) > 0


def test_replicas_have_shared_memory_for_slot_files(services):
    assert all(int(services[name].get("shm_size", 0)) >= 4 * GIB for name in ("replica-a", "replica-b"))


def test_the_router_and_replicas_work_together(services, valkey_server, tmp_path):
    image, hosts = dict(instructions()), {}
    assert json.loads(image["ENTRYPOINT"]) == ["preheat", "serve"]

    def here(text):
        """With this machine's paths and ports for the containers'."""
        text = re.sub(r"(valkey|replica-.):\d+", lambda found: hosts[found[1]], text)
        if not text.startswith("/config/"):
            return text
        (tmp_path / Path(text).name).write_text(here((ROOT / "docker" / text[1:]).read_text()))
        return tmp_path / Path(text).name

    def start(name):
        env = {key: here(value) for key, value in services[name]["environment"].items()}
        assert "PREHEAT_HOST=0.0.0.0" in shlex.split(image["ENV"])  # a test stays on loopback
        server = stack.enter_context(Server(*map(here, services[name]["command"]), env=env))
        hosts[name] = server.url.removeprefix("http://")
        return server

    def is_healthy(host):
        _, *check = json.loads(image["HEALTHCHECK"].partition("CMD")[2].replace("8000", host.partition(":")[2]))
        return subprocess.run([sys.executable, *check], capture_output=True).returncode == 0

    with ExitStack() as stack:
        _, config, *flags = map(here, services["valkey"]["command"])
        hosts["valkey"] = f"127.0.0.1:{stack.enter_context(Valkey(valkey_server, *flags, config=[config])).port}"
        *replicas, router = map(start, ["replica-a", "replica-b", "router"])
        assert all(is_healthy(hosts[name]) for name in ("replica-a", "replica-b", "router"))

        messages = user(words(900, 0))
        first = ask(router, "team", messages=messages)
        holder = explain(router, "team", messages=messages)["replica"]
        replicas[holder].stop()
        assert not is_healthy(replicas[holder].url.removeprefix("http://"))
        second = ask(router, "team", messages=messages)
        assert (text(second), cached(second)) == (text(first), prompt_tokens(first))

        other = replicas[1 - holder]
        assert other.stats("admin")["tenants"]["team"]["tiers"]["shared"]["hit_tokens"] == cached(second)
        assert router.http.delete("/cache", headers=bearer("team")).status_code == 502  # one replica is away
        wait_until(lambda: not any(tier["bytes"] for tier in other.stats("team")["tiers"].values()))
