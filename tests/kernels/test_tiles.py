"""One program reaches the kernel for each size, on GPUs with and without tensor cores."""

import numpy as np
import pytest
from support import compiled_only, devices, tiny

import ggjit as gg
from ggjit.conformance.cases.matmul import in_f32, on_whole_numbers, whole_numbers
from ggjit.graph import Node, placeholder, program, trace_program
from ggjit.lang.ir import Op, walk
from ggjit.ops.core.tensor import of_node
from ggjit.ops.paged_attention import Paging, page_shape, paged_attention

LONG = [pytest.mark.exhaustive, pytest.mark.slow]


@pytest.fixture
def launched(monkeypatch):
    """The kernels that have had tasks."""
    from ggjit.backends.cuda.runtime import CudaRecording

    devices.need("cuda")
    kernels, prepare = [], CudaRecording.prepare

    def noting(recording, *arguments):
        prepare(recording, *arguments)
        kernels.extend(each.kernel for each, tasks in zip(recording.launches, recording.tasks, strict=True) if tasks)

    monkeypatch.setattr(CudaRecording, "prepare", noting)
    return kernels


@pytest.mark.parametrize(
    ("dtype", "rows", "columns", "forms"),
    [
        ("q4_k", 133, 768, 3),
        pytest.param("q6_k", 260, 4352, 3, marks=LONG),
        pytest.param("q4_0", 2052, 608, 3, marks=LONG),
        pytest.param("bf16", 132, 136, 2, marks=LONG),
    ],
)
def test_a_matmul_for_any_count_of_tokens(launched, dtype, rows, columns, forms):
    random = np.random.default_rng(0)
    w = gg.tensor(random.standard_normal((rows, columns)), dtype).to("cuda")
    exact, run = w.numpy().astype(float), gg.compile(lambda x: gg.mul_mat(w, x), dynamic={0: {0: gg.dim("n", 512)}})
    for tokens in (1, 2, 7, 45, 129):
        x = (
            whole_numbers(random, (tokens, columns))
            if forms == 3
            else random.standard_normal((tokens, columns), np.float32)
        )
        expected = (on_whole_numbers if forms == 3 else in_f32)(exact, x)
        assert np.all(np.abs(run(gg.tensor(x, "f32", "cuda")).numpy() - expected.values) <= expected.slack)
    products = [kernel.digest for kernel in launched if kernel.name == "mul_mat"]
    assert (len(products), len(set(products))) == (5, forms)


@pytest.mark.exhaustive
@pytest.mark.slow
@pytest.mark.parametrize(("largest", "bits"), [(program.LARGEST_32, 32), (1000, 64)])
def test_attention_takes_64_bit_indices_only_for_a_large_cache(launched, monkeypatch, tmp_path, largest, bits):
    monkeypatch.setattr(program, "LARGEST_32", largest)
    with gg.load(tiny.build(tmp_path, "bf16"), device="cuda") as model:
        assert tiny.logits_error(model.logits(tiny.IDS), "bf16") < 2e-3
    assert {kernel.index.bits for kernel in launched if "attention" in kernel.name} == {bits}


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
def test_a_dense_matmul_keeps_the_range_and_precision_of_f32_inputs(launched, dtype):
    random = np.random.default_rng(0)
    w = gg.tensor(np.abs(random.standard_normal((19, 72))) + 0.01, dtype).to("cuda")
    x = np.abs(random.standard_normal((12, 72))) * 10.0 ** np.linspace(-30, 30, 12)[:, None]
    x[3, :64] *= 1e20  # the next 64 columns have a scale of their own
    x[5, 7], x[6, 70] = np.inf, np.nan
    x = x.astype(np.float32)
    result, expected = gg.mul_mat(w, gg.tensor(x, device="cuda")).numpy(), in_f32(w.numpy().astype(float), x)
    finite = np.isfinite(x).all(1)
    assert np.all(np.abs(result[finite] - expected.values[finite]) <= expected.slack[finite])
    np.testing.assert_array_equal(result[~finite], expected.values[~finite])
    assert {node.attr for kernel in launched[-1:] for node in walk(kernel.body) if node.op is Op.MATRIX} == {dtype}


@pytest.mark.xdist_group("webgpu")
def test_a_prompt_shares_workgroups_without_tensor_cores():
    """Eight tokens of four heads make a task, with half as many splits. A single token has a kernel of its own."""
    device, tokens = compiled_only.Idle(devices.need("webgpu")), gg.dim("tokens", 512)
    shapes = [
        ("f32", (tokens, 32, 128)),
        ("f16", (16, *page_shape(8, 128))),
        *[("i32", (tokens,))] * 2,
        ("i32", (1, 16)),
    ]
    nodes = [placeholder(Node(device, gg.dtypes.dtype(dtype), shape)) for dtype, shape in shapes]
    q, cache, *paging = map(of_node, nodes)
    traced = trace_program(nodes, [paged_attention(q, cache, Paging(*paging), 0.1)._ref.node], [])
    (one, for_one), (many, for_many) = (compiled_only.launched(traced, count)[0] for count in (1, 512))
    assert one.digest != many.digest
    assert for_many == for_one * 512 // 8 // 2
