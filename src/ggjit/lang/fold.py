"""Integer and boolean nodes evaluated in Python: for constant folding, and for a launch's task count."""

import operator
from collections.abc import Callable, Sequence

from ggjit.lang.ir import Node, Op, Type

BINARY: dict[Op, Callable[[int, int], int]] = {
    Op.ADD: operator.add,
    Op.SUB: operator.sub,
    Op.MUL: operator.mul,
    # Only a launch that is skipped, or a branch that is never taken, divides by an empty axis.
    Op.DIV: lambda a, b: a // b if b else 0,
    Op.MOD: lambda a, b: a % b if b else 0,
    Op.AND: operator.and_,
    Op.OR: operator.or_,
    Op.XOR: operator.xor,
    Op.SHL: operator.lshift,
    Op.SHR: operator.rshift,
    Op.LT: operator.lt,
    Op.LE: operator.le,
    Op.EQ: operator.eq,
}


def wrap(number: float, type: Type) -> float:
    """`number` as a register of `type` would hold it."""
    if type.kind == "float":
        return float(number)
    if type.kind == "bool":
        return int(bool(number))
    lowest = -(1 << type.bits - 1) if type.kind == "int" else 0
    return (int(number) - lowest) % (1 << type.bits) + lowest


def evaluate(node: Node, params: Sequence[float]) -> int:
    """The value of an integer expression of a kernel's scalar arguments."""
    if node.op is Op.CONST:
        return int(node.attr[0])
    if node.op is Op.PARAM:
        return int(params[node.attr])
    args = [evaluate(arg, params) for arg in node.args]
    if node.op is Op.SELECT:
        return args[1] if args[0] else args[2]
    return BINARY[node.op](*args)
