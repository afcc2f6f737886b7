"""Reads the manual's examples, so that tests run what users copy."""

import re
from pathlib import Path

OPERATIONS = Path(__file__).parents[2] / "docs" / "operations.md"


def example_under(heading):
    """Returns the first block of code under a heading of the page on operations."""
    section = OPERATIONS.read_text(encoding="utf-8").split(f"\n## {heading}\n")[1]
    return re.search(r"```\w+\n(.+?)```", section, re.DOTALL)[1]
