import operator
import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ggjit as gg

COMPARISONS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]
FLOATS = np.array([0.1, -0.0, 2, np.inf, np.nan], np.float32)
PAIRS = [
    (FLOATS[:, None], FLOATS),
    (FLOATS, 0.1),
    (FLOATS.astype(np.float16), 0.1),
    (np.array([1, 2, 127], np.int8), 1000),
    (np.array([1, 2], np.int32), 1.5),
    (np.array([2**53 + 1, 5]), np.array([2**53, 5])),
]


@pytest.mark.parametrize(("a", "b"), PAIRS)
def test_comparisons_are_numpy_s(a, b):
    for compare in COMPARISONS:
        assert_array_equal(compare(gg.tensor(a), b).numpy(), compare(a, b), strict=True)
        assert_array_equal(compare(b, gg.tensor(a)).numpy(), compare(b, a), strict=True)


def test_a_mask_on_a_device(device):
    values = np.arange(7, dtype=np.float32)
    x = gg.tensor(values, device=device)
    assert_array_equal(values[(x > 4).numpy()], [5, 6])
    assert_array_equal(((x != 2) * x - (x == x)).numpy(), (values != 2) * values - 1)
    assert gg.sum(x >= 3).item() == 4


def test_tensors_as_python_objects():
    x = gg.tensor([1, 2])
    assert gg.sum(x) == 3
    assert (2 in x, 5 in x, x == "a", x != None, {x: 1}[x]) == (True, False, False, True, 1)  # noqa: E711
    assert pickle.loads(pickle.dumps(x == 2)).numpy().tolist() == [False, True]
    with pytest.raises(gg.ShapeError):
        bool(x == x)
    with pytest.raises(gg.DTypeError, match="integer indices"):
        gg.get_rows(gg.tensor(np.eye(2)), x == 2)
