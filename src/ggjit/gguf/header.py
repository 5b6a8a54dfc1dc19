"""Parsing the header of one GGUF file. Every count, size and offset is checked before it is used."""

import math
import mmap
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ggjit.errors import FormatError, UnsupportedError, quoted
from ggjit.gguf import spec
from ggjit.gguf.cursor import Cursor, damaged

_OLD_MAGICS = (b"lmgg", b"fmgg", b"tjgg", b"algg")  # "ggml", "ggmf", "ggjt" and "ggla" as little-endian words
_COMPRESSED = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"7z\xbc\xaf", b"Rar!")


@dataclass(frozen=True)
class TensorInfo:
    """What a file says of one tensor."""

    name: str
    shape: tuple[int, ...]  # in NumPy's order
    type: str  # "q4_0", or "type 99" for a number that we have no name for
    nbytes: int  # 0 for a type that we have no name for
    offset: int  # from the start of its file
    paired: bool = False  # MXFP4 that is stored with neighbouring codes in one byte, and is reordered when it is read


@dataclass(frozen=True)
class Header:
    """All that comes before the tensors' data."""

    path: Path
    file_size: int
    size: int  # without its padding
    version: int
    big_endian: bool
    values: dict[str, Any]  # as `Cursor.value` gives them
    entries: list[TensorInfo]  # whose offsets are from the start of the data

    def number(self, key: str, default: int) -> int:
        value = self.values.get(key, default)
        if isinstance(value, bool) or not isinstance(value, int):
            raise damaged(self.path, f"{key} is not an integer")
        return value

    def metadata(self) -> dict[str, Any]:
        return {key: value() if callable(value) else value for key, value in self.values.items()}

    def alignment(self, of_set: int = spec.DEFAULT_ALIGNMENT) -> int:
        """Only the first shard gives it. The `gguf` package pads later shards alike, and llama.cpp does not.

        The file's size tells which of the two wrote a shard.
        """
        if spec.ALIGNMENT_KEY not in self.values:
            end = max((each.offset + each.nbytes for each in self.entries), default=0)
            padded = sum(size + spec.padding(size, of_set) for size in (self.size, end))
            fits = padded == self.file_size and not any(each.offset % of_set for each in self.entries)
            return of_set if fits else spec.DEFAULT_ALIGNMENT
        if not spec.is_alignment(given := self.number(spec.ALIGNMENT_KEY, 0)):
            wanted = f"a power of two or multiple of 8 up to {spec.MAX_ALIGNMENT:,}"
            raise damaged(self.path, f"{spec.ALIGNMENT_KEY} is {given}, not {wanted}")
        return given

    def infos(self, alignment: int) -> dict[str, TensorInfo]:
        """Checks that every tensor lies within the file."""
        start, infos = self.size + spec.padding(self.size, alignment), {}
        for each in self.entries:
            if each.name in infos:
                raise damaged(self.path, f"the tensor {quoted(each.name)} appears twice")
            if each.offset % alignment:
                problem = f"has the offset {each.offset}, which is not a multiple of the alignment {alignment}"
                raise damaged(self.path, f"the tensor {quoted(each.name)} {problem}")
            infos[each.name] = replace(each, offset=start + each.offset)
        check_extents(infos, self.file_size, self.path)
        return infos


def read_header(data: mmap.mmap, path: Path, totals: Counter[str]) -> Header:
    """Parse the file mapped at `data`. `totals` is as for `Cursor`."""
    _check_magic(data, path)
    cursor = Cursor(data, path, totals)
    _, version = cursor.unpack("4sI")
    if version and not version & 0xFFFF:  # the byte order is marked only by how this small number looks
        cursor.order, version = ">", int.from_bytes(data[4:8], "big")
    if version not in spec.VERSIONS:
        remedy = "get a newer conversion of the model" if version == 1 else "download it again, or upgrade ggjit"
        raise UnsupportedError(f"{quoted(path)} is GGUF version {version}, and ggjit reads versions 2 and 3; {remedy}")
    tensor_count = cursor.add_to_total(cursor.unpack("Q")[0], spec.MAX_TENSORS, "tensors")
    key_count = cursor.add_to_total(cursor.unpack("Q")[0], spec.MAX_KEYS, "metadata keys")

    values: dict[str, Any] = {}
    for index in range(key_count):
        cursor.subject, cursor.named = f"metadata key {index + 1} of {key_count}", None
        key = cursor.name("the key")
        if key in values:
            raise cursor.damaged("appears twice")
        values[key] = cursor.value()

    entries = []
    for index in range(tensor_count):
        cursor.subject, cursor.named = f"the entry of tensor {index + 1} of {tensor_count}", None
        entries.append(_read_entry(cursor))
    return Header(path, len(data), cursor.at, version, cursor.order == ">", values, entries)


def _check_magic(data: mmap.mmap, path: Path) -> None:
    start = data[:64]
    if spec.MAGIC.startswith(start[:4]):
        return
    if start.startswith(_OLD_MAGICS):
        raise UnsupportedError(f"{quoted(path)} is in a GGML format from before GGUF; get a GGUF version of the model")
    if start[4:9] == b"\0\0\0\0{":  # first, since its length may begin as a pickle does
        hint = "it looks like safetensors, so name it model.safetensors and give the folder with it and its config.json"
    elif start.startswith((b"PK\3\4", b"\x80")):
        hint = (
            "it looks like a zip archive or a PyTorch pickle, which ggjit never loads; "
            "unpack it if it is an archive, or get the model as GGUF or safetensors"
        )
    elif start.startswith(_COMPRESSED):
        hint = "it is compressed; unpack it first"
    elif not any(start):
        hint = "it starts with zeros, as an unfinished download does; download it again"
    elif start.isascii() and b"\0" not in start:  # often a server's answer, which says what went wrong
        hint = f"it is text, which starts with {start!r}; check the address, and download it again"
    else:
        hint = f"it starts with {start[:8]!r}; give a .gguf file, or download it again"
    raise FormatError(f"{quoted(path)} is not a GGUF file: {hint}")


def _read_entry(cursor: Cursor) -> TensorInfo:
    name = cursor.name("the entry of tensor")
    axes = cursor.limit(cursor.unpack("I")[0], spec.MAX_AXES, "axes")
    *sizes, number, offset = cursor.unpack(f"{axes}QIQ")
    shape = tuple(reversed(sizes))
    if not is_addressable(shape):
        raise cursor.damaged(f"has the impossible shape {shape}")
    paired = number == spec.PAIRED_MXFP4
    kind = spec.TENSOR_TYPES.get(spec.TYPE_IDS["mxfp4"] if paired else number)
    if kind is None:
        return TensorInfo(name, shape, f"type {number}", 0, offset)
    row = shape[-1] if shape else 1
    if row % kind.block:
        raise cursor.damaged(f"has rows of {row}, which {kind.name} blocks of {kind.block} do not divide")
    return TensorInfo(name, shape, kind.name, math.prod(shape) // kind.block * kind.size, offset, paired)


def is_addressable(shape: tuple[int, ...]) -> bool:
    """Whether byte strides fit in 64 bits. An axis of 0 makes a tensor empty, but must not hide a huge one."""
    return math.prod(filter(None, shape)) < 1 << 59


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
            raise damaged(path, f"the tensors {quoted(before.name)} and {quoted(info.name)} overlap")
