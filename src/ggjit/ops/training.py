"""The cross-entropy loss, and the steps of SGD and AdamW."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from ggjit import dtypes, lang
from ggjit.dtypes import Scalar
from ggjit.errors import ArgumentError, DTypeError, ShapeError
from ggjit.graph import Read, Schedule, View
from ggjit.kernels.core import maps
from ggjit.kernels.core.operands import Column, Operand, Row, checked, narrowed
from ggjit.kernels.core.sources import Arg, Computed, Formula, Source
from ggjit.lang import F32, Value
from ggjit.ops import reductions
from ggjit.ops.copies import writable
from ggjit.ops.core.checks import check_indices, check_tensors, real
from ggjit.ops.core.creation import as_tensor
from ggjit.ops.core.define import Body, apply, broadcast_to, elementwise, full_like, index_map, row_map, with_gradient
from ggjit.ops.core.elementwise import own_type
from ggjit.ops.core.tensor import Tensor, detached, with_view
from ggjit.ops.norms import softmax_terms

IGNORED = -100  # the class that marks a row as having no loss, in torch and in datasets made for it


def _negative_log_softmax(logits: Row) -> Column:
    """-log(softmax(logits))."""
    peak = logits.max(logits.f32)
    log_total = lang.log(logits.sum(lambda j: lang.exp(logits.f32(j) - peak)))
    return lambda j: peak - logits.f32(j) + log_total


def _checked_label(at: Sequence[Value], labels: Operand, classes: Value) -> Value:
    label = lang.saturate(labels[at], classes.type)
    return lang.select(label.eq(IGNORED), -1, checked(lang.select(label.eq(IGNORED), 0, label), classes))


def _loss_of_classes(logits: Tensor, labels: Tensor) -> Tensor:
    check_indices("cross_entropy_loss", labels)
    shape, column = logits.shape, (*labels.shape, 1)
    ids = index_map("label", _checked_label, column, dtypes.I32, indices=[labels.reshape(column)], scalars=shape[-1:])

    def body(logits: Row, ids: Row) -> Column:
        peak, label = logits.max(logits.f32), ids[0]
        total, gap = logits.sums(
            lambda j: lang.exp(logits.f32(j) - peak),
            lambda j: lang.select(narrowed(j).eq(label), peak - logits.f32(j), 0.0),
        )
        loss = lang.select(label < 0, 0.0, gap + lang.select(total.eq(0.0), 0.0, lang.log(total)))
        return lambda _: loss

    def backwards(g: Row, logits: Row, ids: Row) -> Column:
        (weight, factor), label, outer = softmax_terms(logits, logits.f32), ids[0], g.f32(0)
        return lambda j: lang.select(
            label < 0, 0.0, (weight(j) * factor - lang.select(narrowed(j).eq(label), 1.0, 0.0)) * outer
        )

    def rule(g: Tensor) -> Tensor:
        return row_map("cross_entropy_loss_back", backwards, shape, dtypes.F32, g, logits, ids, reduces=True)

    losses = row_map("cross_entropy_loss", body, column, dtypes.F32, logits, ids, reduces=True)
    return reductions.sum(with_gradient("cross_entropy_loss", losses, (logits, rule))) / reductions.sum(ids >= 0)


def cross_entropy_loss(logits: Tensor, labels: Any) -> Tensor:
    """(..., K), (..., K) or (...) -> (), in f32: the mean over the rows of -sum(labels * log(softmax(logits))).

    `labels` are probabilities, such as one-hot rows, or an integer class for each row. Where a label is 0 its logit may
    be minus infinity. As in torch, rows of class -100 are left out of the mean. Any other class outside `range(K)` is
    an error when the result is read.
    """
    check_tensors("cross_entropy_loss", logits, axes=1)
    labels = as_tensor(labels, logits)
    if labels.shape == logits.shape[:-1] and not own_type(labels).is_float:
        return _loss_of_classes(logits, labels)
    if logits.shape != labels.shape:
        raise ShapeError(
            f"cross_entropy_loss: logits of shape {logits.shape} have labels {labels.shape} in {labels.dtype}; "
            "give an integer for each row, or probabilities"
        )
    shape = logits.shape

    def body(logits: Row, labels: Row) -> Column:
        peak = logits.max(logits.f32)
        total, weight, gap = logits.sums(
            lambda j: lang.exp(logits.f32(j) - peak),
            labels.f32,
            lambda j: lang.select(labels.f32(j).eq(0.0), 0.0, labels.f32(j) * (peak - logits.f32(j))),
        )
        loss = gap + lang.select(total.eq(0.0), 0.0, weight * lang.log(total))
        return lambda _: loss

    def of_logits(g: Row, logits: Row, labels: Row) -> Column:
        weight, factor = softmax_terms(logits, logits.f32)
        factor, outer = factor * labels.sum(labels.f32), g.f32(0)
        return lambda j: (weight(j) * factor - labels.f32(j)) * outer

    def backwards(body: Body, *xs: Tensor) -> Tensor:
        return row_map("cross_entropy_loss_back", body, shape, dtypes.F32, *xs, reduces=True)

    losses = with_gradient(
        "cross_entropy_loss",
        row_map("cross_entropy_loss", body, (*shape[:-1], 1), dtypes.F32, logits, labels, reduces=True),
        (logits, lambda g: backwards(of_logits, g, logits, labels)),
        (labels, lambda g: backwards(_negative_log_softmax, logits) * g),
    )
    return reductions.sum(losses) / losses.size


def _update(output: Source, *arguments: Source | Arg, formula: Formula) -> None:
    """Replaces each element by a formula of itself, of the sources and of the scalars."""
    sources = [each for each in arguments if not isinstance(each, Arg)]
    maps.fill(output, Computed(formula, output.dtype, output.shape, (output, *sources), arguments[len(sources) :]))


def _updated(name: str, body: Body, x: Tensor, others: Sequence[Tensor], scalars: Sequence[float]) -> Tensor:
    """`body(x, *others, *scalars)` at each place, in the memory of `x` if that was donated."""

    def widened(own: Value, *rest: Value) -> Value:
        result: Value = body(own, *(each.cast(own.type) for each in rest))
        return result

    op = Schedule(name, _update, (("formula", Formula(name, "element", widened)),), in_place=True)
    target = writable(name, x).reshape(x.size)
    flat = [broadcast_to(each.reshape(each.size), target.shape) for each in others]
    written = apply(op, target._ref.node.shape, x.dtype, [(each, Read.STORED) for each in (target, *flat)], scalars)
    return detached(with_view(written, View.of(x.shape)))


def _check_step(name: str, grad: Tensor, *updated: Tensor) -> None:
    check_tensors(name, grad, *updated)
    for x in updated:
        if x.shape != grad.shape:
            raise ShapeError(f"{name} takes tensors of one shape, not {x.shape} and {grad.shape}")
        if not isinstance(x.dtype, Scalar) or not x.dtype.is_float:
            raise DTypeError(f'{name} cannot update a tensor of type {x.dtype}; train its .astype("f32")')


def _setting(name: str, number: Tensor | float, like: Tensor) -> Tensor:
    if not isinstance(number, Tensor):
        return full_like(like, real(name, number), ())
    if number.size != 1:
        raise ShapeError(f"{name} must be a number or a tensor of one element, not one of shape {number.shape}")
    return number.reshape(())


def opt_step_sgd(a: Tensor, grad: Tensor, alpha: Tensor | float = 1e-3, wd: float = 0.0) -> Tensor:
    """A step of gradient descent with weight decay: a * (1 - alpha * wd) - alpha * grad, in the type of `a`.

    The result has no history, and takes the memory of `a` in a compiled function that donates it. The learning
    rate `alpha` is a number or a tensor of one element.
    """
    _check_step("opt_step_sgd", grad, a)

    def body(a: Value, grad: Value, alpha: Value, wd: Value) -> Value:
        return a * (1.0 - alpha * wd) - alpha * grad

    return _updated("sgd", body, a, [grad, _setting("alpha", alpha, a)], [real("wd", wd)])


def opt_step_adamw(
    a: Tensor,
    grad: Tensor,
    m: Tensor,
    v: Tensor,
    step: Tensor | int,
    alpha: Tensor | float = 1e-3,
    beta1: float = 0.9,
    beta2: float = 0.999,
    eps: float = 1e-8,
    wd: float = 0.0,
) -> tuple[Tensor, Tensor, Tensor]:
    """A step of AdamW. Returns the new (a, m, v). All have one shape; `m` and `v` start as zeros, and `step` at 1.

        m = beta1 * m + (1 - beta1) * grad
        v = beta2 * v + (1 - beta2) * grad²
        a = a * (1 - alpha * wd) - alpha * m / (1 - beta1^step) / (sqrt(v / (1 - beta2^step)) + eps)

    The results have no history, and take their operands' memory in a compiled function that donates those. `step` and
    the learning rate `alpha` are numbers or tensors of one element.
    """
    _check_step("opt_step_adamw", grad, a, m, v)
    betas = beta1, beta2 = real("beta1", beta1), real("beta2", beta2)
    if not all(0 <= beta < 1 for beta in betas):
        raise ArgumentError(f"opt_step_adamw: beta1 and beta2 must be at least 0 and below 1, not {beta1} and {beta2}")
    if not isinstance(step, Tensor) and not real("step", step) >= 1:
        raise ArgumentError(f"opt_step_adamw counts steps from 1, not from {step}")
    count = _setting("step", step, a)

    def unbias(step: Value, log_beta: Value) -> Value:
        return -1.0 / lang.expm1(step.cast(F32) * log_beta)

    def body(a: Value, m: Value, v: Value, alpha: Value, first: Value, second: Value, eps: Value, wd: Value) -> Value:
        return a * (1.0 - alpha * wd) - alpha * first * m / (lang.sqrt(v * second) + eps)

    factors = [elementwise("unbias", unbias, dtypes.F32, count, scalars=[math.log(beta or 1e-30)]) for beta in betas]
    m = _updated("adamw_m", lambda m, g, old, new: m * old + g * new, m, [grad], [beta1, 1 - beta1])
    v = _updated("adamw_v", lambda v, g, old, new: v * old + g * g * new, v, [grad], [beta2, 1 - beta2])
    others = [m, v, _setting("alpha", alpha, a), *factors]
    return _updated("adamw", body, a, others, [real("eps", eps), real("wd", wd)]), m, v
