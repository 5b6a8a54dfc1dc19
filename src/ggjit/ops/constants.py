"""Tensors that are made from numbers alone: `fill`, `arange`, and NumPy's `zeros`, `full`, `eye` and the like."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from ggjit import dtypes, lang
from ggjit.backends import Device, get_device
from ggjit.dtypes import Scalar
from ggjit.errors import ArgumentError, DTypeError, ShapeError
from ggjit.graph import Dim, Size
from ggjit.graph.dims import bound
from ggjit.graph.memory_plan import check_room
from ggjit.lang import Value
from ggjit.ops.copies import at_run_time, dup
from ggjit.ops.core.checks import as_shape, check_fixed, check_flag, check_indices, check_tensors, real, whole_number
from ggjit.ops.core.creation import as_tensor, tensor, tensor_within
from ggjit.ops.core.define import element_type, from_indices
from ggjit.ops.core.elementwise import as_element, common_type, own_type
from ggjit.ops.core.tensor import Tensor
from ggjit.ops.shapes import broadcast_to


def fill(x: Tensor, c: float) -> Tensor:
    """The number `c`, in the shape and type of `x` (f32 for a block format) and on its device."""
    check_tensors("fill", x)
    return full_like(x, as_element("fill's number", c, element_type(x)), element_type(x))


def full(shape: Any, fill_value: Any, dtype: Any = None, device: str | Device | None = None) -> Tensor:
    """A tensor of one number. With no `dtype` it has the type that `tensor` gives that number."""
    shape, is_plain = as_shape(shape), isinstance(fill_value, numbers.Real) and not isinstance(fill_value, np.generic)
    if dtype is None and is_plain and not (isinstance(fill_value, int) and abs(fill_value) >= 1 << 31):
        dtype = common_type(fill_value)
    kind = None if dtype is None else dtypes.dtype(dtype)
    if kind and not isinstance(kind, Scalar):
        return full(shape, fill_value, dtypes.F32, device).astype(kind)
    if (
        not isinstance(kind, Scalar) or not isinstance(fill_value, numbers.Real) or kind.size == 8
    ):  # kernels take 32 bits
        return dup(broadcast_to(asarray(fill_value, kind, device), shape))
    number = int(bool(fill_value)) if kind is dtypes.BOOL else as_element("the number to fill with", fill_value, kind)
    return from_indices("fill", lambda _, number: number, shape, kind, get_device(device), [number])


def full_like(x: Tensor, fill_value: Any, dtype: Any = None, device: str | Device | None = None) -> Tensor:
    """`full`, in the shape of `x`, and by default in its type (f32 for a block format) and on its device."""
    check_tensors("full_like", x)
    kind, home = own_type(x) if dtype is None else dtype, x._ref.node.device if device is None else device
    result = full(x.shape, fill_value, kind, home)
    return result if result._ref.node.inputs else at_run_time(result, x)


def _filled(number: int, shape: Any, more: tuple[Any, ...], dtype: Any, device: Any) -> Tensor:
    """Further sizes may follow the first, as in torch, or a type and a device may follow the shape."""
    if more and isinstance(more[0], int | np.integer | Dim):
        shape = (shape, *more)
    elif len(more) > 2:
        raise ArgumentError("a shape may be followed by a type and a device, and by nothing else")
    elif more:
        dtype, device = (*more, device)[:2]
    return full(shape, number, dtypes.F32 if dtype is None else dtype, device)


def zeros(shape: Any, *more: Any, dtype: Any = None, device: str | Device | None = None) -> Tensor:
    """A tensor of zeros, in f32 by default."""
    return _filled(0, shape, more, dtype, device)


def ones(shape: Any, *more: Any, dtype: Any = None, device: str | Device | None = None) -> Tensor:
    """A tensor of ones, in f32 by default."""
    return _filled(1, shape, more, dtype, device)


def zeros_like(x: Tensor, dtype: Any = None, device: str | Device | None = None) -> Tensor:
    """`full_like(x, 0)`."""
    return full_like(x, 0, dtype, device)


def ones_like(x: Tensor, dtype: Any = None, device: str | Device | None = None) -> Tensor:
    """`full_like(x, 1)`."""
    return full_like(x, 1, dtype, device)


def asarray(obj: Any, dtype: Any = None, device: str | Device | None = None, copy: bool | None = None) -> Tensor:
    """`tensor`, except that tensors keep their history, and one is copied only if it must be or `copy` says so."""
    check_flag("copy", copy is None or copy)
    result = tensor(obj, dtype, device) if (like := tensor_within(obj)) is None else as_tensor(obj, like)
    result = result if dtype is None else result.astype(dtype)
    result = result if device is None else result.to(device)
    if copy is False and result is not obj:
        raise ArgumentError("a tensor shares no memory with anything else, so this takes a copy")
    return dup(result) if copy and result is obj else result


def from_dlpack(x: Any, device: str | Device | None = None, copy: bool | None = None) -> Tensor:
    """A copy of another library's array."""
    return asarray(x, None, device, copy)


def astype(x: Tensor, dtype: Any, copy: bool = True, device: str | Device | None = None) -> Tensor:
    """`x.astype(dtype)`. Tensors are immutable, so `copy` changes nothing."""
    check_tensors("astype", x)
    return asarray(x.astype(dtype), None, device)


def eye(n_rows: int, n_cols: int | None = None, k: int = 0, dtype: Any = None, device: Any = None) -> Tensor:
    """A matrix with ones on its diagonal number `k`, which counts upwards from the main one. It is f32 by default."""
    rows, columns = (arange(n, device=device) for n in as_shape([n_rows, n_rows if n_cols is None else n_cols]))
    return (columns - rows[:, None] == whole_number("k", k)).astype(dtypes.F32 if dtype is None else dtype)


def one_hot(ids: Tensor, num_classes: int, dtype: Any = None) -> Tensor:
    """(...) -> (..., num_classes), in f32 by default: a 1 at each id. An id that is no class gives a row of zeros."""
    check_indices("one_hot", ids)
    classes = arange(as_shape([num_classes])[0], device=ids._ref.node.device)
    return (ids[..., None] == classes).astype(dtypes.F32 if dtype is None else dtype)


def linspace(
    start: float, stop: float, num: int = 50, endpoint: bool = True, dtype: Any = None, device: Any = None
) -> Tensor:
    """`num` evenly spaced numbers, in f32 by default. The last is `stop`, unless `endpoint` is False."""
    check_fixed("linspace", *(shape := as_shape([num])))
    check_flag("endpoint", endpoint)
    check_room(8 * bound(shape[0]), "linspace")
    values = np.linspace(float(real("start", start)), float(real("stop", stop)), bound(shape[0]), endpoint)
    kind = dtypes.F32 if dtype is None else dtypes.dtype(dtype)
    return tensor(np.floor(values) if isinstance(kind, Scalar) and not kind.is_float else values, kind, device)


def arange(
    start: Any, stop: Any = None, step: float = 1, dtype: Any = None, device: str | Device | None = None
) -> Tensor:
    """start + i * step for i from 0, in ceil((stop - start) / step) elements. The type is f32 by default, but
    `arange(n)` counts from 0 to an integer in i32.

    A float type is computed and counted in f32, as in ggml. An integer type is exact, and takes integers that fit i32.
    `stop` may be a varying size if `start` is 0 and `step` is 1.
    """
    if dtype is None:
        dtype = common_type(start, step, 0) if stop is None and not isinstance(start, Tensor) else dtypes.F32
    start, stop = (0, start) if stop is None else (start, stop)
    kind = dtypes.dtype(dtype)
    if not isinstance(kind, Scalar):
        raise DTypeError(f"arange makes a scalar type, not {kind}")
    narrow = dtypes.F32 if kind.is_float else dtypes.I32
    first, stride = as_element("start", start, narrow), as_element("step", step, narrow)
    count: Size
    if stride == 0:
        raise ArgumentError("arange's step cannot be 0")
    if isinstance(stop, Dim):
        if (first, stride) != (0, 1):
            raise ShapeError(f"arange reaches the varying size {stop} only from 0 and in steps of 1")
        count = stop
    elif kind.is_float:
        with np.errstate(all="ignore"):
            steps = np.ceil((np.float32(real("stop", stop)) - np.float32(first)) / np.float32(stride))
        if not np.isfinite(steps):
            raise ArgumentError(f"arange from {start} to {stop} in steps of {step} has no end")
        count = max(int(steps), 0)
    else:
        count = max(int(-((first - as_element("stop", stop, narrow)) // stride)), 0)
        for end in (first, first + (count - 1) * stride) if count else ():
            as_element("arange", end, kind)
    shape, register = as_shape([count]), narrow.register

    def body(at: Sequence[Value], first: Value, stride: Value) -> Value:
        column = at[0].cast(lang.I32) if is_short else at[0]
        return first.cast(register) + stride.cast(register) * column.cast(register)

    is_short = isinstance(count, Dim) or count < 1 << 31  # few CPUs convert a vector of i64 to floats
    return from_indices("arange", body, shape, kind, get_device(device), [first, stride])
