"""Gets a model's own spelling of a reply from its chat template, with no help from the code that detects formats.

The template renders a finished turn. The reply is what follows the prompt, up to the token that would stop the model.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from itertools import product
from typing import NamedTuple

from preheat.chat import Tool
from preheat.errors import InvalidRequest
from preheat.text.overlap import common_prefix_length
from preheat.text.template import ChatTemplate

THOUGHT = "The user wants a file, 1 < 2."
ANSWER = "It is written."
FILE = "  def f(x):\n\n\treturn {\"a\": [x, 'é東']}  # <b> & (1, 2)\n"
WRITE = Tool(
    "write-file",
    "Writes a file.",
    {
        "type": "object",
        "properties": {
            "content": {"type": "string", "description": "The text."},
            "lines": {"type": "array", "items": {"type": "integer"}, "description": "Its lines."},
            "mode": {"type": "string", "description": "The permissions."},
            "options": {
                "type": "object",
                "properties": {"owner": {"type": "string"}, "sync": {"type": "boolean"}},
                "description": "More.",
            },
            "overwrite": {"type": "boolean", "description": "Whether to replace it."},
            "timeout": {"type": "number", "description": "Seconds."},
        },
        "required": ["content"],
    },
)
LIST = Tool("list_files", "Lists files.", {"type": "object", "properties": {}})
TOOLS = (WRITE, LIST)
FLAT_TOOLS = (replace(WRITE, parameters=LIST.parameters), LIST)
CALLS = (
    (
        WRITE.name,
        {
            "content": FILE,
            "lines": [1, 20],
            "mode": "644",
            "options": {"owner": "root", "sync": True},
            "overwrite": False,
            "timeout": 2.5,
        },
    ),
    (LIST.name, {}),
)
SPECIAL_TOKENS = {"bos_token": "<BOS>", "eos_token": "<EOS>"}

# These are model-labelled: the tokens at which the families' replies stop.
END_MARKERS = (
    *("<EOS>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<｜end▁of▁sentence｜>", "<turn|>", "<|tool_response>"),  # noqa: RUF001
    *("<|observation|>", "<|call|>", "<|return|>", "<|content_model_end_sampling|>", "</assistant>", "<|eot|>"),
    *("<seed:eos>", "<|END_OF_TURN_TOKEN|>", "<|START_OF_TURN_TOKEN|>", "<|message_sep|>", "<|ifm|im_end|>"),
    *("<|end_of_msg|>", "<end_of_sentence>", "[e~[", "<SPECIAL_12>", "<sep>", "<|end_of_text|>", "<|role_end|>"),
    *("<｜hy_eos:opensource｜>", "<|calls|>", "<|assistant_end|>", "\n<|end|>"),  # noqa: RUF001
)

_QUESTION = {"role": "user", "content": "Write it, please."}
_REASONING_SHAPES = [
    *({field: THOUGHT} for field in ("reasoning_content", "thinking", "reasoning")),
    {"content": [{"type": "thinking", "thinking": THOUGHT}, {"type": "text", "text": ANSWER}]},
]
_THINKING_SWITCHES = [{}, *({"enable_thinking": on, "thinking": on} for on in (True, False))]


class Reply(NamedTuple):
    """This is a reply's text, the prompt that it follows, and what a client is to get of it."""

    prompt: str
    text: str
    reasoning: str = ""
    answer: str = ""
    calls: tuple = ()
    variables: Mapping = {}


class Speller:
    def __init__(self, source, *, is_simple=False):
        """A simple speller's calls have only values that every syntax writes in one way: no object, and no quotes."""
        simple_arguments = {"content": "  a <b>\n\tc\n", "mode": "644", "overwrite": False, "timeout": 2.5}
        self._calls = ((WRITE.name, simple_arguments), CALLS[1]) if is_simple else CALLS
        self._source = source
        self._template = ChatTemplate("{% set add_generation_prompt = opens_reply %}" + source, SPECIAL_TOKENS)
        # A template that cannot list these tools may still have a spelling for their calls.
        for tools in (TOOLS, FLAT_TOOLS, ()):
            self._tools = tools
            if self._render([], opens_reply=True):
                break

    def call(self, *, is_reasoned=False):
        """Returns a reply that makes calls, or None if the template writes no call in any shape of message."""
        shapes = ({"content": ""}, {"content": None}, {"content": "", "reasoning_content": ""})
        for count, is_text, shape in product((2, 1), (False, True), shapes):
            calls = [
                {
                    "id": f"id{number}abcdef",
                    "type": "function",
                    "function": {
                        "name": name,
                        "arguments": json.dumps(values, ensure_ascii=False) if is_text else values,
                    },
                }
                for number, (name, values) in enumerate(self._calls[:count])
            ]
            message = {"role": "assistant", "tool_calls": calls} | shape
            written = self._render([message])
            if "644" in written and (count == 1 or LIST.name in written.partition("644")[2]):
                if "644" in (shorter := self._render([message | {"content": None}])) and len(shorter) < len(written):
                    message["content"] = None  # the template wrote markers around the empty text
                turns = [message, *(message | thought for thought in _REASONING_SHAPES[:3])]
                return self._reply(turns, "644", is_reasoned=is_reasoned)._replace(calls=self._calls[:count])
        return None

    def reasoned_answer(self):
        """Returns a reply that reasons and then answers, or None if the template knows of no reasoning."""
        turns = [{"role": "assistant", "content": ANSWER} | shape for shape in _REASONING_SHAPES]
        for turn, switch in product(turns, _THINKING_SWITCHES):
            written = self._render([turn], switch)
            if THOUGHT in written and f"'{THOUGHT}'" not in written and f'"{THOUGHT}"' not in written:
                return self._reply([turn], THOUGHT)._replace(answer=ANSWER)
        prompt = self._render([], _THINKING_SWITCHES[1], opens_reply=True)
        if "</think>" in self._source or prompt.rstrip().endswith("<think>"):  # it only ever removes the reasoning
            opener = "" if prompt.rstrip().endswith("<think>") else "<think>"
            return Reply(prompt, f"{opener}\n{THOUGHT}\n</think>\n\n{ANSWER}", THOUGHT, ANSWER)
        return None

    def _reply(self, turns, sign, *, is_reasoned=False):
        """Returns the first turn that holds the sign, best of all one that goes on from the whole prompt."""
        candidates = [
            (self._render([], switch, opens_reply=True), written, switch)
            for switch, turn in product(_THINKING_SWITCHES, turns)
            if sign in (written := self._render([turn], switch))
        ]
        if is_reasoned:
            candidates.sort(key=lambda found: THOUGHT not in found[1])
        prompt, written, switch = next((found for found in candidates if found[1].startswith(found[0])), candidates[0])
        if not written.startswith(prompt):  # the reply then starts at the last marker that both have whole
            shared = re.sub(r"<[^<>]*$", "", prompt[: common_prefix_length(prompt, written)])
            rest = written[len(shared) :]
            last_marker = prompt[prompt.rfind("<") :]
            if rest.startswith(last_marker):  # the prompt has a message more, and then opens the same turn
                rest = rest.removeprefix(last_marker)
            elif not rest.startswith(THOUGHT) or "<" in prompt[len(shared) :]:  # else plain words open the reasoning
                prompt = shared
            written = prompt + rest
        text = re.split("|".join(map(re.escape, END_MARKERS)), written[len(prompt) :])[0]
        return Reply(prompt, text, THOUGHT if THOUGHT in text else "", variables=switch)

    def _render(self, turns, switch=None, *, opens_reply=False):
        """Returns what the template writes after the question, or "" if it refuses the messages."""
        variables = {
            "messages": [_QUESTION, *turns],
            "tools": [tool.definition for tool in self._tools] or None,
            "documents": None,
        }
        try:
            rendered = self._template.render(variables | (switch or {}) | {"opens_reply": opens_reply})
        except InvalidRequest:
            return ""
        return rendered.partition(_QUESTION["content"])[2]
