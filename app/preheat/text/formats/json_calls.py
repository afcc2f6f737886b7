"""Several formats write a call as `{"name": ..., "arguments": {...}}`. This reads one in any layout."""

import json
import re

from preheat.text.formats.base import CallSink
from preheat.text.scanner import Reading, Scanner, discard
from preheat.utils.safe_json import parse_json

_NAME_CHARACTERS = re.compile(r'[^\s"\\\[]{0,256}')
"""This matches a tool's name. The bound keeps other text from being held back for long."""


def read_json_call(scanner: Scanner, sink: CallSink, *, may_buffer: bool) -> Reading[bool]:
    """Reads a call. If there is none, it returns False and leaves the scanner where it was.

    `may_buffer` allows a layout for which the whole object is held back, which would delay an answer in JSON.
    """
    if (yield from _read_streamed_json_call(scanner, sink)):
        return True
    return may_buffer and (yield from _read_buffered_json_call(scanner, sink))


def _read_streamed_json_call(scanner: Scanner, sink: CallSink) -> Reading[bool]:
    """Reads a call in the usual layout, where the name comes first, so that the arguments can be streamed."""
    start = scanner.position
    name = yield from _read_up_to_arguments(scanner)
    if name and name in sink.tools and (yield from scanner.peek()) == "{":
        sink.start_call(name)
        if (yield from scanner.read_json(sink.emit_arguments)):
            sink.end_call()
        yield from scanner.read_json(discard, depth=1)  # the rest of the call's object, which may hold an id
        return True
    scanner.position = start
    return False


def _read_up_to_arguments(scanner: Scanner) -> Reading[str | None]:
    """Reads `{"name": "...", "arguments":` and returns the name, or None if the text starts in another way."""
    if not (yield from scanner.accept("{")):
        return None
    yield from scanner.accept('"type"', ":", '"function"', ",")
    if not (yield from scanner.accept('"name"', ":", '"')):
        return None
    name = yield from scanner.read_run(_NAME_CHARACTERS)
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
        yield from scanner.read_json(pieces.append, is_wary=True)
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
    name = call.get("name", call.get("tool_name"))
    if not isinstance(name, str) or name not in sink.tools:
        return False
    arguments = call.get("arguments", call.get("parameters")) or {}
    sink.start_call(name)
    sink.emit_arguments(arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False))
    sink.end_call()
    return True
