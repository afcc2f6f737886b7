"""This module writes grammars in llguidance's dialect of Lark. An *expression* is the right-hand side of a rule."""

import json
import re
from collections.abc import Mapping, Sequence

from preheat.chat import Schema
from preheat.errors import InvalidRequest

ANY_TEXT = "TEXT"
"""Every grammar has this terminal, which matches any text that has no special token."""
SHORT_GAP = "GAP"
"""Every grammar has this terminal, which matches one to three spaces or line breaks."""

# With no freedom in white space, a model cannot loop in it, and writes calls as templates will write them back.
_JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "coerce_one_of": True}
_COMPACT_JSON_LAYOUT = _JSON_LAYOUT | {"item_separator": ",", "key_separator": ":"}
_MAX_GRAMMAR_CHARACTERS = 16_000_000
_MAX_RULES = 50_000


def literal(text: str) -> str:
    """Returns an expression that matches exactly this text."""
    return json.dumps(text)


def json_expression(schema: Schema, *, is_compact: bool = False) -> str:
    """Returns an expression that matches the JSON values that fit the schema."""
    layout = _COMPACT_JSON_LAYOUT if is_compact else _JSON_LAYOUT
    return f"%json {json.dumps({**schema, 'x-guidance': layout})}"


class GrammarBuilder:
    """A builder collects the rules of one grammar. Its methods return expressions, for use in further rules."""

    def __init__(self, special_tokens: Mapping[str, int]) -> None:
        """`special_tokens` maps the spelling of each special token that a reply may hold to its id."""
        self._special_tokens = special_tokens
        longest_first = sorted(special_tokens, key=len, reverse=True)  # one spelling may start another
        self._any_special_token = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._characters = 0
        self._rules = [rf"{ANY_TEXT}: /(?s:.*)/", rf"{SHORT_GAP}: /[ \n]{{1,3}}/"]

    def rule(self, expression: str, *, is_lazy: bool = False) -> str:
        """Adds a rule, and returns its name. A lazy rule ends as soon as it has matched."""
        self._characters += len(expression)
        if self._characters > _MAX_GRAMMAR_CHARACTERS or len(self._rules) > _MAX_RULES:
            limits = f"{_MAX_RULES:,} rules or {_MAX_GRAMMAR_CHARACTERS:,} characters"
            raise InvalidRequest(f"The grammar of these schemas is over the limit of {limits}.", code="invalid_schema")
        name = f"r{len(self._rules)}"
        attributes = "[lazy]" if is_lazy else ""
        self._rules.append(f"{name}{attributes}: {expression}")
        return name

    def any_of(self, alternatives: Sequence[str]) -> str:
        return self.rule(" | ".join(alternatives))

    def json_rule(self, schema: Schema, *, is_compact: bool = False) -> str:
        return self.rule(json_expression(schema, is_compact=is_compact))

    def spelled(self, text: str) -> str:
        """Returns an expression for a text. A special token in it is named by its id, as no literal would match it."""
        expressions = [
            f"<[{self._special_tokens[part]}]>" if part in self._special_tokens else literal(part)
            for part in self._any_special_token.split(text)
            if part
        ]
        return " ".join(expressions) or literal("")

    def text_through(self, ending: str, text: str = ANY_TEXT) -> str:
        """Returns an expression for a text, up to and including the first occurrence of `ending`.

        `text` is the terminal that the text before the ending must match.
        """
        plain_start, *rest = self._any_special_token.split(ending, maxsplit=1)
        if not rest:
            return self.rule(f"({text}) {literal(ending)}", is_lazy=True)
        # Text cannot run past a special token. What comes before that is one terminal, since the lexer is greedy.
        terminal = f"T{len(self._rules)}"
        self._rules.append(f"{terminal}: ({text}) {literal(plain_start)}")
        return f"{terminal} {self.spelled(''.join(rest))}"

    def build(self, start: str) -> str:
        """Returns the source of the grammar that matches the expression `start`."""
        return "\n".join([f"start: {start}", *self._rules])
