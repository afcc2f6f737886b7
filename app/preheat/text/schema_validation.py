"""Validates a value against a client's JSON schema, in a bounded time.

Python's own regex engine can take exponential time over a client's pattern while it holds the GIL. So the keywords
that have patterns are checked here with pydantic's engine, which runs in linear time.
"""

import json
import time
from collections.abc import Callable, Iterator
from fractions import Fraction
from functools import partial
from typing import Any

from jsonschema import Draft202012Validator, ValidationError, validators
from jsonschema.exceptions import best_match
from pydantic_core import SchemaError, SchemaValidator, core_schema
from referencing import Registry

from preheat.chat import Schema
from preheat.text.schema_patterns import split_pattern

UNCHECKABLE_KEYWORDS = ("unevaluatedProperties",)
"""jsonschema runs Python's regex engine for these."""

_MAX_CPU_SECONDS = 2

_Errors = Iterator[ValidationError]
_KeywordCheck = Callable[[Any, Any, Any, Schema], _Errors]
"""jsonschema calls this with the validator, the keyword's value, the value to check, and the keyword's subschema."""


class Uncheckable(Exception):
    """No value can be checked against the schema. The message says why."""


def find_violation(schema: Schema, value: Any) -> ValidationError | None:
    """Returns the most telling way in which the value breaks the schema, or None if it is valid."""
    schema = json.loads(json.dumps(schema), object_hook=_without_dialect)
    deadline = time.thread_time() + _MAX_CPU_SECONDS
    checks = {keyword: partial(_before, deadline, check) for keyword, check in _CHECKS.items()}
    validator_class = validators.extend(Draft202012Validator, checks)  # type: ignore[no-untyped-call]
    try:
        # With an empty registry, a reference to a URL is never fetched.
        violation: ValidationError | None = best_match(validator_class(schema, registry=Registry()).iter_errors(value))
    except Uncheckable:
        raise
    except Exception as error:  # jsonschema takes a schema to be well formed, and may raise anything if it is not
        raise Uncheckable("it is malformed, or its references cannot be followed") from error
    return violation


def _without_dialect(schema: dict[str, Any]) -> dict[str, Any]:
    """Takes out `$schema`, at which jsonschema would change to a validator that has none of the checks here."""
    if isinstance(schema.get("$schema"), str):
        del schema["$schema"]
    return schema


def _refuse(keyword: str, *_: Any) -> _Errors:
    raise Uncheckable(f"{keyword} cannot be checked")


def _before(deadline: float, check: _KeywordCheck, validator: Any, rule: Any, value: Any, schema: Schema) -> _Errors:
    if time.thread_time() > deadline:
        raise Uncheckable(f"checking the reply takes over the limit of {_MAX_CPU_SECONDS} s")
    return check(validator, rule, value, schema)


def _matcher(pattern: str) -> Callable[[str], bool]:
    """Returns a function that says whether a string matches the pattern."""
    body, required, forbidden = split_pattern(pattern)
    try:
        wanted = [SchemaValidator(core_schema.str_schema(pattern=part)) for part in (body, *required)]
        unwanted = [SchemaValidator(core_schema.str_schema(pattern=part)) for part in forbidden]
    except SchemaError:
        raise Uncheckable(f"the pattern {pattern[:200]!r} cannot be compiled") from None

    def matches(text: str) -> bool:
        is_wanted = all(part.isinstance_python(text) for part in wanted)
        return is_wanted and not any(part.isinstance_python(text) for part in unwanted)

    return matches


def _pattern(validator: Any, pattern: str, value: Any, schema: Schema) -> _Errors:
    if isinstance(value, str) and not _matcher(pattern)(value):
        yield ValidationError("it does not match the pattern")


def _pattern_properties(validator: Any, rules: Schema, value: Any, schema: Schema) -> _Errors:
    if isinstance(value, dict):
        for pattern, rule in rules.items():
            for name in filter(_matcher(pattern), value):
                yield from validator.descend(value[name], rule, path=name, schema_path=pattern)


def _additional_properties(validator: Any, rule: Any, value: Any, schema: Schema) -> _Errors:
    if not isinstance(value, dict):
        return
    matchers = [_matcher(pattern) for pattern in schema.get("patternProperties", ())]
    for name in value:
        if name in schema.get("properties", ()) or any(matches(name) for matches in matchers):
            continue
        if rule is False:
            yield ValidationError("it has a property that is not allowed")
        else:
            yield from validator.descend(value[name], rule, path=name)


def _items(validator: Any, rule: Any, value: Any, schema: Schema) -> _Errors:
    """Also reads a tuple as draft 7 writes it, which is how the Vercel AI SDK and MCP servers send one."""
    if isinstance(rule, list):
        rule, schema = schema.get("additionalItems", True), {"prefixItems": rule}
        yield from _STANDARD_CHECKS["prefixItems"](validator, schema["prefixItems"], value, schema)
    yield from _STANDARD_CHECKS["items"](validator, rule, value, schema)


def _exclusive_bound(
    keyword: str, inclusive_keyword: str, validator: Any, rule: Any, value: Any, schema: Schema
) -> _Errors:
    """Also reads the bound as OpenAPI 3.0 writes it, which is as `true` beside the inclusive keyword."""
    bound = schema.get(inclusive_keyword) if rule is True else rule
    if bound is not None and bound is not False:
        yield from _STANDARD_CHECKS[keyword](validator, bound, value, schema)


def _multiple_of(validator: Any, divisor: float, value: Any, schema: Schema) -> _Errors:
    """Divides the decimals as they were written. As floats, 0.07 is no multiple of 0.01."""
    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(divisor)):
        yield ValidationError("it is not a multiple")


_STANDARD_CHECKS: dict[str, _KeywordCheck] = dict(Draft202012Validator.VALIDATORS)
_CHECKS: dict[str, _KeywordCheck] = {
    **_STANDARD_CHECKS,
    **{keyword: partial(_refuse, keyword) for keyword in UNCHECKABLE_KEYWORDS},
    "pattern": _pattern,
    "patternProperties": _pattern_properties,
    "additionalProperties": _additional_properties,
    "items": _items,
    "multipleOf": _multiple_of,
    "exclusiveMinimum": partial(_exclusive_bound, "exclusiveMinimum", "minimum"),
    "exclusiveMaximum": partial(_exclusive_bound, "exclusiveMaximum", "maximum"),
}
