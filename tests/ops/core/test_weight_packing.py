import mmap
import subprocess
import sys

import numpy as np
import pytest

import ggjit as gg
from ggjit.graph.plan_cache import PlanCache
from ggjit.ops.core import weight_packing
from ggjit.ops.core.creation import from_mapping, materialize

PEAK = """
import re, sys
import ggjit as gg
from ggjit.gguf.files import as_path, map_file
from ggjit.ops.core.creation import from_mapping
from ggjit.ops.core.weight_packing import materialize_packed

def peak():
    return 1024 * int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1])

data, offset, kind = map_file(as_path(sys.argv[1])), int(sys.argv[2]), gg.tensor([0.0] * 32, sys.argv[3]).dtype
materialize_packed([from_mapping(data, offset, kind, (64, 4096))])
before = peak()
materialize_packed([from_mapping(data, offset, kind, ((len(data) - offset) // kind.nbytes(4096), 4096))])
print(peak() - before)
"""


@pytest.mark.parametrize("dtype", ["q4_0", "q6_k", "f16"])
@pytest.mark.parametrize("experts", [(), (5,)])
def test_pieces_make_the_same_tensor(monkeypatch, dtype, experts):
    monkeypatch.setattr(weight_packing, "PIECE_BYTES", 3000)
    arrays = [np.random.default_rng(rows).normal(size=(*experts, rows, 256)).astype(np.float32) for rows in (43, 9)]
    parts = [gg.tensor(array, dtype) for array in arrays]
    raw = [np.frombuffer(part.tobytes(), np.uint8).reshape(*part.shape[:-1], -1) for part in parts]
    stacked = weight_packing.materialize_packed([parts[0], gg.dup(parts[1])])
    assert stacked.tobytes() == np.concatenate(raw, axis=-2).tobytes()


def test_graphs_of_one_form_share_a_plan_but_no_values():
    plans, a, b = PlanCache(), gg.tensor([1.0, 2.0, 4.0]), gg.tensor([8.0, 16.0, 32.0])
    graphs = [a - b, b - a, a - a, a + b, a[1:] - b[1:], a[:2] - b[1:], gg.scale(a, 2.0), gg.scale(a, 3.0)]
    expected = [[-7, -14, -28], [7, 14, 28], [0, 0, 0], [9, 18, 36], [-14, -28], [-15, -30], [2, 4, 8], [3, 6, 12]]
    kept = [materialize(x, plans=plans) for x in graphs]
    assert [x.numpy().tolist() for x in kept] == expected
    assert len(plans._plans) == len(graphs) - 2


@pytest.mark.parametrize("offset", [2, 8, 14])
def test_a_tensor_that_a_file_does_not_align_is_read_in_place(offset):
    values, memory = np.arange(96, dtype=np.float16).reshape(3, 32), mmap.mmap(-1, 4096)
    x = from_mapping(memory, offset, "f16", (3, 32))
    memory[offset : offset + values.nbytes] = values.tobytes()
    np.testing.assert_array_equal(x.numpy(), values)
    np.testing.assert_array_equal(gg.mul_mat(x, gg.tensor(np.eye(32, dtype=np.float32))).numpy(), values.T)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(("dtype", "offset"), [("q4_0", 0), ("bf16", 8)])
def test_a_large_matrix_is_not_held_twice(tmp_path, dtype, offset):
    size = 192 << 20
    with open(tmp_path / "zeros", "wb") as file:
        file.truncate(size)
    command = [sys.executable, "-c", PEAK, file.name, str(offset), dtype]
    assert 0.8 * size < int(subprocess.run(command, capture_output=True, check=True).stdout) < 1.4 * size
