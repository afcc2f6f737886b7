"""The form of `POST /v1/audio/transcriptions`, and the translator that reads it and writes the transcript."""

import re
import zlib
from collections.abc import Sequence
from typing import Literal

from pydantic import Field

from preheat.api.openai import subtitles
from preheat.api.openai.fields import Envelope, RetentionName, cache_control_for, invalid
from preheat.api.openai.unsupported import refuse_unsupported
from preheat.api.translator import GenerationTranslator, Json, TranslatorInput
from preheat.chat import GenerationRequest, Sampling, Speech
from preheat.events import ChatEvent, Finished, Segment, TextDelta, TimedTranscript

_TIMED_FORMATS = ("verbose_json", "srt", "vtt")
_SEEK_STEPS_PER_SECOND = 100  # OpenAI's `seek` counts the frames of Whisper's spectrogram


class TranscriptionBody(Envelope):
    """This form asks for the transcript of an audio file."""

    file: bytes
    language: str = Field("", description="An ISO 639-1 code. By default the model decides.")
    prompt: str = ""
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    timestamp_granularities: list[Literal["segment"]] = Field([], alias="timestamp_granularities[]")
    temperature: float = Field(0, ge=0, le=2)
    seed: int | None = None
    prompt_cache_retention: RetentionName | None = None


class TranscriptionTranslator(GenerationTranslator):
    """Reads a transcription form, and writes the transcript as JSON, plain text, subtitles or a stream of events."""

    def __init__(self, source: TranslatorInput) -> None:
        super().__init__(source)
        refuse_unsupported(source.fields, {"timestamp_granularities": ("segment",), "include[]": ()})
        if "word" in source.fields.get("timestamp_granularities[]", ()):
            raise invalid("timestamp_granularities[]", "words are not timed; ask for segment")
        if isinstance(source.fields.get("file"), str):
            raise invalid("file", "it must be an upload; with curl, write -F file=@speech.mp3")
        self._body = body = TranscriptionBody.read(source.fields)
        wants_times = body.response_format in _TIMED_FORMATS
        if body.timestamp_granularities and not wants_times:
            raise invalid("timestamp_granularities[]", "it needs verbose_json, srt or vtt as the response_format")
        if body.stream and wants_times:
            raise invalid("stream", f"a stream's events have no times, so it cannot give {body.response_format}")
        self._streamed_text = ""
        language = re.split("[-_]", body.language.strip().lower())[0]  # en-US is en
        self.request = GenerationRequest(
            [Speech(body.file, language or None, body.prompt.strip(), wants_times)],
            "file",
            sampling=Sampling(temperature=body.temperature, seed=body.seed),
            caching=cache_control_for(body.prompt_cache_retention),
        )

    def whole(self, events: Sequence[ChatEvent]) -> Json | str:
        finished = events[-1]
        assert isinstance(finished, Finished)
        text = "".join(event.text for event in events if isinstance(event, TextDelta))
        transcript = finished.transcript
        assert transcript
        match self._body.response_format:
            case "json":
                return {"text": text, "usage": _usage(finished)}
            case "text":
                return f"{text}\n"
            case "srt":
                return subtitles.srt(transcript.segments)
            case "vtt":
                return subtitles.vtt(transcript.segments)
            case "verbose_json":
                return self._verbose_json(text, transcript)

    def chunks(self, event: ChatEvent) -> list[Json]:
        if isinstance(event, TextDelta):
            self._streamed_text += event.text
            return [{"type": "transcript.text.delta", "delta": event.text}]
        if isinstance(event, Finished):
            return [{"type": "transcript.text.done", "text": self._streamed_text, "usage": _usage(event)}]
        return []

    def _verbose_json(self, text: str, transcript: TimedTranscript) -> Json:
        return {
            "task": "transcribe",
            "language": transcript.language,
            "duration": transcript.duration,
            "text": text,
            "segments": [self._segment_json(index, segment) for index, segment in enumerate(transcript.segments)],
            "usage": {"type": "duration", "seconds": transcript.duration},
        }

    def _segment_json(self, index: int, segment: Segment) -> Json:
        text_bytes = segment.text.encode()
        return {
            "id": index,
            "seek": round(segment.window_start * _SEEK_STEPS_PER_SECOND),
            "start": round(segment.start, 3),
            "end": round(segment.end, 3),
            "text": segment.text,
            "tokens": segment.tokens,
            "temperature": self._body.temperature,
            "avg_logprob": segment.mean_logprob,
            "compression_ratio": len(text_bytes) / len(zlib.compress(text_bytes)),
            "no_speech_prob": segment.no_speech_probability,
        }


def _usage(finished: Finished) -> Json:
    return {
        "type": "tokens",
        "input_tokens": finished.prompt.tokens,
        "output_tokens": finished.completion_tokens,
        "total_tokens": finished.prompt.tokens + finished.completion_tokens,
        "input_token_details": {"cached_tokens": finished.prompt.cached},
    }
