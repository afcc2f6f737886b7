"""A `/`, `?` or `#` in a URL's password ends the address early, so that a part of the password passes for the host."""

import re

PERCENT_ENCODING_ADVICE = (
    "percent-encode the password: write @ as %40, / as %2F, ? as %3F, # as %23, [ as %5B, ] as %5D and % as %25"
)

_AFTER_PASSWORD_OR_PORT = re.compile(r"://[^/?#]*:[^/?#]*(.*)")
_HARMLESS_AT_SIGNS = re.compile(r"/@[\w-]+/|[?&]\w+=[^&#]*")  # a path's step such as /@team/, or a query's value


def has_broken_password(http_url: str) -> bool:
    """Says whether an HTTP URL has an `@` after its address, where only such a password would put one."""
    found = _AFTER_PASSWORD_OR_PORT.search(http_url)
    return found is not None and "@" in _HARMLESS_AT_SIGNS.sub("", found[1])
