"""Llama 3 writes one call in a turn, as a JSON object, and often leaves out the marker before it:

<|python_tag|>{"name": "weather", "parameters": {"city": "Oslo"}}
"""

from collections.abc import Sequence
from dataclasses import replace

from preheat.chat import Message
from preheat.text.formats.base import CallFormat, CallSink, ToolSignature
from preheat.text.formats.json_calls import json_call_rule, read_json_call
from preheat.text.grammar_builder import GrammarBuilder
from preheat.text.scanner import Reading, Scanner


class Llama3Format(CallFormat):
    probe_pattern = r'\{"name": "probe_called", "parameters": \{"a"'
    opener = "<|python_tag|>"
    is_opener_optional = True

    def adapt(self, messages: tuple[Message, ...]) -> tuple[Message, ...]:
        """Gives each call a message of its own, since Llama 3's templates refuse several calls in one turn."""
        turns: list[Message] = []
        for message in messages:
            if message.tool_calls:
                turns += [replace(message, tool_calls=(call,)) for call in message.tool_calls]
            else:
                turns.append(message)
        return tuple(turns)

    def read_call(self, scanner: Scanner, sink: CallSink) -> Reading[bool]:
        return read_json_call(scanner, sink)

    def grammar(self, builder: GrammarBuilder, tools: Sequence[ToolSignature], *, parallel: bool) -> str:
        """Allows a single call even if `parallel` is true, since a turn in this format holds only one."""
        return json_call_rule(builder, tools, "parameters")
