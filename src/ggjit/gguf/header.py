"""Parsing the header of one GGUF file. Every count, size and offset is checked before it is used."""

import math
import mmap
import struct
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ggjit.errors import FormatError, UnsupportedError
from ggjit.gguf import spec
from ggjit.gguf.files import quoted
from ggjit.gguf.values import NUMPY_TYPES, Kind, remember

_OLD_MAGICS = (b"lmgg", b"fmgg", b"tjgg", b"algg")  # "ggml", "ggmf", "ggjt" and "ggla" as little-endian words

_WINDOW, _FEW = 1 << 16, 256  # bytes of strings that are read at once, and strings that are read singly in between


@dataclass(frozen=True)
class TensorInfo:
    """What a file says of one tensor."""

    name: str
    shape: tuple[int, ...]  # in NumPy's order
    type: str  # "q4_0", or "type 99" for a number that we have no name for
    nbytes: int  # 0 for a type that we have no name for
    offset: int  # from the start of its file


@dataclass(frozen=True)
class Header:
    """All that comes before the tensors' data."""

    version: int
    big_endian: bool
    metadata: dict[str, Any]
    infos: dict[str, TensorInfo]


class _Cursor:
    """Reads values one after another, and knows what it is reading so that errors can say."""

    def __init__(self, data: mmap.mmap, path: Path) -> None:
        self.data = data
        self.path = path
        self.at = 0
        self.order = "<"
        self.subject = "the header"
        self.elements = 0

    def damaged(self, problem: str) -> FormatError:
        return FormatError(f"{quoted(self.path)} is damaged: {self.subject} {problem}")

    def limit(self, count: int, most: int, what: str) -> int:
        if count > most:
            raise self.damaged(f"claims {count:,} {what}, and the limit is {most:,}")
        return count

    def need(self, size: int) -> None:
        if self.at + size > len(self.data):
            missing = self.at + size - len(self.data)
            raise FormatError(
                f"{quoted(self.path)} is cut off in {self.subject}, with at least {missing:,} bytes missing; "
                "download it again"
            )
        if self.at + size > spec.MAX_HEADER_BYTES:
            raise self.damaged(f"takes the header past the limit of {spec.MAX_HEADER_BYTES:,} bytes")

    def take(self, size: int) -> bytes:
        self.need(size)
        self.at += size
        return self.data[self.at - size : self.at]

    def unsigned(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little" if self.order == "<" else "big")

    def string(self, most: int = spec.MAX_STRING_BYTES) -> str:
        return self.take(self.limit(self.unsigned(8), most, "bytes of text")).decode("utf-8", "surrogateescape")

    def strings(self, count: int) -> list[str]:
        """`string` many times over: nearly all the time of opening a model is spent here."""
        strings: list[str] = []
        while (left := count - len(strings)) > 0:
            strings += self._short_strings(left) if left > _FEW else []
            strings += self._any_strings(min(count - len(strings), _FEW))
        return strings

    def _short_strings(self, most: int) -> list[str]:
        """With no loop in Python, the next run of strings that have from 1 to 255 bytes, none of them zero."""
        raw = np.frombuffer(self.data[self.at : min(self.at + _WINDOW, spec.MAX_HEADER_BYTES)], np.uint8).copy()
        if raw.size < 8 or self.order != "<":
            return []
        words = np.ndarray((raw.size - 7,), "<u8", raw, strides=(1,)).copy()  # the one that starts at each byte
        starts = np.flatnonzero((words > 0) & (words < 256))[:most]
        stops = starts + 8 + raw[starts]
        follows = (starts == np.append(0, stops[:-1])) & (stops <= raw.size)
        count = int(np.argmin(np.append(follows, False)))
        run = raw[: stops[count - 1] if count else 0]
        run[starts[:count]] = 0
        if np.count_nonzero(run) != run.size - 8 * count:
            return []
        self.at += run.size
        return run.tobytes().decode("utf-8", "surrogateescape").split("\0" * 8)[1:]

    def _any_strings(self, count: int) -> list[str]:
        """`string`, with the calls inlined."""
        data, at, length_at = self.data, self.at, struct.Struct(self.order + "Q").unpack_from
        end, most = min(len(data), spec.MAX_HEADER_BYTES), spec.MAX_STRING_BYTES
        strings = []
        try:
            for _ in range(count):
                (length,) = length_at(data, at)
                stop = at + 8 + length
                if stop > end or length > most:
                    break
                strings.append(data[at + 8 : stop].decode("utf-8", "surrogateescape"))
                at = stop
        except struct.error:
            pass
        self.at = at
        # Anything left is faulty, and the careful path words the error.
        strings.extend(self.string() for _ in range(count - len(strings)))
        return strings

    def numbers(self, kind: Kind, count: int) -> list[Any]:
        numpy_type = NUMPY_TYPES[kind].newbyteorder("<" if self.order == "<" else ">")
        numbers: list[Any] = np.frombuffer(self.take(count * numpy_type.itemsize), numpy_type).tolist()
        return numbers

    def kind(self) -> Kind:
        number = self.unsigned(4)
        if number > max(Kind):
            raise self.damaged(f"has the unknown value type {number}")
        return Kind(number)

    def value(self) -> Any:
        kind = self.kind()
        if kind == Kind.STRING:
            return self.string()
        return self.array(1) if kind == Kind.ARRAY else remember(self.numbers(kind, 1)[0], kind)

    def array(self, depth: int) -> Any:
        self.limit(depth, spec.MAX_NESTING, "levels of nested arrays")
        kind, count = self.kind(), self.unsigned(8)
        self.elements = self.limit(self.elements + count, spec.MAX_ELEMENTS, "array elements")
        if kind == Kind.ARRAY:
            self.limit(count, spec.MAX_KEYS, "nested arrays")
            return remember([self.array(depth + 1) for _ in range(count)], kind)
        return remember(self.strings(count) if kind == Kind.STRING else self.numbers(kind, count), kind)


def read_header(data: mmap.mmap, path: Path) -> Header:
    """Parse the file mapped at `data`, and check that every tensor lies within it."""
    _check_magic(data, path)
    cursor = _Cursor(data, path)
    cursor.take(4)
    version = cursor.unsigned(4)
    if version and not version & 0xFFFF:  # the byte order is marked only by how this small number looks
        cursor.order, cursor.at = ">", 4
        version = cursor.unsigned(4)
    if version not in spec.VERSIONS:
        raise UnsupportedError(f"{quoted(path)} is GGUF version {version}, and ggjit reads versions 2 and 3")
    tensor_count = cursor.limit(cursor.unsigned(8), spec.MAX_TENSORS, "tensors")
    key_count = cursor.limit(cursor.unsigned(8), spec.MAX_KEYS, "metadata keys")

    metadata: dict[str, Any] = {}
    for index in range(key_count):
        cursor.subject = f"metadata key {index + 1} of {key_count}"
        key = cursor.string(spec.MAX_NAME_BYTES)
        cursor.subject = f"the key {quoted(key)}"
        if key in metadata:
            raise cursor.damaged("appears twice")
        metadata[key] = cursor.value()

    alignment = metadata.get(spec.ALIGNMENT_KEY, spec.DEFAULT_ALIGNMENT)
    if not spec.is_alignment(alignment):
        cursor.subject = spec.ALIGNMENT_KEY
        raise cursor.damaged(f"is {alignment!r:.40}, not a power of two or multiple of 8 up to {spec.MAX_ALIGNMENT:,}")

    infos: dict[str, TensorInfo] = {}
    for index in range(tensor_count):
        cursor.subject = f"the entry of tensor {index + 1} of {tensor_count}"
        info = _read_info(cursor, alignment)
        if info.name in infos:
            raise cursor.damaged("appears twice")
        infos[info.name] = info

    start = cursor.at + spec.padding(cursor.at, alignment)
    infos = {name: replace(info, offset=start + info.offset) for name, info in infos.items()}
    check_extents(infos, len(data), path)
    return Header(version, cursor.order == ">", metadata, infos)


def _check_magic(data: mmap.mmap, path: Path) -> None:
    magic = data[:4]
    if spec.MAGIC.startswith(magic):
        return
    if magic in _OLD_MAGICS:
        raise UnsupportedError(f"{quoted(path)} is in a GGML format from before GGUF; get a GGUF version of the model")
    if magic == b"PK\3\4" or magic[:1] == b"\x80":
        hint = "it looks like a zip archive or a PyTorch pickle, which ggjit never loads"
    elif data[8:10] == b'{"':
        hint = "it looks like safetensors, so give the folder that holds it and its config.json"
    else:
        hint = f"it starts with {data[:8]!r}"
    raise FormatError(f"{quoted(path)} is not a GGUF file: {hint}")


def _read_info(cursor: _Cursor, alignment: int) -> TensorInfo:
    name = cursor.string(spec.MAX_NAME_BYTES)
    cursor.subject = f"the entry of tensor {quoted(name)}"
    axes = cursor.limit(cursor.unsigned(4), spec.MAX_AXES, "axes")
    shape = tuple(reversed([cursor.unsigned(8) for _ in range(axes)]))
    number, offset = cursor.unsigned(4), cursor.unsigned(8)
    if not is_addressable(shape):
        raise cursor.damaged(f"has the impossible shape {shape}")
    if offset % alignment:
        raise cursor.damaged(f"has the offset {offset}, which is not a multiple of the alignment {alignment}")
    kind = spec.TENSOR_TYPES.get(number)
    if kind is None:
        return TensorInfo(name, shape, f"type {number}", 0, offset)
    row = shape[-1] if shape else 1
    if row % kind.block:
        raise cursor.damaged(f"has rows of {row}, which {kind.name} blocks of {kind.block} do not divide")
    return TensorInfo(name, shape, kind.name, math.prod(shape) // kind.block * kind.size, offset)


def is_addressable(shape: tuple[int, ...]) -> bool:
    """Whether byte strides fit in 64 bits. An axis of 0 makes a tensor empty, but must not hide a huge one."""
    return math.prod(max(size, 1) for size in shape) < 1 << 60


def check_extents(infos: dict[str, TensorInfo], file_size: int, path: Path) -> None:
    """Refuse tensors that overlap, or that run past the end of the file."""
    stored = sorted((info for info in infos.values() if info.nbytes), key=lambda info: info.offset)
    for index, info in enumerate(stored):
        if info.offset + info.nbytes > file_size:
            missing = max(each.offset + each.nbytes for each in stored) - file_size
            raise FormatError(
                f"{quoted(path)} is cut off at tensor {quoted(info.name)}: {missing:,} bytes are missing; "
                "download it again"
            )
        before = stored[index - 1]
        if index and before.offset + before.nbytes > info.offset:
            raise FormatError(
                f"{quoted(path)} is damaged: the tensors {quoted(before.name)} and {quoted(info.name)} overlap"
            )
