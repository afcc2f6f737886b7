"""This module reads the model makers' own chat templates, which `scripts/install test` unpacks from trl."""

import sys
from pathlib import Path

from tests.support.needs import missing

_FOLDER = Path(sys.prefix, "chat-templates", "trl", "chat_templates")


def makers_template(name):
    """Returns a template's source. If the templates are not installed, the test is reported as missing them."""
    if not _FOLDER.is_dir():
        missing("the makers' chat templates are not installed; scripts/install test does that")
    return (_FOLDER / f"{name}.jinja").read_text()
