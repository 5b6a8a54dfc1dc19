"""Gives the blocks of a network each token's scale for each adapter, so that requests that differ share a pass.

Most blocks never see the `Batch`, and an architecture need not know of adapters. So the scales are set for as long as
a network is being traced, and a block finds those for its input by the input's device and number of rows.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ggjit import ops
from ggjit.backends import Device
from ggjit.ops import Tensor

if TYPE_CHECKING:
    from ggjit.runtime.model_loader import Weights

_tracing: ContextVar[Mapping[Device, tuple[Tensor, Tensor]]] = ContextVar("adapter scales")


@contextmanager
def tracing_with(scales: Mapping[Device, tuple[Tensor, Tensor]]) -> Iterator[None]:
    """For each device, the (tokens, adapters) scales and the indices of the wanted rows."""
    token = _tracing.set(scales)
    try:
        yield
    finally:
        _tracing.reset(token)


def scales_for(x: Tensor) -> Tensor:
    """(rows, adapters), for an `x` whose first axis is all of the pass's tokens, or else its wanted rows."""
    everywhere, device = _tracing.get(), x._ref.node.device
    scales, rows = everywhere.get(device) or next(iter(everywhere.values()))  # experts may be on a device of their own
    assert x.shape[0] in (scales.shape[0], rows.shape[0]), f"an adapted input of shape {x.shape} has no row a token"
    return (scales if x.shape[0] == scales.shape[0] else ops.get_rows(scales, rows)).to(device)


def by_row(values: Tensor, x: Tensor) -> Tensor:
    """(rows, n) with as many axes as `x`, so that it broadcasts over the heads or experts between those two."""
    return values[(slice(None), *[None] * (x.ndim - 2))]


@dataclass(frozen=True)
class Offsets:
    """Vectors that adapters add in proportion to their scales: control vectors, and changes to a norm's weight."""

    vectors: tuple[tuple[int, Tensor], ...] = ()  # each after its adapter's number

    @staticmethod
    def load(weights: Weights, vectors: Mapping[int, NDArray[Any]]) -> Offsets:
        return Offsets(tuple((n, weights.copy(ops.tensor(each.astype(np.float32)))) for n, each in vectors.items()))

    def added(self, base: Tensor, x: Tensor) -> Tensor:
        """`base` plus each vector, at the scale of each row of `x`."""
        for number, vector in self.vectors:
            if vector.shape[-1] != base.shape[-1]:  # several residual streams side by side, which all get it
                vector = ops.repeat(vector, base.shape[-1:])
            base = base + by_row(scales_for(x)[:, number : number + 1], x) * vector
        return base
