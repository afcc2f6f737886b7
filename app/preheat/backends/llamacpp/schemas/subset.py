"""Writes a JSON schema in the subset that llama.cpp compiles to a grammar, and notes each keyword that it cannot keep.

llama.cpp reads one keyword of a subschema, such as `$ref` or `anyOf`, and ignores those beside it. So all that applies
to one value is first gathered as a list of *parts*, and then written as one subschema of a single kind.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from preheat.backends.llamacpp.schemas.parts import (
    KEYWORDS_BY_TYPE,
    Part,
    allowed_types,
    elements,
    exclusive_bounds,
    find,
    is_only_a_reference,
    length_bounds,
    numbers_of,
    rules_for_property,
    tuple_of,
    values_of,
    without,
)
from preheat.backends.llamacpp.schemas.strings import string_schema
from preheat.chat import Schema
from preheat.text.schema_rewrites import ANNOTATIONS
from preheat.text.schema_walk import Steps, resolve

_ANY_VALUE: Schema = {"description": ""}  # some builds take an empty schema to mean an object
_CHOICE_KEYWORDS = ("anyOf", "oneOf")
_MAX_ITEMS = 600  # llama.cpp limits a repetition's count times its rules, of which an item can have three
_MAX_INTEGER = 2**63 - 2
_MAX_WORK = 300_000
"""One request's schemas may take this many steps, since references and choices can multiply their size."""
_CHARACTERS_PER_STEP = 20


class TooComplex(Exception):
    """The schema is too large or too deep once its references and choices are multiplied out."""


class SubsetWriter:
    """Writes the schemas of one request, within one budget of work."""

    def __init__(self) -> None:
        self._definitions: dict[str, Schema] = {}
        self._numbers = itertools.count()
        self._work = 0
        # The rest is about the schema that is being written.
        self._root: Schema = {}
        self._names: dict[Steps, str] = {}
        self._waiting: list[Part] = []
        self._lost: list[Steps] = []

    def write(self, schema: Schema) -> tuple[Schema, list[Steps]]:
        """Returns the schema in llama.cpp's subset, and the places of the keywords that it lost."""
        self._root, self._names, self._waiting, self._lost = schema, {}, [], []
        try:
            written = self._write([Part(schema, ())])
            while self._waiting:
                target = self._waiting.pop()
                self._definitions[self._names[target.steps]] = self._write([target]) or _ANY_VALUE
        except RecursionError:
            raise TooComplex from None
        return written or _ANY_VALUE, self._lost

    def take_definitions(self) -> dict[str, Schema]:
        """Returns the `$defs` of the schemas written since the last call. No name is used twice."""
        definitions, self._definitions = self._definitions, {}
        return definitions

    def _spend(self, steps: int) -> None:
        self._work += steps
        if self._work > _MAX_WORK:
            raise TooComplex

    def _write(self, subschemas: Sequence[Part]) -> Schema | None:
        """Returns a schema for the values that fit all these subschemas, or None if no value does."""
        self._spend(1)
        subschemas = [part for part in subschemas if part.value is not True]
        if len(subschemas) == 1 and is_only_a_reference(subschemas[0].value):
            return self._reference(subschemas[0].at("$ref"))
        parts = list(self._gather(subschemas))
        if any(part.value is False for part in parts):
            return None
        for index, part in enumerate(parts):
            for keyword in _CHOICE_KEYWORDS:
                if isinstance(part.value.get(keyword), list):
                    others = [*parts[:index], without(part, keyword), *parts[index + 1 :]]
                    others = [other for other in others if other.value.keys() - ANNOTATIONS]
                    return _any_of([self._write([*others, branch]) for branch in elements(part.at(keyword))])
        if lists := [[const.value] for const in find(parts, "const")] + values_of(parts, "enum", list):
            return self._listed(lists, parts)
        types = allowed_types(parts)
        return _ANY_VALUE if types is None else _any_of([self._of_type(name, parts) for name in types])

    def _reference(self, reference: Part) -> Schema:
        """Refers to a definition of our own. So llama-server never sees a URL, which it might fetch."""
        target = self._follow(reference)
        steps = target.steps
        if not isinstance(target.value, Mapping):
            return _ANY_VALUE
        if steps not in self._names:
            self._names[steps] = f"d{next(self._numbers)}"
            self._waiting.append(target)
        return {"$ref": f"#/$defs/{self._names[steps]}"}

    def _follow(self, reference: Part) -> Part:
        steps, target = resolve(reference.value, self._root)
        if target is None:
            self._lost.append(reference.steps)
        return Part(target, steps)

    def _gather(self, subschemas: Sequence[Part]) -> Iterator[Part]:
        """Yields the subschemas, and all that their `allOf` and `$ref` bring in, without those two keywords."""
        for part in subschemas:
            if part.value is False:
                yield part
            if not isinstance(part.value, Mapping):
                continue
            self._spend(len(part.value))
            yield without(part, "allOf", "$ref", "$defs", "definitions")
            if isinstance(part.value.get("allOf"), list):
                yield from self._gather(elements(part.at("allOf")))
            if isinstance(part.value.get("$ref"), str):
                yield from self._gather([self._follow(part.at("$ref"))])

    def _listed(self, lists: list[list[Any]], parts: Sequence[Part]) -> Schema | None:
        """Writes the values that are in all the lists. Of the keywords beside them, it applies an array's bounds."""
        self._spend(len(str(lists)) // _CHARACTERS_PER_STEP)
        values = lists[0]
        for other in lists[1:]:
            allowed = set(map(repr, other))
            values = [value for value in values if repr(value) in allowed]
        fewest, most = length_bounds(parts, "minItems", "maxItems")
        values = [value for value in values if not isinstance(value, list) or fewest <= len(value) <= most]
        types = allowed_types(parts) or ()
        if not values:
            return None
        # Some formats write a string without quotes, and llama-server tells those by their type.
        return {"enum": values} | ({"type": types[0]} if len(types) == 1 else {})

    def _of_type(self, name: str, parts: Sequence[Part]) -> Schema | None:
        match name:
            case "object":
                return self._object(parts)
            case "array":
                return self._array(parts)
            case "string":
                return self._string(parts)
            case "integer":
                return self._integer(parts)
            case "number":
                self._lose(parts, *KEYWORDS_BY_TYPE["number"])
        return {"type": name}

    def _object(self, parts: Sequence[Part]) -> Schema | None:
        required = [name for names in values_of(parts, "required", list) for name in names if isinstance(name, str)]
        listed = [name for properties in values_of(parts, "properties", Mapping) for name in properties]
        properties = {}
        for name in dict.fromkeys([*listed, *required]):
            self._spend(len(parts))
            if written := self._write([rule for part in parts for rule in rules_for_property(part, name)]):
                properties[name] = written
        if not properties.keys() >= set(required):
            return None
        self._lose(parts, "patternProperties", "minProperties", "maxProperties")
        rules = [rule for part in parts for rule in rules_for_property(part, None)]
        # With no word on further keys, an object that lists some is held to those.
        further = None if listed and not rules else self._write(rules)
        additional = True if further is _ANY_VALUE else further or False
        return {"type": "object", "properties": properties, "required": required, "additionalProperties": additional}

    def _array(self, parts: Sequence[Part]) -> Schema | None:
        fewest, most = length_bounds(parts, "minItems", "maxItems")
        tuples = [tuple_of(part) for part in parts]
        prefix_length = max(len(prefix) for prefix, _ in tuples)
        if fewest > most:
            return None
        if prefix_length:  # llama.cpp's tuples have one length, which is the listed one if the bounds allow it
            length = int(min(max(prefix_length, fewest), most))
            self._spend(length * len(parts))
            rules = [[prefix[at] if at < len(prefix) else rest for prefix, rest in tuples] for at in range(length)]
            items = [self._write(rules_of_item) for rules_of_item in rules]
            return None if None in items else {"type": "array", "prefixItems": items}
        item = self._write([rest for _, rest in tuples])
        if item is None or most == 0:
            return None if fewest else {"type": "array", "const": []}
        written: dict[str, Any] = {"type": "array", "items": item}
        for keyword, bound in (("minItems", fewest), ("maxItems", most)):
            if bound > _MAX_ITEMS:
                self._lose(parts, keyword)
            elif bound:
                written[keyword] = int(bound)
        return written

    def _string(self, parts: Sequence[Part]) -> Schema | None:
        shortest, longest = length_bounds(parts, "minLength", "maxLength")
        if shortest > longest:
            return None
        patterns = [pattern for pattern in find(parts, "pattern") if isinstance(pattern.value, str)]
        self._lost += (pattern.steps for pattern in patterns[1:])  # a grammar cannot intersect them
        pattern = patterns[0].value if patterns else None
        format_name = next(iter(values_of(parts, "format", str)), None)
        max_length = None if longest == math.inf else int(longest)
        self._spend(len(pattern or ""))
        written, lost_keywords = string_schema(pattern, format_name, int(shortest), max_length)
        self._spend(len(written.get("pattern", "")) // _CHARACTERS_PER_STEP)
        self._lose(parts, *lost_keywords)
        return written

    def _integer(self, parts: Sequence[Part]) -> Schema | None:
        self._lose(parts, "multipleOf")
        lows = [math.ceil(bound) for bound in numbers_of(parts, "minimum")]
        lows += [math.floor(bound) + 1 for bound in exclusive_bounds(parts, "exclusiveMinimum", "minimum")]
        highs = [math.floor(bound) for bound in numbers_of(parts, "maximum")]
        highs += [math.ceil(bound) - 1 for bound in exclusive_bounds(parts, "exclusiveMaximum", "maximum")]
        low, high = max([*lows, -_MAX_INTEGER]), min([*highs, _MAX_INTEGER])
        if low > high:
            return None
        return {"type": "integer"} | ({"minimum": low} if lows else {}) | ({"maximum": high} if highs else {})

    def _lose(self, parts: Sequence[Part], *keywords: str) -> None:
        self._lost += (found.steps for keyword in keywords for found in find(parts, keyword))


def _any_of(alternatives: Sequence[Schema | None]) -> Schema | None:
    possible = [alternative for alternative in alternatives if alternative]
    return {"anyOf": possible} if len(possible) > 1 else next(iter(possible), None)
