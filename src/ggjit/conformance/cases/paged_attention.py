"""Attention over the paged cache."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ggjit.conformance.case import FULL, QUICK, TINY, Case, Level, Near, U, computed, refused, specialized, summed
from ggjit.conformance.formats import Array, rounded
from ggjit.conformance.inputs import Input, cycled, indices, normal
from ggjit.errors import RangeError
from ggjit.ops import Tensor
from ggjit.ops.latent_attention import latent_attention, latent_layout, latent_write
from ggjit.ops.paged_attention import CACHE_TYPES, Paging, cache_write, page_layout, page_shape, paged_attention

PAGE = page_shape(1, 1)[-1]


def _attend(
    q: Tensor, k: Tensor, v: Tensor, cache: Tensor, table: Tensor, *places: Tensor, scale: float, window: int = 0
) -> Tensor:
    """`places` are the positions and sequences of the keys, and then of the queries; what `_batch` adds may follow."""
    cache = cache_write(cache, k, v, Paging(places[0], places[1], table))
    given = dict(enumerate(places))
    where, sinks, limits = Paging(places[2], places[3], given.get(4, table)), given.get(5), given.get(6)
    return paged_attention(q, cache, where, scale, window=window, sinks=sinks, limits=limits)


def _rotated(x: Array, block: int) -> Array:
    matrix = np.ones((1, 1))
    while len(matrix) < block:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]]) / np.sqrt(2)
    return np.reshape(x.reshape(-1, block) @ matrix, x.shape)


def _exact(size: int, block: int, cache_type: str, places: Array | None = None) -> Callable[..., Array]:
    """Fills rows that the cache holds without error, but for `places` (positions, sequences) as 4-bit keys are held."""
    top = 127 if cache_type == "q8_0" else 8

    def fill(random: np.random.Generator, shape: tuple[int, ...]) -> Array:
        blocks = (shape[0], math.prod(shape[1:-1]) * size // block)
        codes = random.integers(1 - top, top, (*blocks, block))
        np.put_along_axis(codes, random.integers(0, block, (*blocks, 1)), -top, -1)
        x = (
            codes
            * random.choice([-1, 1], (*blocks, 1))
            * random.integers(32, 128, (*blocks, 1))
            / 2.0 ** (5 + (top - 1).bit_length())
        )
        if places is not None and cache_type == "q4_0":  # a share of the page's first key, and a little of their own
            rows = {(at, number): row for row, (at, number) in enumerate(places.T)}
            anchors, later = [rows[at - at % PAGE, number] for at, number in places.T], places[0] % PAGE > 0
            x[later] = (x / 256 + x[anchors] * random.integers(0, 16, (*blocks, 1)) / 12)[later]
        return _rotated(x, block).reshape(shape)

    return fill


def _quantized(inputs: Sequence[Input], cache_type: str, rank: int = 0) -> list[Input]:
    """The batch with a quantized cache, of latents if they have a `rank`. Its unwritten scales are NaN."""
    q, k, _, cache, *rest = inputs
    (_, heads, size), dtype = k.shape, CACHE_TYPES[cache_type]
    page, dtype = latent_layout(rank, size - rank, dtype) if rank else page_layout(heads, size, dtype)
    block, places = (
        math.gcd(size, rank, 32),
        np.array([each.fill(np.random.default_rng(), each.shape) for each in rest[1:3] if each.fill]),
    )
    k, v = (Input(k.shape, fill=_exact(size, block, cache_type, its)) for its in (None if rank else places, None))
    return [q, k, v, Input((cache.shape[0], *page), dtype.name, fill=cycled([-1])), *rest]


def _attended(
    q: Array, k: Array, v: Array, cache: Array, _table: Array, *places: Array, scale: float, window: int = 0
) -> Near:
    is_float = cache.dtype.kind == "f"
    k, v = ((rounded(each, "f16") if is_float else each).repeat(q.shape[1] // k.shape[1], 1) for each in (k, v))
    result, slack = np.zeros_like(q), np.zeros_like(q)
    for token, (position, sequence) in enumerate(zip(places[2], places[3], strict=True)):
        first, last = position - window + 1 if window else 0, places[6][token] if len(places) > 6 else position
        seen = (places[1] == sequence) & (first <= places[0]) & (places[0] <= last)
        terms = k[seen] * q[token] * scale  # (keys, heads, size)
        scores = terms.sum(-1, keepdims=True)
        weights = np.exp(scores - scores.max(0))
        weights /= weights.sum(0) + (np.exp(places[5][:, None] - scores.max(0)) if len(places) > 5 else 0)
        result[token], magnitude = (weights * v[seen]).sum(0), (weights * np.abs(v[seen])).sum(0)
        # An error in a score is a relative error in its weight, and in the sum.
        relative = 2 * summed(q.shape[-1], np.abs(terms).sum(-1, keepdims=True).max(0)) + 16 * U
        if not is_float:  # a rotation spreads each dimension's error over the others
            magnitude = magnitude.max(-1, keepdims=True)
        slack[token] = relative * magnitude + summed(len(scores), magnitude)
    return Near(result, slack)


def _batch(
    heads: tuple[int, int, int],
    sequences: Sequence[tuple[int, int]],
    sharpness: float = 1.0,
    window: int = 0,
    ahead: int = 0,
    sinks: bool = False,
) -> list[Input]:
    """For (query heads, key heads, size), and each sequence's length and number of last tokens that are queries.

    A window adds the queries' own table, without the pages that none of them sees. Sinks and limits follow it.
    """
    (queries, kv_heads, size), rng = heads, np.random.default_rng(0)
    width = max(-(-length // PAGE) for length, _ in sequences)
    table = rng.permutation(len(sequences) * width + 1)[1:].reshape(len(sequences), width)
    keys = rng.permutation([(at, number) for number, (length, _) in enumerate(sequences) for at in range(length)])
    asked = [(at, number) for number, (length, last) in enumerate(sequences) for at in range(length - last, length)]
    limits = [min(at + ahead, sequences[number][0] - 1) for at, number in asked]
    visible = np.full_like(table, -1)
    for (at, number), last in zip(asked, limits, strict=True):
        pages = slice(max(at - window + 1, 0) // PAGE if window else 0, last // PAGE + 1)
        visible[number, pages] = table[number, pages]
    more = [indices(visible), Input((queries,), fill=normal(3.0)), indices(limits)]
    return [
        Input((len(asked), queries, size), view="sliced", fill=normal(sharpness)),
        Input((len(keys), kv_heads, size)),
        Input((len(keys), kv_heads, size), view="sliced"),
        # A cache is never cleared, so what lies in a slot that was not written must not matter.
        Input((table.size + 1, *page_shape(kv_heads, size)), "f16", fill=cycled([np.nan])),
        indices(table),
        *(indices(column) for places in (keys, asked) for column in np.reshape(places, (-1, 2)).T),
        *more[: 3 if ahead else 2 if sinks else 1 if window else 0],
    ]


def _attend_latents(q: Tensor, k: Tensor, cache: Tensor, table: Tensor, *places: Tensor, rank: int) -> Tensor:
    cache = latent_write(cache, k[:, 0, :rank], k[:, 0, rank:], Paging(places[0], places[1], table))
    return latent_attention(q[..., :rank], q[..., rank:], cache, Paging(places[2], places[3], table), rank**-0.5)


def _latents_attended(q: Array, k: Array, *rest: Array, rank: int) -> Near:
    """It is attention with one key head, whose values are the start of its keys."""
    whole = _attended(q, k, k, *rest, scale=rank**-0.5)
    return Near(whole.values[..., :rank], np.asarray(whole.slack)[..., :rank])


def _latent_case(
    heads: int, rank: int, rope: int, *sequences: tuple[int, int], sharpness: float = 1.0, cache_type: str = "f16"
) -> Case:
    batch = _batch((heads, 1, rank + rope), sequences, sharpness)
    batch[3] = Input((batch[3].shape[0], PAGE, rank + rope), "f16", fill=cycled([np.nan]))
    q, k, _, *rest = batch if cache_type == "f16" else _quantized(batch, cache_type, rank)
    inputs = q, k, *rest
    return computed("FLASH_ATTN_EXT", FULL, _attend_latents, _latents_attended, *inputs, rank=rank, note="latents")


def cases() -> Iterator[Case]:
    def case(
        level: Level, heads: tuple[int, int, int], *sequences: tuple[int, int], cache_type: str = "f16", **options: Any
    ) -> Case:
        inputs, window = _batch(heads, sequences, **options), options.get("window", 0)
        inputs = inputs if cache_type == "f16" else _quantized(inputs, cache_type)
        return computed("FLASH_ATTN_EXT", level, _attend, _attended, *inputs, scale=heads[2] ** -0.5, window=window)

    yield case(TINY, (2, 1, 16), (1, 1), (35, 2))
    yield case(TINY, (2, 1, 16), (5, 0))
    for level, heads in (
        (QUICK, (2, 1, 16)),
        (QUICK, (9, 3, 64)),
        (FULL, (2, 2, 128)),
        (FULL, (8, 1, 80)),
        (FULL, (10, 2, 22)),
        (FULL, (8, 1, 256)),
        (FULL, (40, 2, 16)),  # more query heads for each key head than one task takes
    ):
        yield case(level, heads, (70, 70))
        yield case(level, heads, (32, 1), (33, 2), (129, 3), (1, 1), (700, 2))
        yield case(level, heads, (1400, 1))  # every split, each of more than one stretch
        yield case(level, heads, (1100, 3), sharpness=30.0)
        yield case(level, heads, (70, 70), (900, 3), window=33)
        yield case(level, heads, (1700, 2), (300, 1), window=1300)

    yield case(TINY, (2, 1, 16), (40, 3), window=1)
    yield case(QUICK, (2, 1, 16), (50, 50), (300, 5), window=20, ahead=19, sinks=True)
    yield case(QUICK, (2, 1, 16), (200, 200), (3, 3), ahead=1000, sinks=True)
    yield case(FULL, (9, 3, 64), (5, 5), (700, 2), window=128, sinks=True)
    for cache_type in ("q8_0", "q4_0"):
        for heads in ((6, 2, 64), (2, 2, 80), (4, 2, 24), (8, 1, 256)):
            level = QUICK if heads[2] == 64 else FULL
            yield case(level, heads, (70, 70), (1, 1), (1100, 6), cache_type=cache_type)
            yield case(level, heads, (70, 70), (400, 9), window=45, sinks=True, cache_type=cache_type)
        yield _latent_case(16, 512, 64, (33, 2), (140, 1), cache_type=cache_type)
        yield _latent_case(3, 48, 8, (40, 40), (300, 3), cache_type=cache_type)

    def as_in_a_model(*tensors: Tensor, scale: float) -> Tensor:
        return specialized(_attend, 0, 7, 8)(*tensors, scale=scale)

    ragged = _batch((9, 3, 64), [(650, 2), (40, 40)])
    yield computed("FLASH_ATTN_EXT", FULL, as_in_a_model, _attended, *ragged, scale=0.125, note="compiled")
    good = _batch((2, 1, 16), [(3, 1)])
    for slot, bad, note in ((4, [[2]], "a page"), (5, [0, 1, PAGE], "a position"), (8, [1], "a sequence")):
        inputs = [indices(bad) if number == slot else each for number, each in enumerate(good)]
        note += " out of range"
        yield refused("FLASH_ATTN_EXT", TINY, lambda *xs: _attend(*xs, scale=1.0), RangeError, *inputs, note=note)
    yield _latent_case(16, 512, 64, (33, 2), (1, 1), (140, 1))  # DeepSeek-V2-Lite's sizes
    yield _latent_case(19, 37, 6, (32, 1), (40, 40), (129, 3))  # sizes that fill no vector, and no group of heads
    yield _latent_case(19, 37, 6, (1400, 2), sharpness=30.0)
