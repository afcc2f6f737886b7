"""Writes a transcript's segments as a subtitle file."""

import html
from collections.abc import Sequence

from preheat.events import Segment


def srt(segments: Sequence[Segment]) -> str:
    """Returns a SubRip file. Its format has no escapes, so an arrow in the text becomes one character."""
    return "".join(
        f"{number}\n{_times(segment, ',')}\n{_one_line(segment).replace('-->', '→')}\n\n"
        for number, segment in enumerate(segments, 1)
    )


def vtt(segments: Sequence[Segment]) -> str:
    """Returns a WebVTT file."""
    cues = (f"{_times(segment, '.')}\n{html.escape(_one_line(segment), quote=False)}\n\n" for segment in segments)
    return "WEBVTT\n\n" + "".join(cues)


def _one_line(segment: Segment) -> str:
    """Returns the text without line breaks, since an empty line would end its cue."""
    return " ".join(segment.text.split())


def _times(segment: Segment, decimal_mark: str) -> str:
    return f"{_clock_time(segment.start, decimal_mark)} --> {_clock_time(segment.end, decimal_mark)}"


def _clock_time(time: float, decimal_mark: str) -> str:
    seconds, milliseconds = divmod(round(1000 * time), 1000)
    minutes, seconds = divmod(seconds, 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours:02}:{minutes:02}:{seconds:02}{decimal_mark}{milliseconds:03}"
