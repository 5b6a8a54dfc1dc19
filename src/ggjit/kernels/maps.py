"""The templates that fill a tensor element by element or block by block. Most ops lower to one of these."""

import math

from ggjit import lang
from ggjit.dtypes import BlockFormat
from ggjit.kernels.grid import gather, share
from ggjit.kernels.operands import Operand, View, check
from ggjit.kernels.sources import Source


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


def encode(output: Source, source: Source) -> None:
    """Quantizes a source into the output's block format."""
    target, operand, format = View(output, writable=True), Operand(source), output.dtype
    assert isinstance(format, BlockFormat)
    with share((*target.shape[:-1], target.shape[-1] // format.block), operand.reduces, run=64) as mine:
        row = operand.row(mine.outer)
        with mine.loop() as number:
            first = number * format.block
            block = target.block(target.place((*mine.outer, first)))
            for field, content in format.encode(gather(row.f32, first, format.block).__getitem__).items():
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
