"""Choosing the next token. The filters apply in llama.cpp's order: top-k, top-p, min-p, then the temperature."""

import math
import numbers
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ggjit.errors import ArgumentError, FormatError
from ggjit.text import Tokenizer

COLUMNS = 2048
MAX_TEMPERATURE = 1_000_000  # as good as uniform


def check_number(name: str, value: object, lowest: float, highest: float = math.inf, whole: bool = False) -> None:
    if not isinstance(value, numbers.Integral if whole else numbers.Real) or not lowest <= value <= highest:  # type: ignore[operator]
        span = f"of at least {lowest}" if highest == math.inf else f"from {lowest} to {highest}"
        raise ArgumentError(f"{name} must be {'an integer' if whole else 'a number'} {span}, not {value!r:.60}")


LogitsProcessor = Callable[[Sequence[int], NDArray[np.float32]], ArrayLike]


@dataclass(frozen=True)
class Sampling:
    """A temperature of 0 is greedy; a top_k of 0, a top_p of 1 and a min_p of 0 switch those filters off."""

    temperature: float = 0.8
    top_k: int = 40
    top_p: float = 0.95
    min_p: float = 0.05
    seed: int | None = None
    _: KW_ONLY
    repeat_penalty: float = 1.0
    repeat_last_n: int = 64  # -1 is the whole sequence
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None
    logits_processor: LogitsProcessor | Sequence[LogitsProcessor] | None = None
    logprobs: int | None = None  # how many alternatives come with each token's
    json_schema: Mapping[str, Any] | str | type | None = None
    regex: str | None = None
    grammar: str | None = None

    def __post_init__(self) -> None:
        check_number("temperature", self.temperature, 0, MAX_TEMPERATURE)
        check_number("top_k", self.top_k, -1, whole=True)
        check_number("top_p", self.top_p, 0, 1)
        check_number("min_p", self.min_p, 0, 1)
        if self.seed is not None:
            check_number("seed", self.seed, 0, whole=True)


@dataclass(frozen=True)
class TokenLogprob:
    """The natural log of a token's probability, in the model's own distribution."""

    token: int
    logprob: float
    top: tuple[tuple[int, float], ...] = ()  # the likeliest tokens in its place with theirs, likeliest first


class Choice(NamedTuple):
    token: int
    logprob: TokenLogprob | None = None


class Sampler:
    """Chooses one answer's tokens: it is called once for each, in order. A token in `ends` finishes the answer."""

    def __init__(
        self,
        sampling: Sampling,
        prompt: Sequence[int],
        vocab_size: int,
        tokenizer: Tokenizer | None = None,
        ends: Collection[int] = (),
    ) -> None:
        self._temperature, self._top_k = float(sampling.temperature), int(sampling.top_k)
        self._top_p, self._min_p = float(sampling.top_p), float(sampling.min_p)
        self._random = np.random.default_rng(sampling.seed)
        self.done = False  # whether a constraint can accept nothing more

    def __call__(self, logits: NDArray[np.float32]) -> Choice:
        best = int(logits.argmax())  # or the first NaN
        if not math.isfinite(logits[best]):
            raise FormatError("the model's logits are not finite; its weights may be damaged")
        if self._temperature == 0:
            return Choice(best)
        ids = _largest(logits, self._top_k if 0 < self._top_k < logits.size else logits.size)
        gaps = logits[ids].astype(np.float64)
        gaps -= gaps[0]
        odds = np.exp(gaps)
        running = odds.cumsum()
        kept = min(running.searchsorted(self._top_p * running[-1]) + 1, np.count_nonzero(odds >= self._min_p))
        running = np.exp(gaps[:kept] / max(self._temperature, 1e-30)).cumsum()
        return Choice(int(ids[running.searchsorted(self._random.random() * running[-1])]))


def _largest(logits: NDArray[np.float32], count: int) -> NDArray[np.intp]:
    """The ids of the `count` largest logits, largest first."""
    if count > COLUMNS or logits.size < COLUMNS:
        return np.argsort(-logits, kind="stable")[:count]
    # `count` columns reach the `count`th largest of the columns' maxima, so nothing below it is needed. Two vectorized
    # passes are several times faster than partitioning a whole vocabulary.
    peaks = logits[: logits.size // COLUMNS * COLUMNS].reshape(-1, COLUMNS).max(axis=0)
    ids = np.flatnonzero(logits >= np.partition(peaks, -count)[-count])
    return ids[np.argsort(-logits[ids], kind="stable")[:count]]
