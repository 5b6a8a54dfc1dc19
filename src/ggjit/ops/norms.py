"""Norms and softmax: reductions over each row, then a function of the row's elements.

All are computed in f32; f16 and bf16 results keep their type.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ggjit import dtypes, lang
from ggjit.errors import ArgumentError, ShapeError
from ggjit.graph import Dim, Shape, Size
from ggjit.graph.dims import quotient
from ggjit.kernels.operands import Column, Row
from ggjit.lang import F32, Value
from ggjit.ops.core import Tensor, detached
from ggjit.ops.creation import beside
from ggjit.ops.define import (
    Body,
    check_fixed,
    check_tensors,
    float_type,
    real,
    row_map,
    spread,
    summed_to,
    whole_number,
    with_gradient,
)
from ggjit.ops.moves import concat
from ggjit.ops.reductions import sum_rows


def _normalized(name: str, body: Body, backwards: Body, x: Tensor, eps: float) -> Tensor:
    check_tensors(name, x, axes=1)
    scalars = [real("eps", eps)]

    def rule(g: Tensor) -> Tensor:
        return row_map(f"{name}_back", backwards, x.shape, dtypes.F32, g, x, scalars=scalars, reduces=True)

    return with_gradient(name, row_map(name, body, x.shape, float_type(x), x, scalars=scalars, reduces=True), (x, rule))


def _dot(a: Row, b: Row) -> Value:
    return a.sum(lambda j: a.f32(j) * b.f32(j))


def _mean(row: Row, term: Column) -> Value:
    return row.sum(term) / row.size.cast(F32)


def _inverse_rms(row: Row, term: Column, eps: Value) -> Value:
    return 1.0 / lang.sqrt(_mean(row, lambda j: term(j) * term(j)) + eps)


def rms_norm(x: Tensor, eps: float) -> Tensor:
    """x / sqrt(mean(x²) + eps), over the last axis."""

    def body(row: Row, eps: Value) -> Column:
        factor = _inverse_rms(row, row.f32, eps)
        return lambda j: row.f32(j) * factor

    def backwards(g: Row, row: Row, eps: Value) -> Column:
        factor = _inverse_rms(row, row.f32, eps)
        along = _dot(g, row) / row.size.cast(F32) * factor * factor
        return lambda j: (g.f32(j) - row.f32(j) * along) * factor

    return _normalized("rms_norm", body, backwards, x, eps)


def l2_norm(x: Tensor, eps: float) -> Tensor:
    """x / max(sqrt(sum(x²)), eps), over the last axis."""

    def body(row: Row, eps: Value) -> Column:
        factor = 1.0 / lang.maximum(eps, lang.sqrt(_dot(row, row)))
        return lambda j: row.f32(j) * factor

    def backwards(g: Row, row: Row, eps: Value) -> Column:
        length = lang.sqrt(_dot(row, row))
        factor = 1.0 / lang.maximum(eps, length)
        along = lang.select(length < eps, 0.0, _dot(g, row) * factor * factor)
        return lambda j: (g.f32(j) - row.f32(j) * along) * factor

    return _normalized("l2_norm", body, backwards, x, eps)


def _centered(row: Row) -> Column:
    """The row less its mean. A large mean has a rounding error as large as the deviations, so that is taken off too."""
    rough = _mean(row, row.f32)
    rest = _mean(row, lambda j: row.f32(j) - rough)
    return lambda j: row.f32(j) - rough - rest


def norm(x: Tensor, eps: float) -> Tensor:
    """(x - mean(x)) / sqrt(variance(x) + eps), over the last axis: a layer norm without its weight and bias."""

    def body(row: Row, eps: Value) -> Column:
        centered = _centered(row)
        factor = _inverse_rms(row, centered, eps)
        return lambda j: centered(j) * factor

    def backwards(g: Row, row: Row, eps: Value) -> Column:
        centered = _centered(row)
        factor, shift = _inverse_rms(row, centered, eps), _mean(g, g.f32)
        along = _mean(g, lambda j: g.f32(j) * centered(j)) * factor * factor
        return lambda j: (g.f32(j) - shift - centered(j) * along) * factor

    return _normalized("norm", body, backwards, x, eps)


def group_norm(x: Tensor, n_groups: int, eps: float) -> Tensor:
    """(..., C, H, W) -> the same: `norm` over each group of ceil(C / n_groups) channels, with all of their H and W.

    The last group has the channels that are left. For sequences, give (N, C, 1, L).
    """
    check_tensors("group_norm", x, axes=3)
    if (groups := whole_number("n_groups", n_groups)) < 1:
        raise ArgumentError(f"group_norm needs at least one group, not {groups}")
    *batch, channels, height, width = x.shape
    check_fixed("group_norm", channels)
    size = max(-(-channels // groups), 1)

    def grouped(part: Tensor, size: int) -> Tensor:
        return norm(part.reshape(*batch, part.shape[-3] // size, size * height * width), eps).reshape(part.shape)

    if left := channels % size:
        return concat([grouped(x[..., :-left, :, :], size), grouped(x[..., -left:, :, :], left)], -3)
    return grouped(x, size)


def exponentials(row: Row, score: Column, sink: Value | None = None) -> tuple[Column, Value]:
    """A softmax, as weights and their factor. `sink` is one more score, which has no column."""
    peak = row.max(score) if sink is None else lang.maximum(sink, row.max(score))
    total, weight = row.sum_keeping(lambda j: lang.exp(score(j) - peak))
    if sink is not None:
        total += lang.exp(sink - peak)
    return weight, lang.select(total.eq(0.0), 0.0, 1.0 / total)


def soft_max(
    x: Tensor, mask: Tensor | None = None, scale: float = 1.0, max_bias: float = 0.0, sinks: Tensor | None = None
) -> Tensor:
    """softmax(x * scale + slope * mask) over the last axis of (..., H, N, K). A wholly masked row gives zeros.

    `mask` broadcasts to `x`. As in ggml it may also have more than N rows, of which the first count, and its earlier
    axes may divide those of `x`, over which it is then tiled.

    The slope is 1, or with `max_bias` above 0 ALiBi's for head h: where P is the largest power of two up to H, it is
    2^(-max_bias * (h + 1) / P) for h < P, and 2^(-max_bias * (h - P + 1/2) / P) for the others.

    `sinks`, (H,), gives each head one more score, which takes its share of each row and is left out of the result.
    """
    check_tensors("soft_max", x, *([] if mask is None else [mask]), axes=1)
    scale, heads = real("scale", scale), x.shape[-3] if x.ndim > 2 else 1
    per_head = (heads, 1, 1) if x.ndim > 2 else (1,)
    slopes = None
    if real("max_bias", max_bias) > 0:
        if mask is None:
            raise ArgumentError("soft_max: max_bias scales the mask, so it needs one")
        check_fixed("soft_max with max_bias", heads)
        slopes = beside(_slopes(heads, float(max_bias)).reshape(per_head), x)
    if sinks is not None:
        check_tensors("soft_max", sinks)
        if sinks.shape != (heads,):
            raise ShapeError(f"soft_max: {x.shape} has {heads} head(s), but the sinks have shape {sinks.shape}")
        sinks = sinks.reshape(per_head)
    if mask is None:
        return _softened(x, None, None, sinks, scale)
    mask, tiles = _fitted(mask, x.shape)

    def split(each: Tensor) -> Tensor:
        """Each axis over which the mask is tiled becomes two, so that the mask broadcasts."""
        shape: list[Size] = []
        for size, tile in zip(each.shape, tiles[-each.ndim :], strict=True):
            shape += [size] if tile is None else [1, 1] if size == 1 else [quotient(size, tile) or 0, tile]
        return each.reshape(shape)

    slopes, sinks = (None if each is None else split(each) for each in (slopes, sinks))
    return _softened(split(x), split(mask), slopes, sinks, scale).reshape(x.shape)


def _slopes(heads: int, max_bias: float) -> Any:
    power, head = 1 << max(heads.bit_length() - 1, 0), np.arange(heads)
    return np.exp2(-max_bias / power * np.where(head < power, head + 1, head - power + 0.5)).astype(np.float32)


def _fitted(mask: Tensor, shape: Shape) -> tuple[Tensor, list[Size | None]]:
    """The mask without its spare rows, and for each axis of `shape` over which it is tiled, its size there."""
    given = mask.shape
    if 2 <= mask.ndim <= len(shape) and not isinstance(shape[-2], Dim) and not isinstance(given[-2], Dim):
        mask = mask[..., : shape[-2], :] if given[-2] > shape[-2] else mask
    own = (1,) * (len(shape) - mask.ndim) + mask.shape
    tiles: list[Size | None] = [None if size in (1, full) else size for size, full in zip(own, shape, strict=False)]
    divides = all(tile is None or quotient(full, tile) is not None for tile, full in zip(tiles, shape, strict=True))
    if mask.ndim > len(shape) or not divides or any(tile is not None for tile in tiles[-2:]):
        raise ShapeError(f"soft_max: a mask of shape {given} does not broadcast to {shape}")
    return mask, tiles


def _softened(x: Tensor, mask: Tensor | None, slopes: Tensor | None, sinks: Tensor | None, scale: float) -> Tensor:
    shape, column = x.shape, (*x.shape[:-1], 1)
    extras = {"mask": (mask, shape), "slope": (slopes, column), "sink": (sinks, column)}
    given = {name: spread(each, its) for name, (each, its) in extras.items() if each is not None}
    names = (*given, "scale")

    def body(row: Row, *rest: Any) -> Column:
        named = dict(zip(names, rest, strict=True))
        slope, sink = (named[name].f32(0) if name in named else None for name in ("slope", "sink"))

        def score(j: Value) -> Value:
            scaled: Value = row.f32(j) * named["scale"]
            if "mask" in named:
                scaled += named["mask"].f32(j) if slope is None else named["mask"].f32(j) * slope
            return scaled

        weight, factor = exponentials(row, score, sink)
        return lambda j: weight(j) * factor

    def backwards(g: Row, y: Row, factor: Value) -> Column:
        along = _dot(g, y)
        return lambda j: (g.f32(j) - along) * y.f32(j) * factor

    y = detached(row_map("soft_max", body, shape, float_type(x), x, *given.values(), scalars=[scale], reduces=True))

    def of_scores(g: Tensor, factor: float = 1.0) -> Tensor:
        return row_map("soft_max_back", backwards, shape, dtypes.F32, g, y, scalars=[factor], reduces=True)

    rules = [(x, lambda g: of_scores(g, scale))]
    if mask is not None:
        rules.append((mask, lambda g: summed_to(of_scores(g) * (1.0 if slopes is None else slopes), mask.shape)))
    if sinks is not None:  # a sink's share is what the row leaves
        rules.append((sinks, lambda g: summed_to((sum_rows(y) - 1) * sum_rows(g.astype("f32") * y), sinks.shape)))
    return with_gradient("soft_max", y, *rules)
