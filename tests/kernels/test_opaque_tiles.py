"""Vulkan's cooperative matrices: lavapipe's own, and real cards' shapes put together from those."""

import itertools
from dataclasses import replace
from functools import reduce

import numpy as np
import pytest
from support import devices

import ggjit as gg
from ggjit.backends import get_device
from ggjit.backends.vulkan import runtime
from ggjit.conformance.cases.matmul import in_f32, on_whole_numbers, whole_numbers
from ggjit.lang import intrinsics
from ggjit.lang.ir import Op
from ggjit.ops.paged_attention import self_test

SLOW = [pytest.mark.exhaustive, pytest.mark.slow]
pytestmark = pytest.mark.xdist_group("vulkan")
CARDS = {
    "NVIDIA": (32, (("f16", 16, 16, 16), ("i8", 16, 16, 32))),
    "AMD": (32, (("f16", 16, 16, 16), ("i8", 16, 16, 16))),
    "Intel": (16, (("f16", 8, 16, 16), ("i8", 8, 16, 32))),
    "narrow": (32, (("f16", 16, 8, 16), ("i8", 16, 8, 32))),
}


@pytest.fixture
def vulkan():
    if "llvmpipe" not in get_device(devices.need("vulkan")).info().hardware:
        pytest.skip("needs lavapipe")
    return "vulkan"


def check_product(device, dtype, tokens, has_tiles=True):
    random = np.random.default_rng(0)
    w = gg.tensor(random.standard_normal((70, 768)), dtype).to(device)
    x = whole_numbers(random, (tokens, 768)).astype(np.float32)
    if dtype == "f16":  # far outside its range, and with more bits than it has
        x = (random.standard_normal(x.shape) * 10.0 ** np.linspace(-30, 30, tokens)[:, None]).astype(np.float32)
    y = gg.mul_mat(w, gg.tensor(x, "f32", device))
    assert ("OpCooperativeMatrixMulAddKHR" in gg.Program(y).source()) == has_tiles
    expected = (in_f32 if dtype == "f16" else on_whole_numbers)(w.numpy().astype(float), x)
    assert np.all(np.abs(y.numpy() - expected.values) <= expected.slack)


@pytest.mark.parametrize("has_tiles", [True, pytest.param(False, marks=SLOW)])
def test_a_q4_k_product_of_200_tokens(vulkan, has_tiles):
    check_product(vulkan + "/no-matrix" * (not has_tiles), "q4_k", 200, has_tiles)


class Composed(runtime.Renderer):
    """A tile is a list of 8 by 8 tiles, row by row. Each of a warp's real subgroups computes all of it."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._wide = set()

    def type(self, type):
        return super().type(replace(type, tile=(type.tile[0], 8, 8)) if type.tile else type)

    def lanes(self, node):
        is_tile = node.op is Op.CONST and node.type.tile
        return super().lanes(node) * (node.type.tile[1] * node.type.tile[2] // 64 if is_tile else 1)

    def offsets(self, node, type, start):
        pitch, by_columns = (arg.attr[0] for arg in node.args[-2:])
        down, across = (type.bits // 8, pitch) if by_columns else (pitch, type.bits // 8)
        corners = itertools.product(range(0, type.tile[1], 8), range(0, type.tile[2], 8))
        return [self.plus(start, row * down + column * across, self.kernel.index) for row, column in corners]

    def values(self, node, args):
        if not node.type.tile or node.op is Op.VAR:
            return super().values(node, args)
        if node.op is Op.TILES:
            return [self.expression(node, node.type, [at]) for at in self.offsets(node, node.type, *args[0])]
        if node.op is not Op.MATRIX:
            return [self.expression(node, node.type, list(parts)) for parts in zip(*args, strict=True)]
        (a, b, sums), depth, across = args, node.args[0].type.tile[2] // 8, node.type.tile[2] // 8

        def add(n):
            pairs = zip(a[n // across * depth :][:depth], b[n % across :: across], strict=True)
            return reduce(lambda total, pair: self.expression(node, node.type, [*pair, total]), pairs, sums[n])

        return [add(n) for n in range(len(sums))]

    def store(self, node, offsets, values):
        if not (type := node.args[1].type).tile:
            return super().store(node, offsets, values)
        for offset, value in zip(self.offsets(node, type, *offsets), values, strict=True):
            super().store(node, [offset], [value])
        return None


@pytest.fixture(params=[pytest.param(name, marks=pytest.mark.exhaustive) for name in CARDS])
def card(request, vulkan, monkeypatch, own_kernel_cache):
    device, (warp, tiles) = (
        get_device(f"{vulkan}/grid={60_000 + list(CARDS).index(request.param)}"),
        CARDS[request.param],
    )
    monkeypatch.setattr(device, "caps", replace(device.caps, subgroup=warp, tiles=tiles))
    monkeypatch.setattr(runtime, "Renderer", Composed)
    monkeypatch.setattr("ggjit.graph.self_test._with_working_instructions", lambda device, caps: caps)
    monkeypatch.setattr(intrinsics, "min", lambda group, reach: min(group, reach, 8), raising=False)  # as shuffles do
    return device.name


@pytest.mark.parametrize(("dtype", "tokens"), [("q6_k", 200), ("q4_k", 7), ("f16", 70)])
def test_products_in_a_cards_shapes(card, dtype, tokens):
    check_product(card, dtype, tokens)


def test_attention_in_a_cards_shapes(card, monkeypatch):
    device, built = get_device(card), []
    monkeypatch.setattr(device, "source", lambda kernel: built.append(type(device).source(device, kernel)) or built[-1])
    for size, group in ((128, 4), (48, 3)):
        problem = self_test(size, group, gg.dtypes.F16).problem
        np.testing.assert_allclose(problem(device), problem(get_device()), atol=2e-5)
    assert sum("OpCooperativeMatrixMulAddKHR" in source for source in built) == 2
