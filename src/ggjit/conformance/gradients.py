"""Cases that check `grad` against finite differences of an op's NumPy reference."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ggjit import ops
from ggjit.conformance.case import Case, Level, Near, computed
from ggjit.conformance.formats import Array
from ggjit.conformance.inputs import Input
from ggjit.ops import Tensor

STEP = 1e-6  # in float64 a central difference is then within about 1e-9 of the slope
TOLERANCE = 2e-5  # of the largest element of the gradient: a few hundred roundings to f32


def differentiated(
    op: str,
    level: Level,
    run: Callable[..., Tensor],
    reference: Callable[..., Array | Near],
    *inputs: Input,
    by: int = 0,
    note: str = "",
    **options: Any,
) -> Case:
    """The gradient, with respect to input number `by`, of the sum of the result under fixed weights.

    The reference runs twice for each element of that input, so keep it small.
    """

    def gradient(*tensors: Tensor, **options: Any) -> Tensor:
        result = run(*tensors, **options)
        weights = ops.tensor(_weights(result.shape), "f32", result._ref.node.device)
        return ops.grad(ops.sum(result * weights), [tensors[by]])[0]

    def differences(*arrays: Array, **options: Any) -> Near:
        def loss(at: tuple[int, ...], step: float) -> float:
            moved = arrays[by].copy()
            moved[at] += step
            result = reference(*arrays[:by], moved, *arrays[by + 1 :], **options)
            values = np.asarray(result.values if isinstance(result, Near) else result)
            return float(np.sum(values * _weights(values.shape)))

        shape = arrays[by].shape
        slopes = np.reshape([(loss(at, STEP) - loss(at, -STEP)) / (2 * STEP) for at in np.ndindex(shape)], shape)
        return Near(slopes, TOLERANCE * np.abs(slopes).max(initial=0) + 1e-8)

    return computed(op, level, gradient, differences, *inputs, note=f"gradient by input {by} {note}".strip(), **options)


def _weights(shape: tuple[int, ...]) -> Array:
    weights: Array = np.cos(1 + 2.4 * np.arange(np.prod(shape, dtype=int))).astype(np.float32).reshape(shape)
    return weights
