"""Samples a token from logits. The filters apply in llama.cpp's order: top-k, top-p, min-p, then the temperature.

Tokens are ranked by logit, and ties by id. A `draw` is a uniform random number from 0 to 1, which picks the token at
that point of the ranked distribution. So the top few logits often decide the token, and every path here gives the same
one. A token's weight is its probability divided by the best token's.
"""

import math
import operator
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

Logits = NDArray[np.float32]

COLUMNS = 1024
COLDEST = 1e-30  # a temperature that f32 can still divide by
LOWEST = np.finfo(np.float32).min


@dataclass(frozen=True)
class Filters:
    temperature: float
    top_k: int  # at least 1; the size of the vocabulary switches it off
    top_p: float
    min_p: float

    def sample_shortlist(self, logits: Sequence[float], ceiling: float, draw: float) -> int | None:
        """The sampled rank, from the top logits and a `ceiling` on the rest. None if the rest could change it.

        It is plain Python because a forward pass leaves the CPU's caches cold, and one NumPy call then costs more.
        """
        if self.temperature == 0:
            return 0
        best, logits = logits[0], logits[: self.top_k]
        weights, unseen, edge = [math.exp(x - best) for x in logits], self.top_k - len(logits), math.exp(ceiling - best)
        kept = bisect_right(weights, -self.min_p, key=operator.neg)
        if unseen and ceiling > -math.inf and edge >= self.min_p:
            kept += 1  # or more
        if self.top_p < 1:
            running = list(accumulate(weights))
            least = bisect_left(running, self.top_p * running[-1]) + 1
            if least < kept and bisect_left(running, self.top_p * (running[-1] + unseen * edge)) >= least:
                return None
            kept = min(kept, least)
        if kept > len(logits):
            return None
        temperature = max(self.temperature, COLDEST)
        running = list(accumulate([math.exp((x - best) / temperature) for x in logits[:kept]]))
        return bisect_left(running, draw * running[-1])

    def sample_row(self, row: Logits, draw: float) -> int:
        """The sampled index in a row whose largest logit is finite. Sorts only the logits that the draw can reach."""
        if self.temperature == 0:
            return int(row.argmax())
        if self.top_k < row.size:
            ids = largest(row, self.top_k)
            return int(ids[self._rank(row[ids], None, draw)])
        best, temperature = row.max(), max(self.temperature, COLDEST)
        if self.top_p == 1 and self.min_p == 0:
            total = total_weight(row, best, temperature)
            logits = _sorted_from(row, best, temperature, (1 - draw) * total / row.size)
            running = np.exp((logits.astype(np.float64) - best) / temperature).cumsum()
            rank = min(int(running.searchsorted(draw * total)), len(logits) - 1)
        else:
            total = total_weight(row, best) if self.top_p < 1 else 0.0
            # Tokens below this weight cannot together make up what top-p cuts off.
            logits = _sorted_from(row, best, 1.0, max(self.min_p, (1 - self.top_p) * total / row.size))
            rank = self._rank(logits, total, draw)
        return int(np.flatnonzero(row == logits[rank])[rank - np.count_nonzero(logits > logits[rank])])

    def _rank(self, logits: Logits, total: float | None, draw: float) -> int:
        """`total` is the whole row's weight, for top-p, if `logits` is only a part of the row."""
        gaps = logits.astype(np.float64) - logits[0]
        weights = np.exp(gaps)
        kept = int(np.count_nonzero(weights >= self.min_p))
        if self.top_p < 1:
            running = weights.cumsum()
            kept = min(kept, int(running.searchsorted(self.top_p * (total or running[-1]))) + 1)
        running = np.exp(gaps[:kept] / max(self.temperature, COLDEST)).cumsum()
        return int(running.searchsorted(draw * running[-1]))


def total_weight(row: Logits, best: np.float32, temperature: float = 1.0) -> float:
    """The sum of all tokens' probabilities, as multiples of the best one's."""
    with np.errstate(over="ignore", under="ignore"):
        gaps = row - best
        if temperature != 1:
            gaps /= temperature
        return float(np.exp(gaps, out=gaps).sum(dtype=np.float64))


def _sorted_from(row: Logits, best: np.float32, temperature: float, weight: float) -> Logits:
    """The logits with at least half this `weight`, which leaves room for rounding, largest first."""
    floor = float(best) + temperature * math.log(weight / 2) if weight / 2 else -math.inf
    return np.sort(row.compress(row >= max(floor, float(LOWEST))))[::-1]


def largest(row: Logits, count: int) -> NDArray[np.intp]:
    """The ids of the `count` largest logits, best first, without any at minus infinity. Empty if there is a NaN."""
    if count > COLUMNS // 4 or row.size < COLUMNS:
        peaks = row.copy()
    else:
        # `count` columns reach the `count`th largest of the columns' maxima, so nothing below it is needed. Two
        # vectorized passes are several times faster than partitioning a whole vocabulary.
        rest = row.size % COLUMNS
        peaks = np.maximum.reduce(row[: row.size - rest].reshape(-1, COLUMNS))
        if rest:
            np.maximum(peaks[:rest], row[-rest:], out=peaks[:rest])
    first = max(peaks.size - count, 0)
    peaks.partition(first)
    if math.isnan(np.maximum.reduce(peaks[first:])):
        return np.empty(0, np.intp)
    ids = (row >= max(peaks[first], LOWEST)).nonzero()[0]
    return ids[(-row[ids]).argsort(kind="stable")[:count]]
