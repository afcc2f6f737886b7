"""This module reads the origins of `--cors-origins`, in which `*` stands for any part of a host or a port."""

import re
from collections.abc import Iterable
from contextlib import suppress
from urllib.parse import urlsplit

ANY_ORIGIN = "*"

_DEFAULT_PORTS = {"http": ":80", "https": ":443"}


def normalize_origin(text: str) -> str:
    """Returns an origin as a browser sends it: in lower case and ASCII, with no default port and no final slash."""
    if text.strip() == ANY_ORIGIN:
        return ANY_ORIGIN
    if "@" in text:  # it may hold a password, so it is not quoted
        raise ValueError("an origin has no user or password; write it like https://chat.example.com")
    parts = urlsplit(text.strip().lower())
    has_host = bool(parts.netloc) or text.strip().lower() == "file://"  # desktop apps send that one
    if not parts.scheme or not has_host or parts.path not in ("", "/"):
        raise ValueError(f"{text!r} is not an origin; write it like https://chat.example.com or chrome-extension://*")
    host, colon, port = parts.netloc.removesuffix(_DEFAULT_PORTS.get(parts.scheme, "")).partition(":")
    with suppress(UnicodeError):  # an app's own scheme may have a host that is no domain name, such as "."
        host = host.encode("idna").decode()
    return f"{parts.scheme}://{host}{colon}{port}"


def origins_pattern(origins: Iterable[str]) -> re.Pattern[str]:
    """Returns a pattern that matches the whole of just those `Origin` headers which the normalized origins allow."""
    alternatives = [".*" if origin == ANY_ORIGIN else _expression_for(origin) for origin in origins]
    return re.compile("(?i)" + "|".join(alternatives) if alternatives else "(?!)")


def _expression_for(origin: str) -> str:
    # A host name has at most 253 characters. The bound keeps a long header from making several stars backtrack.
    return "(?=.{0,300}$)" + "[^/]*".join(map(re.escape, origin.split("*")))
