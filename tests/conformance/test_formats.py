import numpy as np
import pytest

from ggjit.conformance.formats import BLOCKS


@pytest.mark.parametrize("name", BLOCKS)
def test_random_blocks_are_finite_and_varied(name):
    values = BLOCKS[name].decode(BLOCKS[name].random(np.random.default_rng(0), 8 * 512), (8, 512))
    assert np.isfinite(values).all()
    assert len(np.unique(values)) > 20
