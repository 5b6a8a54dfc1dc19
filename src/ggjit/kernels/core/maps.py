"""The templates that fill a tensor element by element or block by block. Most ops lower to one of these."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from ggjit import lang
from ggjit.dtypes import BlockFormat, Scalar, StoredBlock
from ggjit.dtypes.encoding import Run, require
from ggjit.kernels.core.grid import RowSlice, gather, is_gpu, row_slices
from ggjit.kernels.core.operands import Column, Operand, Row, View, scalar
from ggjit.kernels.core.sources import Computed, Source, Stored, parts
from ggjit.lang import Index, Value

BUNDLE = 1024  # elements of short rows in one CPU task: enough to hide the divisions that locate the first row
DECODED = 32  # elements of a block format that a CPU decodes together: as many as share a scale in most

Store = Callable[[Value, Value], None]


@contextmanager
def rows_of(
    shape: Sequence[Index], whole_rows: bool = False, run: int = 4096, bundle: int = BUNDLE
) -> Iterator[RowSlice]:
    """`row_slices`, for cheap elements: a CPU's task takes several rows if they are short."""
    if is_gpu() or whole_rows or len(shape) < 2:
        with row_slices(shape, whole_rows, run) as mine:
            yield mine
        return
    rows = bundle // (lang.index(shape[-1]) + 1) + 1
    with row_slices((*shape[:-2], lang.ceil_div(shape[-2], rows), shape[-1]), run=run) as mine:
        first = mine.outer[-1] * rows
        with lang.loop(first, lang.minimum(first + rows, shape[-2])) as row:
            yield replace(mine, outer=(*mine.outer[:-1], row))


def store_run(target: View, outer: Sequence[Value], source: Source, mine: RowSlice, bits: Column) -> None:
    """Stores `bits` at this thread's columns of one row of `target`."""

    def store(column: Value, value: Value) -> None:
        target.store_bits((*outer, column), value)

    everything, lanes = [target.source, *parts(source)], lang.capabilities().lanes
    if is_gpu() or not all(map(_is_contiguous, everything)):
        mine.each(bits, store)
    elif any(part.dtype.block > 1 for part in everything):
        _unrolled(mine, DECODED, bits, store)
    elif all(part.formula.moves for part in everything if isinstance(part, Computed)):
        _copy(mine.start, mine.stop, lanes * max(4 // target.dtype.size, 1), bits, store)
    else:
        _unrolled(mine, 2 * lanes, bits, store)


def _is_contiguous(part: Source) -> bool:
    """Whether adjacent columns are sure to be adjacent in memory, so that a wide vector is not a wide gather."""
    if isinstance(part, Stored):
        return part.strides[-1] in (0, 1) and scalar(part.offset).multiple % part.dtype.block == 0
    return isinstance(part, Computed) and (part.formula.kind != "index" or part.formula.by_row or not part.operands)


def _unrolled(mine: RowSlice, lanes: int, bits: Column, store: Store) -> None:
    """`RowSlice.each` that begins with several registers at a time, in a loop that has no test for the tail."""
    count = mine.stop - mine.start
    whole = count // lanes * lanes
    with lang.loop(mine.start, mine.start + whole, lanes) as first:
        _vector(first, lanes, bits, store)
    if count.multiple % lanes:
        replace(mine, start=mine.start + whole).each(bits, store)


def _copy(start: Value, stop: Value, lanes: int, bits: Column, store: Store) -> None:
    """`lang.strips` in which the last vector overlaps the one before, so that only a short run has a tail."""
    with lang.when(stop - start >= lanes):
        fours = start + (stop - start - 1) // (4 * lanes) * (4 * lanes)
        with lang.loop(start, fours, 4 * lanes) as first:  # four loads in flight before the first store
            _vector(first, 4 * lanes, bits, store)
        with lang.loop(fours, stop - lanes, lanes) as first:
            _vector(first, lanes, bits, store)
        _vector(stop - lanes, lanes, bits, store)
    with lang.otherwise():
        lang.strips(start, stop, max(lanes // 4, 1), bits, store)


def _vector(first: Value, lanes: int, bits: Column, store: Store) -> None:
    """One whole vector. It goes through `strips`, because a formula may call `lang.choose`."""
    lang.strips(0, lanes, lanes, lambda at: bits(at + first), lambda at, value: store(at + first, value))


def fill(output: Source, source: Source) -> None:
    """Stores a source of the output's own scalar type, bit for bit."""
    target, operand = View(output, writable=True), Operand(source)
    with rows_of(target.shape, operand.reduces) as mine:
        store_run(target, mine.outer, source, mine, operand.row(mine.outer).bits)


def concat_rows(output: Source, left: Source, right: Source) -> None:
    """Concatenates two sources along the last axis, row by row, so that short output rows are fetched only once."""
    target, split = View(output, writable=True), scalar(left.shape[-1])
    with rows_of(target.shape) as mine:
        for source, start in ((left, lang.index(0)), (right, split)):
            row = Operand(source).row(mine.outer)
            own = replace(mine, start=lang.maximum(mine.start, start), stop=lang.minimum(mine.stop, start + row.size))
            store_run(target, mine.outer, source, own, lambda column: row.bits(column - start))  # noqa: B023


def sum_tiles(output: Source, source: Source) -> None:
    """(A, N, K) -> (A, K), summed over N in registers. `sums.sum_columns` cuts a long N into parallel pieces."""
    target, operand, lanes = View(output, writable=True), Operand(source), lang.capabilities().lanes
    register, wide = Operand(output).type.register, 8 * lanes  # a CPU reads several cache lines of each row at a time

    def total(column: Value) -> Value:
        so_far = lang.Var(lang.const(0, register.vector(column.lanes)))
        with lang.loop(operand.shape[1]) as n:
            so_far.value = so_far.value + operand[(*mine.outer, n, column)].cast(register)
        return so_far.value

    def store(column: Value, value: Value) -> None:
        target[(*mine.outer, column)] = value

    with row_slices(target.shape, run=wide) as mine:
        if is_gpu():
            mine.each(total, store)
            return
        with lang.when((mine.stop - mine.start).eq(wide)):
            store(lang.ramp(mine.start, wide), total(lang.ramp(mine.start, wide)))
        with lang.otherwise():
            mine.each(total, store)


def add_to(output: Source, source: Source) -> None:
    """output += source, in the output's type."""
    target, operand = View(output, writable=True), Operand(source)
    with rows_of(target.shape, operand.reduces) as mine:
        add_run(target, mine.outer, mine, operand.row(mine.outer))


def add_run(target: View, outer: Sequence[Value], mine: RowSlice, values: Row) -> None:
    """Adds `values` to this thread's columns of one row of `target`."""
    dtype = target.dtype
    assert isinstance(dtype, Scalar)

    def add(column: Value, value: Value) -> None:
        old = target.buffer.load(dtype.bits, target.place((*outer, column)) * dtype.size, dtype.size)
        target[(*outer, column)] = dtype.decode(old) + value.cast(dtype.register)

    mine.each(values.__getitem__, add)


def encode(output: Source, source: Source, importance: Source | None = None) -> None:
    """Quantizes a source into the output's block format. `importance` has its shape, and weighs each error."""
    target, operand, size = View(output, writable=True), Operand(source), output.dtype.block
    with row_slices((*target.shape[:-1], target.shape[-1] // size), operand.reduces, run=64) as mine:
        row, weights = operand.row(mine.outer), Operand(importance).row(mine.outer).f32 if importance else None
        with mine.loop() as number:
            encode_block(target, mine.outer, number * size, row.f32, weights)


def encode_block(
    target: View, outer: Sequence[Index], first: Value, values: Column, importance: Column | None = None
) -> None:
    """Writes the block that starts at column `first` of the target's row `outer`, from those columns of `values`.

    One thread does all of it, with no barrier.
    """
    format = target.dtype
    assert isinstance(format, BlockFormat)
    x = Run(gather(values, first, format.block), format.block)
    require(x.fold(lang.maximum, lambda each: each.bitcast(lang.I32) & 0x7FFFFFFF) < 0x7F800000)  # all are finite
    weights = Run(gather(importance, first, format.block), format.block) if importance else None
    format.encode(target.block(target.place((*outer, first))), x, weights)


def copy_blocks(output: Source, source: Source) -> None:
    """Copies whole blocks between views, and between layouts: this is what repacks a matrix and what undoes that."""
    target, origin = View(output, writable=True), View(source)
    with rows_of((*target.shape[:-1], target.shape[-1] // output.dtype.block), run=256, bundle=32) as mine:
        copy_run_of_blocks(target, mine.outer, origin, mine)


def copy_run_of_blocks(target: View, outer: Sequence[Value], origin: View, mine: RowSlice) -> None:
    """Copies this thread's blocks of a row of `origin` to the row `outer` of `target`."""
    format = target.dtype
    assert isinstance(format, BlockFormat)

    def blocks(number: Value) -> list[StoredBlock]:
        ends = (origin, mine.outer), (target, outer)
        return [view.block(view.place((*row, number * format.block))) for view, row in ends]

    if is_gpu() or origin.source.layout or target.source.layout:
        with mine.loop() as number:
            old, new = blocks(number)
            for field in format.fields:
                width = math.gcd(4, field.size)
                for at in range(0, field.size, width):
                    new.write(field, at, old.read(field, at, width), width)
        return
    old, new = blocks(mine.start)  # the run is adjacent bytes on both sides
    _copy(
        lang.index(0),
        (mine.stop - mine.start) * format.size,
        4 * lang.capabilities().lanes,
        lambda at: old.buffer.load(lang.U32, at + old.start, 1),
        lambda at, bits: new.buffer.store(at + new.start, bits, 1),
    )
