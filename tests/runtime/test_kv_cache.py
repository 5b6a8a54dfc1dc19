import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ggjit as gg
from ggjit.backends import get_device
from ggjit.dtypes import F16, F32
from ggjit.kernels.attention.paged_cache import PAGE
from ggjit.runtime.block_manager import BlockManager
from ggjit.runtime.cache_buffers import CacheBuffers
from ggjit.runtime.kv_cache import FIRST_PAGES, NO_PAGE, CacheSpec, SequenceState

SHAPES = [CacheSpec(f"blk.{number}", "pages", (1, 2, PAGE * 4), F16) for number in range(2)]
PAGE_BYTES = 2 * 2 * PAGE * 4


def cache_of(states):
    return BlockManager(states, CacheBuffers(dict.fromkeys(states, get_device("cpu"))))


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.sampled_from(["reserve", "truncate", "drop"]), st.integers(0, 3), st.integers(0, 900))))
def test_no_page_is_shared_or_lost(steps):
    cache, sequences, peak = cache_of(SHAPES), [SequenceState() for _ in range(4)], 0
    for action, which, tokens in steps:
        if action == "reserve":
            cache.reserve(sequences[which], tokens)
            assert len(sequences[which].pages) * PAGE >= tokens
        elif action == "truncate":
            sequences[which].truncate(tokens)
            assert len(sequences[which].pages) * PAGE < tokens + PAGE
        else:
            sequences[which] = SequenceState()
        held = [page for sequence in sequences for page in sequence.pages]
        peak = max(peak, len(held))
        assert len(set(held)) == len(held)
        assert all(0 <= page < cache.sizes["pages"] for page in held)
        assert cache.sizes["pages"] <= max(FIRST_PAGES, 1.5 * peak)


def test_a_page_in_transit_at_an_interruption_is_found_again():
    class Interrupted(list):
        def __iadd__(self, pages):
            raise KeyboardInterrupt

    cache = cache_of(SHAPES)
    with pytest.raises(KeyboardInterrupt):
        cache.reserve(SequenceState(pages=Interrupted()), 1)
    cache.reserve(SequenceState(), FIRST_PAGES * PAGE)
    assert cache.sizes["pages"] == FIRST_PAGES


def test_short_of_memory_it_grows_by_no_more_than_it_must(monkeypatch):
    device = get_device("cpu")
    cache, reallocate = cache_of(SHAPES), device.reallocate
    monkeypatch.setattr(
        device, "reallocate", lambda old, nbytes: reallocate(old, nbytes if nbytes <= 17 * PAGE_BYTES else 1 << 62)
    )
    cache.reserve(SequenceState(), 17 * PAGE)
    assert [buffer.nbytes for buffer in cache.store.buffers] == [17 * PAGE_BYTES] * 2


@pytest.mark.parametrize("viewed", [False, True])
def test_a_reallocated_buffer_keeps_its_bytes(viewed):
    device, data = get_device("cpu"), np.random.default_rng(0).integers(0, 256, 5000, np.uint8)
    device.write(buffer := device.allocate_unpooled(data.size), data)
    view = buffer.array[:100] if viewed else data[:100]
    for nbytes in (20 << 20, 4000, 9000):
        with pytest.raises(gg.OutOfMemoryError):
            device.reallocate(buffer, 1 << 62)
        buffer = device.reallocate(buffer, nbytes)
        assert (buffer.nbytes, buffer.address) == (nbytes, buffer.array.ctypes.data)
        np.testing.assert_array_equal(device.read(buffer, 4000), data[:4000])
        np.testing.assert_array_equal(view, data[:100])


def test_running_out_of_memory_names_the_size_and_leaves_the_cache_usable():
    cache, sequence = cache_of(SHAPES), SequenceState()
    with pytest.raises(gg.OutOfMemoryError, match=f"take {2 * PAGE_BYTES << 45:,} bytes"):
        cache.reserve(sequence, PAGE << 45)
    cache.reserve(sequence, PAGE)
    assert sequence.pages == [0]


ACTIONS = st.tuples(st.sampled_from(["read", "read", "snapshot", "truncate"]), st.integers(0, 1), st.integers(1, 200))


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(ACTIONS, max_size=40), st.booleans())
def test_whatever_a_history_rolls_back_to_is_intact(steps, recurrent):
    """A dict stands in for the memory. Each place holds the tokens that led to its content."""
    window, sequences, memory, serial = 40, [SequenceState(), SequenceState()], {("slot", 0): ()}, 0
    states = [CacheSpec("blk.0", "window", (PAGE,), F16, window), *[CacheSpec("blk.1", "slots", (4,), F32)] * recurrent]
    cache = cache_of(states)
    for action, which, count in steps:
        sequence = sequences[which]
        if action == "snapshot":
            sequence.snapshot()
        elif action == "truncate":
            marks = [each.tokens for each in sequence.snapshots if each.tokens <= count]
            sequence.truncate(count)
            assert max(marks, default=0) <= len(sequence.tokens) <= count
        else:
            start, tokens = len(sequence.tokens), [*sequence.tokens, *range(serial, serial := serial + count)]
            cache.reserve(sequence, len(tokens))
            memory |= {(sequence.window[at // PAGE], at % PAGE): tokens[at] for at in range(start, len(tokens))}
            memory["slot", sequence.next_slot if recurrent else None] = tuple(tokens)
            sequence.advance(tokens[start:])
            assert sum(page != NO_PAGE for page in sequence.window) <= (window + count) // PAGE + 4
        for each in sequences:
            seen = range(max(len(each.tokens) - window + 1, 0), len(each.tokens))
            assert [memory[each.window[at // PAGE], at % PAGE] for at in seen] == each.tokens[seen.start :]
            assert not recurrent or memory["slot", each.slot] == tuple(each.tokens)
