"""im2col, the convolutions, and their transposes."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ggjit import ops
from ggjit.conformance.case import FULL, QUICK, TINY, Case, Level, Near, computed, specialized, summed
from ggjit.conformance.formats import Array, rounded
from ggjit.conformance.gradients import differentiated
from ggjit.conformance.inputs import Input, Shape, cycled


def _windows(x: Array, window: Shape, stride: Any = 1, padding: Any = 0, dilation: Any = 1) -> Array:
    """(N, C, *sizes) -> (N, C, *places, *window)."""
    strides, pads, gaps = (np.broadcast_to(each, len(window)) for each in (stride, padding, dilation))
    padded = np.pad(x, [(0, 0), (0, 0), *((pad, pad) for pad in pads)])
    spans = sliding_window_view(padded, tuple((np.array(window) - 1) * gaps + 1), tuple(range(2, x.ndim)))
    windows: Array = spans[:, :, *(slice(None, None, step) for step in (*strides, *gaps))]
    return windows


def _unfolded(kernel: Array, x: Array, dtype: str | None = None, **options: Any) -> Near:
    rank = x.ndim - 2
    seen = np.moveaxis(_windows(x, kernel.shape[2:], **options), 1, rank + 1)
    return Near(seen.reshape(*seen.shape[: rank + 1], kernel[0].size))


def im2col_cases() -> Iterator[Case]:
    def case(level: Level, kernel: Input, x: Input, gives: str, **options: Any) -> Case:
        name = "IM2COL_3D" if len(x.shape) == 5 else "IM2COL"
        return computed(name, level, getattr(ops, name.lower()), _unfolded, kernel, x, gives=gives, **options)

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
    yield case(QUICK, Input((1, 700, 3)), Input((1, 700, 5)), "f32")
    yield case(QUICK, Input((1, 2, 2, 3)), Input((2, 2, 3, 70)), "f32", stride=(50, 20), padding=(100, 1))
    yield case(TINY, Input((1, 3, 3)), Input((0, 3, 9)), "f32")
    yield case(QUICK, Input((1, 2, 3, 2, 1)), Input((2, 2, 4, 3, 5)), "f32", padding=1)


def _convolved(kernel: Array, x: Array, groups: int | None = None, **options: Any) -> Array:
    groups = groups or x.shape[1] // kernel.shape[1]
    parts = zip(np.split(kernel, groups), np.split(_windows(x, kernel.shape[2:], **options), groups, 1), strict=True)
    inner = list(range(1, kernel.ndim)), [1, *range(x.ndim, 2 * x.ndim - 2)]  # the channels and the window
    return np.concatenate([np.tensordot(own, seen, inner) for own, seen in parts]).swapaxes(0, 1)


def _case(name: str, level: Level, kernel: Input, x: Input, **options: Any) -> Case:
    def reference(weights: Array, values: Array, **options: Any) -> Near:
        values = rounded(values, "f16") if kernel.dtype == "f16" else values
        return _bounded(_convolved, weights, values, weights[0].size, **options)

    return computed(name, level, getattr(ops, name.lower()), reference, kernel, x, **options)


def convolution_cases() -> Iterator[Case]:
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
        for dtype, own in (("f32", level), *[("f16", QUICK), ("bf16", FULL), ("q4_0", FULL)] * (rank == 1)):
            yield _case(name, own, Input(shape, dtype, "reshaped"), Input(sizes), **options)
            ones = (1,) * (rank + 2)
            if dtype != "q4_0":
                big = Input(ones, fill=cycled([70000]))
                yield _case(name, own, Input(ones, dtype, fill=cycled([1])), big, note="70000")
        large = Input(sizes, fill=cycled([70000, 1]))
        yield _case(name, QUICK if rank == 1 else FULL, Input(shape, "q8_0", "reshaped"), large, **extra)
        yield _case(name, TINY, Input(shape), Input((0, *sizes[1:])), **extra)
        yield _case(name, FULL, Input(shape, view="reversed"), Input(sizes, view="transposed"), padding=1, **extra)
    yield _case("CONV_1D", TINY, Input((4, 2, 3)), Input((3, 4, 11)), groups=2, padding=4)
    yield _case("CONV_1D", QUICK, Input((3, 2, 32), "q8_0"), Input((2, 2, 4099)), stride=3)
    yield _case("CONV_1D", FULL, Input((3, 2, 5), "q8_0", "cut"), Input((2, 2, 9), "f16"))
    yield _case("CONV_1D_GROUPED", TINY, Input((4, 2, 3)), Input((3, 8, 11)))
    yield _case("CONV_2D", QUICK, Input((34, 17, 3, 3)), Input((2, 34, 29, 31)), groups=2, stride=2, padding=1)
    yield _case("CONV_3D", QUICK, Input((4, 1, 1, 3, 2)), Input((2, 2, 3, 4, 5)), groups=2, padding=(0, 1, 1))


def path_cases() -> Iterator[Case]:
    """Sizes that pass the edges of tiles and of tasks, and each way to stage an input."""
    yield _case("CONV_2D", QUICK, Input((77, 30, 3, 3)), Input((1, 30, 17, 16)), padding=1)
    yield _case("CONV_2D", QUICK, Input((7, 5, 1, 1)), Input((2, 5, 7, 7)))
    yield _case("CONV_2D", QUICK, Input((7, 5, 1, 1)), Input((2, 5, 7, 40)), stride=2)
    yield _case("CONV_2D", QUICK, Input((5, 2, 5, 4)), Input((1, 2, 23, 47)), stride=(4, 6), dilation=(2, 4), padding=3)
    yield _case("CONV_2D", QUICK, Input((5, 2, 3, 3)), Input((1, 2, 4, 5)), padding=40, dilation=40)
    yield _case("CONV_2D", FULL, Input((6, 2, 3, 3)), Input((3, 4, 3, 3)), groups=2)
    yield _case("CONV_2D", FULL, Input((7, 32, 3, 3), "f16"), Input((1, 32, 9, 9), "f16", "sliced"), padding=1)
    for stride in (1, 2, 3):
        yield _case("CONV_2D_DW", QUICK, Input((4, 1, 3, 3)), Input((1, 2, 5, 61)), stride=stride, padding=1)
    yield _case("CONV_2D_DW", QUICK, Input((2, 1, 3, 3)), Input((1, 2, 4, 4)))
    yield _case("CONV_1D_DW", QUICK, Input((2, 1, 3)), Input((1, 2, 4500)), padding=2)

    def channels_last(kernel: Any, x: Any, **options: Any) -> Any:
        if isinstance(x, np.ndarray):
            return _bounded(_convolved, kernel, x.transpose(0, 3, 1, 2), kernel[0].size, **options)
        return ops.conv_2d_dw(kernel, x.permute(0, 3, 1, 2), **options)

    inputs = Input((70, 1, 3, 2)), Input((2, 5, 6, 70))
    options: dict[str, Any] = {"stride": (1, 2), "padding": 2, "dilation": (2, 1)}
    yield computed("CONV_2D_DW", FULL, channels_last, channels_last, *inputs, note="channels last", **options)

    def block(kernel: ops.Tensor, bias: ops.Tensor, x: ops.Tensor) -> ops.Tensor:
        return ops.conv_2d(kernel, x, padding=1) + bias + x

    def reference(kernel: Array, bias: Array, x: Array) -> Near:
        magnitude = _convolved(np.abs(kernel), np.abs(x), padding=1) + np.abs(bias) + np.abs(x)
        return Near(_convolved(kernel, x, padding=1) + bias + x, summed(kernel[0].size + 2, magnitude))

    three = Input((7, 7, 3, 3)), Input((7, 1, 1)), Input((3, 7, 5, 11))
    yield computed("CONV_2D", FULL, specialized(block, 2), reference, *three, note="with a bias and a residual")


def _bounded(linear: Any, kernel: Array, x: Array, terms: int, **options: Any) -> Near:
    return Near(linear(kernel, x, **options), summed(terms, linear(np.abs(kernel), np.abs(x), **options)))


def _overlapped(shares: Array, rank: int, stride: Any = 1, padding: Any = 0, dilation: Any = 1) -> Array:
    """(..., *window, *places) -> (..., *sizes)."""
    strides, pads, gaps = (np.broadcast_to(each, rank) for each in (stride, padding, dilation))
    window, places = np.array(shares.shape[-2 * rank : -rank]), np.array(shares.shape[-rank:])
    sizes = (places - 1) * strides + (window - 1) * gaps + 1
    total = np.zeros((*shares.shape[: -2 * rank], *sizes))
    for tap in np.ndindex(*window):
        points: Any = (..., *map(slice, tap * gaps, tap * gaps + places * strides, strides))
        total[points] += shares[..., *tap, *[slice(None)] * rank]
    kept: Any = (..., *map(slice, pads, sizes - pads))
    cropped: Array = total[kept]
    return cropped


def _spread(kernel: Array, x: Array, **options: Any) -> Array:
    shares = np.moveaxis(np.tensordot(kernel, x, (0, 1)), kernel.ndim - 1, 0)
    return _overlapped(shares, x.ndim - 2, **options)


def _folded(x: Array, oc: int, **options: Any) -> Near:
    shares = x.swapaxes(-1, -2).reshape(*x.shape[:-2], oc, x.shape[-1] // oc, x.shape[-2])
    return Near(_overlapped(shares, 1, **options), summed(shares.shape[-2], _overlapped(np.abs(shares), 1, **options)))


def transpose_cases() -> Iterator[Case]:
    def reference(kernel: Array, x: Array, **options: Any) -> Near:
        return _bounded(_spread, kernel, x, kernel[:, 0].size, **options)

    def case(level: Level, kernel: Input, x: Input, **options: Any) -> Case:
        name = f"conv_transpose_{len(x.shape) - 2}d"
        return computed(name.upper(), level, getattr(ops, name), reference, kernel, x, **options)

    yield case(TINY, Input((3, 2, 4)), Input((2, 3, 5)), stride=2)
    yield case(TINY, Input((3, 2, 4)), Input((0, 3, 5)))
    yield case(QUICK, Input((3, 2, 3)), Input((1, 3, 700)), stride=6, padding=5, dilation=4)
    yield case(FULL, Input((3, 2, 4), "f16"), Input((2, 3, 5), view="transposed", fill=cycled([70000, 1])), padding=1)
    yield case(QUICK, Input((3, 5, 2, 2)), Input((2, 3, 4, 9)), stride=2)
    yield case(QUICK, Input((3, 2, 4, 3)), Input((1, 3, 5, 6)), stride=(2, 3), padding=(3, 1), dilation=(2, 1))
    yield case(FULL, Input((3, 2, 4, 4), "q8_0", "reshaped"), Input((2, 3, 4, 5), "f16", "sliced"), stride=3, padding=1)

    def overlap(level: Level, x: Input, **options: Any) -> Case:
        return computed("COL2IM_1D", level, ops.col2im_1d, _folded, x, gives=x.dtype, **options)

    yield overlap(TINY, Input((5, 12)), stride=2, oc=3, padding=1)
    yield overlap(TINY, Input((1, 2)), stride=5, oc=1)
    yield overlap(QUICK, Input((600, 32)), stride=8, oc=2, padding=4)
    yield overlap(QUICK, Input((9, 4)), stride=3, oc=2)
    yield overlap(FULL, Input((7, 10), "f16", "transposed"), stride=2, oc=2)
    yield overlap(FULL, Input((2, 7, 10), "bf16", "sliced"), stride=1, oc=2, padding=3)


def gradient_cases() -> Iterator[Case]:
    options: dict[str, Any] = {"stride": (2, 1), "padding": (1, 2), "dilation": (1, 2)}
    kernel, x = Input((4, 2, 3, 2)), Input((2, 2, 6, 5))
    yield differentiated("IM2COL_BACK", QUICK, ops.im2col, _unfolded, kernel, x, by=1, **options)
    yield differentiated("IM2COL_BACK", FULL, ops.im2col, _unfolded, Input((1, 2, 3)), Input((2, 2, 9)), by=1, stride=2)
    yield differentiated("COL2IM_1D", FULL, ops.col2im_1d, _folded, Input((4, 6)), stride=2, oc=2, padding=1)
    for by in (0, 1):
        for name, reference, inputs, own in (
            ("CONV_2D", _convolved, (kernel, Input((2, 4, 6, 5))), {**options, "groups": 2}),
            ("CONV_2D_DW", _convolved, (Input((4, 1, 3, 2)), x), options),
            ("CONV_TRANSPOSE_2D", _spread, (Input((2, 3, 3, 2)), x), options),
        ):
            yield differentiated(name, FULL, getattr(ops, name.lower()), reference, *inputs, by=by, **own)
