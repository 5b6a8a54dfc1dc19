import numpy as np
import pytest

import ggjit as gg
from ggjit.graph.dims import bound, multiple, quotient, resolve

M, N = gg.dim("m", 5), gg.dim("n", 7)


def test_sums_of_varying_sizes_have_one_spelling():
    assert (M + 2) * (N + M) == M * M + 2 * N + N * M + M * 2
    assert (M + 3) + -3 == M
    assert resolve((M + 2) * (N + M), {M.symbols[0]: 3, N.symbols[0]: 0}) == 15
    assert bound((M + 2) * N) == 49
    assert multiple(12 * M + 8) == 4
    with pytest.raises(gg.ShapeError, match="varying"):
        M + -1


def test_only_exact_quotients_exist():
    sizes = [M, N + 1, 2 * M + 3 * N, M * N + 4, 6]
    for a in sizes:
        for b in sizes:
            assert quotient(a * b, b) == a
            assert quotient(a * b + 1, b) is None


def test_a_varying_axis_joins_a_fixed_one():
    fixed = np.arange(6, dtype=np.float32).reshape(3, 2)
    join = gg.compile(lambda x: gg.concat([x, gg.tensor(fixed)]).reshape(-1, 1, 2), dynamic={0: {0: N}})
    for rows in (0, 4):
        x = np.full((rows, 2), 9, np.float32)
        np.testing.assert_array_equal(join(gg.tensor(x)).numpy()[:, 0], np.concatenate([x, fixed]))
