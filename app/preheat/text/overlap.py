"""These functions find where two texts overlap."""

from bisect import bisect_left


def common_prefix_length(first: str, second: str) -> int:
    """Returns the length of the texts' longest common prefix.

    It is a binary search, because comparing slices is far faster in Python than looping over characters.
    """
    if first == second:
        return len(first)
    indices = range(min(len(first), len(second)))
    return bisect_left(indices, True, key=lambda index: first[: index + 1] != second[: index + 1])


def partial_match_start(marker: str, text: str) -> int:
    """Returns where the longest suffix of `text` begins that more text could complete to `marker`.

    If there is no such suffix, it returns the text's length. A stream can safely send what lies before the result.
    """
    earliest = max(len(text) - len(marker) + 1, 0)
    start = text.find(marker[0], earliest)
    while start >= 0 and not marker.startswith(text[start:]):
        start = text.find(marker[0], start + 1)
    return len(text) if start < 0 else start
