"""This module gathers the settings from their sources. A flag beats an environment variable, which beats the file."""

import codecs
import logging
import os
import tomllib
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from preheat.config.service_links import without_service_links
from preheat.config.settings import VLLM_PREFIX, Settings, default_cache_dir, is_vllm
from preheat.errors import StartupError

logger = logging.getLogger(__name__)

_PREFIX = "PREHEAT_"
_FILE_ONLY_KEYS = ("models", "tenants")
_KEYS_BY_VARIABLE = {_PREFIX + key.upper(): key for key in Settings.model_fields if key not in _FILE_ONLY_KEYS}
_CLIENT_VARIABLES = ("PREHEAT_URL", "PREHEAT_API_KEY")
"""`preheat warm` and `preheat misses` read these, often in the same shell or container as the server."""
_MISSPELLING_SIMILARITY = 0.75
"""A variable whose name is this similar to a setting's, on difflib's scale from 0 to 1, is taken for a misspelling."""


def load_settings(flags: Mapping[str, object], config_file: str | None = None) -> Settings:
    """Merges and checks the settings. `flags` holds the options that were given, by their settings' keys.

    A `StartupError` names the flag, the variable or the key in the file that each bad value came from.
    """
    config_file = _chosen_file(config_file)
    values = _read_file(config_file)
    environment = without_service_links(os.environ)
    _check_for_misspelt_variables(environment, file_contents=repr(values))
    origins: dict[str, str] = {}
    for variable, key in _KEYS_BY_VARIABLE.items():
        if text := environment.get(variable, "").strip():
            values[key] = text.split(",") if key == "model" else text
            origins[key] = variable
    for key, value in flags.items():
        values[key] = value
        origins[key] = "MODEL" if key == "model" else "--" + key.replace("_", "-")
    try:
        return Settings.model_validate(values)
    except ValidationError as error:
        raise StartupError(_describe_problems(error, origins, config_file)) from None


def configured_cache_dir(config_file: str | None) -> Path:
    """Returns the disk tier's folder. It checks no other setting, so `preheat cache` works without the secrets."""
    folder = os.environ.get(f"{_PREFIX}CACHE_DIR") or _read_file(_chosen_file(config_file)).get("cache_dir")
    return Path(str(folder)).expanduser() if folder else default_cache_dir()


def _describe_problems(error: ValidationError, origins: Mapping[str, str], config_file: str | None) -> str:
    """Returns a line for each problem. Pydantic's own text would quote the value, which may be an API key."""
    lines = []
    for problem in error.errors():
        key_path = ".".join(part for part in problem["loc"] if isinstance(part, str))
        origin = origins.get(key_path) or ": ".join(part for part in (config_file, key_path) if part)
        lines.append(f"{origin}: {problem['msg'].removeprefix('Value error, ')}")
    return "\n".join(lines)


def _chosen_file(config_flag: str | None) -> str | None:
    return config_flag or os.environ.get(f"{_PREFIX}CONFIG")


def _read_file(config_file: str | None) -> dict[str, Any]:
    """Returns the values in the TOML file, with its relative paths resolved. With no file, there are none."""
    if not config_file:
        return {}
    path = Path(config_file).expanduser()
    values = {key.replace("-", "_"): value for key, value in _parse_toml(path).items()}
    _resolve_relative_paths(values, path.parent)
    return values


def _parse_toml(path: Path) -> dict[str, Any]:
    try:
        data = path.read_bytes()
        # Windows editors and shells start a file with a byte order mark, and some write UTF-16.
        is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return tomllib.loads(data.decode("utf-16" if is_utf16 else "utf-8-sig"))
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise StartupError(f"{path} is not UTF-8, at byte {error.start}. Save it as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        raise StartupError(
            f"{path} is not valid TOML: {error}. Text, sizes included, goes in straight quotes, and a "
            "path with backslashes in single ones."
        ) from error


def _resolve_relative_paths(values: dict[str, Any], folder: Path) -> None:
    """Makes the file's relative paths start from its own folder, wherever preheat was started.

    The values have not been validated yet, so any of them may have the wrong type.
    """
    if isinstance(values.get("cache_dir"), str):
        values["cache_dir"] = str(folder / os.path.expanduser(values["cache_dir"]))
    _resolve_if_it_exists(values, "model", folder)
    _resolve_if_it_exists(values, "llama_server", folder)
    _resolve_if_it_exists(values, "vllm", folder)
    models = values.get("models")
    if isinstance(models, dict):
        for model in models.values():
            if isinstance(model, dict):
                _resolve_if_it_exists(model, "source", folder)
                _resolve_if_it_exists(model, "tokenizer", folder)


def _resolve_if_it_exists(table: dict[str, Any], key: str, folder: Path) -> None:
    """Resolves a value only if the folder has such a file, since it may also be a hub id, a URL or a program's name."""
    value = table.get(key)
    if isinstance(value, str):
        prefix = VLLM_PREFIX if is_vllm(value) else ""
        path = value.removeprefix(prefix)
        if path and os.path.exists(folder / path):
            table[key] = prefix + os.path.abspath(folder / path)


def _check_for_misspelt_variables(variables: Iterable[str], file_contents: str) -> None:
    """Refuses a variable whose name is close to a setting's, and warns of other unknown ones with our prefix.

    Those are no error, since they may hold secrets. One that the file mentions is in use.
    """
    known_names = [variable.removeprefix(_PREFIX) for variable in _KEYS_BY_VARIABLE] + ["CONFIG"]
    for variable in variables:
        name = variable.removeprefix(_PREFIX)
        is_in_use = name in known_names or variable in _CLIENT_VARIABLES or variable in file_contents
        if is_in_use or not variable.startswith(_PREFIX):
            continue
        if similar_names := get_close_matches(name, known_names, n=1, cutoff=_MISSPELLING_SIMILARITY):
            raise StartupError(f"Unknown variable {variable}; did you mean {_PREFIX}{similar_names[0]}?")
        logger.warning("%s is not a setting, and is ignored", variable)
