"""The functions that ops are built from.

Most ops are a formula (`elementwise`, `row_map` or `index_map`), which fuses with its neighbours. An op that needs a
kernel of its own passes a `Schedule` to `apply`. `with_gradient` adds the rules that `grad` follows.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

import numpy as np

from ggjit import dtypes, ops
from ggjit.backends import Device
from ggjit.dtypes import DType, Interleaved, Scalar
from ggjit.errors import ArgumentError, OutOfMemoryError, ShapeError
from ggjit.graph import EMPTY, Node, Read, Schedule, Shape, Size
from ggjit.graph.dims import bound, product
from ggjit.kernels.core.sources import Formula
from ggjit.ops.core.autograd_history import Origin, Rule
from ggjit.ops.core.checks import MAX_ELEMENTS
from ggjit.ops.core.cpu_fallback import device_for
from ggjit.ops.core.scalar_arguments import kernel_argument, to_float
from ggjit.ops.core.tensor import Tensor, of_node, with_view

MAX_VISITED = 1 << 40  # elements that an op reads or writes: more than any memory holds, so only a broadcast has more

Body = Callable[..., Any]
Scalars = Sequence[float | Size]


def apply(
    op: Formula | Schedule,
    shape: Shape,
    dtype: DType,
    inputs: Sequence[tuple[Tensor, Read]],
    scalars: Scalars = (),
    layout: Interleaved | None = None,
    indices: Sequence[Tensor] = (),
) -> Tensor:
    """Adds an op to the graph. Its kernel gets `inputs`, then `indices`, then `scalars`.

    `indices` are integer tensors that the op only converts with `lang.index`, so any device can read them.
    """
    operands = [*inputs, *((x, Read.STORED) for x in indices)]
    refs = tuple(x._ref for x, _ in operands)
    device, *others = dict.fromkeys(ref.node.device for ref in refs)
    if others:
        raise ArgumentError(f"{op.name} has operands on {device} and on {others[0]}; move one with .to(device)")
    runs_on = device if op.moves else device_for(op.name, device, (dtype, *(x.dtype for x, _ in inputs)))
    if 0 in shape:
        return empty(device, dtype, shape, layout)
    check_visited(op.name, shape, *(ref.view.shape for ref in refs))
    reads = tuple(read for _, read in operands)
    node = Node(device, dtype, shape, op, refs, reads, tuple(map(kernel_argument, scalars)), layout)
    node.runs_on = runs_on
    return with_gradient(op.name, of_node(node), *((x, None) for x, _ in operands))


def check_visited(name: str, *shapes: Shape) -> None:
    """Refuses a shape so large that its kernel would run for days, since Ctrl-C is not seen until a kernel ends."""
    for shape in shapes:
        if math.prod([size for size in shape if type(size) is int]) > MAX_VISITED:
            raise OutOfMemoryError(f"{name}: there is no room or time for shape {shape}, over 2^40 elements; slice it")


def with_gradient(name: str, result: Tensor, *operands: tuple[Tensor, Rule | None]) -> Tensor:
    """Records that `result` was made from these operands, for `grad`.

    Each operand comes with a function from the result's gradient to its own, or with None if it has no gradient. List
    every operand, indices too. An op that is composed of others needs this only to replace their rules.
    """
    node, is_real = result._ref.node, element_type(result).is_float
    nbytes = 0 if any(x._ref.node is node for x, _ in operands) else node.nbytes(bound)
    return Tensor(result._ref, Origin(name, [(x._origin, rule) for x, rule in operands], is_real, nbytes))


def empty(device: Device, dtype: DType, shape: Shape, layout: Interleaved | None = None) -> Tensor:
    """A tensor of undefined content: one with no elements, or one that ops go on to write all of."""
    if 0 in shape and math.prod(size or 1 for size in shape if type(size) is int) > MAX_ELEMENTS:
        raise ShapeError(f"shape {shape} has sizes too large even for a tensor of no elements")
    return of_node(Node(device, dtype, shape, EMPTY, layout=layout))


def elementwise(name: str, body: Body, dtype: DType, *xs: Tensor, scalars: Scalars = (), moves: bool = False) -> Tensor:
    """`body(*values, *scalars)` for each element. The operands broadcast as in NumPy."""
    shape = broadcast_shapes(name, *(x.shape for x in xs))
    return apply(
        Formula(name, "element", body, moves=moves),
        shape,
        dtype,
        [(broadcast_to(x, shape), Read.SAME) for x in xs],
        scalars,
    )


def row_map(
    name: str, body: Body, shape: Shape, dtype: DType, *xs: Tensor, scalars: Scalars = (), reduces: bool = False
) -> Tensor:
    """An op on rows: `body(*rows, *scalars)` returns a function from a column's index to the result in that column.

    The operands and the result may differ only in their last axes.
    """
    return apply(Formula(name, "row", body, reduces), shape, dtype, [(x, Read.ROW) for x in xs], scalars)


def index_map(
    name: str,
    body: Body,
    shape: Shape,
    dtype: DType,
    *xs: Tensor,
    indices: Sequence[Tensor] = (),
    scalars: Scalars = (),
    moves: bool = False,
    by_row: bool = False,
) -> Tensor:
    """`body(at, *operands, *indices, *scalars)` is the element at the indices `at`. `Formula` explains `by_row`."""
    formula = Formula(name, "index", body, moves=moves, by_row=by_row)
    return apply(formula, shape, dtype, [(x, Read.STORED) for x in xs], scalars, indices=indices)


def from_indices(name: str, body: Body, shape: Shape, dtype: DType, device: Device, scalars: Scalars = ()) -> Tensor:
    """A tensor of `body(at, *scalars)`, with no operands."""
    runs_on = device_for(name, device, [dtype])
    if 0 in shape:
        return empty(device, dtype, shape)
    node = Node(device, dtype, shape, Formula(name, "index", body), scalars=tuple(map(kernel_argument, scalars)))
    node.runs_on = runs_on
    return of_node(node)


def full_like(like: Tensor, number: float, shape: Shape | None = None) -> Tensor:
    """An f32 tensor filled with `number`, on the device of `like`. Its shape is that of `like` by default."""
    shape = like.shape if shape is None else shape
    return from_indices("fill", lambda _, number: number, shape, dtypes.F32, like._ref.node.device, [to_float(number)])


def overwrite(
    op: Schedule, part: Tensor, inputs: Sequence[tuple[Tensor, Read]], indices: Sequence[Tensor] = ()
) -> Tensor:
    """Has `op` write `inputs` to the view `part`, and returns the whole tensor that `part` is a view of."""
    node = part._ref.node
    written = apply(op, node.shape, node.dtype, [(part, Read.STORED), *inputs], layout=node.layout, indices=indices)
    return of_node(node) if all(0 in x.shape for x, _ in inputs) else written


def overwrite_and_fill(
    op: Schedule, whole: Tensor, shape: Shape, inputs: Sequence[tuple[Tensor, Read]], indices: Sequence[Tensor] = ()
) -> tuple[Tensor, Tensor]:
    """`overwrite`, and a second result in f32, all of which `op` writes: `template(output, second, *inputs)`.

    The op is given empty memory, and a write with no kernel then takes that memory over. So the second result is
    ordered after the op and lives from before it. That holds only within one program, so `whole` must be traced.
    """
    assert whole._ref.node.traced, "evaluated apart from the op, the second result would be empty memory"
    memory = empty(whole._ref.node.device, dtypes.F32, shape)
    written = overwrite(op, whole, [(memory, Read.STORED), *inputs], indices)
    return written, overwrite(Schedule(op.name, None, in_place=True), memory, [(written, Read.STORED)])


def broadcast_to(x: Tensor, shape: Shape) -> Tensor:
    """A broadcast view, for a shape that is known to fit."""
    if x.shape == shape:
        return x
    own = x.shape
    return with_gradient("a broadcast", with_view(x, x._ref.view.broadcast(shape)), (x, lambda g: sum_to_shape(g, own)))


def sum_to_shape(x: Tensor, shape: Shape) -> Tensor:
    """Sums over the axes along which `shape` broadcasts to that of `x`."""
    padded = (1,) * (x.ndim - len(shape)) + tuple(shape)
    axes: list[tuple[Size, bool]] = [(n, n != own) for n, own in zip(x.shape, padded, strict=True) if n != 1]
    # Adjacent axes that are both summed, or both kept, are merged if the strides allow.
    runs = [(product(tuple(size for size, _ in run)), summed) for summed, run in groupby(axes, lambda axis: axis[1])]
    if not any(summed for _, summed in runs):
        return x.reshape(shape)
    if x._ref.view.reshape(tuple(size for size, _ in runs)) is not None:
        axes = runs
    x = x.reshape([size for size, _ in axes])
    for axis in reversed(range(x.ndim)):
        if axes[axis][1]:
            order = [*range(axis), *range(axis + 1, x.ndim), axis]
            x = ops.sum_rows(x.permute(order)).permute(np.argsort(order))
    return x.reshape(shape)


def broadcast_shapes(name: str, *shapes: Shape) -> Shape:
    result: list[Size] = []
    for axis in range(-max(map(len, shapes)), 0):
        sizes = {shape[axis] for shape in shapes if len(shape) >= -axis} - {1}
        if len(sizes) > 1:
            raise ShapeError(f"{name}: shapes {' and '.join(map(str, shapes))} do not broadcast")
        result.append(sizes.pop() if sizes else 1)
    return tuple(result)


def float_type(x: Tensor) -> DType:
    """The type of the result of a function that is computed in f32."""
    return x.dtype if x.dtype in (dtypes.F16, dtypes.BF16) else dtypes.F32


def element_type(x: Tensor) -> Scalar:
    """The type that ops see its elements as."""
    return dtypes.I8 if x.dtype is dtypes.BOOL else x.dtype if isinstance(x.dtype, Scalar) else dtypes.F32
