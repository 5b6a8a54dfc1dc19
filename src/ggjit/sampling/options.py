"""`Sampling`: a request's sampling options, checked."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ggjit.errors import ArgumentError, check_number
from ggjit.sampling.filters import Logits

MAX_TEMPERATURE = 1_000_000  # as good as uniform
MAX_CHANGE = 1e15  # of a bias or a penalty: together they stay within f32
MAX_BREAKERS = 64
MAX_SAMPLERS = 16  # in an order; each may sort the whole vocabulary
CONSTRAINTS = ("json_schema", "regex", "grammar")

# llama.cpp's samplers in its default order, each with its letter. "infill" is used only where it is named.
ORDER = {
    "e": "penalties", "d": "dry", "s": "top_n_sigma", "k": "top_k", "y": "typ_p", "p": "top_p", "m": "min_p",
    "x": "xtc", "t": "temperature",
}  # fmt: skip
_LETTERS = ORDER | {"i": "infill"}
_SPELLINGS = {name.replace("_", ""): name for name in _LETTERS.values()} | {
    "nucleus": "top_p", "temp": "temperature", "typ": "typ_p", "typical": "typ_p", "typicalp": "typ_p",
}  # fmt: skip

LogitsProcessor = Callable[[NDArray[np.int32], Logits], ArrayLike | None]


def read_order(given: str | Sequence[str]) -> tuple[list[str], list[str]]:
    """The samplers in a list of names, a text of names between semicolons, or a text of letters; and the unknown."""
    if isinstance(given, str) and re.fullmatch(f"[a{''.join(_LETTERS)}]+", given) and given not in _SPELLINGS:
        given = [_LETTERS.get(letter, "adaptive_p") for letter in given]
    names = [name for name in given.split(";") if name.strip()] if isinstance(given, str) else given
    _check_texts("samplers", names, MAX_SAMPLERS)
    known = {name: _SPELLINGS.get(re.sub(r"[-_\s]", "", name.lower())) for name in names}
    return [each for name in names if (each := known[name])], [name for name in names if not known[name]]


def _check_texts(name: str, value: object, most: int) -> None:
    if not isinstance(value, list | tuple) or len(value) > most or not all(isinstance(each, str) for each in value):
        raise ArgumentError(f"{name} must be a list of at most {most} strings, not {value!r:.60}")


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
    dry_multiplier: float = 0.0
    dry_base: float = 1.75
    dry_allowed_length: int = 2
    dry_penalty_last_n: int = 64  # -1 is the whole sequence
    dry_sequence_breakers: Sequence[str] = ("\n", ":", '"', "*")
    top_n_sigma: float = -1.0
    typical_p: float = 1.0
    xtc_probability: float = 0.0
    xtc_threshold: float = 0.1
    dynatemp_range: float = 0.0
    dynatemp_exponent: float = 1.0
    mirostat: int = 0  # its version
    mirostat_tau: float = 5.0
    mirostat_eta: float = 0.1
    samplers: str | Sequence[str] | None = None  # their order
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
        for name in ("typical_p", "xtc_probability", "xtc_threshold"):
            check_number(name, getattr(self, name), 0, 1)
        for name in ("dry_multiplier", "dynatemp_range", "dynatemp_exponent", "mirostat_tau", "mirostat_eta"):
            check_number(name, getattr(self, name), 0, MAX_TEMPERATURE)
        check_number("dry_base", self.dry_base, 1, MAX_CHANGE)
        check_number("dry_allowed_length", self.dry_allowed_length, 0, 1 << 31, whole=True)
        check_number("dry_penalty_last_n", self.dry_penalty_last_n, -1, whole=True)
        _check_texts("dry_sequence_breakers", self.dry_sequence_breakers, MAX_BREAKERS)
        check_number("top_n_sigma", self.top_n_sigma, -MAX_CHANGE, MAX_CHANGE)
        check_number("mirostat", self.mirostat, 0, 2, whole=True)
        if self.samplers is not None and (unknown := read_order(self.samplers)[1]):
            raise ArgumentError(f"there is no sampler {unknown[0]!r:.60}; there are {', '.join(_LETTERS.values())}")
        if isinstance(self.logprobs, bool):  # as a switch, it asks for no alternatives
            object.__setattr__(self, "logprobs", 0 if self.logprobs else None)
        if self.logprobs is not None:
            check_number("logprobs", self.logprobs, 0, whole=True)
        self.bias()
        self.processors()
        self.constraint()

    def stages(self) -> list[str]:
        """The samplers that are switched on, in the order in which they apply."""
        if self.mirostat:
            return ["temperature", "mirostat"]
        repeats = self.repeat_penalty != 1 and self.repeat_last_n
        off = {
            "penalties": not (repeats or self.presence_penalty or self.frequency_penalty),
            "dry": not (self.dry_multiplier and self.dry_penalty_last_n),
            "top_n_sigma": self.top_n_sigma <= 0,
            "top_k": self.top_k <= 0,
            "typ_p": self.typical_p == 1,
            "top_p": self.top_p == 1,
            "min_p": self.min_p == 0,
            "xtc": not self.xtc_probability or self.xtc_threshold > 0.5,
        }
        order = ORDER.values() if self.samplers is None else read_order(self.samplers)[0]
        return [name for name in order if not off.get(name)]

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
