"""Convolution, pooling and resizing: what the conformance cases cannot show."""

import re

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.counting import Counting

import ggjit as gg
from ggjit import ArgumentError, ShapeError


def random(*shape):
    return gg.tensor(np.random.default_rng(0).standard_normal(shape), "f32")


ERRORS = [
    (lambda: gg.conv_transpose_1d(random(2, 3, 4), random(1, 3, 9)), ShapeError, "(IC, OC, ...)"),
    (lambda: gg.conv_transpose_2d(random(1, 1, 2, 2), random(1, 1, 3, 3), padding=2), ShapeError, "padding (2, 2)"),
    (lambda: gg.col2im_1d(random(4, 6), 1, 4), ShapeError, "4 channels"),
    (lambda: gg.pool_1d(random(9), "min", 2), ArgumentError, "'min'"),
    (lambda: gg.pool_1d(random(9), "max", 0), ArgumentError, "kernel"),
    (lambda: gg.pool_2d(random(3, 3), "max", 4), ShapeError, "window of (4, 4)"),
    (lambda: gg.pool_2d(random(3, 3), "avg", 2, padding=-1), ArgumentError, "padding"),
    (lambda: gg.upscale(random(3, 3)), ArgumentError, "either"),
    (lambda: gg.upscale(random(3, 3), 0), ArgumentError, "scale_factor"),
    (lambda: gg.upscale(random(3, 3), 2, "area"), ArgumentError, "'area'"),
    (lambda: gg.upscale(random(3, 3), 2, "bicubic", antialias=True), ArgumentError, "antialias"),
    (lambda: gg.upscale(random(3, 3), shape=(1, 2, 3)), ShapeError, "more axes"),
    (lambda: gg.upscale(random(0, 3), shape=(2, 3)), ShapeError, "(2, 3) of (0, 3)"),
]


@pytest.mark.parametrize(("act", "error", "words"), ERRORS, ids=[words for _, _, words in ERRORS])
def test_bad_input_is_named(act, error, words):
    with pytest.raises(error, match=re.escape(words)):
        act()


def test_a_batch_may_vary():
    dense, depthwise, turned = random(5, 2, 3, 3), random(5, 1, 3, 3), random(5, 2, 2, 2)

    def network(x):
        x = gg.conv_2d_dw(depthwise, gg.conv_2d(dense, x, padding=1), padding=1)
        x = gg.upscale(gg.conv_transpose_2d(turned, gg.pool_2d(x, "max", 2), 2), 1.5, "bilinear")
        return gg.pool_1d(x, "avg", 3, padding=1)

    def step(x):
        y = network(x)
        return y, *gg.grad(gg.sum(y), [x, dense])

    compiled = gg.compile(step, dynamic={0: {0: gg.dim("images", 4)}})
    for images in (3, 1, 0):
        x = random(images, 2, 6, 10)
        for found, wanted in zip(compiled(x), step(x), strict=True):
            assert_allclose(found, wanted, rtol=1e-5, atol=1e-4)


def test_a_pointwise_convolution_with_its_bias_residual_and_relu_is_one_kernel():
    device = Counting()
    kernel, bias, x = (device.tensor(np.ones(shape)) for shape in ((8, 8, 1, 1), (8, 1, 1), (1, 8, 5, 5)))
    before = device.launches
    assert_allclose(gg.relu(gg.conv_2d(kernel, x) + bias + x), np.full(x.shape, 10))
    assert device.launches - before == 1


def test_pooling_takes_any_number_of_leading_axes():
    for lead in ((), (2, 1, 1, 2)):
        x = random(*lead, 2, 4)
        pooled = gg.pool_2d(x, "avg", 2)
        assert_allclose(pooled, x.numpy().reshape(*lead, 1, 2, 2, 2).mean((-3, -1)), atol=1e-6)
        assert_allclose(gg.grad(gg.sum(pooled), [x])[0], np.full(x.shape, 0.25))
