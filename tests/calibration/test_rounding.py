import numpy as np
import pytest

import ggjit as gg
from ggjit import dtypes
from ggjit.calibration.rounding import Feedback

FORMATS = ["q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_nl", "iq4_xs"]
FORMATS += ["mxfp4", "nvfp4", "q1_0", "q2_0", "tq1_0", "tq2_0"]
FORMATS += ["iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s"]
QUICK = ("q4_0", "iq4_nl", "q4_k")


def with_feedback(name, w, hessian):
    format = dtypes.dtype(name)
    return gg.from_bytes(Feedback(format, hessian.astype(np.float32)).round(w), format, w.shape)


@pytest.mark.parametrize("name", [pytest.param(n, marks=() if n in QUICK else pytest.mark.exhaustive) for n in FORMATS])
def test_feedback_lowers_the_error_of_the_product_even_within_one_block(name):
    random = np.random.default_rng(0)
    columns = max(dtypes.dtype(name).block, 32)
    x = random.standard_normal((2000, columns // 8)) @ random.standard_normal((columns // 8, columns))
    x += random.standard_normal(x.shape) * x.std() / 3
    w, hessian = random.standard_normal((24, columns), np.float32), x.T @ x
    plain = gg.tensor(w).astype(name, np.diag(hessian).astype(np.float32))
    ours, theirs = (np.square(x @ (w - each.numpy()).T).sum() for each in (with_feedback(name, w, hessian), plain))
    assert ours < 0.6 * theirs


def test_q8_0_has_the_codes_of_the_textbook_algorithm():
    """Each column is rounded, and the rest are then solved for by least squares."""
    random = np.random.default_rng(1)
    x = random.standard_normal((300, 96)) @ random.standard_normal((96, 96)) + random.standard_normal((300, 96))
    w, hessian = random.standard_normal((5, 96), np.float32), x.T @ x
    energy = np.diag(hessian).reshape(3, 32)
    order = [32 * block + at for block in np.argsort(-energy.mean(1)) for at in np.argsort(-energy[block])]
    expected = w.astype(np.float64)
    for turn, column in enumerate(order):
        if turn % 32 == 0:
            step = (abs(expected[:, order[turn : turn + 32]]).max(1) / 127).astype(np.float16).astype(np.float64)
        expected[:, column] = np.clip(np.rint(expected[:, column] / step), -127, 127) * step
        done, rest = order[: turn + 1], order[turn + 1 :]
        pull = hessian[np.ix_(rest, done)] @ (w - expected)[:, done].T
        expected[:, rest] = w[:, rest] + np.linalg.solve(hessian[np.ix_(rest, rest)], pull).T
    np.testing.assert_allclose(with_feedback("q8_0", w, hessian).numpy(), expected, atol=1e-6)


def test_solving_agrees_with_numpy():
    random = np.random.default_rng(2)
    x, rows = random.standard_normal((900, 544)) * random.uniform(0.1, 30, 544), random.standard_normal((3, 544))
    solved = Feedback(dtypes.dtype("q4_0"), (x.T @ x).astype(np.float32)).solve(rows.astype(np.float32))
    expected = np.linalg.solve(x.T @ x, rows.T).T
    assert np.linalg.norm(solved - expected) < 1e-4 * np.linalg.norm(expected)
