"""Matrix products, for one token and for a prompt."""

from collections.abc import Iterator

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


def cases() -> Iterator[Case]:
    for dtype in ("f32", "f16", "bf16", *BLOCKS):
        if dtype not in UNMULTIPLIED:
            yield from (_product(dtype, tokens) for tokens in (1, 64))
