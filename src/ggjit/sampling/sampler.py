"""Choosing the next token: the bias, the penalties, the callbacks, a constraint, then the filters and the draw."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ggjit.errors import ArgumentError, FormatError, RangeError, UnsupportedError
from ggjit.sampling.chain import Chain
from ggjit.sampling.filters import Filters, Logits, largest, total_weight
from ggjit.sampling.options import Sampling
from ggjit.sampling.penalties import Penalties
from ggjit.text import Tokenizer

DRAWS = 64  # random numbers that are made at a time
SHORTLIST = 64  # top logits that are tried before the whole row is fetched
CHECKS = (4, 16, 44, SHORTLIST)  # after a constraint has checked this many tokens, see whether they decide the draw
FILTERS = ("top_k", "top_p", "min_p", "temperature")  # in this order, `Filters` applies them with no `Chain`
KEEP_BEST = (*FILTERS, "top_n_sigma", "mirostat")  # these never take the likeliest token away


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
        bias, stages = sampling.bias(), sampling.stages()
        if max(bias, default=0) >= vocab_size:
            raise RangeError(f"token id {max(bias)} in logit_bias is out of range for a vocabulary of {vocab_size}")
        if sum(each == -math.inf for each in bias.values()) == vocab_size:
            raise ArgumentError("logit_bias bans every token")
        leading = [stages.pop(0) for name in ("penalties", "dry") if stages[:1] == [name]]
        self._penalties, self.processors = Penalties(sampling, leading, prompt, tokenizer, bias), sampling.processors()
        if guide or sampling.constraint():  # the constraint says where the answer may end
            stages = [name for name in stages if name != "infill"]
        greedy = "temperature" in stages and not sampling.temperature
        dynamic = "temperature" in stages and sampling.dynatemp_range and not sampling.mirostat
        self._chain = None
        if dynamic or not (set(stages) <= {*KEEP_BEST} if greedy else stages == [n for n in FILTERS if n in stages]):
            greedy, open_ends = False, [token for token in ends if bias.get(token) != -math.inf]
            self._chain = Chain(sampling, stages, prompt, vocab_size, tokenizer, open_ends)
        self._filters = Filters(
            float(sampling.temperature) if "temperature" in stages else 1.0,
            min(int(sampling.top_k), vocab_size) if "top_k" in stages else vocab_size,
            float(sampling.top_p) if "top_p" in stages else 1.0,
            float(sampling.min_p) if "min_p" in stages else 0.0,
        )
        self._vocab_size, self._alternatives = vocab_size, sampling.logprobs
        self._banned_next = [token for token in banned_first if token not in bias]
        self._random = None if greedy else np.random.default_rng(sampling.seed)
        self._draws: list[float] = []  # the next ones, last first
        self._constraint = guide
        if guide is None and (constraint := sampling.constraint()):
            if tokenizer is None:
                raise UnsupportedError(f"the model has no tokenizer, so {constraint[0]} cannot constrain its text")
            from ggjit.sampling import constraints

            self._constraint = constraints.Constraint(*constraint, tokenizer, ends, continuation)
        # Tokens that are only ever lowered cannot overtake a shortlist from outside it.
        self.needs_whole_row = not self._penalties.only_lower or bool(self.processors) or sampling.logprobs is not None
        self.needs_whole_row |= self._chain is not None and not self._chain.takes_shortlist(SHORTLIST)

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
        if self._chain:
            self._chain.accept(token)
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
            return self._decided(ids, logits, ceiling, draw) if ids else None
        allowed: list[int] = []
        for place, token in enumerate(ids):
            if logits[place] > -math.inf and self._constraint.allows(token):
                allowed.append(place)
            seen = place + 1
            if allowed and (seen in CHECKS or seen == len(ids) or not self._random):
                rest = logits[seen] if seen < len(ids) else ceiling
                chosen = self._decided([ids[at] for at in allowed], [logits[at] for at in allowed], rest, draw)
                if chosen is not None:
                    return chosen
        return None

    def _decided(self, ids: list[int], logits: list[float], ceiling: float, draw: float) -> int | None:
        if self._chain:
            return self._chain.sample_shortlist(ids, logits, ceiling, draw)
        rank = self._filters.sample_shortlist(logits, ceiling, draw)
        return None if rank is None else ids[rank]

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
        chain = self._chain
        if chain.takes_shortlist(SHORTLIST) if chain else self._constraint or self._filters.top_k <= SHORTLIST:
            ids = largest(row, SHORTLIST if self._constraint or chain else self._filters.top_k)
            logits = row[ids].tolist()
            _check_finite(logits[0] if logits else math.nan)
            if (token := self._from_ranked(ids.tolist(), logits, logits[-1], draw)) is not None:
                return token
        else:
            _check_finite(row.max())
        if self._constraint is None:
            return chain.sample(np.arange(row.size), row, draw) if chain else self._filters.sample_row(row, draw)
        ids = self._constraint.allowed()
        row = row[ids]
        while ids.size and row.max() > -math.inf:
            token = chain.sample(ids, row, draw) if chain else int(ids[self._filters.sample_row(row, draw)])
            if self._constraint.allows(token):
                return token
            row[ids == token] = -math.inf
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
