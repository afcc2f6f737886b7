"""Many families write each argument between tags, with no quotation marks and no escapes:

Qwen3.5      <parameter=city>\\nOslo\\n</parameter>
GLM          <arg_key>city</arg_key><arg_value>Oslo</arg_value>
DeepSeek V4  <parameter name="city" string="true">Oslo</parameter>, with a prefix in each tag
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from preheat.chat import Schema
from preheat.text.formats.base import ArgumentSyntax
from preheat.text.formats.literals import LiteralReader, json_string
from preheat.text.formats.parameters import Parameter, json_type
from preheat.text.formats.spelling import KEY, atoms, read_spelling, spelling_expression
from preheat.text.formats.tagged_values import ValueWriter
from preheat.text.grammar_builder import GrammarBuilder, literal
from preheat.text.scanner import Reading, Scanner, TextSink, discard
from preheat.utils.safe_json import MAX_DEPTH

CDATA_OPENER = "<![CDATA["
_CDATA_CLOSER = "]]>"
_ITEM_KEY = "item"
_EMPTY_CONTAINERS = {"array": "[]", "object": "{}"}


@dataclass(frozen=True)
class TaggedArguments(ArgumentSyntax):
    openers: tuple[tuple[str, str], ...]
    """For each JSON type, this has the spelling that comes before a value of that type. It holds the key."""
    closer: str
    true: str = "true"
    false: str = "false"
    has_cdata: bool = False
    """This is true if a string may stand in an XML CDATA section."""
    blank: str = ""
    """The template writes this where a call has no arguments."""
    is_nested: bool = False
    """This is true if the members of an object, and the items of an array, have tags of their own."""

    @property
    def spellings(self) -> tuple[str, ...]:
        return (*self.distinct_openers, self.closer)

    @property
    def distinct_openers(self) -> tuple[str, ...]:
        """Returns the openers, with a string's first. There are several only if the tags name the type."""
        return tuple(dict.fromkeys([self.opener("string"), *dict(self.openers).values()]))

    def opener(self, type_name: str) -> str:
        return dict(self.openers)[type_name]

    def comes_next(self, scanner: Scanner, followers: Sequence[str]) -> Reading[bool]:
        return scanner.sees([atoms(self.opener("string"))[0], *followers])

    def read(self, scanner: Scanner, schema: Schema, followers: Sequence[str], sink: TextSink) -> Reading[bool]:
        return _Reader(self, scanner, followers, sink).read_arguments(Parameter.of_tool(schema))

    def grammar(self, builder: GrammarBuilder, schema: Schema) -> str | None:
        alternatives = []
        for parameter in Parameter.of_tool(schema).alternatives():
            properties = parameter.properties()
            if properties is None or any(set(entry.key) & set('<>"\n') for entry in properties):
                return None
            if parameter.is_free_form():
                alternatives.append(f"{self._argument_rule(builder, None, parameter.member(''))}*")
            else:
                arguments = (
                    self._argument_rule(builder, entry.key, entry.value) + ("" if entry.is_required else "?")
                    for entry in properties
                )
                alternatives.append(" ".join(arguments) or literal(""))
            if self.blank and not any(entry.is_required for entry in properties):
                alternatives.append(literal(self.blank))
        return builder.any_of(alternatives)

    def _argument_rule(self, builder: GrammarBuilder, key: str | None, parameter: Parameter) -> str:
        """Adds a rule for one argument. With no key, the model may choose one."""
        # A closing tag may repeat the key. If that is the model's choice, the tag's end is a part of its own.
        closer, free_key, closer_end = (self.closer.replace(KEY, key) if key else self.closer).partition(KEY)
        alternatives = []
        for choice in parameter.alternatives():
            for type_name, value in self._values(builder, choice, closer):
                opener = self.opener(type_name)
                head = spelling_expression(builder, opener, KEY, key) if key else spelling_expression(builder, opener)
                alternatives.append(f"{head} {value} {spelling_expression(builder, free_key + closer_end)}")
        return builder.any_of(alternatives)

    def _values(self, builder: GrammarBuilder, parameter: Parameter, closer: str) -> list[tuple[str, str]]:
        """Returns the forms that a value may take, each as its type and an expression that includes the closer."""
        if values := [True, False] if parameter.is_plain("boolean") else parameter.listed_values():
            return [(json_type(value), builder.spelled(self._spelled(value) + closer)) for value in values]
        if text := parameter.text_terminal():
            return [("string", builder.text_through(closer, text))]
        types = parameter.types()
        if not types and parameter.asserts_only():
            any_text = builder.text_through(closer)
            return [(type_name, any_text) for type_name, _ in self.openers]
        as_json = f"{builder.json_rule(parameter.standalone())} {builder.spelled(closer)}"
        return [(type_name, as_json) for type_name, _ in self.openers if type_name in types or not types]

    def _spelled(self, value: object) -> str:
        if isinstance(value, bool):
            return self.true if value else self.false
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


class _Reader:
    """A reader gives its sink one call's arguments as JSON. Its methods return whether what they read was whole."""

    def __init__(self, syntax: TaggedArguments, scanner: Scanner, followers: Sequence[str], sink: TextSink) -> None:
        self._syntax = syntax
        self._scanner = scanner
        self._sink = sink
        self._openers = syntax.distinct_openers
        self._followers = followers
        self._after_value = [atoms(self._openers[0])[0], *followers]

    def read_arguments(self, parameter: Parameter) -> Reading[bool]:
        self._sink("{")
        if not (yield from self._read_members(parameter, 0, has_keys=True)):
            return False
        if not (yield from self._scanner.sees(self._followers)):
            yield from self._scanner.read_until((), discard)  # the reply broke off in a tag, or lost its way
            return False
        self._sink("}")
        return True

    def _read_members(self, parent: Parameter, depth: int, *, has_keys: bool) -> Reading[bool]:
        separator = ""
        while tag := (yield from self._read_opener()):
            key, opener = tag
            self._sink(f"{separator}{json_string(key)}: " if has_keys else separator)
            separator = ", "
            parameter = parent.member(key) if has_keys else parent.item()
            if not (yield from self._read_value(key, parameter, self._types(parameter, opener), depth)):
                return False
        return True

    def _read_opener(self) -> Reading[tuple[str, str] | None]:
        """Passes the tags before a value, and the white space that belongs to them. Returns the key and the opener."""
        start = self._scanner.position
        for opener in self._openers:
            slots = yield from read_spelling(self._scanner, opener)
            if slots and not slots[KEY].startswith("/"):
                yield from self._scanner.accept_exactly(opener[len(opener.rstrip()) :])
                return slots[KEY], opener
            self._scanner.position = start
        return None

    def _types(self, parameter: Parameter, opener: str) -> set[str]:
        """Returns the types that a value may have. The schema decides, and the tag only where that leaves a choice."""
        types = parameter.types()
        if len(self._openers) == 1 or len(types) == 1:
            return types
        if opener == self._openers[0]:
            return {"string"} if "string" in types or not types else types
        return types - {"string"}

    def _read_value(self, key: str, parameter: Parameter, types: set[str], depth: int) -> Reading[bool]:
        scanner = self._scanner
        closer = self._syntax.closer.replace(KEY, key)
        if "string" not in types:
            is_whole = yield from self._read_container(closer, parameter, types, depth)
            if is_whole is not None:
                return is_whole and (yield from scanner.read_until((closer.lstrip(),), discard)) is not None
        if self._syntax.has_cdata and (yield from scanner.accept_exactly(CDATA_OPENER)):
            closer = _CDATA_CLOSER + closer
        writer = ValueWriter(self._sink, types, parameter)
        # A closing tag that no other tag follows is part of the text, as in a file that explains this very syntax.
        while found := (yield from scanner.read_until((closer, closer.lstrip()), writer.push)):
            if self._syntax.is_nested or (yield from scanner.sees(self._after_value)):
                writer.finish()
                return True
            writer.push(found)
        return False

    def _read_container(self, closer: str, parameter: Parameter, types: set[str], depth: int) -> Reading[bool | None]:
        """Streams an array or an object. The result is None if the value is not known to be either."""
        scanner = self._scanner
        start = scanner.position
        containers = sorted(types & _EMPTY_CONTAINERS.keys())
        if self._syntax.is_nested and depth < MAX_DEPTH and (tag := (yield from self._read_opener())):
            scanner.position = start
            is_array = containers == ["array"] or (containers != ["object"] and tag[0] == _ITEM_KEY)
            self._sink("[" if is_array else "{")
            is_whole = yield from self._read_members(parameter, depth + 1, has_keys=not is_array)
            self._sink(("]" if is_array else "}") if is_whole else "")
            return is_whole
        if containers and (yield from scanner.peek()) in ("[", "{"):
            return (yield from LiteralReader(scanner, self._sink).read_value())
        if containers and (yield from scanner.sees([closer.lstrip()])):
            self._sink(_EMPTY_CONTAINERS[containers[0]])
            return True
        scanner.position = start
        return None
