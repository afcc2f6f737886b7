"""The makers' own chat templates, which `scripts/install test` unpacks from the trl package."""

import sys
from pathlib import Path

from tests.support.needs import missing

FOLDER = Path(sys.prefix, "chat-templates", "trl", "chat_templates")


def makers_template(name):
    if not FOLDER.is_dir():
        missing("the makers' chat templates are not installed; scripts/install test does that")
    return (FOLDER / f"{name}.jinja").read_text()
