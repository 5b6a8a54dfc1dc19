"""How ops are defined: as a formula, which fuses with its neighbours, or as a schedule with a kernel of its own."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any

from ggjit import dtypes
from ggjit.dtypes import DType, Interleaved, Scalar
from ggjit.errors import ArgumentError, DTypeError, RangeError, ShapeError
from ggjit.graph import Dim, Node, Read, Schedule, Shape, Size
from ggjit.kernels.sources import Formula
from ggjit.ops.core import Tensor, of_node, viewed

MAX_AXES = 6

Body = Callable[..., Any]
Scalars = Sequence[float | Size]


def apply(
    op: Formula | Schedule,
    shape: Shape,
    dtype: DType,
    inputs: Sequence[tuple[Tensor, Read]],
    scalars: Scalars = (),
    layout: Interleaved | None = None,
) -> Tensor:
    refs = tuple(x._ref for x, _ in inputs)
    devices = list(dict.fromkeys(ref.node.device for ref in refs))
    if len(devices) > 1:
        raise ArgumentError(f"{op.name} has operands on {devices[0]} and on {devices[1]}; move one with .to(device)")
    return of_node(Node(devices[0], dtype, shape, op, refs, tuple(read for _, read in inputs), tuple(scalars), layout))


def elementwise(name: str, body: Body, dtype: DType, *xs: Tensor, scalars: Scalars = (), moves: bool = False) -> Tensor:
    """`body(*values, *scalars)` at each place. The operands broadcast as in NumPy."""
    shape = broadcast_shapes(name, *(x.shape for x in xs))
    return apply(
        Formula(name, "element", body, moves=moves), shape, dtype, [(spread(x, shape), Read.SAME) for x in xs], scalars
    )


def row_map(
    name: str, body: Body, shape: Shape, dtype: DType, *xs: Tensor, scalars: Scalars = (), reduces: bool = False
) -> Tensor:
    """`body(*rows, *scalars)` returns the function from a column to the result there. Only last axes may differ."""
    return apply(Formula(name, "row", body, reduces), shape, dtype, [(x, Read.ROW) for x in xs], scalars)


def index_map(
    name: str, body: Body, shape: Shape, dtype: DType, *xs: Tensor, scalars: Scalars = (), moves: bool = False
) -> Tensor:
    """`body(at, *operands, *scalars)` is the element at the indices `at`."""
    return apply(Formula(name, "index", body, moves=moves), shape, dtype, [(x, Read.STORED) for x in xs], scalars)


def overwrite(op: Schedule, part: Tensor, inputs: Sequence[tuple[Tensor, Read]]) -> Tensor:
    """The whole of the tensor that `part` is a view of, after `op` has written to `part`."""
    node = part._ref.node
    return apply(op, node.shape, node.dtype, [(part, Read.STORED), *inputs], layout=node.layout)


def spread(x: Tensor, shape: Shape) -> Tensor:
    """A broadcast view, for a shape that is known to fit."""
    return viewed(x, x._ref.view.broadcast(shape))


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
    return x.dtype if isinstance(x.dtype, Scalar) else dtypes.F32


def check_tensors(name: str, *xs: object, axes: int = 0) -> None:
    for x in xs:
        if not isinstance(x, Tensor):
            raise DTypeError(f"{name} takes tensors, not {type(x).__name__}; make one with gg.tensor")
        if x.ndim < axes:
            raise ShapeError(f"{name} needs tensors of at least {axes} axes, not one of shape {x.shape}")


def check_indices(name: str, *xs: Tensor) -> None:
    check_tensors(name, *xs)
    for x in xs:
        if element_type(x).is_float:
            raise DTypeError(f"{name} takes integer indices, not {x.dtype}")


def real(name: str, number: object) -> float:
    if not isinstance(number, numbers.Real):
        raise DTypeError(f"{name} must be a number, not {type(number).__name__}")
    return float(number)


def whole_number(name: str, number: Any) -> int:
    try:
        return operator.index(number)
    except TypeError:
        raise DTypeError(f"{name} must be an integer, not {number!r}") from None


def as_shape(sizes: Any, lowest: int = 0) -> Shape:
    listed = sizes if isinstance(sizes, Sequence) or getattr(sizes, "ndim", 0) else [sizes]
    shape = tuple(size if isinstance(size, Dim) else whole_number("a size", size) for size in listed)
    if len(shape) > MAX_AXES or any(isinstance(size, int) and size < lowest for size in shape):
        raise ShapeError(f"{shape} is not a shape: it may have up to {MAX_AXES} sizes, none of them negative")
    return shape


def as_axis(axis: Any, x: Tensor) -> int:
    axis = whole_number("an axis", axis)
    if not -x.ndim <= axis < x.ndim:
        raise RangeError(f"a tensor of shape {x.shape} has no axis {axis}")
    return int(axis % x.ndim)
