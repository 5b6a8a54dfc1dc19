"""`Case`, the functions that make one, and the comparison of a result with its reference."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ggjit import ops
from ggjit.conformance.formats import BLOCKS, SCALARS, Array, is_float, rounded
from ggjit.conformance.inputs import Input
from ggjit.errors import Error
from ggjit.graph import dim
from ggjit.ops import Tensor

U = 2.0**-24  # the relative error of one rounding to f32
FLUSHED = 2.0**-125  # a device may take anything smaller for zero


class Level(enum.IntEnum):
    """How large a set of cases is. Each holds those before it."""

    TINY = 0  # few enough elements for a simulator such as oclgrind
    QUICK = 1  # few enough kernels for every test run
    FULL = 2


TINY, QUICK, FULL = Level


@dataclass(frozen=True)
class Near:
    """The true values, and how far from them a result may lie before it is rounded to its type."""

    values: Array
    slack: Array | float = 0.0
    rms: float = math.inf  # a bound on the root mean square of the errors


@dataclass(frozen=True)
class Case:
    """`run` takes tensors and `reference` arrays, each followed by `options`."""

    op: str  # ggml's name for it, which is a row of docs/ops.md
    level: Level
    run: Callable[..., Tensor]
    reference: Callable[..., Any]
    inputs: tuple[Input, ...]
    options: dict[str, Any]
    gives: str
    moves: bool = False  # the arrays keep their types and bits are compared; else they are widened to 64 bits
    raises: type[Error] | None = None
    note: str = ""

    def __str__(self) -> str:
        options = [f"{name}={value}" for name, value in self.options.items()]
        return f"{self.op}({', '.join([*map(str, self.inputs), *options])}) -> {self.gives} {self.note}".strip()

    @property
    def needs(self) -> set[str]:
        """The features without which a device must refuse it."""
        types = {self.gives, *(each.dtype for each in self.inputs if not each.is_index)}
        return set() if self.moves else types & {"f64", "i64"}


def moved(
    op: str,
    level: Level,
    run: Callable[..., Tensor],
    reference: Callable[..., Array],
    *inputs: Input,
    note: str = "",
    **options: Any,
) -> Case:
    """A case whose result must match the reference bit for bit, in the type of the first input."""
    return Case(op, level, run, reference, inputs, options, inputs[0].dtype, moves=True, note=note)


def computed(
    op: str,
    level: Level,
    run: Callable[..., Tensor],
    reference: Callable[..., Near | Array],
    *inputs: Input,
    gives: str = "f32",
    note: str = "",
    **options: Any,
) -> Case:
    """A case whose result, of type `gives`, must lie within the reference's bounds. A plain array has no slack."""
    return Case(op, level, run, reference, inputs, options, gives, note=note)


def refused(op: str, level: Level, run: Callable[..., Tensor], error: type[Error], *inputs: Input, note: str) -> Case:
    """A case that must raise an error which only the running kernel can detect, such as a bad index."""
    return Case(op, level, run, np.asarray, inputs, {}, error.__name__, raises=error, note=note)


def specialized(run: Callable[..., Tensor], *varying: int) -> Callable[..., Tensor]:
    """`run` as a model runs it: compiled, with all sizes built in but the first axis of some arguments."""
    return ops.compile(run, dynamic={position: {0: dim("rows", 4096)} for position in varying})


def summed(terms: int, magnitude: Array | float) -> Array | float:
    """The error of an f32 sum whose terms' magnitudes add up to `magnitude`. Its roundings make a random walk."""
    return (4 + math.sqrt(terms)) * U * magnitude


def mismatch(result: Tensor, gives: str, expected: Array | Near) -> str | None:
    """What is wrong with a result, if anything."""
    wanted = np.asarray(expected.values if isinstance(expected, Near) else expected)
    if result.dtype != gives or result.shape != wanted.shape:
        return f"gave {result.dtype}{list(result.shape)}, not {gives}{list(wanted.shape)}"
    raw = result.tobytes()
    if gives in BLOCKS:
        found = BLOCKS[gives].decode(raw, wanted.shape)
    else:
        found = np.frombuffer(raw, SCALARS[gives]).reshape(wanted.shape)
    if not isinstance(expected, Near):
        wrong = found.view(f"u{found.itemsize}") != wanted.view(f"u{found.itemsize}")
    elif not is_float(gives):
        wrong = found != wanted.astype(found.dtype)  # integers wrap
    else:
        found = found.astype(np.float64)
        wrong = ~_within(found, wanted, expected.slack, gives)
        if expected.rms < math.inf and not (rms := np.sqrt(np.mean((found - wanted) ** 2))) <= expected.rms:
            return f"the errors' root mean square is {rms:.4g}, above {expected.rms:.4g}"
    if not np.any(wrong):
        return None
    at = tuple(map(int, np.unravel_index(np.argmax(wrong), wanted.shape)))
    return f"{np.sum(wrong)} of {wanted.size} elements are wrong; {list(at)} is {found[at]}, not {wanted[at]}"


def _within(found: Array, wanted: Array, slack: Array | float, gives: str) -> Array:
    slack = np.where(np.isfinite(wanted), slack + FLUSHED, 0)
    lowest, highest = wanted - slack, wanted + slack
    if gives in SCALARS:
        lowest, highest = rounded(lowest, gives), rounded(highest, gives)
    return np.where(np.isnan(wanted), np.isnan(found), (lowest <= found) & (found <= highest))
