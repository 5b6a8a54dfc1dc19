"""Whisper's log-mel features of one window, and whether it holds any sound but steady noise."""

from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from ggjit.speech.audio import RATE, Samples

WINDOW = 30 * RATE
FFT, HOP = 400, 160  # samples
_HANN = np.hanning(FFT + 1)[:-1].astype(np.float32)


def power_spectrum(samples: Samples) -> NDArray[np.float32]:
    """(FFT / 2 + 1, WINDOW / HOP), of up to WINDOW samples and then zeros."""
    padded = np.pad(np.pad(samples, (0, WINDOW - len(samples))), FFT // 2, "reflect")
    frames = sliding_window_view(padded, FFT)[:WINDOW:HOP][: (len(samples) + FFT) // HOP + 1]
    spectrum, power = np.fft.rfft(frames * _HANN), np.zeros((FFT // 2 + 1, WINDOW // HOP), np.float32)
    power[:, : len(frames)] = (np.square(spectrum.real) + np.square(spectrum.imag)).T
    return power


def log_mel(power: NDArray[np.float32], mels: int) -> NDArray[np.float32]:
    """(mels, frames): the top 80 dB, scaled to about -1 to 1."""
    # A filter covers few bins. A matmul would also leave BLAS's threads spinning beside the encoder's.
    bands = [np.einsum("b,bt->t", weights, power[bins]) for bins, weights in _filters(mels)]
    levels = np.log10(np.maximum(np.stack(bands), 1e-10))
    return np.asarray((np.maximum(levels, levels.max() - 8) + 4) / 4, np.float32)


@cache
def _filters(mels: int) -> list[tuple[NDArray[np.intp], NDArray[np.float32]]]:
    """Triangles of equal area on Slaney's scale, which is linear up to 1 kHz, at 15 mels, and then logarithmic."""
    step, hertz = np.log(6.4) / 27, np.fft.rfftfreq(FFT, 1 / RATE)
    scale = np.linspace(0, 15 + np.log(RATE / 2 / 1000) / step, mels + 2)
    edges = np.where(scale < 15, scale * 1000 / 15, 1000 * np.exp((scale - 15) * step))
    filters = [np.interp(hertz, three, [0, 2 / (three[2] - three[0]), 0]) for three in sliding_window_view(edges, 3)]
    return [(np.flatnonzero(each), each[each > 0].astype(np.float32)) for each in filters]
