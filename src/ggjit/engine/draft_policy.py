"""Decides how many draft tokens pay, from how often drafts are accepted and from what passes are seen to cost.

Every cost is in plain passes: passes of the same sequences with one token each. Such a ratio stays true while the
context grows or the machine gets busy, which a time in seconds would not.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

FIRST_SLOPE = 0.3  # what a second token is taken to cost until it is measured
# A batch may have a fixed cost, so a few extra tokens are never taken to show that a long, sure draft would lose too.
FEW_TOKENS, MAX_SLOPE = 3, 0.8
PLAIN_EVERY = 48  # passes, after which a plain one is timed again
FORGET_EVERY = 128  # passes, after which each size loses its oldest measurement, so that it is tried again in the end
MARGIN = 0.05  # tokens that a pass must be expected to gain
PRIOR_WEIGHT, DECAY = 4.0, 0.95  # a prior counts as 4 tokens, and an estimate follows about the last 20
PATIENCE, MAX_CREDIT = 8.0, 64.0  # plain passes that a draft model may lose, and that its past gains may excuse
REST_RATIO, MAX_REST = 50, 1 << 14  # it rests for 50 times what it lost, so retrying costs 2%


def median(values: Iterable[float]) -> float:
    """The lower of two middle values, since noise only makes a pass slower."""
    ordered = sorted(values)
    return ordered[(len(ordered) - 1) // 2]


class PassCosts:
    """The cost of a pass, by its number of sequences and of extra tokens."""

    def __init__(self) -> None:
        self._ratios: dict[tuple[int, int], deque[float]] = defaultdict(lambda: deque(maxlen=5))
        self._slopes: dict[int, deque[float]] = defaultdict(lambda: deque(maxlen=7))
        self._plain: dict[int, tuple[int, list[float]]] = {}  # the last plain pass's number, and the last three times
        self._passes = 0

    def plain_seconds(self, sequences: int) -> float:
        """The time of a plain pass, or 0 if the next pass must be plain so that it can be timed."""
        number, seconds = self._plain.get(sequences, (-PLAIN_EVERY, []))
        return median(seconds) if self._passes - number < PLAIN_EVERY else 0.0

    def slope(self, sequences: int) -> float:
        """The typical cost of one extra token."""
        first = FIRST_SLOPE / (1 + FIRST_SLOPE * (sequences - 1))
        return median([first, *self._slopes[sequences]])

    def least_chance(self, sequences: int) -> float:
        """A token that is less likely is not worth weighing: it would repay under half of its typical cost."""
        return self.slope(sequences) * sequences / 2

    def of(self, sequences: int, extra: int, slope: float) -> float:
        guess, seen = 1 + slope * extra, self._ratios.get((sequences, extra))
        return median([guess, *seen]) if seen else guess

    def retime(self) -> None:
        """Has a plain pass timed anew, because the work or the machine has changed."""
        self._plain.clear()

    def observe(self, sequences: int, extra: int, seconds: float) -> None:
        plain, self._passes = self.plain_seconds(sequences), self._passes + 1
        if not self._passes % FORGET_EVERY:
            for seen in filter(None, (*self._ratios.values(), *self._slopes.values())):
                seen.popleft()
        if not extra:
            self._plain[sequences] = self._passes, [*self._plain.get(sequences, (0, []))[1][-2:], seconds]
        elif plain:
            if not 0.5 < seconds / plain / self.of(sequences, extra, self.slope(sequences)) < 2:
                self.retime()  # so that a noisy moment spoils one measurement, and not all
            ratio = max(seconds / plain, 1.0)
            self._ratios[sequences, extra].append(ratio)
            slope = (ratio - 1) / extra
            self._slopes[sequences].append(min(slope, MAX_SLOPE / sequences) if extra <= FEW_TOKENS else slope)


class Acceptance:
    """How often one request accepts a draft token. Tokens are grouped by their prior, the drafter's own estimate."""

    def __init__(self) -> None:
        self._counts: dict[float, tuple[float, float]] = {}  # hits and tries

    def chance(self, prior: float) -> float:
        hits, tries = self._counts.get(prior, (0.0, 0.0))
        return (hits + PRIOR_WEIGHT * prior) / (tries + PRIOR_WEIGHT)

    def observe(self, prior: float, accepted: bool) -> None:
        hits, tries = self._counts.get(prior, (0.0, 0.0))
        self._counts[prior] = DECAY * hits + accepted, DECAY * tries + 1


@dataclass(frozen=True)
class Offer:
    """What one sequence could draft."""

    chances: Sequence[float]  # of each token, if those before it are accepted
    behind: int = 0  # accepted tokens that a recurrent model must read again in this pass


def draft_lengths(offers: Sequence[Offer], costs: PassCosts, room: int, recurs: bool, step: float = 0.0) -> list[int]:
    """How much of each offer gives the most tokens for the time, with at most `room` draft tokens in all.

    There is an offer for each sequence of the pass. `step` is the cost of making the drafts one token longer. If the
    model `recurs`, a rejection also undoes the accepted tokens of the pass, which the next pass reads again.
    """
    sequences, slope, behind = len(offers), costs.slope(len(offers)), sum(each.behind for each in offers)
    tokens = []
    for number, offer in enumerate(offers):
        reached = 1.0
        for length, chance in enumerate(offer.chances, 1):
            undone = reached * (1 - chance) * (offer.behind + length) if recurs else 0.0
            reached *= chance
            tokens.append((-reached, length, number, undone))
    tokens.sort()
    best, count = (sequences + MARGIN) / costs.of(sequences, behind, slope), 0
    expected, again, longest = float(sequences), 0.0, 0
    for extra, (negated, length, _, undone) in enumerate(tokens[:room], 1):
        expected, again, longest = expected - negated, again + undone, max(longest, length)
        if (rate := expected / (costs.of(sequences, behind + extra, slope) + slope * again + step * longest)) > best:
            best, count = rate, extra
    lengths = [0] * sequences
    for _, length, number, _ in tokens[:count]:
        lengths[number] = length
    return lengths


class Backoff:
    """Rests a draft model that loses time. Unlike a lookup, it cannot be scored without being paid for."""

    def __init__(self) -> None:
        self.resting, self._rest = False, 0  # passes that are left of the rest
        self._credit = self._deferred = 0.0
        self._last_rest = 0

    def record(self, gain: float) -> None:
        """A large loss, such as reading a prompt or a noisy moment, counts in full only when a request ends."""
        counted = max(gain, -PATIENCE / 4)
        self._deferred += counted - gain
        self._add(counted)

    def tick(self) -> None:
        self._rest -= 1

    def settle(self) -> None:
        """A request has ended. Only now can a rest end, since in mid-answer the model would have all of it to read."""
        self.resting = self._rest > 0
        deferred, self._deferred = self._deferred, 0.0
        self._add(-deferred)

    def _add(self, gain: float) -> None:
        self._credit = min(self._credit + gain, MAX_CREDIT)
        if self._credit == MAX_CREDIT:
            self._last_rest = 0
        elif self._credit < -PATIENCE:
            rest = max(REST_RATIO * (self._deferred - self._credit), 2 * self._last_rest)
            self._rest = self._last_rest = int(min(rest, MAX_REST))
            self.resting = True
            self._credit = self._deferred = 0.0
