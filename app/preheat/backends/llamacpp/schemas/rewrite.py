"""Rewrites JSON schemas into the subset that llama-server can compile to a grammar.

llama-server drops a keyword, or a whole grammar, that it cannot compile, and says nothing. A schema is *promised* if
the API guarantees that the reply follows it: a response format's schema is, and so is a strict tool's. A promised
schema that cannot be rewritten is refused. Any other only loses the keyword at fault.
"""

from collections.abc import Mapping
from typing import Any

from preheat.backends.llamacpp.schemas.patterns import (
    MAX_REPETITIONS,
    UnsupportedPattern,
    any_string_pattern,
    rewrite_pattern,
)
from preheat.chat import OutputConstraint, Schema, Tool
from preheat.errors import InvalidRequest
from preheat.text.schema_limits import exceeded_limit
from preheat.text.schemas import ANY_OBJECT, arguments_schema, is_usable

_KEYWORDS_WITH_NAMED_SCHEMAS = ("properties", "$defs", "definitions")
_KEYWORDS_WITH_SCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")

_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_HOST = r"[a-z0-9]+(-[a-z0-9]+)*(\.[a-z0-9]+(-[a-z0-9]+)*)*"
_AFTER_SCHEME = rf"://{_HOST}(:\d{{1,4}})?([/?#]([\w.~!$&'()*+,;=:@/?#-]|%[0-9A-Fa-f]{{2}})*)?"
# Each pattern matches only strings of its format, though not all of them. llama.cpp has its own rules for date, time,
# date-time and uuid.
_PATTERN_OF_FORMAT = {
    "email": rf"^[A-Za-z0-9_+-]+(\.[A-Za-z0-9_+-]+)*@{_HOST}\.[a-z]{{2,24}}$",
    "hostname": rf"^{_HOST}$",
    "ipv4": rf"^({_OCTET}\.){{3}}{_OCTET}$",
    "uri": rf"^[a-z]{{2,16}}{_AFTER_SCHEME}$",
}
_HTTP_URL_PATTERN = rf"^https?{_AFTER_SCHEME}$"
_HTTP_URL_MAX_LENGTH = 2083  # this bound is all that tells pydantic's HttpUrl from any other URI


def forced_reply_schema(constraint: OutputConstraint) -> Schema:
    """Returns the schema of a whole reply that must be JSON, a tool call, or either.

    llama-server cannot force its model to call a tool at once. So a forced call is written as plain JSON, without the
    model's own markers.
    """
    if not constraint.tools:
        rewritten: Schema = _rewrite(constraint.schema, "#", constraint.schema_path)
        return rewritten
    definitions: dict[str, Schema] = {}
    tool_calls: list[Schema] = []
    for number, tool in enumerate(constraint.tools):
        key = f"tool{number}"
        reference = f"#/$defs/{key}"
        arguments = arguments_schema(tool)
        definitions[key] = _rewrite(arguments, reference, _promised_path(tool)) if is_usable(arguments) else ANY_OBJECT
        properties = {"name": {"const": tool.name}, "arguments": {"$ref": reference}}
        tool_calls.append({"type": "object", "properties": properties, "required": ["name", "arguments"]})

    alternatives = list(tool_calls)
    if constraint.parallel:
        alternatives.append({"type": "array", "items": {"anyOf": tool_calls}, "minItems": 1})
    if constraint.schema is not None and not constraint.must_call:
        definitions["text"] = _rewrite(constraint.schema, "#/$defs/text", constraint.schema_path)
        alternatives.append({"$ref": "#/$defs/text"})
    return {"anyOf": alternatives, "$defs": definitions}


def tool_for_grammar(tool: Tool) -> dict[str, Any]:
    """Returns the tool as llama-server should constrain and parse its calls. The prompt shows the original."""
    schema = tool.parameters or {}
    if exceeded_limit(schema):  # a strict tool with such a schema has been refused already
        schema = ANY_OBJECT
    parameters = _rewrite(schema, "#", _promised_path(tool))
    return {"type": "function", "function": {"name": tool.name, "description": "", "parameters": parameters}}


def unenforceable(json_path: str, reason: str) -> InvalidRequest:
    """Returns the error for a promised schema that llama-server cannot hold the model to."""
    message = f"llama-server cannot enforce the schema in {json_path}: {reason}."
    return InvalidRequest(message, code="invalid_schema", param=json_path)


def _promised_path(tool: Tool) -> str | None:
    return tool.source.json_path if tool.strict else None


def _rewrite(schema: Any, root: str, promised_path: str | None) -> Any:
    """Returns a rewritten copy of a schema, or of a list of schemas.

    `root` is the reference at which the client's whole schema will stand. `promised_path` is that schema's place in
    the request if it is promised, and otherwise None.
    """
    if isinstance(schema, list):
        return [_rewrite(item, root, promised_path) for item in schema]
    if not isinstance(schema, Mapping):
        return schema
    result = dict(schema)
    for keyword in _KEYWORDS_WITH_NAMED_SCHEMAS:
        named = result.get(keyword)
        if isinstance(named, Mapping):
            result[keyword] = {name: _rewrite(subschema, root, promised_path) for name, subschema in named.items()}
    for keyword in _KEYWORDS_WITH_SCHEMAS:
        if keyword in result:
            result[keyword] = _rewrite(result[keyword], root, promised_path)

    reference = result.get("$ref")
    if isinstance(reference, str):  # only the fragment is kept, since llama-server might fetch a URL
        result["$ref"] = root + reference.partition("#")[2]
    if promised_path and "patternProperties" in result:
        raise unenforceable(promised_path, "llama.cpp has no patternProperties")
    for keyword in ("minItems", "maxItems"):
        if (_bound(result, keyword) or 0) > MAX_REPETITIONS:  # the finished reply is checked against such a bound
            del result[keyword]
    _rewrite_string_keywords(result, promised_path)
    return result


def _rewrite_string_keywords(schema: dict[str, Any], promised_path: str | None) -> None:
    """Replaces a string's pattern, format and long bounds, in place, with one pattern that llama.cpp compiles."""
    min_length = _bound(schema, "minLength") or 0
    max_length = _bound(schema, "maxLength")
    pattern = schema.pop("pattern", None)
    if not isinstance(pattern, str):
        is_http_url = schema.get("format") == "uri" and max_length == _HTTP_URL_MAX_LENGTH
        pattern = _HTTP_URL_PATTERN if is_http_url else _PATTERN_OF_FORMAT.get(str(schema.get("format")))
    has_long_bound = max(min_length, max_length or 0) > MAX_REPETITIONS
    try:
        if pattern is not None:
            schema["pattern"] = rewrite_pattern(pattern, min_length, max_length)
        elif has_long_bound:
            schema["pattern"] = any_string_pattern(min_length, max_length)
    except UnsupportedPattern as error:
        if promised_path:
            reason = f"the pattern {str(pattern)[:200]!r} cannot be used, as {error}"
            raise unenforceable(promised_path, reason) from None
    if has_long_bound or "pattern" in schema:
        for keyword in ("minLength", "maxLength", "format"):
            schema.pop(keyword, None)


def _bound(schema: Mapping[str, Any], keyword: str) -> int | None:
    value = schema.get(keyword)
    return int(value) if isinstance(value, int | float) else None
