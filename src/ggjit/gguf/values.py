"""Metadata values: which GGUF type a Python value is stored as.

llama.cpp refuses a key of the wrong width, so a value that was read must be saved as it was found. Where a plain
`int`, `float` or `list` would be saved as another type, the reader returns a subclass that remembers. The type travels
with the value, so it survives copying and merging of dicts.
"""

from enum import IntEnum
from typing import Any

import numpy as np

from ggjit.errors import ArgumentError


class Kind(IntEnum):
    """The types of metadata values, with their numbers in the file."""

    UINT8 = 0
    INT8 = 1
    UINT16 = 2
    INT16 = 3
    UINT32 = 4
    INT32 = 5
    FLOAT32 = 6
    BOOL = 7
    STRING = 8
    ARRAY = 9
    UINT64 = 10
    INT64 = 11
    FLOAT64 = 12


NUMPY_TYPES: dict[Kind, np.dtype[Any]] = {
    kind: np.dtype(kind.name.lower()) for kind in Kind if kind not in (Kind.STRING, Kind.ARRAY)
}
_KINDS = {numpy_type: kind for kind, numpy_type in NUMPY_TYPES.items()}


class StoredInt(int):
    """An integer and its type in the file."""

    kind: Kind


class StoredFloat(float):
    """A float and its type in the file."""

    kind: Kind


class StoredList(list[Any]):
    """A list and its elements' type in the file."""

    kind: Kind


def remember(value: Any, kind: Kind) -> Any:
    """`value`, such that it will be saved as `kind`. For a list, `kind` is that of its elements."""
    stored: StoredInt | StoredFloat | StoredList
    if isinstance(value, list):
        if value and kind in (Kind.STRING, Kind.ARRAY, Kind.BOOL, Kind.INT32, Kind.FLOAT32):
            return value
        stored = StoredList(value)
    elif kind_of(value) == kind:
        return value
    else:
        stored = StoredFloat(value) if isinstance(value, float) else StoredInt(value)
    stored.kind = kind
    return stored


def kind_of(value: object) -> Kind:
    """The type that `value` is saved as."""
    if isinstance(value, StoredInt | StoredFloat):
        return value.kind
    if isinstance(value, str):
        return Kind.STRING
    if isinstance(value, np.generic) or (isinstance(value, np.ndarray) and value.ndim == 0):
        return _numpy_kind(value.dtype)
    if isinstance(value, list | tuple | np.ndarray):
        return Kind.ARRAY
    if isinstance(value, bool):
        return Kind.BOOL
    if isinstance(value, int):
        return _first_to_hold(value, value, (Kind.UINT32, Kind.INT32, Kind.UINT64, Kind.INT64))
    if isinstance(value, float):
        return Kind.FLOAT32
    raise ArgumentError(f"GGUF cannot store a value of type {type(value).__name__}")


def element_kind(items: Any) -> Kind:
    """The type that the elements of a list, tuple or NumPy array are saved as."""
    if isinstance(items, StoredList):
        return items.kind
    if isinstance(items, np.ndarray) and items.dtype != object:
        return _numpy_kind(items.dtype) if items.ndim == 1 else Kind.ARRAY
    types = set(map(type, items))
    if not types:
        return Kind.INT32
    if all(issubclass(each, str) for each in types):
        return Kind.STRING
    if all(issubclass(each, int) and each not in (bool, StoredInt) for each in types):
        return _first_to_hold(min(items), max(items), (Kind.INT32, Kind.UINT32, Kind.INT64, Kind.UINT64))
    if types <= {int, float}:
        return Kind.FLOAT32
    kinds = set(map(kind_of, items))
    if len(kinds) > 1:
        names = ", ".join(sorted(kind.name.lower() for kind in kinds))
        raise ArgumentError(f"a GGUF array holds one type, but this one mixes {names}")
    return kinds.pop()


def _numpy_kind(numpy_type: np.dtype[Any]) -> Kind:
    if numpy_type.kind == "U":
        return Kind.STRING
    kind = _KINDS.get(numpy_type.newbyteorder("="))
    if kind is None:
        raise ArgumentError(f"GGUF cannot store a value of type {numpy_type}")
    return kind


def _first_to_hold(low: int, high: int, kinds: tuple[Kind, ...]) -> Kind:
    for kind in kinds:
        limits = np.iinfo(NUMPY_TYPES[kind])
        if limits.min <= low and high <= limits.max:
            return kind
    raise ArgumentError("an integer does not fit in 64 bits")
