"""A value between tags has no quotation marks, so only the tool's schema can say whether `123` is a number."""

import json
from typing import Any

from preheat.text.formats.literals import escaped, json_string, parse_literal
from preheat.text.formats.parameters import Parameter, json_type
from preheat.text.scanner import TextSink

_MAX_SCALAR_CHARACTERS = 64  # a longer text is not taken for a number or a constant, and so need not be held back


def typed_value(text: str, types: set[str], *, may_be_quoted: bool = False) -> Any:
    """Returns the value that a text spells if it has one of the types, or if no type is named. Else it is a string."""
    try:
        value = parse_literal(text)
    except ValueError:
        return text
    if isinstance(value, str):
        return value if may_be_quoted and text.startswith('"') else text
    found = json_type(value)
    if found == "number" and abs(value) == float("inf"):
        return text
    is_allowed = found in types or (found == "integer" and "number" in types)
    return value if is_allowed or "string" not in types else text


class ValueWriter:
    """A writer takes a value's text in pieces, and gives its sink the value's JSON. A string is passed on at once."""

    def __init__(self, sink: TextSink, types: set[str], parameter: Parameter) -> None:
        self._sink = sink
        self._types = types
        self._may_be_quoted = parameter.has_string_rule()
        self._held: list[str] = []
        self._head = ""
        """These are the first characters of the text, by which its type is judged."""
        self._is_streaming = False

    def push(self, text: str) -> None:
        if self._is_streaming:
            self._sink(escaped(text))
            return
        self._held.append(text)
        self._head += text[: _MAX_SCALAR_CHARACTERS + 1 - len(self._head)]
        if self._is_surely_a_string():
            self._is_streaming = True
            self._sink(json_string("".join(self._held))[:-1])

    def finish(self) -> None:
        if self._is_streaming:
            self._sink('"')
            return
        value = typed_value("".join(self._held), self._types, may_be_quoted=self._may_be_quoted)
        self._sink(json.dumps(value, ensure_ascii=False))

    def _is_surely_a_string(self) -> bool:
        if self._types == {"string"} and not self._may_be_quoted:
            return True
        may_be_container = not self._types or not self._types.isdisjoint({"array", "object"})
        openers = ("[{" if may_be_container else "") + ('"' if self._may_be_quoted else "")
        return len(self._head) > _MAX_SCALAR_CHARACTERS and self._head.lstrip()[:1] not in openers
