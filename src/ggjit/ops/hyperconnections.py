"""DeepSeek V4's hyper-connections, which widen the residual to S streams. T counts tokens, and all results are f32."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from ggjit import dtypes, lang
from ggjit.errors import ArgumentError, ShapeError, UnsupportedError
from ggjit.graph import Read, Schedule
from ggjit.kernels.core.grid import per_thread
from ggjit.kernels.core.operands import Operand, View, scalar
from ggjit.kernels.core.sources import Source
from ggjit.lang import F32, Value
from ggjit.ops.core.checks import check_fixed, check_tensors, real, whole_number
from ggjit.ops.core.define import apply, index_map
from ggjit.ops.core.tensor import Tensor

MAX_STREAMS = 8  # in dsv4_hc_comb, whose matrix is kept in registers
MAX_ROUNDS = 1 << 16  # models use 20, and Ctrl-C waits for them all


def _mixed(x: Operand, token: Value, column: Value, weight: Callable[[Value], Value], first: Value) -> Value:
    """`first`, plus the weighted sum of a token's streams."""
    total = lang.Var(lang.splat(first, column.lanes))
    with lang.loop(x.shape[1]) as stream:
        total.value = lang.fma(x[token, stream, column].cast(F32), weight(stream), total.value)
    return total.value


def dsv4_hc_pre(x: Tensor, weights: Tensor, scale: float = 1.0, gated: bool = False) -> Tensor:
    """(T, S, E), (T, S) -> (T, E): result[t, e] = scale * Σ_s x[t, s, e] * weights[t, s].

    With `gated`, which is ggml's `dsv4_hc_pre_gated`, weights are (T, S, E) and pass through a sigmoid.
    """
    check_tensors("dsv4_hc_pre", x, weights)
    gated = bool(whole_number("gated", gated))
    if x.ndim != 3 or weights.shape != (x.shape if gated else x.shape[:2]):
        wanted = "(T, S, E)" if gated else "(T, S)"
        raise ShapeError(f"dsv4_hc_pre takes shapes (T, S, E) and {wanted}, not {x.shape} and {weights.shape}")

    def body(at: Sequence[Value], x: Operand, weights: Operand, scale: Value) -> Value:
        token, column = at

        def weight(stream: Value) -> Value:
            return lang.sigmoid(weights[token, stream, column].cast(F32)) if gated else weights[token, stream].cast(F32)

        return _mixed(x, token, column, weight, lang.const(0, F32)) * scale

    return index_map("dsv4_hc_pre", body, x.shape[::2], dtypes.F32, x, weights, scalars=[real("scale", scale)])


def dsv4_hc_post(x: Tensor, residual: Tensor, post: Tensor, comb: Tensor | None = None) -> Tensor:
    """(T, E), (T, S, E), (T, S), (T, S, S) -> (T, S, E):
    result[t, d, e] = x[t, e] * post[t, d] + Σ_s residual[t, s, e] * comb[t, s, d]. With no `comb` it is the identity.
    """
    operands = [x, residual, post, *([] if comb is None else [comb])]
    check_tensors("dsv4_hc_post", *operands)
    shape, shapes = residual.shape, [each.shape for each in operands]
    if len(shape) != 3 or shapes != [shape[::2], shape, shape[:2], (*shape[:2], shape[1])][: len(shapes)]:
        raise ShapeError(f"dsv4_hc_post takes shapes (T, E), (T, S, E), (T, S) and (T, S, S), not {shapes}")

    def body(at: Sequence[Value], x: Operand, residual: Operand, post: Operand, *comb: Operand) -> Value:
        token, stream, column = at
        own = x[token, column].cast(F32) * post[token, stream].cast(F32)
        if not comb:
            return own + residual[at].cast(F32)
        return _mixed(residual, token, column, lambda source: comb[0][token, source, stream].cast(F32), own)

    return index_map("dsv4_hc_post", body, shape, dtypes.F32, *operands)


def _sinkhorn(output: Source, mixes: Source, scale: Source, base: Source, *numbers: Any, streams: int) -> None:
    """Tokens are a CPU's lanes and a GPU's threads. Spare lanes repeat the last token."""
    target, lanes, (eps, rounds) = View(output, writable=True), lang.capabilities().lanes, map(scalar, numbers)
    with per_thread((lang.ceil_div(target.shape[0], lanes),)) as (part,):
        token = lang.minimum(lang.ramp(part * lanes, lanes), target.shape[0] - 1)
        factor, rows = Operand(scale)[2].cast(F32), []
        for first in range(2 * streams, (2 + streams) * streams, streams):
            places = range(first, first + streams)
            logits = [lang.fma(Operand(mixes)[token, n].cast(F32), factor, Operand(base)[n].cast(F32)) for n in places]
            peak = functools.reduce(lang.maximum, logits)
            weights = [lang.exp(logit - peak) for logit in logits]
            inverse = 1.0 / functools.reduce(operator.add, weights)
            rows.append([lang.Var(lang.splat(lang.fma(weight, inverse, eps), lanes)) for weight in weights])

        def normalize(lines: Sequence[Sequence[lang.Var]]) -> None:
            for line in lines:
                inverse = 1.0 / sum((each.value for each in line), eps)
                for each in line:
                    each.value *= inverse

        columns = list(zip(*rows, strict=True))
        normalize(columns)
        with lang.loop(1, rounds):
            normalize(rows)
            normalize(columns)
        for source, row in enumerate(rows):
            for stream, each in enumerate(row):
                target[token, source, stream] = each.value


def dsv4_hc_comb(mixes: Tensor, scale: Tensor, base: Tensor, eps: float = 1e-6, n_iter: int = 20) -> Tensor:
    """(T, (2 + S) * S), (3,), ((2 + S) * S,) -> (T, S, S): the nearly doubly stochastic `comb` for `dsv4_hc_post`.

    It starts as eps + the softmax over d of (mixes * scale[2] + base)[t, (2 + s) * S + d]. It is then divided by eps +
    its sums over s; and `n_iter` - 1 more times by eps + its sums over d, and again by eps + those over s.
    """
    check_tensors("dsv4_hc_comb", mixes, scale, base, axes=1)
    check_fixed("dsv4_hc_comb", mixes.shape[-1], scale.shape[0])
    streams = math.isqrt(mixes.shape[-1] + 1) - 1
    if not (
        streams and mixes.shape[1:] == base.shape == ((2 + streams) * streams,) and scale.ndim == 1 and len(scale) >= 3
    ):
        raise ShapeError(
            "dsv4_hc_comb takes shapes (T, (2 + S) * S), (3,) and ((2 + S) * S,), "
            f"not {mixes.shape}, {scale.shape} and {base.shape}"
        )
    if streams > MAX_STREAMS:
        raise UnsupportedError(f"dsv4_hc_comb takes up to {MAX_STREAMS} streams, not {streams}")
    if not 0 < (rounds := whole_number("n_iter", n_iter)) <= MAX_ROUNDS:
        raise ArgumentError(f"dsv4_hc_comb takes a positive n_iter up to {MAX_ROUNDS}, not {rounds}")
    op = Schedule("dsv4_hc_comb", _sinkhorn, (("streams", streams),))
    inputs = [(x, Read.STORED) for x in (mixes, scale, base)]
    return apply(op, (mixes.shape[0], streams, streams), dtypes.F32, inputs, [real("eps", eps), rounds])
