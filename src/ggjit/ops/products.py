"""NumPy's products of tensors. All but `vecdot` and `outer` are one matmul, so they sum in f32 and give f32."""

from __future__ import annotations

from collections import Counter
from typing import Any

from ggjit.errors import ArgumentError, ShapeError
from ggjit.graph.dims import product
from ggjit.ops.core.checks import as_axes, is_list, listed, whole_number
from ggjit.ops.core.creation import as_tensors
from ggjit.ops.core.define import broadcast_shapes
from ggjit.ops.core.tensor import Tensor
from ggjit.ops.shapes import broadcast_to, flatten, moveaxis


def matmul(a: Any, b: Any) -> Tensor:
    """a @ b."""
    a, b = as_tensors("matmul", a, b)
    return a @ b  # type: ignore[no-any-return]


def outer(a: Any, b: Any) -> Tensor:
    """Each element of `a` times each of `b`, as a matrix."""
    first, second = map(flatten, as_tensors("outer", a, b))
    return first[:, None] * second


def vecdot(a: Any, b: Any, axis: int = -1) -> Tensor:
    """The sum of a * b along an axis of both. The other axes broadcast."""
    first, second = (moveaxis(x, axis, -1) for x in as_tensors("vecdot", a, b))
    if first.shape[-1] != second.shape[-1]:
        raise ShapeError(f"vecdot: axis {axis} has {first.shape[-1]} elements in one tensor, and {second.shape[-1]}")
    return (first * second).sum(-1)


def tensordot(a: Any, b: Any, axes: Any = 2) -> Tensor:
    """Sums products over the last `axes` axes of `a` and the first of `b`, or over two lists of axes."""
    first, second = as_tensors("tensordot", a, b)
    if not is_list(axes):
        axes = range(-(count := whole_number("axes", axes)), 0), range(count)
    if len(axes := listed("axes", axes)) != 2:
        raise ArgumentError("tensordot takes a number of axes, or the axes of each of the two tensors")
    left, right = as_axes(listed("axes", axes[0]), first), as_axes(listed("axes", axes[1]), second)
    if (shared := tuple(first.shape[at] for at in left)) != tuple(second.shape[at] for at in right):
        raise ShapeError(f"tensordot: axes {left} of {first.shape} differ from axes {right} of {second.shape}")
    first, second = moveaxis(first, left, range(len(left))), moveaxis(second, right, range(len(right)))
    rows, columns, size = first.shape[len(left) :], second.shape[len(right) :], product(shared)
    return (first.reshape(size, product(rows)).T @ second.reshape(size, product(columns))).reshape(*rows, *columns)


def dot(a: Any, b: Any) -> Tensor:
    """Sums products over the last axis of `a` and the last but one of `b`, or its only one."""
    first, second = as_tensors("dot", a, b)
    return tensordot(first, second, (-1, max(second.ndim - 2, 0))) if first.ndim and second.ndim else first * second


def einsum(subscripts: str, *operands: Any, optimize: object = None) -> Tensor:
    """Sums products over the named axes, as in "bhqd,bhkd->bhqk". Operands are multiplied from left to right."""
    tensors = as_tensors("einsum", *operands)
    if not isinstance(subscripts, str):
        raise ArgumentError(f'einsum takes subscripts such as "ij,jk->ik" first, not {type(subscripts).__name__}')
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    terms, digits = inputs.split(","), "012345"  # which name the axes of an ellipsis, counted from its end
    if len(terms) != len(tensors) or not all(map(str.isalpha, "".join([*terms, output]).replace("...", ""))):
        raise ArgumentError(f"einsum: {subscripts!r} does not name the axes of {len(tensors)} tensor(s) with letters")
    terms = [t.replace("...", digits[: max(x.ndim - len(t) + 3, 0)][::-1]) for t, x in zip(terms, tensors, strict=True)]
    counts = Counter("".join(terms))
    if not arrow:
        output = "..." + "".join(sorted(name for name, count in counts.items() if count == 1 and name.isalpha()))
    output = output.replace("...", "".join(name for name in digits[::-1] if name in counts))
    sizes: dict[str, Any] = {}
    for term, x in zip(terms, tensors, strict=True):
        if not x.ndim == len(term) == len(set(term)):
            raise ShapeError(f"einsum: {subscripts!r} does not name each axis of shape {x.shape} once")
        for name, size in zip(term, x.shape, strict=True):
            (sizes[name],) = broadcast_shapes(f"einsum's axis {name}", (sizes.get(name, 1),), (size,))
    if len(set(output)) < len(output) or not set(output) <= counts.keys():
        raise ArgumentError(f"einsum: the result of {subscripts!r} repeats an axis, or has one that no operand has")

    def arranged(x: Tensor, term: str, *groups: list[str]) -> Tensor:
        """An axis for each group of names. Names in no group are summed over."""
        x, kept = broadcast_to(x, [sizes[name] for name in term]), [name for group in groups for name in group]
        x = x.permute([term.index(name) for name in (*kept, *(name for name in term if name not in kept))])
        x = x.sum(tuple(range(len(kept), x.ndim))) if len(kept) < x.ndim else x
        return x.reshape([product(tuple(sizes[name] for name in group)) for group in groups])

    result, names = tensors[0], terms[0]
    for at, (x, term) in enumerate(zip(tensors[1:], terms[1:], strict=True), 2):
        later = output + "".join(terms[at:])
        batch, summed = ([n for n in names if n in term and (n in later) == kept] for kept in (True, False))
        rows, columns = ([n for n in own if n in later and n not in batch] for own in (names, term))
        result = arranged(result, names, batch, rows, summed) @ arranged(x, term, batch, summed, columns)
        names = "".join(batch + rows + columns)
        result = result.reshape([sizes[name] for name in names])
    return arranged(result, names, *([name] for name in output))
