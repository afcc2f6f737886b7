"""What two texts have in common."""

from bisect import bisect_left


def shared_start(a: str, b: str) -> int:
    """The length of the start that both have."""
    return bisect_left(range(min(len(a), len(b))), True, key=lambda at: a[: at + 1] != b[: at + 1])


def start_of(stop: str, text: str) -> int:
    """Where the longest end of `text` that `stop` starts with begins."""
    at = text.find(stop[0], max(len(text) - len(stop) + 1, 0))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at
