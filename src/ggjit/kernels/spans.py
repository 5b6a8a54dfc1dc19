"""One sequence of a ragged batch, as a kernel with recurrent state sees it."""

from __future__ import annotations

from ggjit import lang
from ggjit.kernels.grid import share
from ggjit.kernels.operands import Column, Operand, View, check, checked
from ggjit.kernels.sources import Source
from ggjit.lang import Index, Value

FIRST, COUNT, OLD, NEW = range(4)  # the columns of the table
COLUMNS = 4


class Span:
    """Its tokens are `first` up to `end`. It reads the slot `old`, and may write the slot `new` if all is `good`."""

    def __init__(self, table: Operand, sequence: Value, tokens: Index, slots: Index) -> None:
        self.first = checked(table[sequence, FIRST], tokens)
        self.end = self.first + checked(table[sequence, COUNT], lang.index(tokens) - self.first + 1)
        self.old, (self.new, self.good) = checked(table[sequence, OLD], slots), check(table[sequence, NEW], slots)

    def row(self, x: Operand, state: Operand, token: Value) -> Column:
        """Row `token` of the (T, C) `x`; or, before the first, what the (slots, N, C) state has for it."""
        fresh = x.row([lang.maximum(token, 0)])
        kept = state.row([self.old, lang.clamp(token - self.first + state.shape[1], 0, state.shape[1] - 1)])
        return lambda j: lang.choose(token >= self.first, lambda: fresh.f32(j), lambda: kept.f32(j))


def remember(output: Source, source: Source, table: Source) -> None:
    state, x, spans = View(output, writable=True), Operand(source), Operand(table)
    with share((spans.shape[0], *state.shape[1:])) as mine:
        sequence, tap = mine.outer
        span = Span(spans, sequence, x.shape[0], state.shape[0])
        row = span.row(x, Operand(output), span.end - state.shape[1] + tap)
        with lang.when(span.good):
            mine.each(row, lambda j, value: state.__setitem__((span.new, tap, j), value))
