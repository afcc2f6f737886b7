"""Reads a command line for vLLM as vLLM's own parser would, with the YAML file that `--config` names."""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import yaml

from preheat.errors import StartupError

_OPTION_NAME = re.compile(r"--|-[a-zA-Z]")  # a negative number is a value
_LONG_NAMES = {
    "-ac": "--attention-config",
    "-asc": "--api-server-count",
    "-cc": "--compilation-config",
    "-dc": "--diffusion-config",
    "-dcp": "--decode-context-parallel-size",
    "-dp": "--data-parallel-size",
    "-ep": "--enable-expert-parallel",
    "-n": "--nnodes",
    "-O": "--optimization-level",
    "-pcp": "--prefill-context-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-q": "--quantization",
    "-sc": "--speculative-config",
    "-tp": "--tensor-parallel-size",
}
_SWITCHES_WITHOUT_OPPOSITE = (
    "--aggregate-engine-logging",
    "--data-parallel-multi-port-external-lb",
    "--disable-log-stats",
    "--grpc",
    "--headless",
)


class Option(NamedTuple):
    """One option, and the words that follow it. Its name is the long one, with dashes, and may be abbreviated."""

    name: str
    key: str
    """In `--name.key value`, this is the dotted key with its first dot. Otherwise it is empty."""
    values: tuple[str, ...]

    @property
    def words(self) -> list[str]:
        if len(self.values) == 1 and self.values[0].startswith("-"):
            return [f"{self.name}{self.key}={self.values[0]}"]
        return [self.name + self.key, *self.values]


def read_options(words: Sequence[str]) -> list[Option]:
    """Returns the options in the order in which they apply: those of config files, and then the command line's."""
    given = _parse(words)
    configured = [
        option
        for config in given
        if config.name == "--config"
        for path in config.values or [""]
        for option in _parse(_config_words(Path(os.path.expanduser(path))))
    ]
    return [*configured, *(option for option in given if option.name != "--config")]


def _parse(words: Sequence[str]) -> list[Option]:
    options: list[Option] = []
    for word in words:
        if _OPTION_NAME.match(word):
            options.append(_read_option(word))
        elif options:
            options[-1] = options[-1]._replace(values=(*options[-1].values, word))
        else:
            raise StartupError(f"vLLM's flags start with {word!r}, which is no flag. Name the model as vllm:MODEL.")
    return options


def _read_option(word: str) -> Option:
    if word.startswith("-O") and word != "-O":  # its value may follow with nothing between
        word = "-O=" + word[2:].removeprefix("=")
    spelling, equals, value = word.partition("=")
    name, dot, key = spelling.partition(".")
    name = _LONG_NAMES.get(name, name.replace("_", "-"))
    if not name.startswith("--") or name == "--":
        raise StartupError(f"vLLM's {spelling} cannot be checked. Use the flag's long name, which starts with --.")
    return Option(name, dot + key, (value,) if equals else ())


def _config_words(path: Path) -> list[str]:
    """Returns the command line that a config file stands for."""
    try:
        config = yaml.safe_load(path.read_bytes())
    except OSError as error:
        raise StartupError(f"Cannot read {path}, which vLLM's --config names: {error.strerror}.") from error
    except yaml.YAMLError as error:
        raise StartupError(f"{path}, which vLLM's --config names, is not valid YAML: {error}") from error
    if not isinstance(config, dict):
        raise StartupError(f"{path}, which vLLM's --config names, must map flags to their values.")
    words = []
    for key, value in config.items():
        name = f"--{key}"
        if value is True:
            words.append(name)
        elif value is False:
            words += [] if name.replace("_", "-") in _SWITCHES_WITHOUT_OPPOSITE else [f"--no-{key}"]
        elif isinstance(value, list):
            words += [name, *map(str, value)] if value else []
        else:
            words.append(f"{name}={json.dumps(value, default=str) if isinstance(value, dict) else value}")
    return words
