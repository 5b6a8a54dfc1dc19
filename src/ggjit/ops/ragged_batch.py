"""Recurrent ops over a ragged batch, in which each sequence has its own number of tokens.

What a sequence's earlier batches left behind is in a slot of a state tensor.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ggjit import dtypes, lang
from ggjit.graph import Read, Schedule
from ggjit.kernels.core.operands import Column, Operand, checked
from ggjit.kernels.recurrent import spans
from ggjit.kernels.recurrent.recurrence import Heads, Rule
from ggjit.lang import Value
from ggjit.ops.core.define import index_map, overwrite, overwrite_and_fill
from ggjit.ops.core.tensor import Tensor
from ggjit.ops.recurrences import scan_schedule

SAVE_RECENT_ROWS = Schedule("save_recent_rows", spans.save_recent_rows, in_place=True)


@dataclass(frozen=True)
class Spans:
    """Which tokens of a batch are each sequence's, and where its state is."""

    sequences: Tensor  # (T,) rows of the table
    table: Tensor  # (S, 4): its first token, its count of tokens, the slot to read and another to write


def last_positions(positions: Tensor, where: Spans, reach: int) -> Tensor:
    """(T,) -> (T,): the position of the last token of each token's span, or the one `reach` ahead if that is nearer."""

    def last(at: Sequence[Value], positions: Operand, sequences: Operand, table: Operand, reach: Value) -> Value:
        row = table.row([checked(sequences[at[0]], table.shape[0])])
        following = row[0].cast(lang.I32) + row[1].cast(lang.I32) - at[0].cast(lang.I32) - 1
        return positions[at[0]].cast(lang.I32) + lang.minimum(following, reach.cast(lang.I32))

    indices = [positions, where.sequences, where.table]
    return index_map("last_positions", last, positions.shape, dtypes.I32, indices=indices, scalars=[reach])


def recent_rows(x: Tensor, state: Tensor, where: Spans) -> Tensor:
    """(T, C), (slots, N, C) -> (T, N + 1, C) in f32: the N rows before each token in its sequence, and then its own."""

    def row(at: Sequence[Value], x: Operand, state: Operand, sequences: Operand, table: Operand) -> Column:
        token, tap = at
        span = spans.Span(table, checked(sequences[token], table.shape[0]), x.shape[0], state.shape[0])
        return span.row(x, state, lang.index(token) + tap - state.shape[1])

    shape, indices = (x.shape[0], state.shape[1] + 1, x.shape[1]), [where.sequences, where.table]
    return index_map("recent_rows", row, shape, dtypes.F32, x, state, indices=indices, by_row=True)


def save_recent_rows(x: Tensor, state: Tensor, where: Spans) -> Tensor:
    """The (slots, N, C) state, with each sequence's last N rows of the (T, C) `x` in the slot that it writes.

    Read the old slots from the result, which keeps them. Where a graph spans devices, a read of the argument may be put
    off until after this write, which would then have to copy the state.
    """
    return overwrite(SAVE_RECENT_ROWS, state, [(x, Read.STORED)], [where.table])


def causal_conv(x: Tensor, taps: Tensor, state: Tensor, where: Spans) -> Tensor:
    """(T, C), (K, C), (slots, N, C) -> (T, C) in f32: `recent_rows` times `taps`, summed, without storing it.

    The taps are spread evenly over those N + 1 rows.
    """
    before, count = state.shape[1], taps.shape[0]
    back = range(before, -1, -(before // (count - 1)))

    def row(at: Sequence[Value], x: Operand, taps: Operand, state: Operand, ids: Operand, table: Operand) -> Column:
        span = spans.Span(table, checked(ids[at[0]], table.shape[0]), x.shape[0], state.shape[0])
        terms = [(span.row(x, state, lang.index(at[0]) - back[n]), taps.row([n])) for n in range(count)]

        def element(j: Value) -> Value:
            total = lang.const(0.0, lang.F32.vector(j.lanes))
            for signal, weights in terms:
                total = lang.fma(signal(j), weights.f32(j), total)
            return total

        return element

    indices = [where.sequences, where.table]
    return index_map("causal_conv", row, x.shape, dtypes.F32, x, taps, state, indices=indices, by_row=True)


def scan(rule: Rule, streams: Sequence[Tensor], state: Tensor, where: Spans) -> tuple[Tensor, Tensor]:
    """Applies a token's `rule` along each sequence. `streams` are its operands, each (T, H or a divisor of H, .), and
    the state is (slots, H, values, keys) -> the output (T, H, values), and the state with the new slots written.
    """
    op = scan_schedule("scan", spans.recur, Heads(rule, state.shape[3], state.shape[2]), in_place=True)
    state, output = overwrite_and_fill(op, state, streams[0].shape, [(x, Read.STORED) for x in streams], [where.table])
    return output, state
