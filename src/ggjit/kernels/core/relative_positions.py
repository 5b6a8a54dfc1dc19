"""ggml's add_rel_pos: adds a term for the row and a term for the column to each element of small squares."""

from ggjit import lang
from ggjit.kernels.core.grid import is_gpu, per_thread
from ggjit.kernels.core.operands import Operand, View
from ggjit.kernels.core.runs import runs
from ggjit.kernels.core.sources import Source
from ggjit.lang import Value


def add(output: Source, *sources: Source, side: int) -> None:
    """(N, side * side) squares, then (N, side) terms for their columns and for their rows."""
    out, (squares, columns, rows) = View(output, writable=True), map(Operand, sources)

    def store(n: Value, i: Value, j: Value) -> None:
        out[n, i * side + j] = squares.row([n]).f32(i * side + j) + rows.row([n]).f32(i) + columns.row([n]).f32(j)

    if is_gpu():
        with per_thread((out.shape[0], side, side)) as at:
            store(*at)
    else:  # a side is often shorter than two vectors, so its tail must be a vector too
        with per_thread(out.shape[:1]) as (n,), lang.loop(side) as i:
            for j in runs(side, 2 * lang.capabilities().lanes):
                store(n, i, j)
