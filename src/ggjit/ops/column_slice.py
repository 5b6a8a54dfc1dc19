"""A slice of the last axis, for the results of stacked matrices."""

from collections.abc import Sequence

from ggjit import dtypes, lang
from ggjit.kernels.core.operands import Operand
from ggjit.lang import Value
from ggjit.ops.core.define import index_map, with_gradient
from ggjit.ops.core.tensor import Tensor


def column_slice(x: Tensor, start: int, end: int) -> Tensor:
    """`x[..., start:end]`. Its gradient is a formula, so those of all of a tensor's slices are summed in one kernel."""
    if end - start == x.shape[-1]:
        return x
    step = 16 if start % 16 == end % 16 == 0 else 1  # one comparison then serves a whole vector

    def padded(at: Sequence[Value], g: Operand) -> Value:
        inside = (at[-1] // step >= start // step) & (at[-1] // step < end // step)
        return lang.choose(inside, lambda: g[*at[:-1], at[-1] - start], lambda: 0.0)

    return with_gradient("a slice", x[..., start:end], (x, lambda g: index_map("pad", padded, x.shape, dtypes.F32, g)))
