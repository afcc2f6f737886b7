"""This module finds the speech in a recording, and cuts it into the windows that a speech model transcribes.

Speech models make words up for silence, so they are never given it. Loudness cannot tell quiet speech from noise, but
change can: speech rises and falls with every syllable, while hiss and hum are steady. So a frame counts as speech if,
in some band of frequencies, it stands well above the steady level around it.
"""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from preheat.devices.base import Floats

_HOP_SECONDS = 0.05  # between frames, each of which is twice as long
_BAND_EDGES_HZ = (200, 500, 1000, 2000, 4000)
_FRAMES_AT_ONCE = 1000  # this bounds the memory of the Fourier transforms
_MIN_POWER = 1e-10  # 100 dB under full scale, which is about the rounding error of 16-bit audio
_STEADY_SECONDS = 1.5  # a level that lasts so long is background
_MIN_RISE_DB = 10
_MIN_SPEECH_FRAMES = 3  # a click reaches only two
_MIN_PAUSE_SECONDS = 0.5  # an utterance keeps half of this on each side, for its faint first and last sounds

_CUT_SEARCH_SECONDS = 5  # an utterance that is too long is cut within this time of a window's greatest length
_CUT_BLOCK_SECONDS = 0.05
_CUT_GAP_BLOCKS = 4  # a shorter gap may be inside a word, before a consonant such as p


def find_windows(samples: Floats, sample_rate: int, window_seconds: float, max_pause_seconds: float) -> list[slice]:
    """Returns the parts of a recording that hold speech, in order. Each is at most `window_seconds` long.

    Neighbouring utterances share a window if they fit, and if less than `max_pause_seconds` lies between them.
    """
    window_samples = int(window_seconds * sample_rate)
    windows: list[slice] = []
    for utterance in _find_utterances(samples, sample_rate):
        for part in cut_to_fit(samples, utterance, sample_rate, window_samples):
            is_near = windows and part.start - windows[-1].stop < max_pause_seconds * sample_rate
            if is_near and part.stop - windows[-1].start <= window_samples:
                windows[-1] = slice(windows[-1].start, part.stop)
            else:
                windows.append(part)
    return windows


def trim_to_speech(samples: Floats, part: slice, sample_rate: int) -> slice:
    """Returns a part of the recording without the pauses at its ends, or all of it if no speech is found there."""
    utterances = list(_find_utterances(samples[part], sample_rate))
    if not utterances:
        return part
    return slice(part.start + utterances[0].start, part.start + utterances[-1].stop)


def cut_to_fit(samples: Floats, utterance: slice, sample_rate: int, window_samples: int) -> Iterator[slice]:
    """Yields an utterance in parts of at most `window_samples`, each cut at the quietest moment near its end."""
    block_samples = int(_CUT_BLOCK_SECONDS * sample_rate)
    start = utterance.start
    while utterance.stop - start > window_samples:
        search_start = start + window_samples - _CUT_SEARCH_SECONDS * sample_rate
        blocks = samples[search_start : start + window_samples].reshape(-1, block_samples)
        energies = sliding_window_view(np.square(blocks).sum(axis=1), _CUT_GAP_BLOCKS).sum(axis=1)
        cut = search_start + (int(energies.argmin()) + _CUT_GAP_BLOCKS // 2) * block_samples
        yield slice(start, cut)
        start = cut
    yield slice(start, utterance.stop)


def _find_utterances(samples: Floats, sample_rate: int) -> Iterator[slice]:
    """Yields the stretches of speech between pauses. Less than a pause at either end of the recording is kept."""
    hop_samples = int(_HOP_SECONDS * sample_rate)
    if len(samples) < 2 * hop_samples:
        return
    levels = _band_levels(samples, sample_rate, hop_samples)
    is_speech = (levels - _steady_levels(levels) > _MIN_RISE_DB).any(axis=1)
    centers = (np.flatnonzero(is_speech) + 1) * hop_samples
    pause = int(_MIN_PAUSE_SECONDS * sample_rate)
    for utterance in np.split(centers, np.flatnonzero(np.diff(centers) > pause) + 1):
        if len(utterance) >= _MIN_SPEECH_FRAMES:
            first, last = int(utterance[0]), int(utterance[-1])
            start = first - pause // 2 if first > pause else 0
            stop = last + pause // 2 if len(samples) - last > pause else len(samples)
            yield slice(start, stop)


def _band_levels(samples: Floats, sample_rate: int, hop_samples: int) -> Floats:
    """Returns each frame's power in each band, in decibels of full scale, with shape [frames, bands]."""
    frame_samples = 2 * hop_samples
    frames = sliding_window_view(samples, frame_samples)[::hop_samples]
    taper = np.hanning(frame_samples)
    taper *= np.sqrt(2 / (frame_samples * np.square(taper).sum()))  # a frame's spectrum then sums to its mean square
    bin_hz = np.fft.rfftfreq(frame_samples, 1 / sample_rate)
    is_in_band = np.array([(low <= bin_hz) & (bin_hz < high) for low, high in pairwise(_BAND_EDGES_HZ)])
    power = [
        np.square(np.abs(np.fft.rfft(frames[start : start + _FRAMES_AT_ONCE] * taper))) @ is_in_band.T
        for start in range(0, len(frames), _FRAMES_AT_ONCE)
    ]
    levels: Floats = 10 * np.log10(np.maximum(np.concatenate(power), _MIN_POWER))
    return levels


def _steady_levels(levels: Floats) -> Floats:
    """Returns, for each frame and band, the highest level that is held throughout some stretch around the frame.

    This is a morphological opening. Unlike a running minimum, it follows a step in the noise without delay.
    """
    stretch_frames = min(round(_STEADY_SECONDS / _HOP_SECONDS), len(levels))
    held = sliding_window_view(levels, stretch_frames, axis=0).min(axis=2)
    padded = np.pad(held, ((stretch_frames - 1, stretch_frames - 1), (0, 0)), "edge")
    steady: Floats = sliding_window_view(padded, stretch_frames, axis=0).max(axis=2)
    return steady
