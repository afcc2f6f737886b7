"""JSON schemas for llama-server, which drops in silence any grammar or keyword that it cannot compile.

So a schema is rewritten into what it does compile. Where a schema is promised to hold, the finished reply is checked
against the original too, which covers the keywords that no grammar enforces, such as a float's bounds.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from jsonschema import Draft202012Validator, ValidationError, validators
from jsonschema.exceptions import best_match
from pydantic_core import SchemaError, SchemaValidator, core_schema
from referencing import Registry
from referencing.exceptions import Unresolvable

from preheat.backends.llamacpp import patterns
from preheat.backends.llamacpp.patterns import MOST_REPETITIONS, UnsupportedPattern
from preheat.chat import OutputConstraint, Schema, Tool
from preheat.errors import InvalidRequest
from preheat.events import ArgumentsDelta, Delta, TextDelta, ToolCallStarted
from preheat.text.grammar import ANY_OBJECT, arguments_schema, is_usable
from preheat.text.schema_limits import exceeded_limit
from preheat.utils.safe_json import parse_json

_BY_NAME = ("properties", "$defs", "definitions")
_NESTED = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_HOST = r"[a-z0-9]+(-[a-z0-9]+)*(\.[a-z0-9]+(-[a-z0-9]+)*)*"
_AFTER_SCHEME = rf"://{_HOST}(:\d{{1,4}})?([/?#]([\w.~!$&'()*+,;=:@/?#-]|%[0-9A-Fa-f]{{2}})*)?"
# llama.cpp has its own rules for date, time, date-time and uuid. These match only strings that have the format.
_FORMATS = {
    "email": rf"^[A-Za-z0-9_+-]+(\.[A-Za-z0-9_+-]+)*@{_HOST}\.[a-z]{{2,24}}$",
    "hostname": rf"^{_HOST}$",
    "ipv4": rf"^({_OCTET}\.){{3}}{_OCTET}$",
    "uri": rf"^[a-z]{{2,16}}{_AFTER_SCHEME}$",
}
_WEB_ADDRESS = rf"^https?{_AFTER_SCHEME}$"
_WEB_ADDRESS_LENGTH = 2083  # this bound is all that tells pydantic's HttpUrl from any other URI


def reply_schema(format_: OutputConstraint) -> Schema:
    """llama-server cannot force its model to call at once, so a forced call is plain JSON, with no markers."""
    if not format_.tools:
        return _rewritten(format_.schema, "#", format_.schema_path)  # type: ignore[no-any-return]
    definitions: dict[str, Schema] = {}
    calls: list[Schema] = []
    for number, tool in enumerate(format_.tools):
        root, arguments = f"#/$defs/tool{number}", arguments_schema(tool)
        place = tool.source.json_path if tool.strict else None
        definitions[f"tool{number}"] = _rewritten(arguments, root, place) if is_usable(arguments) else ANY_OBJECT
        properties = {"name": {"const": tool.name}, "arguments": {"$ref": root}}
        calls.append({"type": "object", "properties": properties, "required": ["name", "arguments"]})
    answers = list(calls)
    if format_.parallel:
        answers.append({"type": "array", "items": {"anyOf": calls}, "minItems": 1})
    if format_.schema is not None and not format_.must_call:
        definitions["text"] = _rewritten(format_.schema, "#/$defs/text", format_.schema_path)
        answers.append({"$ref": "#/$defs/text"})
    return {"anyOf": answers, "$defs": definitions}


def grammar_tool(tool: Tool) -> dict[str, Any]:
    """Returns the tool as llama-server should constrain and parse its calls. The prompt shows the original."""
    schema = ANY_OBJECT if exceeded_limit(tool.parameters or {}) else tool.parameters or {}  # it is not strict, then
    parameters = _rewritten(schema, "#", tool.source.json_path if tool.strict else None)
    return {"type": "function", "function": {"name": tool.name, "description": "", "parameters": parameters}}


def promises_a_schema(format_: OutputConstraint) -> bool:
    return format_.schema is not None or any(tool.strict for tool in format_.tools)


def check_reply(format_: OutputConstraint, deltas: Sequence[Delta], *, may_be_cut: bool) -> bool:
    """Raises `InvalidRequest` if a finished reply breaks a promised schema. A stop string `may_be_cut` its JSON.

    Returns False if bytes that are not UTF-8 broke it, which a grammar lets through and the schema is not at fault for.
    """
    tools = {tool.name: tool for tool in format_.tools}
    calls = [delta for delta in deltas if isinstance(delta, ToolCallStarted)]
    promised: list[tuple[str, Schema, str]] = []
    for call in calls:
        if (tool := tools.get(call.name)) and tool.strict:
            pieces = (delta.text for delta in deltas if isinstance(delta, ArgumentsDelta) and delta.index == call.index)
            promised.append(("".join(pieces), arguments_schema(tool), tool.source.json_path))
    if format_.schema is not None and not calls:
        text = "".join(delta.text for delta in deltas if isinstance(delta, TextDelta))
        promised.append((text, format_.schema, format_.schema_path))
    for text, schema, place in promised:
        try:
            _check(text, schema, place, may_be_cut)
        except InvalidRequest:
            if "\N{REPLACEMENT CHARACTER}" in text:
                return False
            raise
    return True


def _rewritten(schema: Any, root: str, place: str | None) -> Any:
    """The result will stand at `root`. With a `place`, the schema is promised, and nothing of it may be lost."""
    if isinstance(schema, list):
        return [_rewritten(each, root, place) for each in schema]
    if not isinstance(schema, Mapping):
        return schema
    result = dict(schema)
    for keyword in _BY_NAME:
        if isinstance(named := result.get(keyword), Mapping):
            result[keyword] = {name: _rewritten(each, root, place) for name, each in named.items()}
    for keyword in result.keys() & _NESTED:
        result[keyword] = _rewritten(result[keyword], root, place)
    if isinstance(target := result.get("$ref"), str):  # any other would be a URL, which llama-server might fetch
        result["$ref"] = root + target.partition("#")[2]
    if place and "patternProperties" in result:
        raise _unenforceable(place, "llama.cpp has no patternProperties")
    for keyword in ("minItems", "maxItems"):
        if (_bound(result, keyword) or 0) > MOST_REPETITIONS:
            del result[keyword]
    _rewrite_string(result, place)
    return result


def _rewrite_string(schema: dict[str, Any], place: str | None) -> None:
    shortest, longest = _bound(schema, "minLength") or 0, _bound(schema, "maxLength")
    pattern = schema.pop("pattern", None)
    if not isinstance(pattern, str):
        is_web_address = (schema.get("format"), longest) == ("uri", _WEB_ADDRESS_LENGTH)
        pattern = _WEB_ADDRESS if is_web_address else _FORMATS.get(str(schema.get("format")))
    is_long = max(shortest, longest or 0) > MOST_REPETITIONS
    try:
        if pattern is not None:
            schema["pattern"] = patterns.rewrite(pattern, shortest, longest)
        elif is_long:
            schema["pattern"] = patterns.any_string(shortest, longest)
    except UnsupportedPattern as error:
        if place:
            raise _unenforceable(place, f"the pattern {str(pattern)[:200]!r} cannot be used, as {error}") from None
    if is_long or "pattern" in schema:
        for keyword in ("minLength", "maxLength", "format"):
            schema.pop(keyword, None)


def _bound(schema: Mapping[str, Any], keyword: str) -> int | None:
    value = schema.get(keyword)
    return int(value) if isinstance(value, int | float) else None


def _check(text: str, schema: Schema, place: str, may_be_cut: bool) -> None:
    try:
        value = parse_json(text)
    except ValueError:
        if may_be_cut:
            return
        raise _unenforceable(place, "the model's reply is not JSON") from None
    try:
        error = best_match(_Validator(schema, registry=Registry()).iter_errors(value))
    except (Unresolvable, RecursionError):
        raise _unenforceable(place, "its references cannot be followed") from None
    if error:
        keyword = f"{error.validator} at {error.json_path}"
        raise _unenforceable(place, f"it cannot hold the model to {keyword}, and the reply broke that")


def _unenforceable(place: str, reason: str) -> InvalidRequest:
    message = f"llama-server cannot enforce the schema in {place}: {reason}."
    return InvalidRequest(message, code="invalid_schema", param=place)


def _linear_pattern(validator: Any, pattern: str, value: Any, schema: Schema) -> Iterator[ValidationError]:
    """Python's own engine can take exponential time over a client's pattern, while it holds the GIL."""
    if isinstance(value, str):
        with suppress(SchemaError):  # this engine lacks a few spellings; the grammar has enforced those
            if not SchemaValidator(core_schema.str_schema(pattern=pattern)).isinstance_python(value):
                yield ValidationError("it does not match the pattern")


_Validator = validators.extend(Draft202012Validator, {"pattern": _linear_pattern})  # type: ignore[no-untyped-call]
