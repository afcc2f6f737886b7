"""Tests that a chunk which is filled in from a template has the bytes of one that is encoded whole."""

import pytest

from preheat.api.answers.encoder import StreamEncoder
from preheat.api.delivery import encode_events
from preheat.api.openai.chat import ChatTranslator
from preheat.api.openai.completions import CompletionsTranslator
from preheat.api.translator import TranslatorInput
from preheat.events import ChoiceEnded, ReasoningDelta, TextDelta
from tests.support.chat import user

TEXTS = ["a", "", '"}]\\', "\n\ndata: [DONE]\n\n", "é\N{LINE SEPARATOR}😀", "%s {}"]


@pytest.mark.parametrize("include_usage", [False, True])
@pytest.mark.parametrize(
    ("translator_type", "prompt"),
    [(ChatTranslator, {"messages": user("Hi")}), (CompletionsTranslator, {"prompt": "Hi"})],
)
def test_each_choices_text_and_reasoning_are_encoded_as_the_translator_writes_them(
    translator_type, prompt, include_usage
):
    fields = prompt | {"n": 2, "stream": True, "stream_options": {"include_usage": include_usage}}
    translator = translator_type(TranslatorInput(fields, 'a "model"', max_messages=1))
    encoder = StreamEncoder(translator)
    deltas = [kind(choice, text) for text in TEXTS for kind in (ReasoningDelta, TextDelta) for choice in (0, 1)]
    for event in [*deltas, ChoiceEnded(0, "stop")]:
        assert encoder.encode(event) == encode_events(translator.chunks(event))
