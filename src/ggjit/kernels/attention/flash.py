"""Attention's tasks over plain tensors, for `flash_attn_ext`, and the merging of their splits.

A query is one token of one head. The fewer the queries, the more splits fit in the room for partial results.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ggjit import lang
from ggjit.kernels.attention import cpu, gpu
from ggjit.kernels.attention.paged_cache import PAGE
from ggjit.kernels.attention.scoring import FLOOR, Mask, Scoring, slope
from ggjit.kernels.attention.template import TAIL, KVSource, Task
from ggjit.kernels.core.grid import count, is_gpu, matrix_of, per_thread, task_at
from ggjit.kernels.core.operands import LOWEST, Column, Operand, View, check, scalar
from ggjit.kernels.core.sources import Source
from ggjit.lang import F32, Capabilities, Index, Value

SPLIT_KEYS = 128  # a split of fewer costs more to start and merge than it saves
CPU_ROWS = 64  # queries in a CPU's task, when there are many
MOST_SIZES = 2048  # of a key and a value together, for such a task's arrays to fit a thread's scratch memory
MOST_SUMS = 32  # in the registers of a GPU's thread


@dataclass(frozen=True)
class Settings:
    """What a kernel is compiled for."""

    key_size: int
    value_size: int
    heads: int  # of one token, that share their keys, values and mask, and that one task takes
    many: bool | None  # whether there are cpu.MANY queries with one key head; None if that varies
    splits: int  # at most
    has_mask: bool
    has_rows: bool


@dataclass(frozen=True)
class Merged:
    """A query's result. A key's share in it is exp(score - peak) * inverse."""

    result: Column
    peak: Value
    inverse: Value


def split_limits(caps: Capabilities) -> tuple[int, int]:
    """The most splits of a query's keys, and the number of partial results that keeps the device busy."""
    return (8, 2048) if caps.lanes > 1 else (32, 8192)


def splits_used(room: Index, queries: Index, keys: Index, most: int) -> Value:
    fitting = lang.index(room) // lang.maximum(lang.index(queries), 1)
    return lang.clamp(lang.minimum(fitting, lang.index(keys) // SPLIT_KEYS), 1, most)


def scoring(mask: Mask | None, max_bias: Value, softcap: Value, power: Value) -> Scoring:
    """As in ggml, ALiBi's slope scales the mask. Unless `softcap` is 0, a score has already been divided by it."""

    def factor(head: Value) -> Value:
        return lang.choose(max_bias.eq(0.0), lambda: 1.0, lambda: slope(head, power, max_bias))

    capped = (lambda score, *_: lang.tanh(score) * softcap,)
    return Scoring(capped, mask, factor if mask else None, ~softcap.eq(0.0))


class _Problem:
    """A kernel's arguments: queries, keys, values, a mask and a list of rows, to (room, DV + TAIL) partial results."""

    def __init__(self, output: Source, *sources: Source, settings: Settings) -> None:
        self.out, self.settings, rest = View(output, writable=True), settings, iter(sources)
        self.q, self.k, self.v = (Operand(next(rest)) for _ in range(3))
        self.mask = View(next(rest)) if settings.has_mask else None
        self.rows = Operand(next(rest)) if settings.has_rows else None
        # `group` adjacent query heads have the same keys and values.
        self.scale, max_bias, softcap, self.group, power = map(scalar, rest)
        *self.batch, self.heads, self.tokens, _ = self.q.shape
        self.keys = self.rows.shape[-1] if self.rows else self.k.shape[-2]
        self.splits = splits_used(self.out.shape[0], count(self.q.shape[:-1]), self.keys, settings.splits)
        self.scoring = scoring(self._read_mask if self.mask else None, max_bias, softcap, power)

    def _read_mask(self, start: Value, key: Value) -> Value:
        """`start` is where the query's row of the mask starts."""
        assert self.mask
        flat = replace(self.mask.source, shape=(1, 1), strides=(1, self.mask.source.strides[-1]), offset=0)
        return lang.maximum(LOWEST, Operand(flat).row([start]).f32(key))


def attend(*sources: Source, settings: Settings) -> None:
    problem, caps = _Problem(*sources, settings=settings), lang.capabilities()
    queries = problem.tokens * problem.group  # for each key head
    if rows := _gpu_rows(caps, settings):
        grid = (*problem.batch, problem.heads // problem.group, problem.splits, lang.ceil_div(queries, rows))
        place = task_at(grid, gpu.threads_for(caps, settings.value_size))
        gpu.attend(_Task(problem, place, problem.group, rows))
        return
    few = 1 if is_gpu() else settings.heads
    many = settings.many if caps.lanes > 1 and settings.key_size + settings.value_size <= MOST_SIZES else False
    is_many = queries >= cpu.MANY if many is None else lang.const(many, lang.BOOL)
    teams = problem.heads // lang.select(is_many, problem.group, few)
    parts = lang.select(is_many, lang.ceil_div(queries, CPU_ROWS), problem.tokens)
    # The queries come last, since neighbours then read the same keys.
    with lang.without_cooperation(), per_thread((*problem.batch, teams, problem.splits, parts)) as place:
        if many is not False:
            with lang.when(is_many):
                cpu.attend(_Task(problem, place, problem.group, CPU_ROWS))
        if many is not True:
            with lang.when(~is_many):
                cpu.attend(_Task(problem, place, lang.index(few), few))


def _gpu_rows(caps: Capabilities, settings: Settings) -> int:
    """How many queries a workgroup takes: a power of two, or 0 if not even one fits."""
    sums = -(-settings.value_size // gpu.threads_for(caps, settings.value_size))
    wanted = {True: 16, None: 8, False: 1 << (settings.heads - 1).bit_length()}[settings.many]
    most = min(wanted, gpu.most_rows(caps, settings.key_size, settings.value_size), MOST_SUMS // max(sums, 1))
    return 1 << most.bit_length() >> 1


class _TensorSource(KVSource):
    stretch = 48

    def __init__(self, problem: _Problem, batch: Sequence[Value], head: Value) -> None:
        self.problem, self.batch, settings = problem, batch, problem.settings
        self.key_size, self.value_size = settings.key_size, settings.value_size
        self.sparse, self.has_gaps = settings.has_mask or settings.has_rows, settings.has_rows
        self.halves = [(x, matrix_of(x, (*batch, head), problem.q.shape)) for x in (problem.k, problem.v)]

    def page(self, number: Value) -> Value:
        return number

    def element(self, page: Value, half: int, slot: Value, d: Value) -> Value:
        tensor, matrix = self.halves[half]
        return tensor.row((*matrix, page * PAGE + slot)).f32(d)

    def locate(self, key: Value) -> tuple[Value, Value]:
        if self.problem.rows is None:
            return lang.index(0), key
        listed = lang.saturate(self.problem.rows[*self.batch, key], lang.capabilities().index)
        row = lang.Var(lang.index(-1))
        with lang.when(listed >= 0):
            _, good = check(listed, self.problem.k.shape[-2])
            row.value = lang.select(good, listed, -1)
        return lang.index(0), row.value

    def prefetch_rows(self, key_row: Value, value_row: Value) -> None:
        rows, sizes = (key_row, value_row), (self.key_size, self.value_size)
        for (tensor, matrix), row, size in zip(self.halves, rows, sizes, strict=True):
            view = View(tensor.source)
            if view.source.layout is None and view.source.strides[-1] == 1:
                first = view.place((*matrix, row, 0)) // view.dtype.block * view.dtype.size
                for offset in range(0, size * view.dtype.size // view.dtype.block, 4 * cpu.LINE):
                    view.buffer.prefetch(first + offset)


class _Task(Task):
    """`place` is the batch's indices, a team of `heads` adjacent heads, a split, and a part of the team's queries."""

    def __init__(self, problem: _Problem, place: Sequence[Value], heads: Value, capacity: int) -> None:
        *self.batch, team, self.split, part = place
        self.problem, self.scoring, self.scale, self.out = problem, problem.scoring, problem.scale, problem.out
        self.heads, self.first_head, self.first = heads, team * heads, part * capacity
        self.source = _TensorSource(problem, self.batch, self.first_head)
        self.capacity, self.group = capacity, capacity
        self.rows = lang.minimum(problem.tokens * heads - self.first, capacity)
        length = lang.ceil_div(problem.keys, problem.splits * PAGE) * PAGE
        self.start, self.stop = self.split * length, lang.minimum(self.split * length + length, problem.keys)

    def _token(self, row: Value) -> Value:
        return (self.first + row) // self.heads

    def head(self, row: Value) -> Value:
        return self.first_head + (self.first + row) % self.heads

    def query(self, row: Value) -> list[tuple[int, int, Column]]:
        return [(0, self.source.key_size, self.problem.q.row((*self.batch, self.head(row), self._token(row))).f32)]

    def position(self, row: Value) -> Value:
        """Where the query's row of the mask starts."""
        if (mask := self.problem.mask) is None:
            return lang.index(0)
        tiled = (i % size for i, size in zip((*self.batch, self.head(row)), mask.shape, strict=False))
        return mask.place((*tiled, self._token(row), 0))

    def result(self, row: Value) -> tuple[Value, ...]:
        problem, number, at = self.problem, self.split, (*self.batch, self._token(row), self.head(row))
        for i, size in zip(at, (*problem.batch, problem.tokens, problem.heads), strict=True):
            number = number * size + i
        return (number,)


def merge(partial: Operand, query: Value, queries: Value, splits: Value, sink: Value, most: int) -> Merged:
    """Joins a query's partial results. `sink` is one more score, which has no value."""
    size, factors = partial.shape[1] - TAIL, lang.array(F32, most)
    peak = lang.Var(lang.maximum(FLOOR, sink))
    with lang.loop(splits) as split:
        peak.value = lang.maximum(partial[split * queries + query, size], peak.value)
    weight = lang.Var(lang.exp(sink - peak.value))
    with lang.loop(splits) as split:
        row = partial.row([split * queries + query])
        factors[split] = factor = lang.exp(row[size] - peak.value)
        weight.value = lang.fma(row[size + 1], factor, weight.value)
    inverse = lang.select(weight.value.bitcast(lang.U32).eq(0), 0.0, 1.0 / weight.value)

    def result(d: Value) -> Value:
        total = lang.Var(partial[query, d] * factors[0])
        with lang.loop(1, splits) as split:
            total.value = lang.fma(partial[split * queries + query, d], factors[split], total.value)
        return total.value * inverse

    return Merged(result, peak.value, inverse)
