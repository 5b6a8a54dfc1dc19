"""Groups a prompt's queries so that a GPU's workgroup reads each page of the cache once for many of them.

A task takes one split of the keys, one group of heads and some adjacent tokens. Those of its tokens that follow one
another and see the same pages have the same splits, and form a *run*. A run's rows are its queries, by token and head.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from ggjit import lang
from ggjit.kernels.attention.paged import Problem
from ggjit.kernels.attention.paged_cache import PAGE, KeyRange, most_splits
from ggjit.kernels.core.grid import task_at
from ggjit.lang import BOOL, I32, Value

FEW = 32  # tokens. Up to here each has tasks of its own, since they are likely to be of different sequences.
SEQUENCE, POSITION, FIRST, LAST = range(4)


@dataclass(frozen=True)
class Query:
    head: Value
    position: Value
    first: Value  # the keys that it sees, as i32s
    last: Value


class _Tokens:
    """What each of a task's tokens sees, in shared memory and in 32 bits."""

    def __init__(self, problem: Problem, start: Value, count: Value, most: int) -> None:
        self.start, self.count, self._table, me = start, count, lang.array(I32, 4 * most, "shared"), lang.thread()
        with lang.when(me < count):
            pages, keys = problem.pages(start + me)
            for column, number in enumerate((pages.sequence, pages.position, keys.first, keys.last)):
                self._table[me * 4 + column] = number.cast(I32)
        lang.barrier()

    def get(self, token: Value, column: int) -> Value:
        return self._table[token * 4 + column]

    def alike(self, a: Value, b: Value) -> Value:
        pages = [(self.get(a, column) // PAGE).eq(self.get(b, column) // PAGE) for column in (FIRST, LAST)]
        return self.get(a, SEQUENCE).eq(self.get(b, SEQUENCE)) & pages[0] & pages[1]


class Run:
    """Its tokens see keys from `low` to `high` between them. If they have no such split, it has no rows or pages."""

    def __init__(self, problem: Problem, tokens: _Tokens, first: Value, team: Value, split: Value) -> None:
        self._tokens, self._first, self._team, self._group = tokens, first, team, problem.heads.group
        self.split, self.key_head = split, team // problem.heads.groups
        length, going = lang.Var(lang.index(1)), lang.Var(lang.const(True, BOOL))
        low, high = lang.Var(tokens.get(first, FIRST)), lang.Var(tokens.get(first, LAST))
        with lang.loop(first + 1, tokens.count) as token:
            going.value &= tokens.alike(first, token)
            with lang.when(going.value):
                length.value += 1
                low.value = lang.minimum(low.value, tokens.get(token, FIRST))
                high.value = lang.maximum(high.value, tokens.get(token, LAST))
        self.length, self.low, self.high = length.value, low.value, high.value
        keys = KeyRange(lang.index(self.low), lang.index(self.high), lang.index(1))
        used, self.first_page, end_page = keys.split(split, problem.heads.splits, problem.tokens)
        self.rows, self.end_page = lang.select(used, self.length * self._group, 0), lang.select(used, end_page, 0)
        self.pages = problem.pages(tokens.start + first)[0]

    def place(self, row: Value) -> tuple[Value, Value]:
        """A row's token and head."""
        return self._tokens.start + self._first + row // self._group, self._team * self._group + row % self._group

    def query(self, row: Value) -> Query:
        position, first, last = (self._tokens.get(self._first + row // self._group, n) for n in (POSITION, FIRST, LAST))
        return Query(self.place(row)[1], lang.index(position), first, last)


@contextmanager
def runs(problem: Problem, rows: int, threads: int, wanted: Value | None = None) -> Iterator[Run]:
    """Declares tasks of up to `rows` queries, and loops over this task's runs."""
    heads, most = problem.heads, rows // problem.heads.group
    span = lang.select(problem.tokens <= FEW, 1, most)
    splits = most_splits(heads.splits, problem.tokens)
    grid = lang.ceil_div(problem.tokens, span), splits, problem.query_heads // heads.group
    tile, split, team = task_at(grid, threads, wanted)
    tokens = _Tokens(problem, tile * span, lang.minimum(problem.tokens - tile * span, span), most)
    count, first = lang.Var(lang.index(1)), lang.Var(lang.index(0))
    with lang.loop(1, tokens.count) as token:
        count.value += lang.select(tokens.alike(token - 1, token), lang.index(0), 1)
    with lang.loop(count.value):
        run = Run(problem, tokens, first.value, team, split)
        yield run
        first.value += run.length
