"""The online softmax of a thread that works alone, with keys as lanes."""

import operator
from collections.abc import Callable

from ggjit import lang
from ggjit.lang import F32, Value


class Softmax:
    """For each of some rows: the largest score so far, the sum of weights, and what the last stretch shrank that by."""

    def __init__(self, rows: int, keys: int) -> None:
        self.scores, self.keys = lang.array(F32, rows * keys), keys
        self.peaks, self.weights, self.shrinks = (lang.array(F32, rows) for _ in range(3))

    def begin(self, row: Value, floor: float) -> None:
        self.peaks[row], self.weights[row] = lang.const(floor, F32), lang.const(0.0, F32)

    def at(self, row: Value, key: Value) -> Value:
        return lang.ramp(row * self.keys + key, lang.capabilities().lanes)

    def add(self, row: Value, seen: Value, score: Callable[[Value], Value] | None = None) -> None:
        """Turns a stretch of scores into weights. They are in `scores` already, or `score(key)` is a vector of them."""
        scores, lanes = self.scores, lang.capabilities().lanes
        highest, total = lang.Var(lang.splat(self.peaks[row], lanes)), lang.Var(lang.const(0.0, F32.vector(lanes)))
        with lang.loop(0, seen, lanes) as key:
            if score:
                scores[self.at(row, key)] = score(key)
            highest.value = lang.maximum(scores[self.at(row, key)], highest.value)
        peak = lang.across_lanes(highest.value, lang.maximum)
        with lang.loop(0, seen, lanes) as key:
            scores[self.at(row, key)] = weight = lang.exp(scores[self.at(row, key)] - peak)
            total.value += weight
        self.shrinks[row] = shrink = lang.exp(self.peaks[row] - peak)
        self.peaks[row] = peak
        self.weights[row] = self.weights[row] * shrink + lang.across_lanes(total.value, operator.add)
