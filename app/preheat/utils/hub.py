"""These functions find a model's files: in a folder, on the Hugging Face hub, or in the hub's offline cache."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import huggingface_hub  # it imports each of its parts at the first use, which a local model never makes

from preheat.errors import StartupError

HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
"""This matches the name of a repository on the hub, with or without its owner."""

_LISTING_TIMEOUT_SECONDS = 10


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
            f"{source} is neither a folder nor a Hugging Face id, such as owner/name. A URL starts with http://."
        )
    with _explaining_hub_errors(source):
        return Path(huggingface_hub.snapshot_download(source, allow_patterns=list(files)))


def list_files(repository: str) -> list[str]:
    """Returns the paths of a repository's files; or, if the hub is out of reach, of those that were downloaded."""
    from huggingface_hub.errors import LocalEntryNotFoundError

    with _explaining_hub_errors(repository):
        try:
            model = huggingface_hub.HfApi().model_info(repository, timeout=_LISTING_TIMEOUT_SECONDS)
            return [file.rfilename for file in model.siblings or ()]
        except Exception as hub_error:
            try:
                folder = Path(huggingface_hub.snapshot_download(repository, allow_patterns=[], local_files_only=True))
            except LocalEntryNotFoundError:
                raise hub_error from None
            return [path.relative_to(folder).as_posix() for path in folder.rglob("*")]


@contextmanager
def _explaining_hub_errors(source: str) -> Iterator[None]:
    """Turns any failure of the hub's client into a `StartupError` that says what to do about it."""
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

    try:
        yield
    except GatedRepoError as error:
        raise StartupError(f"{source} is gated: accept its terms on the hub, and set HF_TOKEN.") from error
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
