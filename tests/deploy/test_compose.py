"""Tests docker/ without a Docker engine: Compose parses the files, and their commands run as plain processes."""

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
    """Returns each instruction of the Dockerfile as its name and the rest of its line."""
    lines = (ROOT / "docker/Dockerfile").read_text().replace("\\\n", " ").splitlines()
    return [line.split(None, 1) for line in lines if line and not line.startswith("#")]


@pytest.fixture
def services():
    """Returns the services of the Compose files by name, as Compose itself resolves them."""
    program = shutil.which("docker-compose")
    if not program:
        missing("docker-compose is not on PATH; conda-forge has it")
    command = [program, "--file", "compose.yaml", "--file", "compose.nvidia.yaml", "config", "--format", "json"]
    env = os.environ | SECRETS | {"MODEL": str(tiny("qwen3"))}
    return json.loads(subprocess.check_output(command, cwd=ROOT / "docker", env=env))["services"]


def test_the_image_copies_only_files_that_exist_and_are_in_its_build_context():
    ignore_rules = (ROOT / "docker/Dockerfile.dockerignore").read_text().split()
    for name, rest in instructions():
        if name == "COPY" and not rest.startswith("--from"):
            *sources, _ = rest.split()
            assert all((ROOT / path).exists() and f"!{path}" in ignore_rules for path in sources)


def test_the_images_commands_are_valid_shell():
    for name, rest in instructions():
        if name == "RUN":
            subprocess.run(["sh", "-n", "-c", rest], check=True)


def test_the_image_does_not_run_as_root():
    assert int(dict(instructions())["USER"]) > 0


def test_replicas_have_shared_memory_for_slot_files(services):
    assert all(int(services[name].get("shm_size", 0)) >= 4 * GIB for name in ("replica-a", "replica-b"))


@pytest.mark.slow
def test_the_router_and_replicas_work_together(services, valkey_server, tmp_path):
    image = dict(instructions())
    addresses = {}  # the loopback address of each service that has been started
    assert json.loads(image["ENTRYPOINT"]) == ["preheat", "serve"]

    def localized(value):
        """Swaps containers' addresses for local ones, and the path of a mounted file for that of a localized copy."""
        value = re.sub(r"(valkey|replica-.):\d+", lambda found: addresses[found[1]], value)
        if not value.startswith("/config/"):
            return value
        original = ROOT / "docker" / value.removeprefix("/")
        copy = tmp_path / original.name
        copy.write_text(localized(original.read_text()))
        return copy

    def start(name):
        """Runs a service's command as a local server."""
        env = {key: localized(value) for key, value in services[name]["environment"].items()}
        assert "PREHEAT_HOST=0.0.0.0" in shlex.split(image["ENV"])  # it is not applied, so the test stays on loopback
        server = stack.enter_context(Server(*map(localized, services[name]["command"]), env=env))
        addresses[name] = server.url.removeprefix("http://")
        return server

    def is_healthy(address):
        """Runs the image's health check against the server at this address."""
        port = address.partition(":")[2]
        command = image["HEALTHCHECK"].partition("CMD")[2].replace("8000", port)
        _python, *arguments = json.loads(command)
        return subprocess.run([sys.executable, *arguments], capture_output=True).returncode == 0

    with ExitStack() as stack:
        _, config, *flags = map(localized, services["valkey"]["command"])
        store = stack.enter_context(Valkey(valkey_server, *flags, config=[config]))
        addresses["valkey"] = f"127.0.0.1:{store.port}"
        *replicas, router = map(start, ["replica-a", "replica-b", "router"])
        assert all(is_healthy(addresses[name]) for name in ("replica-a", "replica-b", "router"))

        # When the replica that holds a prompt stops, the other one loads the prompt from Valkey.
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
