"""`gg.grad`: reverse-mode differentiation. Each op states its own rules, with `define.with_gradient`."""

from __future__ import annotations

from collections.abc import ValuesView
from typing import Any, TypeVar

from ggjit import dtypes
from ggjit.errors import ArgumentError, DTypeError, ShapeError, UnsupportedError
from ggjit.graph.nodes import topological_order
from ggjit.ops.core.autograd_history import READS, Origin
from ggjit.ops.core.checks import check_tensors
from ggjit.ops.core.define import element_type, full_like, with_gradient
from ggjit.ops.core.tensor import Tensor
from ggjit.ops.core.trees import map_leaves

Tree = TypeVar("Tree")


def grad(loss: Tensor, tensors: Tree) -> Tree:
    """The gradient of `loss`, which has one element, with respect to each of `tensors`.

    `tensors` is a tensor, or lists, tuples, dicts and dataclasses of them, and the result has the same form. Each
    gradient has its tensor's shape, in f32 (in f64 for an f64 tensor), and is zero if `loss` does not depend on the
    tensor. Gradients cannot be differentiated again.
    """
    if isinstance(tensors, ValuesView):
        return grad(loss, list(tensors))  # type: ignore[return-value]
    leaves: list[Any] = []
    map_leaves(tensors, lambda x: None if x is None else leaves.append(x))
    check_tensors("grad", loss, *leaves)
    if loss.size != 1:
        raise ShapeError(f"grad needs a loss of one element, not one of shape {loss.shape}; use gg.sum")
    for x in (loss, *leaves):
        if not element_type(x).is_float:
            raise DTypeError(f"grad: a tensor of type {x.dtype} has no gradient")
    found = backwards(loss, _widened(full_like(loss, 1.0), loss), {x._origin for x in leaves})

    def result(x: Tensor) -> Tensor:
        gradient = found[x._origin] if x._origin in found else full_like(x, 0.0)
        return with_gradient("grad", _widened(gradient, x), (x, None))

    gradients: Tree = map_leaves(tensors, lambda x: x if x is None else result(x))
    return gradients


def _widened(gradient: Tensor, x: Tensor) -> Tensor:
    return gradient.astype(dtypes.F64 if x.dtype is dtypes.F64 else dtypes.F32)


def backwards(loss: Tensor, seed: Tensor, wanted: set[Origin]) -> dict[Origin, Tensor]:
    """The gradients that `seed`, as the gradient of `loss`, gives to the tensors between that and `wanted`."""
    oldest = min((origin.born for origin in wanted), default=loss._origin.born)

    def before(origin: Origin) -> list[Origin]:
        return [parent for parent, _ in origin.parents if parent.is_real and parent.born >= oldest]

    order, leading = topological_order([loss._origin], before), set(wanted)
    for origin in order:
        if not leading.isdisjoint(before(origin)):
            leading.add(origin)
    if any(origin.forgotten and origin not in wanted for origin in order):
        raise ArgumentError(
            f"grad: part of this loss was read too long ago, and how it was made is forgotten (after {READS} reads, or "
            "2 of large tensors). Call grad before reading, or copy what is a constant with gg.tensor(x)"
        )
    found = {loss._origin: seed}
    for origin in reversed(order):
        if origin not in found or 0 in found[origin].shape:  # an empty result adds nothing, whatever its op
            continue
        for parent, rule in origin.parents:
            if parent in leading:
                if rule is None:
                    raise UnsupportedError(f"grad cannot pass through {origin.name}")
                part = rule(found[origin])
                found[parent] = found[parent] + part if parent in found else part
    return found
