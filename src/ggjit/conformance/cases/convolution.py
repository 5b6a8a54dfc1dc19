"""im2col and the convolutions."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ggjit import ops
from ggjit.conformance.case import FULL, QUICK, TINY, Case, Level, Near, computed, summed
from ggjit.conformance.formats import Array, rounded
from ggjit.conformance.inputs import Input, Shape, cycled


def cases() -> Iterator[Case]:
    yield from _im2col()
    yield from _convolutions()


def _windows(x: Array, window: Shape, stride: Any = 1, padding: Any = 0, dilation: Any = 1) -> Array:
    """(N, C, *sizes) -> (N, C, *places, *window)."""
    strides, pads, gaps = (np.broadcast_to(each, len(window)) for each in (stride, padding, dilation))
    padded = np.pad(x, [(0, 0), (0, 0), *((pad, pad) for pad in pads)])
    spans = sliding_window_view(padded, tuple((np.array(window) - 1) * gaps + 1), tuple(range(2, x.ndim)))
    windows: Array = spans[:, :, *(slice(None, None, step) for step in (*strides, *gaps))]
    return windows


def _im2col() -> Iterator[Case]:
    def reference(kernel: Array, x: Array, dtype: str | None = None, **options: Any) -> Near:
        rank = x.ndim - 2
        seen = np.moveaxis(_windows(x, kernel.shape[2:], **options), 1, rank + 1)
        return Near(seen.reshape(*seen.shape[: rank + 1], kernel[0].size))

    def case(level: Level, kernel: Input, x: Input, gives: str, **options: Any) -> Case:
        name = "IM2COL_3D" if len(x.shape) == 5 else "IM2COL"
        return computed(name, level, getattr(ops, name.lower()), reference, kernel, x, gives=gives, **options)

    for dtype, gives in (("f32", "f32"), ("bf16", "f32"), ("q8_0", "f32"), ("f16", "f16")):
        level = QUICK if dtype == "f16" else TINY
        yield case(level, Input((1, 8, 4), dtype, "reshaped"), Input((2, 8, 9)), gives, stride=2, padding=3, dilation=2)
        options: dict[str, Any] = {"stride": (1, 2), "padding": (2, 0), "dilation": (2, 1)}
        yield case(
            FULL if dtype == "f16" else QUICK,
            Input((1, 8, 2, 2), dtype, "reshaped"),
            Input((2, 8, 5, 7)),
            gives,
            **options,
        )
        options = {"stride": (2, 1, 2), "padding": (0, 1, 2), "dilation": (1, 2, 1)}
        yield case(FULL, Input((1, 4, 2, 2, 2), dtype, "reshaped"), Input((2, 4, 4, 5, 6)), gives, **options)
    yield case(TINY, Input((1, 3, 3), "f16"), Input((2, 3, 9)), "f32", dtype="f32")
    yield case(QUICK, Input((1, 3, 3)), Input((2, 3, 9)), "f16", dtype="f16")
    yield case(FULL, Input((1, 3, 3, 2), "f16"), Input((2, 3, 5, 7), "f16", "transposed"), "f16", padding=1)
    yield case(QUICK, Input((1, 33, 3, 3)), Input((1, 33, 41, 37), view="sliced"), "f32", padding=1)
    yield case(TINY, Input((1, 3, 3)), Input((0, 3, 9)), "f32")
    yield case(QUICK, Input((1, 2, 3, 2, 1)), Input((2, 2, 4, 3, 5)), "f32", padding=1)


def _convolved(kernel: Array, x: Array, **options: Any) -> Array:
    groups = x.shape[1] // kernel.shape[1]
    parts = zip(np.split(kernel, groups), np.split(_windows(x, kernel.shape[2:], **options), groups, 1), strict=True)
    inner = list(range(1, kernel.ndim)), [1, *range(x.ndim, 2 * x.ndim - 2)]  # the channels and the window
    return np.concatenate([np.tensordot(own, seen, inner) for own, seen in parts]).swapaxes(0, 1)


def _case(name: str, level: Level, kernel: Input, x: Input, **options: Any) -> Case:
    def reference(weights: Array, values: Array, groups: int = 1, **options: Any) -> Near:
        values = rounded(values, "f16") if kernel.dtype == "f16" else values
        magnitude = _convolved(np.abs(weights), np.abs(values), **options)
        return Near(_convolved(weights, values, **options), summed(weights[0].size, magnitude))

    return computed(name, level, getattr(ops, name.lower()), reference, kernel, x, **options)


def _convolutions() -> Iterator[Case]:
    # Each kernel has 32 elements for an output channel, so that it can be quantized as (OC, IC * K) and reshaped.
    for name, shape, sizes, extra in (
        ("CONV_1D", (5, 8, 4), (2, 8, 13), {}),
        ("CONV_1D_DW", (6, 1, 32), (2, 3, 70), {}),
        ("CONV_1D_GROUPED", (6, 8, 4), (2, 24, 13), {"groups": 3}),
        ("CONV_2D", (5, 4, 2, 4), (2, 4, 5, 9), {}),
        ("CONV_2D_DW", (3, 1, 4, 8), (2, 3, 7, 17), {}),
        ("CONV_3D", (5, 4, 2, 2, 2), (2, 4, 3, 4, 5), {}),
    ):
        rank = len(shape) - 2
        level = TINY if rank == 1 else QUICK
        options = {"stride": (2, 1, 3)[:rank], "padding": (1, 3, 0)[:rank], "dilation": (2, 1, 2)[:rank], **extra}
        for dtype, own in (("f32", level), ("q4_0", QUICK), ("f16", QUICK if rank == 1 else FULL), ("bf16", FULL)):
            yield _case(name, own, Input(shape, dtype, "reshaped"), Input(sizes), **options)
            ones = (1,) * (rank + 2)
            if dtype != "q4_0":
                big = Input(ones, fill=cycled([70000]))
                yield _case(name, own, Input(ones, dtype, fill=cycled([1])), big, note="70000")
        yield _case(name, QUICK, Input(shape, "q8_0", "reshaped"), Input(sizes, fill=cycled([70000, 1])), **extra)
        yield _case(name, TINY, Input(shape), Input((0, *sizes[1:])), **extra)
        yield _case(name, FULL, Input(shape, view="reversed"), Input(sizes, view="transposed"), padding=1, **extra)
    yield _case("CONV_1D", TINY, Input((4, 2, 3)), Input((3, 4, 11)), groups=2, padding=4)
    yield _case("CONV_1D", QUICK, Input((3, 2, 32), "q8_0"), Input((2, 2, 4099)), stride=3)
    yield _case("CONV_1D", FULL, Input((3, 2, 5), "q8_0", "cut"), Input((2, 2, 9), "f16"))
    yield _case("CONV_1D_GROUPED", TINY, Input((4, 2, 3)), Input((3, 8, 11)))
    yield _case("CONV_2D", QUICK, Input((34, 17, 3, 3)), Input((2, 34, 29, 31)), groups=2, stride=2, padding=1)
    yield _case("CONV_3D", QUICK, Input((4, 1, 1, 3, 2)), Input((2, 2, 3, 4, 5)), groups=2, padding=(0, 1, 1))
