"""The ops that write keys and values to a paged cache and attend over it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggjit import dtypes
from ggjit.backends import Device
from ggjit.dtypes import DType
from ggjit.errors import RangeError, ShapeError, UnsupportedError
from ggjit.graph import Read, Schedule, Size
from ggjit.graph.dims import quotient
from ggjit.graph.nodes import Tuned
from ggjit.kernels.attention import paged, paged_cache, register_tiles, runs, tensor_cores
from ggjit.kernels.attention.paged_cache import PAGE
from ggjit.kernels.attention.scoring import Mask, ScoreMod, Scoring
from ggjit.kernels.attention.template import TAIL
from ggjit.kernels.core.operands import Operand
from ggjit.lang import Capabilities, Value
from ggjit.ops.copies import cont
from ggjit.ops.core.checks import check_indices, real, whole_number
from ggjit.ops.core.creation import tensor
from ggjit.ops.core.define import apply, index_map, overwrite
from ggjit.ops.core.tensor import Tensor

CACHE_WRITE = Schedule("cache_write", paged_cache.write, in_place=True)
Q8_0 = dtypes.dtype("q8_0")
CACHE_TYPES = {each.name: each for each in (dtypes.F32, dtypes.F16, Q8_0)}
NO_WINDOW = (1 << 31) - 1  # longer than any sequence, and within every device's indices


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
    """A cache of floats is any number of these."""
    return kv_heads, 2, PAGE * size


def page_layout(kv_heads: int, size: int, cache_type: DType) -> tuple[tuple[int, ...], DType]:
    """The shape of a page, and the type of the tensor of pages, that hold keys and values in `cache_type`."""
    if cache_type != Q8_0:
        return page_shape(kv_heads, size), cache_type
    if size % paged_cache.BLOCK:
        raise UnsupportedError(f"a q8_0 cache needs a head size that {paged_cache.BLOCK} divides, not {size}; use f16")
    return (kv_heads, 2, cache_type.nbytes(PAGE * size) // paged_cache.CODED.size), paged_cache.CODED


def float_shape(shape: tuple[int, ...], dtype: DType) -> tuple[int, ...]:
    """The shape, as floats, of a page that has this shape and type."""
    if dtype != paged_cache.CODED:
        return shape
    return *shape[:-1], dtype.nbytes(shape[-1]) // Q8_0.nbytes(paged_cache.BLOCK) * paged_cache.BLOCK


def _fits(cache: Tensor, kv_heads: int, size: int) -> bool:
    cache_type = Q8_0 if cache.dtype == paged_cache.CODED else cache.dtype
    return cache.shape[1:] == page_layout(kv_heads, size, cache_type)[0] and bool(cache.size)


def cache_write(cache: Tensor, k: Tensor, v: Tensor, where: Paging) -> Tensor:
    """The cache with (T, kv_heads, D) keys and values stored at their tokens' places."""
    if k.ndim != 3 or k.shape != v.shape or not _fits(cache, *k.shape[1:]):
        raise ShapeError(f"keys {k.shape} and values {v.shape} do not fit a cache of shape {cache.shape}")
    return overwrite(CACHE_WRITE, cont(cache), [(k, Read.ROW), (v, Read.ROW)], where.indices(k.shape[0]))


def paged_attention(
    q: Tensor,
    cache: Tensor,
    where: Paging,
    scale: float,
    *,
    window: int = 0,
    sinks: Tensor | None = None,
    limits: Tensor | None = None,
    score_mods: Sequence[ScoreMod] = (),
    mask: Mask | None = None,
) -> Tensor:
    """(T, H, D) -> (T, H, D) in f32. Each token attends to its own sequence, up to and including its own position.

    With a `window` it looks back over only that many positions, its own among them. With (T,) `limits` it looks ahead
    as far as that position. The table is read only for pages that a token sees. (H,) `sinks` are logits that join the
    softmax's denominator.

    `score_mods`, such as `SoftCap` and `ALiBi`, change each scaled score. `mask` hides more of the keys, and must leave
    each token at least one. See kernels/attention/scoring.py.
    """
    tokens, heads, size = q.shape
    group = quotient(heads, cache.shape[1])
    if not isinstance(group, int) or not _fits(cache, cache.shape[1], size):
        raise ShapeError(f"queries {q.shape} do not fit a cache of shape {cache.shape}")
    if sinks is not None and sinks.shape != (heads,):
        raise ShapeError(f"attention: sinks {sinks.shape} do not fit {heads} heads")
    if limits is not None and limits.shape != (tokens,):
        raise ShapeError(f"attention: limits {limits.shape} do not fit {tokens} tokens")
    if whole_number("window", window) < 0:
        raise RangeError(f"attention: a window of {window} is negative")
    ahead, logits = () if limits is None else (limits,), () if sinks is None else (sinks,)
    check_indices("attention", *ahead)
    window, sink_count = min(window or NO_WINDOW, NO_WINDOW), len(logits)
    shared = paged.Heads.paged(q._ref.node.device.caps, size, group)
    tuned = self_test(size, shared.group, Q8_0 if cache.dtype == paged_cache.CODED else cache.dtype)
    attend = Schedule(
        "attention", paged.attend, (("heads", shared), ("scoring", Scoring(tuple(score_mods), mask))), tuned=tuned
    )
    inputs, shape = [(q, Read.ROW), (cont(cache), Read.STORED)], (shared.splits, tokens, heads, size + TAIL)
    indices = [*where.indices(tokens), *ahead]
    splits = apply(attend, shape, dtypes.F32, inputs, [real("scale", scale), window], indices=indices)

    def merge(at: Sequence[Value], partial: Operand, *rest: Any) -> Value:
        return paged.merge(at, partial, rest[0] if sink_count else None, rest[sink_count:-1], rest[-1], size)

    # With the heads side by side, the merge fuses into the matmul that follows.
    flat, places = (tokens, heads * size), [where.positions, *ahead]
    merged = index_map("merge", merge, flat, dtypes.F32, splits, *logits, indices=places, scalars=[window])
    return merged.reshape(q.shape)


def self_test(size: int, group: int, cache_type: DType) -> Tuned:
    """How a GPU's tuned attention is compared with the portable kernel before it is used. See graph/self_test.py."""
    subject = f"attention with groups of {group} heads of size {size} and a cache of {cache_type}"
    return Tuned(subject, partial(_small_problem, size, group, cache_type), _variants)


def _variants(caps: Capabilities, *sources: Any, heads: paged.Heads, scoring: Scoring) -> Sequence[Callable[..., None]]:
    if tensor_cores.suits(caps, sources[2], heads):
        return [tensor_cores.attend]
    if register_tiles.rows_for(caps, heads.size):
        return [partial(paged.attend, most_tokens=runs.FEW), register_tiles.attend]
    return ()


def _small_problem(size: int, group: int, cache_type: DType, device: Device) -> NDArray[Any]:
    """The results for one token and for a prompt, over a sequence that ends within a page."""
    pages, random = 6, np.random.default_rng(0)
    length, (shape, dtype) = pages * PAGE - 5, page_layout(1, size, cache_type)

    def normal(tokens: int, heads: int) -> Tensor:
        return tensor(random.standard_normal((tokens, heads, size), np.float32), dtypes.F32, device)

    def last(tokens: int) -> Paging:
        positions, table = np.arange(length - tokens, length), np.arange(pages)[None, ::-1]
        return Paging(*(tensor(each, dtypes.I32, device) for each in (positions, positions * 0, table)))

    empty = tensor(np.zeros((pages, *shape), np.int16), dtype, device)
    cache = cache_write(empty, normal(length, 1), normal(length, 1), last(length))
    results = [paged_attention(normal(n, group), cache, last(n), size**-0.5) for n in (1, runs.FEW + 9)]
    return np.concatenate([each.numpy().reshape(-1, size) for each in results])
