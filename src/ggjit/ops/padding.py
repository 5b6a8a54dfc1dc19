"""Padding, rolling, and cutting an image into windows. Scalar types are kept; a block format becomes f32."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ggjit import lang
from ggjit.errors import ArgumentError, ShapeError
from ggjit.graph import Read, Schedule, Shape, Size
from ggjit.kernels.core import padding
from ggjit.kernels.core.operands import Column, Operand
from ggjit.lang import Value
from ggjit.ops.copies import repeat_back
from ggjit.ops.core.checks import (
    as_axis,
    as_shape,
    check_fixed,
    check_flag,
    check_tensors,
    is_list,
    listed,
    warn_of_rows,
    whole_number,
)
from ggjit.ops.core.define import apply, element_type, index_map, with_gradient
from ggjit.ops.core.tensor import Tensor

ZEROS_AROUND = Schedule("pad", padding.zeros_around, moves=True)
WRAPPED = Schedule("wrap", padding.wrapped, moves=True)
MIRRORED = Schedule("pad_reflect", padding.mirrored, moves=True)


def _pad_op(op: Schedule, x: Tensor, shape: Shape, numbers: Sequence[int]) -> Tensor:
    return apply(op, shape, element_type(x), [(x, Read.STORED)], numbers)


def pad(x: Tensor, padding: int | Sequence[int | tuple[int, int]], circular: bool = False) -> Tensor:
    """Adds zeros around `x`, or with `circular` the elements from its other side.

    `padding` has an entry for each of the last axes, in NumPy's order: a pair (before, after), or one number, which is
    added after. So `pad(x, [(1, 1), 2])` is (..., H, W) -> (..., H + 2, W + 2). A negative number cuts elements off.
    """
    check_tensors("pad", x, axes=1)
    entries = [listed("padding", each) if is_list(each) else [0, each] for each in listed("padding", padding)]
    if len(entries) > x.ndim or any(len(each) != 2 for each in entries):
        raise ArgumentError(f"pad takes a number or a pair for each of the last axes of {x.shape}, not {padding!r}")
    check_flag("pad: circular", circular)
    pairs = [(0, 0)] * (x.ndim - len(entries))
    pairs += [(whole_number("padding", before), whole_number("padding", after)) for before, after in entries]
    check_fixed("pad", *(size for size, pair in zip(x.shape, pairs, strict=True) if any(pair)))
    if any(min(pair) < 0 and -min(pair) > size for size, pair in zip(x.shape, pairs, strict=True)):
        raise ShapeError(f"pad: {padding} cuts off more than shape {x.shape} has")
    own, shape = x.shape, as_shape([size + sum(pair) for size, pair in zip(x.shape, pairs, strict=True)])
    if circular:
        if 0 in own and 0 not in shape:
            raise ShapeError(f"pad: shape {own} has no elements to wrap around")
        return _wrapped("pad", x, shape, [before for before, _ in pairs])
    result = _pad_op(ZEROS_AROUND, x, shape, [before for before, _ in pairs])
    return with_gradient("pad", result, (x, lambda g: _pad_op(ZEROS_AROUND, g, own, [-each for each, _ in pairs])))


def _wrapped(name: str, x: Tensor, shape: Shape, shifts: Sequence[int]) -> Tensor:
    own = x.shape
    starts = [-shift % size if shift and size else 0 for shift, size in zip(shifts, own, strict=True)]

    def backwards(g: Tensor) -> Tensor:
        """Pads to whole copies of `x`, and adds those up."""
        if shape == own:
            return _wrapped(name, g, own, [-shift for shift in shifts])
        ends: list[Any] = [new + start for new, start in zip(shape, starts, strict=True)]
        whole = [size if size in (0, end) else end + -end % size for end, size in zip(ends, own, strict=True)]
        return repeat_back(_pad_op(ZEROS_AROUND, g, tuple(whole), starts), own)

    return with_gradient(name, _pad_op(WRAPPED, x, shape, starts), (x, backwards))


def roll(x: Tensor, shift: int | Sequence[int], axis: int | Sequence[int] | None = None) -> Tensor:
    """Moves elements `shift` places on along `axis`; those that fall off the end come back at the start.

    Both may be lists. With no `axis`, the shifts are those of the last axes, in NumPy's order.
    """
    check_tensors("roll", x, axes=1)
    if axis is None and not is_list(shift):
        warn_of_rows("roll", x, for_all="gg.numpy.roll", depth=3)
    given = listed("shift", shift, 1 if axis is None else len(listed("axis", axis)))
    amounts = [whole_number("a shift", each) for each in given]
    axes = [as_axis(each, x) for each in (range(-len(amounts), 0) if axis is None else listed("axis", axis))]
    if len(axes) != len(amounts):
        raise ArgumentError(f"roll has {len(amounts)} shifts for {len(axes)} axes")
    shifts = [sum(n for n, its in zip(amounts, axes, strict=True) if its == each) for each in range(x.ndim)]
    check_fixed("roll", *(size for size, n in zip(x.shape, shifts, strict=True) if n))
    return _wrapped("roll", x, x.shape, shifts)


def pad_reflect_1d(x: Tensor, p0: int, p1: int) -> Tensor:
    """(..., L) -> (..., p0 + L + p1): each row between its reflections, which do not repeat its first or last element.

    `p0` and `p1` must be less than L.
    """
    check_tensors("pad_reflect_1d", x, axes=1)
    check_fixed("pad_reflect_1d", x.shape[-1])
    before, after, size = whole_number("p0", p0), whole_number("p1", p1), x.shape[-1]
    if not (0 <= before < size and 0 <= after < size):
        raise ShapeError(f"pad_reflect_1d: rows of {size} cannot be padded by {before} and {after}")

    def backwards(g: Tensor) -> Tensor:
        left, right = g[..., :before][..., ::-1], g[..., before + size :][..., ::-1]
        borders = pad(left, [(1, size - 1 - before)]) + pad(right, [(size - 1 - after, 1)])
        return g[..., before : before + size] + borders

    result = _pad_op(MIRRORED, x, (*x.shape[:-1], before + size + after), [before])
    return with_gradient("pad_reflect_1d", result, (x, backwards))


def _window(name: str, w: int, *sizes: Size) -> int:
    check_fixed(name, *sizes)
    if whole_number("w", w) < 1:
        raise ArgumentError(f"{name}: a window's side must be at least 1, not {w}")
    as_shape([w, w])
    return int(w)


def win_part(x: Tensor, w: int) -> Tensor:
    """(H, W, C) or (1, H, W, C) -> (ceil(H / w) * ceil(W / w), w, w, C): windows, row by row, padded with zeros."""
    check_tensors("win_part", x, axes=3)
    if x.shape[:-3] not in ((), (1,)):
        raise ShapeError(f"win_part takes one image of shape (H, W, C), not {x.shape}")
    image, (height, width, channels) = x.reshape(x.shape[-3:]), x.shape[-3:]
    side = _window("win_part", w, height, width)
    across = -(-width // side)

    def row(outer: Sequence[Value], image: Operand, side: Value, across: Value) -> Column:
        y, x = outer[0] // across * side + outer[1], outer[0] % across * side + outer[2]
        inside, values = (y < image.shape[0]) & (x < image.shape[1]), image.row((y, x))
        return lambda column: lang.choose(inside, lambda: values[column], lambda: 0)

    shape = as_shape((-(-height // side) * across, side, side, channels))
    result = index_map("win_part", row, shape, element_type(x), image, scalars=[side, across], moves=True, by_row=True)
    return with_gradient("win_part", result, (image, lambda g: win_unpart(g, width, height, side)))


def win_unpart(x: Tensor, w0: int, h0: int, w: int) -> Tensor:
    """(ceil(h0 / w) * ceil(w0 / w), w, w, C) -> (h0, w0, C): the image that `win_part` cut into these windows."""
    check_tensors("win_unpart", x, axes=4)
    shape = as_shape((h0, w0, x.shape[-1]))
    side = _window("win_unpart", w, *shape[:2])
    down, across = (-(-whole_number("a size", size) // side) for size in shape[:2])
    if x.shape[:-1] != (down * across, side, side):
        raise ShapeError(f"win_unpart: {x.shape} is not the windows of side {side} of an image {w0} wide and {h0} high")

    def row(outer: Sequence[Value], windows: Operand, side: Value, across: Value) -> Column:
        y, x = outer
        return windows.row((y // side * across + x // side, y % side, x % side)).bits

    result = index_map("win_unpart", row, shape, element_type(x), x, scalars=[side, across], moves=True, by_row=True)
    return with_gradient("win_unpart", result, (x, lambda g: win_part(g, side)))
