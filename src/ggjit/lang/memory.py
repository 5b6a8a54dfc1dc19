"""Loads and stores. Memory is untyped and addressed in bytes."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from typing import Literal

from ggjit.lang.builder import current
from ggjit.lang.ir import I32, U32, Access, Memory, Op, Type
from ggjit.lang.values import Index, Value, const, index, saturate, shuffle, splat

ALIGNMENT = 16  # of every buffer's first byte, as far as a kernel may assume
STATUS_BYTES = 16


@dataclass(frozen=True)
class Buffer:
    memory: Memory
    constant: bool = False  # nothing writes it while the kernel runs, so equal loads are one load
    volatile: bool = False  # a CPU makes each load where it stands, and so holds no word in a register for later

    def load(self, type: Type, offset: Index, width: int | None = None) -> Value:
        """Reads `type.lanes` adjacent numbers, or one for each lane of a vector of offsets.

        `width` is the bytes that each takes in memory: narrower integers are widened, with their sign if they have one.
        """
        offset, width = index(offset), width or type.bits // 8
        if offset.spread:
            base, steps = offset.spread
            first = min(steps)
            picks = [(step - first) // width for step in steps]
            # The first and last elements of this range are both wanted, so one load of all of it is in bounds.
            if all((step - first) % width == 0 for step in steps) and max(picks) < 2 * len(picks):
                return shuffle(self.load(type.vector(max(picks) + 1), base + first, width), picks)
        type = type.vector(max(type.lanes, offset.lanes))
        emit = current().pure if self.constant and not self.volatile else current().emit
        return Value(emit(Op.LOAD, type, (offset.node,), self.access(offset, width)))

    def store(self, offset: Index, value: Value, width: int | None = None) -> None:
        """Writes adjacent numbers, or one at each lane of a vector of offsets. Integers are cut to `width` bytes."""
        offset, width = index(offset), width or value.type.bits // 8
        value = splat(value, max(value.lanes, offset.lanes))
        if offset.spread:
            base, steps = offset.spread
            if steps == tuple(range(steps[0], steps[0] + width * len(steps), width)):
                offset = base + steps[0]
        current().emit(Op.STORE, None, (offset.node, value.node), self.access(offset, width))

    def prefetch(self, offset: Index) -> None:
        """Hints that a cache line will be read soon. The offset may lie outside the buffer."""
        if Op.PREFETCH in current().caps.features:
            current().emit(Op.PREFETCH, None, (index(offset).node,), Access(self.memory, 1, 1))

    def access(self, offset: Value, width: int) -> Access:
        bits = offset.multiple | ALIGNMENT
        return Access(self.memory, width, bits & -bits, self.volatile)


@dataclass(frozen=True)
class Array:
    """Numbers of one type in memory that the kernel declared."""

    buffer: Buffer
    type: Type

    def __getitem__(self, at: Index) -> Value:
        return self.buffer.load(self.type, index(at) * (self.type.bits // 8))

    def __setitem__(self, at: Index, value: Value) -> None:
        self.buffer.store(index(at) * (self.type.bits // 8), value)


def argument(position: int, constant: bool = True) -> Buffer:
    return Buffer(Memory("argument", position), constant)


def array(type: Type, count: int, space: Literal["private", "shared"] = "private") -> Array:
    """Declares an array, with undefined content, for each thread or for each workgroup."""
    arrays = current().arrays
    arrays.append(Memory(space, len(arrays), count * type.bits // 8))
    return Array(Buffer(arrays[-1]), type)


def table(content: bytes) -> Array:
    """Read-only u32s that are compiled into the kernel."""
    identity = int.from_bytes(hashlib.sha256(content).digest()[:8])
    return Array(Buffer(Memory("constant", identity, len(content), content), constant=True), U32)


def report_overflow() -> None:
    """Records that a number does not fit the type it is stored in. The host raises an error when it reads a result."""
    Buffer(Memory("status", 0)).store(0, const(2, I32))


def report_bad_index(value: Value, limit: Value) -> None:
    """Records an index outside `range(limit)`. The host raises an error for it when it reads a result."""
    status = Buffer(Memory("status", 0))
    for slot, number in enumerate((index(1), value, limit)):
        status.store(4 * slot, saturate(number, I32))
