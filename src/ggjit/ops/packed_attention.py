"""Attention for training: over whole sequences that are packed end to end, with no cache, and with a gradient."""

from __future__ import annotations

from collections.abc import Sequence

from ggjit import dtypes, lang
from ggjit.errors import UnsupportedError
from ggjit.graph import Read, Schedule
from ggjit.kernels.attention.scoring import Scoring, SoftCap
from ggjit.kernels.attention.training import FIRST, POSITION, Kernels
from ggjit.kernels.core.operands import Column, Operand, Row
from ggjit.lang import I32, Value
from ggjit.ops.copies import repeat_back
from ggjit.ops.core.define import apply, index_map, row_map, with_gradient
from ggjit.ops.core.tensor import Tensor
from ggjit.ops.paged_attention import NO_WINDOW
from ggjit.ops.ragged_batch import Spans, last_positions


def packed_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    positions: Tensor,
    where: Spans,
    scale: float,
    window: int = 0,
    sinks: Tensor | None = None,
    scoring: Scoring = Scoring(),  # noqa: B008 - it is frozen
) -> Tensor:
    """(T, H, DK), (T, HK, DK), (T, HK, DV) -> (T, H, DV) in f32. The options are as for `paged_attention`."""
    if not all(isinstance(each, SoftCap) for each in scoring.score_mods):
        raise UnsupportedError("of the changes to attention's scores, only a soft cap has a gradient")
    (tokens, heads, key_size), (_, kv_heads, value_size), reach = q.shape, v.shape, (window or NO_WINDOW) - 1
    lasts, kernels = last_positions(positions, where, reach), Kernels(key_size, value_size, scoring)
    spans = index_map("spans", _span, (tokens, 3, 1), dtypes.I32, indices=[positions, lasts], scalars=[reach])[..., 0]

    def run(op: Schedule, width: int, *xs: Tensor) -> Tensor:
        inputs = [(x, Read.STORED) for x in (q, k, v, *xs)]
        return apply(op, (tokens, heads, width), dtypes.F32, inputs, [float(scale)], indices=[spans])

    both = run(Schedule("attention", kernels.forward), value_size + 1, *([] if sinks is None else [sinks]))

    def backwards(g: Tensor, of_keys: bool) -> Tensor:
        stats = row_map("attention_stats", _stats, (tokens, heads, 2), dtypes.F32, g, both, reduces=True)
        op = Schedule("attention_back", kernels.backward, (("of_keys", of_keys),))
        return run(op, key_size + value_size * of_keys, g, stats)

    def of_keys(g: Tensor) -> Tensor:  # the two calls give equal nodes, which are merged
        by_head = backwards(g, True).reshape(tokens, kv_heads, heads // kv_heads, -1)
        return repeat_back(by_head, (tokens, kv_heads, 1, key_size + value_size))[:, :, 0]

    return with_gradient(
        "attention",
        both[..., :value_size],
        (q, lambda g: backwards(g, False)),
        (k, lambda g: of_keys(g)[..., :key_size]),
        (v, lambda g: of_keys(g)[..., key_size:]),
    )


def _span(at: Sequence[Value], positions: Operand, lasts: Operand, reach: Value) -> Value:
    token, position = at[0].cast(I32), positions[at[0]]
    first, last = token - lang.minimum(position, reach.cast(I32)), token + lasts[at[0]] - position
    return lang.select(at[1].eq(POSITION), position, lang.select(at[1].eq(FIRST), first, last))


def _stats(g: Row, both: Row) -> Column:
    log, mean = both.f32(g.size), g.sum(lambda j: g.f32(j) * both.f32(j))
    return lambda j: lang.select(j.eq(0), log, mean)
