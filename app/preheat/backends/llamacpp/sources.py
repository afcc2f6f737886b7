"""Finds a GGUF file, on disk or on the hub."""

import glob
import os
import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from preheat.backends.llamacpp.gguf import SHARD, is_gguf_file
from preheat.errors import StartupError
from preheat.utils.hub import find_model, list_files

_ON_HUB = re.compile(
    r"(?P<host>(?:hf|huggingface)\.co/)?(?P<repo>\w[\w.-]*/\w[\w.-]*)"
    r"(?:/(?P<file>.+\.gguf)|:(?P<tag>[\w.-]+)|(?<=-gguf)|(?(host)|(?!)))",
    re.IGNORECASE,
)
_DEFAULT_TAGS = ("Q4_K_M", "Q8_0")
_NOT_MODELS = ("mmproj", "imatrix", "mtp-", "dflash-", "eagle3-", "dspark-")  # projectors, statistics and drafts


def is_gguf(source: str) -> bool:
    if os.path.exists(os.path.expanduser(source)):
        return is_gguf_file(source)
    return bool(_ON_HUB.fullmatch(source)) or source.lower().endswith(".gguf")


def find_gguf(source: str) -> Path:
    """On the hub it is `owner/name/file.gguf`, `owner/name:Q8_0` or `owner/name-GGUF`, after `hf.co/` or not."""
    if os.path.isfile(os.path.expanduser(source)):
        return Path(source).expanduser().absolute()
    named = _ON_HUB.fullmatch(source)
    if named is None:
        raise StartupError(f"There is no file {source}. A GGUF on the hub is owner/name/file.gguf, or owner/name:Q8_0.")
    repository, tag = named["repo"], None if named["tag"] == "latest" else named["tag"]
    files = list_files(repository)
    chosen = named["file"] or choose_file(files, tag)
    if chosen is None or chosen not in files:
        offered = ", ".join(_models(files)[:20]) or "none"
        wanted = named["file"] or f"{tag or 'GGUF'} file"
        raise StartupError(f"{repository} has no {wanted}. Name one as {repository}/FILE.gguf. It has: {offered}.")
    first = SHARD.sub(r"-00001\2", chosen)
    return find_model(repository, [SHARD.sub(r"-*\2", glob.escape(chosen))]) / first


def choose_file(files: Sequence[str], tag: str | None) -> str | None:
    """Chooses as llama.cpp does: the file with the tag; or with none, Q4_K_M, then Q8_0, and then the first."""
    models = _models(files)
    for wanted in [tag] if tag else _DEFAULT_TAGS:
        # llama.cpp does not take an underscore before the tag, but some repositories have only such names.
        for separators in ("-./", "_"):
            pattern = re.compile(rf"(^|[{separators}]){re.escape(wanted)}[.-]", re.IGNORECASE)
            if found := next(filter(pattern.search, models), None):
                return found
    return models[0] if models and not tag else None


def _models(files: Sequence[str]) -> list[str]:
    def is_model(path: str) -> bool:
        name, shard = PurePosixPath(path).name, SHARD.search(path)
        is_first_shard = shard is None or int(shard[1]) == 1
        return name.endswith(".gguf") and is_first_shard and not any(word in name for word in _NOT_MODELS)

    return sorted(filter(is_model, files))
