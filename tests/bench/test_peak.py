import re
from functools import partial

import numpy as np
import pytest

from ggjit import lang
from ggjit.backends import get_device
from ggjit.backends.cpu import CpuDevice
from ggjit.backends.cpu.target import Target
from ggjit.bench import peak

X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
AVX2 = {"ssse3", "avx", "avx2"}
AVX512 = AVX2 | {"avx512f", "avx512bw", "avx512vl", "avx512vnni"}
# A processor, and its instructions with the products that each makes
TARGETS = {
    "avx2": (Target(X86, "znver3", frozenset(AVX2)), {"vpmaddubsw": 32}),
    "avx-vnni": (Target(X86, "alderlake", frozenset(AVX2 | {"avxvnni"})), {"vpdpbusd": 32}),
    "avx512-vnni": (Target(X86, "znver4", frozenset(AVX512)), {"vpdpbusd": 64}),
    "i8mm": (Target(ARM, "generic", frozenset({"neon", "dotprod", "i8mm"})), {"sdot": 16, "smmla": 32}),
}


@pytest.mark.parametrize(("target", "products"), TARGETS.values(), ids=TARGETS)
def test_the_loop_makes_every_product_that_is_counted_from_registers(target, products):
    for words, chains, paired in peak.forms(target.caps):
        kernel = lang.build("peak", target.caps, partial(peak.multiply, words, chains, paired))
        machine, module = target.optimize(CpuDevice(target).source(kernel))
        blocks = re.split(r"^\.LBB\w+:|^\s+(?:j\w+|b\.\w+)\s.*", machine.emit_assembly(module), flags=re.MULTILINE)
        (loop,) = (block for block in blocks if any(name in block for name in products))
        assert sum(loop.count(name) * n for name, n in products.items()) == words * chains * 4 * target.lanes
        spills = len(re.findall(r"\(%|\[(x|sp)", loop))
        assert spills <= 2 * chains * (target.dot == "avxvnni")  # with 16 registers, a sum may wait on the stack


def test_the_loop_computes_its_dot_products():
    cpu = get_device("cpu")
    (words, chains, _), lanes = peak.forms(cpu.caps)[0], cpu.caps.lanes
    start = np.random.default_rng(0).integers(0, 16, (words + chains, lanes, 4), np.uint8)
    results = cpu.allocate(4 * chains * lanes)
    peak.prepare(cpu, partial(peak.multiply, words, chains, False), cpu.upload(start.ravel()), results, 1, 3, 1)()
    states, codes = start[:chains].view(np.int8), start[chains:].astype(np.int32)
    for _ in range(3):
        running = codes[0] * (states + (words - 1) * codes[0])
        products = running if "dot_u8" in cpu.caps.features else codes.sum(axis=0) * states
        states = products.sum(2, np.int32, keepdims=True).view(np.int8)
    assert np.array_equal(cpu.read(results, results.nbytes).view(np.int8), states.ravel())


def test_the_peak_is_the_products_of_all_threads_over_the_time(monkeypatch):
    monkeypatch.setattr(peak, "median_seconds", lambda *_: 2)
    monkeypatch.setattr(peak, "forms", lambda _: [(2, 3, False), (2, 1, False)])
    cpu = get_device("cpu")
    assert peak.peak_products(cpu, 5) == 5 * peak.TASKS_PER_THREAD * peak.ROUNDS * 2 * 3 * 4 * cpu.caps.lanes / 2
