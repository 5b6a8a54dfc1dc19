"""The indexer of DeepSeek's sparse attention."""

from __future__ import annotations

import math

from ggjit import dtypes
from ggjit.errors import ShapeError, UnsupportedError
from ggjit.graph import Read, Schedule
from ggjit.graph.dims import multiple, quotient
from ggjit.kernels.attention.indexer import MAX_SIZE, score
from ggjit.ops.core.checks import check_fixed, check_tensors
from ggjit.ops.core.define import apply
from ggjit.ops.core.tensor import Tensor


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
    caps = q._ref.node.device.caps
    group = math.gcd(multiple(heads), caps.registers // 4 if caps.lanes > 1 else 8)
    op = Schedule("lightning_indexer", score, (("size", size), ("group", group)))
    inputs = [(x, Read.STORED) for x in (q, k[:, :, 0], weights[:, 0], mask[:, 0])]
    return apply(op, (sequences, tokens, keys), dtypes.F32, inputs)[:, None]
