import re

import numpy as np
import pytest

import ggjit as gg


def layer(w, x):
    return gg.silu(gg.mul_mat(w, gg.rms_norm(x, 1e-5)) + 1)


@pytest.fixture
def operands():
    rng = np.random.default_rng(0)
    return gg.tensor(rng.normal(size=(8, 64)), "q4_0"), gg.tensor(rng.normal(size=(3, 64)), "f32")


def test_it_prints_what_is_fused_into_each_kernel(operands):
    program = gg.Program(layer(*operands))
    assert program.kernels == ["rms_norm_quantize", "mul_mat_add_silu"]
    assert str(program).splitlines() == [
        "stored0: f32[3, 64]",
        "stored1: q4_0[8, 64]",
        "t0: i32[3, 20] = rms_norm_quantize <- rms_norm(stored0, 1e-05)",
        "out0: f32[3, 8] = mul_mat_add_silu <- silu(add(result, 1.0)), stored1, t0",
    ]


def test_the_source_is_the_devices_own(device):
    x = gg.tensor([1.0, 2.0], device=device)
    marker = {"cpu": "define void @", "opencl": "kernel void", "cuda": "__global__"}.get(
        device.split("/")[0], "@compute"
    )
    assert marker in gg.Program(x + x).source()


def test_dot_has_an_edge_for_each_operand(operands, tmp_path):
    program = gg.compile(layer).program(*operands)
    program.write_dot(tmp_path / "graph.dot")
    text = (tmp_path / "graph.dot").read_text()
    assert text.startswith("digraph ")
    assert set(re.findall(r"(\w+) -> (\w+);", text)) == {("in1", "t0"), ("in0", "out0"), ("t0", "out0")}
    with pytest.raises(gg.FileError, match="cannot write"):
        program.write_dot(tmp_path / "absent" / "graph.dot")


def test_a_quantized_argument_is_repacked_once_and_not_in_each_call(operands):
    w, x = operands
    raw, step = w.tobytes(), gg.compile(layer)
    wanted = layer(gg.from_bytes(raw, "q4_0", w.shape), x).numpy()
    for given in (w, w, gg.from_bytes(raw, "q4_0", (4, 128)).reshape(8, 64), gg.concat([w, w])[8:]):
        np.testing.assert_array_equal(step(given, x).numpy(), wanted)
        assert len(step.program(given, x).kernels) == 2
        assert given.tobytes() == raw


def test_a_stored_tensor_has_no_kernels_and_looking_donates_nothing(operands):
    assert gg.Program(*operands).kernels == []
    write = gg.compile(gg.set_rows, donate=0)
    table = gg.tensor(np.zeros((4, 64), np.float32))
    assert write.program(table, operands[1], gg.tensor([0, 1, 2])).kernels == ["set_rows"]
    assert not table.numpy().any()
