"""The small ops around the matmuls of ZAYA1's convolutional attention."""

from __future__ import annotations

from collections.abc import Sequence

from ggjit import dtypes, lang
from ggjit.kernels.core.operands import Column, Operand
from ggjit.lang import F32, Value
from ggjit.ops.core.define import index_map
from ggjit.ops.core.tensor import Tensor


def add_qk_mean(convolved: Tensor, q: Tensor, k: Tensor) -> Tensor:
    """(T, H + K, D), (T, H, D), (T, K, D) -> (T, H + K, D) in f32.

    To each head of `convolved` is added the mean of a key head and a query head: a query's own, or for a key the mean
    of those that share it.
    """
    heads, kv_heads = q.shape[1], k.shape[1]
    assert isinstance(heads, int)
    assert isinstance(kv_heads, int)
    group = heads // kv_heads

    def row(at: Sequence[Value], convolved: Operand, q: Operand, k: Operand) -> Column:
        token, head = at
        is_query = head < heads
        shared = lang.select(is_query, head // group, head - heads)
        first, count = lang.select(is_query, head, shared * group), lang.select(is_query, lang.index(1), group)

        def element(j: Value) -> Value:
            total = lang.Var(lang.const(0.0, F32.vector(j.lanes)))
            with lang.loop(count) as member:
                total.value = total.value + q.row([token, first + member]).f32(j)
            return convolved.row(at).f32(j) + (total.value / count.cast(F32) + k.row([token, shared]).f32(j)) * 0.5

        return element

    return index_map("add_qk_mean", row, convolved.shape, dtypes.F32, convolved, q, k, by_row=True)


def half_delayed(pairs: Tensor) -> Tensor:
    """(T, 2, 2, C) -> (T, 2, C) in f32: the first half of a token's row, and the second of the row before."""

    def row(at: Sequence[Value], pairs: Operand) -> Column:
        token, half = at
        return pairs.row([token, 1 - half, half]).f32

    return index_map("half_delayed", row, (pairs.shape[0], *pairs.shape[2:]), dtypes.F32, pairs, by_row=True)
