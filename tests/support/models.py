"""Locates the models that tests use. The tiny ones have random weights, from tests/fixtures/make_references.py."""

import json
import shutil
from pathlib import Path

FIXTURES = Path(__file__).parents[1] / "fixtures"
FAMILIES = sorted(folder.name for folder in (FIXTURES / "models").iterdir())
HYBRID = "lfm2"  # the family that has recurrent layers beside its attention layers
CHECKPOINTED = {"lfm2", "qwen3.5", "qwen3.5-moe", "gemma4", "gemma4-small"}  # These resume only at a checkpoint.
EXPORTS = FIXTURES / "onnx"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TINY_END = 291  # the id of <|im_end|>, which ends a reply of the tiny Qwen models


def tiny(family):
    """Returns the folder of a family's tiny checkpoint."""
    return FIXTURES / "models" / family


def tiny_token(character):
    """Returns the token id of a visible ASCII character in the tiny byte-level vocabularies, which start at "!"."""
    return ord(character) - ord("!")


def altered(family, folder, file="config.json", **changes):
    """Copies a tiny model into `folder`, sets some keys of one of its JSON files, and returns the folder."""
    shutil.copytree(tiny(family), folder, dirs_exist_ok=True)
    path = folder / file
    original = json.loads(path.read_text())
    path.write_text(json.dumps(original | changes))
    return folder
