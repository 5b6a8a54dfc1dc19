"""The templates that fill a tensor element by element or block by block. Most ops lower to one of these."""

import math
from collections.abc import Sequence

from ggjit import lang
from ggjit.dtypes import BlockFormat
from ggjit.kernels.grid import gather, share
from ggjit.kernels.operands import Column, Operand, View, check
from ggjit.kernels.sources import Source
from ggjit.lang import Index, Value


def fill(output: Source, source: Source) -> None:
    """Stores a source of the output's own scalar type, bit for bit."""
    target, operand = View(output, writable=True), Operand(source)
    with share(target.shape, operand.reduces) as mine:
        mine.each(operand.row(mine.outer).bits, lambda column, bits: target.store_bits((*mine.outer, column), bits))


def scatter_rows(output: Source, source: Source, rows: Source) -> None:
    """output[rows[i]] = source[i], for (R, K), (N, K) and (N,)."""
    target, operand = View(output, writable=True), Operand(source)
    with share(operand.shape, operand.reduces) as mine:
        (row, good), values = check(Operand(rows)[mine.outer], target.shape[0]), operand.row(mine.outer)
        with lang.when(good):
            mine.each(values.bits, lambda column, bits: target.store_bits((row, column), bits))


def encode(output: Source, source: Source, importance: Source | None = None) -> None:
    """Quantizes a source into the output's block format. `importance` has its shape, and weighs each error."""
    target, operand, size = View(output, writable=True), Operand(source), output.dtype.block
    with share((*target.shape[:-1], target.shape[-1] // size), operand.reduces, run=64) as mine:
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
    block = target.block(target.place((*outer, first)))
    for field, content in format.encode(gather(values, first, format.block).__getitem__).items():
        block.write(field, 0, content, field.size // content.lanes)


def copy_blocks(output: Source, source: Source) -> None:
    """Copies whole blocks between views, and between layouts: this is what repacks a matrix and what undoes that."""
    target, origin, format = View(output, writable=True), View(source), output.dtype
    assert isinstance(format, BlockFormat)
    with share((*target.shape[:-1], target.shape[-1] // format.block), run=256) as mine, mine.loop() as number:
        old, new = (view.block(view.place((*mine.outer, number * format.block))) for view in (origin, target))
        for field in format.fields:
            width = math.gcd(4, field.size)
            for at in range(0, field.size, width):
                new.write(field, at, old.read(field, at, width), width)
