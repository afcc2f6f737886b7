"""A framing says which markers a model writes around its reasoning and its answer.

A pair of tags, such as `<think>` and `</think>`, is found in the chat template. Any other is a row of `FRAMINGS`.
"""

import re
from dataclasses import dataclass

from preheat.text.formats.probes import THOUGHT, Prober


@dataclass(frozen=True)
class Framing:
    """The defaults suit a model that writes only its answer."""

    reasoning: tuple[str, str] | None = None
    """These markers open and close the reasoning."""
    answer_openers: tuple[str, ...] = ()
    answer_closer: str = ""
    message_opener: str = ""
    """If the reasoning, the answer and each call are messages of their own, this opens each one after the first."""
    turn_closer: str = ""
    """This comes after all else, before the end token."""
    closes_unopened_reasoning: bool = False
    """This is true if a model that does not reason still writes the closer."""
    call_habits: tuple[str, ...] = ()
    """See `CallFormat.habits`."""

    def is_reasoning_opened_by(self, prompt: str) -> bool:
        """Returns whether a prompt ends with the opener of the reasoning, as some templates' prompts do."""
        return self.reasoning is not None and prompt.rstrip().endswith(self.reasoning[0].strip())

    @property
    def spellings(self) -> tuple[str, ...]:
        closers = (self.answer_closer, self.turn_closer)
        return tuple(filter(None, (*(self.reasoning or ()), *self.answer_openers, self.message_opener, *closers)))


_HARMONY_CONTENT_TYPES = (" <|constrain|>json", " json", " code", "")

FRAMINGS = {
    # gpt-oss
    "<|channel|>final": Framing(
        ("<|channel|>analysis<|message|>", "<|end|>"),
        (
            "<|channel|>final<|message|>",
            "<|channel|>commentary<|message|>",
            "<|channel|>final <|constrain|>json<|message|>",
        ),
        answer_closer="<|end|>",
        message_opener="<|start|>assistant",
        call_habits=tuple(
            f"{route}{content_type}<|message|>"
            for channel in ("<|channel|>commentary", "<|channel|>analysis")
            for route in (f"{channel} to=functions.{{name}}", f" to=functions.{{name}}{channel}")
            for content_type in _HARMONY_CONTENT_TYPES
        ),
    ),
    # Muse
    "to=self<|message|>": Framing(
        (" to=self<|message|>", "<|eom|>"), (" to=user<|message|>",), "<|eom|>", "<|start|>assistant"
    ),
    # Inkling
    "<|content_thinking|>": Framing(
        ("<|content_thinking|>", "<|end_message|>"), ("<|content_text|>",), "<|end_message|>", "<|message_model|>"
    ),
    # Solar
    "<|begin|>assistant<|think|>": Framing(("<|think|>", "<|end|>"), ("<|content|>",), "<|end|>", "<|begin|>assistant"),
    # Kimi K3
    "<|open|>response<|sep|>": Framing(
        ("<|open|>think<|sep|>", "<|close|>think<|sep|>"),
        ("<|open|>response<|sep|>",),
        "<|close|>response<|sep|>",
        turn_closer="<|close|>message<|sep|>",
    ),
    # Gemma 4
    "<channel|>": Framing(("<|channel>thought\n", "<channel|>")),
    # Command R7B and Command A
    "<|START_RESPONSE|>": Framing(
        ("<|START_THINKING|>", "<|END_THINKING|>"), ("<|START_RESPONSE|>",), "<|END_RESPONSE|>"
    ),
    "<|START_THINKING|>": Framing(("<|START_THINKING|>", "<|END_THINKING|>"), ("<|START_TEXT|>",), "<|END_TEXT|>"),
    # Apertus
    "<|inner_prefix|>": Framing(("<|inner_prefix|>", "<|inner_suffix|>")),
    # Apriel
    "[BEGIN FINAL RESPONSE]": Framing(
        ("Here are my reasoning steps:\n", "[BEGIN FINAL RESPONSE]"), answer_closer="[END FINAL RESPONSE]"
    ),
    # Functionary 3.2
    ">>>all\n": Framing(answer_openers=("all\n",)),
    # Magistral and later Mistral models
    "[THINK]": Framing(("[THINK]", "[/THINK]")),
}
"""A model has the first framing whose key is in its chat template, or in what that makes of the probes."""

_THINKING_TAG = re.compile(r"</?((?:\w+[:|])?think(?::\w+)?)>")


def find_framing(template: str, prober: Prober) -> Framing:
    """Returns the framing of a chat template, given its source and a prober that runs it."""
    answer = prober.answer()
    probes = prober.thinking_turns() + answer
    if tags := re.search(rf"(\s*)<([^<>/\s]+)>\s*{THOUGHT}\s*</\2>", probes):
        space, opener, closer = tags[1], f"<{tags[2]}>", f"</{tags[2]}>"
        prompt = prober.generation_prompt()
        writes_space = probes.startswith(prompt + space + opener)
        return Framing(
            (space * writes_space + opener, closer), closes_unopened_reasoning=answer.startswith(prompt + closer)
        )
    for sign, framing in FRAMINGS.items():
        if sign in probes or sign in template:
            return framing
    if tag := _THINKING_TAG.search(probes + template):
        return Framing((f"<{tag[1]}>", f"</{tag[1]}>"))
    return Framing()
