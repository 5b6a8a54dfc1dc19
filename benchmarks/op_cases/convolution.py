"""Convolutions at the shapes of ResNet-50, MobileNet, Whisper and vocoders, beside each of ggml's forms."""

from collections.abc import Iterator

import ggml

import ggjit as gg
from op_cases import Case, random

# ggml's im2col forms always round the input to f16, its direct forms never, and we for an f16 kernel.
ROUNDED = 5e-4


def _inputs(kernel: tuple[int, ...], x: tuple[int, ...], dtype: str = "f32"):
    return lambda: [random(*kernel, dtype=dtype), random(*x)]


def _images(kernel: tuple[int, ...], side: int, stride: int, dtype: str, *forms: str) -> Iterator[Case]:
    depthwise, pad = kernel[1] == 1, kernel[-1] // 2
    name, x = "conv_2d_dw" if depthwise else "conv_2d", (1, kernel[0 if depthwise else 1], side, side)
    for form in forms:
        yield Case(
            name.upper(),
            f"{dtype} {kernel} over {side} x {side}, stride {stride}, beside {form}",
            _inputs(kernel, x, dtype),
            lambda w, x: getattr(gg, name)(w, x, stride, pad),
            lambda g, w, x, form=form: getattr(g, name + "_direct" * (form == "direct"))(
                w, x, stride, stride, pad, pad, 1, 1
            ),
            1e-5 if (form == "im2col") == (dtype == "f16") else ROUNDED,
        )


def _planes() -> Iterator[Case]:
    yield from _images((64, 3, 7, 7), 224, 2, "f32", "direct")
    yield from _images((64, 64, 3, 3), 56, 1, "f16", "im2col", "direct")
    yield from _images((1024, 256, 1, 1), 14, 1, "f32", "im2col", "direct")
    yield from _images((512, 512, 3, 3), 7, 1, "f16", "im2col", "direct")
    yield from _images((96, 1, 3, 3), 112, 2, "f32", "direct")
    yield from _images((512, 1, 3, 3), 14, 1, "f32", "direct")
    yield Case(
        "CONV_2D_DW",
        "f32 (144, 1, 3, 3) over 56 x 56, channels last",
        _inputs((3, 3, 1, 144), (1, 56, 56, 144)),
        lambda w, x: gg.conv_2d_dw(w.permute(3, 2, 0, 1), x.permute(0, 3, 1, 2), 1, 1).permute(0, 2, 3, 1),
        lambda g, w, x: g.permute(
            g.conv_2d_dw_direct(g.permute(w, 3, 2, 0, 1), g.permute(x, 2, 0, 1, 3), 1, 1, 1, 1, 1, 1), 1, 2, 0, 3
        ),
    )
    kernel, x = (32, 16, 3, 3, 3), (1, 16, 8, 28, 28)
    for form, theirs in (
        ("im2col", lambda g, w, x: g.conv_3d(w, x, 16, *[1] * 9)),
        ("direct", lambda g, w, x: g.conv_3d_direct(w, x, *[1] * 9, 16, 1, 32)),
    ):
        yield Case(
            "CONV_3D",
            f"f16 {kernel} over 8 x 28 x 28, beside {form}",
            _inputs((32 * 16, 3, 3, 3), x[1:], "f16"),
            lambda w, x: gg.conv_3d(w.reshape(kernel), x[None], 1, 1),
            theirs,
            1e-5 if form == "im2col" else ROUNDED,
        )


def _signals() -> Iterator[Case]:
    for kernel, stride in (((384, 80, 3), 1), ((384, 384, 3), 2)):
        yield Case(
            "CONV_1D",
            f"f16 {kernel} over 3000, stride {stride}",
            _inputs(kernel, (1, kernel[1], 3000), "f16"),
            lambda w, x, stride=stride: gg.conv_1d(w, x, stride, 1),
            lambda g, w, x, stride=stride: g.conv_1d(w, x, stride, 1, 1),
        )
    yield Case(
        "CONV_1D_DW",
        "f16 (512, 1, 31) over 400",
        _inputs((512, 1, 31), (1, 512, 400), "f16"),
        lambda w, x: gg.conv_1d_dw(w, x, 1, 15),
        lambda g, w, x: g.conv_1d_dw(w, x, 1, 15, 1),
    )

    def halves(g, w, x):
        """ggml has no such op, so its users convolve each group."""
        parts = [
            g.conv_1d(g.view_3d(w, 3, 128, 128, 6, 768, i * 98304), g.view_2d(x, 500, 128, 2000, i * 256000), 1, 1, 1)
            for i in (0, 1)
        ]
        return g.concat(*parts, 1)

    yield Case(
        "CONV_1D_GROUPED",
        "f16 (256, 128, 3) over 500, 2 groups",
        _inputs((256, 128, 3), (1, 256, 500), "f16"),
        lambda w, x: gg.conv_1d_grouped(w, x, 1, 1),
        halves,
    )


def _columns() -> Iterator[Case]:
    for kernel, side, stride, pad, dtype in (((1, 64, 3, 3), 56, 1, 1, "f16"), ((1, 3, 16, 16), 224, 16, 0, "f32")):
        yield Case(
            "IM2COL",
            f"{dtype} {kernel[1:]} over {side} x {side}, stride {stride}",
            _inputs(kernel, (1, kernel[1], side, side), dtype),
            lambda w, x, s=stride, p=pad: gg.im2col(w, x, s, p),
            lambda g, w, x, s=stride, p=pad, t=dtype: g.im2col(w, x, s, s, p, p, 1, 1, 1, ggml.type_id(t)),
        )
    yield Case(
        "IM2COL_3D",
        "f32 (16, 3, 3, 3) over 8 x 28 x 28",
        _inputs((16, 3, 3, 3), (16, 8, 28, 28)),
        lambda w, x: gg.im2col_3d(w[None], x, 1, 1),
        lambda g, w, x: g.im2col_3d(w, x, 16, *[1] * 9, ggml.type_id("f32")),
    )

    def backwards(w, x, weights):
        return gg.grad(gg.sum(gg.im2col(w, x, 1, 1) * weights), [x])[0]

    yield Case(
        "IM2COL_BACK",
        "f32 (64, 3, 3) over 28 x 28",
        lambda: [random(1, 64, 3, 3), random(1, 64, 28, 28), random(1, 28, 28, 576)],
        backwards,
        lambda g, w, x, weights: g.im2col_back(weights, w, (ggml.c_int64 * 4)(28, 28, 64, 1), *[1] * 7),
    )
    yield Case(
        "COL2IM_1D",
        "f32 400 x (128 x 16), stride 8",
        lambda: [random(400, 2048)],
        lambda x: gg.col2im_1d(x, 8, 128, 4),
        lambda g, x: g.col2im_1d(x, 8, 128, 4),
    )
    yield Case(
        "CONV_TRANSPOSE_1D",
        "f32 (256, 128, 16) over 200, stride 8",
        _inputs((256, 128, 16), (1, 256, 200)),
        lambda w, x: gg.conv_transpose_1d(w, x, 8),
        lambda g, w, x: g.conv_transpose_1d(w, x, 8, 0, 1),
    )
    yield Case(
        "CONV_TRANSPOSE_2D",
        "f16 (256, 64, 2, 2) over 64 x 64, stride 2",
        _inputs((256, 64, 2, 2), (1, 256, 64, 64), "f16"),
        lambda w, x: gg.conv_transpose_2d(w, x, 2),
        lambda g, w, x: g.conv_transpose_2d_p0(w, x, 2),
    )


def cases() -> Iterator[Case]:
    yield from _signals()
    yield from _planes()
    yield from _columns()
