"""Instruction sets other than the host's best: run where the host can, else compiled and read."""

import re
from contextlib import closing

import gguf
import numpy as np
import pytest
from support import numpy_llama, qemu, tiny
from support.software_vnni import AVX512_VNNI, WithSoftwareVnni

import ggjit as gg
from ggjit import conformance
from ggjit.backends.cpu import CpuDevice
from ggjit.backends.cpu.pool import runner_text
from ggjit.backends.cpu.target import Target, host
from ggjit.conformance.formats import OTHER_FORMATS
from ggjit.weights.convert import open_model

X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
AVX2 = {"ssse3", "sse4.1", "avx", "avx2", "fma", "f16c"}
AVX512 = AVX2 | {"avx512f", "avx512bw", "avx512vl", "avx512dq", "avx512vnni"}
# A processor with each instruction set, and the instruction that its quantized products must use.
SETS = {
    "avx2": (Target(X86, "haswell", frozenset(AVX2)), r"vpmaddubsw.*ymm"),
    "avx-vnni": (Target(X86, "alderlake", frozenset(AVX2 | {"avxvnni"})), r"\{vex\}\s+vpdpbusd.*ymm"),
    "avx512-vnni": (Target(X86, "icelake-server", frozenset(AVX512)), r"vpdpbusd.*zmm"),
    "neon": (Target(ARM, "cortex-a72", frozenset({"neon"})), r"sm(lal|ull)2?\s+v\d+\.8h"),
    "dotprod": (Target(ARM, "cortex-a76", frozenset({"neon", "dotprod"})), r"[su]dot\s+v\d+\.4s"),
    "i8mm": (Target(ARM, "generic", frozenset({"neon", "dotprod", "i8mm", "lse"})), r"mmla\s+v\d+\.4s"),
}
CALL = r"^\s+(callq?|blr?)\s"
SPILL = r"[xyz]mm\d+, \S*\(%rsp\)|\b(str|stur|stp)\s+q\d+.*\[sp"
ONE_LANE = r"vp(extr|insr)|v(extract|insert)ps|vfn?m\w+ss\s|\b[su]?mov\s+[wx]\d+, v|\bfn?m\w+\s+s\d"


def product(device, dtype):
    """A product with a remainder in rows and in tokens, and its expected value."""
    rng, kind = np.random.default_rng(0), gguf.GGMLQuantizationType[dtype.upper()]
    if dtype in OTHER_FORMATS:
        raw = OTHER_FORMATS[dtype].random(rng, 37 * 256)
    else:
        raw = gg.tensor(rng.standard_normal((37, 256)), dtype).tobytes()
    w = gguf.quants.dequantize(np.frombuffer(raw, np.uint8).reshape(37, -1), kind)
    x = rng.integers(-127, 128, (33, 256)).astype(np.float32)
    x[:, ::32] = 127  # so that rounding to int8 is exact
    return gg.mul_mat(gg.from_bytes(raw, dtype, w.shape, device), gg.tensor(x, device=device)), x @ w.astype(
        np.float64
    ).T


@pytest.mark.skipif(not host().is_x86, reason="needs an x86-64 host")
@pytest.mark.parametrize("dtype", ["q4_0", "q8_0", "q6_k", "iq4_nl", "iq2_xxs", "f16"])
@pytest.mark.parametrize(
    "target",
    [
        Target(host().triple, "x86-64", frozenset()),
        Target(host().triple, "x86-64", frozenset({"ssse3"})),
        AVX512_VNNI,
    ],
    ids=["sse2", "ssse3", "vnni"],
)
def test_matmuls_are_right(target, dtype):
    got, expected = product(CpuDevice(target), dtype)
    assert np.abs(got.numpy() - expected).max() < 1e-5 * np.abs(expected).max()


class Reading(CpuDevice):
    """Keeps each kernel's assembly, and runs nothing."""

    assembly = ""

    def compile(self, kernel):
        if kernel.name == "mul_mat":
            machine, module = self.target.optimize(self.source(kernel))
            self.assembly = machine.emit_assembly(module)
        return 0

    def record(self, launches):
        return type("Idle", (), {"run": lambda *_: None})()


@pytest.mark.parametrize(("target", "pattern"), SETS.values(), ids=SETS)
def test_each_instruction_set_gets_its_dot_product(target, pattern):
    device = Reading(target)
    product(device, "q8_0")[0].tobytes()
    assert re.search(pattern, device.assembly)
    assert not count(CALL, device.assembly)  # nothing is left to a C library
    assert device.target.assemble(runner_text(device.target)).startswith(b"\x7fELF")


@pytest.mark.parametrize("triple", [ARM, "arm64-apple-darwin23", "aarch64-pc-windows-msvc"])
def test_arm_counts_ticks_with_a_register_that_programs_may_read(triple):
    target = Target(triple, "generic", frozenset({"neon", "perfmon"}))
    machine, module = target.optimize(runner_text(target))
    assert set(re.findall(r"mrs\s+x\d+, (\w+)", machine.emit_assembly(module))) == {"CNTVCT_EL0"}


@pytest.mark.parametrize(
    ("triple", "cpu", "features", "pattern"),
    [
        (X86, "haswell", AVX2, r"vpshufb.*ymm"),
        (X86, "icelake-server", AVX512, r"vpshufb.*zmm"),
        (ARM, "cortex-a72", {"neon"}, r"tbl\s+v\d+\.16b"),
    ],
)
def test_each_instruction_set_gets_its_byte_lookup(triple, cpu, features, pattern):
    device = Reading(Target(triple, cpu, frozenset(features)))
    product(device, "iq4_nl")[0].tobytes()
    assert re.search(pattern, device.assembly)


def inner_loops(assembly):
    """The instructions from a label to a jump back to it, with no label between."""
    return [found[2] for found in re.finditer(r"^(\.LBB\w+):\n((?:[^.\n].*\n)+?)\t[jbct].*\1$", assembly, re.M)]


def count(pattern, text):
    return len(re.findall(pattern, text, re.MULTILINE))


class Listing(Reading):
    """Keeps the assembly of every kernel of a model's pass."""

    def __init__(self, target):
        super().__init__(target)
        self.kernels = {}

    def compile(self, kernel):
        wanted = kernel.name == "mul_mat" or "attention" in kernel.name or "norm_mul_quantize" in kernel.name
        if wanted and kernel.digest not in self.kernels:
            machine, module = self.target.optimize(self.source(kernel))
            self.kernels[kernel.digest] = kernel.name, machine.emit_assembly(module)
        return 0

    def take(self, name):
        """That of the first kernel with such a name, which is then forgotten."""
        return self.kernels.pop(next(key for key, (its, _) in self.kernels.items() if name in its))[1]


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return tiny.build(tmp_path_factory.mktemp("wide"), "wide", layers=1)


@pytest.mark.exhaustive
@pytest.mark.slow
@pytest.mark.parametrize(("target", "dot"), SETS.values(), ids=SETS)
def test_a_models_inner_loops_are_whole_vectors_in_registers(target, dot, wide):
    device = Listing(target)
    floats = r"fmla\s+v\d+\.4s" if target.is_arm else rf"vfmadd\d+ps.*{'z' if target.lanes == 16 else 'y'}mm"

    def check(assembly, instruction):
        assert not count(CALL, assembly)
        loops = [loop for loop in inner_loops(assembly) if count(instruction, loop) >= 4]
        assert any(not count(ONE_LANE, loop) and 4 * count(SPILL, loop) <= count(instruction, loop) for loop in loops)

    for dtype in ("q4_0", "q8_0", "q4_k", "q6_k", "f16"):
        w = gg.from_bytes(gg.tensor(np.ones((64, 512), "f4"), dtype).tobytes(), dtype, (64, 512), device)
        multiply = gg.compile(lambda x, w=w: gg.mul_mat(w, x), dynamic={0: {0: gg.dim("tokens", 512)}})
        multiply.program(gg.tensor(np.ones((1, 512), "f4"), device=device))
        for instruction in (dot.replace("mmla", "sdot").replace("zmm", "ymm"), dot):  # for one token, and for many
            check(device.take("mul_mat"), floats if dtype == "f16" else instruction)
    gg.load(wide, "q8_0", device).close()
    check(device.take("attention"), floats)
    rounding = device.take("quantize")
    assert count(r"frintn\s+v|fcvtns\s+v|v(round|rndscale)ps|vcvtps2dq", rounding)
    assert not count(CALL + r"|frintn\s+s|v(round|rndscale)ss", rounding)


@pytest.fixture(scope="module", params=["neon", "dotprod", "i8mm", "avx-vnni", "avx512-vnni"])
def foreign(request, tmp_path_factory):
    """Arm's machine code runs under qemu. That has no VNNI, so there a function stands in for the one instruction."""
    target = SETS[request.param][0]
    if target.is_arm:
        model = "max" if target.cpu == "generic" else target.cpu
        with closing(qemu.Emulated(target, model, tmp_path_factory.mktemp("qemu"))) as device:
            yield device
    elif host().features >= AVX2:
        features = target.features if target.lanes == 8 else frozenset({"avx512vnni"})
        yield CpuDevice(WithSoftwareVnni(host().triple, "x86-64", features))
    else:
        pytest.skip("needs a host with AVX2")


@pytest.mark.exhaustive
@pytest.mark.slow
@pytest.mark.xdist_group("foreign")
class TestOnOtherProcessors:
    @pytest.mark.parametrize("dtype", ["q8_0", "q4_k"])  # the model has Q4_0 and Q6_K
    def test_matmuls_are_right(self, foreign, dtype):
        got, expected = product(foreign, dtype)
        assert np.abs(got.numpy() - expected).max() < 1e-5 * np.abs(expected).max()

    def test_a_model_is_as_accurate_as_on_the_host_and_the_same_in_any_batch(self, foreign, wide):
        file, ids = open_model(wide, "q4_0"), tiny.IDS[:35]
        expected = numpy_llama.logits(file.metadata, {name: x.numpy() for name, x in file.tensors.items()}, ids)
        with gg.load(wide, "q4_0", foreign) as model, gg.load(wide, "q4_0", "cpu") as cpu:
            logits = model.logits(ids)
            assert np.linalg.norm(logits - expected) < 1.25 * np.linalg.norm(cpu.logits(ids) - expected)
            for length in (1, 3):
                assert np.array_equal(model.logits(ids[:length]), logits[:length])

    def test_experts_conform(self, foreign):
        cases = [each for each in conformance.select(conformance.Level.TINY) if each.op == "MUL_MAT_ID"]
        assert {each.failure for each in conformance.sweep(foreign, cases)} == {None}


@pytest.mark.exhaustive
@pytest.mark.xdist_group("foreign")
def test_every_op_conforms_on_other_processors(foreign):
    outcomes = conformance.sweep(foreign, conformance.select(conformance.Level.QUICK))
    assert [f"{each.case}: {each.failure}" for each in outcomes if each.failure] == []
