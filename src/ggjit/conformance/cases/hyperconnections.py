"""DeepSeek V4's hyper-connections."""

from collections.abc import Iterator

import numpy as np

from ggjit import ops
from ggjit.conformance.case import FULL, QUICK, TINY, Case, Near, U, computed, specialized, summed
from ggjit.conformance.formats import Array
from ggjit.conformance.inputs import Input, View, normal


def _pre(x: Array, weights: Array, scale: float = 1.0, gated: bool = False) -> Near:
    terms = scale * x * (1 / (1 + np.exp(-weights)) if gated else weights[..., None])
    size = np.abs(terms).sum(1)
    return Near(terms.sum(1), summed(x.shape[1], size) + 12 * U * size * gated)


def _post(x: Array, residual: Array, post: Array, comb: Array | None = None) -> Near:
    comb = np.eye(post.shape[1])[None] if comb is None else comb
    own, mixing = post[:, :, None] * x[:, None], comb.swapaxes(1, 2)
    return Near(own + mixing @ residual, summed(post.shape[1] + 1, np.abs(own) + np.abs(mixing) @ np.abs(residual)))


def mixing_cases() -> Iterator[Case]:
    def post(tokens: int, streams: int, size: int, dtype: str = "f32", view: View = "") -> list[Input]:
        shapes = (tokens, size), (tokens, streams, size), (tokens, streams), (tokens, streams, streams)
        return [Input(shape, dtype, view) for shape in shapes]

    for level, shape in ((TINY, (3, 4, 11)), (TINY, (0, 4, 8)), (TINY, (2, 1, 1)), (QUICK, (5, 3, 4101))):
        yield computed("DSV4_HC_PRE", level, ops.dsv4_hc_pre, _pre, Input(shape), Input(shape[:2]))
        yield computed("DSV4_HC_POST", level, ops.dsv4_hc_post, _post, *post(*shape))
    inputs = Input((3, 4, 37), "f16", "transposed"), Input((3, 4, 37), view="sliced", fill=normal(3))
    yield computed("DSV4_HC_PRE", FULL, ops.dsv4_hc_pre, _pre, *inputs, scale=0.25, gated=True)
    yield computed("DSV4_HC_PRE", FULL, specialized(ops.dsv4_hc_pre, 0, 1), _pre, Input((3, 4, 64)), Input((3, 4)))
    yield computed("DSV4_HC_POST", FULL, ops.dsv4_hc_post, _post, *post(3, 4, 37, "bf16", "transposed"))
    yield computed("DSV4_HC_POST", FULL, specialized(ops.dsv4_hc_post, 0, 1, 2), _post, *post(3, 4, 64)[:3])


def _balanced(mixes: Array, scale: Array, base: Array, eps: float, n_iter: int) -> Near:
    streams = round((len(base) + 1) ** 0.5) - 1
    logits = (mixes * scale[2] + base)[:, 2 * streams :].reshape(-1, streams, streams)
    comb = np.exp(logits - logits.max(2, keepdims=True))
    comb = comb / comb.sum(2, keepdims=True) + eps
    for axis in [1] + [2, 1] * (n_iter - 1):
        comb = comb / (comb.sum(axis, keepdims=True) + eps)
    # An error in a logit is a relative error in its weight. Each pass rounds a sum, its inverse and a product.
    largest = np.max(np.abs(mixes * scale[2]) + np.abs(base), initial=0)
    return Near(comb, ((16 + 8 * largest) * U + summed(2 * n_iter * (streams + 3), 2.0)) * comb)


def comb_cases() -> Iterator[Case]:
    for level, tokens, eps, n_iter in (
        (TINY, 3, 1e-6, 20),
        (TINY, 1, 0.1, 1),
        (TINY, 0, 0.0, 2),
        (QUICK, 301, 0.01, 3),
    ):
        inputs = Input((tokens, 24), fill=normal(2)), Input((3,)), Input((24,))
        yield computed("DSV4_HC_COMB", level, ops.dsv4_hc_comb, _balanced, *inputs, eps=eps, n_iter=n_iter)
    inputs = Input((11, 15), "f16", "transposed", normal(50)), Input((4,), view="stepped"), Input((15,), "bf16")
    yield computed("DSV4_HC_COMB", FULL, ops.dsv4_hc_comb, _balanced, *inputs, eps=1e-3, n_iter=4)
