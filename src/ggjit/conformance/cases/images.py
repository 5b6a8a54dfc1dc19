"""Pooling and resizing."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from ggjit import ops
from ggjit.conformance.case import FULL, QUICK, TINY, Case, Level, Near, U, computed, moved, specialized, summed
from ggjit.conformance.formats import Array
from ggjit.conformance.gradients import differentiated
from ggjit.conformance.inputs import Input, Shape, cycled

LOWEST = float(np.finfo(np.float32).min)


def _pooled(x: Array, rank: int, op: str, kernel: Any, stride: Any = None, padding: Any = 0) -> Near:
    window, steps, pads = (np.broadcast_to(each, rank) for each in (kernel, stride or kernel, padding))
    places = ((np.array(x.shape[-rank:]) + 2 * pads - window) // steps + 1).astype(int)
    values, slack = np.zeros((2, *x.shape[:-rank], *places))
    for place in np.ndindex(*places):
        first = place * steps - pads.astype(int)
        inside: Any = (..., *map(slice, first.clip(0), (first + window).clip(0)))
        seen, axes = x[inside], tuple(range(-rank, 0))
        count = window.prod() if rank == 2 else max(seen.shape[-1], 1)
        if op == "max":
            values[..., *place] = seen.max(axes, initial=LOWEST)
        else:
            values[..., *place] = seen.sum(axes) / count
            slack[..., *place] = summed(count, np.abs(seen).sum(axes) / count)
    return Near(values, slack)


def pooling_cases() -> Iterator[Case]:
    def case(rank: int, level: Level, x: Input, op: str, make: Any = computed, name: str = "", **options: Any) -> Case:
        run, reference = partial(getattr(ops, f"pool_{rank}d"), op=op), partial(_pooled, rank=rank, op=op)
        made: Case = make(name or f"POOL_{rank}D", level, run, reference, x, note=op, **options)
        return made

    for op, own in (("max", TINY), ("avg", QUICK)):
        yield case(1, own, Input((2, 9)), op, kernel=3, stride=2, padding=1)
        yield case(1, own, Input((2, 3)), op, kernel=2, padding=4)
        yield case(1, own, Input((0, 9)), op, kernel=2)
        yield case(1, QUICK, Input((1, 4500)), op, kernel=4, stride=1, padding=1)
        yield case(1, FULL, Input((2, 3, 101), "f16", "sliced"), op, kernel=5)
        yield case(2, own, Input((2, 5, 6)), op, kernel=(3, 2), stride=(2, 1), padding=(1, 0))
        yield case(2, own, Input((2, 5, 5)), op, kernel=2, stride=1, padding=0.5)
        yield case(2, QUICK, Input((3, 9, 70)), op, kernel=3, stride=2, padding=1)
        yield case(2, FULL, Input((3, 7, 7)), op, kernel=7)
        yield case(2, FULL, Input((2, 9, 40), view="transposed"), op, kernel=(2, 3), padding=3)
        options = {"kernel": 3, "stride": (1, 2), "padding": 1}
        yield case(2, QUICK if op == "max" else FULL, Input((2, 5, 21)), op, differentiated, "POOL_2D_BACK", **options)
        yield case(1, FULL, Input((2, 10)), op, differentiated, kernel=3, stride=2, padding=1)
    yield case(2, QUICK, Input((1, 4, 24), fill=cycled([-np.inf] * 5 + [np.inf, 1])), "max", kernel=(1, 2))
    yield case(2, FULL, Input((2, 2, 6, 32), "q8_0"), "max", kernel=2)

    def ties(x: ops.Tensor) -> ops.Tensor:
        return ops.grad(ops.sum(ops.pool_2d(x, "max", 2)), [x])[0]

    def firsts(_: Array) -> Array:
        return np.tile([[1.0, 0.0], [0.0, 0.0]], (1, 2, 3))

    yield computed("POOL_2D_BACK", FULL, ties, firsts, Input((1, 4, 6), fill=cycled([3])), note="the first of equals")
    run = specialized(lambda x: ops.pool_2d(x, "max", 3, 2, 1), 0)
    yield computed("POOL_2D", FULL, run, lambda x: _pooled(x, 2, "max", 3, 2, 1), Input((3, 5, 40)), note="compiled")


def _ratio(old: int, new: int, align_corners: bool) -> float:
    return (new - 1) / (old - 1) if align_corners and min(old, new) > 1 else new / old


def _matrix(old: int, new: int, mode: str, align_corners: bool, antialias: bool) -> Array:
    """(new, old): each result's weight for each point."""
    ratio, half, matrix = _ratio(old, new, align_corners), 0.0 if align_corners else 0.5, np.zeros((new, old))
    for i in range(new):
        position = (i + half) / ratio - half
        if antialias:
            # With aligned corners ggml cuts off a point that has weight, so the end must be rounded as it is there.
            support, rounded = max(1, 1 / ratio), np.float32(ratio)
            end = int(np.float32(i + half) / rounded + max(1 / rounded, np.float32(1)) + half)
            for point in range(min(end, old)):
                matrix[i, point] = max(1 - abs(point - position) / support, 0)
            matrix[i] /= matrix[i].sum()
            continue
        t = position % 1
        cubic = np.array([[0, -3, 6, -3], [4, 0, -9, 5], [0, 3, 6, -5], [0, 0, -3, 3]]) / 4 @ t ** np.arange(4)
        for offset, weight in enumerate(cubic if mode == "bicubic" else [0, 1 - t, t], -1):
            matrix[i, np.clip(math.floor(position) + offset, 0, old - 1)] += weight
    return matrix


def _nearest(x: Array, shape: Shape, align_corners: bool = False) -> Array:
    for axis, new in enumerate(shape, x.ndim - len(shape)):
        ratio = np.float32(_ratio(x.shape[axis], new, align_corners and axis >= x.ndim - 2))
        x = x.take((np.arange(new, dtype=np.float32) / ratio).astype(int), axis)
    return x


def _blended(x: Array, shape: Shape, mode: str, align_corners: bool = False, antialias: bool = False) -> Near:
    x = _nearest(x, (*shape[:-2], *x.shape[-2:]))
    rows, columns = (_matrix(x.shape[axis], shape[axis], mode, align_corners, antialias) for axis in (-2, -1))
    # A position is rounded three times, and a result moves by at most three times the peak for each pixel.
    slack = (9 * sum(x.shape[-2:]) + 32) * U * np.abs(x).max(initial=0)
    return Near(rows @ x @ columns.T, slack)


def resizing_cases() -> Iterator[Case]:
    def doubled(x: Array, scale_factor: int) -> Array:
        return x.repeat(scale_factor, -1).repeat(scale_factor, -2)

    yield moved("UPSCALE", TINY, ops.upscale, doubled, Input((2, 3, 5)), scale_factor=2)
    yield moved("UPSCALE", TINY, ops.upscale, doubled, Input((0, 3, 5)), scale_factor=3)
    yield moved("UPSCALE", QUICK, ops.upscale, _nearest, Input((2, 7, 50)), shape=(11, 23), align_corners=True)
    yield moved("UPSCALE", FULL, ops.upscale, _nearest, Input((2, 7, 5), "i16", "transposed"), shape=(5, 3, 17))
    for mode, antialias in (("bilinear", False), ("bicubic", False), ("bilinear", True)):
        level = FULL if antialias else QUICK
        options: dict[str, Any] = {"mode": mode, "antialias": antialias}
        for align_corners in (False, True):
            for old, new in (((2, 5, 7), (11, 19)), ((1, 23, 41), (7, 9)), ((2, 1, 6), (3, 1))):
                x = Input(old)
                yield computed(
                    "UPSCALE", level, ops.upscale, _blended, x, shape=new, align_corners=align_corners, **options
                )
        yield differentiated("UPSCALE", FULL, ops.upscale, _blended, Input((1, 7, 4)), shape=(3, 9), **options)
    x = Input((2, 5, 7), "f16", "transposed")
    yield computed("UPSCALE", FULL, ops.upscale, _blended, x, gives="f16", shape=(2, 9, 12), mode="bilinear")
    yield differentiated("UPSCALE", FULL, ops.upscale, _nearest, Input((1, 7, 4)), shape=(3, 9))
