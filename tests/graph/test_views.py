"""Views against NumPy's, by where their elements lie. No kernel runs."""

import math

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import ggjit as gg
from ggjit.graph import View
from ggjit.graph.dims import resolve
from ggjit.ops.core.define import broadcast_to


def places(view):
    grids = np.indices(view.shape, sparse=True)
    return np.broadcast_to(sum(map(np.multiply, grids, view.strides), view.offset), view.shape)


def regrouped(data, shape):
    sizes, left = [], math.prod(shape)
    for _ in range(data.draw(st.integers(0, 3))):
        sizes.append(data.draw(st.sampled_from([n for n in range(1, max(left, 3) + 1) if left % n == 0])))
        left //= sizes[-1]
    return tuple(data.draw(st.permutations([*sizes, left])))


@settings(max_examples=400, deadline=None, derandomize=True)
@given(arrays.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=6), st.data())
def test_chains_of_views_pick_what_numpy_picks(shape, data):
    array = np.arange(math.prod(shape)).reshape(shape)
    x = root = gg.tensor(array)
    for kind in data.draw(
        st.lists(st.sampled_from(["index", "permute", "broadcast", "reshape"]), min_size=2, max_size=6)
    ):
        if kind == "index":
            key = data.draw(arrays.basic_indices(array.shape, allow_newaxis=True, max_dims=5))
            x, array = x[key], np.asarray(array[key])
        elif kind == "permute":
            order = data.draw(st.permutations(range(array.ndim)))
            x, array = x.permute(order), array.transpose(order)
        elif kind == "broadcast":
            wider = tuple(2 if size == 1 else size for size in array.shape)
            x, array = broadcast_to(x, wider), np.broadcast_to(array, wider)
        else:
            new = regrouped(data, array.shape)
            x, before, array = x.reshape(new), array, array.reshape(new)
            if array.size and not np.shares_memory(before, array):  # NumPy had to copy, and so must we
                assert x._ref.node is not root._ref.node
                return
        assert x._ref.node is root._ref.node
        np.testing.assert_array_equal(places(x._ref.view), array, strict=False)
        assert x.shape == array.shape


def test_a_step_past_the_end_picks_one_element():
    x = gg.tensor(np.arange(6.0).reshape(2, 3))
    assert (x[:, :: 2**70] + x[:: -(2**70), :1]).numpy().tolist() == [[3], [6]]


def test_a_view_of_varying_size_reshapes_for_every_size():
    n = gg.dim("n", 9)
    part = View.of((n, 10)).narrow(1, 2, 6)
    split = part.reshape((n, 2, 3))
    assert part.reshape((n * 6,)) is None
    for size in (1, 4):
        fixed = [tuple(resolve(each, {n.symbols[0]: size}) for each in sizes) for sizes in (split.shape, split.strides)]
        expected = np.arange(size * 10).reshape(size, 10)[:, 2:8].reshape(size, 2, 3)
        np.testing.assert_array_equal(places(View(*fixed, split.offset)), expected)
