"""The loss, and the optimizers' steps."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ggjit import ops
from ggjit.conformance.case import FULL, QUICK, TINY, Case, Near, U, computed, summed
from ggjit.conformance.formats import Array
from ggjit.conformance.gradients import differentiated
from ggjit.conformance.inputs import ODD, Input, Shape, cycled, normal, uniform
from ggjit.ops import Tensor

POSITIVE = uniform(0.01, 1)


def _loss(logits: Array, labels: Array) -> Near:
    shifted = logits - logits.max(-1, keepdims=True)
    terms = np.where(labels == 0, 0, labels * (np.log(np.exp(shifted).sum(-1, keepdims=True)) - shifted))
    rows = logits.size // logits.shape[-1]
    # The relative error of a row's sum of exponentials is an absolute one in its logarithm.
    slack = summed(logits.size, np.abs(terms).sum()) + (summed(logits.shape[-1], 1) + 8 * U) * np.abs(labels).sum()
    return Near(np.asarray(terms.sum() / rows), slack / rows)


def loss_cases() -> Iterator[Case]:
    loss, back, op = "CROSS_ENTROPY_LOSS", "CROSS_ENTROPY_LOSS_BACK", ops.cross_entropy_loss
    for level, shape in ((TINY, ODD), (TINY, (2, 1)), (QUICK, (70, 257)), (QUICK, (2, 9001))):
        yield computed(loss, level, op, _loss, Input(shape, fill=normal(30)), Input(shape, fill=POSITIVE))
    masked = Input((2, 21), fill=cycled([1, -np.inf, 3])), Input((2, 21), fill=cycled([0.1, 0, 0, 0, 0, 0.2]))
    yield computed(loss, TINY, op, _loss, *masked, note="masked")
    yield computed(
        loss, FULL, op, _loss, Input((2, *ODD), "f16", "transposed"), Input((2, *ODD), "i8", fill=cycled([0, 1]))
    )
    yield differentiated(back, TINY, op, _loss, *masked, note="masked")
    for by in (0, 1):
        yield differentiated(back, FULL, op, _loss, Input((2, 19), view="sliced"), Input((2, 19), fill=POSITIVE), by=by)


def _sgd(a: Array, grad: Array, alpha: Any, wd: float) -> Near:
    return Near(a * (1 - alpha * wd) - alpha * grad, 6 * U * (np.abs(a) + np.abs(alpha * grad)))


def _adamw(
    a: Array, g: Array, m: Array, v: Array, step: Any, alpha: Any, beta1: float, beta2: float, wd: float
) -> Near:
    new_m, new_v = beta1 * m + (1 - beta1) * g, beta2 * v + (1 - beta2) * g * g
    rate = alpha / (1 - beta1**step) / (np.sqrt(new_v / (1 - beta2**step)) + 1e-8)
    size = np.abs(m) + np.abs(g)
    # Each correction of a bias is within 1e-6, which is 17 roundings.
    slack = [6 * U * np.abs(a) + 48 * U * rate * size, 4 * U * size, 6 * U * new_v]
    return Near(np.stack([a * (1 - alpha * wd) - rate * new_m, new_m, new_v]), np.stack(slack))


def step_cases() -> Iterator[Case]:
    def adamw(*args: Any, **options: Any) -> Tensor:
        return ops.concat([each[None] for each in ops.opt_step_adamw(*args, **options)])

    def state(shape: Shape) -> tuple[Input, ...]:
        return Input(shape), Input(shape), Input(shape), Input(shape, fill=POSITIVE)

    options: dict[str, Any] = {"beta1": 0.9, "beta2": 0.999, "wd": 0.1}
    for level, shape, step in ((TINY, ODD, 1), (TINY, (0, 5), 1), (QUICK, (70, 257), 5000)):
        yield computed("OPT_STEP_SGD", level, ops.opt_step_sgd, _sgd, Input(shape), Input(shape), alpha=0.3, wd=0.1)
        yield computed("OPT_STEP_ADAMW", level, adamw, _adamw, *state(shape), step=step, alpha=0.3, **options)
    rate, count = Input((), fill=cycled([0.25])), Input((), "i32", fill=cycled([3]))
    views = Input(ODD, "f16", "sliced"), Input(ODD, view="transposed")
    yield computed("OPT_STEP_SGD", FULL, ops.opt_step_sgd, _sgd, *views, rate, gives="f16", wd=0.0)
    yield computed("OPT_STEP_ADAMW", FULL, adamw, _adamw, *state(ODD), count, rate, beta1=0.0, beta2=0.5, wd=0.0)
