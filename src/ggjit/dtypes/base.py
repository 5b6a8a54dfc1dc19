"""`DType`, the base class of scalar types and block formats."""

from dataclasses import dataclass

import numpy as np

from ggjit.errors import ShapeError

SPELLINGS = {"bfloat16": "bf16", "float8_e4m3fn": "f8_e4m3", "float": "f32", "int": "i32"}
SPELLINGS |= {f"float{n}": f"f{n}" for n in (16, 32, 64)} | {f"int{n}": f"i{n}" for n in (8, 16, 32, 64)}


def spelling(kind: object) -> str:
    """ggjit's name for a type that is given by a name, or as Python's, NumPy's or torch's."""
    if not isinstance(kind, str):
        is_dtype = isinstance(kind, np.dtype) or type(kind).__name__ == "dtype"
        kind = kind.__name__ if isinstance(kind, type) else str(kind).removeprefix("torch.") if is_dtype else ""
    return SPELLINGS.get(kind.lower(), kind.lower())


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    """An element type. It compares equal to its name, and to NumPy's and torch's type of the same elements."""

    name: str
    block: int  # elements that are stored together; 1 for a scalar type
    size: int  # bytes that they take

    def nbytes(self, count: int) -> int:
        if count % self.block:
            raise ShapeError(f"{self} stores blocks of {self.block} elements, which do not divide {count}")
        return count // self.block * self.size

    def __eq__(self, other: object) -> bool:
        return self is other or (not isinstance(other, DType) and spelling(other) == self.name)

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return self.name
