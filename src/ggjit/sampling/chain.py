"""llama.cpp's samplers in any order: top-n-sigma, typical, XTC, dynamic temperature, Mirostat and infill among them.

Each takes the candidates that are left, as ids in ascending order and their logits in f64, and returns those that it
keeps. A request that uses none of these takes the faster `Filters` instead.
"""

import math
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggjit.sampling.filters import COLDEST, Filters, largest
from ggjit.sampling.options import Sampling
from ggjit.sampling.penalties import Penalties
from ggjit.text import Tokenizer

Ids = NDArray[np.intp]
Floats = NDArray[Any]
Kept = tuple[Ids, Floats]

ZIPF_TOKENS = 100  # from which Mirostat 1 estimates how fast the probabilities fall
MERGED_TOKENS = 128  # the infill sampler compares each pair of this many; llama.cpp's clients leave it 40
LEAST_TEXT = 0.2  # the probability that the infill sampler asks of a text token


class Chain:
    """For one request. A token in `ends` finishes the answer."""

    def __init__(
        self,
        sampling: Sampling,
        stages: Sequence[str],
        prompt: Sequence[int],
        vocab_size: int,
        tokenizer: Tokenizer | None,
        ends: Collection[int],
    ) -> None:
        self._sampling, self._first, self._vocab_size = sampling, stages[0], vocab_size
        self._tokenizer, self._ends = tokenizer, sorted(ends)
        self._penalties = {
            name: Penalties(sampling, [name], prompt, tokenizer, {}) for name in {"penalties", "dry"} & {*stages}
        }
        self._stages: list[Callable[[Ids, Floats], Kept]] = [
            partial(self._penalized, name) if name in self._penalties else getattr(self, f"_{name}") for name in stages
        ]
        # XTC's own numbers, one for each token: sampling again, as after a constraint's refusal, must not use one up.
        self._random = np.random.default_rng(None if sampling.seed is None else [sampling.seed, 1])
        self._chance = self._random.random()
        self.mu, self._surprise = 2.0 * sampling.mirostat_tau, 0.0  # Mirostat's, in bits

    def takes_shortlist(self, size: int) -> bool:
        """Whether that many top logits may be all that the first sampler keeps."""
        return self._first == "min_p" or (self._first == "top_k" and self._sampling.top_k <= size)

    def sample_shortlist(self, ids: list[int], logits: list[float], ceiling: float, draw: float) -> int | None:
        """The token, from the top logits and a `ceiling` on the rest. None if the rest could change it."""
        if self._first == "top_k":
            enough = len(ids) >= self._sampling.top_k
        else:
            enough = self._first == "min_p" and ceiling < logits[0] + math.log(self._sampling.min_p)
        if not enough and ceiling > -math.inf:
            return None
        order = np.argsort(ids)
        return self.sample(np.array(ids)[order], np.array(logits)[order], draw)

    def sample(self, ids: Ids, logits: Floats, draw: float) -> int:
        ids, logits = self.candidates(ids, logits)
        with np.errstate(over="ignore"):
            gaps = (logits - logits.max()).astype(np.float32)
        place = Filters(1.0, gaps.size, 1.0, 0.0).sample_row(gaps, draw)
        if self._sampling.mirostat:
            self._surprise = -_log_softmax(logits)[place] / math.log(2)
        return int(ids[place])

    def candidates(self, ids: Ids, logits: Floats) -> Kept:
        """The tokens that are left to draw from, and their logits. A banned token is no candidate."""
        if logits.min() == -math.inf:
            ids, logits = _where(ids, logits, logits > -math.inf)
        logits = logits.astype(np.float64)
        for stage in self._stages:
            ids, logits = stage(ids, logits)
        return ids, logits

    def accept(self, token: int) -> None:
        """Takes the latest sample as the answer's next token."""
        self.mu -= self._sampling.mirostat_eta * (self._surprise - self._sampling.mirostat_tau)
        self._chance = self._random.random()
        for each in self._penalties.values():
            each.add(token)

    def _penalized(self, name: str, ids: Ids, logits: Floats) -> Kept:
        row: Floats = np.zeros(self._vocab_size)
        row[ids] = logits
        self._penalties[name].apply(row)
        return ids, _finite(row[ids])

    def _top_n_sigma(self, ids: Ids, logits: Floats) -> Kept:
        return _where(ids, logits, logits >= logits.max() - self._sampling.top_n_sigma * logits.std())

    def _top_k(self, ids: Ids, logits: Floats) -> Kept:
        return _best(ids, logits, int(self._sampling.top_k))

    def _typ_p(self, ids: Ids, logits: Floats) -> Kept:
        """Keeps the tokens whose surprise is nearest to the entropy."""
        logs = _log_softmax(logits)
        order = np.abs(logs + _entropy(logs)).argsort(kind="stable")
        count = np.exp(logs[order]).cumsum().searchsorted(self._sampling.typical_p, "right") + 1
        return _where(ids, logits, np.sort(order[:count]))

    def _top_p(self, ids: Ids, logits: Floats) -> Kept:
        running = np.exp(np.sort(logits)[::-1] - logits.max()).cumsum()
        return _best(ids, logits, int(running.searchsorted(self._sampling.top_p * running[-1])) + 1)

    def _min_p(self, ids: Ids, logits: Floats) -> Kept:
        return _where(ids, logits, logits >= logits.max() + math.log(self._sampling.min_p))

    def _xtc(self, ids: Ids, logits: Floats) -> Kept:
        """Of the tokens that reach the threshold, keeps only the least likely."""
        if self._chance >= self._sampling.xtc_probability:
            return ids, logits
        kept = np.exp(_log_softmax(logits)) < self._sampling.xtc_threshold
        if (above := np.flatnonzero(~kept)[::-1]).size:
            kept[above[logits[above].argmin()]] = True
        return _where(ids, logits, kept)

    def _temperature(self, ids: Ids, logits: Floats) -> Kept:
        temperature, spread = float(self._sampling.temperature), float(self._sampling.dynatemp_range)
        if spread and ids.size > 1 and not self._sampling.mirostat:
            lowest, share = max(temperature - spread, 0), min(_entropy(_log_softmax(logits)) / math.log(ids.size), 1)
            temperature = lowest + (temperature + spread - lowest) * share**self._sampling.dynatemp_exponent
        return (ids, _finite(logits / max(temperature, COLDEST))) if temperature else _best(ids, logits, 1)

    def _mirostat(self, ids: Ids, logits: Floats) -> Kept:
        if self._sampling.mirostat == 2:  # keeps the tokens whose surprise is at most mu
            kept = _log_softmax(logits) >= -self.mu * math.log(2)
            return _where(ids, logits, kept) if kept.any() else _best(ids, logits, 1)
        # Fits Zipf's law to the top tokens, and keeps as many as would then give a surprise of mu.
        top = logits[largest(logits, ZIPF_TOKENS)]
        steps = np.log1p(1 / np.arange(1, top.size))
        with np.errstate(all="ignore"):
            power = (steps * (top[:-1] - top[1:])).sum() / (steps * steps).sum()
            count = ((power - 1) * np.exp2(self.mu) / (1 - self._vocab_size ** (1 - power))) ** (1 / power)
        return _best(ids, logits, int(min(count, ids.size)) if count >= 1 else 1)

    def _infill(self, ids: Ids, logits: Floats) -> Kept:
        """Ends the answer if an end token is at all likely, or if no text is."""
        tokenizer, shares, ending = self._tokenizer, np.exp(_log_softmax(logits)), np.isin(ids, self._ends)
        if ending.any() and 3 * shares[ending].sum() * ids.size > shares[~ending].sum():
            return _where(ids, logits, ending)
        # Where one token's text begins another's, the likelier takes the probability of both.
        top = largest(logits, MERGED_TOKENS).tolist()
        pieces = {at: tokenizer.piece(ids[at], False) for at in top if tokenizer and ids[at] < len(tokenizer)}
        for one, start in pieces.items():
            for other in (at for at, piece in pieces.items() if at != one and start and piece.startswith(start)):
                if shares[one] and shares[other]:
                    kept, merged = (other, one) if shares[other] > shares[one] else (one, other)
                    shares[kept], shares[merged] = shares[kept] + shares[merged], 0
        likely = (shares >= LEAST_TEXT) & ~ending
        if not likely.any():
            if not (tokenizer and self._ends):
                return _best(ids, logits, 1)
            return np.array([tokenizer.eos if tokenizer.eos in self._ends else self._ends[0]]), np.zeros(1)
        likely &= shares >= shares[likely | ending].sum() / (likely.sum() + 1)
        return _where(ids, logits, likely | (ending & (shares > 0)))


def _where(ids: Ids, logits: Floats, kept: NDArray[Any]) -> Kept:
    return ids[kept], logits[kept]


def _best(ids: Ids, logits: Floats, count: int) -> Kept:
    """The `count` likeliest. Ties go to the lower id."""
    if count >= ids.size:
        return ids, logits
    kept = logits > (edge := np.partition(logits, -count)[-count])
    kept[np.flatnonzero(logits == edge)[: count - np.count_nonzero(kept)]] = True
    return _where(ids, logits, kept)


def _finite(logits: Floats) -> Floats:
    """Keeps logits where their squares are finite too, however many stages scale them."""
    return logits.clip(-1e100, 1e100)


def _log_softmax(logits: Floats) -> Floats:
    gaps: Floats = logits - logits.max()
    return gaps - math.log(np.exp(gaps).sum())


def _entropy(logs: Floats) -> float:
    return -float((np.exp(logs) * logs).sum())
