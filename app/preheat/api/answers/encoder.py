"""Turns a stream's typed events into the bytes that its client gets."""

import json
import secrets
from dataclasses import replace

from preheat.api.delivery import encode_events
from preheat.api.openai.chat import ChatTranslator
from preheat.api.openai.completions import CompletionsTranslator
from preheat.api.translator import GenerationTranslator
from preheat.events import ChatEvent, ReasoningDelta, TextDelta

_PLACEHOLDER = secrets.token_hex(16)  # It is random, so that no other field of a chunk can spell it.


class StreamEncoder:
    """Encodes the chunks that a translator makes of each event.

    In chat and completions, one choice's chunks of text differ only in that text, unless they have logprobs. Such a
    chunk is encoded once, as a template, since filling that in is several times as fast.
    """

    def __init__(self, translator: GenerationTranslator) -> None:
        self._translator = translator
        self._uses_templates = (
            isinstance(translator, ChatTranslator | CompletionsTranslator) and translator.request.logprobs is None
        )
        self._templates: dict[tuple[type, int], list[bytes]] = {}
        """Each kind of delta and each choice has the bytes that come before and after the text."""

    def encode(self, event: ChatEvent) -> bytes:
        if not (self._uses_templates and isinstance(event, TextDelta | ReasoningDelta)):
            return encode_events(self._translator.chunks(event))
        key = (type(event), event.choice)
        if key not in self._templates:
            sample = encode_events(self._translator.chunks(replace(event, text=_PLACEHOLDER)))
            self._templates[key] = sample.split(json.dumps(_PLACEHOLDER).encode())
        return json.dumps(event.text).encode().join(self._templates[key])
