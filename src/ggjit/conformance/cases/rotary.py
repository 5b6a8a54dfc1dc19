"""Rotary positions."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ggjit import ops
from ggjit.conformance.case import FULL, QUICK, TINY, Case, Near, U, computed, specialized
from ggjit.conformance.formats import Array
from ggjit.conformance.gradients import differentiated
from ggjit.conformance.inputs import Input, cycled, indices
from ggjit.ops import Tensor


def _owners(mode: str, sections: tuple[int, ...]) -> list[tuple[int, int]]:
    """For each pair of one round of the sections, its axis and its place within that axis's run."""
    if mode != "imrope":
        return [(axis, place) for axis, count in enumerate(sections) for place in range(count)]
    dealt = [(axis if turn < sections[axis] else 3, turn) for turn in range(sum(sections)) for axis in range(3)]
    return dealt[: sum(sections)]


def _rotated(
    x: Array,
    positions: Array,
    factors: Array | None = None,
    n_dims: int | None = None,
    mode: str = "normal",
    freq_base: float = 10000.0,
    freq_scale: float = 1.0,
    sections: tuple[int, ...] = (1,),
    n_ctx_orig: int = 0,
    ext_factor: float = 0.0,
    attn_factor: float = 1.0,
    n_offs: int = 0,
    truncate: bool = True,
) -> Near:
    dims = x.shape[-1] // (2 if mode == "vision" else 1) if n_dims is None else n_dims
    pairs = np.arange(dims if mode == "vision" else dims // 2)
    first, second = n_offs + np.array((2 * pairs, 2 * pairs + 1) if mode == "normal" else (pairs, pairs + len(pairs)))
    axes, places = np.resize(_owners(mode, sections), (len(pairs), 2)).T
    rates = freq_base ** (-2 * (places if mode == "vision" else pairs) / dims)
    rates, scales = rates if factors is None else rates / factors[: len(pairs)], np.full(len(pairs), freq_scale)
    if ext_factor:
        ends = [dims / 2 * math.log(n_ctx_orig / (2 * math.pi * turns), freq_base) for turns in (32, 1)]
        ends = [math.floor(ends[0]), math.ceil(ends[1])] if truncate else ends
        kept = np.interp(pairs, np.clip(ends, 0, dims - 1), [ext_factor, 0])
        scales, attn_factor = kept + (1 - kept) * freq_scale, attn_factor * (1 + 0.1 * math.log(1 / freq_scale))
    angles = positions.reshape(1 if len(sections) == 1 else 4, -1)[axes].T[:, None] * scales * rates
    turned = (x[..., first] + 1j * x[..., second]) * np.exp(1j * angles) * attn_factor
    result, slack = x.copy(), np.zeros_like(x)
    result[..., first], result[..., second] = turned.real, turned.imag
    # The angle is an f32, as in ggml, so its error grows with it. Its sine and cosine are within 1e-6.
    slack[..., first] = slack[..., second] = np.abs(turned) * (8 * U * np.abs(angles) + 2e-6)
    return Near(result, slack)


def _run(x: Tensor, positions: Tensor, factors: Tensor | None = None, **options: Any) -> Tensor:
    return ops.rope(x, positions, freq_factors=factors, **options)


def rope_cases() -> Iterator[Case]:
    few, many = indices([0, 5, 1000]), indices(np.arange(70) * 1801)
    for mode in ("normal", "neox"):
        level = TINY if mode == "normal" else QUICK
        yield computed("ROPE", level, _run, _rotated, Input((3, 2, 20)), few, mode=mode)
        yield computed("ROPE", FULL, _run, _rotated, Input((3, 2, 37)), few, mode=mode, n_dims=20, freq_scale=0.25)
        yield computed("ROPE", QUICK, _run, _rotated, Input((70, 9, 20), view="sliced"), many, mode=mode, freq_base=5e5)
        yield computed("ROPE", TINY, _run, _rotated, Input((0, 2, 20)), indices([]), mode=mode)
        factors = Input((32,), fill=cycled([1, 1.5, 8]))
        yield computed("ROPE", FULL, _run, _rotated, Input((3, 2, 64)), few, factors, mode=mode)
        compiled = specialized(_run, 0, 1)
        yield computed("ROPE", FULL, compiled, _rotated, Input((3, 2, 64)), few, mode=mode, note="compiled")
        yield computed("ROPE", FULL, _run, _rotated, Input((2, 3, 2, 20), "f16"), few, mode=mode, gives="f16")
    wide = indices([7, 0, 300], "i64")
    yield computed("ROPE", FULL, _run, _rotated, Input((3, 2, 20), "bf16", "transposed"), wide, gives="bf16")


def rope_option_cases() -> Iterator[Case]:
    x, few, fours = Input((3, 2, 20)), indices([0, 5, 40]), np.arange(12) * 7 % 31
    yarn: dict[str, Any] = {"n_ctx_orig": 4096, "freq_scale": 0.25, "ext_factor": 0.75, "attn_factor": 1.4}
    for truncate in (True, False):
        yield computed("ROPE", TINY, _run, _rotated, x, few, truncate=truncate, **yarn)
    for mode, sections in (("mrope", (4, 3, 2, 1)), ("mrope", (2, 0, 1)), ("imrope", (4, 3, 1, 2)), ("vision", (5, 5))):
        yield computed("ROPE", QUICK, _run, _rotated, x, indices(fours), mode=mode, sections=sections)
    square, sectioned = indices(fours.reshape(4, 3)), {"mode": "vision", "sections": (2, 1, 3, 1), **yarn}
    yield computed("ROPE", QUICK, _run, _rotated, x, square, **sectioned)
    for mode in ("normal", "neox"):
        yield computed("ROPE", FULL, _run, _rotated, Input((3, 2, 47)), few, mode=mode, n_dims=20, n_offs=6)
    yield differentiated("ROPE_BACK", QUICK, _run, _rotated, x, few, **yarn)
    yield differentiated("ROPE_BACK", FULL, _run, _rotated, x, square, **sectioned)
    yield differentiated("ROPE_BACK", FULL, _run, _rotated, Input((3, 1, 28)), few, mode="neox", n_dims=20, n_offs=6)
