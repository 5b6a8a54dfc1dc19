"""Attention over a paged cache of latents, and the plan for the per-head matmuls before and after it."""

from __future__ import annotations

from collections.abc import Sequence

from ggjit import dtypes
from ggjit.errors import ShapeError
from ggjit.graph import Read, Schedule, Size
from ggjit.graph.dims import bound
from ggjit.kernels.attention import paged, paged_cache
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
from ggjit.ops.paged_attention import NO_WINDOW, Paging

LATENT_WRITE = Schedule("latent_write", paged_cache.write_latents, in_place=True)
PLAN_HEADS = Schedule("plan_heads", panels.plan_heads)
CPU_SPLITS, GPU_SPLITS = 4, 8  # the most, of one token's keys
PARTIAL_BYTES = 1 << 30  # the most for all splits' results


def latent_write(cache: Tensor, latents: Tensor, keys: Tensor, where: Paging) -> Tensor:
    """The (pages, PAGE, rank + rope) cache with (T, rank) latents and (T, rope) keys stored at their tokens' places."""
    _check(cache, latents, keys, axes=2)
    return overwrite(LATENT_WRITE, cont(cache), [(latents, Read.ROW), (keys, Read.ROW)], where.indices(keys.shape[0]))


def latent_attention(absorbed: Tensor, rotated: Tensor, cache: Tensor, where: Paging, scale: float) -> Tensor:
    """(T, H, rank), (T, H, rope) -> (T, H, rank) in f32: for each head, a weighted mean of its sequence's latents.

    A score is `absorbed` times a latent plus `rotated` times its key. A token sees up to and including itself.
    """
    _check(cache, absorbed, rotated, axes=3)
    (tokens, heads, rank), device = absorbed.shape, absorbed._ref.node.device
    one_split = 4 * bound(tokens) * bound(heads) * (rank + TAIL)
    most = min(CPU_SPLITS if device.caps.lanes > 1 else GPU_SPLITS, PARTIAL_BYTES // max(one_split, 1))
    splits = next((count for count in range(most, 1, -1) if device.bindings_for(count * one_split) == 1), 1)
    options = ("heads", paged.Heads(rank, splits, rope=rotated.shape[2])), ("scoring", Scoring())
    attend = Schedule("latent_attention", paged.attend, options)
    inputs = [(x, Read.STORED) for x in (absorbed, rotated, cont(cache))]
    shape = (splits, tokens, heads, rank + TAIL * (splits > 1))
    partial = apply(attend, shape, dtypes.F32, inputs, [real("scale", scale), NO_WINDOW], indices=where.indices(tokens))
    if splits == 1:
        return partial[0]

    def merge(at: Sequence[Value], partial: Operand, positions: Operand, window: Value) -> Value:
        return paged.merge((at[0], at[1] * rank + at[2]), partial, None, [positions], window, rank)

    return index_map(
        "merge", merge, absorbed.shape, dtypes.F32, partial, indices=[where.positions], scalars=[NO_WINDOW]
    )


def head_plan(positions: Tensor, heads: Size) -> Tensor:
    """The plan by which `mul_mat_planned` multiplies each head of (T,) tokens by that head's matrix."""
    pairs = positions.shape[0] * heads
    return apply(PLAN_HEADS, (pairs, panels.PLAN_COLUMNS), dtypes.I32, [], indices=[positions])


def _check(cache: Tensor, first: Tensor, second: Tensor, axes: int) -> None:
    fit = first.ndim == second.ndim == axes and first.shape[:-1] == second.shape[:-1]
    if not fit or cache.shape[1:] != (PAGE, first.shape[-1] + second.shape[-1]) or not cache.size:
        raise ShapeError(f"parts {first.shape} and {second.shape} do not fit a latent cache of shape {cache.shape}")
    check_fixed("latent attention", first.shape[-1], second.shape[-1])
