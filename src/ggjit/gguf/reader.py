"""Opening a GGUF file, or a set of shards, as metadata and lazily mapped tensors."""

import mmap
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np

from ggjit.backends.mappings import reading
from ggjit.dtypes import dtype
from ggjit.errors import DTypeError, Error, FormatError, NotFoundError, UnsupportedError, quoted
from ggjit.gguf import spec
from ggjit.gguf.cursor import damaged
from ggjit.gguf.files import as_path, map_file
from ggjit.gguf.header import Header, TensorInfo, read_header
from ggjit.ops import Tensor, from_bytes
from ggjit.ops.core.creation import from_mapping
from ggjit.system import machine

_SHARD_NAME = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE | re.DOTALL)
_SPLIT_KEYS = ("split.no", "split.count", "split.tensors.count")


class MissingTensorError(Error, KeyError):
    """No tensor has this name. Being a KeyError, it lets `Mapping.get` work."""

    def __str__(self) -> str:
        return f"there is no tensor named {self.args[0]!r}"


class LazyTensors(Mapping[str, Tensor]):
    """A read-only mapping that makes a new tensor at each lookup, so that it holds on to no computed value."""

    def __init__(self, loaders: Mapping[str, Callable[[], Tensor]]) -> None:
        self._loaders = loaders

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._loaders:
            raise MissingTensorError(name)
        return self._loaders[name]()

    def __contains__(self, name: object) -> bool:
        return name in self._loaders

    def __iter__(self) -> Iterator[str]:
        return iter(self._loaders)

    def __len__(self) -> int:
        return len(self._loaders)

    def __repr__(self) -> str:
        return f"<{len(self)} tensors>"


@dataclass(frozen=True)
class _Shard:
    path: Path
    data: mmap.mmap
    header: Header


class GGUF:
    """A GGUF file, mapped into memory. Any shard of a split model opens the whole set, as if it were one file.

    `metadata` holds Python values, with lists for arrays; bytes that are not UTF-8 become surrogates. `infos` describes
    every tensor, and `tensors` gives them without copying. The file stays mapped while this or any of them is alive.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = as_path(path)
        shards = _open_shards(self.path)
        self.paths = tuple(shard.path for shard in shards)
        first = shards[0].header
        self.version, alignment = first.version, first.alignment()

        infos: dict[str, TensorInfo] = {}
        loaders: dict[str, Callable[[], Tensor]] = {}
        for shard in shards:
            for name, info in shard.header.infos(shard.header.alignment(alignment)).items():
                if name in infos:
                    raise damaged(shard.path, f"it repeats the tensor {quoted(name)} of an earlier shard")
                infos[name], loaders[name] = info, partial(_tensor, shard, info)
        self.infos: Mapping[str, TensorInfo] = MappingProxyType(infos)
        self.tensors: Mapping[str, Tensor] = LazyTensors(loaders)

        if len(shards) > 1 and (expected := first.number("split.tensors.count", len(infos))) != len(infos):
            raise damaged(self.path, f"its shards hold {len(infos)} tensors, but should hold {expected}")
        self.metadata: dict[str, Any] = first.metadata()
        machine.release_pages(shards[0].data, 0, len(shards[0].data))  # a vocabulary takes up to 16 MB
        if len(shards) > 1:
            for key in _SPLIT_KEYS:  # they describe one shard, and would make a saved copy look incomplete
                self.metadata.pop(key, None)

    def __repr__(self) -> str:
        return f"<GGUF {quoted(self.path)}: {len(self.metadata)} keys, {len(self.infos)} tensors>"


def shard_names(name: str) -> list[str]:
    """The names of all the shards, given one such as "x-00002-of-00003.gguf". Any other name stands alone."""
    match = _SHARD_NAME.fullmatch(name)
    if match is None or not 1 <= int(match[2]) <= int(match[3]) <= spec.MAX_SHARDS:
        return [name]
    return [f"{match[1]}-{number:05}-of-{match[3]}{match[4]}" for number in range(1, int(match[3]) + 1)]


def _open_shard(path: Path, totals: Counter[str]) -> _Shard:
    data = map_file(path)
    return _Shard(path, data, read_header(data, path, totals))


def _split_position(shard: _Shard) -> tuple[int, int]:
    """The shard's index, and the number of shards."""
    index, count = (shard.header.number(key, 0) for key in _SPLIT_KEYS[:2])
    if not 0 <= index < max(count, 1) <= spec.MAX_SHARDS:
        raise damaged(shard.path, f"split.no is {index} and split.count {count}, of at most {spec.MAX_SHARDS:,}")
    return index, max(count, 1)  # merging shards leaves a count of 0


def _open_shards(path: Path) -> list[_Shard]:
    totals = Counter[str]()
    index, count = _split_position(given := _open_shard(path, totals))
    if count == 1:
        return [given]
    for known in (given.path, given.path.resolve()):  # a link to a shard may have any name
        names = shard_names(known.name)
        if len(names) == count and names[index] == known.name:
            break
    else:
        raise FormatError(
            f"{quoted(given.path)} is shard {index + 1} of {count}, and the others cannot be found unless "
            f"its name ends in '-{index + 1:05}-of-{count:05}.gguf'"
        )
    shards = []
    for position, name in enumerate(names):
        path = known.with_name(name)
        try:
            shard = given if position == index else _open_shard(path, totals)
        except NotFoundError:
            raise NotFoundError(f"shard {position + 1} of {count} is missing: download {quoted(path)} too") from None
        if _split_position(shard) != (position, count):
            raise damaged(path, f"it is not shard {position + 1} of {count}, although its name says so")
        shards.append(shard)
    return shards


def _tensor(shard: _Shard, info: TensorInfo) -> Tensor:
    try:
        element = dtype(info.type)
    except DTypeError:
        raise DTypeError(
            f"the tensor {quoted(info.name)} in {quoted(shard.path)} is stored as {info.type.upper()}, "
            "which ggjit cannot read; get the model in another type"
        ) from None
    if info.paired and info.nbytes:
        from ggjit.gguf import mxfp4

        blocks = (*info.shape[:-1], info.shape[-1] // element.block, element.size)
        raw = mapped_tensor(shard.data, replace(info, type="i8", shape=blocks))
        return mxfp4.joined(raw[..., 1:], raw[..., 0])
    if shard.header.big_endian:
        return from_bytes(_swapped(shard, info), element, info.shape)
    return mapped_tensor(shard.data, info)


def mapped_tensor(data: mmap.mmap, info: TensorInfo) -> Tensor:
    """The little-endian tensor at a checked place in `data`. It is copied only if it is not aligned there."""
    if info.nbytes == 0:  # its offset may lie outside the file
        return from_bytes(b"", info.type, info.shape)
    return from_mapping(data, info.offset, info.type, info.shape)


def _swapped(shard: _Shard, info: TensorInfo) -> bytes:
    kind = spec.TENSOR_TYPES[spec.TYPE_IDS[info.type]]
    if kind.words is None:
        raise UnsupportedError(
            f"the tensor {quoted(info.name)} in {quoted(shard.path)} is big-endian {info.type.upper()}, "
            "which ggjit cannot read; get the little-endian file"
        )
    with reading(shard.data):
        raw = bytearray(shard.data[info.offset : info.offset + info.nbytes])
    blocks = np.frombuffer(raw, np.uint8).reshape(-1, kind.size)
    for start, size in kind.words:
        blocks[:, start : start + size] = blocks[:, start : start + size][:, ::-1]
    return bytes(raw)
