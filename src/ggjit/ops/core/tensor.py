"""`Tensor`: an immutable value, computed when it is first read.

Every op imports `Tensor`, and its methods call ops. So they look each op up through the `ops` package when they are
called, and this file imports no family of ops.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ggjit import dtypes, ops
from ggjit.backends import Bytes, Device, get_device
from ggjit.dtypes import DType
from ggjit.errors import ArgumentError, DTypeError, ShapeError
from ggjit.graph import Node, Ref, View, realize
from ggjit.graph.dims import bound, product
from ggjit.graph.evaluate import GRAPH_LOCK
from ggjit.graph.memory_plan import check_room
from ggjit.ops.core.autograd_history import Origin, note_read

Operand: TypeAlias = "Tensor | float | NDArray[Any]"

DLPACK_CPU = (1, 0)


class Tensor:
    """A view of a lazy node. Make one with `gg.tensor` or `gg.from_bytes`."""

    __slots__ = ("_origin", "_ref")
    __array_ufunc__ = None  # so that `array + tensor` is a tensor

    def __init__(self, ref: Ref, origin: Origin | None = None) -> None:
        if not isinstance(ref, Ref):
            raise DTypeError("make a tensor with gg.tensor, not gg.Tensor")
        self._ref, self._origin = ref, origin or Origin()

    @property
    def shape(self) -> tuple[int, ...]:
        """In NumPy's order. Inside a compiled function, an axis that was declared dynamic has a symbolic size."""
        return self._ref.view.shape  # type: ignore[return-value]

    @property
    def ne(self) -> tuple[int, ...]:
        """The shape in ggml's order, padded with ones to its four axes."""
        return (*reversed(self.shape), *(1,) * (4 - self.ndim))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return product(self.shape)  # type: ignore[return-value]

    @property
    def dtype(self) -> DType:
        return self._ref.node.dtype

    @property
    def device(self) -> str:
        return self._ref.node.device.name

    def numpy(self) -> NDArray[Any]:
        """A copy, in the tensor's own type; in f32 for a block format."""
        plain = self.dtype if isinstance(self.dtype, dtypes.Scalar) else dtypes.F32
        return self.astype(plain)._bytes().view(plain.numpy).reshape(self.shape)

    def tobytes(self) -> bytes:
        """The elements in row-major order, in ggml's byte layout."""
        data = self._bytes()
        check_room(data.size, "a copy of this tensor")
        return data.tobytes()

    def _bytes(self) -> Bytes:
        if 0 in self.shape and not self._ref.node.traced:
            return np.empty(0, np.uint8)
        with GRAPH_LOCK:  # a matmul in another thread may repack this tensor
            run = ops.copies.in_ggml_layout(self)._ref
            buffer = realize(run.node).buffer
            note_read(self._origin)
        check_room(nbytes := self.dtype.nbytes(self.size), "a copy of this tensor")
        return run.node.device.read(buffer, nbytes, self.dtype.nbytes(bound(run.view.offset)))

    def item(self) -> Any:
        if self.size != 1:
            raise ShapeError(f"only a tensor of one element is a number, and this has shape {self.shape}")
        return self.numpy().item()

    def to(self, device: str | Device) -> Tensor:
        target = get_device(device)
        if target is (home := self._ref.node.device):
            return self
        there = (ops.copies.traced_transfer if self._ref.node.traced else ops.core.creation.transfer)(self, target)
        return ops.core.define.with_gradient("to", there, (self, lambda g: g.to(home)))

    def astype(self, dtype: str | DType, importance: Operand | None = None) -> Tensor:
        """Converts, quantizes or dequantizes.

        `importance` broadcasts to this shape, usually from a number for each column, and is not negative. A format
        whose scales are searched for then keeps the sum of importance * error² small. Other types ignore it.
        """
        weights = None if importance is None else ops.core.creation.as_tensor(importance, self)
        return ops.copies.convert(self, dtypes.dtype(dtype), weights)

    def reshape(self, *shape: Any) -> Tensor:
        return ops.views.reshape(self, shape[0] if len(shape) == 1 and np.iterable(shape[0]) else shape)

    def permute(self, *axes: Any) -> Tensor:
        return ops.views.permute(self, axes[0] if len(axes) == 1 and np.iterable(axes[0]) else axes)

    @property
    def T(self) -> Tensor:
        return self.permute(range(self.ndim)[::-1])

    def __getitem__(self, key: Any) -> Tensor:
        return ops.views.subscript(self, key)

    def __len__(self) -> int:
        if not self.shape:
            raise ShapeError("a tensor of no axes has no length")
        ops.core.checks.check_fixed("len", self.shape[0])
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return map(self.__getitem__, range(len(self)))

    def __add__(self, other: Operand) -> Tensor:
        return ops.add(self, other)

    def __radd__(self, other: Operand) -> Tensor:
        return ops.add(other, self)

    def __sub__(self, other: Operand) -> Tensor:
        return ops.sub(self, other)

    def __rsub__(self, other: Operand) -> Tensor:
        return ops.sub(other, self)

    def __mul__(self, other: Operand) -> Tensor:
        return ops.mul(self, other)

    def __rmul__(self, other: Operand) -> Tensor:
        return ops.mul(other, self)

    def __truediv__(self, other: Operand) -> Tensor:
        return ops.div(self, other)

    def __rtruediv__(self, other: Operand) -> Tensor:
        return ops.div(other, self)

    def __eq__(self, other: object) -> Tensor:  # type: ignore[override]
        return ops.arithmetic.compare("eq", self, other)

    def __ne__(self, other: object) -> Tensor:  # type: ignore[override]
        return ops.arithmetic.compare("ne", self, other)

    def __lt__(self, other: object) -> Tensor:
        return ops.arithmetic.compare("lt", self, other)

    def __le__(self, other: object) -> Tensor:
        return ops.arithmetic.compare("le", self, other)

    def __gt__(self, other: object) -> Tensor:
        return ops.arithmetic.compare("gt", self, other)

    def __ge__(self, other: object) -> Tensor:
        return ops.arithmetic.compare("ge", self, other)

    __hash__ = object.__hash__  # as in torch, a tensor is a key by its identity

    def __contains__(self, value: Operand) -> bool:
        return bool((self == value).numpy().any())

    def __neg__(self) -> Tensor:
        return ops.neg(self)

    def __abs__(self) -> Tensor:
        return ops.abs(self)

    def __matmul__(self, other: Operand) -> Tensor:
        return ops.matmul.matmul(self, ops.core.creation.as_tensor(other, self))

    def __rmatmul__(self, other: Operand) -> Tensor:
        return ops.matmul.matmul(ops.core.creation.as_tensor(other, self), self)

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __bool__(self) -> bool:
        return bool(self.item())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ArgumentError("a tensor is immutable, so an array of it is always a copy")
        return np.asarray(self.numpy(), dtype)

    def __dlpack__(self, **options: Any) -> Any:
        """Exports a copy in host memory, since the importer may write to it."""
        if self.dtype in (dtypes.BF16, dtypes.F8_E4M3):
            raise DTypeError(f'{self.dtype} cannot be exported through DLPack; use .astype("f32") or .numpy()')
        return self.numpy().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return DLPACK_CPU

    def __reduce__(self) -> tuple[Any, ...]:
        return ops.core.creation.restore, (*ops.core.creation.snapshot(self), self.device)

    def __copy__(self, memo: object = None) -> Tensor:
        """In memory of its own, so that it outlives a donation of the original."""
        return ops.tensor(self)

    __deepcopy__ = __copy__

    def __repr__(self) -> str:
        return f"Tensor(shape={self.shape}, dtype={self.dtype}, device={self.device})"


def of_node(node: Node) -> Tensor:
    return Tensor(node.whole())


def with_view(x: Tensor, view: View) -> Tensor:
    """The node of `x` through another view. The caller supplies the gradient, with `with_gradient`."""
    return Tensor(Ref(x._ref.node, view), Origin("a view", [(x._origin, None)], x._origin.is_real))


def detached(x: Tensor) -> Tensor:
    """`x` with no history: it holds none of the tensors that it was made from, and is a constant to `grad`."""
    return Tensor(x._ref)
