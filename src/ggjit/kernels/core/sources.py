"""`Source`: a hashable description of a tensor that a kernel reads or writes. Equal ones share a compiled kernel.

The graph builds these with real sizes, then swaps each size that may vary for an `Arg`.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any, Literal, TypeAlias

from ggjit.dtypes import DType, Interleaved


@dataclass(frozen=True, slots=True)
class Arg:
    """A number that is passed at run time."""

    position: int
    multiple: int = 1
    is_float: bool = False


@dataclass(frozen=True, slots=True)
class Stored:
    """A strided view of a buffer. Strides and offset count logical elements, in block formats too."""

    buffer: Any
    dtype: DType
    layout: Interleaved | None
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    offset: Any


def _identity(thing: Any) -> tuple[Any, ...]:
    """Identifies a function by its code and captured values, so that the same lambda made twice is one formula."""
    if not isinstance(thing, FunctionType):
        return type(thing), thing
    return thing.__code__, thing.__defaults__, *(_identity(cell.cell_contents) for cell in thing.__closure__ or ())


@dataclass(frozen=True)
class Formula:
    """How an op's elements follow from its operands. Run-time scalars come after the operands.

    "element": body(*values) is the element at the same place.
    "row": body(*rows) is a function from a column to the element there. It may reduce the rows first, if `reduces`.
    "index": body(at, *operands) is the element at the indices `at`. With `by_row` it is given only the outer
    indices, and returns a function from a column, so that what holds for a whole row is worked out once.

    What the body closes over is fixed at compile time.
    """

    name: str
    kind: Literal["element", "row", "index"]
    body: Callable[..., Any] = field(compare=False)
    reduces: bool = False
    moves: bool = False  # a copy op: it takes and returns raw bits, and never converts a value
    by_row: bool = False
    key: Hashable = field(init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "key", _identity(self.body))


@dataclass(frozen=True, slots=True)
class Computed:
    """A tensor that is never stored: its elements are computed where they are needed."""

    formula: Formula
    dtype: DType
    shape: tuple[Any, ...]
    operands: tuple[Source, ...]
    scalars: tuple[Any, ...]


@dataclass(frozen=True, slots=True)
class Carried:
    """In an epilogue, the result that the kernel has just computed."""

    dtype: DType
    shape: tuple[Any, ...]


Source: TypeAlias = Stored | Computed | Carried


def parts(source: Source) -> Iterator[Source]:
    yield source
    if isinstance(source, Computed):
        for operand in source.operands:
            yield from parts(operand)


def reduces(source: Source) -> bool:
    return any(isinstance(part, Computed) and part.formula.reduces for part in parts(source))
