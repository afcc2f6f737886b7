"""Checks that the manual's map of the code names only what exists."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "app" / "preheat"
ARCHITECTURE = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")


def test_every_path_in_the_architecture_exists():
    paths = re.findall(r"`([\w/]+(?:/|\.py|\.wgsl))`", ARCHITECTURE)
    assert paths
    assert [path for path in paths if not ((PACKAGE / path).exists() or (ROOT / path).exists())] == []


def test_every_step_of_the_request_is_defined_in_the_file_that_is_named():
    steps = re.findall(r"`([\w/]+\.py)`: `([\w.]+)`", ARCHITECTURE)
    assert steps
    for path, qualified_name in steps:
        source = (PACKAGE / path).read_text(encoding="utf-8")
        for name in qualified_name.split("."):
            assert re.search(rf"\b(class|def) {name}\b", source), f"{path} does not define {qualified_name}"
