"""docker/Dockerfile, without a Docker engine: its stages are replayed in a folder that stands for the root.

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
from tests.support.needs import missing
from tests.support.server import Server

_ABSOLUTE_PATH = re.compile(r"""(?:^|(?<=[\s="':]))(?=/)""")


class Image:
    """Every stage is built at `root` and then moved aside, so the last one has only what it copies."""

    def __init__(self, folder, lay_base, skipped=("apt-get",)):
        """`lay_base(name, root)` stands in for a base image. A RUN that mentions any of `skipped` is left out."""
        self.root = folder / "root"
        stage = ""
        for name, rest in instructions():
            if name == "FROM":
                if stage:
                    self.root.rename(folder / stage)
                base, _, stage = rest.partition(" AS ")
                (self.root / "usr/local/bin").mkdir(parents=True)
                lay_base(base, self.root)
                self.env, arguments, workdir = {"PATH": f"{self.root}/usr/local/bin:{os.defpath}"}, {}, self.root
            elif name == "ARG":
                arguments |= self._variables(rest)
            elif name == "ENV":
                self.env |= self._variables(rest)
            elif name == "WORKDIR":
                workdir = Path(self._rooted(rest))
                workdir.mkdir(parents=True, exist_ok=True)
            elif name == "COPY":
                *sources, target = rest.split()
                origin = folder / sources.pop(0).removeprefix("--from=") if rest.startswith("--from=") else ROOT
                for source in sources:
                    _copy(origin / source.lstrip("/"), workdir / self._rooted(target))
            elif name == "RUN" and not any(word in rest for word in skipped):
                env = os.environ | arguments | self.env
                subprocess.run(["sh", "-c", self._rooted(rest)], cwd=workdir, env=env, check=True)
            elif name == "VOLUME":
                self.volumes = [Path(self._rooted(path)) for path in json.loads(rest)]
                for volume in self.volumes:
                    volume.mkdir(exist_ok=True)

    def _rooted(self, line):
        return _ABSOLUTE_PATH.sub(str(self.root), line)

    def _variables(self, line):
        return dict(Template(pair).substitute(self.env).split("=", 1) for pair in shlex.split(self._rooted(line)))

    def which(self, program):
        return shutil.which(program, path=self.env["PATH"])

    def check_serves_a_gguf(self, launcher=()):
        """The server gets the image's variables and no others, but stays on loopback."""
        assert self.which("llama-server") == f"{self.root}/usr/local/bin/llama-server"
        assert self.which("python") == f"{self.root}/opt/preheat/bin/python"
        model = shutil.copy(ROOT / "tests/fixtures/gguf/llama.gguf", self.root / "models")
        env = self.env | {"PREHEAT_HOST": "127.0.0.1"}
        command = [*launcher, "env", "-i", *map("=".join, env.items()), "preheat"]
        messages = user(words(300, 0))
        with Server(model, "--allow-remote", command=command) as server:
            first, second = ask(server, messages=messages), ask(server, messages=messages)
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
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)


@pytest.fixture
def image(tmp_path):
    llama_server = shutil.which("llama-server") or missing("llama-server is not on PATH; conda-forge has it")
    python = shlex.quote(sys.executable)

    def lay_base(name, root):
        if "micromamba" in name:
            find_prefix = 'while [ "$1" != --prefix ]; do shift; done'
            install = f'mkdir -p "$2/bin"; ln -s {shlex.quote(llama_server)} {python} "$2/bin"'
            _write_program(root / "usr/local/bin/micromamba", f"set -e; {find_prefix}; {install}")
        elif not (tmp_path / "build").exists():
            _write_program(root / "opt/preheat/bin/python", f'exec {python} "$@"')
            _write_program(root / "opt/preheat/bin/preheat", 'exec python -m preheat "$@"')

    return Image(tmp_path, lay_base, skipped=("apt-get", "pip install"))


def test_the_image_serves_a_gguf_and_its_cache_outlives_a_restart(image):
    image.check_serves_a_gguf()


def test_the_image_asks_for_the_llama_cpp_that_ci_tests_and_not_for_cuda():
    tested = re.search(r"llama\.cpp=(\d+)", (ROOT / ".ci/run").read_text())[1]
    defaults = dict(rest.split("=") for name, rest in instructions() if name == "ARG")
    (install,) = (rest for name, rest in instructions() if name == "RUN" and "micromamba" in rest)
    assert f"llama.cpp={tested}=cpu*" in shlex.split(Template(install).substitute(defaults))
