import numpy as np
import pytest

import ggjit as gg
from ggjit.backends import get_device
from ggjit.runtime.adapter_scales import Offsets, tracing_with


@pytest.mark.parametrize("shape", [(2, 12), (2, 3, 4)])
def test_every_stream_of_a_wanted_row_gets_its_tokens_share(shape):
    scales, vector = np.arange(6, dtype=np.float32).reshape(3, 2), np.array([1, -2, 3, 4], np.float32)
    x = gg.tensor(np.ones(shape, np.float32))
    with tracing_with({get_device(): (gg.tensor(scales), gg.tensor(np.array([2, 0], np.int32)))}):
        steered = Offsets(((1, gg.tensor(vector)),)).added(x, x).numpy()
    np.testing.assert_array_equal(steered.reshape(2, 3, 4), np.ones((2, 3, 4)) + scales[[2, 0], 1, None, None] * vector)
