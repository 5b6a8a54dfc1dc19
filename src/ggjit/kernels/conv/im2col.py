"""Kernels that move a window over an image: staging, im2col, depthwise sums, pooling, and the reverse of im2col.

An op passes the four numbers of an `Axis` for each axis of the window.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Literal, NamedTuple

from ggjit import lang
from ggjit.kernels.core.grid import RowSlice, finish, is_gpu, per_thread, row_slices, unravel
from ggjit.kernels.core.operands import LOWEST, Column, Operand, View, scalar
from ggjit.kernels.core.sources import Source, Stored
from ggjit.lang import F32, I32, Index, Value

RUN = 2048  # elements that a CPU's task makes
NARROW = 3  # columns: a row of fewer is not worth a vector
CHANNEL_VECTORS = 4  # computed together where channels come last, so that they share each tap's index arithmetic

Mode = Literal["sum", "max", "winner"]


class Axis(NamedTuple):
    taps: Value
    stride: Value
    padding: Value
    dilation: Value

    def point(self, place: Index, tap: Index) -> Value:
        return self.stride * place + self.dilation * tap - self.padding


def _axes(numbers: Sequence[Any]) -> list[Axis]:
    return [Axis(*map(scalar, numbers[at : at + 4])) for at in range(0, len(numbers), 4)]


def _within(point: Value, size: Value) -> Value:
    return (point >= 0) & (point < size)


@contextmanager
def _bands(shape: Sequence[Value]) -> Iterator[RowSlice]:
    """Like `row_slices`, but a CPU's task takes several short rows, and the runs of a long row are about equal."""
    if is_gpu():
        with row_slices(shape) as mine:
            yield mine
        return
    *outer, rows, columns = shape
    runs, height = lang.ceil_div(columns, RUN), lang.ceil_div(RUN, columns)
    with per_thread((*outer, lang.ceil_div(rows, height), runs)) as (*at, band, run):
        start, stop = run * columns // runs, (run + 1) * columns // runs
        with lang.loop(band * height, lang.minimum(band * height + height, rows)) as row:
            yield RowSlice((*at, row), start, stop)


@contextmanager
def _vectors(start: Value, stop: Value, lanes: int) -> Iterator[Value]:
    """The first column of each vector. The last overlaps the one before, and passes `stop` only if it is alone."""
    with lang.loop(start, stop, lanes) as first:
        yield lang.maximum(lang.minimum(first, stop - lanes), start)


def store_run(target: View, outer: Sequence[Value], start: Value, stop: Value, bits: Column) -> None:
    """Stores part of a row on a CPU. Image rows are short, so a tail is done as one more, overlapping vector."""
    lanes = lang.capabilities().lanes
    with _vectors(start, stop, lanes) as first:
        end = lang.minimum(first + lanes, stop)
        lang.strips(first, end, lanes, bits, lambda column, value: target.store_bits((*outer, column), value))


def _fill(
    output: Source,
    epilogue: Source,
    compute: Callable[[tuple[Value, ...], Value, int], Value],
    type: lang.Type = F32,
    vectors: int = 1,
) -> None:
    """`compute(outer, first, lanes)` gives the results from column `first` on, of which some may lie beyond the row."""
    target, after, lanes = View(output, writable=True), Operand(epilogue), vectors * lang.capabilities().lanes
    with _bands(target.shape) as mine:
        if is_gpu():
            finish(target, mine.outer, mine.start, after, compute(mine.outer, mine.start, 1))
            return
        results, is_narrow = lang.array(type, RUN), target.shape[-1] < NARROW
        for width, is_chosen in ((1, is_narrow), (lanes, ~is_narrow)):
            with lang.when(is_chosen), _vectors(mine.start, mine.stop, width) as first:
                results[lang.ramp(first - mine.start, width)] = compute(mine.outer, first, width)
        row = after.carrying(lambda column: results[column - mine.start]).row(mine.outer)
        store_run(target, mine.outer, mine.start, mine.stop, row.bits)


def padded(x: Operand, outer: Sequence[Value], first: Value, step: Value, lanes: int, outside: Value | float) -> Value:
    """Every `step`th element of a row from column `first` on, with `outside` for those that the row lacks."""
    row, view, last = x.row(outer), View(x.source), first + step * (lanes - 1)

    def one(column: Value, other: Value | float) -> Value:
        inside = _within(column, row.size)
        return lang.select(inside, row.f32(lang.select(inside, column, 0)), other)

    def loaded(every: int) -> Value:
        return row.f32(lang.ramp(0, lanes) * every + first)

    def picked() -> Value:
        """A gather whose addresses never pass through a vector."""
        return row.type.decode(lang.pack([row.bits(first + step * lane) for lane in range(lanes)])).cast(F32)

    def interior() -> Value:
        return lang.choose(step.eq(1), lambda: loaded(1), lambda: lang.choose(step.eq(2), lambda: loaded(2), picked))

    def masked() -> Value:
        steps = lang.const(range(lanes), I32) * step.cast(I32)
        before, beyond = (lang.saturate(column - first, I32) for column in (0, row.size))
        values = lang.choose(step.eq(1), lambda: loaded(1), lambda: loaded(2))
        return lang.select((steps >= before) & (steps < beyond), values, outside)

    def one_by_one() -> Value:
        values, every = lang.array(F32, lanes), lang.ramp(0, lanes)
        values[every] = outside if isinstance(outside, Value) else lang.const(outside, F32)
        with lang.loop(lanes) as lane:
            values[lane] = one(first + step * lane, values[lane])
        return values[every]

    def border() -> Value:
        """A load may run on into the neighbouring rows, as long as it stays in the buffer."""
        if view.source.strides[-1] != 1 or view.dtype.block > 1:
            return one_by_one()
        start, end = view.place((*outer, 0)), view.place([size - 1 for size in view.shape])
        return lang.choose((step <= 2) & (start + first >= 0) & (start + last <= end), masked, one_by_one)

    return one(first, outside) if lanes == 1 else lang.choose((first >= 0) & (last < row.size), interior, border)


def stage(output: Source, epilogue: Source, source: Source, *numbers: Any) -> None:
    """(N, C, *sizes) -> (N, C, prod(taps), *places): the input under each tap at each output place, or zero."""
    x, axes = Operand(source), _axes(numbers)

    def compute(outer: tuple[Value, ...], first: Value, lanes: int) -> Value:
        image, channel, tap, *place = outer
        taps = unravel(tap, [axis.taps for axis in axes])
        *points, column = (axis.point(*at) for axis, *at in zip(axes, (*place, first), taps, strict=True))
        inside = lang.const(True, lang.BOOL)
        for point, size in zip(points, x.shape[2:], strict=False):
            inside &= _within(point, size)
        row, stride = (image, channel, *points), axes[-1].stride
        return lang.choose(inside, lambda: padded(x, row, column, stride, lanes, 0.0), lambda: 0.0)

    _fill(output, epilogue, compute)


def unfold(output: Source, source: Source, offsets: Source, *pitches: Any) -> None:
    """output[n, *place, k] = source[n, offsets[k] + sum(place * pitches)], bit for bit."""
    target, x, table = View(output, writable=True), Operand(source), Operand(offsets)
    with _bands(target.shape) as mine:
        image, *place = mine.outer
        row, corner = x.row([image]), sum(i * scalar(pitch) for i, pitch in zip(place, pitches, strict=True))

        def bits(column: Value) -> Value:
            first, lanes = column.spread or (column, (0,))
            return lang.pack([row.bits(lang.index(table[first + lane]) + corner) for lane in lanes])

        if is_gpu():
            target.store_bits((*mine.outer, mine.start), bits(mine.start))
        else:
            store_run(target, mine.outer, mine.start, mine.stop, bits)


@contextmanager
def _taps_inside(
    axes: Sequence[Axis], place: Sequence[Value], sizes: Sequence[Value]
) -> Iterator[tuple[Value, list[Value]]]:
    """Loops over the taps of the window at a place that lie inside the image: each one's number, and its point."""
    number, points = lang.index(0), []
    with ExitStack() as blocks:
        for axis, i, size in zip(axes, place, sizes, strict=False):
            tap = blocks.enter_context(lang.loop(axis.taps))
            number, point = number * axis.taps + tap, axis.point(i, tap)
            blocks.enter_context(lang.when(_within(point, size)))
            points.append(point)
        yield number, points


@contextmanager
def _along_rows(
    x: Operand, outer: Sequence[Value], first: Value, axes: list[Axis], lanes: int
) -> Iterator[tuple[Value, Callable[[Value | float], Value]]]:
    """Loops over a window: each tap's number, and how to read what it sees at `lanes` places."""
    *others, last = axes
    lead = len(outer) - len(others)
    with _taps_inside(others, outer[lead:], x.shape[lead:]) as (number, points), lang.loop(last.taps) as tap:
        row, column = (*outer[:lead], *points), last.point(first, tap)
        yield number * last.taps + tap, lambda outside: padded(x, row, column, last.stride, lanes, outside)


def depthwise(output: Source, epilogue: Source, weights: Source, source: Source, *numbers: Any) -> None:
    """(C * M, prod(taps)), (N, C, *sizes) -> (N, C * M, *places). A vector's lanes run along a row of places."""
    w, x, axes = Operand(weights), Operand(source), _axes(numbers)

    def compute(outer: tuple[Value, ...], first: Value, lanes: int) -> Value:
        image, channel, *place = outer
        total, at = lang.Var(lang.const(0.0, F32.vector(lanes))), (image, channel // (w.shape[0] // x.shape[1]), *place)
        with _along_rows(x, at, first, axes, lanes) as (tap, read):
            total.value = lang.fma(read(0.0), w.row([channel]).f32(tap), total.value)
        return total.value

    _fill(output, epilogue, compute)


def depthwise_channels_last(output: Source, epilogue: Source, weights: Source, source: Source, *numbers: Any) -> None:
    """(prod(taps), C), (N, *sizes, C) -> (N, *places, C), for at least CHANNEL_VECTORS vectors of channels."""
    w, x, axes = Operand(weights), Operand(source), _axes(numbers)

    def compute(outer: tuple[Value, ...], first: Value, lanes: int) -> Value:
        total, channels = lang.Var(lang.const(0.0, F32.vector(lanes))), lang.ramp(first, lanes)
        with _taps_inside(axes, outer[1:], x.shape[1:]) as (tap, points):
            total.value = lang.fma(x.row((outer[0], *points)).f32(channels), w.row([tap]).f32(channels), total.value)
        return total.value

    _fill(output, epilogue, compute, vectors=CHANNEL_VECTORS)


def pool(output: Source, epilogue: Source, source: Source, *numbers: Any, mode: Mode) -> None:
    """(..., *sizes) -> (..., *places). The mode "winner" gives the first tap that holds the maximum, or -1."""
    x, axes = Operand(source), _axes(numbers)

    def compute(outer: tuple[Value, ...], first: Value, lanes: int) -> Value:
        total = lang.Var(lang.const(0.0 if mode == "sum" else LOWEST, F32.vector(lanes)))
        winner = lang.Var(lang.const(-1, I32.vector(lanes)))
        with _along_rows(x, outer, first, axes, lanes) as (tap, read):
            known = total.value
            value = read(0.0 if mode == "sum" else known)
            winner.value = lang.select(value > known, tap.cast(I32), winner.value)
            total.value = known + value if mode == "sum" else lang.maximum(known, value)
        return winner.value if mode == "winner" else total.value

    _fill(output, epilogue, compute, I32 if mode == "winner" else F32)


@contextmanager
def _windows_covering(
    axes: Sequence[Axis], point: Sequence[Value], places: Sequence[Value]
) -> Iterator[tuple[Value, list[Value]]]:
    """Loops over the windows that see a point: the number of the tap that does, and the window's place."""
    number, place = lang.index(0), []
    with ExitStack() as blocks:
        for axis, i, size in zip(axes, point, places, strict=False):
            jump, reach = lang.select(axis.dilation.eq(1), axis.stride, 1), i + axis.padding
            taps = lang.minimum(axis.taps, reach // axis.dilation + 1)
            tap = blocks.enter_context(lang.loop(reach % jump, taps, jump))
            number, corner = number * axis.taps + tap, reach - tap * axis.dilation
            place.append(corner // axis.stride)
            blocks.enter_context(lang.when((corner % axis.stride).eq(0) & (place[-1] < size)))
        yield number, place


def fold(output: Source, epilogue: Source, source: Source, *rest: Any, masked: bool) -> None:
    """(..., prod(taps), *places) -> (..., *sizes): adds each element to the point that its tap sees at its place.

    If `masked`, the winners of `pool` come before the numbers, and only each place's winner counts.
    """
    target, after, x, axes = View(output, writable=True), Operand(epilogue), Operand(source), _axes(rest[masked:])
    lead, places = len(target.shape) - len(axes), x.shape[-len(axes) :]

    def term(outer: Sequence[Value], tap: Value, place: Sequence[Value]) -> Value:
        value = x[*outer[:lead], tap, *place].cast(F32)
        return lang.select(Operand(rest[0])[*outer[:lead], *place].eq(tap.cast(I32)), value, 0.0) if masked else value

    with _bands(target.shape) as mine:
        outer, start, stop = mine.outer, mine.start, mine.stop
        if is_gpu():
            total = lang.Var(lang.const(0.0, F32))
            with _windows_covering(axes, (*outer[lead:], start), places) as (tap, place):
                total.value += term(outer, tap, place)
            finish(target, outer, start, after, total.value)
            return
        # Scattering into a row needs no division for each point.
        (*others, last), lanes, sums = axes, lang.capabilities().lanes, lang.array(F32, RUN)
        with lang.loop(0, stop - start, lanes) as at:
            sums[lang.ramp(at, lanes)] = lang.const(0.0, F32)

        def reaching(tap: Index, point: Value) -> Value:
            """The first place at which a tap sees this point or a later one."""
            return lang.minimum(lang.ceil_div(lang.maximum(point - last.point(0, tap), 0), last.stride), places[-1])

        with _windows_covering(others, outer[lead:], places) as (number, place):
            assert isinstance(source, Stored)
            if source.strides[-1] in (0, 1):  # the inner loop follows the source's memory
                with lang.loop(last.taps) as tap, lang.loop(reaching(tap, start), reaching(tap, stop)) as i:
                    sums[last.point(i, tap) - start] += term(outer, number * last.taps + tap, (*place, i))
            else:
                with lang.loop(reaching(last.taps - 1, start), reaching(0, stop)) as i, lang.loop(last.taps) as tap:
                    at = last.point(i, tap) - start
                    with lang.when(_within(at, stop - start)):
                        sums[at] += term(outer, number * last.taps + tap, (*place, i))
        store_run(target, outer, start, stop, after.carrying(lambda column: sums[column - start]).row(outer).bits)
