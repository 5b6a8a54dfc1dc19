"""Attention's tasks over the paged cache and over the latent cache, and the merging of their splits.

A task is one split of one token's keys, for a group of query heads with one key head. On a CPU, adjacent tokens of a
prompt that see the same pages of a paged cache form a run, and the first one's task does the work of all. A page is
then fetched once for them, and their heads fill the registers.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ggjit import lang
from ggjit.kernels.attention import cpu, gpu
from ggjit.kernels.attention.cache_sources import LatentSource, PagedSource, PickedSource, QuantizedSource
from ggjit.kernels.attention.paged_cache import PAGE, KeyRange, Pages, most_splits
from ggjit.kernels.attention.quantized_cache import Coding
from ggjit.kernels.attention.scoring import Scoring
from ggjit.kernels.attention.template import KVSource, Task
from ggjit.kernels.core.grid import has_tensor_cores, is_gpu, per_thread, task_at
from ggjit.kernels.core.operands import Column, Operand, View, scalar
from ggjit.kernels.core.sources import Source
from ggjit.lang import Capabilities, Index, Value

MOST_HEADS = 8  # in a task: each takes registers, and shared or private memory
LATENT_HEADS = 16  # in a CPU's task: their queries, and their sums, each about fill a first-level cache at rank 512
RESIDENT = 2048  # f32s of queries, or of sums, that leave a CPU's first-level cache room for a page
LARGEST_EXPONENT = 80.0  # of a sink's weight, which then stays finite


def heads_per_task(per_key_head: int, most: int = MOST_HEADS) -> int:
    return max(heads for heads in range(1, most + 1) if per_key_head % heads == 0)


@dataclass(frozen=True)
class Heads:
    """The sizes that a kernel is compiled for."""

    size: int  # of a value, and of a key without its `rope`
    splits: int  # the most, of one token's keys
    group: int = 1  # query heads that one task takes over a paged cache, all of one key head
    groups: int = 1  # for each key head
    rope: int | None = None  # for a latent cache: the dimensions that follow the latent in a key
    coding: Coding | None = None  # of a quantized cache
    picked: int = 0  # with `Picks`, the tokens that a key stands for. A token's limit is then its last pick.
    final: bool = False  # there is one split, and no merge follows

    @staticmethod
    def paged(caps: Capabilities, size: int, per_key_head: int, coding: Coding | None) -> "Heads":
        # For 8 key heads, a GPU's splits about fill a large one's processors.
        splits = 4 if caps.lanes > 1 else 16 if has_tensor_cores(caps) else 8
        # Fewer heads in a workgroup are far better than no workgroups.
        group = heads_per_task(per_key_head, min(gpu.most_rows(caps, size, size) or MOST_HEADS, MOST_HEADS))
        return Heads(size, splits, group, per_key_head // group, coding=coding)


class Problem:
    """A kernel's arguments. It takes (T, H, D) queries to (splits, T, H, D + TAIL) partial results.

    Over a latent cache with a `rope`, a query has two parts.
    """

    def __init__(self, output: Source, *sources: Source, heads: Heads, scoring: Scoring) -> None:
        parts = 2 if heads.rope else 1
        self.out, self.heads, self.scoring = View(output, writable=True), heads, scoring
        self.queries, (self.cache, *rest) = [Operand(part) for part in sources[:parts]], sources[parts:]
        self._batch, self._limits = rest[:3], rest[3:-2]
        self.picks = Operand(rest[4]) if heads.picked else None
        self.scale, self._window = map(scalar, rest[-2:])
        self.tokens, self.query_heads, _ = self.queries[0].shape

    def pages(self, token: Value) -> tuple[Pages, KeyRange]:
        pages = Pages(token, scalar(self.cache.shape[0]), *self._batch)
        return pages, pages.key_range(Operand(self._limits[0])[token] if self._limits else None, self._window)

    def paged_source(self, pages: Pages, head: Value) -> KVSource:
        if coding := self.heads.coding:
            return QuantizedSource(self.cache, self.heads.size, pages, head, coding)
        return PagedSource(self.cache, self.heads.size, pages, head)


def attend(*sources: Source, heads: Heads, scoring: Scoring, most_tokens: int | None = None) -> None:
    """With `most_tokens`, a GPU's workgroups leave larger batches to another kernel."""
    problem, caps, group = Problem(*sources, heads=heads, scoring=scoring), lang.capabilities(), heads.group
    room = gpu.most_rows(caps, heads.size + (heads.rope or 0), heads.size)
    splits = most_splits(heads.splits, problem.tokens)
    grid: tuple[lang.Index, ...]
    if heads.rope is None:
        grid = (problem.query_heads // group, splits, problem.tokens)
    else:
        group = next((n for n in (8, 4, 2) if n <= room), 1) if is_gpu() else LATENT_HEADS
        grid = (splits, problem.tokens, lang.ceil_div(problem.query_heads, group))

    def task_for(place: Sequence[Value]) -> _Task:  # in either grid, neighbours read the same pages
        number, split, token = place if heads.rope is None else (place[2], *place[:2])
        return _Task(problem, group, number, split, token)

    if group <= room:
        wanted = None if most_tokens is None else problem.tokens <= most_tokens
        task = task_for(task_at(grid, gpu.threads_for(caps, heads.size), wanted))
        task.rows, task.stop = lang.select(task.used, task.rows, 0), lang.select(task.used, task.stop, 0)
        gpu.attend(task)
        return
    with lang.without_cooperation(), per_thread(grid) as place:
        task = task_for(place)
        with lang.when(task.used):
            if task.source.transposed and not is_gpu():
                task.join_run()
            with lang.when(task.rows > 0):
                cpu.attend(task)


class _Task(Task):
    """For the `number`th group of heads."""

    def __init__(self, problem: Problem, group: int, number: Value, split: Value, token: Value) -> None:
        self.problem, self.split, self.token, self.first_head, heads = (
            problem,
            split,
            token,
            number * group,
            problem.heads,
        )
        self.scoring, self.scale, self.out = problem.scoring, problem.scale, problem.out
        self.pages, self.keys = problem.pages(token)
        self.used, first_page, end_page = self.keys.split(split, heads.splits, problem.tokens)
        self.start, self.stop = first_page * PAGE, lang.minimum(end_page * PAGE, self.keys.last + 1)
        self.capacity, self.group, self.rows = group, group, lang.index(group)
        self._spans: lang.Array | None = None
        if heads.rope is None:
            self.source = problem.paged_source(self.pages, number // heads.groups)
        else:
            self.source = LatentSource(problem.cache, heads.size, heads.rope, self.pages, heads.coding)
            self.rows, self.final = lang.minimum(problem.query_heads - self.first_head, group), heads.final
        if problem.picks:
            self.source = PickedSource(self.source, self.pages, picks := problem.picks.row((token,)), heads.picked)
            self.scale = lang.select(picks[0] < 0, math.nan, self.scale)

    def join_run(self) -> None:
        """If the token is in a whole run, the first takes the rows of all and the others take none."""
        fitting = (size for size in (1, 2, 4) if size * self.group * self.source.key_size <= RESIDENT)
        size = max([cpu.TILE // math.gcd(cpu.TILE, self.group), *fitting])  # its rows make whole tiles
        if size == 1:
            return
        problem, pages, token, rank = self.problem, self.pages, self.token, self.pages.position % size
        self._spans = spans = lang.array(token.type, 2 * size)
        together = lang.Var(lang.index(0))
        with lang.when((token >= rank) & (token - rank + size <= problem.tokens)), lang.loop(size) as member:
            its_pages, its = problem.pages(token - rank + member)
            follows = its_pages.sequence.eq(pages.sequence) & its_pages.position.eq(pages.position - rank + member)
            together.value += lang.select(follows & its.has_pages_of(self.keys), lang.index(1), 0)
            spans[member * 2], spans[member * 2 + 1] = its.first, its.last
        spans[0], spans[1] = self.keys.first, self.keys.last
        tokens = lang.select(together.value.eq(size), lang.select(rank.eq(0), lang.index(size), 0), 1)
        self.capacity, self.rows = size * self.group, tokens * self.group

    def _member(self, row: Value) -> Index:
        """Which token of the run a row belongs to."""
        return row // self.group if self._spans else 0

    def span(self, number: Index) -> tuple[Value, Value]:
        spans = self._spans
        return (spans[number * 2], spans[number * 2 + 1]) if spans else (self.keys.first, self.keys.last)

    def head(self, row: Value) -> Value:
        return self.first_head + (row % self.group if self._spans else row)

    def position(self, row: Value) -> Value:
        return self.pages.position + self._member(row)

    def query(self, row: Value) -> list[tuple[int, int, Column]]:
        heads, at = self.problem.heads, self.result(row)[1:]
        parts = zip((0, heads.size), (heads.size, heads.rope or 0), self.problem.queries, strict=False)
        return [(start, size, part.row(at).f32) for start, size, part in parts]

    def result(self, row: Value) -> tuple[Value, ...]:
        return self.split, self.token + self._member(row), self.head(row)


def merge(
    at: Sequence[Value],
    parts: Sequence[tuple[Operand, Sequence[Operand]]],
    sinks: Operand | None,
    window: Value,
    size: int,
) -> Value:
    """An element of the (T, heads * size) result.

    Each of `parts` is the (splits, T, heads, size + TAIL) partial results over some keys, with the positions and then
    any limits. After the first part, a negative limit means no keys.
    """
    token, head, dimension = at[0], at[1] // size, at[1] % size

    def split(partial: Operand, number: Index) -> list[Value]:
        return [partial[number, token, head, column] for column in (dimension, size, size + 1)]

    total, peak, weight = map(lang.Var, split(parts[0][0], 0))
    for later, (partial, places) in enumerate(parts):
        position, last = (lang.maximum(lang.index(each[token]), 0) for each in (places[0], places[-1]))
        splits = KeyRange(position, last, window).splits(partial.shape[0], partial.shape[1])
        with lang.loop(0, lang.select(places[-1][token] < 0, 0, splits)) if later else lang.loop(1, splits) as number:
            its_total, its_peak, its_weight = split(partial, number)
            higher = its_peak > peak.value
            shrink = lang.exp(-abs(its_peak - peak.value))
            old, new = lang.select(higher, shrink, 1.0), lang.select(higher, 1.0, shrink)
            total.value = total.value * old + its_total * new
            weight.value = weight.value * old + its_weight * new
            peak.value = lang.maximum(its_peak, peak.value)
    if sinks is not None:
        weight.value += lang.exp(lang.minimum(sinks[head].cast(lang.F32) - peak.value, LARGEST_EXPONENT))
    return total.value * (1.0 / weight.value)
