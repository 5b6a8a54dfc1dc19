"""Recurrent state for a ragged batch: each sequence has a span of tokens, a slot to read and a slot to write."""

from __future__ import annotations

from collections.abc import Callable

from ggjit import lang
from ggjit.kernels.core.grid import row_slices
from ggjit.kernels.core.operands import Column, Operand, View, check, checked
from ggjit.kernels.core.sources import Source
from ggjit.kernels.recurrent import recurrence
from ggjit.kernels.recurrent.recurrence import ANY_BATCH, Form, Heads
from ggjit.lang import Index, Value

FIRST, COUNT, OLD, NEW = range(4)  # the columns of the table
COLUMNS = 4
PREFETCH_BYTES = 4096  # ahead in both slots. A CPU takes several short rows at once, which hardware does not follow.


class Span:
    """A sequence's tokens, `first` up to `end`. It reads the slot `old`, and may write the slot `new` if `good`."""

    def __init__(self, table: Operand, sequence: Value, tokens: Index, slots: Index) -> None:
        self.first = checked(table[sequence, FIRST], tokens)
        self.end = self.first + checked(table[sequence, COUNT], lang.index(tokens) - self.first + 1)
        self.old, (self.new, self.good) = checked(table[sequence, OLD], slots), check(table[sequence, NEW], slots)

    def row(self, x: Operand, state: Operand, token: Value) -> Column:
        """Row `token` of the (T, C) `x`; or, before the first, what the (slots, N, C) state has for it."""
        fresh = x.row([lang.maximum(token, 0)])
        old = state.row([self.old, lang.clamp(token - self.first + state.shape[1], 0, state.shape[1] - 1)])
        return lambda j: lang.choose(token >= self.first, lambda: fresh.f32(j), lambda: old.f32(j))


def save_recent_rows(output: Source, source: Source, table: Source) -> None:
    """Saves each sequence's last rows, which its next convolution needs, to its new slot of the state."""
    state, x, spans = View(output, writable=True), Operand(source), Operand(table)
    with row_slices((spans.shape[0], *state.shape[1:])) as mine:
        sequence, tap = mine.outer
        span = Span(spans, sequence, x.shape[0], state.shape[0])
        row = span.row(x, Operand(output), span.end - state.shape[1] + tap)
        with lang.when(span.good):
            mine.each(row, lambda j, value: state.__setitem__((span.new, tap, j), value))


def recur(output: Source, results: Source, *rest: Source, heads: Heads, form: Form = ANY_BATCH) -> None:
    """Runs each sequence from its old slot of the (slots, H, ., .) output to its new one, and fills (T, H, values).

    `rest` is the rule's operands, each (T, H or a divisor of it, .), and then the table.
    """
    state, old, target = View(output, writable=True), Operand(output), View(results, writable=True)
    *streams, table = map(Operand, rest)
    tokens, count, _ = target.shape

    def run(sequence: Value, head: Value) -> recurrence.Run:
        span = Span(table, sequence, tokens, state.shape[0])

        def outer(own: Value) -> Callable[[Value], recurrence.Values]:
            row = head % own if heads.rule.tiled else head // (count // own)
            return lambda token: (token, row)

        def load(at: recurrence.Values) -> Value:
            for slot in (span.old, span.new):
                place = state.place((slot, head, *(each[0] for each in at)))
                state.buffer.prefetch(place * state.dtype.size + PREFETCH_BYTES)
            return old[span.old, head, *at]

        def save(_: Value, at: recurrence.Values, value: Value) -> None:
            with lang.when(span.good):
                state[span.new, head, *at] = value

        return recurrence.Run(
            span.first,
            span.end,
            [(each, outer(each.shape[1])) for each in streams],
            load,
            save,
            lambda token, j, value: target.__setitem__((token, head, j), value),
        )

    recurrence.recur(form, heads, (table.shape[0], count), tokens, run)
