"""Divides the elements of a shape among tasks: slices of a row on a CPU, and single elements on a GPU's threads."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass

from ggjit import lang
from ggjit.kernels.core.operands import Column, Operand, View
from ggjit.lang import Index, Value
from ggjit.lang.matrices import Element
from ggjit.lang.tiles import tiles_of

WORKGROUP = 256  # enough to hide latency on every GPU; a device or a compiled kernel may allow fewer


def is_gpu() -> bool:
    """True on a GPU, where threads take the place of a CPU's vector lanes."""
    return lang.capabilities().lanes == 1


def has_tiles(caps: lang.Capabilities, element: Element) -> bool:
    """Whether a device has matrix tiles of that type, with the threads and shared memory that their kernels need."""
    threads, nbytes = (WORKGROUP // 2, 32 << 10) if caps.tiles else (WORKGROUP, 48 << 10)
    return caps.workgroup >= threads and caps.shared_bytes >= nbytes and tiles_of(caps, element) is not None


def has_tensor_cores(caps: lang.Capabilities) -> bool:
    """Whether it has CUDA's tiles, whose layout is known."""
    return has_tiles(caps, "f16") and not caps.tiles


def workgroup_size(wanted: int = WORKGROUP) -> int:
    return min(wanted, lang.capabilities().workgroup)


def count(shape: Sequence[Index]) -> Value:
    return math.prod(shape, start=lang.index(1))  # type: ignore[return-value]


def unravel(number: Value, shape: Sequence[Index]) -> tuple[Value, ...]:
    at = []
    for size in reversed(shape[1:]):
        at.append(number % size)
        number //= size
    return (number, *reversed(at)) if shape else ()


def task_at(shape: Sequence[Index], threads: int = 1, wanted: Value | None = None) -> tuple[Value, ...]:
    """Declares a task for each position in `shape`, or none unless `wanted`. Returns this task's position."""
    tasks = count(shape) if wanted is None else lang.select(wanted, count(shape), 0)
    return unravel(lang.tasks(tasks, threads), shape)


@dataclass(frozen=True)
class RowSlice:
    """The columns of one row that this thread takes."""

    outer: tuple[Value, ...]
    start: Value
    stop: Value
    step: int = 1
    single: bool = False

    def loop(self) -> AbstractContextManager[Value]:
        return nullcontext(self.start) if self.single else lang.loop(self.start, self.stop, self.step)

    def each(self, compute: Column, consume: Callable[[Value, Value], None]) -> None:
        """Like `lang.strips`."""
        if is_gpu():
            with self.loop() as column:
                consume(column, compute(column))
        else:
            lang.strips(self.start, self.stop, lang.capabilities().lanes, compute, consume)


@contextmanager
def per_thread(shape: Sequence[Index]) -> Iterator[tuple[Value, ...]]:
    """Declares the kernel's tasks so that one thread takes each position in `shape`, and yields that position."""
    threads = workgroup_size()
    number = lang.tasks(lang.ceil_div(count(shape), threads), threads) * threads + lang.thread()
    with lang.when(number < count(shape)) if threads > 1 else nullcontext():
        yield unravel(number, shape)


@contextmanager
def row_slices(shape: Sequence[Index], whole_rows: bool = False, run: int = 4096) -> Iterator[RowSlice]:
    """Declares the kernel's tasks: `run` columns each on a CPU, or `whole_rows`, as a reduction needs."""
    rows, columns = shape[:-1], lang.index(shape[-1])
    if whole_rows and lang.capabilities().shared_bytes:
        threads = workgroup_size()
        row = lang.tasks(count(rows), threads)
        yield RowSlice(unravel(row, rows), lang.thread(), columns, threads)
    elif whole_rows:
        with per_thread(rows) as outer:
            yield RowSlice(outer, lang.index(0), columns)
    elif is_gpu():
        with per_thread(shape) as at:
            yield RowSlice(at[:-1], at[-1], at[-1] + 1, single=True)
    else:
        with per_thread((*rows, lang.ceil_div(columns, run))) as at:
            yield RowSlice(at[:-1], at[-1] * run, lang.minimum(at[-1] * run + run, columns))


def finish(target: View, outer: Sequence[Value], column: Value, epilogue: Operand, result: Value) -> None:
    """Applies an epilogue to one result, and stores it."""
    target.store_bits((*outer, column), epilogue.carrying(lambda _: result).row(outer).bits(column))


def gather(values: Column, start: Value, size: int) -> lang.Array:
    """Copies a short run of a row to a private array, from which it can be read in any pattern."""
    copy = lang.array(lang.F32, size)
    lanes = 1 if is_gpu() else math.gcd(size, 32)
    lang.strips(0, size, lanes, lambda at: values(start + at), copy.__setitem__)
    return copy


def matrix_of(operand: Operand, batch: Sequence[Value], sizes: Sequence[Value]) -> list[Value]:
    """Maps the output's batch indices to an operand's, which may be broadcast as in grouped-query attention."""
    return [i // (size // own) for i, size, own in zip(batch, sizes, operand.shape, strict=False)]
