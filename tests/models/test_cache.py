import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ggjit as gg
from ggjit.backends import get_device
from ggjit.kernels.paging import PAGE
from ggjit.models.cache import FIRST_PAGES, Cache, History

SHAPES = [(1, 2, PAGE * 4)] * 2
PAGE_BYTES = 2 * 2 * PAGE * 4


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.sampled_from(["reserve", "truncate", "drop"]), st.integers(0, 3), st.integers(0, 900))))
def test_no_page_is_shared_or_lost(steps):
    cache, histories, peak = Cache(get_device("cpu"), SHAPES), [History() for _ in range(4)], 0
    for action, which, tokens in steps:
        if action == "reserve":
            cache.reserve(histories[which], tokens)
            assert len(histories[which].pages) * PAGE >= tokens
        elif action == "truncate":
            histories[which].truncate(tokens)
            assert len(histories[which].pages) * PAGE < tokens + PAGE
        else:
            histories[which] = History()
        held = [page for history in histories for page in history.pages]
        peak = max(peak, len(held))
        assert len(set(held)) == len(held)
        assert all(0 <= page < cache.pages for page in held)
        assert cache.pages <= max(FIRST_PAGES, 1.5 * peak)


def test_a_page_in_transit_at_an_interruption_is_found_again():
    class Interrupted(list):
        def append(self, page):
            raise KeyboardInterrupt

    cache = Cache(get_device("cpu"), SHAPES)
    with pytest.raises(KeyboardInterrupt):
        cache.reserve(History(pages=Interrupted()), 1)
    cache.reserve(History(), FIRST_PAGES * PAGE)
    assert cache.pages == FIRST_PAGES


def test_short_of_memory_it_grows_by_no_more_than_it_must(monkeypatch):
    device = get_device("cpu")
    cache, allocate = Cache(device, SHAPES), device.allocate
    monkeypatch.setattr(device, "allocate", lambda nbytes: allocate(nbytes if nbytes <= 20 * PAGE_BYTES else 1 << 62))
    cache.reserve(History(), 17 * PAGE)
    assert [buffer.nbytes for buffer in cache.buffers] == [17 * PAGE_BYTES] * 2


def test_running_out_of_memory_names_the_size_and_leaves_the_cache_usable():
    cache, history = Cache(get_device("cpu"), SHAPES), History()
    with pytest.raises(gg.OutOfMemoryError, match=f"take {2 * PAGE_BYTES << 45:,} bytes"):
        cache.reserve(history, PAGE << 45)
    cache.reserve(history, PAGE)
    assert history.pages == [0]
