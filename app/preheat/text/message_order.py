"""Fits a conversation to the orders of roles that a chat template accepts.

Many templates refuse a second system message, or two user turns in a row, and others drop one in silence. A template is
a program, so the only way to know is to render probes. A message is joined or recast only where a probe fails, and only
by looking at its neighbours, so that a later turn leaves the text of the earlier ones as it was.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from enum import Enum

from preheat.chat import Conversation, Message, Role, Tool, ToolCall
from preheat.errors import InvalidRequest
from preheat.text.formats.probes import CALL_IDS
from preheat.text.messages import count_leading_instructions, join_messages

PROBE_TOOL = Tool("probe", "A tool.", {"type": "object", "properties": {}})
_PROBE_ARGUMENT = "probeargument"
_PROBE_CALL = ToolCall(CALL_IDS[0], PROBE_TOOL.name, {"key": _PROBE_ARGUMENT})
_ROLES: dict[str, Role] = {"s": "system", "d": "developer", "u": "user", "a": "assistant", "t": "tool"}


class Shape(Enum):
    """A shape is something that a template may not accept. Its value lists the conversations that test for it.

    Each letter is the first of a role. A `c` is an assistant's tool call. A `C` and a `b` have text beside the
    call, and the prompt must keep the text of a `C`, and the call of a `b`.
    """

    SYSTEM = ("su",)
    SYSTEM_BEFORE_RESULT = ("suct",)
    SYSTEM_BEFORE_REPLY = ("sua",)
    DEVELOPER = ("du",)
    SEVERAL_INSTRUCTIONS = ("ssu", "sdu", "dsu", "ddu")
    LATER_INSTRUCTION = ("us", "suasu", "suadu")
    OPENING_ASSISTANT = ("au",)
    USER_AFTER_USER = ("uu",)
    ASSISTANT_AFTER_ASSISTANT = ("uaau",)
    USER_AFTER_RESULT = ("uctu",)
    TEXT_BESIDE_CALL = ("uCt", "uCtCt")
    CALL_BESIDE_TEXT = ("ubt",)


Accepts = Callable[[Shape], bool]

_SHAPES_BY_NEIGHBOURS = {
    ("user", "user"): Shape.USER_AFTER_USER,
    ("assistant", "assistant"): Shape.ASSISTANT_AFTER_ASSISTANT,
    ("tool", "user"): Shape.USER_AFTER_RESULT,
}


class ShapeProbes:
    """Finds out which shapes one template accepts, each when a conversation first has it."""

    def __init__(self, render: Callable[[Conversation], str], *, with_tools: bool) -> None:
        """A template may treat a conversation with tools in another way, so `with_tools` says which kind is probed."""
        self._render = render
        self._tools = (PROBE_TOOL,) if with_tools else ()
        self._results: dict[Shape, bool] = {}

    def accepts(self, shape: Shape) -> bool:
        if shape not in self._results:
            self._results[shape] = all(self._keeps_every_text(letters) for letters in shape.value)
        return self._results[shape]

    def _keeps_every_text(self, letters: str) -> bool:
        """Says whether the prompt has the text of each message, in the messages' order."""
        messages = tuple(_probe_message(letter, f"probe{index}text") for index, letter in enumerate(letters))
        try:
            prompt = self._render(Conversation(messages, self._tools))
        except InvalidRequest:
            return False
        texts = (
            _PROBE_ARGUMENT if letter == "b" else message.content
            for letter, message in zip(letters, messages, strict=True)
        )
        positions = [prompt.find(text) for text in texts if text]
        # Some templates write the system text into the last user turn, which is their own way and loses nothing.
        ordered = positions[1:] if messages[0].is_instruction else positions
        return min(positions) >= 0 and ordered == sorted(ordered)


def fit_roles(messages: Sequence[Message], accepts: Accepts) -> tuple[Message, ...]:
    """Returns the messages with all their content, in an order of roles that the template accepts."""
    instruction_count = count_leading_instructions(messages)
    instructions = _fit_instructions(messages[:instruction_count], accepts)
    turns = list(messages[instruction_count:])
    if turns and turns[0].role == "assistant" and not accepts(Shape.OPENING_ASSISTANT):
        turns.insert(0, Message("user", ""))

    groups: list[list[Message]] = []  # each becomes one message
    if instructions and not _keeps_system_text(turns, accepts):
        groups.append([replace(instruction, role="user") for instruction in instructions])
        if turns and turns[0].role == "user":
            groups[0].append(turns.pop(0))
        instructions = []
    for message in turns:
        previous_role = groups[-1][0].role if groups else None
        if message.is_instruction and not accepts(Shape.LATER_INSTRUCTION):
            # A new user turn would make many templates drop the earlier turns' reasoning, and so change the prefix.
            message = replace(message, role="user")
            joins_previous = previous_role in ("user", "tool")
        else:
            shape = _SHAPES_BY_NEIGHBOURS.get((previous_role or "", message.role))
            joins_previous = shape is not None and not accepts(shape)
        if joins_previous:
            groups[-1].append(message)
        else:
            groups.append([message])
    joined = map(join_messages, groups)
    return (*instructions, *(piece for message in joined for piece in _fit_calls(message, accepts)))


def join_unanswered_calls(messages: Sequence[Message]) -> tuple[Message, ...]:
    """Joins to a message with tool calls any further message of the assistant's that comes before their results."""
    groups: list[list[Message]] = []
    for message in messages:
        if groups and groups[-1][0].tool_calls and message.role == "assistant":
            groups[-1].append(message)
        else:
            groups.append([message])
    return tuple(map(join_messages, groups))


def unrendered_texts(messages: Sequence[Message], accepts: Accepts) -> list[str]:
    """Returns the JSON paths of the texts that the template leaves out even after `fit_roles`."""
    return [
        part.source.json_path
        for message in messages
        if message.tool_calls and message.content.strip() and not accepts(Shape.TEXT_BESIDE_CALL)
        for part in message.text_parts
    ]


def _fit_calls(message: Message, accepts: Accepts) -> list[Message]:
    """Gives a message's calls a message of their own, for a template that writes them only where there is no text."""
    if not (message.tool_calls and message.content) or accepts(Shape.CALL_BESIDE_TEXT):
        return [message]
    return [replace(message, tool_calls=()), replace(message, content="", text_parts=(), reasoning=None)]


def _keeps_system_text(turns: Sequence[Message], accepts: Accepts) -> bool:
    """Some templates write the system text only into a last message that is the user's."""
    if any(message.tool_calls for message in turns):
        return accepts(Shape.SYSTEM) and accepts(Shape.SYSTEM_BEFORE_RESULT)
    is_continued = bool(turns) and turns[-1].role == "assistant"
    return accepts(Shape.SYSTEM) and (not is_continued or accepts(Shape.SYSTEM_BEFORE_REPLY))


def _fit_instructions(instructions: Sequence[Message], accepts: Accepts) -> list[Message]:
    fitted = list(instructions)
    if any(message.role == "developer" for message in fitted) and not accepts(Shape.DEVELOPER):
        fitted = [replace(message, role="system") for message in fitted]
    if len(fitted) > 1 and not accepts(Shape.SEVERAL_INSTRUCTIONS):
        return [join_messages(fitted)]
    return fitted


def _probe_message(letter: str, text: str) -> Message:
    if letter in "cCb":
        return Message("assistant", "" if letter == "c" else text, tool_calls=(_PROBE_CALL,))
    return Message(_ROLES[letter], text, tool_call_id=_PROBE_CALL.id if letter == "t" else None)
