"""Hermes, Qwen2.5 and Qwen3 write each call as a JSON object between tags:

<tool_call>
{"name": "weather", "arguments": {"city": "Oslo"}}
</tool_call>
"""

from collections.abc import Sequence

from preheat.text.formats.base import CallFormat, CallSink, ToolSignature
from preheat.text.formats.json_calls import json_call_rule, read_json_call
from preheat.text.grammar_builder import GrammarBuilder, literal, separated
from preheat.text.scanner import Reading, Scanner

_CLOSER = "</tool_call>"
_NEWLINE = literal("\n")


class HermesFormat(CallFormat):
    probe_pattern = r'<tool_call>\s*\{\s*"name":\s*"probe_called"'
    opener = "<tool_call>"
    closer = _CLOSER

    def read_call(self, scanner: Scanner, sink: CallSink) -> Reading[bool]:
        return read_json_call(scanner, sink)

    def grammar(self, builder: GrammarBuilder, tools: Sequence[ToolSignature], *, parallel: bool) -> str:
        json_call = json_call_rule(builder, tools, "arguments")
        call = builder.rule(f"{_NEWLINE} {json_call} {_NEWLINE} {builder.marker(_CLOSER)}")
        return separated(call, f"{_NEWLINE} {builder.marker(self.opener)}") if parallel else call
