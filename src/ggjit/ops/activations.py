"""Activation functions and their gated forms. All are computed in f32; f16 and bf16 results keep their type."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ggjit import lang
from ggjit.errors import ShapeError
from ggjit.graph.dims import quotient
from ggjit.lang import F32, Value
from ggjit.ops.core import Tensor
from ggjit.ops.define import check_tensors, elementwise, float_type


def _silu(x: Value) -> Value:
    return x / (1.0 + lang.exp(-x))


def _unary(name: str, function: Callable[[Value], Value], x: Tensor) -> Tensor:
    check_tensors(name, x)
    return elementwise(name, lambda value: function(value.cast(F32)), float_type(x), x)


def _gated(
    name: str, body: Callable[..., Value], gate: Tensor, up: Tensor | None, scalars: Sequence[float] = ()
) -> Tensor:
    check_tensors(name, gate, *([] if up is None else [up]), axes=1)
    if up is None:
        half = quotient(gate.shape[-1], 2)
        if half is None:
            raise ShapeError(f"{name} of one tensor halves its last axis, which is odd in shape {gate.shape}")
        gate, up = gate[..., :half], gate[..., half:]
    if gate.shape != up.shape:
        raise ShapeError(f"{name}: the gate has shape {gate.shape}, but its partner has {up.shape}")
    return elementwise(
        name, lambda a, b, *rest: body(a.cast(F32), b.cast(F32), *rest), float_type(gate), gate, up, scalars=scalars
    )


def exp(x: Tensor) -> Tensor:
    return _unary("exp", lang.exp, x)


def sigmoid(x: Tensor) -> Tensor:
    return _unary("sigmoid", lang.sigmoid, x)


def silu(x: Tensor) -> Tensor:
    """x * sigmoid(x)."""
    return _unary("silu", _silu, x)


def swiglu(gate: Tensor, up: Tensor | None = None) -> Tensor:
    """silu(gate) * up. Given one tensor, (..., 2K) -> (..., K): its first half is the gate."""
    return _gated("swiglu", lambda gate, up: _silu(gate) * up, gate, up)
