"""Sizes and durations as people write them."""

import re

KIB, MIB, GIB = 1024, 1024**2, 1024**3
DAY = 86400

_PERIODS = ((7 * DAY, "week"), (DAY, "day"), (3600, "hour"), (60, "minute"), (1, "second"))
_SECONDS = {word: unit for unit, name in _PERIODS for word in (name[0], name[:3], name, f"{name}s")} | {"": 1}
_MILLISECOND = "ms"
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


def parse_duration(text: str) -> float:
    """Seconds, from the likes of `90`, `30s`, `12h`, `1h30m` or `7 days`."""
    words = text.strip().lower()
    parts = re.findall(r"(\d+(?:\.\d+)?)\s*([a-z]*)\s*", words, re.ASCII)
    whole = "".join(number + unit for number, unit in parts) == "".join(words.split())
    if (
        not parts
        or not whole
        or any(unit not in (*_SECONDS, _MILLISECOND) or (not unit and parts[1:]) for _, unit in parts)
    ):
        raise ValueError(f"{text!r} is not a duration; write it like 30s, 15m, 12h or 7d")
    return sum(float(number) * _SECONDS.get(unit, 0.001) for number, unit in parts)


def format_duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:g} ms"
    unit, name = next((pair for pair in _PERIODS[1:] if seconds >= pair[0]), _PERIODS[-1])
    count = f"{seconds / unit:.1f}".removesuffix(".0")
    return f"{count} {name}{'' if count == '1' else 's'}"
