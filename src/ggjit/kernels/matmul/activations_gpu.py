"""Quantizes activations to int8 on a GPU. Eight threads make each Q8 block (see activations.py)."""

import operator

from ggjit import lang
from ggjit.dtypes.encoding import reciprocal
from ggjit.kernels.core.grid import task_at, workgroup_size
from ggjit.kernels.core.operands import Operand, View
from ggjit.kernels.core.sources import Source
from ggjit.kernels.matmul.activations import CHUNK, Q8Layout
from ggjit.lang import F32, I32

TEAM = CHUNK // 4  # each thread quantizes four elements, which make one word


def suits() -> bool:
    return lang.capabilities().subgroup >= TEAM


def quantize(output: Source, source: Source, *, q8: Q8Layout) -> None:
    """A long row takes several workgroups. Each recomputes a fused norm, so that none has to wait for another."""
    buffer, x, threads = View(output, writable=True).buffer, Operand(source), workgroup_size()
    *outer, piece = task_at((*x.shape[:-1], lang.ceil_div(q8.columns, 4 * threads)), threads)
    row, (first, pitch) = x.row(outer), q8.locate(x.shape[:-1], outer)
    word = piece * threads + lang.thread()
    start, mine = lang.minimum(word * 4, q8.columns - 4), lang.array(F32, 4)
    lang.strips(0, 4, 4, lambda at: row.f32(start + at), mine.__setitem__)
    values = mine[lang.ramp(0, 4)]
    # The maximum is taken of the bits as integers, so that a NaN wins and reaches the result.
    largest = lang.across_threads(lang.across_lanes(abs(values).bitcast(I32), lang.maximum), lang.maximum, TEAM)
    scale = largest.bitcast(F32) * (1 / 127)
    codes = lang.rint(values * reciprocal(scale))
    total = lang.across_threads(lang.across_lanes(codes, operator.add), operator.add, q8.group // 4)
    at, quad = first + word // TEAM * pitch, word % TEAM
    with lang.when(word * 4 < q8.columns):
        buffer.store(at + quad * 4, codes.cast(I32), 1)
        with lang.when(quad.eq(0)):
            buffer.store(at + CHUNK, scale)
        with lang.when((quad * 4 % q8.group).eq(0)):
            buffer.store(at + quad * 4 // q8.group * 4 + (CHUNK + 4), total * scale)
