"""Rounds a matrix with error feedback, as GPTQ does: the columns still to be rounded make up for each one's error.

The loss of a row with errors e is e H e', where the Hessian H sums x'x over the inputs. With H = U D U' and U unit
triangular, that is the sum of D (e U)², and each term depends only on its own column and those rounded before it.
Blocks keep their columns and their own scales, so the result is an ordinary tensor of its format.
"""

from __future__ import annotations

from functools import cache

import numpy as np
from numpy.typing import NDArray

from ggjit import lang, ops
from ggjit.calibration.layers import Floats
from ggjit.calibration.threads import blas
from ggjit.dtypes import BlockFormat
from ggjit.dtypes.codebooks import Codebook
from ggjit.dtypes.encoding import Run, reciprocal, require
from ggjit.dtypes.scale_search import Weighted
from ggjit.graph import Read, Schedule
from ggjit.kernels.core.grid import gather, per_thread
from ggjit.kernels.core.operands import Operand, View
from ggjit.kernels.core.sources import Source
from ggjit.lang import F32, I32, Value
from ggjit.ops import Tensor
from ggjit.ops.core.compiled import Compiled
from ggjit.ops.core.define import apply


class Feedback:
    """A Hessian, factored for one format."""

    def __init__(self, format: BlockFormat, hessian: Floats) -> None:
        self.format, size, unit = format, format.block, _unit(format)
        # The columns with the largest inputs go first, while most others are left to make up for them.
        energy = np.diag(hessian).reshape(-1, size // unit, unit).mean(2)  # (blocks, units)
        self._blocks = np.argsort(-energy.mean(1), kind="stable")
        units = np.argsort(-energy[self._blocks], axis=1, kind="stable")
        inner = (units[..., None] * unit + np.arange(unit)).reshape(-1, size)  # (blocks, size)
        backwards = (self._blocks[:, None] * size + inner).ravel()[::-1]
        root = hessian[np.ix_(backwards, backwards)]
        _invert_cholesky(root)
        # R, with R'R the inverse Hessian. Its blocks are in the order of rounding, and their columns in their own.
        places = len(root) - 1 - (np.arange(len(inner))[:, None] * size + np.argsort(inner, axis=1)).ravel()
        self._root, self._columns = root[np.ix_(places, places)], backwards[places]
        self._inverses: list[Floats] = []  # of R's diagonal blocks
        self._operands: list[tuple[Tensor, ...]] = []  # of `_round_block`, after the elements
        same_unit = np.arange(size)[:, None] // unit == np.arange(size) // unit
        for start, order in zip(range(0, len(root), size), units, strict=True):
            own = self._root[start : start + size, start : start + size]
            self._inverses.append(inverse := np.linalg.inv(own))
            operands = own / np.diag(own)[:, None], (inverse**2 * same_unit).sum(1), order.astype(np.int32)
            self._operands.append(tuple(map(ops.tensor, operands)))

    def solve(self, rows: Floats) -> Floats:
        """(N, K) times the inverse Hessian."""
        return np.take(rows[:, self._columns] @ self._root.T @ self._root, np.argsort(self._columns), 1)

    def round(self, rows: Floats) -> NDArray[np.uint8]:
        """(N, K) -> (N, bytes of a row)."""
        size, errors = self.format.block, np.empty_like(rows)
        stored = np.empty((len(rows), len(self._blocks), self.format.size), np.uint8)
        with blas().limit(limits=1):  # its threads and ours would take turns too often, each spinning against the other
            for number, place in enumerate(self._blocks):
                start, own = number * size, slice(number * size, (number + 1) * size)
                x = rows[:, place * size : (place + 1) * size] - errors[:, :start] @ self._root[:start, own]
                rounded, values = _compiled(self.format)(ops.tensor(x), *self._operands[number])
                errors[:, own] = (x - values.numpy()) @ self._inverses[number]
                stored[:, place] = rounded._bytes().reshape(len(rows), -1)
        return stored.reshape(len(rows), -1)


def _invert_cholesky(matrix: Floats) -> None:
    """Replaces L L' with the inverse of L. NumPy's own routines would work on several copies in f64."""
    if (half := len(matrix) // 2) < 64:
        matrix[:] = np.tril(np.linalg.inv(np.linalg.cholesky(matrix)))
        return
    first, second = matrix[:half, :half], matrix[half:, half:]
    _invert_cholesky(first)
    below = matrix[half:, :half] @ first.T
    second -= below @ below.T
    _invert_cholesky(second)
    matrix[half:, :half], matrix[:half, half:] = -second @ (below @ first), 0


def _unit(format: BlockFormat) -> int:
    """How many elements are rounded at once. Eight of a codebook's share a point or the parity of their signs."""
    return 8 if isinstance(format, Codebook) else 1


@cache
def _compiled(format: BlockFormat) -> Compiled:
    def rounded(*operands: Tensor) -> tuple[Tensor, Tensor]:
        inputs = [(each, Read.STORED) for each in operands]
        result = apply(Schedule("round_block", _round_block), operands[0].shape, format, inputs)
        return result, result.astype("f32")

    return ops.compile(rounded)


def _round_block(output: Source, elements: Source, moves: Source, weights: Source, order: Source) -> None:
    """Encodes one block of each row. The format's own search picks the scales, and feedback then picks the codes.

    Row j of `moves` is what an error of one in column j takes from each column, and `order` lists the units.
    """
    target, format, size = View(output, writable=True), output.dtype, output.dtype.block
    assert isinstance(format, BlockFormat)
    with per_thread(target.shape[:1]) as row:
        rows = Operand(elements).row(row), Operand(weights).row(())
        x, importance = (Run(gather(each.f32, lang.index(0), size), size) for each in rows)
        require(x.fold(lang.maximum, lambda each: each.bitcast(I32) & 0x7FFFFFFF) < 0x7F800000)  # all are finite
        block, codes = target.block(target.place((*row, 0))), Run.empty(size // _unit(format), I32)

        def settle(column: Value, value: Value) -> None:
            error, move = x[column] - value, Operand(moves).row([column])
            x.fill(lambda at: lang.fma(move.f32(at), -error, x[at]))

        if isinstance(format, Codebook):
            (scale, subscales, _), values = format.fit(x, importance), Run.empty(8)
            with lang.loop(codes.size) as turn:
                octet = lang.index(Operand(order)[turn])
                subscale = subscales[octet // (format.group // 8)]
                codes[octet] = format.nearest(Weighted(x, importance).part(octet, 8), scale, subscale, values)
                with lang.loop(8) as at:
                    settle(octet * 8 + at, values[at])
            format.store(block, scale, subscales, codes)
            return
        format.encode(block, x, importance)
        steps, offsets = Run.empty(size // format.group), Run.empty(size // format.group)
        with lang.loop(steps.size) as group:
            offset = format.offset(block, group)
            steps[group], offsets[group] = format.step(block, group), lang.const(0.0, F32) if offset is None else offset
        with lang.loop(size) as turn:
            column = lang.index(Operand(order)[turn])
            step, offset = steps[column // format.group], offsets[column // format.group]
            codes[column], level = _nearest(format, (x[column] - offset) * reciprocal(step))
            settle(column, level * step + offset)
        format.store_codes(block, codes)


def _nearest(format: BlockFormat, x: Value) -> tuple[Value, Value]:
    """The code of the level nearest to `x`, and that level."""
    levels = format.levels or range(format.lowest - format.zero, format.highest - format.zero + 1)
    if isinstance(levels, range):
        level = lang.rint(lang.clamp(x, float(levels[0]), float(levels[-1])))
        return level.cast(I32) + format.zero, level
    # The code replaces the lowest bits of its level's distance, so that one minimum finds both.
    distances = abs(lang.const(list(map(float, levels)), F32) - lang.clamp(x, float(min(levels)), float(max(levels))))
    code = lang.across_lanes(distances.bitcast(I32) & -16 | lang.const(range(len(levels)), I32), lang.minimum) & 15
    return code, lang.table(np.array(levels, "<f4").tobytes())[code].bitcast(F32)
