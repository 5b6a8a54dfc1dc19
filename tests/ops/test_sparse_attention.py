"""The indexer's picks over a paged cache, and attention that reads only picked keys."""

import numpy as np
import pytest

import ggjit as gg
from ggjit.ops import indexer
from ggjit.ops.indexer import indexer_top_k, indexer_write
from ggjit.ops.paged_attention import CACHE_TYPES, Paging, Picks, cache_write, page_layout, paged_attention

LENGTHS, PAGES, K = (700, 45), 22, 37
TABLE = np.random.RandomState(0).permutation(2 * PAGES).reshape(2, PAGES)
EVERY = [(at, number) for number, length in enumerate(LENGTHS) for at in range(length)]
ASKED = [(699, 0), (0, 1), (K - 1, 1), (K, 1), (4 * K + 2, 0), (4 * K + 3, 0), (44, 1), (320, 0)]


def paging(places, device):
    return Paging(*(gg.tensor(each, "i32", device) for each in (*np.transpose(places), TABLE)))


def picked(q, weights, keys, ratio, device):
    cache = gg.tensor(np.full((2 * PAGES, 8, 32 // ratio), np.nan), "f16", device)
    cache = indexer_write(cache, gg.tensor(keys, "f32", device), paging(EVERY, device))
    q, weights = (gg.tensor(each, "f32", device) for each in (q, weights))
    return indexer_top_k(q, weights, cache, paging(ASKED, device), K, PAGES * 32).numpy()


def whole_numbers():
    """Their scores are exact, and many tie."""
    random = np.random.RandomState(1)
    return (random.randint(-2, 3, shape) * 1.0 for shape in ((len(ASKED), 6, 8), (len(ASKED), 6), (len(EVERY), 8)))


@pytest.mark.parametrize(("ratio", "at_once"), [(1, 3), pytest.param(4, 8, marks=pytest.mark.exhaustive)])
def test_the_best_keys_are_picked_and_ties_go_to_the_earliest(device, ratio, at_once, monkeypatch):
    monkeypatch.setattr(indexer, "SCORES", at_once * PAGES * 32 // ratio)
    q, weights, keys = whole_numbers()
    for row, query, weight, (at, number) in zip(
        picked(q, weights, keys, ratio, device), q, weights, ASKED, strict=True
    ):
        seen = keys[number * LENGTHS[0] :][ratio - 1 : at + 1 : ratio]
        best = np.sort(np.argsort(-(weight @ np.maximum(query @ seen.T, 0)), kind="stable")[:K])
        np.testing.assert_array_equal(row, best if len(seen) > K else np.arange(K))


def test_a_key_that_overflows_marks_the_tokens_that_score_it():
    q, weights, keys = whole_numbers()
    keys[400, 3] = 1e6
    assert (picked(q, weights, keys, 1, "cpu") < 0).sum(1).tolist() == [K] + [0] * 7


@pytest.mark.parametrize("cache_type", ["f16", "q4_0"])
@pytest.mark.exhaustive
@pytest.mark.slow
def test_attention_reads_only_the_picks(device, cache_type):
    random, (shape, dtype) = np.random.RandomState(2), page_layout(2, 32, CACHE_TYPES[cache_type])
    q, k, v = (random.randn(*each) for each in ((3, 4, 32), *[(len(EVERY), 2, 32)] * 2))
    positions, counts = np.stack([random.permutation(700)[:300] for _ in q]), [300, 33, 300]
    positions[2] = -1
    cache = gg.tensor(np.zeros((2 * PAGES, *shape), np.int16), dtype, device)
    cache = cache_write(cache, gg.tensor(k, "f32", device), gg.tensor(v, "f32", device), paging(EVERY, device))
    picks = Picks(gg.tensor(positions, "i32", device), gg.tensor(np.subtract(counts, 1), "i32", device))
    found = paged_attention(
        gg.tensor(q, "f32", device), cache, paging([(699, 0)] * 3, device), 0.2, picks=picks
    ).numpy()
    for token in range(2):
        keys, values = (each[positions[token, : counts[token]]].repeat(2, 1) for each in (k, v))
        shares = np.exp(0.2 * (keys * q[token]).sum(-1, keepdims=True))
        expected = (shares * values).sum(0) / shares.sum(0)
        # A 4-bit code is off by about a twelfth of a number's size, in keys and in values.
        assert np.linalg.norm(found[token] - expected) < np.linalg.norm(expected) * (
            2e-3 if cache_type == "f16" else 0.2
        )
    assert np.isnan(found[2]).all()
