"""`DType`, the base class of scalar types and block formats."""

from dataclasses import dataclass

from ggjit.errors import ShapeError


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    """An element type. It compares equal to its name."""

    name: str
    block: int  # elements that are stored together; 1 for a scalar type
    size: int  # bytes that they take

    def nbytes(self, count: int) -> int:
        if count % self.block:
            raise ShapeError(f"{self} stores blocks of {self.block} elements, which do not divide {count}")
        return count // self.block * self.size

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, str) and other.lower() == self.name)

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return self.name
