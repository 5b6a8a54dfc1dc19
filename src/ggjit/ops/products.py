"""Matrix products."""

from __future__ import annotations

from collections.abc import Sequence

from ggjit import dtypes
from ggjit.dtypes import BlockFormat, Scalar
from ggjit.errors import ShapeError
from ggjit.graph import Read, Schedule, Shape, Size, dims, realize
from ggjit.graph.dims import quotient
from ggjit.graph.evaluate import GRAPH_LOCK
from ggjit.kernels import activations, schedules
from ggjit.ops.core import Tensor
from ggjit.ops.creation import keep
from ggjit.ops.define import apply, broadcast_shapes, check_tensors, summed_to, with_gradient
from ggjit.ops.moves import cont, joined
from ggjit.ops.views import transpose

PACKED = Schedule("mul_mat", schedules.packed_product, has_epilogue=True)
DENSE = Schedule("mul_mat", schedules.dense_product, has_epilogue=True)


def mul_mat(w: Tensor, x: Tensor) -> Tensor:
    """(..., M, K), (..., N, K) -> (..., N, M) in f32: every row of `x` times every row of `w`.

    Of two batch axes, the smaller must divide the larger, and each of its matrices serves a run of the other's (grouped
    heads). With a matrix in a block format, `x` is rounded to int8 in blocks of 32, as in ggml.
    """
    check_tensors("mul_mat", w, axes=2)
    check_tensors("mul_mat", x, axes=1)
    if w.shape[-1] != x.shape[-1]:
        raise ShapeError(f"mul_mat: shapes {w.shape} and {x.shape} differ in their last axes")
    if x.ndim == 1:
        return mul_mat(w, x[None])[..., 0, :]
    return product(w, x, _repacked_in_place(w) if can_pack(w) and 0 not in x.shape else w)


def can_pack(w: Tensor) -> bool:
    if not isinstance(w.dtype, BlockFormat) or w.ndim != 2 or not all(isinstance(n, int) and n for n in w.shape):
        return False
    return w._ref.view.keeps_blocks(w.dtype.block)


def pack(matrices: Sequence[Tensor]) -> Tensor:
    """The rows of matrices of one type, one after another, in the layout that the device's product reads best."""
    first = matrices[0]
    caps = first._ref.node.device.caps
    return joined(matrices, 0, schedules.product_layout(caps, first.shape[1]) if can_pack(first) else None)


def _repacked_in_place(w: Tensor) -> Tensor:
    """A stored matrix changes its layout for good, so it is neither repacked again nor held twice."""
    node = w._ref.node
    with GRAPH_LOCK:
        if node.layout and w._ref.is_whole:
            return w
        if node.storage is None or not w._ref.is_whole:
            return pack([w])
        node.storage = realize(keep(pack([w]))._ref.node)
        return w


def product(w: Tensor, x: Tensor, stored: Tensor | None = None) -> Tensor:
    """`mul_mat` that takes `w` in the layout that it has, or that `stored`, a copy of it, has."""

    def of_w(g: Tensor) -> Tensor:
        if w.ndim == 2:  # one product then sums over the batch too
            return _product(transpose(x.reshape(-1, x.shape[-1])), transpose(g.reshape(-1, g.shape[-1])))
        return _ungrouped(_product(transpose(x), transpose(g)), w.shape)

    def of_x(g: Tensor) -> Tensor:
        return _ungrouped(_product(transpose(w), g), x.shape)

    return with_gradient("mul_mat", _product(w if stored is None else stored, x), (w, of_w), (x, of_x))


def _ungrouped(g: Tensor, shape: Shape) -> Tensor:
    """Sums the matrices of each run that one matrix of `shape` served."""
    own = (1,) * (g.ndim - len(shape)) + tuple(shape)
    for axis, size in enumerate(own[:-2]):
        if size != g.shape[axis]:
            before, after = g.shape[:axis], g.shape[axis + 1 :]
            runs = g.reshape(dims.product((*before, size)), quotient(g.shape[axis], size), dims.product(after))
            g = summed_to(runs, (runs.shape[0], 1, runs.shape[2])).reshape(*before, size, *after)
    return g.reshape(shape)


def _product(w: Tensor, x: Tensor) -> Tensor:
    layout, (rows, columns) = w._ref.node.layout, w.shape[-2:]
    if layout and w._ref.is_whole:
        assert isinstance(w.dtype, BlockFormat)
        flat, records = x.reshape(-1, columns), activations.records_for(w.dtype, layout)
        quantize = Schedule("quantize", activations.quantize, (("records", records),))
        rounded = apply(quantize, (flat.shape[0], records.words), dtypes.I32, [(flat, Read.ROW)])
        result = apply(PACKED, (flat.shape[0], rows), dtypes.F32, [(w, Read.STORED), (rounded, Read.STORED)])
        return result.reshape(*x.shape[:-1], rows)
    axes = max(w.ndim, x.ndim)
    a, b = (_along_rows(each[(None,) * (axes - each.ndim)]) for each in (w, x))
    batch = [_grouped(m, n) for m, n in zip(a.shape[:-2], b.shape[:-2], strict=True)]
    if None in batch:
        raise ShapeError(f"mul_mat: the batch axes of {w.shape} and {x.shape} do not divide one another")
    shape = (*(size or 0 for size in batch), x.shape[-2], rows)
    return apply(DENSE, shape, dtypes.F32, [(a, Read.STORED), (b, Read.STORED)])


def _along_rows(x: Tensor) -> Tensor:
    """A product reads each element many times, so gathering a transposed operand once is cheaper."""
    return cont(x) if x._ref.view.strides[-1] != 1 and isinstance(x.dtype, Scalar) else x


def _grouped(a: Size, b: Size) -> Size | None:
    return a if a == b or quotient(a, b) is not None else b if quotient(b, a) is not None else None


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """NumPy's `a @ b`, in f32."""
    check_tensors("@", a, b, axes=1)
    if a.shape[-1] != b.shape[-2 if b.ndim > 1 else 0]:
        raise ShapeError(f"@: shapes {a.shape} and {b.shape} do not fit")
    broadcast_shapes("@", a.shape[:-2], b.shape[:-2])
    if b.ndim == 1:
        return mul_mat(a if a.ndim > 1 else a[None], b)[(..., 0) if a.ndim == 1 else ...]
    if can_pack(a):
        return transpose(mul_mat(a, transpose(b)))
    return mul_mat(transpose(b), a)
