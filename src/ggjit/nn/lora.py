"""Applies LoRA adapters as two thin matmuls beside a matrix, which keeps its type and its bytes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggjit import dtypes, lang, ops
from ggjit.kernels.core.operands import Operand
from ggjit.kernels.dispatch import has_outer_product
from ggjit.lang import Value
from ggjit.ops import Tensor
from ggjit.ops.column_slice import column_slice
from ggjit.ops.core.define import elementwise, index_map
from ggjit.ops.matmul import mul_mat_as_stored
from ggjit.runtime.adapter_scales import by_row, scales_for
from ggjit.runtime.model_loader import Weights
from ggjit.weights.lora import LoraPair

# Set while a network is traced for training. From a matrix's name, rows and input to its pair's scaled low-rank
# product, (tokens, rank), and second half, (rank, rows); or to None if the matrix is not trained.
TRAINED: ContextVar[Callable[[str, int, Tensor], tuple[Tensor, Tensor] | None]] = ContextVar("trained pairs")


@dataclass(frozen=True)
class LowRank:
    """All the LoRA pairs of one matrix, joined into two matrices whose rank is the sum of theirs."""

    down: Tensor  # (rank, columns), or one for each matrix of a stack
    gains: Tensor  # (rank,): kept apart, since 16-bit weights would round them
    adapters: Tensor  # (rank,): the number of the adapter that each came from
    up: Tensor  # (rows, rank), likewise

    @staticmethod
    def load(weights: Weights, pairs: Sequence[LoraPair], *stack: int) -> LowRank | None:
        if not pairs:
            return None

        def placed(array: NDArray[Any]) -> Tensor:
            return weights.copy(ops.tensor(array))

        down, up = _joined([pair.a for pair in pairs], stack, -2), _joined([pair.b for pair in pairs], stack, -1)
        ranks = [pair.b.shape[-1] for pair in pairs]
        gains = np.repeat([pair.gain for pair in pairs], ranks).astype(np.float32)
        adapters = np.repeat([pair.adapter for pair in pairs], ranks).astype(np.int32)
        # Rows as short as a rank fill few lanes, so where the device can, lanes run across the rows instead.
        across = not stack and has_outer_product(weights.device.caps)
        return LowRank(placed(down), placed(gains), placed(adapters), placed(up.T).T if across else placed(up))

    def scaled(self, low: Tensor) -> Tensor:
        """Multiplies (rows, ..., rank) by each row's own scales. An adapter that is off gives exactly 0."""

        def factor(at: Sequence[Value], scales: Operand, gains: Operand, adapters: Operand) -> Value:
            return scales[at[0], lang.index(adapters[at[1]])] * gains[at[1]]

        def times(value: Value, factor: Value) -> Value:
            return lang.select(factor.eq(0), 0.0, value * factor)  # even if its value has overflowed

        shape, operands = (low.shape[0], low.shape[-1]), (scales_for(low), self.gains)
        factors = index_map("lora_factors", factor, shape, dtypes.F32, *operands, indices=[self.adapters])
        return elementwise("lora_scale", times, dtypes.F32, low, by_row(factors, low))


def adapted(
    y: Tensor, lora: LowRank | None, x: Tensor, matmul: Callable[[Tensor, Tensor], Tensor] = mul_mat_as_stored
) -> Tensor:
    """Adds the adapters' term to `y`, which is `matmul` of the base matrix and `x`."""
    return y if lora is None else y + matmul(lora.up, lora.scaled(matmul(lora.down, x)))


def trained_parts(parts: list[Tensor], rows: Mapping[str, int], x: Tensor) -> list[Tensor]:
    """Adds the terms of the pairs that are being trained. `parts` divide the results of the matrices in `rows`."""
    if not (pair_of := TRAINED.get(None)):
        return parts
    results: list[Tensor] = []
    for name, count in rows.items():
        pair, start = pair_of(name, count, x), 0
        while start < count:
            part = parts[len(results)]
            end = start + part.shape[-1]
            results.append(part + mul_mat_as_stored(column_slice(pair[1], start, end).T, pair[0]) if pair else part)
            start = end
    return results


def _joined(halves: Sequence[NDArray[Any]], stack: tuple[int, ...], axis: int) -> NDArray[Any]:
    dtype = halves[0].dtype if len({half.dtype for half in halves}) == 1 else np.dtype(np.float32)
    return np.concatenate([np.broadcast_to(half.astype(dtype), stack + half.shape[-2:]) for half in halves], axis)
