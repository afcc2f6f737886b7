"""These functions read and write sizes and durations in the forms that people use, such as `4GiB` and `1h30m`."""

import re

KIB = 1024
MIB = 1024 * KIB
GIB = 1024 * MIB
TIB = 1024 * GIB

MINUTE = 60
HOUR = 60 * MINUTE
DAY = 24 * HOUR

_SIZE = re.compile(
    r"(?P<number>\d+(?:\.\d*)?|\.\d+)\s*(?:(?P<prefix>[kmgt])(?P<suffix>ib|i|b)?|b)?", re.IGNORECASE | re.ASCII
)
_PREFIX_EXPONENTS = {"k": 1, "m": 2, "g": 3, "t": 4}
_WRITTEN_SIZE_UNITS = {"TiB": TIB, "GiB": GIB, "MiB": MIB, "KiB": KIB}

_DURATION_TERM = re.compile(r"(\d+(?:\.\d+)?)\s*([a-z]*)\s*", re.ASCII)
# A unit is written as its initial, its first three letters or its name. A number with no unit is seconds.
_SECONDS_BY_UNIT: dict[str, float] = {
    "ms": 0.001,
    **dict.fromkeys(("", "s", "sec", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "minute", "minutes"), MINUTE),
    **dict.fromkeys(("h", "hou", "hour", "hours"), HOUR),
    **dict.fromkeys(("d", "day", "days"), DAY),
    **dict.fromkeys(("w", "wee", "week", "weeks"), 7 * DAY),
}


def parse_size(text: str) -> int:
    """Returns a size in bytes. `4GB` is decimal; `4GiB`, `4Gi` and `4g` are binary; a bare number is bytes."""
    match = _SIZE.fullmatch(text.strip())
    if match is None or (match["prefix"] is None and "." in match["number"]):  # a byte has no fractions
        raise ValueError(f"{text!r} is not a size; write it like 512MiB, 1.5GB or 4g")
    if match["prefix"] is None:
        return int(match["number"])
    base = 1000 if match["suffix"] in ("b", "B") else 1024
    unit_bytes: int = base ** _PREFIX_EXPONENTS[match["prefix"].lower()]
    return round(float(match["number"]) * unit_bytes)


def format_size(size: int) -> str:
    """Writes a number of bytes in the largest binary unit that it fills, as in `1.5 GiB`."""
    for unit, unit_bytes in _WRITTEN_SIZE_UNITS.items():
        if size >= unit_bytes:
            return f"{_to_one_decimal(size / unit_bytes)} {unit}"
    return f"{size} B"


def parse_duration(text: str) -> float:
    """Returns a duration in seconds, from a text such as `90`, `30s`, `12h`, `1h30m` or `7 days`."""
    lowered = text.strip().lower()
    terms = _DURATION_TERM.findall(lowered)
    units = [unit for _, unit in terms]
    terms_cover_text = "".join(number + unit for number, unit in terms) == "".join(lowered.split())
    units_are_known = all(unit in _SECONDS_BY_UNIT for unit in units)
    is_ambiguous = len(terms) > 1 and "" in units  # as `1h30` is
    if not terms or not terms_cover_text or not units_are_known or is_ambiguous:
        raise ValueError(f"{text!r} is not a duration; write it like 30s, 15m, 12h or 7d")
    return sum(float(number) * _SECONDS_BY_UNIT[unit] for number, unit in terms)


def format_duration(seconds: float) -> str:
    """Writes a duration in the largest unit that it fills, up to days, as in `250 ms` or `1.5 hours`."""
    for unit in ("day", "hour", "minute", "second"):
        if seconds >= _SECONDS_BY_UNIT[unit]:
            count = _to_one_decimal(seconds / _SECONDS_BY_UNIT[unit])
            return f"1 {unit}" if count == "1" else f"{count} {unit}s"
    return f"{seconds * 1000:g} ms"


def _to_one_decimal(number: float) -> str:
    return f"{number:.1f}".removesuffix(".0")
