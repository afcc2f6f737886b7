"""This module bounds a JSON schema before the grammar compiler gets it.

The compiler recurses on the native stack, so a schema that nests too deeply would crash the whole process.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from preheat.text.schema_walk import resolve

MAX_DEPTH = 512
"""At most this many objects and arrays may lie inside one another, with references followed."""
MAX_PATTERN_LENGTH = 4096
MAX_NAMES = {"properties": 10_000, "required": 10_000, "patternProperties": 100}
"""A whole schema may list this many names under each keyword. The compiler recurses over them, in quadratic time."""

_DEFINITION_KEYWORDS = ("$defs", "definitions")
_IDENTIFIER_KEYWORDS = ("$id", "id", "$anchor", "$dynamicAnchor")

Container = Mapping[str, Any] | list[Any]


def exceeded_limit(schema: Mapping[str, Any]) -> str:
    """Returns which limit the schema is over, in words, or an empty string. It takes linear time."""
    containers = _all_containers(schema)
    objects = [container for container in containers if isinstance(container, Mapping)]
    if any(map(_has_long_pattern, objects)):
        return f"a pattern is over the limit of {MAX_PATTERN_LENGTH:,} characters"
    for keyword, limit in MAX_NAMES.items():
        if sum(len(inner[keyword]) for inner in objects if isinstance(inner.get(keyword), Mapping | list)) > limit:
            return f"it is over the limit of {limit:,} names under {keyword}"
    if len(containers) <= MAX_DEPTH:
        return ""
    if _has_untraceable_references(objects) or _DepthSearch(schema).depth_bound() > MAX_DEPTH:
        return f"with its references followed, it may nest deeper than the limit of {MAX_DEPTH} levels"
    return ""


def _all_containers(schema: Container) -> list[Container]:
    """Returns every object and array in the schema, with the root first."""
    containers = [schema]
    for container in containers:  # the list grows as it is read, which makes this a breadth-first search
        values = container.values() if isinstance(container, Mapping) else container
        containers += (value for value in values if isinstance(value, Mapping | list))
    return containers


def _has_long_pattern(subschema: Mapping[str, Any]) -> bool:
    patterns = [subschema.get("pattern")]
    pattern_properties = subschema.get("patternProperties")
    if isinstance(pattern_properties, Mapping):
        patterns += pattern_properties.keys()
    return any(isinstance(pattern, str) and len(pattern) > MAX_PATTERN_LENGTH for pattern in patterns)


def _has_untraceable_references(objects: list[Mapping[str, Any]]) -> bool:
    """Returns whether a reference may lead anywhere, as it can once an object below the root has an identifier."""
    has_identifiers = any(isinstance(inner.get(key), str) for inner in objects[1:] for key in _IDENTIFIER_KEYWORDS)
    return has_identifiers and any(isinstance(subschema.get("$ref"), str) for subschema in objects)


class _DepthSearch:
    """This search finds the longest path from a schema's root. A cycle on a path counts with all of its members.

    It is Tarjan's algorithm for strongly connected components, with an explicit stack in place of recursion. A node of
    the graph is a container's `id`, and its edges lead to the containers inside it and to the one that it refers to.
    """

    def __init__(self, root: Mapping[str, Any]) -> None:
        self._root = root
        self._path: list[tuple[int, Iterator[Container]]] = []
        """This leads from the root to the current node. Each node comes with the edges that it has yet to follow."""
        self._visit_order: dict[int, int] = {}
        self._low_link: dict[int, int] = {}
        """This is the earliest visit, among the open nodes, that a node is known to reach."""
        self._open_nodes: list[int] = []
        """These nodes have been visited, and their component is not yet complete."""
        self._depth_below: dict[int, int] = {}
        """This is the greatest depth of the complete components that a node has an edge to."""
        self._depths: dict[int, int] = {}
        """A node gets its depth once its component is complete."""

    def depth_bound(self) -> int:
        """Returns an upper bound on the depth. The walk keeps its own stack, since Python's could overflow."""
        self._enter(self._root)
        while self._path:
            node, successors = self._path[-1]
            successor = next(successors, None)
            if successor is None:
                self._leave(node)
            elif id(successor) in self._visit_order:
                self._account_for_edge(node, id(successor))
            else:
                self._enter(successor)
        return self._depths[id(self._root)]

    def _enter(self, container: Container) -> None:
        node = id(container)
        self._visit_order[node] = self._low_link[node] = len(self._visit_order)
        self._depth_below[node] = 0
        self._open_nodes.append(node)
        self._path.append((node, _successors(container, self._root)))

    def _leave(self, node: int) -> None:
        self._path.pop()
        if self._low_link[node] == self._visit_order[node]:
            self._complete_component(node)
        if self._path:
            parent, _ = self._path[-1]
            self._account_for_edge(parent, node)

    def _complete_component(self, first_node: int) -> None:
        members = [self._open_nodes.pop()]
        while members[-1] != first_node:
            members.append(self._open_nodes.pop())
        depth = len(members) + max(map(self._depth_below.__getitem__, members))
        for member in members:
            self._depths[member] = depth

    def _account_for_edge(self, node: int, successor: int) -> None:
        if successor in self._depths:
            self._depth_below[node] = max(self._depth_below[node], self._depths[successor])
        else:  # the successor is still open, so both are in one component
            self._low_link[node] = min(self._low_link[node], self._low_link[successor])


def _successors(container: Container, root: Mapping[str, Any]) -> Iterator[Container]:
    """Yields the containers one step further on. The root's definitions are reached only through references."""
    values = container
    if isinstance(container, Mapping):
        skipped_keys = _DEFINITION_KEYWORDS if container is root else ()
        values = [value for key, value in container.items() if key not in skipped_keys]
        reference = container.get("$ref")
        if isinstance(reference, str):
            _, target = resolve(reference, root)
            values.append(target)
    return (value for value in values if isinstance(value, Mapping | list))
