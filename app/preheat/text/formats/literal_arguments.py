"""Some families write a call's arguments as a program would:

LFM2.5    (city='Oslo', days=3)
Gemma 4   {city:<|"|>Oslo<|"|>,days:3}
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass

from preheat.chat import Schema
from preheat.text.formats.base import ArgumentSyntax
from preheat.text.formats.literals import PYTHON_QUOTES, LiteralReader, escaped
from preheat.text.formats.parameters import Parameter, Property
from preheat.text.formats.spelling import KEY, spelling_expression
from preheat.text.grammar_builder import GrammarBuilder, literal
from preheat.text.scanner import Reading, Scanner, TextSink

_BARE_KEY = re.compile(r"[\w\-.$]+")
_MAX_SPELLED_DEPTH = 4  # a value that lies deeper is written as JSON, which the reader takes too


@dataclass(frozen=True)
class LiteralArguments(ArgumentSyntax):
    brackets: str
    """These two characters open and close the arguments."""
    assignment: str
    """This stands between a key and its value."""
    comma: str
    quote: str
    true: str = "true"
    false: str = "false"
    sorts_keys: bool = False

    @property
    def spellings(self) -> tuple[str, ...]:
        return (self.quote,)

    def comes_next(self, scanner: Scanner, followers: Sequence[str]) -> Reading[bool]:
        return (yield from scanner.peek()) == self.brackets[0]

    def read(self, scanner: Scanner, schema: Schema, followers: Sequence[str], sink: TextSink) -> Reading[bool]:
        return LiteralReader(scanner, sink, [(self.quote, self.quote)]).read_container(has_keys=True)

    def grammar(self, builder: GrammarBuilder, schema: Schema) -> str | None:
        writer = _GrammarWriter(self, builder)
        objects = [writer.keyed(choice, self.brackets, 0) for choice in Parameter.of_tool(schema).alternatives()]
        return None if None in objects else builder.any_of([str(expression) for expression in objects])


class _GrammarWriter:
    """A writer adds the rules of one tool's arguments. What it cannot spell in the model's way, it leaves to JSON."""

    def __init__(self, syntax: LiteralArguments, builder: GrammarBuilder) -> None:
        self._syntax = syntax
        self._builder = builder
        self._comma = literal(syntax.comma)
        self._rules: dict[tuple[int, int], tuple[str, Schema]] = {}
        """This has each value's rule by its schema's identity and depth, so that references cannot multiply them."""

    def keyed(self, parameter: Parameter, brackets: str, depth: int) -> str | None:
        """Returns an expression for an object with bare keys, or None if its schema asks too much."""
        properties = parameter.properties(is_sorted=self._syntax.sorts_keys)
        if properties is None:
            return None
        if parameter.is_free_form():
            key = spelling_expression(self._builder, KEY + self._syntax.assignment)
            members = self._any_number_of(f"{key} {self._value(parameter.member(''), depth + 1)}")
        else:
            members = self._members(properties, depth)
        return f"{literal(brackets[0])} {members} {literal(brackets[1])}"

    def _members(self, properties: Sequence[Property], depth: int) -> str:
        """Returns an expression for the properties in their order, with commas between those that are there."""
        with_commas = from_first = literal("")  # both match the properties after the current one
        for entry in reversed(properties):
            key = entry.key if _BARE_KEY.fullmatch(entry.key) else json.dumps(entry.key)
            member = f"{literal(key + self._syntax.assignment)} {self._value(entry.value, depth + 1)}"
            if entry.is_required:
                from_first = self._builder.rule(f"{member} {with_commas}")
                with_commas = self._builder.rule(f"{self._comma} {member} {with_commas}")
            else:
                from_first = self._builder.rule(f"{member} {with_commas} | {from_first}")
                with_commas = self._builder.rule(f"({self._comma} {member})? {with_commas}")
        return from_first

    def _value(self, parameter: Parameter, depth: int) -> str:
        key = (id(parameter.schema), depth)
        if key not in self._rules:
            rule = self._builder.any_of([self._alternative(choice, depth) for choice in parameter.alternatives()])
            self._rules[key] = (rule, parameter.schema)  # holding the schema keeps its identity from being reused
        return self._rules[key][0]

    def _alternative(self, parameter: Parameter, depth: int) -> str:
        syntax = self._syntax
        booleans = f"{literal(syntax.true)} | {literal(syntax.false)}"
        if values := parameter.listed_values():
            return " | ".join(map(self._constant, values))
        if parameter.is_plain("boolean"):
            return booleans
        if string := self._string(parameter):
            return string
        if syntax.brackets == "{}" and depth < _MAX_SPELLED_DEPTH and (nested := self._nested(parameter, depth)):
            return nested
        as_json = self._builder.json_rule(parameter.standalone(), is_compact=syntax.comma == ",")
        if parameter.types() or not parameter.asserts_only():
            return as_json
        any_string = self._string(Parameter.of_tool({"type": "string"}))
        any_container = "" if depth >= _MAX_SPELLED_DEPTH or syntax.brackets != "{}" else self._any_container(depth)
        return " | ".join(filter(None, [as_json, booleans, any_string, any_container]))

    def _nested(self, parameter: Parameter, depth: int) -> str | None:
        """Returns an expression for an array or an object inside the arguments, in the arguments' own syntax."""
        if not parameter.is_plain("array", "items"):
            return self.keyed(parameter, "{}", depth)
        return f'"[" {self._any_number_of(self._value(parameter.item(), depth + 1))} "]"'

    def _any_container(self, depth: int) -> str:
        containers = (Parameter.of_tool({"type": name}) for name in ("array", "object"))
        return " | ".join(str(self._nested(container, depth)) for container in containers)

    def _string(self, parameter: Parameter) -> str | None:
        quote = self._syntax.quote
        if quote not in PYTHON_QUOTES:
            text = parameter.text_terminal()
            return text and f"{self._builder.spelled(quote)} {self._builder.text_through(quote, text)}"
        if not parameter.is_plain("string", "minLength", "maxLength") or not parameter.text_terminal():
            return None
        lengths = f"{parameter.schema.get('minLength', 0)},{parameter.schema.get('maxLength', '')}"
        return rf"""/{quote}([^{quote}\\]|\\[nrt\\'"]){{{lengths}}}{quote}/"""

    def _constant(self, value: object) -> str:
        syntax = self._syntax
        if isinstance(value, bool):
            return literal(syntax.true if value else syntax.false)
        if not isinstance(value, str) or syntax.quote in value:
            return literal(json.dumps(value, ensure_ascii=False))
        text = escaped(value) if syntax.quote in PYTHON_QUOTES else value
        return self._builder.spelled(f"{syntax.quote}{text}{syntax.quote}")

    def _any_number_of(self, item: str) -> str:
        return f"({item} ({self._comma} {item})*)?"
