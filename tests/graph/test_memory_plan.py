import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from ggjit.graph.memory_plan import ALIGNMENT, Lifetime, plan

lifetimes = st.builds(
    lambda nbytes, first, length: Lifetime(nbytes, first, first + length),
    st.integers(0, 3000),
    st.integers(0, 12),
    st.integers(0, 6),
)


@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.lists(lifetimes, max_size=20), st.sampled_from([0, 1024, 4096, 1 << 62]))
def test_live_temporaries_never_overlap(lives, limit):
    places, sizes = plan(lives, limit)
    placed = list(zip(lives, places, strict=True))
    for life, (arena, offset) in placed:
        assert offset % ALIGNMENT == 0
        assert offset + life.nbytes <= sizes[arena]
        assert offset == 0 or offset + life.nbytes <= limit
    for (a, (arena_a, start_a)), (b, (arena_b, start_b)) in itertools.combinations(placed, 2):
        if arena_a == arena_b and max(a.first, b.first) <= min(a.last, b.last):
            assert max(start_a, start_b) >= min(start_a + a.nbytes, start_b + b.nbytes)


def test_a_chain_needs_room_for_two_links():
    assert plan([Lifetime(1024, step, step + 1) for step in range(50)], 1 << 62)[1] == [2048]
