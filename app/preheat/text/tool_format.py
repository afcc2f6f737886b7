"""This module finds out how a model writes tool calls and reasoning, by rendering a probe with its chat template."""

import re
from dataclasses import dataclass, replace
from typing import Self

from preheat.chat import Conversation, Message, Tool, ToolCall
from preheat.text.formats import CALL_FORMATS, CallFormat
from preheat.text.tool_prompt import with_tools_as_text

_CALLED_TOOL = "probe_called"
_UNCALLED_TOOL = "probe_offered"
_PROBE_CALL_ID = "a1b2c3d4e"  # every format's templates accept an id of this shape

PROBE = Conversation(
    messages=(
        Message("user", "?"),
        Message("assistant", "", tool_calls=(ToolCall(_PROBE_CALL_ID, _CALLED_TOOL, {"a": 1}),)),
        Message("tool", "!", tool_call_id=_PROBE_CALL_ID),
    ),
    tools=tuple(Tool(name, "A tool.", {"type": "object", "properties": {}}) for name in (_CALLED_TOOL, _UNCALLED_TOOL)),
)
"""This conversation offers two tools and calls one, so its prompt shows whether and how a template writes both."""

_DEFAULT_CALL_FORMAT = CALL_FORMATS["hermes"]  # `tool_prompt.py` asks a model for this format
_REASONING_MARKERS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"))


@dataclass(frozen=True)
class ToolFormat:
    """This value says how one model writes calls and reasoning. The defaults suit a model that knows neither."""

    calls: CallFormat = _DEFAULT_CALL_FORMAT
    is_native: bool = False
    """This is true if the chat template writes tools and calls. Otherwise we write them into the messages' text."""
    reasoning_markers: tuple[str, str] | None = None
    """These markers open and close the model's reasoning, if it reasons."""

    @classmethod
    def detect(cls, template: str, probe: str, *, engine_reads_calls: bool = False) -> Self:
        """Returns a model's format, given its chat template's source and the prompt that it made of `PROBE`.

        `engine_reads_calls` says that the engine has a parser of its own. A template may then write tools and calls
        in a format that is not in our table.
        """
        reasoning_markers = _find_reasoning_markers(template)
        calls = _find_call_format(probe)
        writes_calls = probe.count(_CALLED_TOOL) > 1  # the list of tools has the name once
        if calls is None and engine_reads_calls and writes_calls:
            calls = _DEFAULT_CALL_FORMAT
        writes_tools = _UNCALLED_TOOL in probe
        if calls is None or not writes_tools:
            return cls(reasoning_markers=reasoning_markers)
        return cls(calls, is_native=True, reasoning_markers=reasoning_markers)

    @property
    def opener(self) -> str:
        """Returns the marker that comes before a call."""
        return self.calls.opener

    @property
    def call_markers(self) -> tuple[str, ...]:
        """Returns every marker that a call may hold."""
        return self.calls.markers

    def new_call_id(self) -> str:
        return self.calls.new_call_id()

    def adapt(self, conversation: Conversation) -> Conversation:
        """Returns the conversation with its tools, calls and results in a shape that the chat template accepts."""
        if not _involves_tools(conversation):
            return conversation
        if not self.is_native:
            return with_tools_as_text(conversation)
        return replace(conversation, messages=self.calls.adapt(conversation.messages))


def _find_reasoning_markers(template: str) -> tuple[str, str] | None:
    for opener, closer in _REASONING_MARKERS:
        if opener in template or closer in template:
            return opener, closer
    return None


def _find_call_format(probe: str) -> CallFormat | None:
    for call_format in CALL_FORMATS.values():
        if re.search(call_format.probe_pattern, probe):
            return call_format
    return None


def _involves_tools(conversation: Conversation) -> bool:
    if conversation.tools:
        return True
    return any(message.tool_calls or message.role == "tool" for message in conversation.messages)
