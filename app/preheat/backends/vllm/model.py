"""Finds the files of a model that vLLM is to serve, and names its weights."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from blake3 import blake3

from preheat.backends.fingerprint import FileHashes
from preheat.backends.vllm.server.flags import CHAT_TEMPLATE, LOAD_FORMAT, TOKENIZER, Flags
from preheat.errors import StartupError
from preheat.frontend.text_model import TEXT_FILES, TextModel, read_template_for_tools, read_text_model
from preheat.utils.hub import find_model, read_json, shard_names, weight_patterns

logger = logging.getLogger(__name__)

_CONFIG_FILES = ("config.json", "params.json")
_SMALL_FILES = ("*.json", "*.py", "*.txt", "*.model", "*.model.v*", "*.tiktoken", "*.jinja")
_WEIGHTS_BY_PREFERENCE = ("*.safetensors", "*.bin", "*.pt")
_FILES_THAT_CHANGE_KV = (*_CONFIG_FILES, "*quant*config.json", "*.index.json", "*.py")


@dataclass(frozen=True)
class ModelFiles:
    """preheat fetches the model, and gives vLLM the folder, so that vLLM reads the very files that are hashed."""

    folder: Path
    has_random_weights: bool
    """This is True if vLLM has been told to make its weights up, as is done for benchmarks."""
    text: TextModel | None
    """This is the model's tokenizer and chat template, if preheat can read them. vLLM uses its own."""

    @classmethod
    def fetch(cls, source: str, flags: Flags) -> Self:
        if Path(source).expanduser().is_file():
            raise StartupError(f"{source} is a file. After vllm:, name a folder or a Hugging Face id.")
        folder = find_model(source, _CONFIG_FILES)
        if not any((folder / name).exists() for name in _CONFIG_FILES):
            raise StartupError(f"{source} has no config.json, so vLLM cannot serve it.")
        try:
            find_model(source, _SMALL_FILES)
        except StartupError as error:  # an earlier download by vLLM itself has only the files that it needs
            logger.info("vLLM will do with the files that were downloaded before. %s", error)
        has_random_weights = flags.value(LOAD_FORMAT) == "dummy"
        if not has_random_weights:
            folder = _fetch_weights(source, folder)
        return cls(folder.absolute(), has_random_weights, _read_text(source, folder, flags))

    @property
    def model_type(self) -> str:
        return str(read_json(self.folder / "config.json", required=False).get("model_type", ""))

    @property
    def vocabulary(self) -> int:
        """Token ids are below this. Without the tokenizer, it is only as many as the cache can hold."""
        return self.text.vocabulary if self.text else 1 << 32

    def template(self, flags: Flags) -> str:
        """Returns the source of the chat template that vLLM will use, or nothing if that is not known."""
        given = flags.value(CHAT_TEMPLATE)
        if given is None:
            return read_template_for_tools(self.folder)
        try:
            return Path(given).read_text(errors="replace")
        except (OSError, ValueError):  # the flag also takes the template itself
            return given

    def start_hashing(self) -> FileHashes:
        """Begins to hash every file that may decide the KV, beside vLLM's own reading of them."""
        paths = {path for pattern in _FILES_THAT_CHANGE_KV for path in self.folder.glob(pattern)}
        hashes = FileHashes(sorted(paths.union([] if self.has_random_weights else _weight_files(self.folder))))
        hashes.start()
        return hashes


def fingerprint(hashes: FileHashes) -> bytes:
    """Waits for the hashes of a model's files, and joins them."""
    return blake3(b"".join(hashes.result()), derive_key_context="preheat vllm checkpoint v1").digest()


def _fetch_weights(source: str, folder: Path) -> Path:
    """Downloads one set of weights, since a repository may hold the same ones in several formats."""
    for patterns in (weight_patterns(folder), *([pattern] for pattern in _WEIGHTS_BY_PREFERENCE)):
        folder = find_model(source, patterns)
        if _weight_files(folder):
            return folder
    raise StartupError(f"{source} has no weights: vLLM reads {', '.join(_WEIGHTS_BY_PREFERENCE)}.")


def _weight_files(folder: Path) -> list[Path]:
    """Returns all the weights in the folder, since flags decide which of them vLLM reads."""
    shards = [folder / name for name in shard_names(folder) if (folder / name).exists()]
    return [*shards, *(path for pattern in _WEIGHTS_BY_PREFERENCE for path in folder.glob(pattern))]


def _read_text(source: str, folder: Path, flags: Flags) -> TextModel | None:
    try:
        return read_text_model(find_model(flags.value(TOKENIZER) or str(folder), TEXT_FILES))
    except StartupError as error:
        logger.warning(
            "preheat cannot read the tokenizer of %s, so miss reports name no places, and a cache breakpoint counts "
            "for its whole prompt: %s",
            source,
            error,
        )
        return None
