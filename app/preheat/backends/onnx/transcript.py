"""This module gathers the segments, languages and token counts of one recording's windows."""

from collections import Counter
from dataclasses import dataclass, field, replace

from preheat.backends.onnx.voice_activity import trim_to_speech
from preheat.devices.base import Floats
from preheat.events import Segment


@dataclass
class Transcript:
    """This is what has been heard of one recording so far, and what that took."""

    segments: list[Segment] = field(default_factory=list)
    last_language: str | None = None
    samples_by_language: Counter[str] = field(default_factory=Counter)
    cached_frames_by_tier: Counter[str] = field(default_factory=Counter)
    frames: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0

    @property
    def text(self) -> str:
        return " ".join(segment.text for segment in self.segments)

    @property
    def main_language(self) -> str | None:
        """Gives the language that is spoken for the longest, or None if nothing is."""
        return max(self.samples_by_language, key=self.samples_by_language.__getitem__, default=None)

    def trim_pauses(self, samples: Floats, sample_rate: int) -> None:
        """Narrows each segment to its speech, since Whisper often counts a pause to the segment before or after it."""
        for index, segment in enumerate(self.segments):
            part = slice(round(segment.start * sample_rate), round(segment.end * sample_rate))
            spoken = trim_to_speech(samples, part, sample_rate)
            self.segments[index] = replace(segment, start=spoken.start / sample_rate, end=spoken.stop / sample_rate)
