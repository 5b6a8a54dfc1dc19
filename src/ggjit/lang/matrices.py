"""Tensor-core operations (CUDA's ldmatrix and mma.sync) on tiles that a warp holds, with fallbacks.

A *tile* is 8 rows of 4 words. Thread `4 * row + column` of the warp holds one word of it. Where the device lacks the
instructions, the whole workgroup must reach each call together; where it has them, the whole warp.
"""

from collections.abc import Callable, Sequence
from typing import Literal

from ggjit.lang.builder import current
from ggjit.lang.control import Var, barrier, loop, thread, workgroup
from ggjit.lang.intrinsics import dot, from_half, has
from ggjit.lang.ir import F32, U32, Access, Op
from ggjit.lang.memory import Buffer, array
from ggjit.lang.values import Value, clamp, const, fma, index, pack

WARP = 32
HALF_TOP = 14  # the power of two to which numbers are scaled before they become f16s

Element = Literal["i8", "f16", "bf16"]


def _has_instructions() -> bool:
    return has(Op.MATRIX) and not current().caps.tiles


def tile_place() -> tuple[Value, Value]:
    """The row and the column of the word that this thread holds of any tile."""
    return thread() % WARP // 4, thread() % 4


def load_tiles(shared: Buffer, start: Callable[[Value, Value], Value], transposed: bool = False) -> list[Value]:
    """Loads four tiles, whose rows are the 16 aligned bytes at `start(tile, row)`. `transposed` is of 8 by 8 f16s."""
    if _has_instructions():
        at, access = start(thread() % WARP // 8, thread() % 8), Access(shared.memory, 4, 16)
        words = Value(current().emit(Op.TILES, U32.vector(4), (at.node, const(transposed, U32).node), access))
        return [words[tile] for tile in range(4)]
    row, column = tile_place()

    def word(tile: Value) -> Value:
        if not transposed:
            return shared.load(U32, start(tile, row) + column * 4)
        low, high = (shared.load(U32, start(tile, column * 2 + i) + row // 2 * 4) >> row % 2 * 16 for i in range(2))
        return low & 0xFFFF | high << 16

    return [word(index(tile)) for tile in range(4)]


def multiply_tiles(element: Element, a: Sequence[Value], b: Sequence[Value], sums: Value) -> Value:
    """Adds to `sums` the dot product of each of 16 rows of `a` with each of 8 rows of `b`.

    `b` is two tiles side by side, or for "i8" perhaps one. For each, `a` has a tile of rows 0 to 7 and then one of
    rows 8 to 15. The thread at `tile_place` (r, c) has four sums: of row r of `a` with rows 2c and 2c + 1 of `b`, and
    then of row r + 8 with those. They are i32 for "i8", and else f32, which a device may round towards zero.
    """
    if _has_instructions():
        return Value(current().emit(Op.MATRIX, sums.type, (pack(a).node, pack(b).node, sums.node), element))
    words, me, (row, column) = array(U32, workgroup() * (len(a) + len(b)), "shared"), thread(), tile_place()
    barrier()  # in a loop, the previous iteration's reads must have finished
    for number, word in enumerate((*a, *b)):
        words[me + number * workgroup()] = word
    barrier()
    totals = [Var(sums[number]) for number in range(4)]
    with loop(len(b)) as tile, loop(4) as across:
        first = me // WARP * WARP + across
        for number, total in enumerate(totals):
            left = words[(tile * 2 + number // 2) * workgroup() + row * 4 + first]
            right = words[(tile + len(a)) * workgroup() + (column * 2 + number % 2) * 4 + first]
            total.value = _add_product(element, left, right, total.value)
    return pack([total.value for total in totals])


def half_scale(largest: Value) -> tuple[Value, Value]:
    """Given the i32 bits of the largest magnitude among some f32s: a power of two, and its inverse.

    Times the inverse, the numbers reach the top of f16's range, where a sum of two f16s is nearly as exact as an f32.
    """
    exponent = clamp(largest >> 23, HALF_TOP + 1, 254) - HALF_TOP
    return (exponent << 23).bitcast(F32), (254 - exponent << 23).bitcast(F32)


def _add_product(element: Element, a: Value, b: Value, total: Value) -> Value:
    if element == "i8":
        return total + dot([a], [b], -128, 127)
    if element == "bf16":
        low = fma((a << 16).bitcast(F32), (b << 16).bitcast(F32), total)
        return fma((a & 0xFFFF0000).bitcast(F32), (b & 0xFFFF0000).bitcast(F32), low)
    return fma(from_half(a >> 16), from_half(b >> 16), fma(from_half(a & 0xFFFF), from_half(b & 0xFFFF), total))
