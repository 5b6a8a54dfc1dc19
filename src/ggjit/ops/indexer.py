"""The indexer of DeepSeek's sparse attention."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ggjit import dtypes
from ggjit.errors import ShapeError, UnsupportedError
from ggjit.graph import Read, Schedule, Size
from ggjit.graph.dims import bound, multiple, quotient
from ggjit.kernels.attention.indexer import MAX_SIZE, pick, score, score_pages, write
from ggjit.kernels.attention.paged_cache import PAGE
from ggjit.ops.copies import cont
from ggjit.ops.core.checks import check_fixed, check_tensors
from ggjit.ops.core.define import apply, empty, overwrite
from ggjit.ops.core.tensor import Tensor
from ggjit.ops.paged_attention import Paging

SCORES = 1 << 25  # that are kept at once: 128 MiB. If a batch has more, its tokens take turns.


def lightning_indexer(q: Tensor, k: Tensor, weights: Tensor, mask: Tensor) -> Tensor:
    """q (B, T, H, D), k (B, N, 1, D), weights (B, 1, T, H), mask (Bm, 1, T, N) -> f32 (B, 1, T, N):
    result[b, 0, t, n] = Σ_h weights[b, 0, t, h] * relu(q[b, t, h] @ k[b, n, 0]) + mask[b % Bm, 0, t, n].

    Keys in a block format are decoded; the queries are not rounded.
    """
    check_tensors("lightning_indexer", q, k, weights, mask, axes=4)
    (sequences, tokens, heads, size), keys = q.shape[-4:], k.shape[1]
    if (
        q.ndim != 4
        or k.shape != (sequences, keys, 1, size)
        or weights.shape != (sequences, 1, tokens, heads)
        or mask.shape[1:] != (1, tokens, keys)
        or (sequences != 0 and quotient(sequences, mask.shape[0]) is None)
    ):
        raise ShapeError(
            "lightning_indexer takes q (B, T, H, D), k (B, N, 1, D), weights (B, 1, T, H) and mask (Bm, 1, T, N), "
            f"where Bm divides B, not shapes {q.shape}, {k.shape}, {weights.shape} and {mask.shape}"
        )
    check_fixed("lightning_indexer", size)
    if not 0 < size <= MAX_SIZE:
        raise UnsupportedError(f"lightning_indexer takes heads of 1 to {MAX_SIZE} elements, not {size}")
    op = Schedule("lightning_indexer", score, (("size", size), ("group", _group(q))))
    inputs = [(x, Read.STORED) for x in (q, k[:, :, 0], weights[:, 0], mask[:, 0])]
    return apply(op, (sequences, tokens, keys), dtypes.F32, inputs)[:, None]


def _group(q: Tensor) -> int:
    """Heads that are scored together."""
    caps = q._ref.node.device.caps
    return math.gcd(multiple(q.shape[-2]), caps.registers // 4 if caps.lanes > 1 else 8)


def _ratio(cache: Tensor, size: Size) -> int:
    """The tokens that each key stands for."""
    check_fixed("the indexer", *cache.shape[1:])
    if cache.ndim != 3 or cache.shape[1] != size or not cache.size or PAGE % cache.shape[2]:
        raise ShapeError(f"an indexer's cache for keys of size {size} cannot have the shape {cache.shape}")
    return int(PAGE // cache.shape[2])


def indexer_write(cache: Tensor, keys: Tensor, where: Paging) -> Tensor:
    """The (pages, D, PAGE / ratio) cache with (T, D) keys stored. Of every `ratio` positions only the last is kept."""
    op = Schedule("indexer_write", write, (("ratio", _ratio(cache, keys.shape[-1])),), in_place=True)
    return overwrite(op, cont(cache), [(keys, Read.ROW)], where.indices(keys.shape[0]))


def indexer_top_k(q: Tensor, weights: Tensor, cache: Tensor, where: Paging, k: int, context: int) -> Tensor:
    """(T, H, D), (T, H) -> i32 (T, k): the numbers of each token's best keys by `lightning_indexer`'s score, ascending.

    A token sees the first (position + 1) // ratio keys of its sequence. If those are at most k its row is 0, 1, 2 and
    so on, and if any scores NaN its row is all -1. No sequence is longer than `context`.
    """
    (tokens, heads, size), device = q.shape, q._ref.node.device
    if weights.shape != (tokens, heads):
        raise ShapeError(f"the indexer's weights {weights.shape} do not fit its queries {q.shape}")
    ratio, pages, indices = _ratio(cache, size), -(-context // PAGE), where.indices(tokens)
    longest = pages * PAGE // ratio
    at_once = max(min(SCORES // longest, bound(tokens)), 1)
    options = ("size", size), ("group", _group(q)), ("ratio", ratio), ("top_k", k)
    scoring = Schedule("indexer_scores", score_pages, options, in_place=True)
    picking = Schedule("indexer_top_k", pick, (("ratio", ratio),), in_place=True)
    scores, picks = empty(device, dtypes.I32, (at_once * longest,)), empty(device, dtypes.I32, (tokens, k))

    def update(op: Schedule, number: int, *tensors: Tensor, indices: Sequence[Tensor]) -> Tensor:
        inputs = [(x, Read.STORED) for x in tensors]
        return apply(op, tensors[0].shape, dtypes.I32, inputs, [number, pages], indices=indices)

    for number in range(-(-bound(tokens) // at_once)):
        scores = update(scoring, number, scores, q, weights, cont(cache), indices=indices)
        picks = update(picking, number, picks, scores, indices=indices[::2])
    return picks
