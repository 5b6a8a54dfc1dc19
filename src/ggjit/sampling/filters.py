"""Drawing a token. The filters apply in llama.cpp's order: top-k, top-p, min-p, then the temperature.

Tokens are ranked by logit, and equals by id. A draw is a `share` from 0 to 1, which picks the token at that point of
the ranked distribution. So the first few of the ranking often settle it, and every way to find them gives one token.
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

    def among_leaders(self, logits: Sequence[float], ceiling: float, share: float) -> int | None:
        """The drawn rank, given the first of the ranking and that no other is above `ceiling`. None if others matter.

        It is plain Python because a pass leaves the caches cold, and each NumPy call then costs more than all of this.
        """
        if self.temperature == 0:
            return 0
        best, logits = logits[0], logits[: self.top_k]
        odds, unseen, edge = [math.exp(x - best) for x in logits], self.top_k - len(logits), math.exp(ceiling - best)
        kept = bisect_right(odds, -self.min_p, key=operator.neg)
        if unseen and ceiling > -math.inf and edge >= self.min_p:
            kept += 1  # or more
        if self.top_p < 1:
            running = list(accumulate(odds))
            least = bisect_left(running, self.top_p * running[-1]) + 1
            if least < kept and bisect_left(running, self.top_p * (running[-1] + unseen * edge)) >= least:
                return None
            kept = min(kept, least)
        if kept > len(logits):
            return None
        temperature = max(self.temperature, COLDEST)
        running = list(accumulate([math.exp((x - best) / temperature) for x in logits[:kept]]))
        return bisect_left(running, share * running[-1])

    def of_row(self, row: Logits, share: float) -> int:
        """The drawn place in a row that has a finite largest logit. It sorts only those that the draw can reach."""
        if self.temperature == 0:
            return int(row.argmax())
        if self.top_k < row.size:
            ids = largest(row, self.top_k)
            return int(ids[self._rank(row[ids], None, share)])
        best, temperature = row.max(), max(self.temperature, COLDEST)
        if self.top_p == 1 and self.min_p == 0:
            total = total_odds(row, best, temperature)
            logits = _sorted_from(row, best, temperature, (1 - share) * total / row.size)
            running = np.exp((logits.astype(np.float64) - best) / temperature).cumsum()
            rank = min(int(running.searchsorted(share * total)), len(logits) - 1)
        else:
            total = total_odds(row, best) if self.top_p < 1 else 0.0
            # Tokens with less than these odds cannot together make up what top-p cuts off.
            logits = _sorted_from(row, best, 1.0, max(self.min_p, (1 - self.top_p) * total / row.size))
            rank = self._rank(logits, total, share)
        return int(np.flatnonzero(row == logits[rank])[rank - np.count_nonzero(logits > logits[rank])])

    def _rank(self, logits: Logits, total: float | None, share: float) -> int:
        """`total` is the sum of the odds that top-p takes its part of, if `logits` lacks some of them."""
        gaps = logits.astype(np.float64) - logits[0]
        odds = np.exp(gaps)
        kept = int(np.count_nonzero(odds >= self.min_p))
        if self.top_p < 1:
            running = odds.cumsum()
            kept = min(kept, int(running.searchsorted(self.top_p * (total or running[-1]))) + 1)
        running = np.exp(gaps[:kept] / max(self.temperature, COLDEST)).cumsum()
        return int(running.searchsorted(share * running[-1]))


def total_odds(row: Logits, best: np.float32, temperature: float = 1.0) -> float:
    """The sum of all tokens' probabilities, as multiples of the best one's."""
    with np.errstate(over="ignore", under="ignore"):
        gaps = row - best
        if temperature != 1:
            gaps /= temperature
        return float(np.exp(gaps, out=gaps).sum(dtype=np.float64))


def _sorted_from(row: Logits, best: np.float32, temperature: float, odds: float) -> Logits:
    """The logits with at least half these `odds`, which leaves room for rounding, largest first."""
    floor = float(best) + temperature * math.log(odds / 2) if odds / 2 else -math.inf
    return np.sort(row.compress(row >= max(floor, float(LOWEST))))[::-1]


def largest(row: Logits, count: int) -> NDArray[np.intp]:
    """The first `count` ids of the ranking, without those at minus infinity. There are none if the row holds a NaN."""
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
