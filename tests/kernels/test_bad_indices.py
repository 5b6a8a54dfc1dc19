import numpy as np
import pytest

import ggjit as gg
from ggjit.backends import get_device
from ggjit.graph import realize


def test_a_write_through_a_bad_index_changes_no_other_row(device):
    table = gg.tensor(np.zeros((3, 5), np.float32), device=device)
    buffer = realize(table._ref.node).buffer
    rows, ids = gg.tensor(np.ones((2, 5), np.float32), device=device), gg.tensor([2, 7], device=device)
    with pytest.raises(gg.RangeError, match="index 7"):
        gg.compile(gg.set_rows, donate=0)(table, rows, ids)
    assert get_device(device).read(buffer, 60).view(np.float32).tolist() == [0] * 10 + [1] * 5
