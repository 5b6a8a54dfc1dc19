"""Tensors of more than 2 GiB, whose offsets do not fit 32 bits."""

import numpy as np
import pytest

import ggjit as gg

pytestmark = [pytest.mark.exhaustive, pytest.mark.slow]

ROWS, COLUMNS = 33_000, 16_411  # of i32: 2.02 GiB
LAST = slice(ROWS - 3, ROWS)


def numbered(device):
    """Element (i, j) is i * COLUMNS + j, mostly far above 2^24."""
    return gg.tensor(np.arange(ROWS * COLUMNS, dtype=np.int32).reshape(ROWS, COLUMNS), device=device)


def expected(rows, columns):
    return np.arange(ROWS)[rows, None] * COLUMNS + np.arange(COLUMNS)[columns]


@pytest.mark.parametrize(
    ("copy", "undo"),
    [
        (lambda x: gg.cont(x.T), lambda y: y.T),
        (lambda x: gg.cont(x[::-1, ::-1]), lambda y: y[::-1, ::-1]),
        (lambda x: gg.concat([x[:, 7:], x[:, :7]], 1), lambda y: np.roll(y, 7, 1)),
    ],
    ids=["transposed", "reversed", "joined"],
)
def test_a_whole_strided_copy(copy, undo):
    found = undo(copy(numbered("cpu")).numpy())
    for start in range(0, ROWS, 1000):
        rows = slice(start, start + 1000)
        assert np.array_equal(found[rows], expected(rows, slice(None)))


def test_more_than_two_to_the_31_elements():
    pattern = np.arange(-125, 126, dtype=np.int8)
    rows = 2**31 // len(pattern) + 9
    found = gg.cont(gg.repeat(gg.tensor(pattern), (rows, len(pattern)))[:, ::-1]).numpy()
    assert all((part == pattern[::-1]).all() for part in np.array_split(found, 64))


def test_reads_and_writes_at_the_far_end(device):
    """WebGPU addresses memory in 32 bits, so there the answer is an error."""
    if "i64" not in (caps := gg.backends.get_device(device).caps).features or not caps.wide_index:
        with pytest.raises(gg.OutOfMemoryError):
            gg.cont(numbered(device)[LAST, ::7]).numpy()
        return
    x, ids = numbered(device), gg.tensor(list(range(ROWS)[LAST]), device=device)
    np.testing.assert_array_equal(gg.cont(x[::-997, ::-7].T).numpy().T, expected(np.s_[::-997], np.s_[::-7]))
    np.testing.assert_array_equal(gg.get_rows(x, ids).numpy(), expected(LAST, slice(None)))
    np.testing.assert_array_equal(gg.sum_rows(x[LAST, -3:]).numpy()[:, 0], expected(LAST, np.s_[-3:]).sum(1))
    written = gg.compile(gg.set_rows, donate=0)(x, x[:3], ids)
    np.testing.assert_array_equal(written[LAST].numpy(), expected(slice(3), slice(None)))
