"""A tool-call format is the syntax in which one family of models writes its calls. This module has the interface."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol

from preheat.chat import Message, Schema
from preheat.text.grammar_builder import GrammarBuilder
from preheat.text.scanner import Reading, Scanner


@dataclass(frozen=True)
class ToolSignature:
    """A grammar allows calls of the tool with this name, with arguments that fit this schema."""

    name: str
    arguments: Schema


class CallSink(Protocol):
    """A format reports the calls that it reads to a sink, which streams them to the client."""

    tool_names: Collection[str]
    """The reply may call these tools. A call of any other stays text."""

    def start_call(self, name: str) -> None:
        """Reports a new call. It cannot be taken back, since the client may already have it."""

    def emit_arguments(self, text: str) -> None:
        """Adds a piece to the current call's arguments. Together, the pieces are a JSON object."""

    def end_call(self) -> None:
        """Reports that the current call's arguments are complete. It is left out if the reply ends inside them."""


class CallFormat(ABC):
    """A format says how it is detected, what its templates accept, how its calls are parsed, and their grammar.

    It has no state, so one instance serves every request.
    """

    probe_pattern: ClassVar[str]
    """This regular expression matches what the format's chat templates make of the call in `tool_format.PROBE`."""
    opener: ClassVar[str]
    """This marker comes before a call, or before a list of calls."""
    is_opener_optional: ClassVar[bool] = False
    """If this is true, a reply may also start with a call that has no opener."""
    closer: ClassVar[str | None] = None
    """This marker, if the format has one, ends what the opener began."""
    inner_markers: ClassVar[tuple[str, ...]] = ()
    """These markers occur inside a call. They are listed since a tokenizer may hold them as special tokens."""

    @property
    def markers(self) -> tuple[str, ...]:
        """Returns every marker that the parser must see, even where the tokenizer would skip it as special."""
        if self.closer is None:
            return (self.opener, *self.inner_markers)
        return (self.opener, *self.inner_markers, self.closer)

    def new_call_id(self) -> str:
        """Returns a random id, which the format's templates accept when the client sends the call back."""
        return f"call_{secrets.token_hex(12)}"

    def adapt(self, messages: tuple[Message, ...]) -> tuple[Message, ...]:
        """Rewrites earlier calls and their results into a shape that the format's templates accept."""
        return messages

    @abstractmethod
    def read_call(self, scanner: Scanner, sink: CallSink) -> Reading[bool]:
        """Reads one call that follows the opener, and reports it to the sink.

        If the text is no call of a known tool, this returns False and leaves the scanner where it was. The parser
        reads the opener, the closer, and any punctuation between calls.
        """

    @abstractmethod
    def grammar(self, builder: GrammarBuilder, tools: Sequence[ToolSignature], *, parallel: bool) -> str:
        """Returns a grammar expression for all that follows the first opener: one call, or several if `parallel`."""
