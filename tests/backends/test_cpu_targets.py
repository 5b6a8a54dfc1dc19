"""Instruction sets other than the host's best: run where the host can, else compiled and read."""

import re
from dataclasses import dataclass

import gguf
import numpy as np
import pytest

import ggjit as gg
from ggjit.backends.cpu import CpuDevice
from ggjit.backends.cpu.pool import runner_text
from ggjit.backends.cpu.target import Target, host
from ggjit.conformance.formats import FURTHER

X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
AVX2 = {"ssse3", "sse4.1", "avx", "avx2", "fma", "f16c"}
AVX512 = AVX2 | {"avx512f", "avx512bw", "avx512vl", "avx512dq", "avx512vnni"}


@dataclass(frozen=True)
class WithSoftwareVnni(Target):
    """Has VNNI's schedules and operands, but vpdpbusd is a function written from Intel's definition."""

    def assemble(self, text):
        n = self.lanes
        words, octets, wide = f"<{n} x i32>", f"<{4 * n} x i8>", f"<{4 * n} x i32>"
        lines = [f"%a = zext {octets} %x to {wide}", f"%b = sext {octets} %y to {wide}", f"%p = mul {wide} %a, %b"]
        for i in range(4):
            mask = ", ".join(f"i32 {4 * lane + i}" for lane in range(n))
            lines.append(f"%p{i} = shufflevector {wide} %p, {wide} poison, {words} <{mask}>")
            lines.append(f"%s{i + 1} = add {words} %s{i}, %p{i}")
        function = f"define internal {words} @vnni({words} %s0, {octets} %x, {octets} %y) {{\n"
        text = re.sub(r"declare .*vpdpbusd.*", "\n".join([function, *lines, f"ret {words} %s4 }}"]), text)
        return Target(self.triple, self.cpu, frozenset()).assemble(
            re.sub(r"llvm.x86.avx512.vpdpbusd.\d+", "vnni", text)
        )

    @property
    def key(self):
        return f"software vnni {self.lanes}"


def product(device, dtype):
    """A product with a remainder in rows and in tokens, and its expected value."""
    rng, kind = np.random.default_rng(0), gguf.GGMLQuantizationType[dtype.upper()]
    if dtype in FURTHER:
        raw = FURTHER[dtype].random(rng, 37 * 256)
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
        WithSoftwareVnni(host().triple, "x86-64", frozenset({"avx512vnni"})),
    ],
    ids=["sse2", "ssse3", "vnni"],
)
def test_products_are_right(target, dtype):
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


@pytest.mark.parametrize(
    ("triple", "cpu", "features", "pattern"),
    [
        (X86, "haswell", AVX2, r"vpmaddubsw.*ymm"),
        (X86, "alderlake", AVX2 | {"avxvnni"}, r"vpdpbusd.*ymm"),
        (X86, "icelake-server", AVX512, r"vpdpbusd.*zmm"),
        (ARM, "neoverse-n1", {"neon", "dotprod"}, r"sdot\s+v\d+\.4s"),
        (ARM, "neoverse-n2", {"neon", "dotprod", "i8mm"}, r"smmla\s+v\d+\.4s"),
        (ARM, "cortex-a72", {"neon"}, r"smlal2\s+v\d+\.8h"),
    ],
)
def test_each_instruction_set_gets_its_dot_product(triple, cpu, features, pattern):
    device = Reading(Target(triple, cpu, frozenset(features)))
    product(device, "q8_0")[0].tobytes()
    assert re.search(pattern, device.assembly)
    assert not re.search(r"^\s+(callq?|bl)\s", device.assembly, re.MULTILINE)  # nothing is left to a C library
    assert device.target.assemble(runner_text(device.target)).startswith(b"\x7fELF")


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
