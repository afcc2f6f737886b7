"""The models that tests use. tests/fixtures/make_references.py made the tiny ones."""

import json
import shutil
from pathlib import Path

FIXTURES = Path(__file__).parents[1] / "fixtures"
FAMILIES = sorted(folder.name for folder in (FIXTURES / "models").iterdir())
HYBRID = "lfm2"
EXPORTS = FIXTURES / "onnx"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TINY_END = 291  # <|im_end|> of the tiny Qwens


def tiny(family):
    return FIXTURES / "models" / family


def altered(family, folder, file="config.json", **changes):
    """A copy of a tiny model, with some keys of one JSON file changed."""
    shutil.copytree(tiny(family), folder, dirs_exist_ok=True)
    (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | changes))
    return folder
