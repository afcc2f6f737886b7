"""What a reply may be, as a grammar for llguidance, and the tokens that it allows at each step."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Self

import numpy as np
from llguidance import LLMatcher, LLParserLimits
from numpy.typing import NDArray

from preheat.chat import OutputConstraint, Schema, Tool
from preheat.errors import InvalidRequest
from preheat.text.schema_limits import exceeded_limit
from preheat.text.tool_format import ToolFormat
from preheat.text.vocabulary import Vocabulary

ANY_OBJECT: Schema = {"type": "object"}
# With no freedom in white space, a model cannot loop in it, and writes calls as templates will write them back.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "coerce_one_of": True}
_LIMITS = LLParserLimits(verbose_errors=False)


def arguments_schema(tool: Tool) -> Schema:
    """A function takes no argument that it does not list, unless it says so."""
    schema = {"properties": {}} if tool.parameters is None else tool.parameters
    is_closed = "properties" in schema and not schema.keys() & {"allOf", "anyOf", "oneOf", "$ref"}
    return {"type": "object", **({"additionalProperties": False} if is_closed else {}), **schema}


class Constraint:
    def __init__(self, matcher: LLMatcher, size: int) -> None:
        self._matcher = matcher
        self._size = size

    @classmethod
    def of(cls, vocabulary: Vocabulary, format_: OutputConstraint, tool_format: ToolFormat, *, thinking: bool) -> Self:
        """`thinking`: the prompt has opened the reasoning."""
        grammar = _Grammar(vocabulary.special, format_, tool_format).text(thinking=thinking)
        constraint = cls(LLMatcher(vocabulary.guide, grammar, log_level=0, limits=_LIMITS), len(vocabulary.tokens))
        constraint.allowed()
        return constraint

    def copy(self) -> Self:
        return type(self)(self._matcher.deep_copy(), self._size)

    def allowed(self) -> NDArray[np.bool_]:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_error():
            raise InvalidRequest(f"The schema cannot be enforced: {_first_line(self._matcher.get_error())}.")
        return np.unpackbits(bits, count=self._size, bitorder="little").view(np.bool_)

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)


def needs_constraint(format_: OutputConstraint, offered: int) -> bool:
    """A model that is free to call any of the tools is left alone, unless their schemas are strict."""
    is_narrowed = 0 < len(format_.tools) < offered or any(tool.strict for tool in format_.tools)
    return format_.is_forced or is_narrowed


def check_schemas(format_: OutputConstraint) -> None:
    """Those that are promised to hold must be ones that can be enforced."""
    promised = [(arguments_schema(tool), tool.source.json_path) for tool in format_.tools if tool.strict]
    for schema, place in promised + ([] if format_.schema is None else [(format_.schema, format_.schema_path)]):
        if problem := _problem(schema):
            raise InvalidRequest(f"The schema in {place} is not usable: {problem}.", code="invalid_schema", param=place)


def is_usable(schema: Schema) -> bool:
    return not _problem(schema)


def _problem(schema: Schema) -> str:
    if limit := exceeded_limit(schema):
        return limit
    return _first_line(LLMatcher.validate_grammar(f"start: {_json(schema)}", limits=_LIMITS))


def _json(schema: Schema) -> str:
    return f"%json {json.dumps({**schema, 'x-guidance': _LAYOUT})}"


def _first_line(error: str) -> str:
    """A pattern's error takes several lines, of which the last gives the cause."""
    first = re.sub(r"(?s)regex parse error:\n.*?\nerror: ", "in a pattern, ", error).partition("\n")[0]
    return first.removeprefix("at 1(8): ").removeprefix("failed to compile JSON schema: ")[:300]


class _Grammar:
    def __init__(self, special: Mapping[str, int], format_: OutputConstraint, tool_format: ToolFormat) -> None:
        self._special = special
        self._format = format_
        self._tool_format = tool_format
        self._rules = [r"TEXT: /(?s:.*)/", r"GAP: /[ \n]{1,2}/"]

    def text(self, *, thinking: bool) -> str:
        start = self._rule(self._answer())
        if marks := self._tool_format.thinking:
            reasoning = f"{self._text_until(marks[1])} GAP?"
            start = f"{reasoning} {start}" if thinking else f"({self._marker(marks[0])} {reasoning})? {start}"
        return "\n".join([f"start: {start}", *self._rules])

    def _answer(self) -> str:
        format_, opener = self._format, self._tool_format.opener
        answer = "" if format_.schema is None else self._rule(_json(format_.schema))
        if not format_.tools:
            return answer
        calls = self._rule(self._calls())
        is_bare = self._tool_format.calls == "llama3"
        opened = f"{self._marker(opener)}{'?' * is_bare} {calls}"
        if format_.must_call or answer:
            return opened if format_.must_call else f"{opened} | {answer}"
        if is_bare:
            return rf"{opened} | /\s*[^{{\s](?s:.*)/"
        return f"TEXT | {self._text_until(opener)} {calls}"

    def _calls(self) -> str:
        """What follows the first opener."""
        opener = self._marker(self._tool_format.opener)

        def several(call: str, separator: str) -> str:
            return f"{call} ({separator} {call})*" if self._format.parallel else call

        def any_call(shape: Callable[[str, str], str]) -> str:
            return self._rule(" | ".join(shape(tool.name, self._arguments(tool)) for tool in self._format.tools))

        def json_call(key: str) -> str:
            return any_call(lambda name, rest: f"""{_literal(f'{{"name": "{name}", "{key}": ')} {rest} "}}" """)

        match self._tool_format.calls:
            case "hermes":
                call = self._rule(rf'"\n" {json_call("arguments")} "\n" {self._marker("</tool_call>")}')
                return several(call, rf'"\n" {opener}')
            case "llama3":
                return json_call("parameters")
            case "mistral":
                return f'" "? "[" {several(json_call("arguments"), _literal(", "))} "]"'
            case "mistral-args":
                call = any_call(lambda name, rest: f"{_literal(name)} {self._marker('[ARGS]')} {rest}")
                return several(call, opener)

    def _arguments(self, tool: Tool) -> str:
        """A schema fixes the order of the arguments, so it is imposed only where it must be."""
        schema = arguments_schema(tool)
        is_enforced = tool.strict or (self._format.must_call and is_usable(schema))
        return self._rule(_json(schema if is_enforced else ANY_OBJECT))

    def _marker(self, spelling: str) -> str:
        """To llguidance, a special token is no text."""
        return f"<[{self._special[spelling]}]>" if spelling in self._special else _literal(spelling)

    def _text_until(self, spelling: str) -> str:
        marker = self._marker(spelling)
        return f"TEXT {marker}" if marker.startswith("<[") else self._rule(f"TEXT {marker}", "[lazy]")

    def _rule(self, body: str, options: str = "") -> str:
        name = f"r{len(self._rules)}"
        self._rules.append(f"{name}{options}: {body}")
        return name


def _literal(text: str) -> str:
    return json.dumps(text)
