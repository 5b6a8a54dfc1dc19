"""Functions of one element: those of ops/unary.py and ops/activations.py, and `neg`."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ggjit import ops
from ggjit.conformance.case import FULL, QUICK, TINY, Case, Near, U, computed
from ggjit.conformance.formats import Array
from ggjit.conformance.gradients import differentiated
from ggjit.conformance.inputs import ODD, Fill, Input, cycled, integers, normal

EXTREMES = cycled([0, 1e-30, -1e-30, 20, -20, 87, -87, 100, -100, 1e4, -1e4, 1e10, -1e10])
FINITE = [0, 1e-30, -1e-30, 1e-4, -1e-4, 20, -20, 87, -87, 100, -100, 1e4, -1e4, 1e10, -1e10]
INFINITE = [*FINITE, np.inf, -np.inf]
HALVES = [0.5, -0.5, 1.5, -1.5, 2.5, -2.5, 0.49999997, -0.49999997, 8388607.5, -8388607.5, 8388609, 3e38, *INFINITE]
ANGLES = [*FINITE, 65536, 65537, -3e38, *(1.2345678 * 2.0**power for power in range(17, 128, 2)), np.inf]


def sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


def near(values: Array, exponent: Array | float = 0.0) -> Near:
    """A few roundings and one exponential, whose relative error grows with its argument's, and which may underflow."""
    return Near(values, (16 + 6 * np.maximum(exponent, 0)) * U * np.abs(values) + 1e-34)


def gelu(x: Array, times: Array | float = 1.0) -> Near:
    inner = math.sqrt(2 / math.pi) * x * (1 + 0.044715 * x**2)
    # (1 + tanh) / 2 cancels even in float64, so the far tail takes its asymptote.
    share = np.where(inner > -9, (1 + np.tanh(inner)) / 2, np.exp(2 * inner))
    return near(x * share * times, -2 * inner)


def gelu_erf(x: Array, times: Array | float = 1.0) -> Near:
    erfc = np.vectorize(math.erfc, [np.float64])
    return near(x * erfc(-x / math.sqrt(2)) / 2 * times, np.where(x < 0, x**2 / 2, 0))


def _xielu(x: Array, alpha_n: float, alpha_p: float, beta: float, eps: float) -> Near:
    n, p = beta + math.log1p(math.exp(alpha_n)), math.log1p(math.exp(alpha_p))
    values = np.where(x > 0, p * x * x, n * (np.expm1(np.minimum(x, eps)) - x)) + beta * x
    return Near(values, 20 * U * (np.abs(values) + n * (np.abs(x) + abs(eps))))


def _round(x: Array) -> Near:
    whole = np.trunc(x)
    return Near(np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole))


def _hardsigmoid(x: Array) -> Array:
    return np.asarray(np.clip((x + 3) / 6, 0, 1))


def _positive(rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
    return rng.lognormal(0, 1.5, shape)


# Each op's reference, and the values at which it is most likely to go wrong.
REFERENCES: dict[str, tuple[Callable[..., Near], list[float]]] = {
    "ABS": (lambda x: Near(np.abs(x)), INFINITE),
    "SGN": (lambda x: Near(np.sign(x)), INFINITE),
    "STEP": (lambda x: Near((x > 0).astype(x.dtype)), INFINITE),
    "RELU": (lambda x: Near(np.maximum(x, 0)), INFINITE),
    "CLAMP": (lambda x, min, max: Near(np.clip(x, min, max)), INFINITE),
    "SQR": (lambda x: Near(x * x, U * np.abs(x * x)), INFINITE),
    "FLOOR": (lambda x: Near(np.floor(x)), HALVES),
    "CEIL": (lambda x: Near(np.ceil(x)), HALVES),
    "TRUNC": (lambda x: Near(np.trunc(x)), HALVES),
    "ROUND": (_round, HALVES),
    "SQRT": (lambda x: Near(np.sqrt(x), 6 * U * np.sqrt(x)), INFINITE),  # GPU languages allow 3 units in the last place
    "LOG": (lambda x: near(np.log(x)), [*INFINITE, 1, 1.0001]),
    "SIN": (lambda x: Near(np.sin(x), 1e-6 * np.minimum(np.abs(x), 1)), ANGLES),
    "COS": (lambda x: Near(np.cos(x), 1e-6), ANGLES),
    "TANH": (lambda x: near(np.tanh(x)), INFINITE),
    "EXPM1": (lambda x: near(np.expm1(x)), INFINITE),
    "ELU": (lambda x: near(np.maximum(x, 0) + np.expm1(np.minimum(x, 0))), INFINITE),
    "SOFTPLUS": (lambda x: near(np.logaddexp(0, x)), INFINITE),
    "LEAKY_RELU": (lambda x, negative_slope: near(np.maximum(x, 0) + np.minimum(x, 0) * negative_slope), INFINITE),
    "XIELU": (_xielu, FINITE),
    "GELU": (gelu, FINITE),
    "GELU_ERF": (gelu_erf, FINITE),
    "GELU_QUICK": (lambda x: near(x * sigmoid(1.702 * x), -1.702 * x), FINITE),
    "HARDSIGMOID": (lambda x: near(_hardsigmoid(x)), INFINITE),
    "HARDSWISH": (lambda x: near(x * _hardsigmoid(x)), FINITE),
}
OPTIONS: dict[str, dict[str, Any]] = {
    "CLAMP": {"min": -2, "max": 3},
    "LEAKY_RELU": {"negative_slope": 0.1},
    "XIELU": {"alpha_n": 0.2, "alpha_p": -0.4, "beta": 0.5, "eps": -1e-2},
}
FILLS: dict[str, Fill] = {"SQRT": _positive, "LOG": _positive}
EXACT = {  # beyond what f32 can tell apart
    "i32": ("ABS", "SGN", "STEP", "RELU", "SQR", "CLAMP"),
    "f64": ("ROUND", "CEIL", "CLAMP"),
}
DIFFERENTIATED_BY_GGML = ("SQR", "SQRT", "LOG", "SIN", "COS", "ABS", "SGN", "STEP", "RELU", "EXPM1", "SOFTPLUS")


def unary_cases() -> Iterator[Case]:
    for name, (reference, extremes) in REFERENCES.items():
        op, options, fill = getattr(ops, name.lower()), OPTIONS.get(name, {}), FILLS.get(name, normal(3))
        for level, x in (
            (TINY, Input(ODD, fill=fill)),
            (TINY, Input((2 * len(extremes) + 1,), fill=cycled(extremes))),
            (TINY, Input((0,))),
            (QUICK, Input((20011,), fill=fill)),
            (FULL, Input(ODD, "bf16" if len(name) % 2 else "f16", "transposed", fill)),
        ):
            yield computed(name, level, op, reference, x, gives=x.dtype, **options)
        if name in DIFFERENTIATED_BY_GGML:
            yield differentiated(name, FULL, op, reference, Input((3, 7), fill=fill))
    for dtype, names in EXACT.items():
        x = Input(ODD, dtype, fill=integers(-(2**30), 2**30) if dtype == "i32" else normal(1e10))
        for name in names:
            options = {"min": -(2**24) - 1, "max": 2**29 + 1} if name == "CLAMP" else {}
            yield computed(name, FULL, getattr(ops, name.lower()), REFERENCES[name][0], x, gives=dtype, **options)
    x = Input((3, 7), fill=normal(3))
    yield differentiated("SILU_BACK", QUICK, ops.silu, lambda x: x * sigmoid(x), x)
    yield differentiated("SIGMOID_BACK", QUICK, ops.sigmoid, sigmoid, x)
    yield differentiated("EXP", FULL, ops.exp, np.exp, x)
    yield differentiated("NEG", FULL, ops.neg, np.negative, x)


def common_cases() -> Iterator[Case]:
    """The functions that most models use get more types and longer rows."""
    references: dict[str, Callable[[Array], Near]] = {
        "NEG": lambda x: Near(-x),
        "EXP": lambda x: Near(np.exp(x), 6 * U * np.exp(x) + 2.0**-125),
        "SIGMOID": lambda x: near(sigmoid(x)),
        "SILU": lambda x: near(x * sigmoid(x)),
    }
    for name, reference in references.items():
        op = getattr(ops, name.lower())
        for level, x in (
            (TINY, Input(ODD, fill=normal(3))),
            (TINY, Input((13,), fill=EXTREMES)),
            (TINY, Input((0,))),
            (QUICK, Input((70001,), fill=normal(20))),
            (FULL, Input(ODD, "f16", fill=normal(3))),
            (FULL, Input(ODD, "bf16", "transposed", normal(3))),
        ):
            yield computed(name, level, op, reference, x, gives=x.dtype)
    yield computed("NEG", FULL, ops.neg, references["NEG"], Input(ODD, "i16"), gives="i16")
    yield computed("EXP", FULL, ops.exp, references["EXP"], Input((3, 64), "q8_0"))
