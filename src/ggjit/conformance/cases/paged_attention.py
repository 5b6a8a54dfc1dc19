"""Attention over the paged cache."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ggjit.conformance.case import FULL, QUICK, TINY, Case, Level, Near, U, computed, refused, specialized, summed
from ggjit.conformance.formats import Array, rounded
from ggjit.conformance.inputs import Input, cycled, indices, normal
from ggjit.errors import RangeError
from ggjit.ops import Tensor
from ggjit.ops.latent_attention import latent_attention, latent_write
from ggjit.ops.paged_attention import Q8_0, Paging, cache_write, page_layout, page_shape, paged_attention

PAGE = page_shape(1, 1)[-1]


def _attend(
    q: Tensor, k: Tensor, v: Tensor, cache: Tensor, table: Tensor, *places: Tensor, scale: float, window: int = 0
) -> Tensor:
    """`places` are the positions and sequences of the keys, and then of the queries; what `_batch` adds may follow."""
    cache = cache_write(cache, k, v, Paging(places[0], places[1], table))
    given = dict(enumerate(places))
    where, sinks, limits = Paging(places[2], places[3], given.get(4, table)), given.get(5), given.get(6)
    return paged_attention(q, cache, where, scale, window=window, sinks=sinks, limits=limits)


def _stored(x: Array, cache: Array) -> Array:
    if cache.dtype.kind == "f":
        return rounded(x, "f16")
    blocks = x.reshape(len(x), -1, 32)
    scales = np.abs(blocks).max(-1, keepdims=True) / 127
    return np.reshape(np.rint(blocks / scales) * rounded(scales, "f16"), x.shape)


def _clear_of_ties(random: np.random.Generator, shape: tuple[int, ...]) -> Array:
    """Numbers whose Q8_0 codes and scales do not hang on the last bit of a quotient."""
    codes = random.integers(-126, 127, (int(np.prod(shape)) // 32, 32)) + random.uniform(-0.45, 0.45, (1, 32))
    codes[np.arange(len(codes)), random.integers(0, 32, len(codes))] = random.choice([-127, 127], len(codes))
    scales = rounded(random.uniform(0.004, 0.03, (len(codes), 1)), "f16") * (1 + 2.0**-13)
    return (codes * scales).reshape(shape)


def _quantized(inputs: Sequence[Input]) -> list[Input]:
    """A batch with a Q8_0 cache, whose unwritten scales are NaN."""
    q, k, _, cache, *rest = inputs
    page, dtype = page_layout(k.shape[1], k.shape[2], Q8_0)
    k = Input(k.shape, fill=_clear_of_ties)
    return [q, k, k, Input((cache.shape[0], *page), dtype.name, fill=cycled([-1])), *rest]


def _attended(
    q: Array, k: Array, v: Array, cache: Array, _table: Array, *places: Array, scale: float, window: int = 0
) -> Near:
    k, v = (_stored(each, cache).repeat(q.shape[1] // k.shape[1], 1) for each in (k, v))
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


def _latent_case(heads: int, rank: int, rope: int, *sequences: tuple[int, int], sharpness: float = 1.0) -> Case:
    q, k, _, paged, *places = _batch((heads, 1, rank + rope), sequences, sharpness)
    inputs = q, k, Input((paged.shape[0], PAGE, rank + rope), "f16", fill=cycled([np.nan])), *places
    return computed("FLASH_ATTN_EXT", FULL, _attend_latents, _latents_attended, *inputs, rank=rank, note="latents")


def cases() -> Iterator[Case]:
    def case(
        level: Level, heads: tuple[int, int, int], *sequences: tuple[int, int], q8_0: bool = False, **options: Any
    ) -> Case:
        inputs, window = _batch(heads, sequences, **options), options.get("window", 0)
        inputs = _quantized(inputs) if q8_0 else inputs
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
    for level, heads in ((QUICK, (6, 2, 64)), (FULL, (2, 2, 32)), (FULL, (8, 1, 256))):
        yield case(level, heads, (70, 70), (1, 1), (1100, 6), q8_0=True)
        yield case(level, heads, (70, 70), (400, 9), window=45, q8_0=True)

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
