"""What the conformance cases of paged attention leave out."""

import numpy as np
import pytest

import ggjit as gg
from ggjit.ops.paged_attention import Paging, cache_write, page_shape, paged_attention
from ggjit.ops.ragged import Spans, last_positions


def ints(numbers):
    return gg.tensor(np.array(numbers, np.int32))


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


@pytest.mark.parametrize(("reach", "expected"), [(1, [1, 2, 2, 1, 1]), (1 << 30, [2, 2, 2, 1, 1])])
def test_a_token_looks_no_further_than_its_own_span(reach, expected):
    spans = Spans(ints([0, 0, 0, 1, 1]), ints([[0, 3, 0, 0], [3, 2, 0, 0]]))
    assert last_positions(ints([0, 1, 2, 0, 1]), spans, reach).numpy().tolist() == expected
