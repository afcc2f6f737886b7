"""This module writes grammars in llguidance's dialect of Lark. An *expression* is the right-hand side of a rule."""

import json
from collections.abc import Mapping, Sequence

from preheat.chat import Schema

ANY_TEXT = "TEXT"
"""Every grammar has this terminal, which matches any text that has no special token."""
SHORT_GAP = "GAP"
"""Every grammar has this terminal, which matches one or two spaces or line breaks."""

# With no freedom in white space, a model cannot loop in it, and writes calls as templates will write them back.
_JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "coerce_one_of": True}


def literal(text: str) -> str:
    """Returns an expression that matches exactly this text."""
    return json.dumps(text)


def separated(item: str, separator: str) -> str:
    """Returns an expression for one or more items, with the separator between them."""
    return f"{item} ({separator} {item})*"


def json_expression(schema: Schema) -> str:
    """Returns an expression that matches the JSON values that fit the schema."""
    return f"%json {json.dumps({**schema, 'x-guidance': _JSON_LAYOUT})}"


class GrammarBuilder:
    """A builder collects the rules of one grammar. Its methods return expressions, for use in further rules."""

    def __init__(self, special_tokens: Mapping[str, int]) -> None:
        """`special_tokens` maps each special token's spelling to its id."""
        self._special_tokens = special_tokens
        self._rules = [rf"{ANY_TEXT}: /(?s:.*)/", rf"{SHORT_GAP}: /[ \n]{{1,2}}/"]

    def rule(self, expression: str, *, is_lazy: bool = False) -> str:
        """Adds a rule, and returns its name. A lazy rule ends as soon as it has matched."""
        name = f"r{len(self._rules)}"
        attributes = "[lazy]" if is_lazy else ""
        self._rules.append(f"{name}{attributes}: {expression}")
        return name

    def any_of(self, alternatives: Sequence[str]) -> str:
        return self.rule(" | ".join(alternatives))

    def json_rule(self, schema: Schema) -> str:
        return self.rule(json_expression(schema))

    def marker(self, spelling: str) -> str:
        """Returns an expression for a marker. A special token is named by its id, as no literal would match it."""
        if spelling in self._special_tokens:
            return f"<[{self._special_tokens[spelling]}]>"
        return literal(spelling)

    def text_through(self, spelling: str) -> str:
        """Returns an expression for any text, up to and including the first occurrence of a marker."""
        expression = f"{ANY_TEXT} {self.marker(spelling)}"
        if spelling in self._special_tokens:
            return expression  # text cannot run past a special token
        return self.rule(expression, is_lazy=True)

    def build(self, start: str) -> str:
        """Returns the source of the grammar that matches the expression `start`."""
        return "\n".join([f"start: {start}", *self._rules])
