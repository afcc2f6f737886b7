"""These functions find a model's files: in a folder, on the Hugging Face hub, or in the hub's offline cache."""

import glob
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import huggingface_hub  # it imports each of its parts at the first use, which a local model never makes

from preheat.errors import StartupError

_REVISION = r"refs/(?:pr|convert)/[\w.-]+|[\w.%-]+"  # any other slash is written as %2F, since a file may follow
HUB_ID = re.compile(rf"\w[\w.-]*(/\w[\w.-]*)?(@({_REVISION}))?")
"""This matches the name of a repository on the hub, with or without its owner, and with or without a revision."""

INDEX_FILE = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"

_LISTING_TIMEOUT_SECONDS = 10
_PIN = re.compile(rf"@(?:{_REVISION})(?<!\.gguf)(?<!\.onnx)(?=[/:]|$)")


def split_pin(source: str) -> tuple[str, str]:
    """Returns a name on the hub without its `@REVISION`, and that part, which is empty if there is none.

    The revision may follow the repository, as in `owner/name@v1/model.gguf`, or stand at the end.
    """
    pin = _PIN.search(source)
    return (source[: pin.start()] + source[pin.end() :], pin[0]) if pin else (source, "")


def find_model(source: str, files: Sequence[str]) -> Path:
    """Returns the folder that holds a model. From the hub, it fetches only what matches the globs in `files`."""
    folder = Path(source).expanduser()
    if folder.is_dir():
        return folder
    if folder.exists():
        raise StartupError(
            f"{source} is a file, and no GGUF. Name a GGUF, an .onnx, or a folder with safetensors weights."
        )
    if not HUB_ID.fullmatch(source):
        raise StartupError(
            f"{source} is neither a folder nor a Hugging Face id, such as owner/name or owner/name@REVISION. "
            "A URL starts with http://."
        )
    repository, revision = _repository_and_revision(source)
    with _explaining_hub_errors(source):
        return Path(huggingface_hub.snapshot_download(repository, revision=revision, allow_patterns=list(files)))


@cache  # each kind of backend asks in turn whether a repository is its own
def list_files(hub_id: str) -> Sequence[str]:
    """Returns the paths of a repository's files; or, if the hub is out of reach, of those that were downloaded."""
    from huggingface_hub.errors import LocalEntryNotFoundError

    repository, revision = _repository_and_revision(hub_id)
    with _explaining_hub_errors(hub_id):
        try:
            model = huggingface_hub.HfApi().model_info(repository, revision=revision, timeout=_LISTING_TIMEOUT_SECONDS)
            return [file.rfilename for file in model.siblings or ()]
        except Exception as hub_error:
            try:
                folder = huggingface_hub.snapshot_download(
                    repository, revision=revision, allow_patterns=[], local_files_only=True
                )
            except LocalEntryNotFoundError:
                raise hub_error from None
            return [path.relative_to(folder).as_posix() for path in Path(folder).rglob("*")]


def _repository_and_revision(hub_id: str) -> tuple[str, str | None]:
    repository, _, revision = hub_id.partition("@")
    return repository, unquote(revision) or None


@contextmanager
def _explaining_hub_errors(source: str) -> Iterator[None]:
    """Turns any failure of the hub's client into a `StartupError` that says what to do about it."""
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError

    try:
        yield
    except GatedRepoError as error:
        raise StartupError(f"{source} is gated: accept its terms on the hub, and set HF_TOKEN.") from error
    except RevisionNotFoundError as error:
        raise StartupError(
            f"{source} names a revision that the hub lacks. Give a branch, a tag or a commit."
        ) from error
    except RepositoryNotFoundError as error:
        raise StartupError(
            f"{source} is not a folder, and the hub has no such model. Check the name; set HF_TOKEN if it is private."
        ) from error
    except Exception as error:  # the hub's client raises those of its HTTP and storage libraries too
        reason = str(error).strip().partition("\n")[0]
        raise StartupError(f"{source} is not a folder, and could not be fetched from the hub: {reason}") from error


def read_json(path: Path, *, required: bool = True) -> dict[str, Any]:
    """Returns the object in one of a model's JSON files. A missing file that is not `required` counts as empty."""
    if not required and not path.exists():
        return {}
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}.") from error
    except ValueError as error:
        raise StartupError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(content, dict):
        raise StartupError(f"{path} must hold a JSON object.")
    return content


def weight_patterns(folder: Path) -> list[str]:
    """Returns the globs for a model's weights, given a folder with its index if it has one. Shards have any names."""
    return [SINGLE_FILE, *map(glob.escape, shard_names(folder))]


def shard_names(folder: Path) -> list[str]:
    """Returns the files that the folder's index names, or none if it has no index."""
    weight_map = read_json(folder / INDEX_FILE, required=False).get("weight_map", {})
    if not isinstance(weight_map, dict) or not all(isinstance(name, str) for name in weight_map.values()):
        raise StartupError(f"In {folder / INDEX_FILE}, weight_map must give a file's name for each tensor.")
    return sorted(set(weight_map.values()))
