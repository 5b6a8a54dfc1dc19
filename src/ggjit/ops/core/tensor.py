"""`Tensor`: an immutable value, computed when it is first read.

Every op imports `Tensor`, and its methods call ops. So they look each op up through the `ops` package when they are
called, and this file imports no family of ops.
"""

from __future__ import annotations

import contextlib
import importlib
import math
import numbers
from collections.abc import Callable, Iterator
from functools import cache, wraps
from typing import Any, NoReturn, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from ggjit import dtypes, ops
from ggjit.backends import Bytes, Device, get_device
from ggjit.dtypes import DType
from ggjit.dtypes.base import spelling
from ggjit.errors import ArgumentError, DTypeError, Error, ShapeError, UnsupportedError, check_number
from ggjit.graph import Dim, Node, Ref, View, realize
from ggjit.graph.dims import bound, product
from ggjit.graph.evaluate import GRAPH_LOCK
from ggjit.graph.memory_plan import check_room
from ggjit.graph.nodes import ancestry
from ggjit.ops.core.autograd_history import Origin, note_read
from ggjit.ops.core.dlpack import BFLOAT, Relabelled

Operand: TypeAlias = "Tensor | float | NDArray[Any]"
Op = TypeVar("Op", bound=Callable[..., "Tensor"])

DLPACK_CPU = (1, 0)
MAX_SHOWN = 1000  # elements that `repr` computes; printing a dict of weights must not expand them
TYPE_NAMES = frozenset(each.name for each in (*dtypes.ALL, dtypes.BOOL))
TORCH_KEYWORDS = {"dim": "axis", "keepdim": "keepdims"}


@cache
def _namespace() -> Any:
    return importlib.import_module("ggjit.numpy")


def torch_keywords(op: Op) -> Op:
    """Lets an op take `dim` and `keepdim`. It is for those that then give torch's result."""

    @wraps(op)
    def call(*args: Any, **named: Any) -> Tensor:
        if "dim" in named or "keepdim" in named:
            named = {TORCH_KEYWORDS.get(key, key): value for key, value in named.items()}
        return op(*args, **named)

    return call  # type: ignore[return-value]


def _method(name: str, like_torch: bool = False) -> Callable[..., Tensor]:
    """A function of `ggjit.numpy`."""

    def method(*args: Any, **named: Any) -> Tensor:
        if "dim" in named or "keepdim" in named:
            raise DTypeError(f"{name} takes axis= and keepdims=, and gives NumPy's result, which is not torch's")
        return getattr(_namespace(), name)(*args, **named)  # type: ignore[no-any-return]

    method.__doc__ = f"`gg.numpy.{name}` of this tensor."
    return torch_keywords(method) if like_torch else method


def _operator(name: str) -> tuple[Callable[..., Tensor], Callable[..., Tensor]]:
    """An operator and its reflection."""
    return lambda x, other: getattr(ops, name)(x, other), lambda x, other: getattr(ops, name)(other, x)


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
        node, view = self._ref
        if not isinstance(node.dtype, dtypes.Scalar):
            return self.astype(dtypes.F32).numpy()
        return np.ndarray(view.shape, node.dtype.numpy, self._bytes())  # type: ignore[arg-type]

    def tobytes(self) -> bytes:
        """The elements in row-major order, in ggml's byte layout."""
        data = self._bytes()
        check_room(data.size, "a copy of this tensor")
        return data.tobytes()

    def _bytes(self) -> Bytes:
        node, view = self._ref
        if 0 in view.shape and not node.traced:
            return np.empty(0, np.uint8)
        with GRAPH_LOCK:  # a matmul in another thread may repack this tensor
            if node.dtype.block > 1 or not view.is_contiguous:
                node, view = ops.copies.in_ggml_layout(self)._ref
            buffer = realize(node).buffer
            note_read(self._origin)
        check_room(nbytes := node.dtype.nbytes(math.prod(self.shape)), "a copy of this tensor")
        return node.device.read(buffer, nbytes, node.dtype.nbytes(bound(view.offset)) if view.offset else 0)

    def item(self) -> Any:
        if self.shape and self.size != 1:
            raise ShapeError(f"only a tensor of one element is a number, and this has shape {self.shape}")
        return self.numpy().item()

    def tolist(self) -> Any:
        return self.numpy().tolist()

    def detach(self) -> Tensor:
        """The same values, as a constant to `grad`."""
        return detached(self)

    def to(self, device: str | Device | DType) -> Tensor:
        """On this device. As in torch, it also takes a type."""
        if isinstance(device, DType) or spelling(device) in TYPE_NAMES:
            return self.astype(device)
        target = get_device(device)
        if target is (home := self._ref.node.device):
            return self
        there = (ops.copies.traced_transfer if self._ref.node.traced else ops.core.creation.transfer)(self, target)
        return ops.core.define.with_gradient("to", there, (self, lambda g: g.to(home)))

    def astype(self, dtype: Any, importance: Operand | None = None, *, copy: bool = True) -> Tensor:
        """Converts, quantizes or dequantizes. Tensors are immutable, so `copy` changes nothing.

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

    @property
    def mT(self) -> Tensor:
        return ops.transpose(self)

    def transpose(self, *axes: Any) -> Tensor:
        """NumPy's, which takes the order of all axes or reverses them; or torch's, which exchanges two."""
        if len(axes) != 2:
            return self.T if not axes or axes[0] is None else self.permute(*axes)
        if self.ndim == 2 and ops.core.checks.as_axes(axes, self) == [0, 1]:
            raise ArgumentError(f"transpose{axes} transposes a matrix in torch but not in NumPy; use .mT or swapaxes")
        return ops.swapaxes(self, *axes)

    def expand(self, *shape: Any) -> Tensor:
        """torch's `broadcast_to`, in which -1 keeps a size."""
        sizes = ops.core.checks.as_shape(shape[0] if len(shape) == 1 else shape, lowest=-1)
        own = (-1,) * (len(sizes) - self.ndim) + self.shape
        return ops.broadcast_to(self, [old if new == -1 else new for new, old in zip(sizes, own, strict=False)])

    def chunk(self, chunks: int, dim: int = 0) -> list[Tensor]:
        """torch's: at most so many parts, of which only the last may be shorter."""
        check_number("chunks", chunks, 1, whole=True)
        ops.core.checks.check_fixed("chunk", size := self.shape[ops.core.checks.as_axis(dim, self)])
        step = -(-size // chunks) or 1
        return ops.split(self, range(step, size, step), dim)

    def unbind(self, dim: int = 0) -> tuple[Tensor, ...]:
        return ops.unstack(self, dim)

    def numel(self) -> int:
        return self.size

    def backward(self) -> NoReturn:
        raise UnsupportedError("tensors hold no gradients; gg.grad(loss, parameters) returns them")

    def masked_fill(self, mask: Operand, value: Operand) -> Tensor:
        return ops.where(mask, value, self)

    sum, mean, prod, cumsum, cumprod = (_method(name, True) for name in ("sum", "mean", "prod", "cumsum", "cumprod"))
    any, all, argmax, argmin = (_method(name, True) for name in ("any", "all", "argmax", "argmin"))
    amax, amin, squeeze, unsqueeze = (_method(name, True) for name in ("max", "min", "squeeze", "expand_dims"))
    softmax, log_softmax = _method("softmax", True), _method("log_softmax", True)
    max, min, var, std = _method("max"), _method("min"), _method("var"), _method("std")
    flatten, ravel, swapaxes, contiguous = _method("flatten"), _method("ravel"), _method("swapaxes"), _method("cont")
    take, repeat, diagonal, dot = _method("take"), _method("repeat"), _method("diagonal"), _method("dot")
    clip, round, abs, pow = _method("clip"), _method("round"), _method("abs"), _method("pow")
    exp, log, sqrt, tanh = _method("exp"), _method("log"), _method("sqrt"), _method("tanh")
    copy = clone = _method("dup")
    to_device, view = to, reshape

    def argsort(self, axis: int | None = -1, **named: Any) -> Tensor:
        return ops.argsort(self, axis=axis, **named)

    def __setitem__(self, key: Any, value: Any) -> None:
        raise DTypeError("a tensor is immutable; make a changed one with gg.where, gg.set_rows or gg.cpy")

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

    def __eq__(self, other: Any) -> Tensor:  # type: ignore[override]
        return ops.equal(self, other) if isinstance(other, COMPARABLE) else NotImplemented

    def __ne__(self, other: Any) -> Tensor:  # type: ignore[override]
        return ops.not_equal(self, other) if isinstance(other, COMPARABLE) else NotImplemented

    def __lt__(self, other: Any) -> Tensor:
        return ops.less(self, other) if isinstance(other, COMPARABLE) else NotImplemented

    def __le__(self, other: Any) -> Tensor:
        return ops.less_equal(self, other) if isinstance(other, COMPARABLE) else NotImplemented

    def __gt__(self, other: Any) -> Tensor:
        return ops.greater(self, other) if isinstance(other, COMPARABLE) else NotImplemented

    def __ge__(self, other: Any) -> Tensor:
        return ops.greater_equal(self, other) if isinstance(other, COMPARABLE) else NotImplemented

    __hash__ = object.__hash__  # as in torch, a tensor is a key by its identity

    def __contains__(self, value: Operand) -> bool:
        return bool((self == value).numpy().any())

    __pow__, __rpow__ = _operator("pow")
    __floordiv__, __rfloordiv__ = _operator("floor_divide")
    __mod__, __rmod__ = _operator("remainder")
    __and__, __rand__ = _operator("bitwise_and")
    __or__, __ror__ = _operator("bitwise_or")
    __xor__, __rxor__ = _operator("bitwise_xor")
    __lshift__, __rlshift__ = _operator("bitwise_left_shift")
    __rshift__, __rrshift__ = _operator("bitwise_right_shift")
    __invert__, __pos__ = _method("bitwise_invert"), _method("positive")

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

    def __index__(self) -> int:
        if self.shape or type(number := self.item()) is not int:
            raise DTypeError(f"only an integer of no axes is an index, not a {self.dtype} tensor of shape {self.shape}")
        return number

    def __round__(self, digits: int | None = None) -> Any:
        return round(self.item(), digits)

    def __bool__(self) -> bool:
        return bool(self.item())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ArgumentError("a tensor is immutable, so an array of it is always a copy")
        return np.asarray(self.numpy(), dtype)

    def __array_function__(self, function: Any, types: Any, args: Any, named: Any) -> Any:
        """NumPy's own functions read a tensor as an array, and never call its methods of the same name."""
        from ggjit.ops.core.trees import map_leaves

        args, named = map_leaves((args, named), lambda x: x.numpy() if isinstance(x, Tensor) else x)
        return getattr(function, "_implementation", function)(*args, **named)

    def __array_namespace__(self, api_version: str | None = None) -> Any:
        return _namespace()

    def __dlpack__(self, **options: Any) -> Any:
        """Exports a copy in host memory, since the importer may write to it."""
        if self.dtype is dtypes.F8_E4M3:
            raise DTypeError(f'{self.dtype} cannot be exported through DLPack; use .astype("f32") or .numpy()')
        if self.dtype is dtypes.BF16:
            return Relabelled(self.numpy().view(np.uint16), BFLOAT).__dlpack__(**options)
        return self.numpy().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return DLPACK_CPU

    def __reduce__(self) -> tuple[Any, ...]:
        return ops.core.creation.restore, (*ops.core.creation.snapshot(self), self.device)

    def __copy__(self, memo: object = None) -> Tensor:
        """In memory of its own, so that it outlives a donation of the original."""
        return ops.tensor(self)

    __deepcopy__ = __copy__

    def _shown(self) -> NDArray[Any] | None:
        """The values in a type that NumPy prints, or None while traced and after a donation."""
        if not all(node.op or node.storage for node in ancestry([self._ref.node])) or self._ref.node.traced:
            return None
        return (self.astype(dtypes.F32) if self.dtype in (dtypes.BF16, dtypes.F8_E4M3) else self).numpy()

    def __repr__(self) -> str:
        kind = f"dtype={self.dtype}, device={self.device})"
        with contextlib.suppress(Error):  # such as a bad index, which reading the tensor reports
            if 0 < bound(self.size) <= MAX_SHOWN and (values := self._shown()) is not None:
                return f"Tensor({np.array2string(values, separator=', ', prefix='Tensor(')}, {kind}"
        return f"Tensor(shape={self.shape}, {kind}"

    def __str__(self) -> str:
        return repr(self) if (values := self._shown()) is None else str(values)

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else str(self)

    def float(self) -> Tensor:  # last, so that the annotations above mean Python's float
        return self.astype(dtypes.F32)


COMPARABLE: Any = (Tensor, float, int, np.ndarray, np.generic, list, tuple, numbers.Real, Dim)


def of_node(node: Node) -> Tensor:
    return Tensor(node.whole())


def with_view(x: Tensor, view: View) -> Tensor:
    """The node of `x` through another view. The caller supplies the gradient, with `with_gradient`."""
    return Tensor(Ref(x._ref.node, view), Origin("a view", [(x._origin, None)], x._origin.is_real))


def detached(x: Tensor) -> Tensor:
    """`x` with no history: it holds none of the tensors that it was made from, and is a constant to `grad`."""
    return Tensor(x._ref)
