"""What the calibration text says of one matmul's inputs, and the rounding of its matrices by that."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggjit import ops
from ggjit.calibration.layers import Floats
from ggjit.calibration.rounding import Feedback
from ggjit.dtypes import BlockFormat
from ggjit.errors import RangeError, quoted
from ggjit.ops import Tensor

DAMPING = 0.1  # of the mean diagonal. GPTQ's 0.01 fits the text better, and other kinds of text worse.
SHRINKAGE = 0.5  # of each column's own diagonal, when there are as many inputs as columns
PRIOR_INPUTS = 16  # that weigh all columns alike
BATCH = 2048  # inputs in one product, which BLAS takes faster than a window's
ROWS = 4096  # of a matrix, rounded together


class Hessian:
    """Sums x'x over a matrix's inputs, and drift'x, where `drift` is what the matrix's results should gain."""

    def __init__(self, columns: int) -> None:
        self.count, self.sum = 0, np.zeros((columns, columns), np.float32)
        self.drift: Floats | None = None
        self._waiting: list[tuple[Floats, ...]] = []

    @staticmethod
    def for_each(matrices: Tensor) -> list[Hessian]:
        """One for each expert, or one for a plain matrix."""
        return [Hessian(matrices.shape[-1]) for _ in range(len(matrices) if matrices.ndim == 3 else 1)]

    def add(self, x: Floats, *drift: Floats) -> None:
        self._waiting.append((x, *drift))
        if sum(len(each[0]) for each in self._waiting) >= BATCH:
            self._flush()

    def _flush(self) -> None:
        if self._waiting:
            x, *drift = map(np.concatenate, zip(*self._waiting, strict=True))
            self._waiting.clear()
            self.count += len(x)
            self.sum += x.T @ x
            for each in drift:
                self.drift = each.T @ x + (0 if self.drift is None else self.drift)

    def damp(self) -> None:
        """Pulls it towards its diagonal and towards the identity, the more so the fewer inputs it has seen."""
        self._flush()
        diagonal, seen = np.diag(self.sum).astype(np.float64), max(self.count, 1)
        own = SHRINKAGE * len(diagonal) / seen
        typical = capped(diagonal).mean() or diagonal.mean() or 1.0
        np.fill_diagonal(self.sum, (1 + own) * (diagonal + (DAMPING + PRIOR_INPUTS / seen) * typical))


def capped(diagonal: NDArray[Any]) -> NDArray[Any]:
    """A few huge columns, as most models have, must not drown the others."""
    return diagonal.clip(max=100 * np.median(diagonal))


def add_inputs(hessians: list[Hessian], x: Floats, experts: NDArray[np.intp] | None) -> None:
    if experts is None:
        return hessians[0].add(x)
    for expert in np.unique(experts):
        hessians[expert].add(x[experts == expert])


def rounded(matrices: dict[str, tuple[Tensor, BlockFormat]], hessians: list[Hessian]) -> dict[str, Tensor]:
    """Rounds matrices that share their inputs, with a Hessian for each expert. Each first moves to undo the drift."""
    parts: dict[str, list[NDArray[np.uint8]]] = {name: [] for name in matrices}
    for expert, hessian in enumerate(hessians):
        hessian.damp()
        if not np.isfinite(hessian.sum).all():
            raise RangeError(f"the input of {quoted(next(iter(matrices)))} is not finite; the weights may be damaged")
        feedbacks = {format: Feedback(format, hessian.sum) for format in dict.fromkeys(f for _, f in matrices.values())}
        for name, (tensor, format) in matrices.items():
            matrix = tensor[expert] if tensor.ndim == 3 else tensor
            for first in range(0, len(matrix), ROWS):
                rows = matrix[first : first + ROWS].astype("f32").numpy()
                if hessian.drift is not None:
                    rows += feedbacks[format].solve(hessian.drift[first : first + ROWS])
                try:
                    parts[name].append(feedbacks[format].round(rows))
                except RangeError as error:
                    raise RangeError(f"the tensor {quoted(name)} cannot be stored as {format}: {error}") from None
    return {
        name: ops.from_bytes(np.concatenate(parts[name]), format, x.shape) for name, (x, format) in matrices.items()
    }
