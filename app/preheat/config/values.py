"""These are the types of the settings' values. Each reads the text of a flag or a variable, and also a TOML value.

A validator's `ValueError` is shown to the operator, after the name of the flag, variable or key.
"""

import os
import shlex
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, get_args
from urllib.parse import SplitResult, urlsplit

from pydantic import AfterValidator, BeforeValidator, SecretStr, StringConstraints

from preheat.config.origins import normalize_origin
from preheat.utils.patterns import check_line_pattern
from preheat.utils.units import format_duration, format_size, parse_duration, parse_size
from preheat.utils.urls import PERCENT_ENCODING_ADVICE

_VALKEY_SCHEMES = ("valkey://", "valkeys://", "redis://", "rediss://", "unix://")
_VALKEY_TEXT_OPTIONS = ("username=", "password=", "client_name=", "ssl_")  # their values may hold an @


@dataclass(frozen=True)
class ValueHelp:
    """This annotation on a type tells `--help` what to call a value, and how to write a default. Pydantic skips it."""

    metavar: str
    format_default: Callable[[Any], str] = str


def closest_match(word: str, candidates: Iterable[str]) -> str:
    """Returns the candidate that is most like the word, however unlike that is, for a "did you mean"."""
    return get_close_matches(word.lower(), list(candidates), n=1, cutoff=0)[0]


def one_of(literal_type: Any) -> BeforeValidator:
    """Returns a validator that takes a `Literal`'s choices in any case, and suggests one for any other word."""
    choices = get_args(literal_type)

    def check(value: object) -> str:
        word = str(value).strip().lower()
        if word not in choices:
            suggestion = closest_match(word, choices)
            raise ValueError(f"{value!r} is not one of {', '.join(choices)}; did you mean {suggestion}?")
        return word

    return BeforeValidator(check)


def _list_from_text(split: Callable[[str], list[str]]) -> BeforeValidator:
    """Returns a validator that lets a list be written as one text, which `split` turns into the items."""
    return BeforeValidator(lambda value: split(value) if isinstance(value, str) else value)


def _resolve_secret(secret: SecretStr) -> SecretStr:
    """Returns the secret that `env:NAME` or `file:PATH` points to. Any other text is the secret itself."""
    value = secret.get_secret_value().strip()
    if value.startswith("env:"):
        value = _read_secret_variable(value.removeprefix("env:").strip())
    elif value.startswith("file:"):
        value = _read_secret_file(os.path.expanduser(value.removeprefix("file:").strip()))
    if not (value and value.isascii() and value.isprintable()):
        raise ValueError("a key must be printable ASCII, as it travels in an HTTP header, and not empty")
    return SecretStr(value)


def _read_secret_variable(name: str) -> str:
    value = os.environ.get(name, "").strip()
    if not value:
        raise ValueError(f"the environment variable {name} is not set")
    return value


def _read_secret_file(path: str) -> str:
    try:
        return Path(path).read_text(encoding="utf-8-sig", errors="replace").strip()
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None


def _check_valkey_url(secret: SecretStr) -> SecretStr | None:
    """Returns the URL, or None for "0", which turns the tier off. It may hold a password, so no message quotes it."""
    url = secret.get_secret_value()
    if url == "0":
        return None
    if _is_valkey_url(url):
        return secret
    if url.startswith(_VALKEY_SCHEMES) and ("@" in url or "#" in url):
        raise ValueError(f"write it like valkey://user:password@host:6379, and {PERCENT_ENCODING_ADVICE}")
    raise ValueError("write it like valkey://host:6379, or with valkeys (TLS), redis, rediss or unix")


def _is_valkey_url(url: str) -> bool:
    from valkey.connection import parse_url  # it is slow to import

    try:
        parts = urlsplit(url)
        address = parts.path if parts.scheme == "unix" else parts.hostname
        if parts.port == 0 or not address or _has_broken_password(parts):
            return False
        parse_url(url)
    except ValueError:
        return False
    return True


def _has_broken_password(parts: SplitResult) -> bool:
    """Says whether a part of the password has passed for the URL's path, query or fragment."""
    is_socket_path = parts.scheme == "unix" and not parts.netloc.rpartition("@")[2]
    if parts.fragment or ("@" in parts.path and not is_socket_path):
        return True
    options = parts.query.split("&")
    return any("@" in option and not option.startswith(_VALKEY_TEXT_OPTIONS) for option in options)


ONE_OR_MANY = _list_from_text(lambda text: [text])
"""This validator lets a list with a single item be written as that item."""

Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
LinePatterns = Annotated[list[Annotated[str, AfterValidator(check_line_pattern)]], ONE_OR_MANY]
"""Each is a regular expression, which is searched for in each line of a text."""
Size = Annotated[int, BeforeValidator(lambda value: parse_size(str(value))), ValueHelp("SIZE", format_size)]
"""A size is held in bytes."""
Duration = Annotated[
    float, BeforeValidator(lambda value: parse_duration(str(value))), ValueHelp("TIME", format_duration)
]
"""A duration is held in seconds."""
Folder = Annotated[Path, AfterValidator(lambda path: Path(os.path.expanduser(path)).absolute()), ValueHelp("DIR")]
Secret = Annotated[SecretStr, AfterValidator(_resolve_secret)]
ValkeyUrl = Annotated[Secret, BeforeValidator(str), AfterValidator(_check_valkey_url), ValueHelp("URL")]
Origins = Annotated[
    list[Annotated[str, AfterValidator(normalize_origin)]],
    _list_from_text(lambda text: text.replace(",", " ").split()),
    ValueHelp("ORIGINS"),
]
ProgramFlags = Annotated[list[str], _list_from_text(shlex.split), ValueHelp("FLAGS")]
"""These flags are for another program. A text is split as a shell would split it."""
