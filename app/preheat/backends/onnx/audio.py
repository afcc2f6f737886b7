"""This module turns an audio file into what a speech model's encoder takes: samples, or a spectrogram."""

import io
from collections.abc import Iterator
from functools import cache

import av
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from preheat.devices.base import Floats
from preheat.errors import InvalidRequest

_LONGEST_SECONDS = 30 * 60
_SHORTEST_SECONDS = 0.1
_MAX_AMPLITUDE = 8  # full scale is 1, but a file of floats can hold any value
# Formats such as playlists name other files and hosts, which FFmpeg would open. So only these formats are allowed.
_FFMPEG_OPTIONS = {
    "format_whitelist": "wav,w64,flac,mp3,ogg,mov,matroska,aac,aiff,caf,amr,mpeg",
    "protocol_whitelist": "none",
}

_MIN_POWER = 1e-10
_DYNAMIC_RANGE_DECADES = 8

# Slaney's mel scale is linear up to this frequency, which is its 15th mel, and logarithmic above it.
_LINEAR_LIMIT_HZ = 1000
_LINEAR_LIMIT_MELS = 15
_LOG_FREQUENCY_PER_MEL = np.log(6.4) / 27


def read_audio(data: bytes, sample_rate: int) -> Floats:
    """Decodes an audio file to mono samples at this rate. Refuses a file that is unreadable, too long or too short."""
    pieces = []
    num_samples = 0
    resampler = av.AudioResampler("flt", "mono", sample_rate)
    try:
        with av.open(io.BytesIO(data), "r", options=_FFMPEG_OPTIONS) as container:
            for frame in _audio_frames(container):
                frame.pts = None  # the frames are simply joined, whatever their timestamps say
                for resampled in resampler.resample(frame):
                    pieces.append(resampled.to_ndarray()[0])
                    num_samples += resampled.samples
                if num_samples > _LONGEST_SECONDS * sample_rate:
                    message = f"The audio is longer than {_LONGEST_SECONDS // 60} minutes. Send it in parts."
                    raise InvalidRequest(message, code="audio_too_long", param="file")
            for resampled in resampler.resample(None):  # None flushes the resampler
                pieces.append(resampled.to_ndarray()[0])
    except (av.FFmpegError, IndexError, ValueError):
        raise InvalidRequest(
            "The file is not audio that can be read. Send WAV, FLAC, MP3, Ogg, M4A, MP4 or WebM.",
            code="invalid_audio",
            param="file",
        ) from None
    if sum(map(len, pieces)) < _SHORTEST_SECONDS * sample_rate:
        raise InvalidRequest(f"The audio is shorter than {_SHORTEST_SECONDS} s.", code="audio_too_short", param="file")
    samples: Floats = np.nan_to_num(np.concatenate(pieces)).clip(-_MAX_AMPLITUDE, _MAX_AMPLITUDE)
    return samples


def _audio_frames(container: av.container.InputContainer) -> Iterator[av.AudioFrame]:
    """Yields the decoded frames of the file's first audio stream."""
    for packet in container.demux(audio=0):
        yield from packet.decode()


def log_mel_spectrogram(
    samples: Floats, padded_length: int, sample_rate: int, num_bands: int, fft_size: int, hop_length: int
) -> Floats:
    """Returns Whisper's input features, of shape [num_bands, padded_length / hop_length]."""
    padded = np.pad(samples, (0, padded_length - len(samples)))
    centered = np.pad(padded, fft_size // 2, "reflect")
    periodic_hann_window = np.hanning(fft_size + 1)[:-1]
    frames = sliding_window_view(centered, fft_size)[::hop_length][:-1] * periodic_hann_window
    power = np.square(np.abs(np.fft.rfft(frames)))
    mel_power = _mel_filters(sample_rate, num_bands, fft_size) @ power.T
    levels = np.log10(np.maximum(mel_power, _MIN_POWER))
    levels = np.maximum(levels, levels.max() - _DYNAMIC_RANGE_DECADES)
    features: Floats = ((levels + 4) / 4).astype(np.float32)  # Whisper was trained on this scale, of about -1 to 1
    return features


@cache
def _mel_filters(sample_rate: int, num_bands: int, fft_size: int) -> Floats:
    """Returns the mel filter bank, [num_bands, FFT bins]: triangles of equal area, spaced evenly on Slaney's scale."""
    nyquist_hz = sample_rate / 2
    nyquist_mels = _LINEAR_LIMIT_MELS + np.log(nyquist_hz / _LINEAR_LIMIT_HZ) / _LOG_FREQUENCY_PER_MEL
    corner_mels = np.linspace(0, nyquist_mels, num_bands + 2)
    corner_hz = np.where(
        corner_mels < _LINEAR_LIMIT_MELS,
        corner_mels * _LINEAR_LIMIT_HZ / _LINEAR_LIMIT_MELS,
        _LINEAR_LIMIT_HZ * np.exp((corner_mels - _LINEAR_LIMIT_MELS) * _LOG_FREQUENCY_PER_MEL),
    )
    bin_hz = np.fft.rfftfreq(fft_size, 1 / sample_rate)
    filters = []
    for low, peak, high in sliding_window_view(corner_hz, 3):
        height = 2 / (high - low)
        filters.append(np.interp(bin_hz, [low, peak, high], [0, height, 0]))
    return np.array(filters)
