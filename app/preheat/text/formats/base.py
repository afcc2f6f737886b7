"""These are the interfaces between the reply parser, a call format, and the syntax of a call's arguments."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from preheat.chat import Schema
from preheat.text.grammar_builder import GrammarBuilder
from preheat.text.scanner import Reading, Scanner, TextSink


@dataclass(frozen=True)
class ToolSignature:
    """A grammar allows calls of the tool with this name, with arguments that fit this schema."""

    name: str
    arguments: Schema
    is_strict: bool = False
    """If this is true, a schema that the model's syntax cannot enforce is refused, and not just left unenforced."""


class CallSink(Protocol):
    """A format reports the calls that it reads to a sink, which streams them to the client."""

    tools: Mapping[str, Schema]
    """The reply may call these tools, which have these schemas. A call of any other stays text."""

    def start_call(self, name: str, models_id: str = "") -> None:
        """Reports a new call. It cannot be taken back, since the client may already have it."""

    def emit_arguments(self, text: str) -> None:
        """Adds a piece to the current call's arguments. Together, the pieces are a JSON object."""

    def end_call(self) -> None:
        """Reports that the current call's arguments are complete. It is left out if the reply ends inside them."""


class ArgumentSyntax(ABC):
    """A syntax reads a call's arguments into JSON, and writes their grammar. It has no state but its spellings.

    Its readers are given `followers`, which are the atoms that may come straight after the arguments.
    """

    @property
    def spellings(self) -> tuple[str, ...]:
        """Returns the syntax's own texts, in which a tokenizer may have special tokens."""
        return ()

    @abstractmethod
    def comes_next(self, scanner: Scanner, followers: Sequence[str]) -> Reading[bool]:
        """Returns whether arguments begin here. It passes nothing but white space."""

    @abstractmethod
    def read(self, scanner: Scanner, schema: Schema, followers: Sequence[str], sink: TextSink) -> Reading[bool]:
        """Gives the sink the arguments as a JSON object, while they arrive. Returns whether they were complete."""

    @abstractmethod
    def grammar(self, builder: GrammarBuilder, schema: Schema) -> str | None:
        """Returns an expression for arguments that fit the schema, or None if this syntax cannot enforce it."""
