"""Attention and positions, for one token and for a prompt."""

from collections.abc import Iterator

import ggml
import numpy as np

import ggjit as gg
from op_cases import Case, random, uniform

MODES = {"normal": 0, "neox": 2, "imrope": 40}


def _flash(tokens: int, keys: int, heads: int, kv_heads: int, size: int, dtype: str = "f16") -> Case:
    """Each operand is a permuted view, as llama.cpp has them, and the mask is causal."""

    def inputs() -> list[gg.Tensor]:
        mask = gg.tensor(np.where(np.tri(tokens, keys, keys - tokens), 0, -np.inf), "f16")
        return [random(tokens, heads, size), *(random(keys, kv_heads, size).astype(dtype) for _ in range(2)), mask]

    return Case(
        "FLASH_ATTN_EXT",
        f"{tokens} x {keys} tokens, {heads} / {kv_heads} heads of {size}, {dtype}",
        inputs,
        lambda *xs: gg.flash_attn_ext(*(x.permute(1, 0, 2) for x in xs[:3]), xs[3]),
        lambda g, *xs: g.flash_attn_ext(*(g.permute(x, 0, 2, 1, 3) for x in xs[:3]), xs[3], size**-0.5, 0.0, 0.0),
        tolerance=1e-3 if dtype == "f16" else 2e-2,  # ggml rounds the queries as the keys are rounded
    )


def _rope(tokens: int, mode: str, backwards: bool = False) -> Case:
    sections = [24, 20, 20, 0] if mode == "imrope" else None

    def ours(x: gg.Tensor, positions: gg.Tensor) -> gg.Tensor:
        def turned(x: gg.Tensor) -> gg.Tensor:
            return gg.rope(x, positions, mode=mode, sections=sections)

        if not backwards:
            return turned(x)
        like = gg.scale(x, 1.0)
        return gg.grad(gg.sum(turned(like) * x), [like])[0]

    def theirs(g: ggml.Graph, x: ggml.Pointer, positions: ggml.Pointer) -> ggml.Pointer:
        rest = MODES[mode], 0, 10000.0, 1.0, 0.0, 1.0, 0.0, 0.0
        if sections:
            return g.rope_multi(x, positions, None, 128, sections, *rest)
        return (g.rope_ext_back if backwards else g.rope_ext)(x, positions, None, 128, *rest)

    return Case(
        "ROPE_BACK" if backwards else "ROPE",
        f"{mode}, {tokens} x 32 heads of 128",
        lambda: [random(tokens, 32, 128), gg.tensor(np.arange(tokens * (4 if sections else 1)) % 500 + 7, "i32")],
        ours,
        theirs,
        tolerance=1e-4,  # ggml finds each angle from the one before
    )


def cases() -> Iterator[Case]:
    yield _flash(1, 4096, 32, 8, 128)
    yield _flash(1, 4096, 32, 8, 128, "q8_0")
    yield _flash(1, 512, 16, 16, 64)
    yield _flash(256, 256, 32, 8, 128)
    yield _flash(64, 1024, 16, 16, 64)
    yield from (_rope(1, "normal"), _rope(256, "normal"), _rope(256, "neox"), _rope(256, "imrope"))
    yield _rope(256, "neox", backwards=True)
    yield Case(
        "GET_REL_POS",
        "64 x 64 x 64, f16",
        lambda: [random(127, 64, dtype="f16")],
        lambda a: gg.get_rel_pos(a, 64, 64),
        lambda g, a: g.get_rel_pos(a, 64, 64),
    )
    for batch, rows, side in ((108, 14, 14), (1, 16, 64)):
        yield Case(
            "ADD_REL_POS",
            f"{batch} x {rows * side} queries, {side} x {side} keys",
            lambda b=batch, r=rows, s=side: [random(b, r * s, s * s), random(b, r, s, s), random(b, r, s, s)],
            gg.add_rel_pos,
            lambda g, *xs: g.add_rel_pos(*xs),
        )
    yield Case(
        "TIMESTEP_EMBEDDING",
        "16 x 320",
        lambda: [uniform(16, highest=1000.0)],
        lambda t: gg.timestep_embedding(t, 320),
        lambda g, t: g.timestep_embedding(t, 320, 10000),
        tolerance=1e-4,  # a rounding of an angle near 1000
    )
