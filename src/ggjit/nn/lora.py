"""Applies LoRA adapters as two thin matmuls beside a matrix, which keeps its type and its bytes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggjit import ops
from ggjit.kernels.dispatch import has_outer_product
from ggjit.ops import Tensor
from ggjit.ops.matmul import mul_mat_as_stored
from ggjit.runtime.model_loader import Weights
from ggjit.weights.lora import LoraPair


@dataclass(frozen=True)
class LowRank:
    """All the LoRA pairs of one matrix, joined into two matrices whose rank is the sum of theirs."""

    down: Tensor  # (rank, columns), or one for each matrix of a stack
    scales: Tensor  # (rank,): kept apart, since 16-bit weights would round them
    up: Tensor  # (rows, rank), likewise

    @staticmethod
    def load(weights: Weights, pairs: Sequence[LoraPair], *stack: int) -> LowRank | None:
        if not pairs:
            return None

        def placed(array: NDArray[Any]) -> Tensor:
            return weights.copy(ops.tensor(array))

        down, up = _joined([pair.a for pair in pairs], stack, -2), _joined([pair.b for pair in pairs], stack, -1)
        scales = np.concatenate([np.full(pair.b.shape[-1], pair.gain, np.float32) for pair in pairs])
        # Rows as short as a rank fill few lanes, so where the device can, lanes run across the rows instead.
        across = not stack and has_outer_product(weights.device.caps)
        return LowRank(placed(down), placed(scales), placed(up.T).T if across else placed(up))


def adapted(
    y: Tensor, lora: LowRank | None, x: Tensor, matmul: Callable[[Tensor, Tensor], Tensor] = mul_mat_as_stored
) -> Tensor:
    """Adds the adapters' term to `y`, which is `matmul` of the base matrix and `x`."""
    return y if lora is None else y + matmul(lora.up, matmul(lora.down, x) * lora.scales)


def _joined(halves: Sequence[NDArray[Any]], stack: tuple[int, ...], axis: int) -> NDArray[Any]:
    dtype = halves[0].dtype if len({half.dtype for half in halves}) == 1 else np.dtype(np.float32)
    return np.concatenate([np.broadcast_to(half.astype(dtype), stack + half.shape[-2:]) for half in halves], axis)
