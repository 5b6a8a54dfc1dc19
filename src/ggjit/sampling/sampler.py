"""Choosing the next token: the bias, the penalties, the callbacks, a constraint, then the filters and the draw."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ggjit.errors import ArgumentError, FormatError, RangeError, UnsupportedError, check_number
from ggjit.sampling.filters import Filters, Logits, largest, total_weight
from ggjit.sampling.penalties import Penalties
from ggjit.text import Tokenizer

MAX_TEMPERATURE = 1_000_000  # as good as uniform
MAX_CHANGE = 1e15  # of a bias or a penalty: together they stay within f32
DRAWS = 64  # random numbers that are made at a time
SHORTLIST = 64  # top logits that are tried before the whole row is fetched
CHECKS = (4, 16, 44, SHORTLIST)  # after a constraint has checked this many tokens, see whether they decide the draw
CONSTRAINTS = ("json_schema", "regex", "grammar")

LogitsProcessor = Callable[[NDArray[np.int32], Logits], ArrayLike | None]


@dataclass(frozen=True)
class Sampling:
    """A request's sampling options. The defaults are llama.cpp's.

    A temperature of 0 is greedy; a top_k of 0, a top_p of 1 and a min_p of 0 switch those filters off.
    """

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
        check_number("repeat_penalty", self.repeat_penalty, 1 / MAX_CHANGE, MAX_CHANGE)
        check_number("repeat_last_n", self.repeat_last_n, -1, whole=True)
        check_number("presence_penalty", self.presence_penalty, -MAX_CHANGE, MAX_CHANGE)
        check_number("frequency_penalty", self.frequency_penalty, -MAX_CHANGE, MAX_CHANGE)
        if isinstance(self.logprobs, bool):  # as a switch, it asks for no alternatives
            object.__setattr__(self, "logprobs", 0 if self.logprobs else None)
        if self.logprobs is not None:
            check_number("logprobs", self.logprobs, 0, whole=True)
        self.bias()
        self.processors()
        self.constraint()

    def bias(self) -> dict[int, float]:
        if not isinstance(self.logit_bias, Mapping | None):
            raise ArgumentError(f"logit_bias must be a dict from token ids to numbers, not {self.logit_bias!r:.60}")
        checked = {}
        for key, bias in (self.logit_bias or {}).items():
            token = int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 20 else key  # as JSON has them
            check_number("a token id in logit_bias", token, 0, whole=True)
            bias = -math.inf if bias is False else bias  # llama.cpp's way to ban a token in JSON
            check_number(f"logit_bias[{token}]", bias, -math.inf, MAX_CHANGE)
            checked[int(token)] = float(bias) if bias > -1e38 else -math.inf
        return checked

    def processors(self) -> tuple[LogitsProcessor, ...]:
        given: Any = self.logits_processor
        each = () if given is None else tuple(given) if isinstance(given, list | tuple) else (given,)
        if not all(map(callable, each)):
            raise ArgumentError(f"logits_processor must be a function or a list of functions, not {given!r:.60}")
        return each

    def constraint(self) -> tuple[str, str] | None:
        """The name of the option that constrains the answer, and its text."""
        return self._constraint

    @cached_property
    def _constraint(self) -> tuple[str, str] | None:  # once, since rewriting a schema's patterns can be slow
        given = [name for name in CONSTRAINTS if getattr(self, name) is not None]
        if not given:
            return None
        if len(given) > 1:
            raise ArgumentError(f"an answer follows one constraint, but {' and '.join(given)} are given")
        if self.json_schema is not None:
            from ggjit.sampling.json_schema import schema_text

            return "json_schema", schema_text(self.json_schema)
        if not isinstance(source := getattr(self, given[0]), str):
            raise ArgumentError(f"{given[0]} must be a string, not {source!r:.60}")
        return given[0], source


@dataclass(frozen=True)
class TokenLogprob:
    """The natural log of a token's probability, in the model's own distribution."""

    token: int
    logprob: float
    top: tuple[tuple[int, float], ...] = ()  # the likeliest tokens in its place with theirs, likeliest first


class SampledToken(NamedTuple):
    token: int
    logprob: TokenLogprob | None = None


@dataclass(frozen=True)
class Shortlist:
    """The top logits of a row that is still on a device, and a function that fetches the whole row."""

    ids: list[int]
    logits: list[float]  # a NaN in the row counts as infinity
    whole: Callable[[], Logits] = field(repr=False)


class Guide(Protocol):
    """What a sampler asks of a constraint. `allowed` may list tokens that `allows` then turns down."""

    done: bool

    def allows(self, token: int) -> bool: ...
    def allowed(self) -> NDArray[np.intp]: ...
    def advance(self, token: int) -> None: ...


class Sampler:
    """Chooses one answer's tokens: it is called once for each, in order. A token in `ends` finishes the answer.

    `continuation` is the decoder's: whether a space in front of the answer is part of its text. The answer does not
    begin with a token of `banned_first`. A `guide` takes the place of the constraint in `sampling`.
    """

    def __init__(
        self,
        sampling: Sampling,
        prompt: Sequence[int],
        vocab_size: int,
        tokenizer: Tokenizer | None = None,
        ends: Collection[int] = (),
        continuation: bool = True,
        banned_first: Sequence[int] = (),
        guide: Guide | None = None,
    ) -> None:
        top_k, bias = int(sampling.top_k) if 0 < sampling.top_k < vocab_size else vocab_size, sampling.bias()
        if max(bias, default=0) >= vocab_size:
            raise RangeError(f"token id {max(bias)} in logit_bias is out of range for a vocabulary of {vocab_size}")
        if sum(each == -math.inf for each in bias.values()) == vocab_size:
            raise ArgumentError("logit_bias bans every token")
        self._filters = Filters(float(sampling.temperature), top_k, float(sampling.top_p), float(sampling.min_p))
        repeat = float(sampling.repeat_penalty), int(sampling.repeat_last_n)
        counted = float(sampling.presence_penalty), float(sampling.frequency_penalty)
        self._penalties, self.processors = Penalties(prompt, bias, *repeat, *counted), sampling.processors()
        self._vocab_size, self._alternatives = vocab_size, sampling.logprobs
        self._banned_next = [token for token in banned_first if token not in bias]
        self._random = np.random.default_rng(sampling.seed) if sampling.temperature else None
        self._draws: list[float] = []  # the next ones, last first
        self._constraint = guide
        if guide is None and (constraint := sampling.constraint()):
            if tokenizer is None:
                raise UnsupportedError(f"the model has no tokenizer, so {constraint[0]} cannot constrain its text")
            from ggjit.sampling import constraints

            self._constraint = constraints.Constraint(*constraint, tokenizer, ends, continuation)
        # Tokens that are only ever lowered cannot overtake a shortlist from outside it.
        self.needs_whole_row = not self._penalties.only_lower or bool(self.processors) or sampling.logprobs is not None

    @property
    def done(self) -> bool:
        """Whether a constraint can accept nothing more."""
        return self._constraint is not None and self._constraint.done

    def __call__(self, logits: Logits | Shortlist) -> SampledToken:
        """Samples the next token. It neither changes `logits` nor keeps them."""
        if self._random and not self._draws:
            self._draws = self._random.random(DRAWS).tolist()[::-1]
        draw = self._draws.pop() if self._random else 0.0
        token, logprob = None, None
        if isinstance(logits, Shortlist) and not (self.needs_whole_row or self._banned_next):
            token = self._from_shortlist(logits, draw)
        if token is None:
            row = logits.whole() if isinstance(logits, Shortlist) else logits
            token = self._from_row(self._apply_processors(row), draw)
            if self._alternatives is not None:
                logprob = token_logprob(row, token, int(self._alternatives))
        if self._penalties.active or self.processors:
            self._penalties.add(token)
        if self._constraint:
            self._constraint.advance(token)
        return SampledToken(token, logprob)

    def _from_shortlist(self, shortlist: Shortlist, draw: float) -> int | None:
        _check_finite(shortlist.logits[0])
        ceiling = shortlist.logits[-1]
        if not self._penalties.active:
            return self._from_ranked(shortlist.ids, shortlist.logits, ceiling, draw)
        ids, row = np.array(shortlist.ids), np.zeros(self._vocab_size, np.float32)
        row[ids] = shortlist.logits
        self._penalties.apply(row)
        ids = np.sort(ids[row[ids] > ceiling])
        ids = ids[(-row[ids]).argsort(kind="stable")]
        return self._from_ranked(ids.tolist(), row[ids].tolist(), ceiling, draw)

    def _from_ranked(self, ids: list[int], logits: list[float], ceiling: float, draw: float) -> int | None:
        """The token, if these top logits decide it. No other token's logit is above `ceiling`."""
        if self._constraint is None:
            rank = self._filters.sample_shortlist(logits, ceiling, draw) if ids else None
            return None if rank is None else ids[rank]
        allowed: list[int] = []
        for place, token in enumerate(ids):
            if logits[place] > -math.inf and self._constraint.allows(token):
                allowed.append(place)
            seen = place + 1
            if allowed and (seen in CHECKS or seen == len(ids) or not self._random):
                rest = logits[seen] if seen < len(ids) else ceiling
                if (rank := self._filters.sample_shortlist([logits[at] for at in allowed], rest, draw)) is not None:
                    return ids[allowed[rank]]
        return None

    def _apply_processors(self, row: Logits) -> Logits:
        if not (self._penalties.active or self.processors or self._banned_next):
            return row
        _check_finite(row.max())
        row = row.copy()
        if self._banned_next:
            row[self._banned_next], self._banned_next = -math.inf, []
        self._penalties.apply(row)
        for processor in self.processors:
            row = _processed(processor(self._penalties.ids.copy(), row), row)
        if not math.isfinite(row.max()):
            raise ArgumentError("logit_bias, the penalties and logits_processor leave no token with a finite logit")
        return row

    def _from_row(self, row: Logits, draw: float) -> int:
        if not self._random:
            best = int(row.argmax())  # or the first NaN
            _check_finite(row[best])
            if self._constraint is None or self._constraint.allows(best):
                return best
        if self._constraint or self._filters.top_k <= SHORTLIST:
            ids = largest(row, SHORTLIST if self._constraint else self._filters.top_k)
            logits = row[ids].tolist()
            _check_finite(logits[0] if logits else math.nan)
            if (token := self._from_ranked(ids.tolist(), logits, logits[-1], draw)) is not None:
                return token
        else:
            _check_finite(row.max())
        if self._constraint is None:
            return self._filters.sample_row(row, draw)
        ids = self._constraint.allowed()
        row = row[ids]
        while ids.size and row.max() > -math.inf:
            place = self._filters.sample_row(row, draw)
            if self._constraint.allows(int(ids[place])):
                return int(ids[place])
            row[place] = -math.inf
        raise ArgumentError("the constraint allows no token here that the model has and that is not banned")


def _check_finite(best: float | np.float32) -> None:
    if not math.isfinite(best):
        raise FormatError("the model's logits are not finite; its weights may be damaged")


def _processed(result: ArrayLike | None, given: Logits) -> Logits:
    """What a callback returned, checked. None means that it changed `given` in place."""
    try:
        with np.errstate(over="ignore"):
            row = given if result is None or result is given else np.asarray(result).astype(np.float32)
    except (TypeError, ValueError):
        raise ArgumentError(f"logits_processor must return an array of logits, not {result!r:.60}") from None
    if row.shape != given.shape:
        raise ArgumentError(f"logits_processor must return logits of shape {given.shape}, not {row.shape}")
    if not row.max() < math.inf:
        raise ArgumentError("logits_processor returned a NaN or infinity; only minus infinity, which bans, is allowed")
    return row


def token_logprob(row: Logits, token: int, alternatives: int) -> TokenLogprob:
    best = row.max()
    scale = float(best) + math.log(total_weight(row, best))
    ids = largest(row, alternatives) if alternatives else np.empty(0, np.intp)
    top = tuple((each, logit - scale) for each, logit in zip(ids.tolist(), row[ids].tolist(), strict=True))
    return TokenLogprob(token, float(row[token]) - scale, top)
