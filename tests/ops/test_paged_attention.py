"""What the conformance cases of paged attention leave out."""

import numpy as np
import pytest

import ggjit as gg
from ggjit.kernels.attention.scoring import ALiBi, SoftCap
from ggjit.ops.paged_attention import Paging, cache_write, page_shape, paged_attention
from ggjit.ops.ragged_batch import Spans, last_positions


def ints(numbers, device=None):
    return gg.tensor(np.array(numbers, np.int32), device=device)


@pytest.mark.parametrize("window", [0, 270])
def test_a_token_has_the_same_bits_beside_its_neighbours_as_apart_from_them(window):
    """Three heads a key head make tiles that span tokens. In reverse order no two tokens share a task."""
    random, count = np.random.RandomState(0), 1100
    q, k, v = (random.normal(size=(count, heads, 64)).astype(np.float32) for heads in (9, 3, 3))

    def paging(positions):
        return Paging(ints(positions), ints([0] * len(positions)), ints([range(35)]))

    cache = gg.tensor(np.full((35, *page_shape(3, 64)), np.nan, np.float16))
    cache = cache_write(cache, gg.tensor(k), gg.tensor(v), paging(range(count)))
    asked = np.r_[:70, 1019:count]
    forwards, backwards = (
        paged_attention(gg.tensor(q[each]), cache, paging(each), 0.125, window=window).numpy()
        for each in (asked, asked[::-1])
    )
    assert np.isfinite(forwards).all()
    np.testing.assert_array_equal(forwards, backwards[::-1])


def in_chunks(query, key):
    """Hides whole pages and a whole split from the last tokens."""
    return (query // 150).eq(key // 150)


def check_scoring(device, cap=None, alibi=False, chunks=False):
    random, count, heads, size = np.random.RandomState(0), 200, 6, 16
    q, k, v = (random.normal(size=(count, n, size)).astype(np.float16).astype(np.float32) for n in (heads, 2, 2))
    asked = np.r_[3, 140:count]

    def paging(positions):
        return Paging(*(ints(each, device) for each in (positions, positions * 0, [range(6, -1, -1)])))

    cache = gg.tensor(np.full((7, *page_shape(2, size)), np.nan, np.float16), device=device)
    cache = cache_write(cache, gg.tensor(k, device=device), gg.tensor(v, device=device), paging(np.arange(count)))
    mods = ([SoftCap(cap)] if cap else []) + [ALiBi(heads, 8.0)] * alibi
    queries, mask = gg.tensor(q[asked], device=device), in_chunks if chunks else None
    result = paged_attention(queries, cache, paging(asked), 0.7, score_mods=mods, mask=mask).numpy()

    scores = np.einsum("thd,shd->hts", q[asked].astype(float), k.repeat(3, 1)) * 0.7
    scores = cap * np.tanh(scores / cap) if cap else scores
    distances = asked[:, None] - np.arange(count)
    slopes = 0.5 ** np.array([2, 4, 6, 8, 1, 3]) * alibi  # the ALiBi paper's rule for six heads
    hidden = (distances < 0) | chunks & (asked[:, None] // 150 != np.arange(count) // 150)
    weights = np.where(hidden, 0, np.exp(scores - slopes[:, None, None] * np.abs(distances)))
    expected = np.einsum("hts,shd->thd", weights / weights.sum(-1, keepdims=True), v.repeat(3, 1))
    np.testing.assert_allclose(result, expected, atol=2e-5)


def test_soft_capping_alibi_and_a_mask_together(device):
    check_scoring(device, cap=3.0, alibi=True, chunks=True)


@pytest.mark.parametrize("options", [{"cap": 3.0}, {"alibi": True}, {"chunks": True}], ids=str)
def test_a_score_modifier_or_a_mask_alone(options):
    check_scoring("cpu", **options)


@pytest.mark.parametrize(("reach", "expected"), [(1, [1, 2, 2, 1, 1]), (1 << 30, [2, 2, 2, 1, 1])])
def test_a_token_looks_no_further_than_its_own_span(reach, expected):
    spans = Spans(ints([0, 0, 0, 1, 1]), ints([[0, 3, 0, 0], [3, 2, 0, 0]]))
    assert last_positions(ints([0, 1, 2, 0, 1]), spans, reach).numpy().tolist() == expected


@pytest.mark.exhaustive
def test_a_long_prompt_over_a_context_that_takes_all_of_its_splits(gpu):
    """With 700 tokens, a GPU has two splits. Most tokens are at the start, where they are cheap."""
    random, count, pages = np.random.default_rng(0), 9000, 282
    asked = np.r_[:690, count - 10 : count]
    q, k, v = (random.normal(size=(n, 1, 16)).astype(np.float16).astype(np.float32) for n in (len(asked), count, count))

    def paging(positions):
        return Paging(*(ints(each, gpu) for each in (positions, positions * 0, [range(pages)])))

    cache = gg.tensor(np.full((pages, *page_shape(1, 16)), np.nan, np.float16), device=gpu)
    cache = cache_write(cache, gg.tensor(k, device=gpu), gg.tensor(v, device=gpu), paging(np.arange(count)))
    result = paged_attention(gg.tensor(q, device=gpu), cache, paging(asked), 0.5).numpy()[:, 0]
    weights = np.exp(q[:, 0].astype(float) @ k[:, 0].T * 0.5) * (np.arange(count) <= asked[:, None])
    np.testing.assert_allclose(result, weights @ v[:, 0] / weights.sum(1, keepdims=True), atol=2e-5)
