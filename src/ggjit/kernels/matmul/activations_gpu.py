"""Activations to int8 on a GPU: eight threads make a record, each a word of its codes."""

import operator

from ggjit import lang
from ggjit.dtypes.blocks import reciprocal
from ggjit.kernels.core.grid import count, unravel, workgroup_size
from ggjit.kernels.core.operands import Operand, View
from ggjit.kernels.core.sources import Source
from ggjit.kernels.matmul.activations import CHUNK, Records
from ggjit.lang import F32, I32

TEAM = CHUNK // 4


def suits() -> bool:
    return lang.capabilities().subgroup >= TEAM


def quantize(output: Source, source: Source, *, records: Records) -> None:
    """A long row takes several workgroups. Each works out the row's norm again, sooner than wait for it."""
    buffer, x, threads = View(output, writable=True).buffer, Operand(source), workgroup_size()
    grid = (*x.shape[:-1], lang.ceil_div(records.columns, 4 * threads))
    *outer, piece = unravel(lang.tasks(count(grid), threads), grid)
    row, (first, pitch) = x.row(outer), records.locate(x.shape[:-1], outer)
    word = piece * threads + lang.thread()
    start, mine = lang.minimum(word * 4, records.columns - 4), lang.array(F32, 4)
    lang.strips(0, 4, 4, lambda at: row.f32(start + at), mine.__setitem__)
    values = mine[lang.ramp(0, 4)]
    # Compared as integers, a NaN is the largest, and so reaches the result.
    largest = lang.across_threads(lang.across_lanes(abs(values).bitcast(I32), lang.maximum), lang.maximum, TEAM)
    scale = largest.bitcast(F32) * (1 / 127)
    codes = lang.rint(values * reciprocal(scale))
    total = lang.across_threads(lang.across_lanes(codes, operator.add), operator.add, records.group // 4)
    at, quad = first + word // TEAM * pitch, word % TEAM
    with lang.when(word * 4 < records.columns):
        buffer.store(at + quad * 4, codes.cast(I32), 1)
        with lang.when(quad.eq(0)):
            buffer.store(at + CHUNK, scale)
        with lang.when((quad * 4 % records.group).eq(0)):
            buffer.store(at + quad * 4 // records.group * 4 + (CHUNK + 4), total * scale)
