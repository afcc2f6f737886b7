"""A program written against a release keeps working. Add a list for each release, and never make an old one again."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.server import START_SECONDS, clean_environment

ROOT = Path(__file__).parents[2]
RELEASED_LISTS = sorted(Path(__file__).with_name("fixtures").glob("interface-*.json"))


@pytest.fixture(scope="module")
def interface_today(valkey_server, llama_server):
    """The list is made in a process of its own, since the command line sets up logging for its whole process."""
    command = [sys.executable, "-m", "tests.released.interface"]
    result = subprocess.run(
        command, cwd=ROOT, env=clean_environment(), capture_output=True, text=True, timeout=START_SECONDS
    )
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_everything_that_a_release_offered_is_still_offered(interface_today):
    """This is one test, so that only one of the suite's workers makes the list."""
    assert RELEASED_LISTS
    lost = [
        f"{path.name}, {section}: {entry}"
        for path in RELEASED_LISTS
        for section, entries in json.loads(path.read_text()).items()
        for entry in entries
        if entry not in interface_today[section]
    ]
    assert not lost, "\n".join(["These were released, and are gone or have changed:", *lost])
