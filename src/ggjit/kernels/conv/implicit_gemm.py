"""Convolution as an implicit GEMM: a matmul whose im2col matrix is never stored.

The input is staged (`conv_geometry.py`) so that, with places numbered as if rows had the staged image's lengths,
output[n, o, place] = sum(weights[o, k] * inputs[n, group of o, place + offsets[k]] for each k).
Adjacent places are then adjacent in memory, across the ends of rows too. Those that the output lacks are dropped.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ggjit import lang
from ggjit.kernels.conv.im2col import padded, store_run
from ggjit.kernels.core.grid import finish, is_gpu, per_thread, unravel
from ggjit.kernels.core.operands import Operand, View, scalar
from ggjit.kernels.core.sources import Source
from ggjit.lang import F32, Index, Value

# The most that a CPU's task takes. A strip of places for DEPTH columns fits the L1 cache, and the rest the L2.
CHANNELS, PLACES, DEPTH = 72, 256, 256
THREAD_CHANNELS = 8  # on a GPU


class _Problem:
    """(OC, K) weights, (N, groups, staged elements) inputs and (K,) offsets, then the staged image's lengths."""

    def __init__(
        self, output: Source, epilogue: Source, weights: Source, inputs: Source, offsets: Source, *lengths: Any
    ) -> None:
        self.out, self.epilogue = View(output, writable=True), Operand(epilogue)
        self.w, self.x, self.offsets = Operand(weights), Operand(inputs), Operand(offsets)
        self.lengths, self.places = [scalar(length) for length in lengths], self.out.shape[2:]
        self.images, self.groups = self.x.shape[:2]
        self.channels, self.depth = self.out.shape[1] // self.groups, self.w.shape[1]  # of one group

    def number(self, place: Sequence[Value]) -> Value:
        number = lang.index(0)
        for i, length in zip(place, self.lengths, strict=True):
            number = number * length + i
        return number


def convolve(*arguments: Any) -> None:
    (_convolve_gpu if is_gpu() else _convolve_cpu)(_Problem(*arguments))


def _convolve_gpu(p: _Problem) -> None:
    """A thread has one place of several channels. Its neighbours read the same weights, and adjacent inputs."""
    with per_thread((p.images, p.groups, lang.ceil_div(p.channels, THREAD_CHANNELS), *p.places)) as at:
        image, group, block, *place = at
        first, end = group * p.channels + block * THREAD_CHANNELS, (group + 1) * p.channels
        rows = [p.w.row([lang.minimum(first + i, end - 1)]) for i in range(THREAD_CHANNELS)]
        totals, corner = [lang.Var(lang.const(0.0, F32)) for _ in rows], p.number(place)
        with lang.loop(p.depth) as k:
            value = p.x.row((image, group)).f32(corner + lang.index(p.offsets[k]))
            for row, total in zip(rows, totals, strict=True):
                total.value = lang.fma(row.f32(k), value, total.value)
        results = lang.array(F32, THREAD_CHANNELS)
        for i, total in enumerate(totals):
            results[i] = total.value
        with lang.loop(lang.minimum(end - first, THREAD_CHANNELS)) as own:
            finish(p.out, (image, first + own, *place[:-1]), place[-1], p.epilogue, results[own])


def _parts(size: Value, most: int, unit: int) -> tuple[Value, Value]:
    """How many equal parts of whole units cover `size`, and the size of each."""
    each = lang.ceil_div(lang.ceil_div(size, lang.ceil_div(size, most)), unit) * unit
    return lang.ceil_div(size, each), each


def _convolve_cpu(p: _Problem) -> None:
    """A tile is two vectors of places for as many channels as the other registers hold."""
    caps = lang.capabilities()
    width, height = 2 * caps.lanes, 12 if caps.registers >= 32 else 6
    extent = p.number([size - 1 for size in p.places]) + 1
    (panels, panel_size), (blocks, block_size) = _parts(extent, PLACES, width), _parts(p.channels, CHANNELS, height)
    with per_thread((p.images, p.groups, panels, blocks)) as (image, group, panel, block):
        start, first = panel * panel_size, group * p.channels + block * block_size
        places = lang.minimum(extent - start, panel_size)
        channels = lang.minimum(p.channels - block * block_size, block_size)
        tiled = lang.ceil_div(channels, height) * height
        weights, strip = lang.array(F32, CHANNELS * DEPTH), lang.array(F32, DEPTH * width)
        pitch = PLACES + width  # so that a tile's rows do not compete for the same lines of the cache
        results = lang.array(F32, CHANNELS * pitch)

        def slot(channel: Index, place: Value) -> Value:
            return lang.ramp(place + lang.index(channel) * pitch, width)

        with lang.loop(tiled) as channel, lang.loop(0, places, width) as place:
            results[slot(channel, place)] = lang.const(0.0, F32)
        with lang.loop(0, p.depth, DEPTH) as column:
            depth = lang.minimum(p.depth - column, DEPTH)
            with lang.loop(tiled) as channel:
                row, at = p.w.row([first + lang.minimum(channel, channels - 1)]), channel * DEPTH
                lang.strips(0, depth, width, lambda k: row.f32(column + k), lambda k, w: weights.__setitem__(at + k, w))
            with lang.loop(0, places, width) as place:
                with lang.loop(depth) as k:
                    point = start + place + lang.index(p.offsets[column + k])
                    strip[lang.ramp(k * width, width)] = padded(p.x, (image, group), point, lang.index(1), width, 0.0)
                    _prefetch(p.x, (image, group, point + 2 * width - 1))
                with lang.loop(0, tiled, height) as channel:
                    sums = [lang.Var(results[slot(channel + i, place)]) for i in range(height)]
                    with lang.loop(depth) as k:
                        inputs = strip[lang.ramp(k * width, width)]
                        for i, total in enumerate(sums):
                            total.value = lang.fma(weights[(channel + i) * DEPTH + k], inputs, total.value)
                    for i, total in enumerate(sums):
                        results[slot(channel + i, place)] = total.value
        with lang.loop(channels) as channel:
            _store(p, (image, first + channel), start, start + places, results, channel * pitch - start)


def _prefetch(x: Operand, at: Sequence[Value]) -> None:
    """Each column's inputs are a separate stream, and there are more than the hardware prefetcher can follow."""
    view = View(x.source)
    view.buffer.prefetch(view.place(at) * view.dtype.size)


def _store(p: _Problem, plane: Sequence[Value], start: Value, stop: Value, results: lang.Array, at: Value) -> None:
    """Applies the epilogue to places `start` to `stop`, and stores them. Place i's result is `results[at + i]`."""
    length = p.lengths[-1]
    with lang.loop(start // length, lang.ceil_div(stop, length)) as line:
        place, corner, wanted = unravel(line, p.lengths[:-1]), line * length, lang.const(True, lang.BOOL)
        for i, size in zip(place, p.places, strict=False):
            wanted &= i < size
        with lang.when(wanted):
            row = p.epilogue.carrying(lambda column: results[column + (at + corner)]).row((*plane, *place))
            first, end = lang.maximum(start - corner, 0), lang.minimum(stop - corner, p.places[-1])
            store_run(p.out, (*plane, *place), first, end, row.bits)
