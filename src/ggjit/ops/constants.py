"""Tensors that are made from numbers alone: `fill` and `arange`."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ggjit import dtypes, lang
from ggjit.backends import Device, get_device
from ggjit.dtypes import DType, Scalar
from ggjit.errors import ArgumentError, DTypeError, ShapeError
from ggjit.graph import Dim, Size
from ggjit.lang import Value
from ggjit.ops.copies import at_run_time, repeat
from ggjit.ops.core.checks import as_shape, check_tensors, real
from ggjit.ops.core.creation import as_tensor
from ggjit.ops.core.define import element_type, from_indices
from ggjit.ops.core.elementwise import as_element
from ggjit.ops.core.tensor import Tensor


def fill(x: Tensor, c: float) -> Tensor:
    """The number `c`, in the shape and type of `x` (f32 for a block format) and on its device."""
    check_tensors("fill", x)
    dtype = element_type(x)
    number = as_element("fill's number", c, dtype)
    if dtype.size == 8:  # a kernel's scalar arguments have 32 bits
        return repeat(as_tensor(number, x, dtype), x)
    result = from_indices("fill", lambda _, number: number, x.shape, dtype, x._ref.node.device, [number])
    return at_run_time(result, x)


def arange(
    start: float, stop: float | Size, step: float = 1, dtype: str | DType = "f32", device: str | Device | None = None
) -> Tensor:
    """start + i * step for i from 0, in ceil((stop - start) / step) elements.

    A float type is computed and counted in f32, as in ggml. An integer type is exact, and takes integers that fit i32.
    `stop` may be a varying size if `start` is 0 and `step` is 1.
    """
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
