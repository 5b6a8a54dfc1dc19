import gguf
import numpy as np
import pytest
from support import encoders

import ggjit as gg
from ggjit import dtypes, lang
from ggjit.dtypes.encoding import Run
from ggjit.dtypes.scale_search import Weighted

SCALE, SUBSCALE = 2.0**-4, 5
# The value of a codebook's 1 when the scale and the subscale's factor are 1.
UNITS = {"iq1_s": 1, "iq1_m": 1, "iq2_xxs": 1 / 8, "iq2_xs": 1 / 8, "iq2_s": 1 / 8, "iq3_xxs": 1 / 4, "iq3_s": 1}
NAMES = [pytest.param(name, marks=encoders.marks(name)) for name in encoders.CODEBOOKS]


def decoded(tensor, name):
    raw = np.frombuffer(tensor.tobytes(), np.uint8)
    return gguf.dequantize(raw, gguf.GGMLQuantizationType[name.upper()]).reshape(tensor.shape)


def with_fixed_scales(name):
    """The format, encoding each octet by `nearest`. A number that is not as `nearest` says overflows."""

    def encode(self, block, x, importance):
        scale, subscale = lang.const(SCALE, lang.F32), lang.const(SUBSCALE | 8 * (name == "iq1_s"), lang.I32)
        codes, values = Run.empty(32, lang.I32), Run.empty(256)
        with lang.rolled(32) as octet:
            codes[octet] = self.nearest(Weighted(x, importance).part(octet, 8), scale, subscale, values.part(octet, 8))
        self.store(block, scale, Run.empty(256 // self.group, lang.I32).fill(lambda _: subscale), codes)
        with lang.rolled(256) as at, lang.when(abs(self.element(block, at) - values[at]) > 1e-6):
            lang.report_overflow()

    return type(name, (type(dtypes.dtype(name)),), {"encode": encode})(256)


@pytest.mark.parametrize("name", NAMES)
def test_nearest_finds_the_best_point_of_all(name):
    theirs = getattr(gguf.quants, name.upper())
    theirs.init_grid()
    points = theirs.grid.reshape(theirs.grid_shape) * SCALE * (2 * SUBSCALE + 1) * UNITS[name]
    rng, step = np.random.default_rng(0), points.max()
    x, weights = np.float32([rng.normal(0, step / 2, (2, 256)), rng.lognormal(0, 2, (2, 256))])
    values = decoded(gg.tensor(x).astype(with_fixed_scales(name), weights), name)

    if name.startswith("iq1"):
        points, target = np.concatenate([points - step / 8, points + step / 8][: 1 + (name == "iq1_m")]), x
    else:
        wrong = (np.sign(values) != np.sign(x)).reshape(-1, 8).sum(1)
        odd = (x < 0).reshape(-1, 8).sum(1) % 2
        np.testing.assert_array_equal(wrong, 0 if name.endswith("_s") else odd)
        target = x * np.sign(values)
    target, weights, misses = (each.reshape(-1, 1, points.shape[1]) for each in (target, weights, values - x))
    least = (weights * (target - points) ** 2).sum(2).min(1)
    np.testing.assert_allclose((weights * misses**2).sum((1, 2)), least, rtol=1e-4)


@pytest.mark.parametrize("name", NAMES)
def test_awkward_blocks(name):
    rng = np.random.default_rng(0)
    x, importance = rng.normal(size=(7, 256)).astype("f"), np.ones((7, 256), "f")
    x[0], x[1], x[2, 77], x[3, :128], x[4] = 0, -2.5, 1e4, 0, x[4] * 1e-30
    importance[5], importance[6, 1:] = 0, 0
    values = decoded(gg.tensor(x).astype(name, importance), name)
    assert not values[[0, 4]].any()
    np.testing.assert_allclose([*values[1], values[6, 0]], [*x[1], x[6, 0]], rtol=2e-3)
    left = np.square(values - x).sum(1)[[2, 3, 5]] / np.square(x).sum(1)[[2, 3, 5]]
    np.testing.assert_array_less(left, [1, 0.25, 0.25])  # with no level of 0, an outlier spoils its whole group


def test_one_column_that_matters_far_more_than_the_rest_does_not_spoil_them():
    x, importance = np.random.default_rng(0).normal(size=(16, 256)).astype("f"), np.ones(256, "f")
    importance[9] = 1e8
    misses = np.square(decoded(gg.tensor(x).astype("iq3_xxs", importance), "iq3_xxs") - x)
    assert misses[:, 9].max() < 1e-5
    assert misses[:, 8:16].mean() < 4 * misses[:, 32:].mean()


@pytest.mark.exhaustive
@pytest.mark.slow
def test_every_device_searches_as_the_cpu_does(device):
    x = np.random.default_rng(0).normal(size=(4, 512)).astype("f")
    errors = [np.square(gg.tensor(x, "f32", each).astype("iq1_m").numpy() - x).mean() for each in (device, "cpu")]
    np.testing.assert_allclose(*errors, rtol=0.01)
