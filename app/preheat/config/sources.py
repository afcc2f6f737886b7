"""Gathers settings. A flag beats an environment variable, which beats the file."""

import codecs
import logging
import os
import tomllib
from collections.abc import Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from preheat.config.settings import Settings, default_cache_dir
from preheat.errors import StartupError

logger = logging.getLogger(__name__)

_PREFIX = "PREHEAT_"
_VARIABLES = {_PREFIX + key.upper(): key for key in Settings.model_fields if key not in ("models", "tenants")}


def load_settings(flags: Mapping[str, object], config_file: str | None = None) -> Settings:
    """`flags` holds the options that were given, by their keys."""
    config_file, values = _file_values(config_file)
    origins: dict[str, str] = {}
    _check_variables(mentioned=repr(values))
    for variable, key in _VARIABLES.items():
        if value := os.environ.get(variable, "").strip():
            values[key], origins[key] = value.split(",") if key == "model" else value, variable
    for key, flag in flags.items():
        values[key], origins[key] = flag, "MODEL" if key == "model" else "--" + key.replace("_", "-")
    try:
        return Settings.model_validate(values)
    except ValidationError as error:
        lines = []
        for problem in error.errors():  # never with the value, which may be a key
            path = ".".join(part for part in problem["loc"] if isinstance(part, str))
            origin = origins.get(path) or ": ".join(filter(None, [config_file, path]))
            lines.append(f"{origin}: {problem['msg'].removeprefix('Value error, ')}")
        raise StartupError("\n".join(lines)) from None


def configured_cache_dir(config_file: str | None) -> Path:
    """The one setting that the `cache` commands need. They must work without the file's secrets."""
    named = os.environ.get(f"{_PREFIX}CACHE_DIR") or _file_values(config_file)[1].get("cache_dir")
    return Path(str(named)).expanduser() if named else default_cache_dir()


def _file_values(config_file: str | None) -> tuple[str | None, dict[str, Any]]:
    config_file = config_file or os.environ.get(f"{_PREFIX}CONFIG")
    return config_file, _read_file(Path(config_file).expanduser()) if config_file else {}


def _read_file(path: Path) -> dict[str, Any]:
    try:
        data = path.read_bytes()
        # Windows editors and shells start a file with a byte order mark, and some write UTF-16.
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        values = tomllib.loads(data.decode("utf-16" if wide else "utf-8-sig"))
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise StartupError(f"{path} is not UTF-8, at byte {error.start}. Save it as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        raise StartupError(
            f"{path} is not valid TOML: {error}. Text, sizes included, goes in straight quotes, and a "
            "path with backslashes in single ones."
        ) from error
    values = {key.replace("-", "_"): value for key, value in values.items()}
    _anchor_paths(values, path.parent)
    return values


def _anchor_paths(values: dict[str, Any], folder: Path) -> None:
    """A relative path in the file means one beside the file, wherever preheat was started."""
    if isinstance(values.get("cache_dir"), str):
        values["cache_dir"] = str(folder / os.path.expanduser(values["cache_dir"]))
    models = values.get("models")
    tables = models.values() if isinstance(models, dict) else ()
    places = [(values, "model"), (values, "llama_server")]
    places += [(table, key) for table in tables for key in ("source", "tokenizer")]
    for table, key in places:
        source = table.get(key) if isinstance(table, dict) else None
        if isinstance(source, str) and source and os.path.exists(folder / source):
            table[key] = os.path.abspath(folder / source)


def _check_variables(mentioned: str) -> None:
    """Stop at a misspelt variable. Others with our prefix may hold secrets, or come from Kubernetes."""
    known = [name.removeprefix(_PREFIX) for name in _VARIABLES] + ["CONFIG"]
    for variable in os.environ:
        name = variable.removeprefix(_PREFIX)
        if name == variable or name in known or variable in mentioned:
            continue
        if close := get_close_matches(name, known, n=1, cutoff=0.75):
            raise StartupError(f"Unknown variable {variable}; did you mean {_PREFIX}{close[0]}?")
        logger.warning("%s is not a setting, and is ignored", variable)
