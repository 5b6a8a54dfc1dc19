"""`fill` and `arange`."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ggjit import ops
from ggjit.conformance.case import FULL, QUICK, TINY, Case, Near, U, computed, moved
from ggjit.conformance.formats import Array
from ggjit.conformance.inputs import Input
from ggjit.ops import Tensor


def cases() -> Iterator[Case]:
    for level, x, c in (
        (TINY, Input((3, 37)), -1.5),
        (TINY, Input((3, 37)), -np.inf),
        (FULL, Input((3, 37), "f16", "transposed"), 0.1),
        (FULL, Input((3, 37), "i32"), 2**24 + 1),
        (FULL, Input((3, 37), "i64"), -(2**53) - 1),
    ):
        yield moved("FILL", level, ops.fill, lambda x, c: np.full(x.shape, c, x.dtype), x, c=c)

    def arange(like: Tensor, **options: Any) -> Tensor:
        return ops.arange(device=like._ref.node.device, **options)

    def counted(_: Array, start: float, stop: float, step: float, dtype: str) -> Near:
        values = np.arange(start, stop, step)
        return Near(values, 3 * U * (abs(start) + np.abs(values - start)))

    for level, start, stop, step, dtype in (
        (TINY, 0, 37, 1, "f32"),
        (TINY, 2.5, -7.0, -0.3, "f32"),
        (TINY, 3, 1, 1, "f32"),
        (QUICK, -1.0, 700.0, 0.125, "f32"),
        (FULL, 2**30, 2**30 - 200, -3, "i32"),
    ):
        yield computed(
            "ARANGE", level, arange, counted, Input((1,)), gives=dtype, start=start, stop=stop, step=step, dtype=dtype
        )
