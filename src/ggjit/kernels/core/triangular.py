"""Forward and back substitution. Columns are independent, so they are a CPU's lanes and a GPU's threads."""

from ggjit import lang
from ggjit.kernels.core.grid import is_gpu, per_thread
from ggjit.kernels.core.operands import Operand, View
from ggjit.kernels.core.sources import Source
from ggjit.lang import F32, Value

ACCUMULATORS = 4  # vectors of columns that a CPU solves together, to hide the latency of each chain of FMAs


def substitute(output: Source, matrix: Source, sides: Source, *, lower: bool, unit: bool) -> None:
    """Solves a @ x = b for a triangular a (..., N, N), and b (..., N, M)."""
    x, a, b = View(output, writable=True), Operand(matrix), Operand(sides)
    *batches, size, columns = x.shape
    lanes = lang.capabilities().lanes
    widths = [1] if is_gpu() else [ACCUMULATORS * lanes, lanes, 1]
    with per_thread((*batches, lang.ceil_div(columns, widths[0]))) as (*batch, part):

        def solve(column: Value) -> None:
            with lang.loop(size) as done:
                i = done if lower else size - 1 - done
                row, total = a.row((*batch, i)), lang.Var(lang.const(0, F32.vector(column.lanes)))
                with lang.loop(*((0, i) if lower else (i + 1, size))) as j:
                    solved = x.buffer.load(F32, x.place((*batch, j, column)) * 4)
                    total.value = lang.fma(row.f32(j), solved, total.value)
                rest = b.row((*batch, i)).f32(column) - total.value
                x[*batch, i, column] = rest if unit else rest / row.f32(i)

        start = part * widths[0]
        stop = lang.minimum(start + widths[0], columns)
        for width in widths:  # what is too narrow for one width goes to the next
            end = stop - (stop - start) % width
            with lang.loop(start, end, width) as first:
                solve(lang.ramp(first, width))
            start = end
