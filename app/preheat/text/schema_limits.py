"""Bounds a schema before the grammar compiler gets it, since that recurses on the stack of the whole process."""

from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

MAX_DEPTH = 512
"""So many objects and arrays may lie inside one another, with references followed."""
MAX_PATTERN_LENGTH = 4096

_DEFINITIONS = ("$defs", "definitions")
_OTHER_ADDRESSES = ("$id", "id", "$anchor", "$dynamicAnchor")

Container = Mapping[str, Any] | list[Any]


def exceeded_limit(schema: Mapping[str, Any]) -> str:
    """Returns which limit the schema is over, in words, or an empty string. It takes linear time."""
    containers = _containers(schema)
    objects = [each for each in containers if isinstance(each, Mapping)]
    for each in objects:
        named = each.get("patternProperties")
        patterns = [each.get("pattern"), *(named if isinstance(named, Mapping) else ())]
        if any(isinstance(pattern, str) and len(pattern) > MAX_PATTERN_LENGTH for pattern in patterns):
            return f"a pattern is over the limit of {MAX_PATTERN_LENGTH:,} characters"
    if len(containers) <= MAX_DEPTH:
        return ""
    # Where a part has an address of its own, a reference may lead anywhere.
    has_addresses = any(isinstance(each.get(key), str) for each in objects[1:] for key in _OTHER_ADDRESSES)
    has_references = any(isinstance(each.get("$ref"), str) for each in objects)
    if (has_addresses and has_references) or _greatest_depth(schema) > MAX_DEPTH:
        return f"with its references followed, it may nest deeper than the limit of {MAX_DEPTH} levels"
    return ""


def _containers(schema: Container) -> list[Container]:
    found = [schema]
    for container in found:
        values = container.values() if isinstance(container, Mapping) else container
        found += (value for value in values if isinstance(value, Mapping | list))
    return found


def _greatest_depth(schema: Mapping[str, Any]) -> int:
    """Returns the length of the longest path from the root, on which a cycle counts with all of its members.

    This is Tarjan's search for strongly connected components, with a stack of its own.
    """
    order, lowest, below = {id(schema): 0}, {id(schema): 0}, {id(schema): 0}
    depths: dict[int, int] = {}  # of the containers whose component is complete
    unfinished = [id(schema)]
    path = [(id(schema), _successors(schema, schema))]
    while path:
        key, successors = path[-1]
        if (successor := next(successors, None)) is None:
            path.pop()
            if lowest[key] == order[key]:
                members = [unfinished.pop()]
                while members[-1] != key:
                    members.append(unfinished.pop())
                depths |= dict.fromkeys(members, len(members) + max(below[member] for member in members))
            if not path:
                break
            key, reached = path[-1][0], key
        elif (reached := id(successor)) not in order:
            order[reached] = lowest[reached] = len(order)
            below[reached] = 0
            unfinished.append(reached)
            path.append((reached, _successors(successor, schema)))
            continue
        if reached in depths:
            below[key] = max(below[key], depths[reached])
        else:
            lowest[key] = min(lowest[key], lowest[reached])
    return depths[id(schema)]


def _successors(container: Container, root: Mapping[str, Any]) -> Iterator[Container]:
    """A definition is reached only through a reference to it."""
    values = container
    if isinstance(container, Mapping):
        values = [value for key, value in container.items() if container is not root or key not in _DEFINITIONS]
        if isinstance(reference := container.get("$ref"), str):
            values.append(_target(reference, root))
    return (value for value in values if isinstance(value, Mapping | list))


def _target(reference: str, root: Mapping[str, Any]) -> Any:
    """Returns None for a reference that leads nowhere, which the compiler will report."""
    target: Any = root
    for step in unquote(reference.partition("#")[2]).split("/")[1:]:
        if isinstance(target, list):
            target = target[int(step)] if step.isdecimal() and len(step) < 10 and int(step) < len(target) else None
        elif isinstance(target, Mapping):
            target = target.get(step.replace("~1", "/").replace("~0", "~"))
    return target
