"""Gated linear units (GLUs). All are computed in f32; f16 and bf16 results keep their type.

Each takes two tensors of one shape, or one tensor, (..., 2K) -> (..., K), whose first half is the gate. With `swapped`,
its second half is.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from ggjit import dtypes, lang
from ggjit.errors import ArgumentError, ShapeError
from ggjit.lang import F32, Value
from ggjit.ops.activations import GELU, GELU_ERF, GELU_QUICK, QUICK, RELU, SILU, swish_derivative
from ggjit.ops.copies import concat
from ggjit.ops.core.autograd_history import Rule
from ggjit.ops.core.checks import check_fixed, check_flag, check_tensors, real
from ggjit.ops.core.define import elementwise, float_type, with_gradient
from ggjit.ops.core.elementwise import UnaryFunction
from ggjit.ops.core.tensor import Tensor


@dataclass(frozen=True)
class Gate:
    """A function of `gate`, `up` and the op's scalar arguments, and its derivatives with respect to the first two."""

    value: Callable[..., Value]
    derivatives: Callable[..., tuple[Value, Value]]


def _times(function: UnaryFunction) -> Gate:
    value, derivative = function.value, function.derivative
    return Gate(lambda gate, up: value(gate) * up, lambda gate, up: (derivative(gate) * up, value(gate)))


def _within(gate: Value, up: Value, limit: Value, by_gate: Value, by_up: Value) -> tuple[Value, Value]:
    return lang.select(gate <= limit, by_gate, 0.0), lang.select(abs(up) <= limit, by_up, 0.0)


def _gated(name: str, form: Gate, gate: Tensor, up: Tensor | None, swapped: bool, *scalars: float) -> Tensor:
    check_flag(f"{name}: swapped", swapped)
    if up is None:
        return _halved(name, form, gate, swapped, *scalars)
    if swapped:
        raise ArgumentError(f"{name}: `swapped` exchanges the halves of one tensor; given two, pass the gate first")
    check_tensors(name, gate, up)
    if gate.shape != up.shape:
        raise ShapeError(f"{name}: the gate has shape {gate.shape}, but up has {up.shape}")
    dtype, value = float_type(gate) if gate.dtype is up.dtype else dtypes.F32, form.value
    result = elementwise(name, lambda *xs: value(*(x.cast(F32) for x in xs)), dtype, gate, up, scalars=scalars)
    by_gate, by_up = (_rule(name, form, by, gate, up, *scalars) for by in range(2))
    return with_gradient(name, result, (gate, by_gate), (up, by_up))


def _halved(name: str, form: Gate, x: Tensor, swapped: bool, *scalars: float) -> Tensor:
    check_tensors(name, x, axes=1)
    check_fixed(name, x.shape[-1])
    half, odd = divmod(x.shape[-1], 2)
    if odd:
        raise ShapeError(f"{name} of one tensor halves its last axis, which is odd in shape {x.shape}")
    order = (1, 0) if swapped else (0, 1)
    gate, up = (x[..., half * side : half * side + half] for side in order)

    def backwards(g: Tensor) -> Tensor:
        return concat([_rule(name, form, by, gate, up, *scalars)(g) for by in order], -1)

    return with_gradient(name, _gated(name, form, gate, up, False, *scalars), (x, backwards))


def _rule(name: str, form: Gate, by: int, gate: Tensor, up: Tensor, *scalars: float) -> Rule:
    derivatives = form.derivatives

    def body(g: Value, *xs: Value) -> Value:
        return g.cast(F32) * derivatives(*(x.cast(F32) for x in xs))[by]

    return lambda g: elementwise(f"{name}_back", body, dtypes.F32, g, gate, up, scalars=scalars)


def _limit(limit: float) -> float:
    if not real("limit", limit) >= 0:
        raise ArgumentError(f"limit must be at least 0, not {limit}")
    return float(limit)


def reglu(gate: Tensor, up: Tensor | None = None, *, swapped: bool = False) -> Tensor:
    """gate * up where the gate is positive, and 0 elsewhere."""
    form = Gate(lambda gate, up: lang.select(gate > 0.0, gate * up, 0.0), _times(RELU).derivatives)
    return _gated("reglu", form, gate, up, swapped)


def geglu(gate: Tensor, up: Tensor | None = None, *, swapped: bool = False) -> Tensor:
    """gelu(gate) * up, with GELU's tanh approximation."""
    return _gated("geglu", _times(GELU), gate, up, swapped)


def geglu_erf(gate: Tensor, up: Tensor | None = None, *, swapped: bool = False) -> Tensor:
    """gate * (1 + erf(gate / sqrt(2))) / 2 * up."""
    return _gated("geglu_erf", _times(GELU_ERF), gate, up, swapped)


def geglu_quick(gate: Tensor, up: Tensor | None = None, *, swapped: bool = False) -> Tensor:
    """gate * sigmoid(1.702 * gate) * up."""
    return _gated("geglu_quick", _times(GELU_QUICK), gate, up, swapped)


def swiglu(gate: Tensor, up: Tensor | None = None, *, swapped: bool = False) -> Tensor:
    """silu(gate) * up."""
    return _gated("swiglu", _times(SILU), gate, up, swapped)


def swiglu_oai(
    gate: Tensor, up: Tensor | None = None, alpha: float = QUICK, limit: float = 7.0, *, swapped: bool = False
) -> Tensor:
    """g * sigmoid(alpha * g) * (u + 1), where g = min(gate, limit) and u = clamp(up, -limit, limit)."""

    def body(gate: Value, up: Value, alpha: Value, limit: Value) -> Value:
        gate = lang.minimum(limit, gate)
        return gate * lang.sigmoid(gate * alpha) * (lang.clamp(up, -limit, limit) + 1.0)

    def derivatives(gate: Value, up: Value, alpha: Value, limit: Value) -> tuple[Value, Value]:
        by_gate = swish_derivative(gate * alpha) * (lang.clamp(up, -limit, limit) + 1.0)
        return _within(gate, up, limit, by_gate, body(gate, lang.const(0, F32), alpha, limit))

    return _gated("swiglu_oai", Gate(body, derivatives), gate, up, swapped, real("alpha", alpha), _limit(limit))


def swiglu_clamp(gate: Tensor, up: Tensor | None = None, limit: float = 7.0, *, swapped: bool = False) -> Tensor:
    """silu(min(gate, limit)) * clamp(up, -limit, limit)."""

    def body(gate: Value, up: Value, limit: Value) -> Value:
        return SILU.value(lang.minimum(limit, gate)) * lang.clamp(up, -limit, limit)

    def derivatives(gate: Value, up: Value, limit: Value) -> tuple[Value, Value]:
        by_gate = SILU.derivative(gate) * lang.clamp(up, -limit, limit)
        return _within(gate, up, limit, by_gate, SILU.value(lang.minimum(limit, gate)))

    return _gated("swiglu_clamp", Gate(body, derivatives), gate, up, swapped, _limit(limit))
