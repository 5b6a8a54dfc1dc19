"""Scatters: writing or adding to rows by index. Tables are (..., V, K), rows (..., N, K) and ids (..., N)."""

from collections.abc import Sequence

from ggjit import lang
from ggjit.kernels.core import maps
from ggjit.kernels.core.grid import is_gpu, row_slices
from ggjit.kernels.core.operands import Operand, View, check
from ggjit.kernels.core.sources import Source
from ggjit.lang import Value


def _destination(target: View, outer: Sequence[Value], ids: Source) -> tuple[tuple[Value, ...], Value]:
    """The table's row for one of the source's, and whether it exists. The ids repeat along the batch's axes."""
    numbers, (*batch, n) = Operand(ids), outer
    own = batch[len(outer) - len(numbers.shape) :]
    row, good = check(numbers[(*(i % size for i, size in zip(own, numbers.shape, strict=False)), n)], target.shape[-2])
    return (*batch, row), good


def set_rows(output: Source, source: Source, ids: Source) -> None:
    """output[ids[i]] = source[i], for one scalar type."""
    target, operand = View(output, writable=True), Operand(source)
    with maps.rows_of(operand.shape, operand.reduces) as mine:
        (outer, good), values = _destination(target, mine.outer, ids), operand.row(mine.outer)
        with lang.when(good):
            maps.store_run(target, outer, source, mine, values.bits)


def encode_rows(output: Source, source: Source, ids: Source) -> None:
    """`set_rows` that quantizes."""
    target, operand, size = View(output, writable=True), Operand(source), output.dtype.block
    with row_slices((*operand.shape[:-1], operand.shape[-1] // size), operand.reduces, run=64) as mine:
        (outer, good), values = _destination(target, mine.outer, ids), operand.row(mine.outer)
        with lang.when(good), mine.loop() as number:
            maps.encode_block(target, outer, number * size, values.f32)


def set_blocks(output: Source, source: Source, ids: Source) -> None:
    """`set_rows` for one block format."""
    target, origin = View(output, writable=True), View(source)
    with row_slices((*origin.shape[:-1], origin.shape[-1] // output.dtype.block), run=256) as mine:
        outer, good = _destination(target, mine.outer, ids)
        with lang.when(good):
            maps.copy_run_of_blocks(target, outer, origin, mine)


def add_rows(output: Source, source: Source, ids: Source) -> None:
    """output[ids[i]] += source[i], in the order of i, where ids may repeat.

    Each output element has one owner, so no atomics are needed: a thread scans all the ids for its own columns, and
    takes those for which `id % owners` is its number.
    """
    target, operand, numbers = View(output, writable=True), Operand(source), Operand(ids)
    owners = 32 if is_gpu() else 8
    with (
        row_slices((*operand.shape[:-2], owners, operand.shape[-1]), run=1024) as mine,
        lang.loop(operand.shape[-2]) as n,
    ):
        *batch, owner = mine.outer
        row, good = check(numbers[(*batch, n)], target.shape[-2])
        with lang.when(good & (row & owners - 1).eq(owner)):
            maps.add_run(target, (*batch, row), mine, operand.row((*batch, n)))
