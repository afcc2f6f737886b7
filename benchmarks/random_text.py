"""Gives a random model a tokenizer of a published vocabulary's size, made from SmolLM2's."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from preheat.utils.hub import read_json


class Markers(NamedTuple):
    """The tokens that a family's chat template needs."""

    start: str
    end_of_turn: str
    others: tuple[str, ...]


QWEN_MARKERS = Markers("<|im_start|>", "<|im_end|>", ("<think>", "</think>"))
GEMMA_MARKERS = Markers("<bos>", "<turn|>", ("<|turn>", "<|think|>", "<|channel>", "<channel|>"))


def add_text_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub id or a folder")
    parser.add_argument("--template", type=Path, help="a chat template to use in place of the tokenizer's")


def padded_vocabulary(tokens: Sequence[str], markers: Markers, size: int) -> list[str]:
    """Returns the tokens, then the markers that they lack, and then fillers, which no text is encoded to."""
    missing = [marker for marker in (markers.start, markers.end_of_turn, *markers.others) if marker not in tokens]
    fillers = size - len(tokens) - len(missing)
    if fillers < 0:
        raise SystemExit(f"The tokenizer has more tokens than the model's {size}. Name another with --tokenizer.")
    return [*tokens, *missing, *(f"unused{number}" for number in range(fillers))]


def whole_words(tokens: Sequence[str]) -> NDArray[np.bool_]:
    """Says which tokens are a space and letters. A reply made of these is text, and never ends."""
    return np.array([token[0] == "Ġ" and token[1:].isascii() and token[1:].isalpha() for token in tokens])


def write_text_files(folder: Path, source: Path, markers: Markers, size: int, template: str | None) -> list[str]:
    """Writes the tokenizer of `source` padded to `size`, with its own template if none is given. Returns its tokens."""
    tokenizer = read_json(source / "tokenizer.json")
    added = {token["content"]: token for token in tokenizer["added_tokens"]}
    ids = tokenizer["model"]["vocab"] | {spelling: token["id"] for spelling, token in added.items()}
    tokens = padded_vocabulary(sorted(ids, key=ids.get), markers, size)
    ids = tokenizer["model"]["vocab"] = {token: number for number, token in enumerate(tokens)}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    for marker in (markers.start, markers.end_of_turn, *markers.others):
        if marker not in added:
            tokenizer["added_tokens"].append({"id": ids[marker], "content": marker, "special": True, **flags})
    config = {
        "bos_token": markers.start,
        "eos_token": markers.end_of_turn,
        "chat_template": template or read_json(source / "tokenizer_config.json")["chat_template"],
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=2))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": ids[markers.end_of_turn]}))
    return tokens
