"""`gg.map_custom` and `gg.custom`. The user's function is traced once, and what it computes becomes a formula."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from ggjit import dtypes
from ggjit.backends import Device, get_device
from ggjit.dtypes import DType, Scalar
from ggjit.errors import ArgumentError, DTypeError, ShapeError, UnsupportedError
from ggjit.kernels.core import expressions
from ggjit.kernels.core.expressions import REDUCTIONS, Expression
from ggjit.lang import F32, I64
from ggjit.ops.core import custom_values
from ggjit.ops.core.checks import as_shape, check_tensors
from ggjit.ops.core.custom_values import Elements, Number, Tape
from ggjit.ops.core.define import (
    broadcast_shapes,
    broadcast_to,
    element_type,
    elementwise,
    float_type,
    from_indices,
    index_map,
    row_map,
    sum_to_shape,
    with_gradient,
)
from ggjit.ops.core.tensor import Tensor

MAX_OPERANDS = 256

Backwards: TypeAlias = Callable[..., Tensor | Sequence[Tensor | None]]


def map_custom(
    fn: Callable[..., Number], *tensors: Tensor, dtype: str | DType | None = None, grad: Backwards | None = None
) -> Tensor:
    """`fn(*elements)` at each place of the tensors, which broadcast as in NumPy. It fuses with its neighbours.

        gg.map_custom(lambda x: x * gg.kernel.tanh(x), x)
        gg.map_custom(lambda x: x - gg.kernel.row_max(x), x)

    `fn` is called once, now, with kernel values: they have Python's operators, and `gg.kernel` has functions of them.
    Its `row_sum` and the like reduce over the last axis, and a result made of those alone has the shape (..., 1).

    With no `dtype`, floats give f32 (f16 or bf16 if every tensor is), and integers and truth values i32 or i64.
    `grad(g, *tensors)`, for `gg.grad`, makes each tensor's gradient, or None, of the result's. It is given tensors.
    """
    if not tensors:
        raise ArgumentError("map_custom takes at least one tensor; gg.custom makes one from indices alone")
    check_tensors("map_custom", *tensors)
    shape, count = broadcast_shapes("map_custom", *(x.shape for x in tensors)), len(tensors)
    with custom_values.recording() as tape:
        elements = [tape.add("element", custom_values.element_register(x), number=n) for n, x in enumerate(tensors)]
        terms, kind = _traced("map_custom", tape, fn, elements, tensors, dtype)

    def of_elements(*args: Any) -> Any:
        return expressions.of_elements(terms, args[:count], args[count:])

    def of_rows(*args: Any) -> Any:
        return expressions.of_rows(terms, args[:count], args[count:])

    if _reduces(terms):
        if not shape:
            raise ShapeError("map_custom: a tensor of no axes has no row to reduce")
        rows, shape = [broadcast_to(x, shape) for x in tensors], shape if terms[-1].varies else (*shape[:-1], 1)
        result = row_map("map_custom", of_rows, shape, kind, *rows, scalars=tape.scalars, reduces=True)
    else:
        result = elementwise("map_custom", of_elements, kind, *tensors, scalars=tape.scalars)
    return _differentiable("map_custom", result, tensors, grad)


def custom(
    fn: Callable[..., Number],
    shape: Any,
    *tensors: Tensor,
    dtype: str | DType | None = None,
    grad: Backwards | None = None,
    device: str | Device | None = None,
) -> Tensor:
    """A tensor of `shape` whose element at the indices `at` is `fn(at, *tensors)`. It fuses with the op that uses it.

        gg.custom(lambda at, x: x[at[0], at[1] + 1] - x[at[0], at[1]], (n, k - 1), x)

    Inside `fn` a tensor has a `shape`, and an integer for each axis picks an element. An index outside its axis, as any
    negative one is, raises `RangeError` when the result is read, unless `gg.kernel.select` leaves that element out.

    The rest is as for `map_custom`. `device` is for an op of no tensors.
    """
    check_tensors("custom", *tensors)
    shape, count = as_shape(shape), len(tensors)
    if tensors and device is not None and get_device(device) is not tensors[0]._ref.node.device:
        raise ArgumentError(f"custom runs where its tensors are, on {tensors[0].device}; move them with .to(device)")
    with custom_values.recording() as tape:
        at = tuple(tape.add("index", custom_values.index_type(size), number=axis) for axis, size in enumerate(shape))
        terms, kind = _traced("custom", tape, fn, [at, *map(Elements, tensors, range(count))], tensors, dtype)
    if _reduces(terms):
        raise ArgumentError("rows are reduced in gg.map_custom; give it the result of gg.custom, and the two will fuse")

    def body(at: Any, *args: Any) -> Any:
        return expressions.of_indices(terms, at, args[:count], args[count:])

    if not tensors:
        return from_indices("custom", body, shape, kind, get_device(device), tape.scalars)
    return _differentiable(
        "custom", index_map("custom", body, shape, kind, *tensors, scalars=tape.scalars), tensors, grad
    )


def _reduces(terms: Expression) -> bool:
    return any(term.op in REDUCTIONS for term in terms)


def _traced(
    name: str, tape: Tape, fn: Callable[..., Any], args: Sequence[Any], xs: Sequence[Tensor], dtype: str | DType | None
) -> tuple[Expression, Scalar]:
    """What `fn` computes, and the type to store it in."""
    if len(xs) > MAX_OPERANDS:
        raise UnsupportedError(f"{name} takes up to {MAX_OPERANDS} tensors, not {len(xs)}; split it into several ops")
    _check_callable(name, fn, len(args))
    result = fn(*args)
    if result is None or isinstance(result, tuple | list):
        raise DTypeError(f"{name}'s function must return one value, not {type(result).__name__}")
    (result,) = custom_values.widened(result)
    floats = {float_type(x) for x in xs}
    natural = {F32: floats.pop() if len(floats) == 1 else dtypes.F32, I64: dtypes.I64}.get(
        result._term.type, dtypes.I32
    )
    kind = natural if dtype is None else dtypes.dtype(dtype)
    if not isinstance(kind, Scalar):
        raise DTypeError(f"{name} gives a scalar type, not {kind}; quantize its result with .astype")
    if not kind.is_float:
        result = custom_values.converted(result, kind.register)
    return tuple(tape.terms)[: tape.terms[result._term] + 1], kind


def _check_callable(name: str, fn: Any, count: int) -> None:
    if not callable(fn):
        raise DTypeError(f"{name} takes a function, not {type(fn).__name__}")
    try:
        inspect.signature(fn).bind(*range(count))
    except TypeError as error:
        raise ArgumentError(f"{name} calls its function with {count} argument(s): {error}") from None
    except ValueError:
        pass  # some built-in functions have no signature


def _differentiable(name: str, result: Tensor, xs: Sequence[Tensor], grad: Backwards | None) -> Tensor:
    if grad is None:
        return with_gradient(f"{name} without grad=", result, *((x, None) for x in xs))
    _check_callable(f"{name}'s grad", grad, 1 + len(xs))

    def rule(position: int, g: Tensor) -> Tensor:
        given, x = grad(g, *xs), xs[position]
        parts = given if isinstance(given, Sequence) else [given]
        part = parts[position] if len(parts) == len(xs) else None
        if not isinstance(part, Tensor) or not element_type(part).is_float:
            raise ArgumentError(
                f"{name}'s grad must return {len(xs)} result(s), and a float tensor for number {position}"
            )
        return sum_to_shape(broadcast_to(part, broadcast_shapes(f"{name}'s grad", part.shape, x.shape)), x.shape)

    return with_gradient(name, result, *((x, functools.partial(rule, position)) for position, x in enumerate(xs)))
