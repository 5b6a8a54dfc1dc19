"""Writing a GGUF file, a tensor at a time."""

import contextlib
import itertools
import math
import os
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import numpy.typing as npt

from ggjit.dtypes import from_numpy
from ggjit.errors import ArgumentError, DTypeError, ShapeError, quoted
from ggjit.gguf import spec
from ggjit.gguf.files import as_path, replacing
from ggjit.gguf.header import TensorInfo
from ggjit.gguf.values import NUMPY_TYPES, Kind, element_kind, kind_of
from ggjit.ops import Tensor
from ggjit.ops.core.creation import plain_array, tensor
from ggjit.system.progress import track


def save_gguf(
    path: str | os.PathLike[str],
    tensors: Mapping[str, Tensor | npt.NDArray[Any]],
    metadata: Mapping[str, Any],
    *,
    progress: bool = False,
) -> None:
    """Write `tensors` (Tensors or NumPy arrays) and `metadata` to `path`, which is replaced only once all is written.

    An int is stored as uint32, a list of ints as int32 and a float as float32; integers that do not fit get a type
    that holds them. NumPy scalars and arrays keep their type, as do values that were read from a GGUF file.
    """
    write_gguf(path, tensors, metadata, lambda name: tensors[name], progress)


def write_gguf(
    path: str | os.PathLike[str],
    tensors: Mapping[str, Tensor | npt.NDArray[Any]],
    metadata: Mapping[str, Any],
    content: Callable[[str], Tensor | npt.NDArray[Any]],
    progress: bool,
    overwrite: bool = True,
) -> None:
    """Like `save_gguf`, but `tensors` gives only shapes and types. `content` gives the data, one tensor at a time."""
    target, (header, infos, alignment) = as_path(path), layout(tensors, metadata)
    with replacing(target, overwrite) as file:
        file.write(header + bytes(spec.padding(len(header), alignment)))
        for info in (
            track(infos, f"Writing {quoted(target.name)[1:-1]}", lambda info: info.nbytes) if progress else infos
        ):
            # Looked up afresh and never named, so that a lazy mapping has one tensor in memory at a time.
            written = file.write(_data(_plain(info.name, content(info.name))))
            if written != info.nbytes:
                raise ArgumentError(f"the tensor {quoted(info.name)} changed its size while being saved")
            file.write(bytes(spec.padding(written, alignment)))


def layout(
    tensors: Mapping[str, Tensor | npt.NDArray[Any]], metadata: Mapping[str, Any]
) -> tuple[bytes, list[TensorInfo], int]:
    """A file's header, its tensors' places, and the alignment to which the header and each tensor are padded."""
    for what, given, most in (("tensors", tensors, spec.MAX_TENSORS), ("metadata", metadata, spec.MAX_KEYS)):
        if not isinstance(given, Mapping):
            raise ArgumentError(f"{what} must be a mapping from names, not {type(given).__name__}")
        if len(given) > most:
            raise ArgumentError(f"{what} has {len(given):,} entries, and the limit is {most:,}")
    alignment = metadata.get(spec.ALIGNMENT_KEY, spec.DEFAULT_ALIGNMENT)
    alignment = int(alignment) if isinstance(alignment, np.integer) else alignment
    if not spec.is_alignment(alignment):
        raise ArgumentError(
            f"{spec.ALIGNMENT_KEY} is {alignment!r}, not a power of two or multiple of 8 up to {spec.MAX_ALIGNMENT:,}"
        )

    infos: list[TensorInfo] = []
    offset = 0
    for name in tensors:
        infos.append(_describe(name, tensors[name], offset))
        offset += infos[-1].nbytes + spec.padding(infos[-1].nbytes, alignment)
    return _header(metadata, infos), infos, alignment


def _plain(name: str, value: Any) -> Tensor | npt.NDArray[Any]:
    """Lists and Python's numbers get the types that `gg.tensor` gives them."""
    if isinstance(value, list | tuple | range | int | float) and not isinstance(value, np.generic):
        return tensor(value)
    if not isinstance(value, np.generic | memoryview) and not hasattr(value, "__dlpack__"):
        raise ArgumentError(f"the tensor {name!r} must be a Tensor, an array or a list, not {type(value).__name__}")
    if isinstance(value, np.ndarray):
        return np.asanyarray(np.ma.getdata(value))
    return value if isinstance(value, Tensor) else plain_array(value)


def _describe(name: str, value: Tensor | npt.NDArray[Any], offset: int) -> TensorInfo:
    value = _plain(name, value)
    scalar = from_numpy(value.dtype) if isinstance(value, np.ndarray) else None
    type_name = (scalar or value.dtype).name
    if type_name not in spec.TYPE_IDS:
        raise DTypeError(f"the tensor {name!r} is {type_name}, which GGUF cannot store")
    kind, shape = spec.TENSOR_TYPES[spec.TYPE_IDS[type_name]], tuple(value.shape)
    if len(shape) > spec.MAX_AXES:
        raise ShapeError(f"the tensor {name!r} has {len(shape)} axes, and the limit is {spec.MAX_AXES}")
    if (shape[-1] if shape else 1) % kind.block:
        raise ShapeError(f"the tensor {name!r} has shape {shape}, but {type_name} rows come in blocks of {kind.block}")
    return TensorInfo(name, shape, type_name, math.prod(shape) // kind.block * kind.size, offset)


def _data(value: Tensor | npt.NDArray[Any]) -> bytes:
    if isinstance(value, np.ndarray) and value.dtype.byteorder == ">":
        value = value.byteswap()
    return value.tobytes()


def _header(metadata: Mapping[str, Any], infos: list[TensorInfo]) -> bytes:
    parts = [spec.MAGIC, struct.pack("<IQQ", max(spec.VERSIONS), len(infos), len(metadata))]
    for key, value in metadata.items():
        parts.append(_string(key, spec.MAX_NAME_BYTES))
        try:
            kind = Kind.UINT32 if key == spec.ALIGNMENT_KEY else kind_of(value)  # ggml takes no other width for it
            parts += [struct.pack("<I", kind), _encode([value], kind, 0)]
        except ArgumentError as error:
            raise ArgumentError(f"cannot save the key {quoted(key)}: {error}") from None
    for info in infos:
        axes = len(info.shape)
        parts.append(_string(info.name, spec.MAX_NAME_BYTES))
        parts.append(struct.pack(f"<I{axes}QIQ", axes, *reversed(info.shape), spec.TYPE_IDS[info.type], info.offset))
    header = b"".join(parts)
    arrays, names = list(_arrays(metadata.values())), [*metadata, *(info.name for info in infos)]
    for what, count, most in (
        ("bytes of header", len(header), spec.MAX_HEADER_BYTES),
        ("bytes of names", sum(len(_string(name)) - 8 for name in names), spec.MAX_NAMES_BYTES),
        ("array elements", sum(map(len, arrays)), spec.MAX_ELEMENTS),
        ("nested arrays", sum(len(each) for each in arrays if _is_nested(each)), spec.MAX_NESTED),
    ):
        if count > most:
            raise ArgumentError(
                f"the file would have {count:,} {what}, and could not be read back: the limit is {most:,}"
            )
    return header


def _arrays(values: Iterable[Any]) -> Iterator[Any]:
    """The arrays among `values`, and those nested in them."""
    for items in (value for value in values if kind_of(value) == Kind.ARRAY):
        yield items
        yield from _arrays(items) if _is_nested(items) else ()


def _is_nested(items: Any) -> bool:
    return len(items) > 0 and kind_of(items[0]) == Kind.ARRAY


def _encode(values: Any, kind: Kind, depth: int) -> bytes:
    """Values of one type, back to back. `depth` counts the arrays around them."""
    if kind == Kind.STRING:
        with contextlib.suppress(TypeError, UnicodeError):  # quick, for a vocabulary; `_string` words the errors
            encoded = list(map(str.encode, values))
            if max(map(len, encoded), default=0) <= spec.MAX_STRING_BYTES:
                lengths = map(struct.Struct("<Q").pack, map(len, encoded))
                return b"".join(itertools.chain.from_iterable(zip(lengths, encoded, strict=True)))
        return b"".join(map(_string, values))
    if kind == Kind.ARRAY:
        if depth >= spec.MAX_NESTING or len(values) > spec.MAX_NESTED:
            raise ArgumentError(f"arrays may nest {spec.MAX_NESTING} deep and hold {spec.MAX_NESTED:,} others at most")
        parts = []
        for items in values:
            inner = element_kind(items)
            parts += [struct.pack("<IQ", inner, len(items)), _encode(items, inner, depth + 1)]
        return b"".join(parts)
    try:
        with np.errstate(over="raise"):
            numbers = np.array(values, NUMPY_TYPES[kind].newbyteorder("<"))
        # A list that remembers its type may have been edited since it was read, and NumPy would truncate a float.
        if numbers.ndim == 1 and (numbers.dtype.kind == "f" or numbers.tolist() == list(values)):
            return numbers.tobytes()
    except (ArithmeticError, TypeError, ValueError):
        pass
    raise ArgumentError(f"a value does not fit its type, {kind.name.lower()}")


def _string(text: object, most: int = spec.MAX_STRING_BYTES) -> bytes:
    if not isinstance(text, str):
        raise ArgumentError(f"expected a string, not {text!r:.40}")
    try:
        raw = text.encode("utf-8", "surrogateescape")
    except UnicodeEncodeError:
        raise ArgumentError(f"{quoted(text)} cannot be encoded as UTF-8") from None
    if len(raw) > most:
        raise ArgumentError(f"{quoted(text)} takes {len(raw):,} bytes, and the limit is {most:,}")
    return struct.pack("<Q", len(raw)) + raw
