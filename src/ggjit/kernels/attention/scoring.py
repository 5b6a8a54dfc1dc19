"""Score modifiers and masks: what happens to a score between the dot product and the softmax.

Both are functions that are traced into the kernel, as in PyTorch's FlexAttention. Any of their arguments may be a
vector. A kernel is looked up by equality of these functions, so write one that has settings as a frozen dataclass.

A hidden key has the score LOWEST, and a running maximum starts at FLOOR. So a hidden key's weight is 0 with no test,
and no infinity is needed.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from ggjit import lang
from ggjit.kernels.core.operands import LOWEST, narrowed
from ggjit.lang import BOOL, F32, Value

FLOOR = LOWEST / 2

# (scaled score, query head, query's position, key's position) -> score
ScoreMod = Callable[[Value, Value, Value, Value], Value]
# (query's position, key's position) -> whether the key is visible, or else an f32 bias that is LOWEST if it is not
Mask = Callable[[Value, Value], Value]


@dataclass(frozen=True)
class Scoring:
    """The modifiers are applied in order, and then the mask."""

    score_mods: tuple[ScoreMod, ...] = ()
    mask: Mask | None = None
    slope: Callable[[Value], Value] | None = None  # from a head to the factor for its bias
    enabled: Value | None = None  # a condition at run time, without which the modifiers are skipped

    def __bool__(self) -> bool:
        return bool(self.score_mods or self.mask)

    @property
    def modifies(self) -> Value:
        return lang.const(bool(self.score_mods), BOOL) if self.enabled is None else self.enabled

    def modified(self, score: Value, head: Value, query: Value, key: Value) -> Value:
        def apply() -> Value:
            result = score
            for modify in self.score_mods:
                result = modify(result, head, query, key)
            return result

        return lang.choose(self.modifies, apply, lambda: score)

    def bias(self, query: Value, key: Value) -> Value:
        bias = self.mask(query, key) if self.mask else lang.const(0.0, F32)
        return lang.select(bias, 0.0, LOWEST) if bias.type.scalar == BOOL else bias

    def biased(self, score: Value, bias: Value, head: Value) -> Value:
        """A hidden key's own score may be anything, even NaN."""
        visible = lang.fma(bias, self.slope(head), score) if self.slope else score + bias
        return lang.select(is_hidden(bias), LOWEST, visible)

    def __call__(self, score: Value, head: Value, query: Value, key: Value) -> Value:
        score = self.modified(score, head, query, key)
        return self.biased(score, self.bias(query, key), head) if self.mask else score


def is_hidden(bias: Value) -> Value:
    return bias <= LOWEST


@dataclass(frozen=True)
class SoftCap:
    """Keeps scores within ±cap, as in Gemma 2."""

    cap: float

    def __call__(self, score: Value, head: Value, query: Value, key: Value) -> Value:
        return lang.tanh(score * (1 / self.cap)) * self.cap


@dataclass(frozen=True)
class ALiBi:
    """Lowers a score by the distance between query and key, times the head's slope."""

    heads: int
    max_bias: float

    def __call__(self, score: Value, head: Value, query: Value, key: Value) -> Value:
        factor = slope(head, lang.index(alibi_power(self.heads)), lang.const(self.max_bias, F32))
        return score - abs(narrowed(key - query).cast(F32)) * factor


def alibi_power(heads: int) -> int:
    """The largest power of two within the number of heads."""
    return 1 << max(heads.bit_length() - 1, 0)


def slope(head: Value, power: Value, max_bias: Value) -> Value:
    """ALiBi's slope for a head. `power` is from `alibi_power`."""
    halves = lang.select(head < power, head * 2 + 2, (head - power) * 2 + 1)
    return lang.exp(halves.cast(F32) / power.cast(F32) * max_bias * (-0.5 * math.log(2)))
