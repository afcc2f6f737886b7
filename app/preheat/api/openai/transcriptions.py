"""The form of `POST /v1/audio/transcriptions`, and the translator that reads it and writes the transcript."""

import re
from collections.abc import Sequence
from typing import Literal

from pydantic import Field

from preheat.api.openai.fields import Envelope, RetentionName, cache_control_for, invalid
from preheat.api.openai.unsupported import refuse_unsupported
from preheat.api.translator import GenerationTranslator, Json, TranslatorInput
from preheat.chat import GenerationRequest, Sampling, Speech
from preheat.events import ChatEvent, Finished, TextDelta


class TranscriptionBody(Envelope):
    """This form asks for the transcript of an audio file."""

    file: bytes
    language: str = Field("", description="An ISO 639-1 code. By default the model decides.")
    prompt: str = ""
    response_format: Literal["json", "text"] = "json"
    temperature: float = Field(0, ge=0, le=2)
    seed: int | None = None
    prompt_cache_retention: RetentionName | None = None


class TranscriptionTranslator(GenerationTranslator):
    """Reads a transcription form, and writes the transcript as JSON, as plain text or as a stream of events."""

    def __init__(self, source: TranslatorInput) -> None:
        super().__init__(source)
        refuse_unsupported(source.fields, {"timestamp_granularities[]": (), "include[]": ()})
        if isinstance(source.fields.get("file"), str):
            raise invalid("file", "it must be an upload; with curl, write -F file=@speech.mp3")
        self._body = body = TranscriptionBody.read(source.fields)
        self._streamed_text = ""
        language = re.split("[-_]", body.language.strip().lower())[0]  # en-US is en
        self.request = GenerationRequest(
            [Speech(body.file, language or None, body.prompt.strip())],
            "file",
            sampling=Sampling(temperature=body.temperature, seed=body.seed),
            caching=cache_control_for(body.prompt_cache_retention),
        )

    def whole(self, events: Sequence[ChatEvent]) -> Json | str:
        finished = events[-1]
        assert isinstance(finished, Finished)
        text = "".join(event.text for event in events if isinstance(event, TextDelta))
        if self._body.response_format == "text":
            return f"{text}\n"
        return {"text": text, "usage": _usage(finished)}

    def chunks(self, event: ChatEvent) -> list[Json]:
        if isinstance(event, TextDelta):
            self._streamed_text += event.text
            return [{"type": "transcript.text.delta", "delta": event.text}]
        if isinstance(event, Finished):
            return [{"type": "transcript.text.done", "text": self._streamed_text, "usage": _usage(event)}]
        return []


def _usage(finished: Finished) -> Json:
    return {
        "type": "tokens",
        "input_tokens": finished.prompt.tokens,
        "output_tokens": finished.completion_tokens,
        "total_tokens": finished.prompt.tokens + finished.completion_tokens,
        "input_token_details": {"cached_tokens": finished.prompt.cached},
    }
