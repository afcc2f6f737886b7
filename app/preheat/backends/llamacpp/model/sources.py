"""Finds the GGUF file that a model's source names, on disk or on the Hugging Face hub."""

import glob
import os
import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from preheat.backends.llamacpp.model.gguf import SHARD_SUFFIX, is_gguf_file
from preheat.errors import StartupError
from preheat.utils.hub import find_model, list_files, split_pin

_HUB_NAME = re.compile(
    r"""
    (?P<host>(?:hf|huggingface)\.co/)?
    (?P<repository>\w[\w.-]*/\w[\w.-]*)
    (?: /(?P<file>.+\.gguf) | :(?P<tag>[\w.-]+) )?
    """,
    re.IGNORECASE | re.VERBOSE,
)
_DEFAULT_TAGS = ("Q4_K_M", "Q8_0")
_NOT_MODELS = ("mmproj", "imatrix", "mtp-", "dflash-", "eagle3-", "dspark-")  # projectors, statistics and drafts
_MAX_FILES_LISTED = 20  # in an error


def is_gguf(source: str) -> bool:
    """Says whether a model's source is meant for this backend. A bare `owner/name` is if it has only GGUF weights."""
    if os.path.exists(os.path.expanduser(source)):
        return is_gguf_file(source)
    unpinned, pin = split_pin(source)
    if unpinned.lower().endswith(".gguf"):
        return True
    hub_name = _HUB_NAME.fullmatch(unpinned)
    if hub_name is None:
        return False
    if hub_name["host"] or hub_name["tag"] or hub_name["repository"].lower().endswith("-gguf"):
        return True
    files = list_files(hub_name["repository"] + pin)
    return bool(_model_files(files)) and not any(file.endswith((".safetensors", ".onnx")) for file in files)


def find_gguf(source: str) -> Path:
    """Returns the path of the GGUF, or of its first shard. One on the hub is downloaded if need be.

    A name on the hub is `owner/name/file.gguf`, `owner/name:Q8_0` or `owner/name`. It may start with `hf.co/`, and may
    have an `@REVISION`.
    """
    if os.path.isfile(os.path.expanduser(source)):
        return Path(source).expanduser().absolute()
    unpinned, pin = split_pin(source)
    hub_name = _HUB_NAME.fullmatch(unpinned)
    if hub_name is None:
        raise StartupError(f"There is no file {source}. A GGUF on the hub is owner/name/file.gguf, or owner/name:Q8_0.")
    repository = hub_name["repository"] + pin
    tag = None if hub_name["tag"] == "latest" else hub_name["tag"]
    files = list_files(repository)
    chosen = hub_name["file"] or choose_file(files, tag)
    if chosen is None or chosen not in files:
        offered = ", ".join(_model_files(files)[:_MAX_FILES_LISTED]) or "none"
        wanted = hub_name["file"] or f"{tag or 'GGUF'} file"
        raise StartupError(f"{repository} has no {wanted}. Name one as {repository}/FILE.gguf. It has: {offered}.")
    first_shard = SHARD_SUFFIX.sub(r"-00001\g<ending>", chosen)
    all_shards = SHARD_SUFFIX.sub(r"-*\g<ending>", glob.escape(chosen))
    return find_model(repository, [all_shards]) / first_shard


def choose_file(files: Sequence[str], tag: str | None) -> str | None:
    """Chooses one of a repository's files, as llama.cpp does.

    That is the model with the tag in its name. With no tag, it is the Q4_K_M, or else the Q8_0, or else the first.
    """
    models = _model_files(files)
    wanted_tags = (tag,) if tag else _DEFAULT_TAGS
    for wanted in wanted_tags:
        # llama.cpp does not take an underscore before the tag, but some repositories have only such names.
        for separators in ("-./", "_"):
            pattern = re.compile(rf"(^|[{separators}]){re.escape(wanted)}[.-]", re.IGNORECASE)
            for model in models:
                if pattern.search(model):
                    return model
    return models[0] if models and not tag else None


def _model_files(files: Sequence[str]) -> list[str]:
    """Returns, in order, the files that llama-server could be given as its model."""

    def is_model(path: str) -> bool:
        name = PurePosixPath(path).name
        shard = SHARD_SUFFIX.search(path)
        is_first_shard = shard is None or int(shard["number"]) == 1
        return name.endswith(".gguf") and is_first_shard and not any(word in name for word in _NOT_MODELS)

    return sorted(filter(is_model, files))
