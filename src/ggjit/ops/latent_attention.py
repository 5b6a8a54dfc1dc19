"""Attention over a paged cache of latents, and the plan for the per-head matmuls before and after it."""

from __future__ import annotations

from collections.abc import Sequence

from ggjit import dtypes
from ggjit.dtypes import DType
from ggjit.errors import ShapeError
from ggjit.graph import Read, Schedule, Size
from ggjit.graph.dims import bound
from ggjit.kernels.attention import paged, paged_cache, quantized_cache
from ggjit.kernels.attention.paged_cache import PAGE
from ggjit.kernels.attention.scoring import Scoring
from ggjit.kernels.attention.template import TAIL
from ggjit.kernels.core.operands import Operand
from ggjit.kernels.matmul import panels
from ggjit.lang import Value
from ggjit.ops.copies import cont
from ggjit.ops.core.checks import check_fixed, real
from ggjit.ops.core.define import apply, index_map, overwrite
from ggjit.ops.core.tensor import Tensor
from ggjit.ops.paged_attention import NO_WINDOW, QUANTIZED, Paging, Picks, coding_of, quantized_layout, rotated

LATENT_WRITE = Schedule("latent_write", paged_cache.write_latents, in_place=True)
PLAN_HEADS = Schedule("plan_heads", panels.plan_heads)
CPU_SPLITS, GPU_SPLITS = 4, 8  # the most, of one token's keys
PARTIAL_BYTES = 1 << 30  # the most for all splits' results


def latent_layout(rank: int, rope: int, cache_type: DType) -> tuple[tuple[int, ...], DType]:
    """The shape of a page, and the type of the tensor of pages, that hold latents in `cache_type`."""
    if cache_type in QUANTIZED.values():
        return quantized_layout(cache_type, rank, rope)
    return (PAGE, rank + rope), cache_type


def latent_write(cache: Tensor, latents: Tensor, keys: Tensor, where: Paging) -> Tensor:
    """The cache with (T, rank) latents and (T, rope) keys stored at their tokens' places."""
    _check(cache, latents, keys, axes=2)
    write = LATENT_WRITE
    if coding := coding_of(cache.shape, cache.dtype):
        write = Schedule("latent_write", quantized_cache.write_latents, (("coding", coding),), in_place=True)
    return overwrite(write, cont(cache), [(latents, Read.ROW), (keys, Read.ROW)], where.indices(keys.shape[0]))


def latent_attention(
    absorbed: Tensor, roped: Tensor, cache: Tensor, where: Paging, scale: float, picks: Picks | None = None
) -> Tensor:
    """(T, H, rank), (T, H, rope) -> (T, H, rank) in f32: for each head, a weighted mean of its sequence's latents.

    A score is `absorbed` times a latent plus `roped` times its key. A token sees up to and including itself,
    or only its `picks`.
    """
    _check(cache, absorbed, roped, axes=3)
    coding, rank, splits = coding_of(cache.shape, cache.dtype), absorbed.shape[2], splits_for(absorbed)
    heads = paged.Heads(rank, splits, rope=roped.shape[2], coding=coding, picked=int(bool(picks)), final=splits == 1)
    partial = partial_results([rotated(x, coding) for x in (absorbed, roped)], cache, where, scale, heads, picks)
    if heads.final:
        return rotated(partial[0], coding)

    def merge(at: Sequence[Value], partial: Operand, last: Operand, window: Value) -> Value:
        return paged.merge((at[0], at[1] * rank + at[2]), [(partial, [last])], None, window, rank)

    last = picks.last if picks else where.positions
    merged = index_map("merge", merge, absorbed.shape, dtypes.F32, partial, indices=[last], scalars=[NO_WINDOW])
    return rotated(merged, coding)


def splits_for(q: Tensor) -> int:
    """The most splits of a token's keys whose results there is room for."""
    (tokens, heads, rank), device = q.shape, q._ref.node.device
    one_split = 4 * bound(tokens) * bound(heads) * (rank + TAIL)
    most = min(CPU_SPLITS if device.caps.lanes > 1 else GPU_SPLITS, PARTIAL_BYTES // max(one_split, 1))
    return next((count for count in range(most, 1, -1) if device.bindings_for(count * one_split) == 1), 1)


def partial_results(
    queries: Sequence[Tensor], cache: Tensor, where: Paging, scale: float, heads: paged.Heads, picks: Picks | None
) -> Tensor:
    """(splits, T, H, rank + TAIL), for `paged.merge`. A final result has no tail."""
    tokens, count, rank = queries[0].shape
    attend = Schedule("latent_attention", paged.attend, (("heads", heads), ("scoring", Scoring())))
    inputs = [(x, Read.STORED) for x in (*queries, cont(cache))]
    indices = *where.indices(tokens), *(picks.indices(tokens) if picks else ())
    shape = heads.splits, tokens, count, rank + TAIL * (not heads.final)
    return apply(attend, shape, dtypes.F32, inputs, [real("scale", scale), NO_WINDOW], indices=indices)


def head_plan(positions: Tensor, heads: Size) -> Tensor:
    """The plan by which `mul_mat_planned` multiplies each head of (T,) tokens by that head's matrix."""
    pairs = positions.shape[0] * heads
    return apply(PLAN_HEADS, (pairs, panels.PLAN_COLUMNS), dtypes.I32, [], indices=[positions])


def _check(cache: Tensor, first: Tensor, second: Tensor, axes: int) -> None:
    check_fixed("latent attention", first.shape[-1], second.shape[-1])
    page, _ = latent_layout(first.shape[-1], second.shape[-1], QUANTIZED.get(cache.dtype, cache.dtype))
    fit = first.ndim == second.ndim == axes and first.shape[:-1] == second.shape[:-1]
    if not fit or cache.shape[1:] != page or not cache.size:
        raise ShapeError(f"parts {first.shape} and {second.shape} do not fit a latent cache of shape {cache.shape}")
