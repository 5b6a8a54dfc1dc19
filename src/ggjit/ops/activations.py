"""Activation functions and their gated forms. All are computed in f32; f16 and bf16 results keep their type.

A gated op takes two tensors of one shape, or one tensor, (..., 2K) -> (..., K), whose first half is the gate. With
`swapped`, its second half is.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from ggjit import dtypes, lang
from ggjit.errors import ArgumentError, ShapeError
from ggjit.lang import F32, Value
from ggjit.ops.core import Tensor
from ggjit.ops.define import check_fixed, check_tensors, elementwise, float_type, real

QUICK = 1.702  # sigmoid(QUICK * x) is close to the normal distribution's integral


def _silu(x: Value) -> Value:
    return x / (1.0 + lang.exp(-x))


def _gelu(x: Value) -> Value:
    """(1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel for negative x."""
    return x * lang.sigmoid(x * lang.fma(x * x, 0.044715, 1.0) * math.sqrt(8 / math.pi))


def _unary(name: str, function: Callable[[Value], Value], x: Tensor) -> Tensor:
    check_tensors(name, x)
    return elementwise(name, lambda value: function(value.cast(F32)), float_type(x), x)


def _gated(
    name: str, body: Callable[..., Value], gate: Tensor, up: Tensor | None, swapped: bool, *scalars: float
) -> Tensor:
    if up is None:
        check_tensors(name, gate, axes=1)
        check_fixed(name, gate.shape[-1])
        half, odd = divmod(gate.shape[-1], 2)
        if odd:
            raise ShapeError(f"{name} of one tensor halves its last axis, which is odd in shape {gate.shape}")
        first, second = gate[..., :half], gate[..., half:]
        gate, up = (second, first) if swapped else (first, second)
    elif swapped:
        raise ArgumentError(f"{name}: `swapped` exchanges the halves of one tensor; given two, pass the gate first")
    check_tensors(name, gate, up)
    if gate.shape != up.shape:
        raise ShapeError(f"{name}: the gate has shape {gate.shape}, but its partner has {up.shape}")
    dtype = float_type(gate) if gate.dtype is up.dtype else dtypes.F32
    return elementwise(
        name, lambda a, b, *rest: body(a.cast(F32), b.cast(F32), *rest), dtype, gate, up, scalars=scalars
    )


def _limit(limit: float) -> float:
    if not real("limit", limit) >= 0:
        raise ArgumentError(f"limit must be at least 0, not {limit}")
    return float(limit)


def exp(x: Tensor) -> Tensor:
    """e^x. A result below 2^-125 is 0."""
    return _unary("exp", lang.exp, x)


def sigmoid(x: Tensor) -> Tensor:
    """1 / (1 + e^-x)."""
    return _unary("sigmoid", lang.sigmoid, x)


def silu(x: Tensor) -> Tensor:
    """x * sigmoid(x)."""
    return _unary("silu", _silu, x)


def reglu(gate: Tensor, up: Tensor | None = None, *, swapped: bool = False) -> Tensor:
    """gate * up where the gate is positive, and 0 elsewhere."""
    return _gated("reglu", lambda gate, up: lang.select(gate > 0.0, gate * up, 0.0), gate, up, swapped)


def geglu(gate: Tensor, up: Tensor | None = None, *, swapped: bool = False) -> Tensor:
    """gelu(gate) * up, with GELU's tanh approximation."""
    return _gated("geglu", lambda gate, up: _gelu(gate) * up, gate, up, swapped)


def geglu_erf(gate: Tensor, up: Tensor | None = None, *, swapped: bool = False) -> Tensor:
    """gate * (1 + erf(gate / sqrt(2))) / 2 * up."""
    return _gated("geglu_erf", lambda gate, up: gate * 0.5 * lang.erfc(gate * -math.sqrt(0.5)) * up, gate, up, swapped)


def geglu_quick(gate: Tensor, up: Tensor | None = None, *, swapped: bool = False) -> Tensor:
    """gate * sigmoid(1.702 * gate) * up."""
    return _gated("geglu_quick", lambda gate, up: gate * lang.sigmoid(gate * QUICK) * up, gate, up, swapped)


def swiglu(gate: Tensor, up: Tensor | None = None, *, swapped: bool = False) -> Tensor:
    """silu(gate) * up."""
    return _gated("swiglu", lambda gate, up: _silu(gate) * up, gate, up, swapped)


def swiglu_oai(
    gate: Tensor, up: Tensor | None = None, alpha: float = QUICK, limit: float = 7.0, *, swapped: bool = False
) -> Tensor:
    """g * sigmoid(alpha * g) * (u + 1), where g = min(gate, limit) and u = clamp(up, -limit, limit)."""

    def body(gate: Value, up: Value, alpha: Value, limit: Value) -> Value:
        gate = lang.minimum(limit, gate)
        return gate * lang.sigmoid(gate * alpha) * (lang.clamp(up, -limit, limit) + 1.0)

    return _gated("swiglu_oai", body, gate, up, swapped, real("alpha", alpha), _limit(limit))


def swiglu_clamp(gate: Tensor, up: Tensor | None = None, limit: float = 7.0, *, swapped: bool = False) -> Tensor:
    """silu(min(gate, limit)) * clamp(up, -limit, limit)."""

    def body(gate: Value, up: Value, limit: Value) -> Value:
        return _silu(lang.minimum(limit, gate)) * lang.clamp(up, -limit, limit)

    return _gated("swiglu_clamp", body, gate, up, swapped, _limit(limit))
