"""Several formats write a call as `{"name": ..., "arguments": {...}}`. They share this reader and this grammar."""

import json
import re
from collections.abc import Sequence

from preheat.text.formats.base import CallSink, ToolSignature
from preheat.text.grammar_builder import GrammarBuilder, literal
from preheat.text.scanner import Reading, Scanner, discard
from preheat.utils.safe_json import parse_json

NAME_CHARACTERS = re.compile(r'[^\s"\\\[]{0,256}')
"""This matches a tool's name or a call's id. The bound keeps other text from being held back for long."""


def read_json_call(scanner: Scanner, sink: CallSink) -> Reading[bool]:
    """Reads a call in any JSON layout. If there is none, it returns False and leaves the scanner where it was."""
    if (yield from read_streamed_json_call(scanner, sink)):
        return True
    return (yield from _read_buffered_json_call(scanner, sink))


def read_streamed_json_call(scanner: Scanner, sink: CallSink) -> Reading[bool]:
    """Reads a call in the usual layout, where the name comes first, so that the arguments can be streamed."""
    start = scanner.position
    name = yield from _read_up_to_arguments(scanner)
    if name is not None and (yield from stream_arguments(scanner, sink, name)):
        yield from scanner.read_json(discard, depth=1)  # the rest of the call's object, which may hold an id
        return True
    scanner.position = start
    return False


def stream_arguments(scanner: Scanner, sink: CallSink, name: str) -> Reading[bool]:
    """Reports a call of `name`, with the JSON object that comes next as its arguments.

    It returns False, and reports nothing, if the tool is unknown or no object follows.
    """
    if name not in sink.tool_names or (yield from scanner.peek()) != "{":
        return False
    sink.start_call(name)
    if (yield from scanner.read_json(sink.emit_arguments)):
        sink.end_call()
    return True


def json_call_rule(builder: GrammarBuilder, tools: Sequence[ToolSignature], arguments_key: str) -> str:
    """Adds a rule that allows one call of any of the tools, and returns the rule's name."""
    alternatives = []
    for tool in tools:
        head = literal(f'{{"name": "{tool.name}", "{arguments_key}": ')
        alternatives.append(f"{head} {builder.json_rule(tool.arguments)} {literal('}')}")
    return builder.any_of(alternatives)


def _read_up_to_arguments(scanner: Scanner) -> Reading[str | None]:
    """Reads `{"name": "...", "arguments":` and returns the name, or None if the text starts in another way."""
    if not (yield from scanner.accept("{")):
        return None
    yield from scanner.accept('"type"', ":", '"function"', ",")
    if not (yield from scanner.accept('"name"', ":", '"')):
        return None
    name = yield from scanner.read_run(NAME_CHARACTERS)
    for arguments_key in ('"arguments"', '"parameters"'):
        if (yield from scanner.accept('"', ",", arguments_key, ":")):
            return name
    return None


def _read_buffered_json_call(scanner: Scanner, sink: CallSink) -> Reading[bool]:
    """Reads a whole object before it decides, for a call that cannot be streamed.

    Such a call has its keys in another order, has no arguments, or has them in a string.
    """
    start = scanner.position
    if (yield from scanner.peek()) == "{":
        pieces: list[str] = []
        yield from scanner.read_json(pieces.append)
        if _report_call("".join(pieces), sink):
            return True
    scanner.position = start
    return False


def _report_call(json_object: str, sink: CallSink) -> bool:
    """Reports the object to the sink if it is a call of a known tool, and returns whether it was."""
    try:
        call = parse_json(json_object)
    except ValueError:
        return False
    name = call.get("name")
    if not isinstance(name, str) or name not in sink.tool_names:
        return False
    arguments = call.get("arguments", call.get("parameters")) or {}
    sink.start_call(name)
    sink.emit_arguments(arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False))
    sink.end_call()
    return True
