"""Byte counts as people write them."""

import re

KIB, MIB, GIB = 1024, 1024**2, 1024**3

_SIZE = re.compile(r"(\d+(?:\.\d*)?|\.\d+)\s*(?:([kmgt])(ib|i|b)?|b)?", re.IGNORECASE | re.ASCII)


def parse_size(text: str) -> int:
    """`4GB` is decimal; `4GiB`, `4Gi` and `4g` are binary; a bare number is bytes."""
    match = _SIZE.fullmatch(text.strip())
    if match is None or (match[2] is None and "." in match[1]):
        raise ValueError(f"{text!r} is not a size; write it like 512MiB, 1.5GB or 4g")
    number, prefix, suffix = match.groups()
    if prefix is None:
        return int(number)
    base = 1000 if suffix in ("b", "B") else 1024
    return round(float(number) * int(base ** ("kmgt".index(prefix.lower()) + 1)))


def format_size(size: int) -> str:
    for unit, name in ((1024 * GIB, "TiB"), (GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")):
        if size >= unit:
            return f"{size / unit:.1f}".removesuffix(".0") + f" {name}"
    return f"{size} B"
