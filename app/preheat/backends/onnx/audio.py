"""From an audio file to what a speech model's encoder takes."""

import io
from functools import cache

import av
import numpy as np

from preheat.devices.base import Floats
from preheat.errors import InvalidRequest

LONGEST_SECONDS = 30 * 60
# Playlists and the like name other files and hosts, which the decoder would open.
_OPTIONS = {"format_whitelist": "wav,w64,flac,mp3,ogg,mov,matroska,aac,aiff,caf,amr,mpeg", "protocol_whitelist": "none"}
_SEARCH_SECONDS, _PAUSE_SECONDS = 5, 0.1
_SILENCE = 1e-6  # mean square: 60 dB under full scale


def read_audio(data: bytes, rate: int) -> Floats:
    """Mono, at this rate."""
    pieces, count = [], 0
    resampler = av.AudioResampler("flt", "mono", rate)
    try:
        with av.open(io.BytesIO(data), "r", options=_OPTIONS) as file:
            for frame in (own for packet in file.demux(audio=0) for own in packet.decode()):
                frame.pts = None
                for resampled in resampler.resample(frame):
                    pieces.append(resampled.to_ndarray()[0])
                    count += resampled.samples
                if count > LONGEST_SECONDS * rate:
                    message = f"The audio is longer than {LONGEST_SECONDS // 60} minutes. Send it in parts."
                    raise InvalidRequest(message, code="audio_too_long", param="file")
            pieces += [resampled.to_ndarray()[0] for resampled in resampler.resample(None)]
    except (av.FFmpegError, IndexError, ValueError):
        raise InvalidRequest(
            "The file is not audio that can be read. Send WAV, FLAC, MP3, Ogg, M4A, MP4 or WebM.",
            code="invalid_audio",
            param="file",
        ) from None
    if sum(map(len, pieces)) < _PAUSE_SECONDS * rate:
        raise InvalidRequest(f"The audio is shorter than {_PAUSE_SECONDS} s.", code="audio_too_short", param="file")
    samples: Floats = np.nan_to_num(np.concatenate(pieces)).clip(-8, 8)
    return samples


def windows(samples: Floats, rate: int, seconds: int) -> list[Floats]:
    """Pieces of at most so long, each cut at the quietest moment near its end.

    The rest of that pause is left out, since Moonshine hears nothing in a piece that starts with a long one.
    """
    pieces, pause = [], int(_PAUSE_SECONDS * rate)
    while len(samples) > seconds * rate:
        start = (seconds - _SEARCH_SECONDS) * rate
        loudness = np.square(samples[start : seconds * rate - pause]).reshape(-1, pause).sum(axis=1)
        cut = start + int(loudness.argmin()) * pause
        pieces.append(samples[: cut + pause // 2])
        while cut + 3 * pause < len(samples) and np.square(samples[cut + pause :][:pause]).sum() <= _SILENCE * pause:
            cut += pause
        samples = samples[cut + pause // 2 :]
    return [*pieces, samples]


def log_mel(samples: Floats, length: int, rate: int, bands: int, fft: int, hop: int) -> Floats:
    """Whisper's features, of the samples padded to `length`: [bands, length / hop]."""
    padded = np.pad(np.pad(samples, (0, length - len(samples))), fft // 2, "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(padded, fft)[::hop][:-1] * np.hanning(fft + 1)[:-1]
    levels = np.log10(np.maximum(_filters(rate, bands, fft) @ np.square(np.abs(np.fft.rfft(frames))).T, 1e-10))
    features: Floats = ((np.maximum(levels, levels.max() - 8) + 4) / 4).astype(np.float32)
    return features


@cache
def _filters(rate: int, bands: int, fft: int) -> Floats:
    """Triangles of equal area on Slaney's scale, which is linear up to 1 kHz, its 15th mel, and logarithmic above."""
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(rate / 2000) / step, bands + 2)
    edges = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp((mels - 15) * step))
    frequencies = np.fft.rfftfreq(fft, 1 / rate)
    triangles = np.lib.stride_tricks.sliding_window_view(edges, 3)
    return np.array([np.interp(frequencies, own, [0, 2 / (own[2] - own[0]), 0]) for own in triangles])
