"""Activation functions. All but `relu` are computed in f32; f16 and bf16 results keep their type."""

from __future__ import annotations

import math

import numpy as np

from ggjit import lang
from ggjit.lang import Value
from ggjit.ops.core.checks import real
from ggjit.ops.core.elementwise import Curve, mapped, mapped_exactly
from ggjit.ops.core.tensor import Tensor
from ggjit.ops.unary import one_where

QUICK = 1.702  # sigmoid(QUICK * x) is close to the normal distribution's integral
CUBIC, STEEP = 0.044715, math.sqrt(8 / math.pi)  # and so is sigmoid(STEEP * (x + CUBIC * x³))
SETTLED = 11.0  # beyond this that is 0 or 1 in f32


def _sigmoid_slope(x: Value) -> Value:
    small = lang.exp(-abs(x))
    return small / ((1.0 + small) * (1.0 + small))


def swish_slope(x: Value) -> Value:
    """That of y * sigmoid(a * y), whatever a is, where a * y is x."""
    share = lang.sigmoid(x)
    return share * lang.fma(x, 1.0 - share, 1.0)


def _gelu(x: Value) -> Value:
    """(1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel for negative x."""
    x = lang.maximum(-SETTLED, x)
    return x * lang.sigmoid(x * lang.fma(x * x, CUBIC, 1.0) * STEEP)


def _gelu_slope(x: Value) -> Value:
    x = lang.clamp(x, -SETTLED, SETTLED)
    share = lang.sigmoid(x * lang.fma(x * x, CUBIC, 1.0) * STEEP)
    return share * lang.fma(x * lang.fma(x * x, 3 * CUBIC, 1.0) * STEEP, 1.0 - share, 1.0)


def _twice_normal(x: Value) -> Value:
    return lang.erfc(x * -math.sqrt(0.5))


def _ramp(x: Value) -> Value:
    return lang.minimum(lang.maximum((x + 3.0) * (1 / 6), 0.0), 1.0)


def _ramp_slope(x: Value) -> Value:
    return one_where(abs(x) < 3.0, x) * (1 / 6)


RELU = Curve(lambda x: lang.maximum(x, 0), lambda x: one_where(x > 0, x))
SILU = Curve(lambda x: x / (1.0 + lang.exp(-x)), swish_slope)
GELU = Curve(_gelu, _gelu_slope)
GELU_QUICK = Curve(lambda x: x * lang.sigmoid(x * QUICK), lambda x: swish_slope(x * QUICK))
GELU_ERF = Curve(
    lambda x: x * 0.5 * _twice_normal(x),
    lambda x: 0.5 * _twice_normal(x) + x * lang.exp(x * x * -0.5) * (1 / math.sqrt(2 * math.pi)),
)


def relu(x: Tensor) -> Tensor:
    """x where it is positive, and 0 elsewhere, in the type of `x`."""
    return mapped_exactly("relu", RELU, x)


def leaky_relu(x: Tensor, negative_slope: float = 0.01) -> Tensor:
    """x where it is positive, and x * negative_slope where it is negative."""
    curve = Curve(
        lambda x, slope: lang.maximum(x, 0.0) + slope * lang.minimum(x, 0.0),
        lambda x, slope: lang.select(x > 0.0, 1.0, slope),
    )
    return mapped("leaky_relu", curve, x, real("negative_slope", negative_slope))


def elu(x: Tensor) -> Tensor:
    """x where it is positive, and e^x - 1 elsewhere."""
    curve = Curve(lambda x: lang.select(x > 0.0, x, lang.expm1(x)), lambda x: lang.exp(lang.minimum(0.0, x)))
    return mapped("elu", curve, x)


def xielu(x: Tensor, alpha_n: float, alpha_p: float, beta: float = 0.5, eps: float = -1e-6) -> Tensor:
    """p * x² + beta * x where x is positive, and n * (expm1(min(x, eps)) - x) + beta * x elsewhere.

    The alphas are as a checkpoint stores them: p = softplus(alpha_p), and n = beta + softplus(alpha_n).
    """

    def value(x: Value, n: Value, p: Value, beta: Value, eps: Value) -> Value:
        return lang.select(x > 0.0, p * x * x, (lang.expm1(lang.minimum(x, eps)) - x) * n) + beta * x

    def slope(x: Value, n: Value, p: Value, beta: Value, eps: Value) -> Value:
        return lang.select(x > 0.0, 2.0 * p * x, lang.select(x < eps, lang.expm1(x), -1.0) * n) + beta

    with np.errstate(invalid="ignore"):
        n, p = map(float, np.logaddexp(0, [real("alpha_n", alpha_n), real("alpha_p", alpha_p)]))
    return mapped("xielu", Curve(value, slope), x, n + real("beta", beta), p, float(beta), real("eps", eps))


def sigmoid(x: Tensor) -> Tensor:
    """1 / (1 + e^-x)."""
    return mapped("sigmoid", Curve(lang.sigmoid, _sigmoid_slope), x)


def tanh(x: Tensor) -> Tensor:
    """The hyperbolic tangent."""
    return mapped("tanh", Curve(lang.tanh, lambda x: 4.0 * _sigmoid_slope(x + x)), x)


def softplus(x: Tensor) -> Tensor:
    """log(1 + e^x)."""
    return mapped("softplus", Curve(lang.softplus, lang.sigmoid), x)


def silu(x: Tensor) -> Tensor:
    """x * sigmoid(x)."""
    return mapped("silu", SILU, x)


def gelu(x: Tensor) -> Tensor:
    """x * (1 + tanh(sqrt(2 / π) * (x + 0.044715 * x³))) / 2."""
    return mapped("gelu", GELU, x)


def gelu_quick(x: Tensor) -> Tensor:
    """x * sigmoid(1.702 * x)."""
    return mapped("gelu_quick", GELU_QUICK, x)


def gelu_erf(x: Tensor) -> Tensor:
    """x * (1 + erf(x / sqrt(2))) / 2."""
    return mapped("gelu_erf", GELU_ERF, x)


def hardsigmoid(x: Tensor) -> Tensor:
    """clamp((x + 3) / 6, 0, 1)."""
    return mapped("hardsigmoid", Curve(_ramp, _ramp_slope), x)


def hardswish(x: Tensor) -> Tensor:
    """x * hardsigmoid(x)."""
    return mapped("hardswish", Curve(lambda x: x * _ramp(x), lambda x: _ramp(x) + x * _ramp_slope(x)), x)
