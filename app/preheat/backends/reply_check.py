"""Checks a finished reply against the schemas that it was promised to follow.

No grammar enforces some keywords, such as `uniqueItems`, and llama-server's lack a few more, such as a float's bounds.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from preheat.chat import OutputConstraint, Schema
from preheat.errors import InvalidRequest
from preheat.events import ArgumentsDelta, Delta, TextDelta, ToolCallStarted
from preheat.text.schema_validation import Uncheckable, find_violation
from preheat.text.schemas import arguments_schema, unusable_schema
from preheat.utils.safe_json import parse_json


class _PromisedText(NamedTuple):
    """A part of a reply that must follow a schema, and the place of that schema in the request."""

    text: str
    schema: Schema
    json_path: str


def check_reply(constraint: OutputConstraint, deltas: Sequence[Delta], *, may_be_cut: bool) -> bool:
    """Returns True if a finished reply follows its promised schemas, and raises `InvalidRequest` if it breaks one.

    It returns False instead if the broken text has bytes that are not UTF-8: a grammar lets those through, and the
    schema is not at fault. `may_be_cut` says that a stop string may have cut the JSON short, which is then no error.
    """
    for promised in _promised_texts(constraint.original or constraint, deltas):
        try:
            _validate(promised, may_be_cut)
        except InvalidRequest:
            if "\N{REPLACEMENT CHARACTER}" in promised.text:
                return False
            raise
    return True


def _promised_texts(constraint: OutputConstraint, deltas: Sequence[Delta]) -> Iterator[_PromisedText]:
    """Yields the arguments of each call of a strict tool, or the reply's text if it has a schema and no calls."""
    tools = {tool.name: tool for tool in constraint.tools}
    tool_calls = [delta for delta in deltas if isinstance(delta, ToolCallStarted)]
    argument_deltas = [delta for delta in deltas if isinstance(delta, ArgumentsDelta)]
    for tool_call in tool_calls:
        tool = tools.get(tool_call.name)
        if tool and tool.strict:
            arguments = "".join(delta.text for delta in argument_deltas if delta.index == tool_call.index)
            yield _PromisedText(arguments, arguments_schema(tool), tool.source.json_path)
    if constraint.schema is not None and not tool_calls:
        text = "".join(delta.text for delta in deltas if isinstance(delta, TextDelta))
        yield _PromisedText(text, constraint.schema, constraint.schema_path)


def _validate(promised: _PromisedText, may_be_cut: bool) -> None:
    try:
        value = parse_json(promised.text)
    except ValueError:
        if may_be_cut:
            return
        raise unusable_schema(promised.json_path, "the model's reply is not JSON") from None
    try:
        error = find_violation(promised.schema, value)
    except Uncheckable as reason:
        raise unusable_schema(promised.json_path, str(reason)) from None
    if error:
        keyword = f"{error.validator} at {error.json_path}"
        raise unusable_schema(
            promised.json_path, f"the engine cannot hold the model to {keyword}, and the reply broke that"
        )
