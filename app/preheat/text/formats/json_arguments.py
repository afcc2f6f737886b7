"""Most families write a call's arguments as a JSON object, which is passed on as it is."""

from collections.abc import Sequence
from dataclasses import dataclass

from preheat.chat import Schema
from preheat.text.formats.base import ArgumentSyntax
from preheat.text.grammar_builder import GrammarBuilder
from preheat.text.scanner import Reading, Scanner, TextSink


@dataclass(frozen=True)
class JsonArguments(ArgumentSyntax):
    is_compact: bool = False
    """This is true if the template writes no space after a colon or a comma."""

    def comes_next(self, scanner: Scanner, followers: Sequence[str]) -> Reading[bool]:
        return (yield from scanner.peek()) == "{"

    def read(self, scanner: Scanner, schema: Schema, followers: Sequence[str], sink: TextSink) -> Reading[bool]:
        return scanner.read_json(sink)

    def grammar(self, builder: GrammarBuilder, schema: Schema) -> str:
        return builder.json_rule(schema, is_compact=self.is_compact)
