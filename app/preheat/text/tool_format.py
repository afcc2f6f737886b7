"""A tool format is all that preheat knows of how one model writes calls and reasoning. `detection.py` finds it out."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

from preheat.chat import Conversation
from preheat.text.formats.calls import HERMES, CallFormat
from preheat.text.formats.framing import Framing
from preheat.text.formats.history import HistoryShape
from preheat.text.formats.spelling import MARKER
from preheat.text.tool_prompt import with_tools_as_text, with_tools_described

if TYPE_CHECKING:
    from preheat.text.formats.declared.template import ResponseTemplate


@dataclass(frozen=True)
class ToolFormat:
    """This value says how one model writes calls and reasoning. The defaults suit a model that knows neither."""

    calls: CallFormat = HERMES
    is_native: bool = False
    """This is true if the chat template writes the calls. Otherwise we write them into the messages' text."""
    framing: Framing = Framing()  # noqa: RUF009 (it is frozen)
    history: HistoryShape = HistoryShape()  # noqa: RUF009
    sample_call: str = ""
    """If the template writes calls and lists no tools, we list them, and show the model this call of its own."""
    declared: "ResponseTemplate | None" = None
    """This is the checkpoint's `response_template`, if that reads replies in another way than the fields above."""
    has_call_grammar: bool = True
    """This is false if `declared` has another spelling of calls than `calls`, which a forced call is then held to."""

    @property
    def opener(self) -> str:
        """Returns the marker that only ever comes before calls, or "" if there is no such marker."""
        trigger = self.calls.trigger
        is_shared = any(trigger in spelling for spelling in self.framing.spellings)
        return trigger if MARKER.fullmatch(trigger) and not is_shared else ""

    @cached_property
    def call_markers(self) -> tuple[str, ...]:
        """Returns the texts of a call, and each marker in them by itself."""
        return _with_markers(self.calls.spellings)

    @cached_property
    def framing_markers(self) -> tuple[str, ...]:
        """Returns the texts around reasoning and answers, and each marker in them by itself."""
        return _with_markers(self.framing.spellings + (self.declared.spellings if self.declared else ()))

    def new_call_id(self) -> str:
        return self.history.new_call_id()

    def adapt(self, conversation: Conversation) -> Conversation:
        """Returns the conversation with its tools, calls and reasoning in a shape that the chat template accepts."""
        if not self.is_native and _involves_tools(conversation):
            conversation = with_tools_as_text(conversation)
        elif self.sample_call:
            conversation = with_tools_described(conversation, self.sample_call)
        messages, tools = self.history.adapt(conversation.messages), self.history.adapt_tools(conversation.tools)
        return replace(conversation, messages=messages, tools=tools)


def _with_markers(spellings: tuple[str, ...]) -> tuple[str, ...]:
    markers = (marker for spelling in spellings for marker in MARKER.findall(spelling))
    return tuple(dict.fromkeys(filter(str.strip, [*markers, *spellings])))


def _involves_tools(conversation: Conversation) -> bool:
    if conversation.tools:
        return True
    return any(message.tool_calls or message.role == "tool" for message in conversation.messages)
