"""Whether efficiency cores help a piece of work, found from the times of its own runs.

They add to a prompt's speed. In generation the fast cores alone may saturate the memory, and then slow ones only delay
the end of each kernel. No thread is pinned: each system puts busy threads on its fastest free cores.
"""

import math
from collections.abc import Sequence
from statistics import median

TRIAL_RUNS = 7  # of each count. The median passes over the first few, in which the system moves threads.
LOST, LOST_SECONDS = 1.2, 0.1  # a trial ends early once two runs or more, and this long, are all this much slower
GAIN = 1.03  # that slower cores must bring
FIRST_REST, LONGEST_REST = 64, 2048  # runs between one round of trials and the next


class ThreadTuner:
    """Tries each count of threads in turn, the most first, and keeps the best. Later rounds correct a noisy one."""

    def __init__(self, counts: Sequence[int]) -> None:
        self._counts, self.threads = counts, max(counts)  # `threads` is for the next run
        self._samples: list[float] = []
        self._medians: dict[int, float] = {}
        self._resting, self._rest = 0, FIRST_REST

    def record(self, seconds: float) -> None:
        """Takes the time of a run on `threads`."""
        if self._resting:
            self._resting -= 1
            if not self._resting:
                self.threads = max(self._counts)
            return
        samples, medians = [*self._samples, seconds], self._medians
        slower = min(samples) > LOST * min(medians.values(), default=math.inf)
        lost = slower and len(samples) > 1 and sum(samples) > LOST_SECONDS
        if len(samples) < TRIAL_RUNS and not lost:
            self._samples = samples
            return
        self._samples, medians[self.threads] = [], median(samples)
        if not lost and (fewer := [count for count in self._counts if count < self.threads]):
            self.threads = max(fewer)
        else:
            self.threads = min(count for count, each in medians.items() if each <= GAIN * min(medians.values()))
            self._medians, self._resting, self._rest = {}, self._rest, min(4 * self._rest, LONGEST_REST)
