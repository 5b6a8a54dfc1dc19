"""Ops on a strided region of a tensor: `view` reads one, and `set`, `acc` and `cpy` write to one.

Strides and offsets count elements of the tensor in row-major order, where ggml's count bytes.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ggjit import dtypes
from ggjit.dtypes import Scalar
from ggjit.errors import ArgumentError, DTypeError, RangeError, ShapeError
from ggjit.graph import Dim, Read, Schedule, Shape, Size, View
from ggjit.graph.dims import bound, product, resolve, terms
from ggjit.graph.memory_plan import check_room
from ggjit.kernels.core import maps
from ggjit.ops.constants import arange
from ggjit.ops.copies import cont, convert, writable, write_into, zeros_for
from ggjit.ops.core.checks import MAX_ELEMENTS, as_shape, check_tensors, is_list, listed, whole_number
from ggjit.ops.core.define import element_type, full_like, overwrite, with_gradient
from ggjit.ops.core.tensor import Tensor, with_view
from ggjit.ops.rows import scatter_add

ADD_TO = Schedule("acc", maps.add_to, in_place=True)
MAX_INSTANCES = 1 << 18  # a few seconds' work

Offset = int | Sequence[int]


def view(x: Tensor, shape: Any, strides: Sequence[int] | None = None, offset: Offset = 0) -> Tensor:
    """The tensor of `shape` whose element i is element `offset + sum(i * strides)` of `x` in row-major order.

    Strides count elements, not bytes, and may be negative or 0; by default they are row-major for `shape`. `offset` may
    also be the indices of an element of `x`. Nothing is moved unless `x` is itself a strided view.
    """
    check_tensors("view", x)
    shape, own = as_shape(shape), x.shape
    region = _region("view", own, shape, View.of(shape).strides if strides is None else strides, offset)
    return with_gradient("view", _view_of(x, region), (x, lambda g: _scatter(g, own, region)))


def set(a: Tensor, b: Tensor, strides: Sequence[int] | None = None, offset: Offset = 0) -> Tensor:
    """A new `a` in which `view(a, b.shape, strides, offset)` is `b`, converted or quantized to the type of `a`.

    The strides default to those of the last axes of `a`, so `set(a, b, offset=(1, 2))` puts the corner of `b` at
    `a[1, 2]`. No two elements may share a place. In a compiled function that donates `a`, its memory is reused.
    """
    region = _target("set", a, b, strides, offset)
    if _overlaps(region):
        raise ArgumentError(f"set: with strides {region.strides}, elements of shape {b.shape} would share a place")
    return _write("set", a, b, region)


def acc(a: Tensor, b: Tensor, strides: Sequence[int] | None = None, offset: Offset = 0) -> Tensor:
    """A new `a` in which `b` is added to `view(a, b.shape, strides, offset)`. The rest is as for `set`.

    If `a` holds floats, elements of `b` may share a place, and all are added.
    """
    region = _target("acc", a, b, strides, offset)
    overlaps, holds_floats = _overlaps(region), element_type(a).is_float
    if not holds_floats and (overlaps or element_type(b).is_float):
        raise DTypeError(f"acc adds to {a.dtype} only integers, each at a place of its own; convert it to floats first")
    if overlaps:
        result = convert(a + _scatter(b, a.shape, region), a.dtype)
    elif isinstance(a.dtype, Scalar):
        target = writable("acc", a)
        result = with_view(overwrite(ADD_TO, with_view(target, region), [(b, Read.ROW)]), target._ref.view)
    else:
        result = _write("acc", a, _view_of(a, region) + b, region)
    return with_gradient("acc", result, (a, lambda g: g), (b, lambda g: _view_of(g, region)))


def cpy(a: Tensor, b: Tensor, key: Any = ...) -> Tensor:
    """A new `b` that holds the elements of `a` in row-major order, converted or quantized to the type of `b`.

    The result always has the shape and type of `b`, which is unchanged. With `key`, such as `np.s_[:, 4:8]`, only
    `b[key]` is replaced, and must have as many elements as `a`; donating `b` to a compiled function makes that a write
    in place.
    """
    check_tensors("cpy", a, b)
    if a._ref.node.device is not b._ref.node.device:
        raise ArgumentError(f"cpy has operands on {a.device} and on {b.device}; move one with .to(device)")
    region = with_view(b, View.of(b.shape))[key]._ref.view
    if a.size != product(region.shape):
        raise ShapeError(f"cpy: shapes {a.shape} and {region.shape} have different numbers of elements")
    if not region.covers(b.shape):
        return _write("cpy", b, a.reshape(region.shape), region)
    own = a.shape
    # Converting to a scalar type first spares a strided view a copy before it is reshaped.
    early = cont(convert(a, b.dtype)) if isinstance(b.dtype, Scalar) else a
    result = cont(_in_type_of(b, early.reshape(b.shape)))
    return with_gradient("cpy", result, (a, lambda g: g.reshape(own)))


def _in_type_of(like: Tensor, x: Tensor) -> Tensor:
    """`convert`, which also quantizes anew a view that cuts through the blocks of that same format."""
    is_cut = x.dtype is like.dtype and x.dtype.block > 1 and not x._ref.view.keeps_blocks(x.dtype.block)
    return convert(convert(x, dtypes.F32) if is_cut else x, like.dtype)


def _write(name: str, a: Tensor, b: Tensor, region: View) -> Tensor:
    target, block = writable(name, a), a.dtype.block
    if block > 1 and not region.is_empty and not region.keeps_blocks(block):
        raise ShapeError(f"{name}: a region of shape {region.shape} cuts through {a.dtype}'s blocks of {block}")
    result = (
        target
        if region.is_empty
        else with_view(write_into(with_view(target, region), _in_type_of(a, b)), target._ref.view)
    )
    return with_gradient(
        name,
        result,
        (a, lambda g: _write(name, g, full_like(g, 0.0, region.shape), region)),
        (b, lambda g: _view_of(g, region)),
    )


def _view_of(x: Tensor, region: View) -> Tensor:
    whole = x if x._ref.view.is_contiguous else cont(x)
    return with_view(whole, View(region.shape, region.strides, whole._ref.view.offset + region.offset))


def _scatter(x: Tensor, shape: Shape, region: View) -> Tensor:
    """Zeros of `shape`, with `x` added at the region's places."""
    if not _overlaps(region):
        return _write("view", zeros_for(x, shape), x, region)
    size = product(shape)
    places = with_view(arange(0, size, dtype=dtypes.I32, device=x._ref.node.device), region)
    return scatter_add(x.reshape(x.size, 1), places, (size, 1)).reshape(shape)


def _target(name: str, a: Tensor, b: Tensor, strides: Sequence[int] | None, offset: Offset) -> View:
    check_tensors(name, a, b)
    if strides is not None:
        return _region(name, a.shape, b.shape, strides, offset)
    if b.ndim > a.ndim:
        raise ShapeError(f"{name}: shape {b.shape} has more axes than {a.shape}, so it needs strides")
    region = _region(name, a.shape, b.shape, View.of(a.shape).strides[a.ndim - b.ndim :], offset)
    if is_list(offset):
        corner = [int(each) for each in listed("offset", offset)]
        for start, size, room in zip(corner[::-1], b.shape[::-1], a.shape[::-1], strict=False):
            if start + bound(size) > bound(room):
                raise RangeError(f"{name}: shape {b.shape} at {tuple(corner)} reaches outside shape {a.shape}")
    return region


def _region(name: str, whole: Shape, shape: Shape, strides: Any, offset: Offset) -> View:
    if not is_list(strides) or len(strides := listed("strides", strides)) != len(shape):
        raise ArgumentError(f"{name} takes a stride for each axis of shape {shape}, not {strides!r}")
    steps = tuple(step if isinstance(step, Dim) else whole_number("a stride", step) for step in strides)
    first: Size
    if is_list(offset):
        corner = [whole_number("an offset", each) for each in listed("offset", offset)]
        if len(corner) != len(whole) or not all(0 <= i <= bound(size) for i, size in zip(corner, whole, strict=True)):
            raise RangeError(f"{name}: {tuple(corner)} is not a place in shape {whole}")
        first = sum(i * step for i, step in zip(corner, View.of(whole).strides, strict=True))
    else:
        first = offset if isinstance(offset, Dim) else whole_number("an offset", offset)
    region = View(shape, steps, first)
    if any(abs(bound(each)) > MAX_ELEMENTS for each in (*steps, first)) or not _fits(region, product(whole)):
        raise RangeError(f"{name}: shape {shape} with strides {steps} and offset {first} reaches outside shape {whole}")
    if region.is_empty:
        return View.of(shape)
    # The stride of an axis of one element means nothing, and may be too large for a kernel's argument.
    return View(shape, tuple(1 if size == 1 else step for size, step in zip(shape, steps, strict=True)), first)


def _instances(region: View, size: Size = 0) -> list[tuple[View, int]]:
    """The region and a size, at enough values of their symbols to settle a question about all values.

    What is linear in a symbol is at its extremes when the symbol is.
    """
    sizes = [size, region.offset, *(n * (step or 1) for n, step in zip(region.shape, region.strides, strict=True))]
    powers = [symbols for each in sizes for symbols, _ in terms(each)]
    symbols = list(dict.fromkeys(itertools.chain(*powers)))
    ranges = [
        range(symbol[1] + 1) if any(each.count(symbol) > 1 for each in powers) else (0, 1, symbol[1])
        for symbol in symbols
    ]
    if math.prod(map(len, ranges)) > MAX_INSTANCES:
        raise ShapeError(f"a region of shape {region.shape} cannot be checked at so many sizes; lower their bounds")
    found = []
    for numbers in itertools.product(*ranges):
        values = dict(zip(symbols, numbers, strict=True))
        shape, strides = (tuple(resolve(n, values) for n in each) for each in (region.shape, region.strides))
        found.append((View(shape, strides, resolve(region.offset, values)), resolve(size, values)))
    return found


def _fits(region: View, size: Size) -> bool:
    def fits(fixed: Any, size: int) -> bool:
        reaches = [(n - 1) * step for n, step in zip(fixed.shape, fixed.strides, strict=True)]
        first, last = (fixed.offset + sum(pick(reach, 0) for reach in reaches) for pick in (min, max))
        return bool(first >= 0 and last < size)

    return region.is_empty or all(fixed.is_empty or fits(fixed, its) for fixed, its in _instances(region, size))


def _overlaps(region: View) -> bool:
    def overlaps(fixed: Any) -> bool:
        axes = sorted((abs(step), n) for n, step in zip(fixed.shape, fixed.strides, strict=True) if n > 1)
        reaches = list(itertools.accumulate(((n - 1) * step for step, n in axes), initial=0))
        if all(step > reach for (step, _), reach in zip(axes, reaches, strict=False)):
            return False
        if bound(product(fixed.shape)) > reaches[-1] + 1:
            return True
        check_room(24 * bound(product(fixed.shape)), "checking these strides for overlaps")
        places = sum(np.ix_(*(np.arange(n) * step for step, n in axes)), np.zeros((), np.int64))  # axes that interleave
        return bool(np.unique(places).size < places.size)

    return not region.is_empty and any(not fixed.is_empty and overlaps(fixed) for fixed, _ in _instances(region))
