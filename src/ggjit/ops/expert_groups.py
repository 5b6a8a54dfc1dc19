"""Routing that keeps each token within a few groups of experts."""

from __future__ import annotations

from collections.abc import Sequence

from ggjit import dtypes, lang
from ggjit.kernels.core.operands import LOWEST, Column, Operand
from ggjit.lang import F32, I32, Value
from ggjit.ops.core.define import index_map
from ggjit.ops.core.tensor import Tensor


def within_best_groups(scores: Tensor, groups: int, kept: int, best_two: bool) -> Tensor:
    """(T, E) in f32, with the lowest number in place of all but `kept` of each token's equal runs of scores.

    A group's merit is its highest score, or the sum of its best two. Of equals, the earlier is kept.
    """
    grouped = scores.reshape(scores.shape[0], groups, scores.shape[1] // groups)

    def merit(at: Sequence[Value], scores: Operand) -> Value:
        first, second = (lang.Var(lang.const(LOWEST, F32.vector(at[1].lanes))) for _ in range(2))
        with lang.loop(scores.shape[2]) as member:
            score = scores[*at, member]
            second.value = lang.maximum(lang.minimum(score, first.value), second.value)
            first.value = lang.maximum(score, first.value)
        return first.value + second.value if best_two else first.value

    def masked(at: Sequence[Value], scores: Operand, merits: Operand) -> Column:
        own, ahead = merits[at], lang.Var(lang.const(0, I32))
        with lang.loop(groups) as other:
            its = merits[at[0], other]
            ahead.value += lang.select((its > own) | (its.eq(own) & (other < at[1])), lang.const(1, I32), 0)
        chosen, row = ahead.value < kept, scores.row(at)
        return lambda member: lang.select(chosen, row.f32(member), LOWEST)

    merits = index_map("merit", merit, grouped.shape[:2], dtypes.F32, grouped)
    return index_map("masked", masked, grouped.shape, dtypes.F32, grouped, merits, by_row=True).reshape(scores.shape)
