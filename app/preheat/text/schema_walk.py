"""These functions find the parts of a JSON schema, and name their places."""

from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

Steps = tuple[str | int, ...]
"""These keys and indexes lead from a schema's root to one of its parts."""

_KEYWORDS_WITH_NAMED_SCHEMAS = ("properties", "patternProperties")
_KEYWORDS_WITH_SCHEMAS = ("additionalProperties", "items", "prefixItems", "additionalItems", "anyOf", "oneOf", "allOf")
_MAX_INDEX_DIGITS = 9  # `int` refuses a very long number


def reachable_subschemas(root: dict[str, Any]) -> list[tuple[Steps, dict[str, Any]]]:
    """Returns, once each, the subschemas that a grammar is built from. A definition counts only if it is used."""
    found: dict[int, tuple[Steps, dict[str, Any]]] = {}
    waiting: deque[tuple[Steps, Any]] = deque([((), root)])
    while waiting:
        steps, subschema = waiting.popleft()
        if not isinstance(subschema, dict) or id(subschema) in found:
            continue
        found[id(subschema)] = (steps, subschema)
        waiting += (((*steps, *inner_steps), child) for inner_steps, child in _children(subschema))
        if isinstance(subschema.get("$ref"), str):
            waiting.append(resolve(subschema["$ref"], root))
    return list(found.values())


def _children(schema: Mapping[str, Any]) -> Iterator[tuple[Steps, Any]]:
    for keyword, value in schema.items():
        if keyword in _KEYWORDS_WITH_NAMED_SCHEMAS and isinstance(value, Mapping):
            yield from (((keyword, name), child) for name, child in value.items())
        elif keyword in _KEYWORDS_WITH_SCHEMAS and isinstance(value, list):
            yield from (((keyword, index), child) for index, child in enumerate(value))
        elif keyword in _KEYWORDS_WITH_SCHEMAS:
            yield (keyword,), value


def without_children(keyword: str, value: Any) -> Any:
    """Returns a keyword's value with `true` in the place of each subschema in it."""
    if keyword in _KEYWORDS_WITH_NAMED_SCHEMAS and isinstance(value, Mapping):
        return dict.fromkeys(value, True)
    if keyword in _KEYWORDS_WITH_SCHEMAS and isinstance(value, list):
        return [True] * len(value)
    if keyword in _KEYWORDS_WITH_SCHEMAS and isinstance(value, Mapping):
        return True
    return value


def resolve(reference: str, root: Mapping[str, Any]) -> tuple[Steps, Any]:
    """Follows a reference's JSON pointer, and returns its place and its target, which is None if it is missing."""
    document, has_fragment, fragment = reference.partition("#")
    pointer = unquote(fragment)
    is_anchor = pointer[:1] not in ("", "/")
    if is_anchor or (not has_fragment and document != root.get("$id", "")):
        return (), None
    steps: list[str | int] = []
    target: Any = root
    for key in pointer.split("/")[1:]:
        is_index = isinstance(target, list) and key.isdecimal() and len(key) <= _MAX_INDEX_DIGITS
        step = int(key) if is_index else key.replace("~1", "/").replace("~0", "~")
        if not _has(target, step):
            return (), None
        steps.append(step)
        target = target[step]
    return tuple(steps), target


def json_path_in(root: Mapping[str, Any], steps: Steps) -> str:
    """Writes steps as the end of a JSON path, such as `.anyOf[0].pattern`.

    It stops at a step that `root` lacks. So a keyword that a rewrite has added is named by the subschema that holds it.
    """
    json_path = ""
    part: Any = root
    for step in steps:
        if not _has(part, step):
            break
        part = part[step]
        json_path += f"[{step}]" if isinstance(step, int) else f".{step}"
    return json_path


def _has(container: Any, step: str | int) -> bool:
    if isinstance(step, int):
        return isinstance(container, list) and step < len(container)
    return isinstance(container, Mapping) and step in container
