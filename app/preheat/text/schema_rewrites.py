"""Restates the keywords that grammars lack in terms of those that they have, and takes out the rest.

Libraries such as zod and pydantic write many of them for ordinary types. A rewrite never moves a subschema, since a
reference may point at it. It adds a condition beside it, under `allOf`.
"""

import itertools
import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from preheat.chat import Schema
from preheat.text.schema_formats import PATTERN_OF_FORMAT
from preheat.text.schema_limits import MAX_PATTERN_LENGTH
from preheat.text.schema_patterns import split_pattern
from preheat.text.schema_validation import UNCHECKABLE_KEYWORDS
from preheat.text.schema_walk import Steps, reachable_subschemas, resolve

ANNOTATIONS = frozenset(
    {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly", "$comment"}
)
"""These keywords say nothing about which values are valid."""

_GRAMMAR_FORMATS = ("date", "time", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_KEYWORDS_NO_GRAMMAR_HAS = (
    *("not", "if", "then", "else", "contains", "minContains", "maxContains", "uniqueItems", "propertyNames"),
    *("dependencies", "dependentRequired", "dependentSchemas", "unevaluatedItems", "unevaluatedProperties"),
)
_MAX_BOUND = 10**18  # grammars count in 64 bits
_MAX_SET_MEMBERS = 5  # these can be listed in 326 ways
_MAX_MEMBER_LENGTH = 100
_MAX_RULE_KEYWORDS = 16
_MAX_ADDED_CHARACTERS = 200_000  # in one schema, where many references to one list could multiply it
_MAX_PATTERN_CHARACTERS = 100_000  # in one schema
_HTTP_URL_MAX_LENGTH = 2083  # this bound is all that tells pydantic's HttpUrl from any other URI


class Loss(NamedTuple):
    """A grammar does not enforce the keyword at `steps`, or any of the schema if there are no steps."""

    steps: Steps
    reason: str
    is_note: bool = False
    """True for a keyword that only describes a value, so that losing it breaks no promise."""
    is_checkable: bool = False
    """True if a promise can still be kept by checking the finished reply."""


def rewrite_keywords(schema: Schema) -> tuple[dict[str, Any], list[Loss]]:
    """Returns a copy of the schema in the keywords that grammars have, and what could not be said in those."""
    root: dict[str, Any] = json.loads(json.dumps(schema))
    losses: list[Loss] = []
    pattern_characters = added_characters = 0
    for steps, subschema in reachable_subschemas(root):
        subschema.pop("$schema", None)  # the compiler would look for a dialect that it does not know
        _narrow_huge_bounds(subschema)
        if subschema.get("not") in ({}, True):  # this is how zod writes that no value is valid
            del subschema["not"]
            _add_condition(subschema, False)
        if "propertyNames" in subschema and added_characters < _MAX_ADDED_CHARACTERS:
            added_characters += _rewrite_property_names(subschema, root)
        if "uniqueItems" in subschema and added_characters < _MAX_ADDED_CHARACTERS:
            added_characters += _rewrite_unique_items(subschema, root)
        losses += _rewrite_format(subschema, steps)
        if isinstance(subschema.get("pattern"), str):
            pattern_characters += len(subschema["pattern"])
            losses += _rewrite_pattern(subschema, steps, pattern_characters)
        for keyword in _KEYWORDS_NO_GRAMMAR_HAS:
            if keyword in subschema:
                del subschema[keyword]
                losses.append(
                    Loss(
                        (*steps, keyword),
                        "no grammar has this keyword",
                        is_checkable=keyword not in UNCHECKABLE_KEYWORDS,
                    )
                )
    return root, losses


def _add_condition(schema: dict[str, Any], condition: Schema | bool) -> None:
    conditions = schema.setdefault("allOf", [])
    if isinstance(conditions, list):  # otherwise the schema is malformed, which the compiler will report
        conditions.append(condition)


def _narrow_huge_bounds(schema: dict[str, Any]) -> None:
    """Draws in the limits of a type such as float64, which the compiler refuses."""
    for keyword, sign in (("minimum", -1), ("exclusiveMinimum", -1), ("maximum", 1), ("exclusiveMaximum", 1)):
        bound = schema.get(keyword)
        if isinstance(bound, int | float) and bound * sign > _MAX_BOUND:
            schema[keyword] = _MAX_BOUND * sign


def _rewrite_format(schema: dict[str, Any], steps: Steps) -> Iterator[Loss]:
    """Replaces a format that grammars lack by its pattern. A pattern that is there already is taken to define it."""
    if schema.get("contentEncoding") == "base64":
        schema.setdefault("format", "base64")
    if schema.get("format") == "uri" and schema.get("maxLength") == _HTTP_URL_MAX_LENGTH:
        schema["format"] = "http-url"
    if "format" not in schema or schema["format"] in _GRAMMAR_FORMATS:
        return
    name = str(schema.pop("format"))
    if name in PATTERN_OF_FORMAT:
        schema.setdefault("pattern", PATTERN_OF_FORMAT[name])
    elif "pattern" not in schema:
        yield Loss((*steps, "format"), "the format is unknown", is_note=True)


def _rewrite_pattern(schema: dict[str, Any], steps: Steps, characters_so_far: int) -> Iterator[Loss]:
    pattern = schema.pop("pattern")
    if len(pattern) > MAX_PATTERN_LENGTH:
        yield Loss((*steps, "pattern"), f"it is over the limit of {MAX_PATTERN_LENGTH:,} characters")
        return
    if characters_so_far > _MAX_PATTERN_CHARACTERS:
        yield Loss((*steps, "pattern"), f"all patterns are over the limit of {_MAX_PATTERN_CHARACTERS:,} characters")
        return
    schema["pattern"], required, forbidden = split_pattern(pattern)
    for required_pattern in required:
        _add_condition(schema, {"pattern": required_pattern})
    if forbidden:
        yield Loss((*steps, "pattern"), "no grammar has a negative look-ahead", is_checkable=True)


def _rewrite_property_names(schema: dict[str, Any], root: Schema) -> int:
    """Restates a list or a pattern of keys as the properties that are allowed. Returns that rule's size."""
    rule = _conditions(schema["propertyNames"], root)
    if rule is None or rule.pop("type", "string") != "string":
        return 0
    if not rule:
        del schema["propertyNames"]
        return 0
    if rule.keys() == {"enum"} and isinstance(rule["enum"], list):
        allowed = {"properties": dict.fromkeys(map(str, rule["enum"]), True)}
    elif pattern := _names_pattern(rule):
        allowed = {"patternProperties": {pattern: True}}
    else:
        return len(str(rule))
    del schema["propertyNames"]
    _add_condition(schema, allowed | {"additionalProperties": False})
    return len(str(rule))


def _names_pattern(rule: Mapping[str, Any]) -> str | None:
    """Returns one pattern that says all that a rule for strings does, if there is one."""
    pattern = rule.get("pattern", PATTERN_OF_FORMAT.get(str(rule.get("format"))))
    if rule.keys() <= {"pattern", "format"} and isinstance(pattern, str) and len(pattern) <= MAX_PATTERN_LENGTH:
        body, required, forbidden = split_pattern(pattern)
        return None if required or forbidden else body
    if rule and rule.keys() <= {"minLength", "maxLength"} and all(isinstance(bound, int) for bound in rule.values()):
        return rf"^[\s\S]{{{rule.get('minLength', 0)},{rule.get('maxLength', '')}}}$"
    return None


def _rewrite_unique_items(schema: dict[str, Any], root: Schema) -> int:
    """Restates a set of a few known values as the list of all such sets, in every order. Returns that list's size."""
    if schema["uniqueItems"] is False or schema.get("maxItems") in (0, 1):
        del schema["uniqueItems"]
        return 0
    items = _conditions(schema.get("items"), root) or {}
    members = [True, False] if items.get("type") == "boolean" else items.get("enum")
    is_plain_array = schema.get("type") == "array" and schema.keys().isdisjoint({"enum", "prefixItems"})
    if not is_plain_array or not isinstance(members, list) or len(members) > _MAX_SET_MEMBERS:
        return 0
    if not all(isinstance(member, str | int) and len(str(member)) <= _MAX_MEMBER_LENGTH for member in members):
        return 0
    distinct = dict.fromkeys(members)
    lengths = range(len(distinct) + 1)
    schema["enum"] = [list(order) for length in lengths for order in itertools.permutations(distinct, length)]
    del schema["uniqueItems"]
    return len(str(schema["enum"]))


def _conditions(subschema: Any, root: Schema) -> dict[str, Any] | None:
    """Returns a subschema's keywords without its annotations, or its target's if it is only a reference."""
    if isinstance(subschema, Mapping) and subschema.keys() - ANNOTATIONS == {"$ref"}:
        _, subschema = resolve(str(subschema["$ref"]), root)
    if subschema is True:
        return {}
    if not isinstance(subschema, Mapping) or len(subschema) > _MAX_RULE_KEYWORDS:
        return None
    return {keyword: value for keyword, value in subschema.items() if keyword not in ANNOTATIONS}
