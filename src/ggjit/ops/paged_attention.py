"""The ops that write keys and values to a paged cache and attend over it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggjit import dtypes
from ggjit.backends import Device, get_device
from ggjit.dtypes import DType
from ggjit.errors import RangeError, ShapeError, UnsupportedError
from ggjit.graph import Read, Schedule, Shape, Size
from ggjit.graph.dims import quotient
from ggjit.graph.nodes import Tuned
from ggjit.kernels.attention import paged, paged_cache, quantized_cache, register_tiles, runs, tensor_cores
from ggjit.kernels.attention.paged_cache import PAGE
from ggjit.kernels.attention.quantized_cache import BLOCKS, Coding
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
Q8_0, Q4_0 = dtypes.dtype("q8_0"), dtypes.dtype("q4_0")
CACHE_TYPES = {each.name: each for each in (dtypes.F32, dtypes.F16, Q8_0, Q4_0)}
# A quantized cache is a tensor of integers, whose type tells its bits and whose last axis tells its size of block.
QUANTIZED: dict[DType, DType] = {dtypes.I16: Q8_0, dtypes.I32: Q4_0}
_BITS: dict[DType, int] = {dtypes.I16: 8, dtypes.I32: 4}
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


@dataclass(frozen=True)
class Picks:
    """The only keys that each token sees, for sparse attention. A row that starts with -1 gives NaN."""

    positions: Tensor  # (T, k) within the token's sequence
    last: Tensor  # (T,): the last column that counts, at least 0

    def indices(self, tokens: Size) -> tuple[Tensor, Tensor]:
        check_indices("attention", self.positions, self.last)
        if self.positions.ndim != 2 or not self.positions.shape[:1] == self.last.shape == (tokens,):
            raise ShapeError(f"attention: picks {self.positions.shape}, {self.last.shape} do not fit {tokens} tokens")
        return self.last, self.positions


def page_shape(kv_heads: int, size: int) -> tuple[int, ...]:
    """A cache of floats is any number of these."""
    return kv_heads, 2, PAGE * size


def page_layout(kv_heads: int, size: int, cache_type: DType) -> tuple[tuple[int, ...], DType]:
    """The shape of a page, and the type of the tensor of pages, that hold keys and values in `cache_type`."""
    if cache_type not in QUANTIZED.values():
        return page_shape(kv_heads, size), cache_type
    blocks, dtype = quantized_layout(cache_type, size)
    return (kv_heads, 2, *blocks), dtype


def quantized_layout(cache_type: DType, *sizes: int) -> tuple[tuple[int, int], DType]:
    """The shape and type that hold a page of rows, each made of parts of these sizes."""
    block = next((block for block in BLOCKS if not any(size % block for size in sizes)), None)
    if block is None:
        given = " + ".join(map(str, sizes))
        raise UnsupportedError(
            f"a {cache_type} cache needs a head size that {BLOCKS[-1]} divides, not {given}; use f16"
        )
    dtype = next(dtype for dtype, its in QUANTIZED.items() if its == cache_type)
    return (sum(sizes) // block, Coding(_BITS[dtype], block).nbytes // dtype.size), dtype


def coding_of(shape: Shape, dtype: DType) -> Coding | None:
    """Of a page or a cache. It is None for floats."""
    codings = (Coding(_BITS[dtype], block) for block in BLOCKS if dtype in _BITS)
    return next((coding for coding in codings if coding.nbytes // dtype.size == shape[-1]), None)


def float_shape(shape: tuple[int, ...], dtype: DType) -> tuple[int, ...]:
    """The shape, as floats, of a page that has this shape and type."""
    if not (coding := coding_of(shape, dtype)):
        return shape
    size = shape[-2] * coding.block
    return page_shape(shape[0], size) if len(shape) > 2 else (PAGE, size)  # keys and values, or latents


def rotated(x: Tensor, coding: Coding | None) -> Tensor:
    """`x` with its rows rotated as a quantized cache's are. Rotating again undoes it."""
    if not coding:
        return x
    rotate = Schedule("hadamard", quantized_cache.rotate, (("block", coding.block),))
    return apply(rotate, x.shape, dtypes.F32, [(x, Read.ROW)])


def _fits(cache: Tensor, kv_heads: int, size: int) -> bool:
    return cache.shape[1:] == page_layout(kv_heads, size, QUANTIZED.get(cache.dtype, cache.dtype))[0] and bool(
        cache.size
    )


def cache_write(cache: Tensor, k: Tensor, v: Tensor, where: Paging) -> Tensor:
    """The cache with (T, kv_heads, D) keys and values stored at their tokens' places.

    In a q4_0 cache, the first token of a page must be written before the others or with them.
    """
    if k.ndim != 3 or k.shape != v.shape or not _fits(cache, *k.shape[1:]):
        raise ShapeError(f"keys {k.shape} and values {v.shape} do not fit a cache of shape {cache.shape}")
    inputs, indices = [(k, Read.ROW), (v, Read.ROW)], where.indices(k.shape[0])
    if not (coding := coding_of(cache.shape, cache.dtype)):
        return overwrite(CACHE_WRITE, cont(cache), inputs, indices)
    for after_anchors in (False, True) if coding.bits == 4 else (False,):
        options = ("coding", coding), ("after_anchors", after_anchors)
        write = Schedule("cache_write", quantized_cache.write, options, in_place=True)
        cache = overwrite(write, cont(cache), inputs[:1] if after_anchors else inputs, indices)
    return cache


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
    picks: Picks | None = None,
) -> Tensor:
    """(T, H, D) -> (T, H, D) in f32. Each token attends to its own sequence, up to and including its own position.

    With a `window` it looks back over only that many positions, its own among them. With (T,) `limits` it looks ahead
    as far as that position. The table is read only for pages that a token sees. (H,) `sinks` are logits that join the
    softmax's denominator.

    `score_mods`, such as `SoftCap` and `ALiBi`, change each scaled score. `mask` hides more of the keys, and must leave
    each token at least one. See kernels/attention/scoring.py. With `picks` it reads only those keys.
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
    if picks and (window or limits is not None or score_mods or mask):
        raise UnsupportedError("attention: picks cannot be combined with a window, limits, score_mods or a mask")
    limits = picks.last if picks else limits
    ahead, logits = () if limits is None else (limits,), () if sinks is None else (sinks,)
    check_indices("attention", *ahead)
    window, sink_count = min(window or NO_WINDOW, NO_WINDOW), len(logits)
    coding = coding_of(cache.shape, cache.dtype)
    shared = replace(paged.Heads.paged(q._ref.node.device.caps, size, group, coding), picked=int(bool(picks)))
    tuned = None if picks else self_test(size, shared.group, QUANTIZED.get(cache.dtype, cache.dtype))
    attend = Schedule(
        "attention", paged.attend, (("heads", shared), ("scoring", Scoring(tuple(score_mods), mask))), tuned=tuned
    )
    inputs = [(rotated(q, coding), Read.ROW), (cont(cache), Read.STORED)]
    shape = shared.splits, tokens, heads, size + TAIL
    indices = [*where.indices(tokens), *(picks.indices(tokens) if picks else ahead)]
    splits = apply(attend, shape, dtypes.F32, inputs, [real("scale", scale), window], indices=indices)

    def merge(at: Sequence[Value], partial: Operand, *rest: Any) -> Value:
        return paged.merge(at, [(partial, rest[sink_count:-1])], rest[0] if sink_count else None, rest[-1], size)

    # With the heads side by side, the merge fuses into the matmul that follows.
    flat, places = (tokens, heads * size), [where.positions, *ahead]
    merged = index_map("merge", merge, flat, dtypes.F32, splits, *logits, indices=places, scalars=[window])
    return rotated(merged, coding).reshape(q.shape)


def self_test(size: int, group: int, cache_type: DType) -> Tuned:
    """How a GPU's tuned attention is compared with the portable kernel before it is used. See graph/self_test.py."""
    subject = f"attention with groups of {group} heads of size {size} and a cache of {cache_type}"
    return Tuned(subject, partial(_small_problem, size, group, cache_type), _variants)


def _variants(caps: Capabilities, *sources: Any, heads: paged.Heads, scoring: Scoring) -> Sequence[Callable[..., None]]:
    if on_tiles := tensor_cores.variants(caps, sources[2], heads):
        return on_tiles
    if register_tiles.rows_for(caps, heads.size):
        return [partial(paged.attend, most_tokens=runs.FEW), register_tiles.attend]
    return ()


def _small_problem(size: int, group: int, cache_type: DType, device: Device) -> NDArray[Any]:
    """The results for one token and for a prompt, over a sequence that ends within a page."""
    pages, random = 6, np.random.default_rng(0)
    length, (shape, dtype) = pages * PAGE - 5, page_layout(1, size, cache_type)

    def normal(tokens: int, heads: int, device: Device) -> Tensor:
        return tensor(random.standard_normal((tokens, heads, size), np.float32), dtypes.F32, device)

    def last(tokens: int, device: Device) -> Paging:
        positions, table = np.arange(length - tokens, length), np.arange(pages)[None, ::-1]
        return Paging(*(tensor(each, dtypes.I32, device) for each in (positions, positions * 0, table)))

    writer = get_device("cpu") if dtype in QUANTIZED else device  # so that no code is rounded the other way
    empty = tensor(np.zeros((pages, *shape), np.int16), dtype, writer)
    cache = cache_write(empty, normal(length, 1, writer), normal(length, 1, writer), last(length, writer)).to(device)
    results = [paged_attention(normal(n, group, device), cache, last(n, device), size**-0.5) for n in (1, runs.FEW + 9)]
    return np.concatenate([each.numpy().reshape(-1, size) for each in results])
