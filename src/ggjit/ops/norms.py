"""Norms and softmax: reductions over each row, then a function of the row's elements.

All are computed in f32; f16 and bf16 results keep their type.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ggjit import dtypes, lang
from ggjit.errors import ArgumentError, ShapeError
from ggjit.graph import Dim, Shape, Size
from ggjit.graph.dims import quotient
from ggjit.kernels.attention.scoring import alibi_power, slope
from ggjit.kernels.core.operands import Column, Row
from ggjit.lang import F32, Value
from ggjit.ops.copies import concat
from ggjit.ops.core.checks import check_fixed, check_tensors, real, whole_number
from ggjit.ops.core.define import Body, broadcast_to, float_type, from_indices, row_map, sum_to_shape, with_gradient
from ggjit.ops.core.replay import replayed
from ggjit.ops.core.tensor import Tensor, detached
from ggjit.ops.reductions import sum_rows


def _normalized(name: str, body: Body, backwards: Body, x: Tensor, eps: float) -> Tensor:
    check_tensors(name, x, axes=1)
    scalars = [real("eps", eps)]

    def rule(g: Tensor) -> Tensor:
        return row_map(f"{name}_back", backwards, x.shape, dtypes.F32, g, x, scalars=scalars, reduces=True)

    return with_gradient(name, row_map(name, body, x.shape, float_type(x), x, scalars=scalars, reduces=True), (x, rule))


def _dot(a: Row, b: Row) -> Value:
    return a.sum(_times(a.f32, b.f32))


def _means(row: Row, *terms: Column) -> list[Value]:
    return [total / row.size.cast(F32) for total in row.sums(*terms)]


def _times(a: Column, b: Column) -> Column:
    return lambda j: a(j) * b(j)


@replayed
def rms_norm(x: Tensor, eps: float) -> Tensor:
    """x / sqrt(mean(x²) + eps), over the last axis."""

    def body(row: Row, eps: Value) -> Column:
        factor = 1.0 / lang.sqrt(_dot(row, row) / row.size.cast(F32) + eps)
        return lambda j: row.f32(j) * factor

    def backwards(g: Row, row: Row, eps: Value) -> Column:
        square, product = _means(row, _times(row.f32, row.f32), _times(g.f32, row.f32))
        factor = 1.0 / lang.sqrt(square + eps)
        along = product * factor * factor
        return lambda j: (g.f32(j) - row.f32(j) * along) * factor

    return _normalized("rms_norm", body, backwards, x, eps)


@replayed
def l2_norm(x: Tensor, eps: float) -> Tensor:
    """x / max(sqrt(sum(x²)), eps), over the last axis."""

    def body(row: Row, eps: Value) -> Column:
        factor = 1.0 / lang.maximum(eps, lang.sqrt(_dot(row, row)))
        return lambda j: row.f32(j) * factor

    def backwards(g: Row, row: Row, eps: Value) -> Column:
        square, product = row.sums(_times(row.f32, row.f32), _times(g.f32, row.f32))
        factor = 1.0 / lang.maximum(eps, lang.sqrt(square))
        along = lang.select(lang.sqrt(square) < eps, 0.0, product * factor * factor)
        return lambda j: (g.f32(j) - row.f32(j) * along) * factor

    return _normalized("l2_norm", body, backwards, x, eps)


def _nearly_centered(row: Row) -> Column:
    """The row less its mean, whose rounding error may be as large as the deviations, and must be taken off too."""
    (mean,) = _means(row, row.f32)
    return lambda j: lang.opaque(row.f32(j) - mean)


def _inverse_deviation(mean: Value, mean_square: Value, eps: Value) -> Value:
    return 1.0 / lang.sqrt(lang.maximum(0.0, mean_square - mean * mean) + eps)


@replayed
def norm(x: Tensor, eps: float) -> Tensor:
    """(x - mean(x)) / sqrt(variance(x) + eps), over the last axis: a layer norm without its weight and bias."""

    def body(row: Row, eps: Value) -> Column:
        near = _nearly_centered(row)
        rest, square = _means(row, near, _times(near, near))
        factor = _inverse_deviation(rest, square, eps)
        return lambda j: (near(j) - rest) * factor

    def backwards(g: Row, row: Row, eps: Value) -> Column:
        near = _nearly_centered(row)
        rest, square, shift, product = _means(row, near, _times(near, near), g.f32, _times(g.f32, near))
        factor = _inverse_deviation(rest, square, eps)
        along = (product - shift * rest) * factor * factor
        return lambda j: (g.f32(j) - shift - (near(j) - rest) * along) * factor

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


def softmax_terms(row: Row, score: Column, sink: Value | None = None) -> tuple[Column, Value]:
    """A softmax, as weights and their factor. `sink` is one more score, which has no column."""
    peak = row.max(score) if sink is None else lang.maximum(sink, row.max(score))
    total, weight = row.sum_keeping(lambda j: lang.exp(score(j) - peak))
    if sink is not None:
        total += lang.exp(sink - peak)
    return weight, lang.select(total.eq(0.0), 0.0, 1.0 / total)


@replayed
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
        scalars = [alibi_power(heads), float(max_bias)]
        slopes = from_indices("slopes", _alibi_slope, (heads,), dtypes.F32, x._ref.node.device, scalars).reshape(
            per_head
        )
    if sinks is not None:
        check_tensors("soft_max", sinks)
        if sinks.shape != (heads,):
            raise ShapeError(f"soft_max: {x.shape} has {heads} head(s), but the sinks have shape {sinks.shape}")
        sinks = sinks.reshape(per_head)
    if mask is None:
        return _soft_max(x, None, None, sinks, scale)
    mask, tiles = _fit_mask(mask, x.shape)

    def split(each: Tensor) -> Tensor:
        """Each axis over which the mask is tiled becomes two, so that the mask broadcasts."""
        shape: list[Size] = []
        for size, tile in zip(each.shape, tiles[-each.ndim :], strict=True):
            shape += [size] if tile is None else [1, 1] if size == 1 else [quotient(size, tile) or 0, tile]
        return each.reshape(shape)

    slopes, sinks = (None if each is None else split(each) for each in (slopes, sinks))
    return _soft_max(split(x), split(mask), slopes, sinks, scale).reshape(x.shape)


def _alibi_slope(at: Sequence[Value], power: Value, max_bias: Value) -> Value:
    return slope(at[0], power, max_bias)


def _fit_mask(mask: Tensor, shape: Shape) -> tuple[Tensor, list[Size | None]]:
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


def _soft_max(x: Tensor, mask: Tensor | None, slopes: Tensor | None, sinks: Tensor | None, scale: float) -> Tensor:
    shape, column = x.shape, (*x.shape[:-1], 1)
    extras = {"mask": (mask, shape), "slope": (slopes, column), "sink": (sinks, column)}
    given = {name: broadcast_to(each, its) for name, (each, its) in extras.items() if each is not None}
    names = (*given, "scale")

    def body(row: Row, *rest: Any) -> Column:
        named = dict(zip(names, rest, strict=True))
        slope, sink = (named[name].f32(0) if name in named else None for name in ("slope", "sink"))

        def score(j: Value) -> Value:
            scaled: Value = row.f32(j) * named["scale"]
            if "mask" in named:
                scaled += named["mask"].f32(j) if slope is None else named["mask"].f32(j) * slope
            return scaled

        weight, factor = softmax_terms(row, score, sink)
        return lambda j: weight(j) * factor

    def backwards(g: Row, y: Row, factor: Value) -> Column:
        along = _dot(g, y)
        return lambda j: (g.f32(j) - along) * y.f32(j) * factor

    y = detached(row_map("soft_max", body, shape, float_type(x), x, *given.values(), scalars=[scale], reduces=True))

    def of_scores(g: Tensor, factor: float = 1.0) -> Tensor:
        return row_map("soft_max_back", backwards, shape, dtypes.F32, g, y, scalars=[factor], reduces=True)

    rules = [(x, lambda g: of_scores(g, scale))]
    if mask is not None:
        rules.append((mask, lambda g: sum_to_shape(of_scores(g) * (1.0 if slopes is None else slopes), mask.shape)))
    if sinks is not None:  # a sink's share is what the row leaves
        rules.append((sinks, lambda g: sum_to_shape((sum_rows(y) - 1) * sum_rows(g.astype("f32") * y), sinks.shape)))
    return with_gradient("soft_max", y, *rules)
