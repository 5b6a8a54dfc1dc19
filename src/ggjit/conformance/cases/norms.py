"""Norms and softmax."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ggjit import ops
from ggjit.conformance.case import FULL, QUICK, TINY, Case, Near, U, computed, specialized, summed
from ggjit.conformance.cases.attention import alibi_slopes
from ggjit.conformance.cases.reductions import SHAPES
from ggjit.conformance.formats import Array
from ggjit.conformance.gradients import differentiated
from ggjit.conformance.inputs import ODD, Input, Shape, cycled, normal
from ggjit.ops import Tensor


def _normalized(x: Array, norm: Array) -> Near:
    return Near(x / norm, summed(x.shape[-1], np.abs(x / norm)) + 12 * U * np.abs(x / norm))


def _rms_norm(x: Array, eps: float) -> Near:
    return _normalized(x, np.sqrt((x * x).sum(-1, keepdims=True) / x.shape[-1] + eps))


def _l2_norm(x: Array, eps: float) -> Near:
    return _normalized(x, np.maximum(np.sqrt((x * x).sum(-1, keepdims=True)), eps))


def _norm(x: Array, eps: float) -> Near:
    centered = x - x.sum(-1, keepdims=True) / x.shape[-1]
    result = _rms_norm(centered, eps)
    # An error in the mean is relative to the deviations, however large the mean is.
    return Near(
        result.values, result.slack + summed(x.shape[-1], np.abs(result.values).sum(-1, keepdims=True) / x.shape[-1])
    )


def _group_norm(x: Array, n_groups: int, eps: float) -> Near:
    values, slack, size = np.empty(x.shape), np.empty(x.shape), -(-x.shape[-3] // n_groups)
    for first in range(0, x.shape[-3], size):
        key = (..., slice(first, first + size), slice(None), slice(None))
        group = _norm(x[key].reshape(*x.shape[:-3], math.prod(x[key].shape[-3:])), eps)
        values[key], slack[key] = (np.reshape(each, x[key].shape) for each in (group.values, group.slack))
    return Near(values, slack)


def group_norm_cases() -> Iterator[Case]:
    for level, x, groups in (
        (TINY, Input((2, 4, 3, 5)), 2),
        (TINY, Input((0, 4, 3, 5)), 2),
        (QUICK, Input((2, 64, 9, 7)), 32),
        (FULL, Input((2, 7, 3, 5)), 3),
        (FULL, Input((2, 9, 3, 5)), 4),  # three groups of three, and none left for a fourth
        (FULL, Input((2, 3, 3, 5)), 8),
        (FULL, Input((6, 3, 5), "f16", "transposed"), 3),
    ):
        yield computed("GROUP_NORM", level, ops.group_norm, _group_norm, x, gives=x.dtype, n_groups=groups, eps=1e-6)
    yield differentiated("GROUP_NORM", FULL, ops.group_norm, _group_norm, Input((2, 5, 2, 2)), n_groups=2, eps=1e-3)


def norm_cases() -> Iterator[Case]:
    offset = Input((3, 257), fill=lambda rng, shape: rng.normal(1e6, 1, shape))
    yield computed("NORM", QUICK, ops.norm, _norm, offset, eps=1e-6, note="a large mean")
    yield differentiated("L2_NORM", FULL, ops.l2_norm, _l2_norm, Input((2, 19)), eps=100.0)
    for name, op, reference in (
        ("RMS_NORM", ops.rms_norm, _rms_norm),
        ("L2_NORM", ops.l2_norm, _l2_norm),
        ("NORM", ops.norm, _norm),
    ):
        row, level = ("RMS_NORM_BACK", TINY) if op is ops.rms_norm else (name, FULL)
        yield differentiated(row, level, op, reference, Input((2, 19)), eps=0.1)
        for level, shape in SHAPES:
            yield computed(name, level, op, reference, Input(shape), eps=1e-6)
        yield computed(name, TINY, op, reference, Input(ODD, fill=normal(0.01)), eps=0.5)
        yield computed(name, TINY, op, reference, Input(ODD, fill=cycled([0])), eps=1e-6, note="zeros")
        views = Input((2, 3, 37), view="transposed"), Input(ODD, "f16", fill=normal(1000)), Input(ODD, "bf16")
        for x in [Input(ODD, "f16", "transposed", normal(1000))] if op is ops.norm else views:
            yield computed(name, FULL, op, reference, x, gives=x.dtype, eps=1e-5)

    def weighted(x: Tensor, residual: Tensor, weight: Tensor) -> Tensor:
        return ops.rms_norm(x * residual, 1e-5) * weight

    def reference_weighted(x: Array, residual: Array, weight: Array) -> Near:
        norm = _rms_norm(x * residual, 1e-5)
        return Near(norm.values * weight, norm.slack * np.abs(weight))

    inputs = Input((3, 576)), Input((3, 576)), Input((576,))
    yield computed("RMS_NORM", FULL, weighted, reference_weighted, *inputs, note="fused")
    yield computed("RMS_NORM", QUICK, specialized(weighted, 0, 1), reference_weighted, *inputs, note="compiled")


def _soft_max(x: Array, mask: Array | float = 0.0, scale: float = 1.0) -> Near:
    scores = x * scale + mask
    seen = np.isfinite(scores)
    peak = np.max(scores, -1, keepdims=True, where=seen, initial=-1e300)
    weights = np.exp(scores - peak)
    result = np.nan_to_num(weights / weights.sum(-1, keepdims=True))
    # An error in a score is a relative error in its weight, and in the sum.
    largest = np.max(np.abs(x * scale) + np.abs(mask), -1, keepdims=True, where=seen, initial=0)
    return Near(result, summed(x.shape[-1], result) + (16 + 6 * largest) * U * result)


def soft_max_cases() -> Iterator[Case]:
    def causal(rng: np.random.Generator, shape: Shape) -> Array:
        """The first row is wholly masked."""
        return np.where(np.arange(shape[-1]) < 17 * np.arange(shape[-2])[:, None], rng.normal(size=shape), -np.inf)

    for level, shape in SHAPES:
        yield computed("SOFT_MAX", level, ops.soft_max, _soft_max, Input(shape, fill=normal(3)))
    yield computed("SOFT_MAX", TINY, ops.soft_max, _soft_max, Input(ODD, fill=normal(100)), scale=-2.5)
    for level, mask in ((TINY, "f32"), (FULL, "f16")):
        inputs = Input((2, *ODD)), Input(ODD, mask, fill=causal)
        yield computed("SOFT_MAX", level, ops.soft_max, _soft_max, *inputs, scale=0.25)
    yield computed("SOFT_MAX", FULL, ops.soft_max, _soft_max, Input(ODD, "f16", "transposed"), gives="f16")
    yield computed("SOFT_MAX", FULL, ops.soft_max, _soft_max, Input(ODD, view="sliced"), Input((3, 1)))
    yield computed("SOFT_MAX", QUICK, ops.soft_max, _soft_max, Input((2, 9001)), note="too long to keep")
    yield differentiated("SOFT_MAX_BACK", TINY, ops.soft_max, _soft_max, Input((2, 19)), scale=0.7)

    def attending(x: Tensor, mask: Tensor, sinks: Tensor, **options: float) -> Tensor:
        return ops.soft_max(x, mask, sinks=sinks, **options)

    options: dict[str, Any] = {"scale": 0.5, "max_bias": 8.0}
    sinks = Input((6,), fill=cycled([0.5, -1, 200, -200, 2, 0]))
    for x, its_mask in (
        (Input((2, 6, *ODD)), Input((5, 37), "f16", fill=causal)),
        (Input((4, 6, *ODD)), Input((2, 3, *ODD), fill=causal)),
    ):
        yield computed("SOFT_MAX", FULL, attending, _attending, x, its_mask, sinks, **options)
    for by in range(3):
        small = Input((6, 2, 3)), Input((2, 2, 3)), Input((6,))
        yield differentiated("SOFT_MAX_BACK", FULL, attending, _attending, *small, by=by, **options)


def _attending(x: Array, mask: Array, sinks: Array, scale: float, max_bias: float) -> Near:
    heads, rows = x.shape[-3:-1]
    mask = mask[..., :rows, :].reshape((1,) * (x.ndim - mask.ndim) + (*mask.shape[:-2], rows, -1))
    mask = np.tile(mask, np.array(x.shape) // mask.shape) * alibi_slopes(heads, max_bias)[:, None, None]
    column = np.broadcast_to(sinks[:, None, None], (*x.shape[:-1], 1))
    both = _soft_max(np.concatenate([x, 0 * column], -1), np.concatenate([mask, column], -1), scale)
    return Near(both.values[..., :-1], np.asarray(both.slack)[..., :-1])
