"""Maps a folder's safetensors files into memory, checking every count, shape and offset in their headers."""

import math
import mmap
import os
from dataclasses import dataclass
from pathlib import Path

from ggjit.errors import DTypeError, FormatError, NotFoundError, UnsupportedError, quoted
from ggjit.gguf import TensorInfo, spec
from ggjit.gguf.files import as_path, map_file
from ggjit.gguf.header import check_extents, is_addressable
from ggjit.gguf.reader import mapped_tensor
from ggjit.ops import Tensor
from ggjit.system import machine
from ggjit.text.json_files import SETTINGS, parse_json, read_json

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
MAX_HEADERS_BYTES = 1 << 27  # in all shards together
MAX_TENSORS = 1 << 18  # more than in GGUF, since each expert is stored apart
FLOAT_BYTES = {"f16": 2, "bf16": 2, "f32": 4, "f64": 8}
_BYTES = {**FLOAT_BYTES, "i32": 4, "i64": 8, "i8": 1, "u8": 1, "f8_e4m3": 1, "f8_e5m2": 1, "f8_e8m0": 1}
_COMPARED_BYTES = 1 << 18  # at a time


@dataclass(frozen=True)
class StoredTensor:
    data: mmap.mmap
    info: TensorInfo

    def check(self, subject: str) -> None:
        """Refuses a tensor that `load` cannot give as floats."""
        if self.info.type not in FLOAT_BYTES:
            kind = quoted(self.info.type.upper())
            raise DTypeError(f"{subject} is stored as {kind}; ggjit reads F16, BF16, F32, F64 and scaled FP8")

    def load(self) -> Tensor:
        return mapped_tensor(self.data, self.info)


def weight_files(folder: Path) -> list[str]:
    """The names of the folder's safetensors files: those that its index lists, if it is sharded."""
    if os.path.lexists(folder / WEIGHTS) or not os.path.lexists(folder / INDEX):
        return [WEIGHTS]
    places = read_json(folder / INDEX).get("weight_map")
    if not isinstance(places, dict) or not places:
        raise FormatError(f"{quoted(folder / INDEX)} has no weight_map; download it again")
    for name in places.values():
        if not isinstance(name, str) or not name.endswith(".safetensors") or not is_plain_name(name):
            raise FormatError(f"{quoted(folder / INDEX)} lists {name!r:.80}, which is not a safetensors file beside it")
    names = sorted(set(places.values()))
    if len(names) > spec.MAX_SHARDS:
        raise FormatError(f"{quoted(folder / INDEX)} lists {len(names):,} shards, and the limit is {spec.MAX_SHARDS:,}")
    return names


def is_plain_name(name: str) -> bool:
    """Whether a name from outside can only mean an entry of the folder at hand, on any system, and is safe to show."""
    return name.isprintable() and bool(name.strip(". ")) and not any(mark in name for mark in "/\\:")


def read_safetensors(folder: Path, *files: str) -> dict[str, StoredTensor]:
    """The tensors in the named files, or else in the checkpoint's."""
    stored: dict[str, StoredTensor] = {}
    paths, header_bytes = [folder / as_path(f"./{name}") for name in files or weight_files(folder)], 0
    if len(paths) > 1 and (missing := [path for path in paths if not os.path.lexists(path)]):
        raise NotFoundError(
            f"{quoted(folder)} is missing {len(missing)} of its {len(paths)} shards: "
            f"download {quoted(missing[0].name)}{' and the rest' * (len(missing) > 1)} too"
        )
    for path in paths:
        data = map_file(path)
        size = _header_size(data, path)
        entries = parse_json(data, 8, size, path)
        entries.pop("__metadata__", None)
        header_bytes += size
        if header_bytes > MAX_HEADERS_BYTES or len(stored) + len(entries) > MAX_TENSORS:
            raise FormatError(
                f"{quoted(path)} takes the checkpoint past the limit of {MAX_TENSORS:,} tensors, "
                f"or of {MAX_HEADERS_BYTES:,} bytes of headers"
            )
        infos = {name: _info(name, entry, 8 + size, path) for name, entry in entries.items()}
        check_extents(infos, len(data), path)
        for name, info in infos.items():
            if name in stored:
                raise FormatError(f"{quoted(path)} repeats the tensor {quoted(name)} of an earlier shard")
            stored[name] = StoredTensor(data, info)
    return stored


def _header_size(data: mmap.mmap, path: Path) -> int:
    size = int.from_bytes(data[:8], "little")
    if data[:4] == b"PK\x03\x04" or data[:4] == b"\x80\x02\x8a\x0a":  # what torch.save writes, and once wrote
        raise UnsupportedError(
            f"{quoted(path)} is a pickle under another name, which can run code and is never loaded; "
            "get a safetensors or GGUF version"
        )
    if data[8:9].strip() not in (b"{", b""):
        raise FormatError(f"{quoted(path)} is not a safetensors file: it starts with {data[:16]!r}; download it again")
    if size <= SETTINGS.size and (missing := 8 + size - len(data)) > 0:
        raise FormatError(
            f"{quoted(path)} is cut off in its header, with at least {missing:,} bytes missing; download it again"
        )
    return size


def _info(name: str, entry: object, start: int, path: Path) -> TensorInfo:
    damaged = f"{quoted(path)} is damaged: the tensor {quoted(name)}"
    match entry:
        case {"dtype": str(kind), "shape": list(shape), "data_offsets": [begin, end]} if (
            len(shape) <= spec.MAX_AXES
            and all(type(size) is int and size >= 0 for size in (*shape, begin, end))
            and is_addressable(tuple(shape))
            and begin <= end < 1 << 63
        ):
            info = TensorInfo(name, tuple(shape), kind.lower(), end - begin, start + begin)
        case _:
            raise FormatError(f"{damaged} has an invalid type, shape or place")
    if info.type in _BYTES and info.nbytes != math.prod(info.shape) * _BYTES[info.type]:
        raise FormatError(f"{damaged} takes {info.nbytes:,} bytes, which is not {info.type} of shape {info.shape}")
    return info


def are_equal(one: StoredTensor, other: StoredTensor) -> bool:
    if (one.info.type, one.info.shape, one.info.nbytes) != (other.info.type, other.info.shape, other.info.nbytes):
        return False

    def part(each: StoredTensor, at: int) -> bytes:
        start, size = each.info.offset + at, min(_COMPARED_BYTES, each.info.nbytes - at)
        return each.data[start : start + size]

    equal = all(part(one, at) == part(other, at) for at in range(0, one.info.nbytes, _COMPARED_BYTES))
    for each in (one, other):
        machine.release_pages(each.data, each.info.offset, each.info.nbytes)
    return equal
