"""A probe is a made-up conversation. What a chat template makes of it shows how the model spells a turn."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, Self

from preheat.chat import Conversation, Message, Tool, ToolCall
from preheat.text.formats.history import THINKING_PART, HistoryShape

Render = Callable[[Conversation], str]
"""This returns a prompt with its special tokens spelled out, or "" if the template refuses the conversation."""

THOUGHT = "ProbeThought"
ANSWER = "ProbeAnswer"
TOOL_NAMES = ("probe_first", "probe_second")
CALL_IDS = ("a1b2c3d4e", "f5g6h7i8j")  # every template takes ids of this shape
KEYS = ("probe_key_a", "probe_key_b")
VALUES = ("ProbeValueA", "ProbeValueB")
ARGUMENTS = dict(zip(KEYS, VALUES, strict=True))
PARAMETERS = {
    "type": "object",
    "properties": {key: {"type": "string", "description": "A text."} for key in KEYS},
    "required": list(KEYS),
}

_QUESTION = "ProbeQuestion"
_RESULT = "ProbeResult"
_UNCALLED_TOOL = "probe_offered"
_TOOLS = tuple(Tool(name, "A tool.", PARAMETERS) for name in (*TOOL_NAMES, _UNCALLED_TOOL))
_LONG_IDS = tuple(f"call_{call_id * 3}" for call_id in CALL_IDS)
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning", "tool_plan", THINKING_PART)


@dataclass(frozen=True)
class Prober:
    """A prober renders the assistant's turns in one shape. Each result starts where the user's question ends."""

    render: Render
    shape: HistoryShape
    tools: tuple[Tool, ...] = _TOOLS

    def without_tools_if_refused(self) -> Self:
        """Returns a prober that offers no tools, if the template fails on them. It may still write calls."""
        return self if self.generation_prompt() else replace(self, tools=())

    def lists_tools(self) -> bool:
        return _UNCALLED_TOOL in self.render(Conversation((Message("user", _QUESTION),), _TOOLS))

    def generation_prompt(self) -> str:
        """Returns what the template writes to open the reply."""
        return self._after_question()

    def answer(self, *, reasoning: str | None = None) -> str:
        """Returns a turn that answers. One with reasoning ends the conversation, or a template would drop that."""
        follow_up = () if reasoning else (Message("user", _RESULT),)
        return self._after_question(Message("assistant", ANSWER, reasoning=reasoning), *follow_up)

    def calls(
        self,
        arguments: Mapping[str, Any] = ARGUMENTS,
        *,
        count: int = 1,
        ids: tuple[str, ...] = CALL_IDS,
        content: str = "",
        reasoning: str | None = None,
    ) -> str:
        """Returns a turn that makes calls, up to the text of the first result."""
        calls = tuple(ToolCall(ids[number], TOOL_NAMES[number], arguments) for number in range(count))
        results = (Message("tool", _RESULT, tool_call_id=call.id) for call in calls)
        return self._after_question(Message("assistant", content, reasoning=reasoning, tool_calls=calls), *results)

    def all_calls(self) -> str:
        """Returns a turn with two calls if the template takes that, or else with one."""
        return self.calls(count=1 if self.shape.has_one_call else 2)

    def with_reasoning_if_needed(self) -> Self:
        """Returns a prober whose turns all have a field for reasoning, if the template refuses them without."""
        with_field = self._with(needs_reasoning=True)
        return with_field if not self.answer() and with_field.answer() else self

    def with_tool_defaults_if_needed(self) -> Self:
        """Returns a prober whose tools all get a description and parameters, if the template refuses one without."""
        question = (Message("user", _QUESTION),)
        takes_bare_tool = self.render(Conversation(question, (Tool(_UNCALLED_TOOL),)))
        return self._with(needs_tool_defaults=not takes_bare_tool and self.lists_tools())

    def variants_that_write_calls(self, *, is_reshaped_by_engine: bool) -> Iterator[Self]:
        """Yields a prober for each shape in which the template writes a call, from the plainest on."""
        choices = (False,) if is_reshaped_by_engine else (False, True)
        for has_null_content, has_text_arguments in product(choices, choices):
            prober = self._with(has_null_content=has_null_content, has_text_arguments=has_text_arguments)
            call = prober.calls()
            if VALUES[-1] not in call:
                continue
            without_text = prober._with(has_null_content=True)
            other_call = "" if is_reshaped_by_engine else without_text.calls()
            if VALUES[-1] in other_call and len(other_call) < len(call):
                prober = without_text  # an empty text would get markers that the model does not write
            if TOOL_NAMES[0] not in call.partition(VALUES[0])[0] and CALL_IDS[0] in call:
                prober = prober._with(ids="numbered")  # the id must then hold the name
            elif not prober.calls(ids=_LONG_IDS):
                prober = prober._with(ids="short")
            yield prober._with(has_one_call=prober.calls(count=2).count(VALUES[-1]) < 2)

    def with_reasoning_field(self) -> Self:
        """Returns a prober whose shape has the field from which the template takes reasoning, if it takes any."""
        for name in _REASONING_FIELDS:
            prober = self._with(reasoning_field=name)
            thinking_turns = prober.thinking_turns()
            is_printed_as_data = f"'{THOUGHT}'" in thinking_turns or f'"{THOUGHT}"' in thinking_turns
            if THOUGHT in thinking_turns and not is_printed_as_data:
                refuses_both = bool(prober.calls()) and not prober.calls(content=ANSWER, reasoning=THOUGHT)
                return prober._with(has_one_text=refuses_both)
        return self

    def thinking_turns(self) -> str:
        """Returns two turns with reasoning, since some templates keep it only before calls, and some never there."""
        return self.calls(reasoning=THOUGHT) + self.answer(reasoning=THOUGHT)

    def _with(self, **changes: Any) -> Self:
        return replace(self, shape=replace(self.shape, **changes))

    def _after_question(self, *messages: Message) -> str:
        prompt = self.render(Conversation(self.shape.adapt([Message("user", _QUESTION), *messages]), self.tools))
        return prompt.partition(_QUESTION)[2].partition(_RESULT)[0]
