"""Mistral's earlier models write all of a turn's calls as one JSON list:

[TOOL_CALLS][{"name": "weather", "arguments": {"city": "Oslo"}}]
"""

import re
import secrets
from collections.abc import Sequence
from dataclasses import replace

from blake3 import blake3

from preheat.chat import Message
from preheat.text.formats.base import CallFormat, CallSink, ToolSignature
from preheat.text.formats.json_calls import NAME_CHARACTERS, json_call_rule, read_json_call, stream_arguments
from preheat.text.grammar_builder import GrammarBuilder, literal, separated
from preheat.text.scanner import Reading, Scanner

ID_MARKER = "[CALL_ID]"
ARGUMENTS_MARKER = "[ARGS]"

# Mistral's templates refuse a call's id unless it is exactly nine letters and digits.
_ID_LENGTH = 9
_VALID_ID = re.compile(rf"[a-zA-Z0-9]{{{_ID_LENGTH}}}")


class MistralFormat(CallFormat):
    probe_pattern = r'\[TOOL_CALLS\]\s*\[\s*\{"name":\s*"probe_called"'
    opener = "[TOOL_CALLS]"

    def new_call_id(self) -> str:
        return secrets.token_hex(_ID_LENGTH)[:_ID_LENGTH]

    def adapt(self, messages: tuple[Message, ...]) -> tuple[Message, ...]:
        """Replaces the ids that Mistral's templates would refuse, in calls and in their results alike."""
        return tuple(_with_valid_ids(message) for message in messages)

    def read_call(self, scanner: Scanner, sink: CallSink) -> Reading[bool]:
        """Reads a call in either of Mistral's syntaxes, whichever of the two the template writes."""
        if (yield from read_json_call(scanner, sink)):
            return True
        return (yield from _read_call_with_markers(scanner, sink))

    def grammar(self, builder: GrammarBuilder, tools: Sequence[ToolSignature], *, parallel: bool) -> str:
        call = json_call_rule(builder, tools, "arguments")
        calls = separated(call, literal(", ")) if parallel else call
        return f'" "? "[" {calls} "]"'


def _with_valid_ids(message: Message) -> Message:
    calls = tuple(replace(call, id=_valid_id(call.id)) for call in message.tool_calls)
    answered_id = _valid_id(message.tool_call_id or "") if message.role == "tool" else None
    return replace(message, tool_calls=calls, tool_call_id=answered_id)


def _valid_id(call_id: str) -> str:
    """Returns the id if it is valid, or else a hash of it, so that a conversation gives the same prompt every time."""
    if _VALID_ID.fullmatch(call_id):
        return call_id
    return blake3(call_id.encode()).hexdigest()[:_ID_LENGTH]


def _read_call_with_markers(scanner: Scanner, sink: CallSink) -> Reading[bool]:
    """Reads `name[ARGS]{...}` or `name[CALL_ID]id[ARGS]{...}`. The model's id is dropped, and the call gets ours."""
    start = scanner.position
    yield from scanner.skip_space()
    name = yield from scanner.read_run(NAME_CHARACTERS)
    if (yield from scanner.accept(ID_MARKER)):
        yield from scanner.read_run(NAME_CHARACTERS)
    if (yield from scanner.accept(ARGUMENTS_MARKER)) and (yield from stream_arguments(scanner, sink, name)):
        return True
    scanner.position = start
    return False
