"""A copy whose source and output are contiguous along different axes. It works in tiles, to avoid gathers."""

from dataclasses import replace

from ggjit import lang
from ggjit.kernels.core import maps
from ggjit.kernels.core.grid import is_gpu, per_thread, task_at, workgroup_size
from ggjit.kernels.core.operands import Operand, View
from ggjit.kernels.core.sources import Source, Stored
from ggjit.lang import Value

MIN_SIDE = 16  # elements along each of the two axes, below which a tile is mostly idle
TASK = 64  # the side of what a CPU's task takes: a cache line of the narrowest type
SHARED = 32  # the side of a workgroup's tile: a warp reads one of its rows


def copy_transposed(output: Source, source: Source) -> None:
    """`maps.fill` for a source that is contiguous along its last axis, and an output along the axis before that."""
    assert isinstance(output, Stored)
    output = replace(output, strides=(*output.strides[:-2], 1, output.strides[-1]))
    target, operand = View(output, writable=True), Operand(source)
    if not is_gpu():
        _in_registers(target, operand)
    elif workgroup_size() >= SHARED and lang.capabilities().shared_bytes >= 8 * SHARED * (SHARED + 1):
        _in_shared_memory(target, operand)
    else:
        maps.fill(output, source)


def _in_registers(target: View, operand: Operand) -> None:
    (*batch, rows, columns), side = target.shape, lang.capabilities().lanes
    tile = lang.array(operand.type.bits, side * side)

    def square(outer: list[Value], top: Value, left: Value) -> None:
        with lang.loop(side) as i:
            bits = operand.row((*outer, top + i)).bits
            lang.strips(0, side, side, lambda j: bits(j + left), lambda j, value: tile.__setitem__(j + i * side, value))
        for j, vector in enumerate(_transposed([tile[lang.ramp(i * side, side)] for i in range(side)])):
            target.store_bits((*outer, lang.ramp(top, side), left + j), vector)

    with per_thread((*batch, lang.ceil_div(columns, TASK), lang.ceil_div(rows, TASK))) as (*outer, across, down):
        tops = down * TASK, lang.minimum(down * TASK + TASK, rows)
        lefts = across * TASK, lang.minimum(across * TASK + TASK, columns)
        with (
            lang.when((rows >= side) & (columns >= side)),
            lang.loop(*lefts, side) as left,
            lang.loop(*tops, side) as top,
        ):
            square(outer, lang.minimum(top, rows - side), lang.minimum(left, columns - side))  # the last ones overlap
        with lang.when((rows < side) | (columns < side)), lang.loop(*tops) as i, lang.loop(*lefts) as j:
            target.store_bits((*outer, i, j), operand.row((*outer, i)).bits(j))


def _transposed(vectors: list[Value]) -> list[Value]:
    """Exchanges the two off-diagonal quarters of each square of side 2, then of side 4, and so on."""
    lanes = range(len(vectors))
    for step in (1 << bit for bit in range(len(vectors).bit_length() - 1)):
        stays = [lang.const([lane & step == half for lane in lanes], lang.BOOL) for half in (0, step)]
        partners = [lang.shuffle(vectors[i ^ step], [lane ^ step for lane in lanes]) for i in lanes]
        vectors = [lang.select(stays[bool(i & step)], vectors[i], partners[i]) for i in lanes]
    return vectors


def _in_shared_memory(target: View, operand: Operand) -> None:
    (*batch, rows, columns), threads = target.shape, workgroup_size()
    *outer, down, across = task_at((*batch, lang.ceil_div(rows, SHARED), lang.ceil_div(columns, SHARED)), threads)
    top, left, near, first = down * SHARED, across * SHARED, lang.thread() % SHARED, lang.thread() // SHARED
    pitch = SHARED + 1  # so that a column lies in different banks
    tile = lang.array(operand.type.bits, SHARED * pitch, "shared")
    with lang.loop(first, SHARED, threads // SHARED) as far, lang.when((top + far < rows) & (left + near < columns)):
        tile[far * pitch + near] = operand.row((*outer, top + far)).bits(left + near)
    lang.barrier()
    with lang.loop(first, SHARED, threads // SHARED) as far, lang.when((top + near < rows) & (left + far < columns)):
        target.store_bits((*outer, top + near, left + far), tile[near * pitch + far])
