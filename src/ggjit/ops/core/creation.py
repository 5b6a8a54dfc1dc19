"""Making tensors from arrays, bytes and mapped files, and copying them between devices."""

from __future__ import annotations

import mmap
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggjit import dtypes, ops
from ggjit.backends import Buffer, Bytes, Device, get_device
from ggjit.backends.mappings import reading
from ggjit.dtypes import DType, Scalar
from ggjit.errors import DTypeError, OutOfMemoryError, RangeError, ShapeError
from ggjit.graph import Node, Shape, Storage, View, realize
from ggjit.graph.dims import bound, product, quotient
from ggjit.graph.memory_plan import check_room
from ggjit.graph.nodes import ancestry
from ggjit.graph.plan_cache import PlanCache
from ggjit.lang.memory import ALIGNMENT
from ggjit.ops.core.checks import as_shape, check_fixed, check_tensors
from ggjit.ops.core.dlpack import UINT, Relabelled
from ggjit.ops.core.tensor import Tensor, detached, of_node, with_view
from ggjit.system import machine, process

# NumPy's types that ggml lacks, and the narrowest of ours that holds them.
WIDENED = {"bool": dtypes.BOOL, "uint8": dtypes.I16, "uint16": dtypes.I32, "uint32": dtypes.I64, "uint64": dtypes.I64}
NUMBERS = frozenset({int, float, bool})
MAX_NESTING = 8  # of lists that are searched for tensors, so that one which holds itself ends the search


def tensor(array: Any, dtype: str | DType | None = None, device: str | Device | None = None) -> Tensor:
    """A copy of an array, a tensor, nested lists or a number, converted or quantized to `dtype`.

    With no `dtype` an array keeps its type, and Python's numbers become f32 or i32 (i64 where they need it).
    """
    if isinstance(array, Tensor):
        converted = array.astype(array.dtype if dtype is None else dtype)
        target = array._ref.node.device if device is None else get_device(device)
        return detached(converted.to(target)) if array._ref.node.traced else transfer(converted, target)
    data, own = _as_array(array)
    wanted, shape, target = own if dtype is None else dtypes.dtype(dtype), as_shape(data.shape), get_device(device)
    check_blocks(wanted, shape)
    copies = 1 if data.flags.c_contiguous and own is wanted else 2
    check_room(copies * wanted.nbytes(data.size), f"a {wanted} tensor of shape {shape}")
    # NumPy would turn what is too large for f8 into NaN, where ggml saturates.
    if not isinstance(wanted, Scalar) or (wanted is dtypes.F8_E4M3 and own is not wanted):
        encoded = tensor(data, dtypes.F32).astype(wanted)
        realize(encoded._ref.node)
        return detached(encoded.to(target))
    if wanted.numpy.kind == "i" and data.size and not np.can_cast(data.dtype, wanted.numpy):
        limits, lowest, highest = np.iinfo(wanted.numpy), data.min().item(), data.max().item()
        if not (limits.min - 1 < lowest and highest < limits.max + 1):
            raise RangeError(f"{wanted} cannot hold values from {lowest} to {highest}")
    try:
        with np.errstate(all="ignore"):
            raw = np.ascontiguousarray(data, wanted.numpy).reshape(-1).view(np.uint8)
    except MemoryError:
        raise OutOfMemoryError(f"the CPU's memory has no room for a {wanted} tensor of shape {shape}") from None
    return _stored(target, wanted, shape, target.upload(raw))


def plain_array(array: Any) -> NDArray[Any]:
    """`np.asarray` that also takes DLPack objects and raises our errors. A masked array loses its mask."""
    only_dlpack = hasattr(array, "__dlpack__") and not hasattr(array, "__array__")
    try:
        if getattr(array, "requires_grad", False):  # torch exports no tensor that has a history
            array = array.detach()
        if hasattr(array, "__dlpack__") and not isinstance(array, np.ndarray | Tensor) and _is_bf16(array):
            return np.from_dlpack(Relabelled(array, UINT)).view(dtypes.BF16.numpy)
        if isinstance(array, range):  # NumPy first makes a list of Python integers from it
            check_room(48 * max((array.stop - array.start) // array.step, 0), "a tensor of this range")
        with process.needing_memory(f"make an array of this {type(array).__name__}"):
            return np.from_dlpack(array) if only_dlpack else np.asarray(array)
    except (ValueError, TypeError, BufferError, RuntimeError, OverflowError) as error:
        kind = ShapeError if isinstance(error, ValueError) else DTypeError
        raise kind(f"cannot make a tensor of this {type(array).__name__}: {error}") from None


def _is_bf16(array: Any) -> bool:
    return str(getattr(array, "dtype", "")).endswith("bfloat16")


def _as_array(array: Any) -> tuple[NDArray[Any], Scalar]:
    data = plain_array(array)
    own = dtypes.from_numpy(data.dtype) or WIDENED.get(data.dtype.name)
    if own is None:
        raise DTypeError(f"cannot make a tensor of elements of type {data.dtype}")
    if isinstance(array, list | tuple | range | int | float) and not isinstance(array, np.generic):
        if own is dtypes.F64:
            own = dtypes.F32
        elif own is dtypes.I64 and np.array_equal(data, data.astype(np.int32)):
            own = dtypes.I32
    return data, own


def as_tensor(value: Any, other: Tensor, dtype: DType | None = None) -> Tensor:
    """`value` if it is a tensor, or else a new one on the device of `other`. Tensors in lists keep their history."""
    if isinstance(value, Tensor):
        return value
    if tensor_within(value) is None:
        return tensor(value, dtype, other._ref.node.device)
    stacked = ops.stack([as_tensor(each, other) for each in value])
    return stacked if dtype is None else stacked.astype(dtype)


def tensor_within(value: Any, depth: int = 0) -> Tensor | None:
    """The first tensor in nested lists and tuples, or `value` if it is one."""
    if isinstance(value, list | tuple) and depth < MAX_NESTING and not NUMBERS.issuperset(map(type, value)):
        return next((x for each in value if (x := tensor_within(each, depth + 1)) is not None), None)
    return value if isinstance(value, Tensor) else None


def first_tensor(name: str, *operands: Any) -> Tensor:
    """The operand whose device the others go to."""
    if (found := tensor_within(operands)) is None:
        raise DTypeError(f"{name} takes at least one tensor; make one with gg.tensor")
    return found


def as_tensors(name: str, *operands: Any) -> list[Tensor]:
    like = first_tensor(name, *operands)
    return [as_tensor(x, like) for x in operands]


def listed_tensors(name: str, operands: Sequence[Any]) -> list[Tensor]:
    if not isinstance(operands, list | tuple):  # a range could be endless
        check_tensors(name, operands[0])
    return as_tensors(name, *operands)


def number_tensor(number: float, dtype: Scalar, device: Device) -> Tensor:
    """`tensor`, for a number that is known to fit."""
    return _stored(device, dtype, (), device.upload(np.array([number], dtype.numpy).view(np.uint8)))


def from_bytes(raw: Any, dtype: str | DType, shape: Any, device: str | Device | None = None) -> Tensor:
    """A copy of bytes in ggml's layout. An array's bytes are its elements', in row-major order and little-endian."""
    kind, shape, target = dtypes.dtype(dtype), as_shape(shape), get_device(device)
    try:
        is_array = isinstance(raw, np.ndarray | np.generic) or hasattr(raw, "__dlpack__")
        data = plain_array(raw if is_array else memoryview(raw))
    except (TypeError, ValueError):
        data = None
    if data is None or data.dtype.hasobject:
        raise DTypeError(f"from_bytes takes bytes or an array of numbers, not this {type(raw).__name__}; use gg.tensor")
    if data.nbytes != (needed := _nbytes(kind, shape)):
        raise ShapeError(f"a {kind} tensor of shape {shape} takes {needed} bytes, not {data.nbytes}")
    check_room(needed * (1 if data.flags.c_contiguous else 2), f"a {kind} tensor of shape {shape}")
    flat = np.ascontiguousarray(data, data.dtype if data.dtype.isnative else data.dtype.newbyteorder("<")).reshape(-1)
    return _stored(target, kind, shape, target.upload(flat.view(np.uint8)))


def from_mapping(mapping: mmap.mmap, offset: int, dtype: str | DType, shape: Any) -> Tensor:
    """A tensor on the CPU that reads a mapped file in place, and keeps the mapping alive."""
    kind, shape, device = dtypes.dtype(dtype), as_shape(shape), get_device()
    nbytes = _nbytes(kind, shape)
    if not 0 <= offset <= len(mapping) - nbytes:
        raise RangeError(f"{nbytes} bytes at offset {offset} lie outside a mapping of {len(mapping)}")
    before = offset % ALIGNMENT  # kernels count on aligned buffers, and a file may ask for less
    if not before:
        return _stored(device, kind, shape, device.adopt(mapping, offset, nbytes), frozen=True)
    if isinstance(kind, Scalar) and before % kind.size == 0:  # most safetensors files: a view of an aligned buffer
        buffer = device.adopt(mapping, offset - before, before + nbytes)
        wider = _stored(device, kind, (buffer.nbytes // kind.size,), buffer, frozen=True)
        return detached(with_view(wider, View.of(shape, before // kind.size)))
    check_room(nbytes, f"a {kind} tensor of shape {shape}")
    with reading(mapping):
        copy = device.upload(np.frombuffer(mapping, np.uint8, nbytes, offset))
    machine.release_pages(mapping, offset, nbytes)
    return _stored(device, kind, shape, copy)


def snapshot(x: Tensor) -> tuple[Bytes, DType, Shape, View]:
    """The arguments for `restore`. For a view that cuts through blocks, the whole underlying tensor is copied."""
    view = x._ref.view
    if isinstance(x.dtype, Scalar) or view.keeps_blocks(x.dtype.block):
        return x._bytes(), x.dtype, x.shape, View.of(x.shape)
    return of_node(x._ref.node)._bytes(), x.dtype, x._ref.node.shape, view


def restore(data: Bytes, dtype: DType, shape: Shape, view: View, device: str | Device) -> Tensor:
    target = get_device(device)
    return with_view(_stored(target, dtype, shape, target.upload(data)), view)


def transfer(x: Tensor, device: Device) -> Tensor:
    """A copy of `x` in new memory on `device`."""
    node, moved = x._ref.node, restore(*snapshot(x), device)
    if node.storage:
        node.device.done_reading(node.storage.buffer)
    return moved


def check_blocks(dtype: DType, shape: Shape) -> None:
    if quotient(shape[-1] if shape else 1, dtype.block) is None:
        raise ShapeError(f"{dtype} stores rows in blocks of {dtype.block}, which do not divide shape {shape}")


def _nbytes(dtype: DType, shape: Shape) -> int:
    check_fixed("a tensor made from bytes", *shape)
    check_blocks(dtype, shape)
    return dtype.nbytes(bound(product(shape)))


def _stored(device: Device, dtype: DType, shape: Shape, buffer: Buffer, frozen: bool = False) -> Tensor:
    return of_node(Node(device, dtype, shape).settle(Storage(buffer, frozen=frozen)))


def materialize(x: Tensor, lasting: bool = True, plans: PlanCache | None = None) -> Tensor:
    """Computes `x` now and releases the mapped pages that it was read from. `lasting` puts it in memory for weights."""
    sources = [node for node in ancestry([x._ref.node]) if node.storage]
    realize(x._ref.node, lasting, plans)
    for node in sources:
        node.device.done_reading(realize(node).buffer)
    return detached(x)
