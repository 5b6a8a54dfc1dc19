"""`Value`, whose operators emit IR nodes, and the simplification of index arithmetic.

An integer value carries two facts that turn plain index arithmetic into wide loads. `multiple` is a number known to
divide it. `spread` says that its lanes are one scalar plus constants, so that a load through it need not gather.
Scalars broadcast against vectors, and what is the same in every lane stays a scalar.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from typing import TypeAlias

from ggjit.lang.builder import current
from ggjit.lang.fold import BINARY, wrap
from ggjit.lang.ir import BOOL, F32, U32, Node, Op, Type

Number: TypeAlias = "Value | int | float"
Index: TypeAlias = "Value | int"

COMPARISONS = (Op.LT, Op.LE, Op.EQ)


class Value:
    __slots__ = ("addend", "multiple", "node", "spread", "type")

    def __init__(self, node: Node, multiple: int = 1, spread: tuple[Value, tuple[int, ...]] | None = None) -> None:
        assert node.type is not None
        self.node, self.type, self.multiple, self.spread = node, node.type, multiple, spread
        self.addend: tuple[Value, int] | None = None  # for a scalar that is another plus a constant

    @property
    def lanes(self) -> int:
        return self.type.lanes

    @property
    def known(self) -> int | None:
        """The number, if this is a constant scalar integer or boolean."""
        is_known = self.node.op is Op.CONST and self.lanes == 1 and self.type.kind != "float"
        return int(self.node.attr[0]) if is_known else None

    def cast(self, type: Type) -> Value:
        """Converts each lane. A float loses its fraction, and must fit the integer."""
        type = type.vector(self.lanes)
        if type == self.type:
            return self
        if self.known is not None:
            return const(self.known, type)
        return Value(current().pure(Op.CAST, type, (self.node,)))

    def bitcast(self, type: Type) -> Value:
        type = type.vector(self.lanes)
        node = self.node.args[0] if self.node.op is Op.BITCAST else self.node
        return Value(node if node.type == type else current().pure(Op.BITCAST, type, (node,)))

    def __add__(self, other: Number) -> Value:
        return binary(Op.ADD, self, other)

    def __sub__(self, other: Number) -> Value:
        return binary(Op.SUB, self, other)

    def __rsub__(self, other: Number) -> Value:
        return binary(Op.SUB, other, self)

    def __mul__(self, other: Number) -> Value:
        return binary(Op.MUL, self, other)

    def __truediv__(self, other: Number) -> Value:
        return binary(Op.DIV, self, other)

    def __rtruediv__(self, other: Number) -> Value:
        return binary(Op.DIV, other, self)

    def __mod__(self, other: Index) -> Value:
        return binary(Op.MOD, self, other)

    def __and__(self, other: Index) -> Value:
        return binary(Op.AND, self, other)

    def __or__(self, other: Index) -> Value:
        return binary(Op.OR, self, other)

    def __xor__(self, other: Index) -> Value:
        return binary(Op.XOR, self, other)

    def __lshift__(self, other: Index) -> Value:
        return binary(Op.SHL, self, other.cast(self.type) if isinstance(other, Value) else other)

    def __rshift__(self, other: Index) -> Value:
        return binary(Op.SHR, self, other.cast(self.type) if isinstance(other, Value) else other)

    __radd__, __rmul__, __floordiv__, __rfloordiv__ = __add__, __mul__, __truediv__, __rtruediv__

    def __neg__(self) -> Value:
        return self * -1

    def __invert__(self) -> Value:
        return self ^ -1

    def __abs__(self) -> Value:
        return unary("abs", self) if self.type.kind == "float" else maximum(self, -self)

    def __lt__(self, other: Number) -> Value:
        return binary(Op.LT, self, other)

    def __le__(self, other: Number) -> Value:
        return binary(Op.LE, self, other)

    def __gt__(self, other: Number) -> Value:
        return binary(Op.LT, other, self)

    def __ge__(self, other: Number) -> Value:
        return binary(Op.LE, other, self)

    def eq(self, other: Number) -> Value:
        return binary(Op.EQ, self, other)

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value is not known while it is built: use `when`, `choose` or `select`")

    def __getitem__(self, lane: int) -> Value:
        return shuffle(self, [lane])


def const(number: float | Sequence[float], type: Type) -> Value:
    numbers = tuple(wrap(each, type) for each in (number if isinstance(number, Sequence) else [number] * type.lanes))
    if type.scalar == F32 and has_fast_math() and not all(map(math.isfinite, numbers)):
        bits = struct.unpack(f"{len(numbers)}I", struct.pack(f"{len(numbers)}f", *numbers))
        return opaque(const(bits, U32)).bitcast(F32)  # or whatever uses it may be deleted
    multiple = math.gcd(*map(int, numbers)) if type.is_integer else 1
    return Value(current().constant(type.vector(len(numbers)), numbers), multiple)


def has_fast_math() -> bool:
    """Whether the device's compiler may reorder arithmetic, and assume that there are no NaNs or infinities."""
    return "fast_math" in current().caps.features


def opaque(x: Value) -> Value:
    """`x`, of 32 bits. A compiler with fast math can assume nothing about it, nor reorder arithmetic across it."""
    if not has_fast_math():
        return x
    zero = Value(current().pure(Op.TASK, current().caps.index)).cast(U32) >> 31
    return (x.bitcast(U32) ^ zero).bitcast(x.type)


def index(number: Index) -> Value:
    """`number` in the device's type for indices and offsets."""
    type = current().caps.index
    return number.cast(type) if isinstance(number, Value) else const(number, type)


def spread(base: Value, offsets: Sequence[int]) -> Value:
    """The vector `base + offsets`; a scalar if the offsets are all one number."""
    if len(set(offsets)) == 1:
        return base + offsets[0]
    steps = const(offsets, base.type)
    node = current().pure(Op.ADD, steps.type, (splat(base, len(offsets)).node, steps.node))
    return Value(node, math.gcd(base.multiple, steps.multiple), (base, tuple(offsets)))


def ramp(start: Index, lanes: int) -> Value:
    return spread(index(start), range(lanes))


def splat(value: Value, lanes: int) -> Value:
    if value.lanes == lanes:
        return value
    if value.lanes != 1:
        raise TypeError(f"{value.type} does not broadcast to {lanes} lanes")
    if value.node.op is Op.CONST:
        return const(value.node.attr * lanes, value.type)
    return Value(current().pure(Op.PACK, value.type.vector(lanes), (value.node,)), value.multiple)


def pack(values: Sequence[Value]) -> Value:
    if len(values) == 1:
        return values[0]
    return Value(
        current().pure(
            Op.PACK, values[0].type.vector(sum(v.lanes for v in values)), tuple(value.node for value in values)
        )
    )


def shuffle(value: Value, lanes: Sequence[int]) -> Value:
    if value.lanes == 1:
        return splat(value, len(lanes))
    if list(lanes) == list(range(value.lanes)):
        return value
    return Value(current().pure(Op.SHUFFLE, value.type.vector(len(lanes)), (value.node,), tuple(lanes)))


def same_type(*numbers: Number) -> list[Value]:
    """Converts Python numbers to constants of the same type as the other operands."""
    types = {number.type.scalar for number in numbers if isinstance(number, Value)}
    has_float = any(isinstance(number, float) for number in numbers)
    type = types.pop() if types else F32 if has_float else current().caps.index
    if types or (has_float and type.kind != "float"):
        raise TypeError(f"operands differ in type: {[getattr(number, 'type', number) for number in numbers]}")
    return [number if isinstance(number, Value) else const(number, type) for number in numbers]


def lanewise(op: Op, type: Type, args: Sequence[Value], attr: object = None, multiple: int = 1) -> Value:
    lanes = max(arg.lanes for arg in args)
    return Value(current().pure(op, type.vector(lanes), tuple(splat(arg, lanes).node for arg in args), attr), multiple)


def binary(op: Op, left: Number, right: Number) -> Value:
    a, b = same_type(left, right)
    type = BOOL if op in COMPARISONS else a.type.scalar
    if a.type.kind == "float":
        result = lanewise(op, type, (a, b))
        if op in COMPARISONS and a.type.scalar == F32 and has_fast_math():  # false for a NaN, whatever it compiles to
            for side in (each for each in (a, b) if each.node.op is not Op.CONST):
                result &= opaque(side).bitcast(U32) & 0x7FFFFFFF <= 0x7F800000
        return result
    if a.known is not None and b.known is not None:
        return const(BINARY[op](a.known, b.known), type)
    if op in (Op.ADD, Op.MUL, Op.AND, Op.OR, Op.XOR) and (a.known is not None or (b.spread and not a.spread)):
        a, b = b, a
    for rule in (_by_identity, _by_spread, _by_addend):
        if (simpler := rule(op, a, b)) is not None:
            return simpler
    result = lanewise(op, type, (a, b), multiple=_multiple(op, a, b))
    if op is Op.ADD and result.lanes == 1 and b.known is not None:
        result.addend = a, b.known
    return result


def _by_identity(op: Op, a: Value, b: Value) -> Value | None:
    number = b.known
    if number is None:
        return None
    if (number == 0 and op in (Op.ADD, Op.SUB, Op.OR, Op.XOR, Op.SHL, Op.SHR)) or (
        number == 1 and op in (Op.MUL, Op.DIV)
    ):
        return a
    if op is Op.AND and number == wrap(-1, a.type):
        return a
    if (number == 0 and op in (Op.MUL, Op.AND)) or (op is Op.MOD and number and a.multiple % number == 0):
        return const(0, b.type)
    return None


def _by_spread(op: Op, a: Value, b: Value) -> Value | None:
    if a.spread is None:
        return None
    base, offsets = a.spread
    if op in (Op.ADD, Op.SUB) and (b.lanes == 1 or b.spread):
        other, others = b.spread or (b, (0,) * a.lanes)
        return spread(binary(op, base, other), [BINARY[op](x, y) for x, y in zip(offsets, others, strict=True)])
    number = b.known
    if number is None:
        return None
    if op is Op.MUL or (op in (Op.DIV, Op.MOD) and number > 0 and base.multiple % number == 0 and min(offsets) >= 0):
        return spread(binary(op, base, b), [BINARY[op](offset, number) for offset in offsets])
    if op in (Op.DIV, Op.MOD) and min(offsets) >= 0 and max(offsets) < math.gcd(base.multiple, number):
        # No lane reaches the next multiple of the divisor, so all have one quotient.
        return base // b if op is Op.DIV else spread(base % b, offsets)
    return None


def _by_addend(op: Op, a: Value, b: Value) -> Value | None:
    """Moves constants outwards, so that unrolled code shares one address and finds each word in a wide load."""
    if op is Op.ADD and a.lanes == b.lanes == 1 and b.addend and not a.addend:
        a, b = b, a
    if a.addend is None or b.lanes > 1:
        return None
    (base, addend), number = a.addend, b.known
    if op is Op.ADD:
        return base + b + addend if number is None else base + (addend + number)
    if op is Op.MUL and number is not None:
        return base * b + addend * number
    if op in (Op.DIV, Op.MOD) and number and (rest := addend % math.gcd(base.multiple, number)):
        rounded = base + (addend - rest)  # `rest` cannot carry it past a multiple of the divisor
        return rounded // b if op is Op.DIV else rounded % b + rest
    return None


def _multiple(op: Op, a: Value, b: Value) -> int:
    if op in (Op.ADD, Op.SUB, Op.MOD):
        return math.gcd(a.multiple, b.multiple)
    if op is Op.MUL:
        return a.multiple * b.multiple
    if op is Op.DIV and b.known and a.multiple % b.known == 0:
        return a.multiple // abs(b.known)
    return 1


def select(condition: Value, chosen: Number, otherwise: Number) -> Value:
    """Evaluates both sides and picks one in each lane. `choose` evaluates only one."""
    a, b = same_type(chosen, otherwise)
    if condition.known is not None:
        return a if condition.known else b
    return lanewise(Op.SELECT, a.type, (condition, a, b), multiple=math.gcd(a.multiple, b.multiple))


def minimum(a: Number, b: Number) -> Value:
    """The smaller; `b` if either is NaN."""
    return select(binary(Op.LT, a, b), a, b)


def maximum(a: Number, b: Number) -> Value:
    """The larger; `b` if either is NaN."""
    return select(binary(Op.LT, b, a), a, b)


def clamp(x: Value, lowest: Number, highest: Number) -> Value:
    return minimum(highest, maximum(lowest, x))


def saturate(x: Value, type: Type) -> Value:
    """Converts between signed integer types, clamping what does not fit."""
    caps = current().caps
    if x.type.bits > type.bits and ("i64" in caps.features or caps.index.bits == 64):  # else its cast saturates
        x = clamp(x, 1 - (1 << type.bits - 1), (1 << type.bits - 1) - 1)
    return x.cast(type)


def fma(a: Number, b: Number, c: Number) -> Value:
    args = same_type(a, b, c)
    return lanewise(Op.FMA, args[0].type, args)


def unary(function: str, x: Value) -> Value:
    return lanewise(Op.MATH, x.type, (x,), function)


def any_lane(condition: Value) -> Value:
    return condition if condition.lanes == 1 else Value(current().pure(Op.ANY, BOOL, (condition.node,)))


def ceil_div(a: Index, b: Index) -> Value:
    return (index(a) + b - 1) // b
