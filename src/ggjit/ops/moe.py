"""The small ops around a mixture of experts' matmuls: choosing experts, and summing their results."""

from __future__ import annotations

from collections.abc import Sequence

from ggjit import dtypes, lang
from ggjit.kernels.core.operands import LOWEST, Column, Operand, checked
from ggjit.lang import F32, I32, Value
from ggjit.ops.core.define import index_map, with_gradient
from ggjit.ops.core.tensor import Tensor
from ggjit.ops.reductions import sum_rows


def gather_scores(scores: Tensor, ids: Tensor) -> Tensor:
    """(T, E), (T, U) -> (T, U) in f32: each token's own scores at its ids."""

    def element(at: Sequence[Value], scores: Operand, ids: Operand) -> Value:
        return scores[at[0], checked(ids[at], scores.shape[1])].cast(F32)

    def scattered(at: Sequence[Value], g: Operand, ids: Operand) -> Value:
        total = lang.Var(lang.const(0.0, F32.vector(at[1].lanes)))
        with lang.loop(ids.shape[1]) as slot:
            total.value += lang.select(lang.index(ids[at[0], slot]).eq(at[1]), g[at[0], slot], 0.0)
        return total.value

    def backwards(g: Tensor) -> Tensor:
        return index_map("gather_scores_back", scattered, scores.shape, dtypes.F32, g, indices=[ids])

    result = index_map("gather_scores", element, ids.shape, dtypes.F32, scores, indices=[ids])
    return with_gradient("gather_scores", result, (scores, backwards), (ids, None))


def weighted_sum(results: Tensor, weights: Tensor) -> Tensor:
    """(T, U, C), (T, U) -> (T, C) in f32: the sum of each token's results, each times its weight."""

    def row(at: Sequence[Value], results: Operand, weights: Operand) -> Column:
        def element(j: Value) -> Value:
            total = lang.Var(lang.const(0.0, F32.vector(j.lanes)))
            with lang.loop(results.shape[1]) as slot:
                total.value = lang.fma(results.row([*at, slot]).f32(j), weights.row(at).f32(slot), total.value)
            return total.value

        return element

    shape = results.shape[0], results.shape[2]
    return with_gradient(
        "weighted_sum",
        index_map("weighted_sum", row, shape, dtypes.F32, results, weights, by_row=True),
        (results, lambda g: g[:, None] * weights[..., None]),
        (weights, lambda g: sum_rows(results * g[:, None])[..., 0]),
    )


def skip_missing_experts(ids: Tensor, experts: int) -> Tensor:
    """The ids, with -1 for any that is past the last expert."""

    def element(at: Sequence[Value], ids: Operand) -> Value:
        return lang.select(ids[at] < experts, ids[at], -1)

    return index_map("skip_missing_experts", element, ids.shape, dtypes.I32, ids)


def within_best_groups(scores: Tensor, groups: int, kept: int, best_two: bool) -> Tensor:
    """(T, E) -> (T, E) in f32: group-limited routing. Scores outside a token's best `kept` groups become `LOWEST`.

    A group is ranked by its highest score, or by the sum of its best two. The earlier group wins a tie.
    """
    grouped = scores.reshape(scores.shape[0], groups, scores.shape[1] // groups)

    def group_score(at: Sequence[Value], scores: Operand) -> Value:
        first, second = (lang.Var(lang.const(LOWEST, F32.vector(at[1].lanes))) for _ in range(2))
        with lang.loop(scores.shape[2]) as member:
            score = scores[*at, member]
            second.value = lang.maximum(lang.minimum(score, first.value), second.value)
            first.value = lang.maximum(score, first.value)
        return first.value + second.value if best_two else first.value

    def masked(at: Sequence[Value], scores: Operand, group_scores: Operand) -> Column:
        own, ahead = group_scores[at], lang.Var(lang.const(0, I32))
        with lang.loop(groups) as other:
            its = group_scores[at[0], other]
            ahead.value += lang.select((its > own) | (its.eq(own) & (other < at[1])), lang.const(1, I32), 0)
        chosen, row = ahead.value < kept, scores.row(at)
        return lambda member: lang.select(chosen, row.f32(member), LOWEST)

    group_scores = index_map("group_score", group_score, grouped.shape[:2], dtypes.F32, grouped)
    result = index_map("within_best_groups", masked, grouped.shape, dtypes.F32, grouped, group_scores, by_row=True)
    return result.reshape(scores.shape)
