"""`flash_attn_ext`, which is attention over plain tensors, and its gradient."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ggjit import dtypes, lang
from ggjit.dtypes import Scalar
from ggjit.errors import ArgumentError, ShapeError, UnsupportedError
from ggjit.graph import Dim, Read, Schedule, Shape
from ggjit.graph.dims import bound, product, quotient
from ggjit.kernels.attention import cpu, flash
from ggjit.kernels.attention.paged import heads_per_task
from ggjit.kernels.attention.scoring import alibi_power
from ggjit.kernels.attention.template import TAIL
from ggjit.kernels.core.grid import count
from ggjit.kernels.core.operands import LOWEST, Column, Operand
from ggjit.lang import F32, Value
from ggjit.ops.core.checks import check_fixed, check_indices, check_tensors, real, whole_number
from ggjit.ops.core.define import apply, broadcast_to, elementwise, index_map, sum_to_shape, with_gradient
from ggjit.ops.core.tensor import Tensor
from ggjit.ops.matmul import mul_mat, sum_over_groups
from ggjit.ops.reductions import sum_rows
from ggjit.ops.views import transpose

MAX_HEAD_SIZE = 8192  # of a key or a value: a thread holds several


def flash_attn_ext(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    scale: float | None = None,
    max_bias: float = 0.0,
    logit_softcap: float = 0.0,
    sinks: Tensor | None = None,
    kv_rows: Tensor | None = None,
) -> Tensor:
    """(..., H, T, DK), (..., HK, S, DK), (..., HV, S, DV) -> (..., T, H, DV) in f32: softmax(q kᵀ * scale + mask) v.

    The scores are never stored. `scale` is 1 / sqrt(DK) by default. The heads and batch axes of `k` and `v` divide
    those of `q`, and each serves a run of adjacent ones.

    `mask` is (..., HM, T, S), and may have one row, or spare ones. Its other axes divide those of `q`, and are tiled:
    head h takes h % HM. Minus infinity, or f32's lowest number, hides a key, whatever `k` and `v` hold there. A query
    that sees no key gives zeros.

    With a positive `max_bias`, head h's mask is multiplied by ALiBi's slope, as in `soft_max`. With a `logit_softcap`
    c, a scaled product s becomes c * tanh(s / c) before the mask is added. `sinks`, (H,), gives each head one more
    score, which has a value of zero.

    With `kv_rows`, integers of shape (..., S), key s is row kv_rows[..., s] of `k` and `v`, which may then have any
    number of rows. A negative one is hidden. There is no gradient then.
    """
    check_tensors("flash_attn_ext", q, k, v, axes=3)
    check_fixed("flash_attn_ext", *(x.shape[axis] for x in (q, k, v) for axis in (-3, -1)))
    if q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2] or not (_divides(k, q) and _divides(v, q)):
        raise ShapeError(f"flash_attn_ext: keys {k.shape} and values {v.shape} do not fit queries {q.shape}")
    if (size := max(bound(x.shape[-1]) for x in (k, v))) > MAX_HEAD_SIZE:
        raise UnsupportedError(f"flash_attn_ext takes heads of up to {MAX_HEAD_SIZE} elements, not {size}")
    if kv_rows is not None:
        check_indices("flash_attn_ext", kv_rows)
        if not kv_rows.ndim or kv_rows.shape[:-1] not in ((), q.shape[:-3]):
            raise ShapeError(f"flash_attn_ext: kv_rows {kv_rows.shape} is not a list for each batch of {q.shape}")
    if sinks is not None:
        check_tensors("flash_attn_ext", sinks)
        if sinks.shape != q.shape[-3:-2]:
            raise ShapeError(f"flash_attn_ext: sinks {sinks.shape} is not a score for each head of {q.shape}")
    max_bias = max(real("max_bias", max_bias), 0.0)
    if max_bias > 0 and mask is None:
        raise ArgumentError("flash_attn_ext: max_bias scales a mask, and there is none")
    queries, keys, values = (_with_axes(x, max(q.ndim, 4)) for x in (q, k, v))
    rows = None if kv_rows is None else broadcast_to(kv_rows, (*queries.shape[:-3], kv_rows.shape[-1]))
    fitted = None if mask is None else _fit_mask(mask, queries, k.shape[-2:-1] if rows is None else rows.shape[-1:])
    scale = max(bound(q.shape[-1]), 1) ** -0.5 if scale is None else real("scale", scale)
    call = _Call(queries, keys, values, fitted, sinks, rows, scale, max_bias, real("logit_softcap", logit_softcap))
    result = call.merged(v.shape[-1], lambda merged: merged.result)
    result = result.reshape(*q.shape[:-3], *result.shape[-3:])
    rules = [
        (q, lambda g: call.by_query(g).reshape(q.shape)),
        (k, lambda g: sum_over_groups(call.by_key(g), k.shape)),
        (v, lambda g: sum_over_groups(call.by_value(g), v.shape)),
        (sinks, call.by_sink),
        (mask, None),
        (kv_rows, None),
    ]
    operands = ((x, rule if kv_rows is None else None) for x, rule in rules if x is not None)
    return with_gradient("flash_attn_ext", result, *operands)


def _with_axes(x: Tensor, axes: int) -> Tensor:
    return x[(None,) * (axes - x.ndim)]


def _divides(x: Tensor, q: Tensor) -> bool:
    """Whether the heads and batch axes of `x` divide those of `q`."""
    pairs = zip(x.shape[-3::-1], q.shape[-3::-1], strict=False)
    return x.ndim <= q.ndim and all(own == full or quotient(full, own) is not None for own, full in pairs)


def _fit_mask(mask: Tensor, q: Tensor, keys: Shape) -> Tensor:
    """The mask with as many axes as `q`, and a row for each token."""
    check_tensors("flash_attn_ext", mask)
    given, tokens = mask.shape, q.shape[-2]
    mask = _with_axes(mask if isinstance(mask.dtype, Scalar) else mask.astype(dtypes.F32), q.ndim)
    rows = mask.shape[-2]
    if rows != tokens and rows == 1:
        mask = broadcast_to(mask, (*mask.shape[:-2], tokens, mask.shape[-1]))
    elif isinstance(rows, int) and isinstance(tokens, int):
        mask = mask[..., :tokens, :]
    if mask.shape[-2:] != (tokens, *keys) or not _divides(mask, q):
        raise ShapeError(f"flash_attn_ext: a mask of shape {given} does not fit scores {(*q.shape[:-1], *keys)}")
    return mask


@dataclass(frozen=True)
class _Call:
    """Checked arguments. `q`, `k`, `v` and `mask` have as many axes, and at least four."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None
    sinks: Tensor | None
    rows: Tensor | None
    scale: float
    max_bias: float
    softcap: float

    @property
    def power(self) -> int:
        return alibi_power(bound(self.q.shape[-3]))

    @property
    def inner_scale(self) -> float:
        """What a product is multiplied by, before any tanh."""
        return self.scale / (self.softcap or 1.0)

    def _partial(self) -> tuple[Tensor, int]:
        """The attention kernel's result for each split of the keys, and the most splits that a query has."""
        q, k, v, mask = self.q, self.k, self.v, self.mask
        heads, key_size, value_size = (whole_number("a size", n) for n in (q.shape[-3], k.shape[-1], v.shape[-1]))
        group = math.gcd(*(heads // max(bound(x.shape[-3]), 1) for x in (k, v))) or 1
        team = q.shape[-2] * group
        many = None if isinstance(team, Dim) else team >= cpu.MANY
        together = 1 if many or (mask is not None and mask.shape[-3] != 1) else heads_per_task(group)
        splits, busy = flash.split_limits(q._ref.node.device.caps)
        settings = flash.Settings(key_size, value_size, together, many, splits, mask is not None, self.rows is not None)
        queries = product(q.shape[:-1])
        shape = (queries + min(bound(queries) * (splits - 1), busy), value_size + TAIL)
        inputs = [(x, Read.STORED) for x in (q, k, v, mask) if x is not None]
        scalars = (self.inner_scale, self.max_bias, self.softcap, group, self.power)
        attend = Schedule("flash_attn_ext", flash.attend, (("settings", settings),))
        return apply(attend, shape, dtypes.F32, inputs, scalars, indices=_present(self.rows)), splits

    def merged(self, width: int | Dim, pick: Callable[[flash.Merged], Column]) -> Tensor:
        """(..., T, H, width), with a row that `pick` takes from each query's merged result."""
        (partial, most), (*batch, heads, tokens, _) = self._partial(), self.q.shape
        has_sinks = self.sinks is not None

        def body(at: Sequence[Value], partial: Operand, *rest: Any) -> Column:
            (row, head), (rows, heads, keys) = at, rest[-3:]
            queries = count((rows, heads))
            sink = rest[0][head].cast(F32) if has_sinks else lang.const(LOWEST, F32)
            splits = flash.splits_used(partial.shape[0], queries, keys, most)
            return pick(flash.merge(partial, row * heads + head, queries, splits, sink, most))

        rows, keys = product((*batch, tokens)), self.k.shape[-2] if self.rows is None else self.rows.shape[-1]
        operands, scalars = (partial, *_present(self.sinks)), (rows, heads, keys)
        flat = index_map("merge", body, (rows, heads, width), dtypes.F32, *operands, scalars=scalars, by_row=True)
        return flat.reshape(*batch, tokens, heads, width)

    # The gradient stores the scores, as (..., H, T, S).

    def _by_head(self, x: Tensor) -> Tensor:
        """(..., T, H, N) -> (..., H, T, N)."""
        x = _with_axes(x, self.q.ndim)
        return x.permute(*range(x.ndim - 3), -2, -3, -1)

    def _totals(self) -> Tensor:
        """(..., H, T, 2): each query's largest score, and the inverse of its sum of weights."""
        return self._by_head(self.merged(2, lambda merged: lambda j: lang.select(j.eq(0), merged.peak, merged.inverse)))

    def _products(self) -> Tensor:
        return mul_mat(_finite(self.k), self.q.astype(dtypes.F32))

    def _weights(self) -> Tensor:
        has_mask = self.mask is not None

        def body(at: Sequence[Value], products: Operand, totals: Operand, *rest: Any) -> Column:
            (scale, max_bias, softcap, power), total = rest[-4:], totals.row(at)
            masks = [rest[0].row([i % n for i, n in zip(at, rest[0].shape, strict=False)])] if has_mask else []
            scoring = flash.scoring((lambda _, j: masks[0].f32(j)) if masks else None, max_bias, softcap, power)
            return lambda j: lang.exp(scoring(products.row(at)[j] * scale, at[-2], at[-1], j) - total[0]) * total[1]

        operands = self._products(), self._totals(), *_present(self.mask)
        scalars = self.inner_scale, self.max_bias, self.softcap, self.power
        return index_map("weights", body, operands[0].shape, dtypes.F32, *operands, scalars=scalars, by_row=True)

    def _through_values(self, g: Tensor) -> tuple[Tensor, Tensor]:
        """The gradient by the weights, and its mean under them."""
        by_weight = mul_mat(_finite(self.v), self._by_head(g).astype(dtypes.F32))
        return by_weight, sum_rows(by_weight * self._weights())

    def _by_product(self, g: Tensor) -> Tensor:
        def body(weight: Value, own: Value, mean: Value, dot: Value, scale: Value, inner: Value) -> Value:
            capped = lang.tanh(dot * inner)
            return weight * (own - mean) * (1.0 - capped * capped) * scale

        operands = self._weights(), *self._through_values(g), self._products()
        scalars = self.scale, self.inner_scale if self.softcap else 0.0
        return elementwise("flash_attn_back", body, dtypes.F32, *operands, scalars=scalars)

    def by_query(self, g: Tensor) -> Tensor:
        return mul_mat(transpose(_finite(self.k)), self._by_product(g))

    def by_key(self, g: Tensor) -> Tensor:
        """For each query head, like `by_value`."""
        return mul_mat(transpose(self.q.astype(dtypes.F32)), transpose(self._by_product(g)))

    def by_value(self, g: Tensor) -> Tensor:
        return mul_mat(transpose(self._by_head(g).astype(dtypes.F32)), transpose(self._weights()))

    def by_sink(self, g: Tensor) -> Tensor:
        def body(sink: Value, peak: Value, inverse: Value, mean: Value) -> Value:
            return -lang.exp(sink.cast(F32) - peak) * inverse * mean

        assert self.sinks is not None
        sinks, totals = self.sinks[:, None, None], self._totals()
        operands = sinks, totals[..., :1], totals[..., 1:], self._through_values(g)[1]
        return sum_to_shape(elementwise("by_sink", body, dtypes.F32, *operands), sinks.shape).reshape(self.sinks.shape)


def _present(x: Tensor | None) -> list[Tensor]:
    return [] if x is None else [x]


def _finite(x: Tensor) -> Tensor:
    """In f32, with 0 for NaN and infinities: those may lie under hidden keys, and a product cannot skip them."""

    def body(element: Value) -> Value:
        element = element.cast(F32)
        return lang.select(element.bitcast(lang.U32) & 0x7FFFFFFF >= 0x7F800000, 0.0, element)

    return elementwise("finite", body, dtypes.F32, x)
