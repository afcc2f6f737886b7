"""Parses the JSON of a usual request several times as fast as `parse_json`, with the same results and limits."""

import gc
from typing import Any

from pydantic_core import from_json

from preheat.utils.safe_json import MAX_DEPTH, MAX_ITEMS, parse_json

_MAX_LENGTH = 2 * MAX_ITEMS  # a string, an array or an object takes two characters, so no more fit in this


def parse_request_json(data: bytes | str) -> Any:
    """Parses standard JSON in UTF-8 with pydantic's parser. `parse_json` repairs or refuses any other text."""
    if len(data) <= _MAX_LENGTH:
        try:
            value = from_json(data, cache_strings=False)  # all tenants would share that cache
        except ValueError:
            return parse_json(data)
        if _is_shallow(value):
            return value
    return parse_json(data)


def _is_shallow(value: Any) -> bool:
    """Says whether a JSON value has nothing inside `MAX_DEPTH` arrays and objects."""
    level = [value]
    for _ in range(MAX_DEPTH):
        level = gc.get_referents(*level)  # these are the members of its lists and dicts, with no loop in Python
        if not level:
            return True
    return False
