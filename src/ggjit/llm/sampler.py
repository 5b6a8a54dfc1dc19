"""Choosing the next token. The filters apply in llama.cpp's order: top-k, top-p, min-p, then the temperature."""

import math
import numbers

import numpy as np
from numpy.typing import NDArray

from ggjit.errors import ArgumentError, FormatError

COLUMNS = 2048
MAX_TEMPERATURE = 1_000_000  # as good as uniform


def check_number(name: str, value: object, lowest: float, highest: float = math.inf, whole: bool = False) -> None:
    if not isinstance(value, numbers.Integral if whole else numbers.Real) or not lowest <= value <= highest:  # type: ignore[operator]
        span = f"of at least {lowest}" if highest == math.inf else f"from {lowest} to {highest}"
        raise ArgumentError(f"{name} must be {'an integer' if whole else 'a number'} {span}, not {value!r:.60}")


class Sampler:
    """A temperature of 0 is greedy; a top_k of 0, a top_p of 1 and a min_p of 0 switch those filters off."""

    def __init__(self, temperature: float, top_k: int, top_p: float, min_p: float, seed: int | None) -> None:
        check_number("temperature", temperature, 0, MAX_TEMPERATURE)
        check_number("top_k", top_k, -1, whole=True)
        check_number("top_p", top_p, 0, 1)
        check_number("min_p", min_p, 0, 1)
        if seed is not None:
            check_number("seed", seed, 0, whole=True)
        self._temperature, self._top_k, self._top_p, self._min_p = (
            float(temperature),
            int(top_k),
            float(top_p),
            float(min_p),
        )
        self._random = np.random.default_rng(seed)

    def __call__(self, logits: NDArray[np.float32]) -> int:
        best = int(logits.argmax())  # or the first NaN
        if not math.isfinite(logits[best]):
            raise FormatError("the model's logits are not finite; its weights may be damaged")
        if self._temperature == 0:
            return best
        ids = _largest(logits, self._top_k if 0 < self._top_k < logits.size else logits.size)
        gaps = logits[ids].astype(np.float64)
        gaps -= gaps[0]
        odds = np.exp(gaps)
        running = odds.cumsum()
        kept = min(running.searchsorted(self._top_p * running[-1]) + 1, np.count_nonzero(odds >= self._min_p))
        running = np.exp(gaps[:kept] / max(self._temperature, 1e-30)).cumsum()
        return int(ids[running.searchsorted(self._random.random() * running[-1])])


def _largest(logits: NDArray[np.float32], count: int) -> NDArray[np.intp]:
    """The ids of the `count` largest logits, largest first."""
    if count > COLUMNS or logits.size < COLUMNS:
        return np.argsort(-logits, kind="stable")[:count]
    # `count` columns reach the `count`th largest of the columns' maxima, so nothing below it is needed. Two vectorized
    # passes are several times faster than partitioning a whole vocabulary.
    peaks = logits[: logits.size // COLUMNS * COLUMNS].reshape(-1, COLUMNS).max(axis=0)
    ids = np.flatnonzero(logits >= np.partition(peaks, -count)[-count])
    return ids[np.argsort(-logits[ids], kind="stable")[:count]]
