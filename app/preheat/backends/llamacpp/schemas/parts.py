"""Reads the keywords of several subschemas that apply to one value, each of which is a *part*."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from preheat.text.schema_rewrites import ANNOTATIONS
from preheat.text.schema_walk import Steps

KEYWORDS_BY_TYPE = {
    "object": ("properties", "required", "additionalProperties", "patternProperties", "minProperties", "maxProperties"),
    "array": ("items", "prefixItems", "minItems", "maxItems"),
    "string": ("pattern", "format", "minLength", "maxLength"),
    "number": ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}
_TYPES = (*KEYWORDS_BY_TYPE, "integer", "boolean", "null")


class Part(NamedTuple):
    """A subschema or a keyword's value, with its place."""

    value: Any
    steps: Steps

    def at(self, step: str | int) -> "Part":
        return Part(self.value[step], (*self.steps, step))


def is_only_a_reference(schema: Any) -> bool:
    return isinstance(schema, Mapping) and isinstance(schema.get("$ref"), str) and len(schema.keys() - ANNOTATIONS) == 1


def without(part: Part, *keywords: str) -> Part:
    return Part({keyword: value for keyword, value in part.value.items() if keyword not in keywords}, part.steps)


def elements(array: Part) -> list[Part]:
    return [array.at(index) for index in range(len(array.value))]


def find(parts: Sequence[Part], keyword: str) -> list[Part]:
    return [part.at(keyword) for part in parts if keyword in part.value]


def values_of(parts: Sequence[Part], keyword: str, kind: type) -> list[Any]:
    """Returns the keyword's values that are well formed. A tool that is not strict may have any others."""
    return [part.value[keyword] for part in parts if isinstance(part.value.get(keyword), kind)]


def numbers_of(parts: Sequence[Part], keyword: str) -> list[float]:
    values = (part.value.get(keyword) for part in parts)
    return [
        value
        for value in values
        if isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < math.inf
    ]


def exclusive_bounds(parts: Sequence[Part], keyword: str, inclusive_keyword: str) -> list[float]:
    """Returns the exclusive bounds. OpenAPI 3.0 writes one as `true`, beside the inclusive keyword."""
    flagged = [part for part in parts if part.value.get(keyword) is True]
    return numbers_of(parts, keyword) + numbers_of(flagged, inclusive_keyword)


def length_bounds(parts: Sequence[Part], low_keyword: str, high_keyword: str) -> tuple[float, float]:
    """Returns the tightest bounds on a length."""
    return max([0, *numbers_of(parts, low_keyword)]), min([math.inf, *numbers_of(parts, high_keyword)])


def allowed_types(parts: Sequence[Part]) -> list[str] | None:
    """Returns the types that every part allows, or else those that the keywords suggest. None stands for any type."""
    allowed: list[str] | None = None
    for found in find(parts, "type"):
        names = found.value if isinstance(found.value, list) else [found.value]
        known = [name for name in _TYPES if name in names or (name == "integer" and "number" in names)]
        if known:
            allowed = [name for name in known if allowed is None or name in allowed]
    if allowed is None:
        keywords = {keyword for part in parts for keyword in part.value}
        return [name for name, own in KEYWORDS_BY_TYPE.items() if not keywords.isdisjoint(own)] or None
    return [name for name in allowed if name != "integer" or "number" not in allowed]


def rules_for_property(part: Part, name: str | None) -> list[Part]:
    """Returns what one part asks of a property's value. None stands for a name that no part lists."""
    properties, patterns = part.value.get("properties"), part.value.get("patternProperties")
    if name is not None and isinstance(properties, Mapping) and name in properties:
        return [part.at("properties").at(name)]
    if isinstance(patterns, Mapping) and patterns:  # no grammar here knows which pattern a key matches
        is_certain = len(patterns) == 1 and name is None
        return [part.at("patternProperties").at(next(iter(patterns))) if is_certain else Part(True, part.steps)]
    return find([part], "additionalProperties")


def tuple_of(part: Part) -> tuple[list[Part], Part]:
    """Returns the schemas of an array's first items, and that of the rest, in today's spelling or in draft 7's."""
    is_draft_7 = isinstance(part.value.get("items"), list)
    first, rest = ("items", "additionalItems") if is_draft_7 else ("prefixItems", "items")
    prefix = elements(part.at(first)) if isinstance(part.value.get(first), list) else []
    return prefix, part.at(rest) if rest in part.value else Part(True, part.steps)
