"""Finds where a window has any sound but steady noise. Whisper makes up words for silence, so it is given none.

It is no detector of speech: music and a slammed door count as sound, and the model judges those.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from ggjit.speech.audio import RATE
from ggjit.speech.features import FFT, HOP

STEP = 10  # frames that are averaged
SECONDS = STEP * HOP / RATE
_BANDS = np.array([120, 600, 1200, 2200, 4000]) * FFT // RATE  # the bins at their edges
_FULL_SCALE = 3 * FFT**2 / 16  # the sum of the bins, for a signal whose mean square is 1
INAUDIBLE = -100.0  # dBFS in a band: the rounding of 16-bit samples is below it
LOUD, BELOW = -45.0, 15.0  # dBFS in a band, and dB under the peak: what is above both is no pause, however steady
STEADY = 30  # steps. Speech dips more often than that.
RISE = 8.0  # dB over the floor, which steady noise does not reach
PAUSE = 15  # steps
LEAD = 0.3  # seconds of a pause that stay with the sound beside it
GAP = 10.0  # times less power than the speech beside it


class Activity:
    def __init__(self, power: NDArray[np.float32], samples: int) -> None:
        frames = max(samples // HOP, 1)
        starts = np.arange(0, max(frames - STEP // 2, 1), STEP)
        bands = np.add.reduceat(power[:, :frames], _BANDS, 0)[:-1]
        energy = np.add.reduceat(bands, starts, 1) / np.diff(starts, append=frames) / _FULL_SCALE
        levels = 10 * np.log10(np.maximum(energy, 1e-20))  # (bands, steps)
        # A step's floor is the highest level that is held throughout some stretch around it.
        span = min(STEADY, len(starts))
        held = np.pad(sliding_window_view(levels, span, 1).min(2), ((0, 0), (span - 1, span - 1)), "edge")
        self._sound = ((levels > sliding_window_view(held, span, 1).max(2) + RISE) & (levels > INAUDIBLE)).any(0)
        self.peak = float(levels.max())
        self._quiet = ~self._sound & (levels.max(0) < max(LOUD, self.peak - BELOW))
        self._power = np.convolve(np.pad(energy.sum(0), 1, "edge"), np.ones(3), "valid")  # too long for a consonant

    def seconds(self, start: float = 0.0, end: float = 30.0) -> float:
        """How much sound there is between two times."""
        return int(self._sound[max(round(start / SECONDS), 0) : round(end / SECONDS)].sum()) * SECONDS

    def onset(self) -> float:
        """When the quiet at its start ends."""
        return int(self._quiet.argmin()) * SECONDS

    def last_pause(self) -> float:
        """When the last long pause ends, or 0."""
        starts = np.flatnonzero(sliding_window_view(np.pad(self._quiet, (PAUSE, 0)), PAUSE).all(1))
        return int(starts.max(initial=0)) * SECONDS

    def without_pauses(self, start: float, end: float) -> tuple[float, float]:
        """Two times, each moved inwards past a long pause. Whisper often counts one as part of the phrase beside it."""
        first = round(start / SECONDS)
        if not len(steps := first + np.flatnonzero(~self._quiet[first : round(end / SECONDS)])):
            return start, end
        onset, offset, pause = int(steps[0]) * SECONDS, int(steps[-1] + 1) * SECONDS, PAUSE * SECONDS
        return onset - LEAD if onset - start > pause else start, offset + LEAD if end - offset > pause else end

    def nearest_gap(self, time: float, reach: float) -> float:
        """`time`, or if that is within a word, the nearest gap between words within `reach` seconds."""
        centres = (np.arange(len(self._power)) + 0.5) * SECONDS
        distances = abs(centres - time)
        (near,) = (distances <= reach).nonzero()
        if not len(near) or self._power[near].min() * GAP >= self._power[distances.argmin()]:
            return time
        gaps = near[self._power[near] <= 2 * self._power[near].min()]
        return float(centres[gaps[distances[gaps].argmin()]])
