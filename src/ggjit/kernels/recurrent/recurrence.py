"""The linear recurrences: each head has a matrix of state, with a key axis and a value axis, that each token updates.

A token sums only along the key axis, so the value axis is divided among threads. An op supplies a `Rule`, and
whoever calls `recur` says where each sequence's tokens and state are.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ggjit import lang
from ggjit.kernels.core.grid import is_gpu, per_thread, task_at, unravel, workgroup_size
from ggjit.kernels.core.lanes import sums_of
from ggjit.kernels.core.operands import Operand, Row, View, checked, scalar
from ggjit.kernels.core.sources import Source, Stored
from ggjit.lang import F32, Index, Value

Values = Sequence[Value]

MAX_KEYS = 4096  # so that a task's state fits its private memory
SLICE = 4096  # elements of state in a CPU's task: half of a small L1 cache
PREFETCH_TOKENS = 2  # ahead; tokens' rows lie pages apart, so the hardware prefetcher misses them
UNROLLED = 32  # most elements of state that a GPU's thread keeps in registers
FEW_TOKENS = 8  # the chunked form takes a batch with this many more tokens than sequences


@dataclass(frozen=True)
class Update:
    """What one token does to one head. An index may be a vector of adjacent ones."""

    keys: Callable[[Value], Values]  # numbers for an index on the key axis; the first is the query
    # Numbers for an index on the value axis, given the probe: the old state's dot product with the last of `keys`.
    values: Callable[[Value, Value], Values]
    # From an element of state, its keys and its values: the new element, and what the query sees there.
    element: Callable[[Value, Values, Values], tuple[Value, Value]]
    # For a rule that `chunks`: the whole head's decay, and what its one value gains for each unit of the probe.
    decay: Value | None = None
    feedback: Value | None = None


@dataclass(frozen=True)
class Rule:
    update: Callable[..., Update]  # of the head's row in each of the token's operands, then the op's scalars
    probes: bool = False
    keys_last: bool = True  # whether a head's state is (values, keys), and not (keys, values)
    tiled: bool = False  # whether an operand's fewer heads repeat as 0 1 0 1, and not as 0 0 1 1
    chunks: bool = False  # whether it has the form that chunked.py describes


@dataclass(frozen=True)
class Heads:
    rule: Rule
    keys: int
    values: int


@dataclass(frozen=True)
class Run:
    """One head of one sequence. A thread loads its elements of state before it saves any, so both may be one place."""

    start: Value  # its first token
    stop: Value
    inputs: Sequence[tuple[Operand, Callable[[Value], Values]]]  # each with the outer indices of a token's row
    load: Callable[[Values], Value]  # by the two indices within the head's state
    save: Callable[[Value, Values, Value], None]  # takes the number of the snapshot first
    emit: Callable[[Value, Value, Value], None]  # takes a token, an index on the value axis, and the output there

    def rows(self, token: Value) -> list[Row]:
        return [operand.row(outer(token)) for operand, outer in self.inputs]

    def prefetch(self, token: Value) -> None:
        for operand, outer in self.inputs:
            if isinstance(source := operand.source, Stored) and source.dtype.block == source.strides[-1] == 1:
                view, size = View(source), source.dtype.size
                with lang.loop(0, view.shape[-1] * size, 64) as line:
                    view.buffer.prefetch(view.place((*outer(token), 0)) * size + line)


Runs = Callable[[Value, Value], Run]  # of a sequence and a head


@dataclass(frozen=True)
class Form:
    """Which batches a kernel takes, where a GPU has one kernel for prompts and another for a few tokens."""

    leaves_prompts: bool = False
    chunked: Callable[[Heads, tuple[Index, Index], Runs, Value], None] | None = None  # takes only prompts


ANY_BATCH = Form()


def recur(
    form: Form,
    heads: Heads,
    shape: tuple[Index, Index],
    tokens: Value,
    runs: Runs,
    scalars: Values = (),
    snapshots: Index = 1,
) -> None:
    """`shape` is (sequences, heads), and `tokens` counts those of all sequences.

    Snapshot n is the state n tokens before the end, or else the first state.
    """
    snapshots = lang.index(snapshots)
    has_prompts = (tokens - shape[0] >= FEW_TOKENS) & snapshots.eq(1)
    if form.chunked:
        form.chunked(heads, shape, runs, has_prompts)
    elif is_gpu():
        _recur_gpu(heads, shape, runs, scalars, snapshots, ~has_prompts if form.leaves_prompts else None)
    else:
        _recur_cpu(heads, shape, runs, scalars, snapshots)


def batch(
    output: Source, state: Source, *rest: Any, heads: Heads, streams: int, has_ids: bool, form: Form = ANY_BATCH
) -> None:
    """Sequences of equal length. The flat output is the snapshots (K, B, H, ., .), then the outputs (B, T, H, values).

    `rest` is `streams` operands (B, T, H, .), the first with all of B and H; any ids (B,); K; and the op's scalars.
    """
    target, first = View(output, writable=True), Operand(state)
    operands = [Operand(source) for source in rest[: streams + has_ids]]
    snapshots, *scalars = map(scalar, rest[streams + has_ids :])
    (sequences, tokens, count, _), area = operands[0].shape, heads.keys * heads.values
    width, tiled = heads.keys if heads.rule.keys_last else heads.values, heads.rule.tiled

    def run(sequence: Value, head: Value) -> Run:
        slot = checked(operands[-1][sequence], first.shape[0]) if has_ids else sequence

        def outer(operand: Operand) -> Callable[[Value], Values]:
            if operand is operands[0]:
                return lambda token: (sequence, token, head)
            batches, _, own, _ = operand.shape
            # A head may be so small that dividing costs as much as its token does.
            row = lang.choose(own.eq(count), lambda: head, lambda: head % own if tiled else head // (count // own))
            group = lang.choose(batches.eq(sequences), lambda: sequence, lambda: sequence // (sequences // batches))
            return lambda token: (group, token, row)

        def load(at: Values) -> Value:
            def element() -> Value:
                return first[slot, head, *at].cast(F32)

            # With a varying count of slots, not even the one that stands in for a bad id need exist.
            return lang.choose(first.shape[0] > 0, element, lambda: 0.0) if has_ids else element()

        def save(snapshot: Value, at: Values, value: Value) -> None:
            target[(((snapshot * sequences + sequence) * count + head) * area + at[0] * width + at[1],)] = value

        def emit(token: Value, j: Value, value: Value) -> None:
            row = (sequence * tokens + token) * count + head
            target[(snapshots * sequences * count * area + row * heads.values + j,)] = value

        return Run(lang.index(0), tokens, [(each, outer(each)) for each in operands[:streams]], load, save, emit)

    recur(form, heads, (sequences, count), sequences * tokens, run, scalars, snapshots)


def _walk(run: Run, snapshots: Value, step: Callable[[Value], None], save: Callable[[Value], None]) -> None:
    with lang.loop(snapshots) as number:
        back = snapshots - 1 - number
        start = lang.select(number.eq(0), run.start, lang.maximum(run.stop - back - 1, run.start))
        lang.barrier()  # PoCL miscompiles a divergent branch directly before a loop with barriers
        with lang.loop(start, lang.maximum(run.stop - back, run.start)) as token:
            step(token)
        save(back)


def _recur_cpu(heads: Heads, shape: tuple[Index, Index], runs: Runs, scalars: Values, snapshots: Value) -> None:
    """A task keeps a slice of one head in L1 through all tokens, with its vectors along the contiguous axis."""
    rule, caps = heads.rule, lang.capabilities()
    if rule.keys_last:
        key_lanes, value_lanes, unit = math.gcd(heads.keys, caps.lanes), 1, math.gcd(heads.values, 8)
    else:
        key_lanes, value_lanes = 1, math.gcd(heads.values, caps.lanes)
        unit = math.gcd(heads.values, 4 * caps.lanes)
    most = min(heads.values, max(unit, SLICE // heads.keys))
    size = max(n for n in range(unit, most + 1, unit) if heads.values % n == 0)  # of the slice, on the value axis
    lanes = math.gcd(size, caps.lanes)
    state, probes, outputs = (lang.array(F32, count) for count in (size * heads.keys, size, size))

    def place(i: Value, j: Value) -> Value:
        return j * heads.keys + i if rule.keys_last else i * size + j

    def sweep(
        accumulators: int,
        keys: Sequence[lang.Array],
        values: Sequence[lang.Array],
        term: Callable[[Value, Value, Values, Values], Value],
        sums: lang.Array,
    ) -> None:
        """Sums `term(i, j, keys, values)` times the first of `keys` over the key axis, for several values at once."""
        count = math.gcd(size // value_lanes, accumulators, key_lanes if rule.keys_last else accumulators)
        with lang.loop(0, size, count * value_lanes) as first:
            columns = [lang.ramp(first + n * value_lanes, value_lanes) for n in range(count)]
            owns = [[each[j] for each in values] for j in columns]
            totals = [lang.Var(lang.const(0, F32.vector(key_lanes * value_lanes))) for _ in columns]
            with lang.loop(0, heads.keys, key_lanes) as start:
                i = lang.ramp(start, key_lanes)
                shared = [each[i] for each in keys]
                for j, own, total in zip(columns, owns, totals, strict=True):
                    total.value = lang.fma(term(i, j, shared, own), shared[0], total.value)
            if rule.keys_last:
                sums[lang.ramp(first, count)] = sums_of([total.value for total in totals])
            else:
                for j, total in zip(columns, totals, strict=True):
                    sums[j] = total.value

    with per_thread((*shape, heads.values // size)) as (sequence, head, part):
        run, base = runs(sequence, head), part * size

        def each_element(visit: Callable[[Values, Value], None]) -> None:
            rows, columns = (size, heads.keys) if rule.keys_last else (heads.keys, size)
            step = math.gcd(columns, 4 * caps.lanes)
            with lang.loop(rows) as row, lang.loop(0, columns, step) as first:
                column = lang.ramp(first, step)
                visit((base + row, column) if rule.keys_last else (row, base + column), row * columns + column)

        def outside(i: Value, j: Value) -> Values:
            return (base + j, i) if rule.keys_last else (i, base + j)

        def advance(token: Value, single: bool = False) -> None:
            """A `single` token reads and writes the state in place, so that memory and arithmetic overlap."""

            def probed(i: Value, j: Value, *_: Values) -> Value:
                if single:
                    state[place(i, j)] = run.load(outside(i, j))
                return state[place(i, j)]

            if not single:
                with lang.when(token + PREFETCH_TOKENS < run.stop):
                    run.prefetch(token + PREFETCH_TOKENS)
            update = rule.update(*run.rows(token), *scalars)
            keys = _staged(heads.keys, update.keys)
            if rule.probes:
                sweep(8, keys[-1:], [], probed, probes)
            values = _staged(size, lambda j: update.values(base + j, probes[j] if rule.probes else lang.const(0, F32)))

            def element(i: Value, j: Value, keys: Values, values: Values) -> Value:
                old = run.load(outside(i, j)) if single and not rule.probes else state[place(i, j)]
                new, seen = update.element(old, keys, values)
                if single:
                    run.save(lang.index(0), outside(i, j), new)
                else:
                    state[place(i, j)] = new
                return seen

            sweep(caps.registers // 4, keys, values, element, outputs)
            with lang.loop(0, size, lanes) as j:
                run.emit(token, base + lang.ramp(j, lanes), outputs[lang.ramp(j, lanes)])

        with lang.when((run.stop - run.start).eq(1) & snapshots.eq(1)):
            advance(run.start, single=True)
        with lang.otherwise():
            each_element(lambda at, own: state.__setitem__(own, run.load(at)))
            _walk(run, snapshots, advance, lambda back: each_element(lambda at, own: run.save(back, at, state[own])))


def _staged(size: int, numbers: Callable[[Value], Values]) -> list[lang.Array]:
    """Each of `numbers(i)` as an array, so that it is decoded and computed once for all of a slice."""
    lanes = math.gcd(size, lang.capabilities().lanes)
    with lang.loop(0, size, lanes) as first:
        at = lang.ramp(first, lanes)
        columns = numbers(at)
        arrays = [lang.array(F32, size) for _ in columns]
        for array, column in zip(arrays, columns, strict=True):
            array[at] = column
    return arrays


def _recur_gpu(
    heads: Heads, shape: tuple[Index, Index], runs: Runs, scalars: Values, snapshots: Value, wanted: Value | None
) -> None:
    """A team of threads has one index on the value axis, and each member keeps runs of its keys in registers.

    A workgroup has one sequence, so all of it takes the same number of iterations.
    """
    rule, caps, threads = heads.rule, lang.capabilities(), workgroup_size(64)
    lanes = math.gcd(heads.keys, 4)
    # Where values are contiguous, a small team leaves each warp enough adjacent ones to fill a memory sector.
    most = 1 if not caps.shared_bytes else 4 if not rule.keys_last else 16 if caps.subgroup >= 16 else 8
    team = math.gcd(heads.keys // lanes, most, threads)
    own_keys, teams, rows = heads.keys // team, threads // team, lang.index(shape[1]) * heads.values
    sequence, group = task_at((shape[0], lang.ceil_div(rows, teams)), threads, wanted)
    row, member = group * teams + lang.thread() // team, lang.thread() % team
    head, j = unravel(lang.minimum(row, rows - 1), (shape[1], heads.values))  # spare threads only join the sums
    run, state = runs(sequence, head), lang.array(F32, own_keys)

    def mine() -> Iterator[tuple[Value, Value]]:
        """Places in `state`, each with its indices on the key axis."""
        for first in map(lang.index, range(0, own_keys, lanes)) if own_keys <= UNROLLED else _counted(own_keys, lanes):
            yield lang.ramp(first, lanes), lang.ramp(first * team + member * lanes, lanes)

    def over_team(total: lang.Var) -> Value:
        return lang.across_threads(lang.across_lanes(total.value, operator.add), operator.add, team)

    def advance(token: Value) -> None:
        update = rule.update(*run.rows(token), *scalars)
        probe, output = (lang.Var(lang.const(0, F32.vector(lanes))) for _ in range(2))
        if rule.probes:
            for own, i in mine():
                probe.value = lang.fma(state[own], update.keys(i)[-1], probe.value)
        values = update.values(j, over_team(probe) if rule.probes else lang.const(0, F32))
        for own, i in mine():
            keys = update.keys(i)
            state[own], seen = update.element(state[own], keys, values)
            output.value = lang.fma(seen, keys[0], output.value)
        total = over_team(output)
        with lang.when((row < rows) & member.eq(0)):
            run.emit(token, j, total)

    def save(back: Value) -> None:
        with lang.when(row < rows):
            for own, i in mine():
                run.save(back, (j, i) if rule.keys_last else (i, j), state[own])

    for own, i in mine():
        state[own] = run.load((j, i) if rule.keys_last else (i, j))
    _walk(run, snapshots, advance, save)


def _counted(stop: int, step: int) -> Iterator[Value]:
    """Makes the body of a Python loop the body of the kernel's."""
    with lang.loop(0, stop, step) as counter:
        yield counter
