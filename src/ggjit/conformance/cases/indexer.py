"""DeepSeek's lightning indexer."""

from collections.abc import Callable, Iterator

import numpy as np

from ggjit import ops
from ggjit.conformance.case import FULL, QUICK, TINY, Case, Level, Near, U, computed, summed
from ggjit.conformance.formats import Array
from ggjit.conformance.inputs import Input, View, cycled
from ggjit.graph import dim
from ggjit.ops import Tensor


def _indexed(q: Array, k: Array, weights: Array, mask: Array) -> Near:
    dots, sizes = (np.einsum("bthd,bnd->bthn", f(q), f(k[:, :, 0])) for f in (np.asarray, np.abs))
    mask = np.tile(mask, (len(q) // len(mask), 1, 1, 1))
    scores = np.einsum("bith,bthn->bitn", weights, np.maximum(dots, 0))
    size = np.einsum("bith,bthn->bitn", np.abs(weights), sizes)
    return Near(scores + mask, summed(q.shape[3], size) + summed(q.shape[2], size) + U * np.abs(scores + mask))


def cases() -> Iterator[Case]:
    def inputs(b: int, tokens: int, keys: int, heads: int, size: int, dtype: str, view: View = "") -> list[Input]:
        return [
            Input((b, tokens, heads, size), view=view),
            Input((b, keys, 1, size), dtype, view),
            Input((b, 1, tokens, heads)),
            Input((min(b, 2), 1, tokens, keys), "f16", fill=cycled([0, -np.inf, 0.5, 0, -3, 0, 0])),
        ]

    def case(level: Level, xs: list[Input], run: Callable[..., Tensor] = ops.lightning_indexer) -> Case:
        return computed("LIGHTNING_INDEXER", level, run, _indexed, *xs)

    for level, counts in ((TINY, (1, 2, 5, 8)), (TINY, (2, 0, 3, 8)), (QUICK, (4, 35, 77, 16))):
        yield case(level, inputs(*counts, 16, "f16"))
    yield case(FULL, inputs(2, 3, 19, 3, 7, "f32", "transposed"))
    yield case(FULL, inputs(2, 3, 19, 4, 64, "q4_0", "sliced"))
    tokens, keys = dim("tokens", 8), dim("keys", 64)
    run = ops.compile(
        ops.lightning_indexer, dynamic={0: {1: tokens}, 1: {1: keys}, 2: {2: tokens}, 3: {2: tokens, 3: keys}}
    )
    yield case(FULL, inputs(1, 3, 41, 4, 128, "q8_0"), run)
