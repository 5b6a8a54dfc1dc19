"""`get_rows` and `set_rows`: gathering and scattering the rows of a table."""

from __future__ import annotations

from collections.abc import Sequence

from ggjit import dtypes, lang
from ggjit.dtypes import Scalar
from ggjit.errors import RangeError, ShapeError
from ggjit.graph import Dim, Read, Schedule, Shape
from ggjit.graph.dims import product, quotient
from ggjit.kernels.core import scatters
from ggjit.kernels.core.operands import Column, Operand, checked
from ggjit.lang import Value
from ggjit.ops.copies import convert, repeat, writable, zeros_for
from ggjit.ops.core.checks import as_shape, check_indices, check_tensors
from ggjit.ops.core.define import element_type, full_like, index_map, overwrite, with_gradient
from ggjit.ops.core.replay import replayed
from ggjit.ops.core.tensor import Tensor, with_view

SET_ROWS = Schedule("set_rows", scatters.set_rows, in_place=True, moves=True)
SET_BLOCKS = Schedule("set_rows", scatters.set_blocks, in_place=True, moves=True)
ENCODE_ROWS = Schedule("set_rows", scatters.encode_rows, in_place=True)
ADD_ROWS = Schedule("add_rows", scatters.add_rows, in_place=True)


@replayed
def get_rows(table: Tensor, ids: Tensor) -> Tensor:
    """(V, K), (...) -> (..., K), or with a batch of tables (*B, V, K), (*B, ...) -> (*B, ..., K).

    Integers and f64 keep their type; the rest become f32, as in ggml. An id outside the table is an error when the
    result is read.
    """
    check_tensors("get_rows", table)
    check_indices("get_rows", ids)
    own = table.shape
    if table.ndim < 2 or ids.shape[: table.ndim - 2] != own[:-2]:
        raise ShapeError(f"get_rows takes shapes (*B, V, K) and (*B, ...), not {own} and {ids.shape}")
    _check_some_rows("get_rows", table, ids)
    dtype = dtypes.F32 if element_type(table).register == lang.F32 else table.dtype
    may_be_empty = isinstance(own[-2], Dim)

    def row(outer: Sequence[Value], table: Operand, ids: Operand) -> Column:
        number = Operand(ids.source)[outer or 0]  # as a number, even where the table's elements are only bits
        values = table.row((*outer[: len(table.shape) - 2], checked(number, table.shape[-2])))
        if may_be_empty:  # then not even the row that stands in for a bad one exists
            return lambda column: lang.choose(table.shape[-2] > 0, lambda: values[column], lambda: 0)
        return values.__getitem__

    shape = as_shape((*ids.shape, own[-1]))
    result = index_map("get_rows", row, shape, dtype, table, indices=[ids], moves=dtype is table.dtype, by_row=True)
    return with_gradient("get_rows", result, (table, lambda g: scatter_add(g, ids, own)), (ids, None))


def scatter_add(rows: Tensor, ids: Tensor, shape: Shape) -> Tensor:
    """The table of `shape` whose row v is the sum of the `rows` with the id v. It is the gradient of `get_rows`."""
    batch = shape[:-2]
    count = product(ids.shape[len(batch) :])
    inputs = [(rows.reshape(*batch, count, shape[-1]), Read.STORED)]
    return overwrite(ADD_ROWS, zeros_for(rows, shape), inputs, [ids.reshape(*batch, count)])


def _check_some_rows(name: str, table: Tensor, ids: Tensor) -> None:
    if table.shape[-2] == 0 and ids.size != 0:
        raise RangeError(f"{name}: every index is out of range for a table of shape {table.shape}")


def _in_range(at: Sequence[Value], ids: Operand, rows: Value) -> Value:
    return checked(ids[at], rows)


def set_rows(table: Tensor, rows: Tensor, ids: Tensor) -> Tensor:
    """(*B, V, K), (*B, N, K), (*b, N) -> a new (*B, V, K) in which row `ids[i]` is `rows[i]`, converted or quantized.

    The ids of one table must differ from one another. `b` may have fewer axes than `B`, and sizes that divide those of
    `B`: the ids are then repeated. In a compiled function that donates `table`, its memory is reused. An id outside it
    is an error.
    """
    check_tensors("set_rows", table, rows)
    check_indices("set_rows", ids)
    batches = zip(table.shape[-3::-1], ids.shape[-2::-1], strict=False)
    if (
        not 1 <= ids.ndim < table.ndim
        or rows.shape != (*table.shape[:-2], ids.shape[-1], table.shape[-1])
        or any(size != own and quotient(size, own) is None for size, own in batches)
    ):
        raise ShapeError(
            "set_rows takes shapes (*B, V, K), (*B, N, K) and (*b, N), where b divides B, "
            f"not {table.shape}, {rows.shape} and {ids.shape}"
        )
    _check_some_rows("set_rows", table, ids)
    if isinstance(table.shape[-2], Dim):  # the write is skipped if the table turns out empty, so check the ids apart
        ids = index_map("check", _in_range, ids.shape, dtypes.I32, indices=[ids], scalars=[table.shape[-2]])
    target = writable("set_rows", table)
    if isinstance(table.dtype, Scalar):
        op, source = SET_ROWS, (convert(rows, table.dtype), Read.ROW)
    elif rows.dtype is table.dtype and rows._ref.view.keeps_blocks(rows.dtype.block):
        op, source = SET_BLOCKS, (rows, Read.STORED)
    else:
        op, source = ENCODE_ROWS, (rows, Read.ROW)
    result, shape = with_view(overwrite(op, target, [source], [ids]), target._ref.view), rows.shape
    return with_gradient(
        "set_rows",
        result,
        (table, lambda g: set_rows(g, full_like(g, 0.0, shape), ids)),
        (rows, lambda g: get_rows(g, repeat(ids, shape[:-1]))),
        (ids, None),
    )
