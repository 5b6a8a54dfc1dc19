"""Activation functions. All but `relu` are computed in f32; f16 and bf16 results keep their type."""

from __future__ import annotations

import math

import numpy as np

from ggjit import lang
from ggjit.lang import Value
from ggjit.ops.core.checks import real
from ggjit.ops.core.elementwise import UnaryFunction, exact_unary_op, unary_op
from ggjit.ops.core.tensor import Tensor
from ggjit.ops.unary import one_where

QUICK = 1.702  # sigmoid(QUICK * x) is close to the normal distribution's integral
CUBIC, STEEP = 0.044715, math.sqrt(8 / math.pi)  # and so is sigmoid(STEEP * (x + CUBIC * x³))
SATURATED = 11.0  # beyond ±SATURATED that sigmoid is exactly 0 or 1 in f32


def _sigmoid_derivative(x: Value) -> Value:
    small = lang.exp(-abs(x))
    return small / ((1.0 + small) * (1.0 + small))


def swish_derivative(x: Value) -> Value:
    """The derivative of y * sigmoid(a * y) with respect to y, given x = a * y."""
    share = lang.sigmoid(x)
    return share * lang.fma(x, 1.0 - share, 1.0)


def _gelu(x: Value) -> Value:
    """(1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel for negative x."""
    x = lang.maximum(-SATURATED, x)
    return x * lang.sigmoid(x * lang.fma(x * x, CUBIC, 1.0) * STEEP)


def _gelu_derivative(x: Value) -> Value:
    x = lang.clamp(x, -SATURATED, SATURATED)
    share = lang.sigmoid(x * lang.fma(x * x, CUBIC, 1.0) * STEEP)
    return share * lang.fma(x * lang.fma(x * x, 3 * CUBIC, 1.0) * STEEP, 1.0 - share, 1.0)


def _twice_normal_cdf(x: Value) -> Value:
    return lang.erfc(x * -math.sqrt(0.5))


def _ramp(x: Value) -> Value:
    return lang.minimum(lang.maximum(lang.opaque(x + 3.0) * (1 / 6), 0.0), 1.0)


def _ramp_derivative(x: Value) -> Value:
    return one_where(abs(x) < 3.0, x) * (1 / 6)


RELU = UnaryFunction(lambda x: lang.maximum(x, 0), lambda x: one_where(x > 0, x))
SILU = UnaryFunction(lambda x: x / (1.0 + lang.exp(-x)), swish_derivative)
GELU = UnaryFunction(_gelu, _gelu_derivative)
GELU_QUICK = UnaryFunction(lambda x: x * lang.sigmoid(x * QUICK), lambda x: swish_derivative(x * QUICK))
GELU_ERF = UnaryFunction(
    lambda x: x * 0.5 * _twice_normal_cdf(x),
    lambda x: 0.5 * _twice_normal_cdf(x) + x * lang.exp(x * x * -0.5) * (1 / math.sqrt(2 * math.pi)),
)


def relu(x: Tensor) -> Tensor:
    """x where it is positive, and 0 elsewhere, in the type of `x`."""
    return exact_unary_op("relu", RELU, x)


def leaky_relu(x: Tensor, negative_slope: float = 0.01) -> Tensor:
    """x where it is positive, and x * negative_slope where it is negative."""
    function = UnaryFunction(
        lambda x, slope: lang.maximum(x, 0.0) + slope * lang.minimum(x, 0.0),
        lambda x, slope: lang.select(x > 0.0, 1.0, slope),
    )
    return unary_op("leaky_relu", function, x, real("negative_slope", negative_slope))


def elu(x: Tensor) -> Tensor:
    """x where it is positive, and e^x - 1 elsewhere."""
    function = UnaryFunction(lambda x: lang.select(x > 0.0, x, lang.expm1(x)), lambda x: lang.exp(lang.minimum(0.0, x)))
    return unary_op("elu", function, x)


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
    return unary_op("xielu", UnaryFunction(value, slope), x, n + real("beta", beta), p, float(beta), real("eps", eps))


def sigmoid(x: Tensor) -> Tensor:
    """1 / (1 + e^-x)."""
    return unary_op("sigmoid", UnaryFunction(lang.sigmoid, _sigmoid_derivative), x)


def tanh(x: Tensor) -> Tensor:
    """The hyperbolic tangent."""
    return unary_op("tanh", UnaryFunction(lang.tanh, lambda x: 4.0 * _sigmoid_derivative(x + x)), x)


def softplus(x: Tensor) -> Tensor:
    """log(1 + e^x)."""
    return unary_op("softplus", UnaryFunction(lang.softplus, lang.sigmoid), x)


def silu(x: Tensor) -> Tensor:
    """x * sigmoid(x)."""
    return unary_op("silu", SILU, x)


def gelu(x: Tensor) -> Tensor:
    """x * (1 + tanh(sqrt(2 / π) * (x + 0.044715 * x³))) / 2."""
    return unary_op("gelu", GELU, x)


def gelu_quick(x: Tensor) -> Tensor:
    """x * sigmoid(1.702 * x)."""
    return unary_op("gelu_quick", GELU_QUICK, x)


def gelu_erf(x: Tensor) -> Tensor:
    """x * (1 + erf(x / sqrt(2))) / 2."""
    return unary_op("gelu_erf", GELU_ERF, x)


def hardsigmoid(x: Tensor) -> Tensor:
    """clamp((x + 3) / 6, 0, 1)."""
    return unary_op("hardsigmoid", UnaryFunction(_ramp, _ramp_derivative), x)


def hardswish(x: Tensor) -> Tensor:
    """x * hardsigmoid(x)."""
    return unary_op("hardswish", UnaryFunction(lambda x: x * _ramp(x), lambda x: _ramp(x) + x * _ramp_derivative(x)), x)
