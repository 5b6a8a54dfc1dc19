"""Matrix products, for one token and for a prompt."""

from collections.abc import Iterator

import numpy as np

import ggjit as gg
from ggjit.conformance.formats import BLOCKS
from op_cases import Case, random

UNMULTIPLIED = ("q8_1", "q8_k")  # ggml only rounds activations to these
REPACKED = ("q4_0", "q4_k", "iq4_nl", "mxfp4")  # on every CPU with AVX2 or NEON's dot products


def _product(dtype: str, tokens: int) -> Case:
    return Case(
        "MUL_MAT",
        f"{dtype} 4096 x 4096, {tokens} token{'s' * (tokens > 1)}",
        lambda: [random(4096, 4096, dtype=dtype), random(tokens, 4096)],
        gg.mul_mat,
        lambda g, w, x: g.mul_mat(w, x),
        tolerance=2e-2,  # each side rounds the activations its own way
        repacked=dtype in REPACKED,
    )


def _experts(dtype: str, tokens: int) -> Case:
    def inputs() -> list[gg.Tensor]:
        ids = np.random.default_rng(0).permuted(np.tile(np.arange(32), (tokens, 1)), axis=1)[:, :4]
        return [random(32, 768, 2048, dtype=dtype), random(tokens, 1, 2048), gg.tensor(ids, "i32")]

    what = f"{dtype}, 4 of 32 experts of 768 x 2048, {tokens} token{'s' * (tokens > 1)}"
    return Case(
        "MUL_MAT_ID", what, inputs, gg.mul_mat_id, lambda g, *xs: g.mul_mat_id(*xs), 2e-2, (), dtype in REPACKED
    )


def _batched(dtype: str, tokens: int, rows: int, depth: int) -> Case:
    return Case(
        "MUL_MAT",
        f"{dtype} 8 x {rows} x {depth}, 32 heads of {tokens} token{'s' * (tokens > 1)}",
        lambda: [random(8, rows, depth, dtype=dtype), random(32, tokens, depth)],
        gg.mul_mat,
        lambda g, w, x: g.mul_mat(w, x),
        tolerance=2e-2,
    )


def _outer(dtype: str, depth: int) -> Case:
    return Case(
        "OUT_PROD",
        f"{dtype} {depth} x 1024 and {depth} x 1024",
        lambda: [random(depth, 1024, dtype=dtype), random(depth, 1024)],
        gg.out_prod,
        lambda g, a, b: g.out_prod(a, b),
    )


def cases() -> Iterator[Case]:
    for dtype in ("f32", "f16", "bf16", *BLOCKS):
        if dtype not in UNMULTIPLIED:
            yield from (_product(dtype, tokens) for tokens in (1, 64))
    for tokens in (1, 64):
        yield from (_experts(dtype, tokens) for dtype in ("f16", "q4_k", "q8_0", "mxfp4"))
        yield from (_batched(*each) for each in (("f16", tokens, 1024, 128), ("f16", tokens, 128, 1024)))
        yield _batched("q8_0", tokens, 1024, 128)
    yield from (_outer(*each) for each in (("f32", 1), ("f32", 128), ("q4_0", 128)))
