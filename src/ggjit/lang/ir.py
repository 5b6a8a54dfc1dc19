"""The IR: typed nodes in structured blocks, each defined once before it is used.

Registers hold only booleans and 32- or 64-bit numbers. Narrower types exist in memory alone: a load widens them and a
store truncates, which is all that some GPU languages can do.
"""

from __future__ import annotations

import enum
import hashlib
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal


@dataclass(frozen=True, slots=True)
class Type:
    kind: Literal["bool", "int", "uint", "float"]
    bits: int
    lanes: int = 1
    tile: tuple[str, int, int] | None = None  # of an opaque tile: whether it is "a", "b" or "c" of a product; its shape

    def vector(self, lanes: int) -> Type:
        return self if lanes == self.lanes else Type(self.kind, self.bits, lanes)

    @property
    def scalar(self) -> Type:
        return self.vector(1)

    @property
    def is_integer(self) -> bool:
        return self.kind in ("int", "uint")

    def __repr__(self) -> str:
        name = "bool" if self.kind == "bool" else f"{self.kind[0]}{self.bits}"
        if self.tile:
            return f"{name}{list(self.tile)}"
        return name if self.lanes == 1 else f"{name}x{self.lanes}"


BOOL = Type("bool", 1)
I32, I64 = Type("int", 32), Type("int", 64)
U32, U64 = Type("uint", 32), Type("uint", 64)
F32, F64 = Type("float", 32), Type("float", 64)


class Op(enum.StrEnum):
    """The kinds of node. A comment gives `args; attr` where they are not plain operands."""

    CONST = enum.auto()  # ; a number for each lane
    PARAM = enum.auto()  # ; position among the scalar arguments
    TASK = enum.auto()  # the work item on a CPU, the workgroup on a GPU
    THREAD = enum.auto()  # the position within the workgroup

    ADD = enum.auto()
    SUB = enum.auto()
    MUL = enum.auto()
    DIV = enum.auto()  # integers must not be negative
    MOD = enum.auto()  # likewise
    AND = enum.auto()
    OR = enum.auto()
    XOR = enum.auto()
    SHL = enum.auto()
    SHR = enum.auto()  # keeps the sign of a signed type
    LT = enum.auto()
    LE = enum.auto()
    EQ = enum.auto()
    SELECT = enum.auto()
    CAST = enum.auto()
    BITCAST = enum.auto()
    FMA = enum.auto()  # rounded once or twice, as the device likes
    MATH = enum.auto()  # ; "sqrt", "abs" or "rint"

    PACK = enum.auto()  # a scalar for each lane, or one for all; on a CPU also vectors, end to end
    SHUFFLE = enum.auto()  # vector; the source lane of each result lane
    ANY = enum.auto()

    LOAD = enum.auto()  # byte offset; Access. A scalar offset reads adjacent lanes, a vector gathers.
    STORE = enum.auto()  # byte offset, value, and for an opaque tile as for TILES; Access
    VAR = enum.auto()  # first value
    GET = enum.auto()  # var
    SET = enum.auto()  # var, value

    LOOP = enum.auto()  # start, stop, step. The node itself is the counter.
    IF = enum.auto()  # condition
    BARRIER = enum.auto()

    # Intrinsics: only where Capabilities.features names them. intrinsics.py has their meanings and fallbacks.
    DOT = enum.auto()  # on a CPU perhaps a start, n words of codes, n words of int8; the codes' (lowest, highest)
    DOT_SHORT = enum.auto()  # as for DOT
    WIDEN = enum.auto()  # two words. It comes with DOT_SHORT.
    HALVES = enum.auto()  # two words; whether the products' high halves are wanted
    DOT_PAIR = enum.auto()  # n words of codes, n / 2 pairs. The result has one token's lanes, then the other's.
    LOOKUP = enum.auto()  # a whole register of positions; the 16 entries
    FROM_HALF = enum.auto()
    TO_HALF = enum.auto()
    PREFETCH = enum.auto()  # byte offset; Access
    IN_ORDER = enum.auto()
    EXCHANGE = enum.auto()  # value; the mask that is XORed with the position in the subgroup
    MATRIX = enum.auto()  # a, b, sums; the elements' type. They are words (matrices.py) or opaque (tiles.py).
    TILES = enum.auto()  # byte offset, an opaque tile's pitch, whether to transpose; Access. It comes with MATRIX.


EFFECTS = frozenset({Op.STORE, Op.BARRIER, Op.PREFETCH, Op.IN_ORDER})
INTRINSICS = frozenset(
    {Op.DOT, Op.DOT_SHORT, Op.DOT_PAIR, Op.HALVES, Op.LOOKUP, Op.FROM_HALF, Op.TO_HALF, Op.PREFETCH, Op.EXCHANGE}
    | {Op.MATRIX}
)


@dataclass(frozen=True, slots=True)
class Capabilities:
    """What a kernel may ask about the device that it is being built for."""

    index: Type = I64
    lanes: int = 1  # f32 lanes of a vector register; 1 where threads are the lanes
    registers: int = 16  # vector registers
    workgroup: int = 1  # most threads in a workgroup, a power of two; 1 on a CPU
    shared_bytes: int = 0  # memory that a workgroup shares; without any, each thread works alone
    subgroup: int = 1  # threads that EXCHANGE is sure to reach
    features: frozenset[str] = frozenset()  # intrinsics, "f64", "i64", and "dot_u8" if DOT is fastest on 0..255
    wide_index: bool = True  # whether a device with "i64" can also address memory with it
    # If MATRIX's tiles are opaque: each type of element that it takes, with the product's rows, columns and depth.
    tiles: tuple[tuple[str, int, int, int], ...] = ()

    def without(self, *features: str) -> Capabilities:
        rest = self.features.difference(features)
        return replace(self, features=rest, subgroup=self.subgroup if Op.EXCHANGE in rest else 1)

    def portable(self) -> Capabilities:
        """The same device without int8 dots, subgroups, matrix tiles or shared memory, for when those fail."""
        return replace(self.without(Op.DOT, Op.EXCHANGE, Op.MATRIX), shared_bytes=0)


@dataclass(frozen=True, slots=True)
class Memory:
    """Untyped bytes: an argument, the program's error record, or an array or a table that the kernel declares."""

    space: Literal["argument", "status", "shared", "private", "constant"]
    index: int
    nbytes: int = 0
    content: bytes = field(default=b"", repr=False)  # of a constant table, whose index is a hash of it

    @property
    def words(self) -> tuple[int, ...]:
        return struct.unpack(f"<{len(self.content) // 4}I", self.content)


@dataclass(frozen=True, slots=True)
class Access:
    memory: Memory
    width: int  # bytes that a lane takes in memory
    align: int  # a power of two that divides the offset
    volatile: bool = False


@dataclass(eq=False, slots=True)
class Node:
    op: Op
    type: Type | None
    args: tuple[Node, ...] = ()
    attr: Any = None
    blocks: tuple[list[Node], ...] = ()


def walk(block: list[Node]) -> Iterator[Node]:
    for node in block:
        yield node
        for inner in node.blocks:
            yield from walk(inner)


@dataclass(eq=False)
class Kernel:
    """`body` runs once for each of `tasks` tasks, in any order, on `workgroup` threads each."""

    name: str
    body: list[Node]
    tasks: Node  # an expression of the scalar arguments, which the host evaluates
    workgroup: int
    index: Type
    params: dict[int, Type] = field(default_factory=dict)
    features: frozenset[str] = field(default_factory=frozenset)  # of the capabilities that it was built for

    @cached_property
    def memories(self) -> dict[Memory, bool]:
        """Each memory that the body touches, and whether it is written."""
        found: dict[Memory, bool] = {}
        for node in walk(self.body):
            if isinstance(node.attr, Access):
                found[node.attr.memory] = found.get(node.attr.memory, False) or node.op is Op.STORE
        return found

    @cached_property
    def buffer_count(self) -> int:
        return max((memory.index + 1 for memory in self.memories if memory.space == "argument"), default=0)

    @cached_property
    def symbol(self) -> str:
        return f"{self.name}_{self.digest[:24]}"

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(str(self).encode()).hexdigest()

    def __str__(self) -> str:
        lines = [f"kernel {self.name} workgroup={self.workgroup}"]
        names: dict[Node, str] = {}

        def show(block: list[Node], indent: str) -> None:
            for node in block:
                args = " ".join(
                    f"{arg.type}{list(arg.attr)}" if arg.op is Op.CONST else names[arg] for arg in node.args
                )
                names[node] = f"%{len(names)}"
                result = f"{names[node]}: {node.type} = " if node.type else ""
                lines.append(f"{indent}{result}{node.op} {args} {'' if node.attr is None else node.attr}".rstrip())
                for position, inner in enumerate(node.blocks):
                    if position and inner:
                        lines.append(f"{indent}else")
                    show(inner, indent + "  ")

        show(self.body, "  ")
        return "\n".join(lines)
