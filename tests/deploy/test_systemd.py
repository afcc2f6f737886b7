"""Tests the systemd unit without a running systemd: its validator reads it, and its commands run as plain processes."""

import configparser
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from preheat.config import Settings
from preheat.config.settings import DEFAULT_MODEL
from tests.support.chat import ask, post, user, words
from tests.support.manual import example_under
from tests.support.needs import program
from tests.support.server import Server, wait_until

UNIT = (Path(__file__).parents[2] / "docs" / "preheat.service").read_text()


def localized(text, root):
    """Puts this Python's environment in place of the installed one, and the other folders under `root`."""
    return re.sub(r"/(etc|var/lib)/preheat", rf"{root}\g<0>", text.replace("/opt/preheat", sys.prefix))


def service_section(unit):
    parser = configparser.ConfigParser(interpolation=None)
    parser.read_string(unit)
    return parser["Service"]


def test_systemd_finds_no_fault_in_the_unit(tmp_path):
    def complaints(unit):
        """A line that systemd ignores is only a warning, which leaves the exit status 0."""
        path = tmp_path / "preheat.service"
        path.write_text(localized(unit, tmp_path))
        command = [program("systemd-analyze", "Debian's systemd has it"), "verify", "--recursive-errors=no", path]
        result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        return result.returncode, result.stdout

    assert complaints(UNIT) == (0, "")
    assert "KillMood" in complaints(UNIT.replace("KillMode", "KillMood"))[1]


def test_systemd_waits_longer_than_the_drain():
    assert service_section(UNIT).getint("TimeoutStopSec") >= Settings().drain_time + 60


@pytest.mark.slow
def test_the_units_commands_serve_reload_and_stop_with_the_manuals_configuration(llama_server, gguf, tmp_path):
    service = service_section(localized(UNIT, tmp_path))
    config_path, config = re.search(
        r"cat >(\S+) <<'END'\n(.+)\nEND", localized(example_under("systemd"), tmp_path), re.DOTALL
    ).groups()
    Path(config_path).parent.mkdir(parents=True)
    Path(config_path).write_text(config.replace(DEFAULT_MODEL, str(gguf["llama"])))
    key_file = Path(re.search(r"file:([^\"]+)", config)[1])
    key_file.write_text("old\n")

    executable, subcommand, *arguments = shlex.split(service["ExecStart"])
    assert subcommand == "serve"
    environment = dict(assignment.split("=") for assignment in shlex.split(service["Environment"]))
    unset = {"PREHEAT_CACHE_DIR": "", "XDG_CACHE_HOME": ""}
    with Server(*arguments, command=[executable], env=unset | environment) as server:
        ask(server, "old", messages=user(words(300, 0)))
        key_file.write_text("new\n")
        subprocess.run(shlex.split(service["ExecReload"].replace("$MAINPID", str(server.process.pid))), check=True)
        wait_until(lambda: post(server, "old").status_code == 401)
        ask(server, "new")
        assert server.stop() == 0
    assert list((tmp_path / "var/lib" / service["StateDirectory"]).rglob("*.snapshot"))
