"""Rotary positions, and attention over a paged cache."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from ggjit import dtypes, lang
from ggjit.backends import Device
from ggjit.errors import ArgumentError, ShapeError
from ggjit.graph import Read, Schedule, Size
from ggjit.graph.dims import quotient
from ggjit.kernels import paging, schedules
from ggjit.kernels.operands import Column, Operand, Row
from ggjit.kernels.paging import PAGE
from ggjit.lang import F32, Value
from ggjit.ops.core import Tensor
from ggjit.ops.creation import tensor
from ggjit.ops.define import (
    apply,
    check_fixed,
    check_indices,
    check_tensors,
    float_type,
    index_map,
    overwrite,
    real,
    row_map,
    spread,
    whole_number,
)
from ggjit.ops.moves import cont

CACHE_WRITE = Schedule("cache_write", paging.write, in_place=True)


def rope(
    x: Tensor,
    positions: Tensor,
    *,
    n_dims: int | None = None,
    mode: str = "normal",
    freq_base: float = 10000.0,
    freq_scale: float = 1.0,
    freq_factors: Tensor | None = None,
) -> Tensor:
    """(..., T, H, D), (T,) -> (..., T, H, D): turns pairs among each head's first `n_dims` elements (all by default).

    Pair i turns by position * freq_scale * freq_base^(-2i / n_dims) / freq_factors[i]. In mode "normal" it is elements
    2i and 2i + 1; in mode "neox", i and i + n_dims / 2.
    """
    check_tensors("rope", x, axes=3)
    check_indices("rope", positions)
    check_fixed("rope", x.shape[-1])
    width = x.shape[-1] if n_dims is None else whole_number("n_dims", n_dims)
    if positions.shape != x.shape[-3:-2]:
        raise ShapeError(f"rope: shape {x.shape} needs a position for each of its tokens, not shape {positions.shape}")
    if width % 2 or not 0 <= width <= x.shape[-1]:
        raise ShapeError(f"rope turns an even number of a head's {x.shape[-1]} elements, not {width}")
    if mode not in ("normal", "neox") or not real("freq_base", freq_base) > 0:
        raise ArgumentError(
            f'rope takes mode "normal" or "neox" and a positive freq_base, not {mode!r} and {freq_base}'
        )
    rates = _rates(x._ref.node.device, width, float(freq_base), real("freq_scale", freq_scale))
    if freq_factors is not None:
        check_tensors("rope", freq_factors)
        if freq_factors.shape != rates.shape:
            raise ShapeError(f"rope needs freq_factors of shape {rates.shape}, not {freq_factors.shape}")
        rates = rates / freq_factors
    neox, half = mode == "neox", width // 2

    def factor(at: Sequence[Value], rates: Operand, positions: Operand) -> Value:
        """Each element's cosine, then the sine that its partner is multiplied by."""
        token, which, j = at
        position = lang.index(positions[token]).cast(F32)
        sine, cosine = lang.sin_cos(position * rates[j % half if neox else j // 2].cast(F32))
        return lang.select(which.eq(0), cosine, lang.select(j < half if neox else (j % 2).eq(0), -sine, sine))

    def turn(x: Row, cosines: Row, sines: Row) -> Column:
        def turned(j: Value) -> Value:
            if neox:
                partner = lang.choose(j < half, lambda: x.f32(j + half), lambda: x.f32(j - half))
            else:
                partner = x.f32(j + 1 - j % 2 * 2)
            return lang.fma(partner, sines[j], x.f32(j) * cosines[j])

        return (
            turned if x.size.known == width else lambda j: lang.choose(j < width, lambda: turned(j), lambda: x.f32(j))
        )

    factors = index_map("rope_angles", factor, (x.shape[-3], 2, width), dtypes.F32, rates, indices=[positions])
    cosines, sines = (spread(factors[:, which : which + 1], (*x.shape[:-1], width)) for which in (0, 1))
    return row_map("rope", turn, x.shape, float_type(x), x, cosines, sines)


@lru_cache(maxsize=64)
def _rates(device: Device, width: int, base: float, scale: float) -> Tensor:
    """One tensor for equal settings, so that the graph sees every layer's angles as the same node."""
    return tensor(scale * base ** (-np.arange(0, width, 2) / max(width, 1)), dtypes.F32, device)


@dataclass(frozen=True)
class Paging:
    """Where the tokens of a ragged batch belong."""

    positions: Tensor  # (T,) within their sequences
    sequences: Tensor  # (T,) rows of the table
    table: Tensor  # (S, P): the cache's page for each PAGE positions of each sequence

    def indices(self, tokens: Size) -> tuple[Tensor, ...]:
        parts = (self.positions, self.sequences, self.table)
        check_indices("attention", *parts)
        if not self.positions.shape == self.sequences.shape == (tokens,) or self.table.ndim != 2 or not self.table.size:
            raise ShapeError(
                f"attention: positions, sequences and table {[x.shape for x in parts]} do not fit {tokens} tokens"
            )
        return parts


def page_shape(kv_heads: int, size: int) -> tuple[int, ...]:
    """A cache is any number of these."""
    return kv_heads, 2, PAGE * size


def cache_write(cache: Tensor, k: Tensor, v: Tensor, where: Paging) -> Tensor:
    """The cache with (T, kv_heads, D) keys and values stored at their tokens' places."""
    if k.ndim != 3 or k.shape != v.shape or cache.shape[1:] != page_shape(*k.shape[1:]) or not cache.size:
        raise ShapeError(f"keys {k.shape} and values {v.shape} do not fit a cache of shape {cache.shape}")
    return overwrite(CACHE_WRITE, cont(cache), [(k, Read.ROW), (v, Read.ROW)], where.indices(k.shape[0]))


def paged_attention(q: Tensor, cache: Tensor, where: Paging, scale: float) -> Tensor:
    """(T, H, D) -> (T, H, D) in f32. Each token attends to its own sequence, up to and including its own position."""
    tokens, heads, size = q.shape
    group = quotient(heads, cache.shape[1])
    if not isinstance(group, int) or cache.shape[1:] != page_shape(cache.shape[1], size) or not cache.size:
        raise ShapeError(f"queries {q.shape} do not fit a cache of shape {cache.shape}")
    splits = schedules.attention_splits(q._ref.node.device.caps)
    attend = Schedule("attention", schedules.attend, (("heads", paging.Heads.of(size, group, splits)),))
    inputs, shape = [(q, Read.ROW), (cache, Read.STORED)], (splits, tokens, heads, size + paging.TAIL)
    partial = apply(attend, shape, dtypes.F32, inputs, [real("scale", scale)], indices=where.indices(tokens))

    def merge(at: Sequence[Value], partial: Operand, positions: Operand) -> Value:
        return paging.merge(at, partial, positions, size)

    # With the heads side by side, the merge fuses into the product that follows.
    merged = index_map("merge", merge, (tokens, heads * size), dtypes.F32, partial, indices=[where.positions])
    return merged.reshape(q.shape)
