"""A call format says what a model writes around its calls' arguments. The calls of one turn are spelled

    opener  head ARGUMENTS  separator  head ARGUMENTS  closer

One reader and one grammar serve every format.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from preheat.errors import InvalidRequest
from preheat.text.formats.base import ArgumentSyntax, CallSink, ToolSignature
from preheat.text.formats.json_arguments import JsonArguments
from preheat.text.formats.json_calls import read_json_call
from preheat.text.formats.spelling import ID, NAME, SLOT, atoms, read_spelling, spelling_expression
from preheat.text.grammar_builder import GrammarBuilder, literal
from preheat.text.scanner import Reading, Scanner, discard
from preheat.text.schemas import ANY_OBJECT

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class CallFormat:
    """All of its texts are spellings, as `spelling.py` describes them."""

    opener: str
    head: str
    """This holds the tool's name. If it opens a JSON object, the call goes on to the end of that."""
    arguments: ArgumentSyntax = field(default_factory=JsonArguments)
    separator: str | None = None
    """This is None if a turn holds only one call."""
    closer: str = ""
    ending: str = ""
    """This marker ends a turn that has calls, which not every checkpoint lists among its end tokens."""
    is_opener_optional: bool = False
    """If this is true, a message may start with a call that has no opener."""
    habits: tuple[str, ...] = ()
    """Models write these in place of the opener and the head, though their templates do not. A grammar allows them."""
    tolerated: tuple[str, ...] = ()
    """These are read in place of the opener and the head too, but no grammar allows them."""

    @cached_property
    def trigger(self) -> str:
        """Returns the atom that announces calls in the middle of text, or "" if there is none."""
        return next(iter(atoms(self.opener)), "")

    @property
    def spellings(self) -> tuple[str, ...]:
        own = (self.opener, self.head, self.separator or "", self.closer)
        return (*own, *self.habits, *self.tolerated, *self.arguments.spellings)

    def cut_from(self, turn: str) -> str:
        """Returns the calls in a rendered turn, without what the template writes before and after them."""
        first_atom = self.trigger if self.trigger and self.trigger in turn else atoms(self.head)[0]
        calls = turn[max(turn.find(first_atom), 0) :]
        return calls.partition(self.ending)[0] if self.ending else calls

    def read(self, scanner: Scanner, sink: CallSink, *, is_bare: bool = False) -> Reading[bool]:
        """Reads a turn's calls, from the opener to the closer. Calls that are bare have no opener.

        If the text is no call of a known tool, this returns False and leaves the scanner where it was.
        """
        openers = [""] if is_bare else [self.opener]
        separators = [] if self.separator is None else [self.separator]
        other_heads = () if is_bare else (*self.habits, *self.tolerated)
        if isinstance(self.arguments, JsonArguments):  # any model of this kind may list its calls in another way
            trigger = "" if is_bare else self.trigger
            openers += [trigger, f"{trigger} ["]
            separators += [",", ";", ""]
        opener = yield from self._read_call(scanner, sink, openers, other_heads, may_buffer=not is_bare)
        if opener is None:
            return False
        while (yield from self._read_call(scanner, sink, separators, may_buffer=not is_bare)) is not None:
            pass
        if opener.rstrip().endswith("[") and not self.closer.lstrip().startswith("]"):
            yield from scanner.accept("]")
        for atom in atoms(self.closer):
            yield from scanner.accept_or_end(atom)
        return True

    def grammar(self, builder: GrammarBuilder, tools: Sequence[ToolSignature], *, parallel: bool) -> tuple[str, str]:
        """Returns two expressions for a turn's calls: for all of them, and for what follows the trigger."""
        tail = literal("}" if _opens_object(self.head) else "")
        arguments = {tool.name: self._arguments_expression(builder, tool) for tool in tools}

        def any_call(head: str) -> str:
            heads = {name: spelling_expression(builder, head, NAME, name) for name in arguments}
            return builder.any_of([f"{heads[name]} {arguments[name]} {tail}" for name in arguments])

        # Each lead is joined to the head, since the lexer cannot go back from a longer text that starts alike.
        rest = builder.any_of(
            [builder.spelled(closer) for closer in dict.fromkeys([self.closer, self.closer.rstrip()])]
        )
        if parallel and self.separator is not None:
            rest = f"{any_call(self.separator + self.head)}* {rest}"
        starts = [self.opener + self.head, *self.habits]
        if self.is_opener_optional:
            starts.append(self.head)
        after_trigger = any_call(self.opener.lstrip().removeprefix(self.trigger) + self.head)
        return builder.rule(f"{builder.any_of(list(map(any_call, starts)))} {rest}"), f"{after_trigger} {rest}"

    @cached_property
    def _followers(self) -> tuple[str, ...]:
        """Returns the atoms that may come after the arguments. A model may leave out a part of the closer."""
        return (*atoms(self.separator or "")[:1], *(atom for atom in atoms(self.closer) if not atom[0].isalnum()))

    def _read_call(
        self,
        scanner: Scanner,
        sink: CallSink,
        leads: Sequence[str],
        other_heads: Sequence[str] = (),
        *,
        may_buffer: bool,
    ) -> Reading[str | None]:
        """Reads one call after any of the leads, which are openers or separators. Returns the lead that it had."""
        start = scanner.position
        for lead in leads:
            if (yield from read_spelling(scanner, lead)) is not None:
                if (yield from self._read_from_head(scanner, sink, self.head)):
                    return lead
                is_json = isinstance(self.arguments, JsonArguments)
                if is_json and (yield from read_json_call(scanner, sink, may_buffer=may_buffer)):
                    return lead
                scanner.position = start
        for head in other_heads:
            if (yield from self._read_from_head(scanner, sink, head)):
                return ""
        return None

    def _read_from_head(self, scanner: Scanner, sink: CallSink, head: str) -> Reading[bool]:
        start = scanner.position
        slots = (yield from read_spelling(scanner, head)) or {}
        name = slots.get(NAME, "")
        if name not in sink.tools or not (yield from self.arguments.comes_next(scanner, self._followers)):
            scanner.position = start
            return False
        sink.start_call(name, slots.get(ID, ""))
        if (yield from self.arguments.read(scanner, sink.tools[name], self._followers, sink.emit_arguments)):
            sink.end_call()
        if _opens_object(head):
            yield from scanner.read_json(discard, depth=1)  # the rest of the call's object, which may hold an id
        return True

    def _arguments_expression(self, builder: GrammarBuilder, tool: ToolSignature) -> str:
        expression = self.arguments.grammar(builder, tool.arguments)
        if expression is None and tool.is_strict:
            raise InvalidRequest(
                f"The schema of the strict tool {tool.name!r} cannot be enforced, since this model writes arguments "
                "one by one. Make it an object with a plain list of properties, or turn strict off.",
                code="invalid_schema",
                param="tools",
            )
        if expression is None:
            logger.warning("A forced call's arguments are left free, since the model's syntax cannot hold its schema")
        return expression or str(self.arguments.grammar(builder, ANY_OBJECT))


def _opens_object(head: str) -> bool:
    return "{" in SLOT.sub("", head)


HERMES = CallFormat(
    opener="<tool_call>\n",
    head='{"name": "{name}", "arguments": ',
    separator="\n</tool_call>\n<tool_call>\n",
    closer="\n</tool_call>",
)
"""A model whose template has no format of its own is asked for this one."""
