"""Python numbers that change between calls of a compiled function, and that need not change its program.

While the function is traced, each is a `TracedNumber`, which writes Python's arithmetic on it to a tape. An op takes
it as a run-time argument of its kernel. Any other use, such as an `if` or a shape, reads its value, and the
program is then reused only for calls in which that read has the same outcome.
"""

from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ggjit.graph.dims import FloatArgument, Symbol, float_bits


def is_number(value: object) -> bool:
    return type(value) in (int, float) or isinstance(value, np.integer | np.floating)


class Tape:
    def __init__(self, given: Sequence[Any]) -> None:
        self.values = list(given)  # the arguments, then what is worked out from them
        self.recording = True
        self._steps: list[tuple[Callable[..., Any], tuple[Any, ...], str | None]] = []
        self._arguments: dict[Symbol, int] = {}

    def apply(self, function: Callable[..., Any], *operands: Any, read: bool = False) -> Any:
        """`function(*operands)`, which is a plain value if it is `read`."""
        result = function(*(each.value if type(each) is TracedNumber else each for each in operands))
        if not self.recording:
            return result
        read = read or not is_number(result)
        self._steps.append((function, operands, repr(result) if read else None))  # 0.0 equals -0.0, and a NaN nothing
        self.values.append(result)
        return result if read else TracedNumber(self, len(self.values) - 1)

    def argument(self, place: int) -> FloatArgument:
        self._arguments[symbol := (f"float {place}", 1)] = place
        return FloatArgument((symbol,))

    def replay(self, given: Sequence[Any]) -> tuple[list[Any], dict[Symbol, int]] | None:
        """All the values for these arguments, and the kernels' arguments. None if something that was read differs."""
        values = list(given)
        for function, operands, outcome in self._steps:
            try:
                values.append(function(*(values[x.place] if type(x) is TracedNumber else x for x in operands)))
            except (ArithmeticError, ValueError):  # tracing again raises it from the function itself
                return None
            if outcome is not None and repr(values[-1]) != outcome:
                return None
        return values, {symbol: float_bits(values[place]) for symbol, place in self._arguments.items()}


class TracedNumber:
    __slots__ = ("place", "tape", "value")

    def __init__(self, tape: Tape, place: int) -> None:
        self.tape, self.place, self.value = tape, place, tape.values[place]

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # so that `isinstance` answers as it would for the number
        return type(self.value)

    def read(self) -> Any:
        return self.tape.apply(operator.pos, self, read=True)

    def __getattr__(self, name: str) -> Any:
        getattr(self.value, name)  # raises for a missing attribute before the value counts as read
        return getattr(self.read(), name)

    def __bool__(self) -> bool:
        return bool(self.tape.apply(bool, self))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.asarray(self.read(), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        return getattr(ufunc, method)(*(x.read() if type(x) is TracedNumber else x for x in operands), **options)


def _arithmetic(function: Callable[..., Any], flipped: bool = False) -> Callable[..., Any]:
    def method(self: TracedNumber, *others: Any) -> Any:
        if not all(isinstance(other, numbers.Real) for other in others):
            if getattr(others[0], "__array_ufunc__", True) is None:  # a tensor, whose own operator takes it
                return NotImplemented
            self = self.read()
            return function(*others, self) if flipped else function(self, *others)
        others = tuple(x.read() if type(x) is TracedNumber and x.tape is not self.tape else x for x in others)
        return self.tape.apply(function, *others, self) if flipped else self.tape.apply(function, self, *others)

    return method


def _reading(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *others: function(self.read(), *others)


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    setattr(TracedNumber, f"__r{_name}__", _arithmetic(getattr(operator, _name), flipped=True))
    setattr(TracedNumber, f"__{_name}__", _arithmetic(getattr(operator, _name)))
for _name in ("neg", "pos", "abs", "lt", "le", "gt", "ge", "eq", "ne"):
    setattr(TracedNumber, f"__{_name}__", _arithmetic(getattr(operator, _name)))
for _function in (float, int, operator.index, hash, repr, str, format, round, math.floor, math.ceil, math.trunc):
    setattr(TracedNumber, f"__{_function.__name__}__", _reading(_function))


def to_float(number: Any) -> Any:
    return number.tape.apply(float, number) if type(number) is TracedNumber else float(number)


def kernel_argument(number: Any) -> Any:
    if type(number) is not TracedNumber:
        return number
    return number.tape.argument(number.place) if number.tape.recording and isinstance(number, float) else number.read()
