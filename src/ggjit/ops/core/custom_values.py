"""The symbolic values that a custom op's function is called with. Their operators record an expression."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, NoReturn, TypeAlias

import numpy as np

from ggjit.errors import ArgumentError, DTypeError, RangeError, ShapeError, UnsupportedError
from ggjit.graph import Dim, Size
from ggjit.graph.dims import bound
from ggjit.kernels.core.expressions import REDUCTIONS, Term
from ggjit.lang import BOOL, F32, I32, I64, Type
from ggjit.ops.core.checks import real
from ggjit.ops.core.define import element_type
from ggjit.ops.core.tensor import Tensor

Number: TypeAlias = "Value | float"
Operator: TypeAlias = Callable[["Value", Number], "Value"]

WIDTHS = (BOOL, I32, I64, F32)  # each holds those before it, as Python sees it
MAX_TERMS = 4096  # the time that compiling takes grows faster than their count
MAX_UNROLLED_POWER = 64  # the largest exponent that is done by squaring


class Tape:
    """What one call of a function has computed. Floats are run-time scalars, so that a new one compiles nothing."""

    def __init__(self) -> None:
        self.terms: dict[Term, int] = {}
        self.scalars: list[float | Size] = []

    def add(self, op: str, type: Type, *args: Value, number: int = 0) -> Value:
        varies = op == "element" or (op not in REDUCTIONS and any(arg._term.varies for arg in args))
        term = Term(op, type, tuple(self.terms[arg._term] for arg in args), number, varies)
        if self.terms.setdefault(term, len(self.terms)) >= MAX_TERMS:
            raise UnsupportedError(f"a custom op may have up to {MAX_TERMS} operations; split it into several ops")
        return Value(self, term)

    def scalar(self, number: float | Size, type: Type) -> Value:
        self.scalars.append(number)
        return self.add("scalar", type, number=len(self.scalars) - 1)


_active: ContextVar[Tape] = ContextVar("tape")


@contextmanager
def recording() -> Iterator[Tape]:
    token = _active.set(Tape())
    try:
        yield _active.get()
    finally:
        _active.reset(token)


def tape() -> Tape:
    if (active := _active.get(None)) is None:
        raise ArgumentError("gg.kernel and its values work only inside a function given to gg.map_custom or gg.custom")
    return active


def index_type(size: Size) -> Type:
    return I32 if bound(size) < 1 << 31 else I64


def element_register(x: Tensor) -> Type:
    return F32 if element_type(x).is_float else element_type(x).register


def type_of(x: object) -> Type:
    if isinstance(x, Value):
        if x._tape is not tape():
            raise ArgumentError("a kernel value was kept from another custom op; pass that op's result as a tensor")
        return x._term.type
    if isinstance(x, bool | np.bool_):
        return BOOL
    if isinstance(x, numbers.Real | Dim):
        return index_type(x) if isinstance(x, Dim) else I32 if isinstance(x, numbers.Integral) else F32
    hint = "pass a tensor as an argument of the op, and in gg.custom index it"
    raise DTypeError(f"a custom op computes with kernel values and numbers, not {type(x).__name__}; {hint}")


def converted(x: Any, type: Type) -> Value:
    own = type_of(x)
    if isinstance(x, Value) and x._term.op == "constant" and type == F32:
        x = x._term.number
    if isinstance(x, Value):
        return x if own == type else tape().add("cast", type, x)
    if isinstance(x, Dim):
        return tape().scalar(x, type)
    if type == F32:
        return tape().scalar(real("a number in a custom op", bool(x) if own == BOOL else x), F32)
    if own == F32:
        return converted(converted(x, F32), type)
    if type != BOOL and not -(1 << type.bits - 1) <= int(x) < 1 << type.bits - 1:
        raise RangeError(f"{type} cannot hold {x}; a custom op's integers have 32 bits unless an i64 tensor gives them")
    return tape().add("constant", type, number=int(x))


def widened(*xs: object, least: Type = I32) -> list[Value]:
    """Values and numbers in the widest of their types."""
    type = max(least, *map(type_of, xs), key=WIDTHS.index)
    return [converted(x, type) for x in xs]


def applied(op: str, *xs: object, least: Type = I32, gives: Type | None = None) -> Value:
    args = widened(*xs, least=least)
    if op in ("and_", "or_", "xor", "invert", "lshift", "rshift") and type_of(args[0]) == F32:
        raise DTypeError("& | ^ ~ << and >> take integers and comparisons, not floats; write (a < b) & (c < d)")
    return tape().add(op, gives or type_of(args[0]), *args)


def _power(base: Any, exponent: Any) -> Value:
    is_float = F32 in (type_of(base), type_of(exponent))
    if isinstance(exponent, Value | Dim) or not abs(exponent) <= MAX_UNROLLED_POWER or exponent % 1:
        if not is_float:
            raise DTypeError("an integer's power needs a small, fixed exponent; use 1 << n, or a float as the base")
        is_root = not isinstance(exponent, Value) and exponent == 0.5
        return applied("sqrt", base, least=F32) if is_root else applied("pow", base, exponent, least=F32)
    base, result = widened(base, 1, least=F32 if is_float or exponent < 0 else I32)
    for place, digit in enumerate(f"{abs(int(exponent)):b}" if exponent else ""):
        result = base if place == 0 else result * result * base if digit == "1" else result * result
    return 1 / result if exponent < 0 else result


def _operators(op: str, least: Type = I32, gives: Type | None = None) -> tuple[Operator, Operator]:
    """The method for a binary operator, and the one for its operands swapped."""
    apply = partial(applied, op, least=least, gives=gives)
    return lambda a, b: apply(a, b), lambda a, b: apply(b, a)


class Value:
    """A number inside a custom op: an f32, an integer or a truth value, which is not known until the op runs."""

    __slots__ = ("_tape", "_term")
    __array_priority__ = 1000  # so that NumPy's scalars leave their operators to this class

    def __init__(self, tape: Tape, term: Term) -> None:
        self._tape, self._term = tape, term

    __add__, __radd__ = _operators("add")
    __sub__, __rsub__ = _operators("sub")
    __mul__, __rmul__ = _operators("mul")
    __truediv__, __rtruediv__ = _operators("truediv", F32)
    __floordiv__, __rfloordiv__ = _operators("floordiv")
    __mod__, __rmod__ = _operators("mod")
    __lshift__, __rlshift__ = _operators("lshift")
    __rshift__, __rrshift__ = _operators("rshift")
    __and__, __rand__ = _operators("and_", BOOL)
    __or__, __ror__ = _operators("or_", BOOL)
    __xor__, __rxor__ = _operators("xor", BOOL)
    __lt__, __gt__ = _operators("lt", gives=BOOL)
    __le__, __ge__ = _operators("le", gives=BOOL)

    def __divmod__(self, other: Number) -> tuple[Value, Value]:
        return self // other, self % other

    def __pow__(self, other: Number) -> Value:
        return _power(self, other)

    def __rpow__(self, other: Number) -> Value:
        return _power(other, self)

    def __pos__(self) -> Value:
        return widened(self)[0]

    def __neg__(self) -> Value:
        return applied("neg", self)

    def __abs__(self) -> Value:
        return applied("abs", self)

    def __invert__(self) -> Value:
        return applied("invert", self, least=BOOL)

    def __eq__(self, other: object) -> Value:  # type: ignore[override]
        return applied("eq", self, other, gives=BOOL)

    def __ne__(self, other: object) -> Value:  # type: ignore[override]
        return ~(self == other)

    def __bool__(self) -> NoReturn:
        raise DTypeError(
            "a kernel value is not known until the op runs: for `if` use gg.kernel.select(condition, a, b), for `and`, "
            "`or`, `not` and `a < x < b` use & | ~, and for min and max use gg.kernel.minimum and maximum"
        )

    def _unknown(self, *_: object, **__: object) -> NoReturn:
        raise DTypeError(
            "a kernel value is one number that is not known until the op runs, so Python, math and NumPy cannot use "
            "it; use the functions of gg.kernel, such as exp, floor and to_int, or index a tensor in gg.custom"
        )

    __float__ = __int__ = __index__ = __round__ = __trunc__ = __floor__ = __ceil__ = __hash__ = _unknown
    __array__ = __getitem__ = __iter__ = __len__ = __matmul__ = _unknown

    def __repr__(self) -> str:
        return f"<kernel value of type {self._term.type}>"


class Elements:
    """A tensor inside `gg.custom`. It has a `shape`, and `x[i, j]` is an element."""

    def __init__(self, x: Tensor, position: int) -> None:
        self._tape, self._position, self._type = tape(), position, element_register(x)
        self.shape = tuple(widened(size)[0] if isinstance(size, Dim) else size for size in x.shape)

    def __getitem__(self, key: Any) -> Value:
        indices = key if isinstance(key, tuple) else (key,)
        if self._tape is not tape():
            raise ArgumentError("an operand was kept from another custom op; pass the tensor to this one too")
        if len(indices) != len(self.shape) or any(i is None or i is ... or isinstance(i, slice) for i in indices):
            raise ShapeError(f"in gg.custom, a tensor of {len(self.shape)} axes takes as many integers, and no slice")
        if F32 in map(type_of, indices):
            raise DTypeError("an index must be an integer, not a float; use // or gg.kernel.to_int")
        return tape().add("load", self._type, *(widened(i)[0] for i in indices), number=self._position)

    def _unindexed(self, *_: object) -> NoReturn:
        raise DTypeError("in gg.custom an operand is a whole tensor: index it, as in x[at], or use gg.map_custom")

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = __pow__ = _unindexed
    __neg__ = __abs__ = __lt__ = __le__ = __gt__ = __ge__ = __bool__ = __iter__ = __setitem__ = _unindexed
