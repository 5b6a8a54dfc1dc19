"""Sorting and picking along the last axis. Integers compare as integers, -0 equals 0, and NaN comes last."""

from __future__ import annotations

import math
from types import EllipsisType
from typing import Any, Literal

from ggjit import dtypes, lang
from ggjit.errors import ArgumentError, ShapeError
from ggjit.graph import Dim, Read, Schedule, Size, View
from ggjit.graph.dims import bound, product, quotient
from ggjit.kernels.attention import sparse_mask
from ggjit.kernels.core import sorting
from ggjit.kernels.core.grid import is_gpu
from ggjit.kernels.core.operands import Column, Row, narrowed
from ggjit.lang import Value
from ggjit.ops.core.checks import (
    as_axis,
    check_fixed,
    check_flag,
    check_indices,
    check_tensors,
    warn_of_rows,
    whole_number,
)
from ggjit.ops.core.define import apply, element_type, elementwise, empty, float_type, full_like, row_map, with_gradient
from ggjit.ops.core.replay import replayed
from ggjit.ops.core.tensor import Tensor, detached, torch_keywords, with_view
from ggjit.ops.shapes import flatten, swapaxes

RANK = Schedule("rank", sorting.rank)
LEAST = Schedule("least", sorting.least)
MERGE = Schedule("merge", sorting.merge)

FLIPS = {"asc": 0, "desc": -1}
LONGEST_SPAN = 1 << 17  # elements of a row that one thread of `least` scans; each further span starts a new search


def _check_rows(name: str, x: Tensor) -> None:
    check_tensors(name, x, axes=1)
    if bound(x.shape[-1]) >= 1 << 31:
        raise ShapeError(f"{name} gives i32 indices, too few for a row of shape {x.shape}")


@torch_keywords
def argmax(x: Tensor, axis: int | EllipsisType | None = ..., keepdims: bool = False) -> Tensor:
    """(..., K) -> (...), i32: the index of each row's largest element. As in ggml the last of equals; never a NaN. With
    `axis`, even None, it is NumPy's: the first of equals, or the first NaN.

    With no `axis`, a row of nothing but NaN gives 0.
    """
    if axis is not ...:
        check_tensors("argmax", x)
        return x.argmax(axis, keepdims)
    _check_rows("argmax", x)
    check_flag("keepdims", keepdims)
    warn_of_rows("argmax", x)
    return last_argmax(x)[..., None] if keepdims else last_argmax(x)


@replayed
def last_argmax(x: Tensor) -> Tensor:
    if x.shape[-1] == 0:
        raise ShapeError(f"argmax: the rows of shape {x.shape} are empty")

    def body(row: Row) -> Column:
        type = row.type.register
        lowest = lang.const(-math.inf if row.type.is_float else -(1 << type.bits - 1), type)

        def sound(j: Value) -> Value:
            """A CPU's comparisons pass over NaN by themselves."""
            return ~lang.is_nan(row[j]) if row.type.is_float and is_gpu() else lang.const(True, lang.BOOL)

        peak = row.reduce(lambda j: lang.select(sound(j), row[j], lowest), lambda a, b: lang.maximum(b, a), lowest)
        zero = lang.const(0, lang.I32)
        last = row.reduce(lambda j: lang.select(row[j].eq(peak) & sound(j), narrowed(j), zero), lang.maximum, zero)
        return lambda _: last

    return row_map("argmax", body, (*x.shape[:-1], 1), dtypes.I32, x, reduces=True).reshape(x.shape[:-1])


def _sorted(x: Tensor, flip: int, kept: Size) -> Tensor:
    """The columns of the first `kept` elements of each row, in order."""
    device, rows, size, shape = x._ref.node.device, product(x.shape[:-1]), x.shape[-1], (*x.shape[:-1], kept)
    if 0 in shape:
        return empty(device, dtypes.I32, shape)
    dtype = dtypes.I64 if element_type(x).size == 8 else dtypes.I32
    keys = elementwise("key", sorting.key, dtype, x.reshape(rows, size), scalars=[flip])

    def runs(op: Schedule, span: int, source: Tensor, read: Read, *scalars: Size) -> Tensor:
        width = size if kept == size or bound(kept) >= span else -(-bound(size) // span) * kept
        return apply(op, (2, rows, width), dtype, [(source, read)], scalars)

    if device.caps.lanes > 1 and bound(kept) <= sorting.MAX_K and bound(size) > sorting.TILE:
        span = -(-bound(size) // -(-bound(size) // LONGEST_SPAN))
        result = runs(LEAST, span, keys, Read.ROW, span, kept)
    else:
        span = sorting.TILE
        result = runs(RANK, span, keys, Read.STORED, kept)
    while span < bound(size):
        result = runs(MERGE, 2 * span, result, Read.STORED, size, span, kept, min(span, bound(kept)).bit_length())
        span *= 2
    return detached(with_view(result, View.of(shape, rows * kept)).astype(dtypes.I32))


@torch_keywords
def argsort(
    x: Tensor,
    order: Literal["asc", "desc"] | int = "asc",
    *,
    axis: Any = -1,
    descending: bool = False,
    stable: bool = True,
    kind: object = None,
) -> Tensor:
    """(..., K) -> (..., K), i32: the indices that sort each row, "asc" or "desc". Equals stay in order; NaN is last.

    `axis` and `descending` are the array API's, and an axis of None sorts the flattened tensor. Every `kind` is stable.
    """
    check_tensors("argsort", x)
    check_flag("descending", descending)
    if type(order) is int:  # NumPy's second argument
        order, axis = "asc", order
    if not isinstance(order, str) or order not in FLIPS:
        raise ArgumentError(f'argsort: the order is "asc" or "desc", not {order!r}')
    x, axis = (flatten(x), 0) if axis is None else (x, axis)
    _check_rows("argsort", x)
    flip = FLIPS["desc" if descending else order]
    if as_axis(axis, x) == x.ndim - 1:
        return _sorted(x, flip, x.shape[-1])
    return swapaxes(argsort(swapaxes(x, axis, -1), order, descending=descending), axis, -1)


def top_k(x: Tensor, k: int) -> Tensor:
    """(..., K) -> (..., k), i32: the indices of each row's k largest elements. It is `argsort(x, "desc")[..., :k]`."""
    _check_rows("top_k", x)
    check_fixed("top_k", x.shape[-1])
    if not 0 <= (k := whole_number("k", k)) <= x.shape[-1]:
        raise ShapeError(f"top_k cannot take {k} elements from the rows of shape {x.shape}")
    return _sorted(x, FLIPS["desc"], k)


def top_k_mask(
    mask: Tensor,
    top_k: Tensor,
    score: Tensor | None = None,
    blocks: Tensor | None = None,
    extra: Tensor | None = None,
) -> Tensor:
    """(..., K), (..., T) -> (..., K): the cells of `mask` that each row of `top_k` picks, and minus infinity elsewhere.

    The mask's rows are tiled over those of `top_k`, whose axes its own must divide. f16 and bf16 keep their type.
    With `score`, (..., P), a pick p counts only if score[..., p] is above minus infinity.
    With `blocks`, (P, B), a pick p stands for the cells blocks[p]; without, for the cell p.
    `extra`, (..., E), lists more cells to keep. As in ggml, picks and cells that are out of range are padding.
    """
    optional = {"score": score, "blocks": blocks, "extra": extra}
    given = {name: x for name, x in optional.items() if x is not None}
    check_tensors("top_k_mask", mask, top_k, *given.values(), axes=1)
    check_indices("top_k_mask", top_k, *(x for x in (blocks, extra) if x is not None))
    rows = top_k.shape[:-1]
    own = (1,) * (top_k.ndim - mask.ndim) + mask.shape
    if mask.ndim > top_k.ndim or any(a != b and quotient(a, b) is None for a, b in zip(rows, own, strict=False)):
        raise ShapeError(f"top_k_mask: the rows of a mask of shape {mask.shape} do not divide those of {top_k.shape}")
    if any(isinstance(size, Dim) and size != full for size, full in zip(own, rows, strict=False)):
        raise ShapeError(f"top_k_mask: a varying axis of the mask {mask.shape} must be the same in {top_k.shape}")
    for name, x in (("score", score), ("extra", extra)):
        if x is not None and x.shape[:-1] != rows:
            raise ShapeError(f"top_k_mask: {name} of shape {x.shape} does not have the rows of top_k, {top_k.shape}")
    if blocks is not None and (blocks.ndim != 2 or (score is not None and score.shape[-1] != blocks.shape[0])):
        raise ShapeError(f"top_k_mask: blocks must have a row for each pick and its score, not shape {blocks.shape}")
    cells = mask.astype(float_type(mask)).reshape(own)
    result = full_like(mask, -math.inf, (*rows, own[-1])).astype(cells.dtype)
    for picks, scores, members in ((top_k, score, blocks), (extra, None, None)):
        if picks is not None:
            named = {"mask": cells, "score": scores, "picks": picks, "blocks": members}
            sources = {name: x for name, x in named.items() if x is not None}
            op = Schedule("top_k_mask", sparse_mask.keep_cells, (("names", tuple(sources)),), in_place=True, moves=True)
            result = apply(op, result.shape, result.dtype, [(x, Read.STORED) for x in (result, *sources.values())])
    return with_gradient("top_k_mask", result, (mask, None))
