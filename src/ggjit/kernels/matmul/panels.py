"""Cuts a matmul's tokens into *panels*: the tokens that one task multiplies by one matrix.

A panel is adjacent tokens or, for mul_mat_id, some of one expert's. There, `count_pairs` and `route` first sort the
(token, slot) pairs by expert and list the panels in a *plan*, so neither weights nor activations have to move.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ggjit import lang
from ggjit.kernels.core.grid import matrix_of, per_thread, task_at
from ggjit.kernels.core.operands import Operand, View, check, scalar
from ggjit.kernels.core.sources import Source
from ggjit.lang import BOOL, I32, Index, Value

PANEL = 32  # tokens: their int8 activations for a row of 8,192 stay within a 512 KiB cache
SKIP = -1  # the id that picks no expert

# A plan has a row for each pair. Row i holds the i-th pair in sorted order, and describes the i-th panel.
PAIR, EXPERT, START, WIDTH = range(4)
PLAN_COLUMNS = 4

Outer = Callable[[Index], tuple[Value, ...]]


@dataclass(frozen=True)
class Panel:
    matrix: Sequence[Value]  # the weights' batch indices
    width: Value  # tokens, perhaps none
    live: Value  # false if the tokens have no expert, so that their results are zero
    source: Outer  # from a token's number within the panel to its row of the inputs
    target: Outer  # and to its row of the output


class Panels:
    """For weights (..., M, K), inputs (..., N, K) and an output (..., N, M)."""

    def __init__(self, output: View, w: Operand, x: Operand, size: int = PANEL) -> None:
        self._w, self._x, self._size = w, x, size
        *self._batches, self.tokens, _ = output.shape
        self.grid = (*self._batches, lang.ceil_div(self.tokens, size))
        self.width = self.tokens  # that a matrix is usually multiplied by

    def __getitem__(self, at: Sequence[Value]) -> Panel:
        *batch, number = at
        start, x_at = number * self._size, matrix_of(self._x, batch, self._batches)
        return Panel(
            matrix_of(self._w, batch, self._batches),
            lang.minimum(self.tokens - start, self._size),
            lang.const(True, BOOL),
            lambda token: (*x_at, start + token),
            lambda token: (*batch, start + token),
        )

    def task(self, row_blocks: Value, threads: int, wanted: Value | None) -> tuple[Value, Panel]:
        """Declares a GPU task for each block of rows and each panel. Panels are last, so neighbours share weights."""
        *batch, block, number = task_at((*self.grid[:-1], row_blocks, self.grid[-1]), threads, wanted)
        return block, self[*batch, number]


class ExpertPanels(Panels):
    """For weights (E, M, K), inputs (T, R, K) and an output (T, U, M). Slot u reads row u % R of its token."""

    def __init__(self, output: View, w: Operand, x: Operand, plan: Source) -> None:
        self._plan, self._experts, self._rows = Operand(plan), w.shape[0], x.shape[1]
        self.tokens, self._slots, _ = output.shape
        self.grid = (_max_panels(self._plan.shape[0], self._experts),)
        self.width = lang.minimum(self.tokens, lang.ceil_div(2 * self._plan.shape[0], lang.maximum(self._experts, 1)))

    def __getitem__(self, at: Sequence[Value]) -> Panel:
        expert, start, width = (lang.index(self._plan[at[0], column]) for column in (EXPERT, START, WIDTH))

        def target(token: Index) -> tuple[Value, Value]:
            pair = lang.index(self._plan[start + token, PAIR])
            return pair // self._slots, pair % self._slots

        def source(token: Index) -> tuple[Value, Value]:
            owner, slot = target(token)
            return owner, slot % self._rows

        live = expert < self._experts
        return Panel([lang.select(live, expert, 0)], width, live, source, target)


def panels_of(output: View, w: Operand, x: Operand, plan: Source | None, size: int = PANEL) -> Panels:
    return Panels(output, w, x, size) if plan is None else ExpertPanels(output, w, x, plan)


def _max_panels(pairs: Value, experts: Value) -> Value:
    return lang.minimum(pairs, pairs // PANEL + experts + 1)


def _bucket(number: Value, experts: Value) -> Value:
    """The expert that an id picks. Ids that pick none share an extra, last bucket."""
    number, experts = lang.saturate(number, I32), experts.cast(I32)
    return lang.select((number < 0) | (number > experts), experts, number)


def count_pairs(output: Source, ids: Source) -> None:
    """(N,) ids to the (E + 1,) sizes of their buckets."""
    counts, row = View(output, writable=True), Operand(ids).row(())
    experts = counts.shape[0] - 1
    with per_thread([lang.select(row.size > 0, experts + 1, 0)]) as (bucket,), lang.without_cooperation():
        one, mine = lang.const(1, I32), bucket.cast(I32)
        counts[bucket,] = row.sum(lambda pair: lang.select(_bucket(row[pair], experts).eq(mine), one, 0), I32)


def route(output: Source, sizes: Source, ids: Source) -> None:
    """Writes the plan. Each bucket's thread lists its own pairs and panels."""
    plan, counts, row = View(output, writable=True), Operand(sizes), Operand(ids).row(())
    experts = scalar(sizes.shape[0]) - 1
    with per_thread(counts.shape) as (bucket,):
        count, is_last = lang.index(counts[bucket]), bucket.eq(experts)
        with lang.when((count > 0) | is_last):
            start, panel = lang.Var(lang.index(0)), lang.Var(lang.index(0))
            with lang.loop(bucket) as earlier:
                start.value += lang.index(counts[earlier])
                panel.value += lang.ceil_div(counts[earlier], PANEL)
            # The last bucket's thread also marks all unused panels as empty.
            panels = lang.select(is_last, _max_panels(row.size, experts) - panel.value, lang.ceil_div(count, PANEL))
            with lang.loop(panels) as number:
                width = lang.clamp(count - number * PANEL, 0, PANEL)
                first = lang.select(width > 0, start.value + number * PANEL, 0)
                for column, content in ((EXPERT, bucket), (START, first), (WIDTH, width)):
                    plan[panel.value + number, column] = content
            with lang.loop(row.size) as pair, lang.when(_bucket(row[pair], experts).eq(bucket.cast(I32))):
                plan[start.value, PAIR] = pair
                start.value += 1
                with lang.when(is_last & ~lang.saturate(row[pair], I32).eq(SKIP)):
                    check(row[pair], experts)


def plan_heads(output: Source, positions: Source) -> None:
    """What `route` would write if every token's ids were 0, 1, 2 and so on. Only the count of `positions` matters."""
    plan, tokens = View(output, writable=True), scalar(positions.shape[0])
    heads, panels = plan.shape[0] // lang.maximum(tokens, 1), lang.ceil_div(tokens, PANEL)
    with per_thread(plan.shape[:1]) as (row,):
        head, first = lang.minimum(row // panels, heads), row % panels * PANEL
        plan[row, PAIR], plan[row, EXPERT] = row % tokens * heads + row // tokens, head
        plan[row, START] = lang.select(head < heads, head * tokens + first, 0)
        plan[row, WIDTH] = lang.select(head < heads, lang.minimum(tokens - first, PANEL), 0)
