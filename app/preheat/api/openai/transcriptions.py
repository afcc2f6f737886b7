"""`POST /v1/audio/transcriptions`"""

import re
from collections.abc import Sequence
from typing import Literal

from pydantic import Field

from preheat.api.openai.fields import Envelope, Retention, invalid, refuse_unbuilt, retained
from preheat.api.translator import GenerationTranslator, Json, TranslatorInput
from preheat.chat import GenerationRequest, Sampling, Speech
from preheat.events import ChatEvent, Finished, TextDelta


class TranscriptionBody(Envelope):
    file: bytes
    language: str = Field("", description="An ISO 639-1 code. By default the model decides.")
    prompt: str = ""
    response_format: Literal["json", "text"] = "json"
    temperature: float = Field(0, ge=0, le=2)
    seed: int | None = None
    prompt_cache_retention: Retention | None = None


class TranscriptionTranslator(GenerationTranslator):
    def __init__(self, source: TranslatorInput) -> None:
        super().__init__(source)
        refuse_unbuilt(source.fields, {"timestamp_granularities[]": (), "include[]": ()})
        if isinstance(source.fields.get("file"), str):
            raise invalid("file", "it must be an upload; with curl, write -F file=@speech.mp3")
        self._body = body = TranscriptionBody.read(source.fields)
        self._text = ""
        language = re.split("[-_]", body.language.strip().lower())[0]  # en-US is en
        self.request = GenerationRequest(
            [Speech(body.file, language or None, body.prompt.strip())],
            "file",
            sampling=Sampling(temperature=body.temperature, seed=body.seed),
            caching=retained(body.prompt_cache_retention),
        )

    def whole(self, events: Sequence[ChatEvent]) -> Json | str:
        done = [chunk for event in events for chunk in self.chunks(event)][-1]
        return (
            f"{self._text}\n" if self._body.response_format == "text" else {key: done[key] for key in ("text", "usage")}
        )

    def chunks(self, event: ChatEvent) -> list[Json]:
        if isinstance(event, TextDelta):
            self._text += event.text
            return [{"type": "transcript.text.delta", "delta": event.text}]
        if not isinstance(event, Finished):
            return []
        usage = {"type": "tokens", "input_tokens": event.prompt.tokens, "output_tokens": event.completion_tokens}
        usage["total_tokens"] = event.prompt.tokens + event.completion_tokens
        usage["input_token_details"] = {"cached_tokens": event.prompt.cached}
        return [{"type": "transcript.text.done", "text": self._text, "usage": usage}]
