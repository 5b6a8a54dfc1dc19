"""Pooling and resizing."""

from collections.abc import Iterator

import ggjit as gg
from op_cases import Case, random

OPS = ("max", "avg")  # in the order of ggml's enums
MODES = ("nearest", "bilinear", "bicubic")
ANTIALIAS = 1 << 9


def _pool(op: str, shape: tuple[int, ...], kernel: int, stride: int, pad: int) -> Case:
    return Case(
        "POOL_2D",
        f"{op} of {kernel} x {kernel} over {shape}, stride {stride}",
        lambda: [random(*shape)],
        lambda x: gg.pool_2d(x, op, kernel, stride, pad),
        lambda g, x: g.pool_2d(x, OPS.index(op), kernel, kernel, stride, stride, float(pad), float(pad)),
    )


def _pool_back(op: str) -> Case:
    return Case(
        "POOL_2D_BACK",
        f"{op} of 3 x 3 over (64, 112, 112), stride 2",
        lambda: [random(64, 112, 112), random(64, 56, 56)],
        lambda x, weights: gg.grad(gg.sum(gg.pool_2d(x, op, 3, 2, 1) * weights), [x])[0],
        lambda g, x, weights: g.pool_2d_back(weights, x, OPS.index(op), 3, 3, 2, 2, 1.0, 1.0),
    )


def _upscale(mode: str, old: tuple[int, int, int], side: int, antialias: bool = False) -> Case:
    return Case(
        "UPSCALE",
        f"{mode}{', antialiased' * antialias}, {old} to {side} x {side}",
        lambda: [random(*old)],
        lambda x: gg.upscale(x, mode=mode, shape=(side, side), antialias=antialias),
        lambda g, x: g.interpolate(x, side, side, old[0], 1, MODES.index(mode) | ANTIALIAS * antialias),
    )


def cases() -> Iterator[Case]:
    yield Case(
        "POOL_1D",
        "avg of 2 over (1280, 1500)",
        lambda: [random(1280, 1500)],
        lambda x: gg.pool_1d(x, "avg", 2),
        lambda g, x: g.pool_1d(x, 1, 2, 2, 0),
    )
    yield from (_pool("max", (64, 112, 112), 3, 2, 1), _pool("avg", (2048, 7, 7), 7, 7, 0))
    yield from map(_pool_back, OPS)
    yield from (_upscale("nearest", (128, 64, 64), 128), _upscale("bilinear", (256, 32, 32), 64))
    yield from (_upscale("bicubic", (384, 16, 16), 37), _upscale("bilinear", (3, 768, 1024), 224, antialias=True))
