"""Tests docker/Dockerfile without a Docker engine: its stages are replayed in a folder that stands for the root.

The tests use stand-ins for whatever downloads. scripts/check-image replays the same steps with micromamba and pip.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from string import Template

import pytest

from tests.deploy.test_compose import ROOT, instructions
from tests.support.chat import ask, cached, prompt_tokens, text, user, words
from tests.support.server import Server

# This matches the empty string before the slash that opens an absolute path.
_ABSOLUTE_PATH = re.compile(r"""(?:^|(?<=[\s="':]))(?=/)""")


class Image:
    """The files and environment variables that result from replaying the Dockerfile.

    Every stage is built at `root` and then moved aside, so the last one has only what it copies from the others.
    """

    def __init__(self, folder, lay_base, skipped=("apt-get",)):
        """Builds the image in `folder`.

        `lay_base(name, root)` writes the files that stand in for a base image. A RUN instruction that mentions any
        of `skipped` is left out.
        """
        self.root = folder / "root"
        self._folder = folder
        self._stage = ""
        for name, rest in instructions():
            if name == "FROM":
                self._start_stage(rest, lay_base)
            elif name == "ARG":
                self._build_arguments |= self._variables(rest)
            elif name == "ENV":
                self.env |= self._variables(rest)
            elif name == "WORKDIR":
                self._workdir = Path(self._rooted(rest))
                self._workdir.mkdir(parents=True, exist_ok=True)
            elif name == "COPY":
                self._copy_files(rest)
            elif name == "RUN" and not any(word in rest for word in skipped):
                env = os.environ | self._build_arguments | self.env
                subprocess.run(["sh", "-c", self._rooted(rest)], cwd=self._workdir, env=env, check=True)
            elif name == "VOLUME":
                self.volumes = [Path(self._rooted(path)) for path in json.loads(rest)]
                for volume in self.volumes:
                    volume.mkdir(exist_ok=True)

    def _start_stage(self, line, lay_base):
        """Carries out a FROM instruction: moves the previous stage aside, and starts afresh from a base image."""
        if self._stage:
            self.root.rename(self._folder / self._stage)
        base, _, self._stage = line.partition(" AS ")
        (self.root / "usr/local/bin").mkdir(parents=True)
        lay_base(base, self.root)
        self.env = {"PATH": f"{self.root}/usr/local/bin:{os.defpath}"}
        self._build_arguments = {}
        self._workdir = self.root

    def _copy_files(self, line):
        """Carries out a COPY instruction, whose sources are in the repository or in an earlier stage."""
        *sources, target = line.split()
        origin = ROOT
        if line.startswith("--from="):
            stage = sources.pop(0).removeprefix("--from=")
            origin = self._folder / stage
        for source in sources:
            _copy(origin / source.lstrip("/"), self._workdir / self._rooted(target))

    def _rooted(self, line):
        """Returns the line with every absolute path moved under `root`."""
        return _ABSOLUTE_PATH.sub(str(self.root), line)

    def _variables(self, line):
        """Parses the NAME=VALUE pairs of an ARG or ENV instruction, and expands the variables in them."""
        pairs = shlex.split(self._rooted(line))
        return dict(Template(pair).substitute(self.env).split("=", 1) for pair in pairs)

    def which(self, program):
        """Returns the path at which the image's PATH finds a program."""
        return shutil.which(program, path=self.env["PATH"])

    def check_serves_a_gguf(self, launcher=()):
        """Checks that the image's `preheat` serves a GGUF, with cache hits before and after a restart.

        The server gets the image's variables and no others, but stays on loopback. `launcher` is a command that
        runs it, for example as another user.
        """
        assert self.which("llama-server") == f"{self.root}/usr/local/bin/llama-server"
        assert self.which("python") == f"{self.root}/opt/preheat/bin/python"
        model = shutil.copy(ROOT / "tests/fixtures/gguf/llama.gguf", self.root / "models")
        env = self.env | {"PREHEAT_HOST": "127.0.0.1"}
        command = [*launcher, "env", "-i", *map("=".join, env.items()), "preheat"]
        messages = user(words(300, 0))
        with Server(model, "--allow-remote", command=command) as server:
            first = ask(server, messages=messages)
            second = ask(server, messages=messages)
        with Server(model, "--allow-remote", command=command) as server:
            restarted = ask(server, messages=messages)
        assert cached(first) == 0
        for repeat in (second, restarted):
            assert (text(repeat), cached(repeat)) == (text(first), prompt_tokens(first) - 1)


def _copy(source, target):
    if source.is_dir():
        shutil.copytree(source, target, symlinks=True, dirs_exist_ok=True, ignore=shutil.ignore_patterns("__pycache__"))
    else:
        shutil.copy(source, target)


def _write_program(path, script):
    """Writes an executable shell script."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)


@pytest.fixture
def image(llama_server, tmp_path):
    """Builds the image without the network: what it would install is this machine's llama-server and Python."""
    python = shlex.quote(sys.executable)

    def lay_base(name, root):
        if "micromamba" in name:
            find_prefix = 'while [ "$1" != --prefix ]; do shift; done'
            install = f'mkdir -p "$2/bin"; ln -s {shlex.quote(llama_server)} {python} "$2/bin"'
            _write_program(root / "usr/local/bin/micromamba", f"set -e; {find_prefix}; {install}")
        elif not (tmp_path / "build").exists():  # this is the "build" stage, where pip would install preheat
            _write_program(root / "opt/preheat/bin/python", f'exec {python} "$@"')
            _write_program(root / "opt/preheat/bin/preheat", 'exec python -m preheat "$@"')

    return Image(tmp_path, lay_base, skipped=("apt-get", "pip install"))


@pytest.mark.slow
def test_the_image_serves_a_gguf_and_its_cache_outlives_a_restart(image):
    image.check_serves_a_gguf()


def test_the_image_asks_for_the_llama_cpp_that_ci_tests_and_not_for_cuda():
    tested_build = re.search(r"llama\.cpp=(\d+)", (ROOT / ".ci/run").read_text())[1]
    defaults = dict(rest.split("=") for name, rest in instructions() if name == "ARG")
    (install,) = (rest for name, rest in instructions() if name == "RUN" and "micromamba" in rest)
    assert f"llama.cpp={tested_build}=cpu*" in shlex.split(Template(install).substitute(defaults))
