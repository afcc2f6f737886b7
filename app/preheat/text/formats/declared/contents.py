"""This module parses the text of a region of calls, and reshapes the result, as the template's field says."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from preheat.chat import Schema
from preheat.text.formats.declared.patterns import Pattern, SearchBudget
from preheat.text.formats.declared.template import Region
from preheat.text.formats.literals import LiteralReader, parse_literal
from preheat.text.formats.parameters import Parameter
from preheat.text.formats.tagged_values import typed_value
from preheat.text.scanner import Scanner, finish
from preheat.utils.safe_json import parse_json

Call = tuple[str, dict[str, Any]]

_PLACEHOLDER = re.compile(r"\{(\w+(?:\.\w+)*)\}")
_FUNCTION_NAME = re.compile(r"[\w.\-]{0,256}")
_UNTYPED_CONTENTS = ("xml-inline", "kv-lines")


@dataclass(frozen=True)
class _Reparsed:
    """This is a value between tags, with the text that it was parsed from, which a string parameter is to keep."""

    value: Any
    text: str


def parse_calls(
    region: Region, text: str, captures: Mapping[str, str], tools: Mapping[str, Schema], budget: SearchBudget
) -> list[Call]:
    """Returns the calls in a region. If the text holds anything but calls of known tools, it returns none."""
    spec = region.spec
    try:
        value = _parse(text, spec.content, spec.content_args, budget)
        if spec.transform_each:
            value = [_transformed(spec.transform, {**captures, **item}) for item in value]
        elif spec.transform is not None:
            value = _transformed(spec.transform, {**captures, "content": value})
        functions = [call.get("function", call) for call in (value if isinstance(value, list) else [value])]
        is_untyped = spec.content in _UNTYPED_CONTENTS and "value_parser_by" not in spec.content_args
        return [_call(function, tools[function["name"]], is_untyped=is_untyped) for function in functions]
    except (ValueError, LookupError, TypeError, AttributeError):  # the model's text may have any shape
        return []


def _call(function: Mapping[str, Any], schema: Schema, *, is_untyped: bool) -> Call:
    """Returns a call whose arguments have the types that the tool's schema gives them, where their text allows."""
    written = function.get("arguments") or {}
    arguments = dict(parse_json(written) if isinstance(written, str) else written)
    for key, value in arguments.items():
        types = Parameter.of_tool(schema).member(key).types()
        if is_untyped and types == {"string"} and isinstance(value, _Reparsed):
            arguments[key] = value.text
            continue
        arguments[key] = value = _unwrapped(value)
        if isinstance(value, str) and types and (is_untyped or "string" not in types):
            arguments[key] = typed_value(value, types)
    return function["name"], arguments


def _unwrapped(value: Any) -> Any:
    if isinstance(value, _Reparsed):
        return _unwrapped(value.value)
    if isinstance(value, list):
        return list(map(_unwrapped, value))
    return {key: _unwrapped(member) for key, member in value.items()} if isinstance(value, dict) else value


def _parse(text: str, content: str, options: Mapping[str, Any], budget: SearchBudget) -> Any:
    stripped = text.strip() if options.get("strip", True) else text
    match content:
        case "text":
            return stripped
        case "int":
            return int(stripped)
        case "float":
            return parse_literal(stripped) * 1.0
        case "bool":
            return stripped.lower() in ("true", "1")
        case "json":
            try:
                return parse_literal(text, [tuple(pair) for pair in options.get("string_delims", ())])
            except ValueError:
                if options.get("allow_non_json"):
                    return stripped
                raise
        case "xml-inline":
            return _parse_tags(text, options, budget)
        case "kv-lines":
            return _parse_lines(text, options, budget)
        case "python-call-list":
            return _parse_python_calls(text)
    raise ValueError(f"there is no content parser {content!r}")


def _parse_member(text: str, parser: Mapping[str, Any] | None, budget: SearchBudget) -> Any:
    if parser is None:
        return text
    value = _parse(text, parser.get("name", "text"), parser.get("args", {}), budget)
    return value if isinstance(value, str) else _Reparsed(value, text.strip())


def _parse_tags(text: str, options: Mapping[str, Any], budget: SearchBudget) -> dict[str, Any]:
    choice = options.get("value_parser_by") or {"group": None, "parsers": {}}
    values: dict[str, list[Any]] = {}
    for tag in Pattern(options["tag_pattern"]).find_all(text, budget):
        groups = tag.groupdict()
        parser = choice["parsers"].get(groups.get(choice["group"]), options.get("value_parser"))
        values.setdefault(str(groups["key"]), []).append(_parse_member(groups.get("value") or "", parser, budget))
    merges = options.get("merge_duplicates", False)
    return {key: found if merges and len(found) > 1 else found[-1] for key, found in values.items()}


def _parse_lines(text: str, options: Mapping[str, Any], budget: SearchBudget) -> dict[str, Any]:
    members = {}
    for line in text.split(options.get("line_sep", "\n")):
        key, separator, value = line.partition(options.get("kv_sep", ":"))
        if separator:
            key, value = (_parse(part, "text", options, budget) for part in (key, value))
            members[key] = _parse_member(value, options.get("value_parser"), budget)
    return members


def _parse_python_calls(text: str) -> list[dict[str, Any]]:
    scanner = Scanner(text, is_complete=True)
    calls: list[dict[str, Any]] = []
    while finish(scanner.accept("," if calls else "[")):
        finish(scanner.skip_space())
        name = finish(scanner.read_run(_FUNCTION_NAME))
        parts: list[str] = []
        reader = LiteralReader(scanner, parts.append, allows_bare_words=False)
        if finish(scanner.peek()) != "(" or not finish(reader.read_container(has_keys=True)):
            raise ValueError("it is no call")
        calls.append({"name": name, "arguments": parse_json("".join(parts))})
    if not finish(scanner.accept("]")) or finish(scanner.peek()):
        raise ValueError("it is no list of calls")
    return calls


def _transformed(transform: Any, scope: Mapping[str, Any]) -> Any:
    """Returns a copy of the transform, with a value from the scope for each placeholder, such as `{content.name}`."""
    if isinstance(transform, dict):
        return {key: _transformed(member, scope) for key, member in transform.items()}
    if isinstance(transform, list):
        return [_transformed(item, scope) for item in transform]
    if not (isinstance(transform, str) and (placeholder := _PLACEHOLDER.fullmatch(transform))):
        return transform
    value: Any = scope
    for step in placeholder[1].split("."):
        value = (value.value if isinstance(value, _Reparsed) else value)[step]
    return value
