"""Mistral's later models open each call anew, and write the tool's name outside the JSON. The id is optional:

[TOOL_CALLS]weather[CALL_ID]a1b2c3d4e[ARGS]{"city": "Oslo"}
"""

from collections.abc import Sequence

from preheat.text.formats.base import ToolSignature
from preheat.text.formats.mistral import ARGUMENTS_MARKER, ID_MARKER, MistralFormat
from preheat.text.grammar_builder import GrammarBuilder, literal, separated


class MistralArgsFormat(MistralFormat):
    """This format has the earlier one's opener, ids and reader."""

    probe_pattern = r"\[TOOL_CALLS\]probe_called(\[CALL_ID\]\w+)?\[ARGS\]"
    inner_markers = (ID_MARKER, ARGUMENTS_MARKER)

    def grammar(self, builder: GrammarBuilder, tools: Sequence[ToolSignature], *, parallel: bool) -> str:
        marker = builder.marker(ARGUMENTS_MARKER)
        call = builder.any_of([f"{literal(tool.name)} {marker} {builder.json_rule(tool.arguments)}" for tool in tools])
        return separated(call, builder.marker(self.opener)) if parallel else call
