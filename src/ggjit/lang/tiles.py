"""Matrix tiles as a schedule sees them: a warp loads, multiplies and stores them, and never asks who holds an element.

A tile of sums is a `Value`, which takes +, * and `fma` with other such tiles. The whole warp must reach each call.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from ggjit.lang.builder import current
from ggjit.lang.ir import F32, I32, U32, Capabilities, Op, Type
from ggjit.lang.matrices import WARP, Element, load_tiles, multiply_tiles, tile_place
from ggjit.lang.memory import Buffer
from ggjit.lang.values import Index, Value, const, fma, index, pack

STEP = 32  # bytes of each line that one product takes
PADDING = 16  # bytes after a line, which put eight lines in different banks
# A sum of codes that starts from these bits is the f32 BIAS + sum, so it needs no conversion.
BIAS_BITS, BIAS = 0x4B400000, 1.5 * 2**23

Operand = Sequence[Value]


@dataclass(frozen=True)
class Lines:
    """A matrix in shared memory. Each line has `nbytes` of elements, and up to four f32 factors."""

    shared: Buffer
    start: int
    count: int
    nbytes: int

    @property
    def pitch(self) -> int:
        return self.nbytes + PADDING

    def at(self, line: Index, byte: Index = 0) -> Value:
        return index(line) * self.pitch + byte + self.start


class Tiles(ABC):
    """Products of `rows` lines of one matrix with `columns` lines of another."""

    element: Element
    rows: int
    columns: int

    @abstractmethod
    def line_bytes(self, nbytes: int, factors: int) -> int:
        """The shared memory that each line of a `Lines` takes."""

    @abstractmethod
    def stage(
        self, lines: Lines, line: Value, words: Sequence[Value], factors: Sequence[Value], parts: int = 1
    ) -> None:
        """Writes a line's factors and, if given, its STEP bytes, which `scaled_dots` will take in so many `parts`."""

    @abstractmethod
    def zeros(self) -> Value: ...

    @abstractmethod
    def left(self, lines: Lines, first: Value, byte: Index = 0, parts: int = 1) -> Operand:
        """STEP bytes of `rows` lines."""

    @abstractmethod
    def rights(self, lines: Lines, first: Value, count: int, byte: Index = 0) -> list[Operand]:
        """STEP bytes of `count` lines, a multiple of 16: an operand for each `columns` of them."""

    @abstractmethod
    def factors(self, lines: Lines, first: Value, count: int, of_rows: bool) -> list[Value]:
        """The first `count` factors, each as a tile of sums in which every row, or every column, has its line's."""

    @abstractmethod
    def multiply(self, a: Operand, b: Operand, sums: Value) -> Value:
        """Adds the product of floats. A device may round its sums towards zero."""

    @abstractmethod
    def scaled_dots(self, a: Operand, b: Operand, part: int, parts: int, scale: Value) -> Value:
        """The exact product of one part of the int8s, times `scale`, whose last two bits must be zero."""

    @abstractmethod
    def store(self, shared: Buffer, start: Value, pitch: int, sums: Value) -> None:
        """Writes each column as adjacent f32s."""


@dataclass(frozen=True)
class WarpTiles(Tiles):
    """CUDA's, whose layout is known (see matrices.py). A line's factors fill its padding, so they are one load."""

    element: Element
    rows: int = 16
    columns: int = 8

    def line_bytes(self, nbytes: int, factors: int) -> int:
        return nbytes + PADDING

    def stage(
        self, lines: Lines, line: Value, words: Sequence[Value], factors: Sequence[Value], parts: int = 1
    ) -> None:
        padding = [const(0, U32)] * (PADDING // 4 - len(factors)) if words else []
        content = [*words, *(each.bitcast(U32) for each in factors), *padding]
        lines.shared.store(lines.at(line, 0 if words else lines.nbytes), pack(content))

    def zeros(self) -> Value:
        return const(0.0, F32.vector(4))

    def left(self, lines: Lines, first: Value, byte: Index = 0, parts: int = 1) -> Operand:
        return load_tiles(lines.shared, lambda tile, row: lines.at(tile % 2 * 8 + row + first, tile // 2 * 16 + byte))

    def rights(self, lines: Lines, first: Value, count: int, byte: Index = 0) -> list[Operand]:
        def sixteen(top: Value) -> list[Value]:
            return load_tiles(lines.shared, lambda tile, row: lines.at(tile // 2 * 8 + row + top, tile % 2 * 16 + byte))

        words = [word for more in range(0, count, 16) for word in sixteen(first + more)]
        return [words[at : at + 2] for at in range(0, len(words), 2)]

    def factors(self, lines: Lines, first: Value, count: int, of_rows: bool) -> list[Value]:
        row, column = tile_place()
        mine = (row + first, row + first + 8) if of_rows else (column * 2 + first, column * 2 + first + 1)
        loaded = [lines.shared.load(F32.vector(count), lines.at(line, lines.nbytes)) for line in mine]
        return [pack([loaded[i // 2 if of_rows else i % 2][n] for i in range(4)]) for n in range(count)]

    def multiply(self, a: Operand, b: Operand, sums: Value) -> Value:
        return multiply_tiles(self.element, a, b, sums)

    def scaled_dots(self, a: Operand, b: Operand, part: int, parts: int, scale: Value) -> Value:
        tiles, bias = 2 // parts, const(BIAS_BITS, I32.vector(4))
        return fma(self.multiply(a[2 * part :][: 2 * tiles], b[part:][:tiles], bias).bitcast(F32), scale, scale * -BIAS)

    def store(self, shared: Buffer, start: Value, pitch: int, sums: Value) -> None:
        row, column = tile_place()
        for i in range(4):
            shared.store(column * (2 * pitch) + row * 4 + start + (i % 2 * pitch + i // 2 * 32), sums[i])


@dataclass(frozen=True)
class OpaqueTiles(Tiles):
    """Vulkan's cooperative matrices. The factors follow the lines, side by side, and a pitch of 0 spreads them."""

    element: Element
    rows: int
    columns: int
    depth: int

    @property
    def _bytes(self) -> int:
        """Of a line, in one tile."""
        return self.depth * (1 if self.element == "i8" else 2)

    def _has_gap(self, parts: int) -> bool:
        """Where a tile is deeper than a part, zeros lie between the two parts, and each one's tile takes those too."""
        return self._bytes * parts > STEP

    def _sums(self, scalar: Type) -> Type:
        return Type(scalar.kind, 32, tile=("c", self.rows, self.columns))

    def load(self, shared: Buffer, use: str, start: Value, pitch: int, by_columns: bool = False) -> Value:
        """A tile for the left ("a") or the right ("b") of a product, or one of f32 sums ("c")."""
        shape = (self.rows, self.depth) if use == "a" else (self.depth, self.columns)
        type = Type("int", 8, tile=(use, *shape)) if self.element == "i8" else Type("float", 16, tile=(use, *shape))
        args = start.node, const(pitch, U32).node, const(by_columns, U32).node
        return Value(current().emit(Op.TILES, self._sums(F32) if use == "c" else type, args, shared.access(start, 4)))

    def line_bytes(self, nbytes: int, factors: int) -> int:
        return nbytes + PADDING + 4 * factors

    def stage(
        self, lines: Lines, line: Value, words: Sequence[Value], factors: Sequence[Value], parts: int = 1
    ) -> None:
        if words:
            gap = [const(0, U32)] * (4 * self._has_gap(parts))
            lines.shared.store(lines.at(line), pack([*words[:4], *gap, *words[4:]]))
        for n, factor in enumerate(factors):
            lines.shared.store(lines.at(lines.count, (line + n * lines.count) * 4), factor)

    def zeros(self) -> Value:
        return const(0.0, self._sums(F32))

    def left(self, lines: Lines, first: Value, byte: Index = 0, parts: int = 1) -> Operand:
        starts = range(0, STEP, STEP // parts if self._has_gap(parts) else self._bytes)
        return [self.load(lines.shared, "a", lines.at(first, byte + at), lines.pitch) for at in starts]

    def rights(self, lines: Lines, first: Value, count: int, byte: Index = 0) -> list[Operand]:
        starts, tops = range(0, STEP, self._bytes), [first + more for more in range(0, count, self.columns)]
        return [
            [self.load(lines.shared, "b", lines.at(top, byte + at), lines.pitch, True) for at in starts] for top in tops
        ]

    def factors(self, lines: Lines, first: Value, count: int, of_rows: bool) -> list[Value]:
        starts = [lines.at(lines.count, (first + n * lines.count) * 4) for n in range(count)]
        return [self.load(lines.shared, "c", start, 0, by_columns=of_rows) for start in starts]

    def multiply(self, a: Operand, b: Operand, sums: Value) -> Value:
        for left, right in zip(a, b, strict=True):
            sums = Value(current().emit(Op.MATRIX, sums.type, (left.node, right.node, sums.node), self.element))
        return sums

    def scaled_dots(self, a: Operand, b: Operand, part: int, parts: int, scale: Value) -> Value:
        mine = slice(part * len(a) // parts, (part + 1) * len(a) // parts)
        dots = self.multiply(a[mine], b if self._has_gap(parts) else b[mine], const(0, self._sums(I32)))
        return dots.cast(scale.type) * scale

    def store(self, shared: Buffer, start: Value, pitch: int, sums: Value, by_columns: bool = True) -> None:
        args = start.node, sums.node, const(pitch, U32).node, const(by_columns, U32).node
        current().emit(Op.STORE, None, args, shared.access(start, 4))


def tiles_of(caps: Capabilities, element: Element) -> Tiles | None:
    """The device's tiles for that type, if it has any. A warp is its subgroup."""
    if Op.MATRIX not in caps.features or Op.EXCHANGE not in caps.features:
        return None
    if not caps.tiles:
        return WarpTiles(element) if caps.subgroup == WARP else None
    return next((OpaqueTiles(element, *shape) for name, *shape in caps.tiles if name == element), None)
