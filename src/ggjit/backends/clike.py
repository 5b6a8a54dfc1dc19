"""The renderer that the GPU languages share. A subclass supplies only its language's syntax.

Vectors become one variable for each lane. Memory is reached through loads and stores of 1, 2, 4 and 16 aligned bytes,
as unsigned words, so a language needs nothing else for any type at any alignment.

A kernel reads its arguments from a table of words: the count of tasks, where each buffer starts, then the scalars.
"""

from __future__ import annotations

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import ClassVar

import numpy as np

from ggjit.lang import BOOL, F32, I32, U32, U64, Kernel, Type
from ggjit.lang.ir import Access, Memory, Node, Op

OPERATORS = {
    Op.ADD: "+", Op.SUB: "-", Op.MUL: "*", Op.DIV: "/", Op.MOD: "%", Op.AND: "&", Op.OR: "|", Op.XOR: "^",
    Op.SHL: "<<", Op.SHR: ">>", Op.LT: "<", Op.LE: "<=", Op.EQ: "==",
}  # fmt: skip
LOGICAL = {Op.AND: "&&", Op.OR: "||", Op.XOR: "!=", Op.EQ: "=="}
# What CUDA C and OpenCL C spell alike. Each defines the two conversions in its prelude.
C_CALLS = {"word": "words[{}]", "sqrt": "sqrt({})", "abs": "fabs({})", "rint": "rint({})"}
C_CALLS |= {Op.FROM_HALF: "from_half({})", Op.TO_HALF: "to_half({})"}
# Done on unsigned values: signed overflow is undefined in C, and unsigned division is the faster.
UNSIGNED = (Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.MOD, Op.SHL)


def memory_name(memory: Memory) -> str:
    return f"{memory.space}{memory.index}"


def is_wide(access: Access, type: Type) -> bool:
    """Whether adjacent lanes can be read 16 bytes at a time."""
    whole = access.width <= 4 and type.lanes * access.width % 16 == 0
    return access.memory.space != "private" and access.align >= 16 and whole


class Renderer(ABC):
    TYPES: ClassVar[dict[Type, str]]
    CALLS: ClassVar[dict[str, str]]  # a format string for each function, intrinsic and built-in value
    LONG_SUFFIX: ClassVar[str] = "l"
    WIDE_STORE: ClassVar[str] = ""  # makes a vector of four words, if `write` takes one

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.lines: list[str] = []
        self._names: dict[Node, list[str]] = {}
        self._numbers = itertools.count()
        self._depth = 1

    # Syntax that differs between languages. The defaults are C's.

    @abstractmethod
    def source(self) -> str: ...

    @abstractmethod
    def bitcast(self, value: str, source: Type, type: Type) -> str: ...

    @abstractmethod
    def read(self, memory: Memory, offset: str, width: int) -> str:
        """A u32 of 1, 2 or 4 bytes, or the four-word vector for 16."""

    @abstractmethod
    def write(self, memory: Memory, offset: str, word: str, width: int) -> str: ...

    def has_wide_stores(self, memory: Memory) -> bool:
        return bool(self.WIDE_STORE)

    def declaration(self, name: str, type: str, mutable: bool) -> str:
        return f"{'' if mutable else 'const '}{type} {name}"

    def cast(self, value: str, source: Type, type: Type) -> str:
        return f"({self.TYPES[type]})({value})"

    def select(self, condition: str, a: str, b: str) -> str:
        return f"{condition} ? {a} : {b}"

    def shift_amount(self, value: str, type: Type) -> str:
        return value

    def join(self, low: str, high: str) -> str:
        return f"{self.cast(high, U32, U64)} << 32 | {low}"

    def split(self, bits: str) -> list[str]:
        return [self.cast(bits, U64, U32), self.cast(f"{bits} >> 32", U64, U32)]

    def literal(self, number: float, type: Type) -> str:
        if type == BOOL:
            return "true" if number else "false"
        if type.kind == "float":
            with np.errstate(over="ignore"):
                exact = np.array(number, f"f{type.bits // 8}")
            if not math.isfinite(exact):
                bits = Type("uint", type.bits)
                pattern = self.literal(int(exact.view(f"u{type.bits // 8}")), bits)
                return self.bitcast(self.let(bits, pattern), bits, type)
            return f"({float(exact)!r}{'f' * (type == F32)})"
        suffix = "u" * (type.kind == "uint") + self.LONG_SUFFIX * (type.bits == 64)
        lowest = number == -(1 << type.bits - 1)  # its digits alone would overflow
        return f"({number + 1}{suffix} - 1)" if lowest else f"({number}{suffix})" if number < 0 else f"{number}{suffix}"

    # The traversal of the IR, which all languages share.

    def line(self, text: str) -> None:
        self.lines.append("  " * self._depth + text)

    def let(self, type: Type, value: str, mutable: bool = False) -> str:
        name = f"v{next(self._numbers)}"
        self.line(f"{self.declaration(name, self.TYPES[type], mutable)} = {value};")
        return name

    @contextmanager
    def braces(self, head: str) -> Iterator[None]:
        self.line(head + " {")
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}")

    def constness(self, argument: int) -> str:
        """C's qualifier for a pointer to a buffer."""
        return "" if self.kernel.memories.get(Memory("argument", argument)) else "const "

    def arrays(self, space: str) -> list[tuple[str, int]]:
        """The name and the count of words of each array that the kernel declares."""
        return [(memory_name(each), each.nbytes // 4) for each in self.kernel.memories if each.space == space]

    def tables(self, declaration: str) -> list[str]:
        """Each constant table, declared by a format of its name, its count of words and those words."""
        return [
            declaration.format(memory_name(each), each.nbytes // 4, ", ".join(f"{word}u" for word in each.words))
            for each in self.kernel.memories
            if each.space == "constant"
        ]

    def body(self) -> str:
        self.block(self.kernel.body)
        return "\n".join(self.lines)

    def lanes(self, node: Node) -> list[str]:
        assert node.type is not None
        if node.op is Op.CONST:
            return [self.literal(number, node.type.scalar) for number in node.attr]
        return self._names[node]

    def block(self, nodes: list[Node]) -> None:
        for node in nodes:
            args = [self.lanes(arg) for arg in node.args]
            if node.op is Op.LOOP:
                (start,), (stop,), (step,) = args
                (name,) = self._names[node] = [f"v{next(self._numbers)}"]
                first = self.declaration(name, self.TYPES[self.kernel.index], mutable=True)
                with self.braces(f"for ({first} = {start}; {name} < {stop}; {name} += {step})"):
                    self.block(node.blocks[0])
            elif node.op is Op.IF:
                for head, inner in zip((f"if ({args[0][0]})", "else"), node.blocks, strict=False):
                    with self.braces(head):
                        self.block(inner)
            elif node.op is Op.SET:
                for variable, value in zip(*args, strict=True):
                    self.line(f"{variable} = {value};")
            elif node.op is Op.BARRIER:
                self.line(self.CALLS[node.op] + ";")
            elif node.op is Op.STORE:
                self.store(node, *args)
            else:
                self._names[node] = self.values(node, args)

    def values(self, node: Node, args: list[list[str]]) -> list[str]:
        assert node.type is not None
        type, lanes = node.type.scalar, node.type.lanes
        match node.op:
            case Op.PACK:
                return [each for (each,) in args] * (lanes // len(args))
            case Op.SHUFFLE:
                return [args[0][lane] for lane in node.attr]
            case Op.ANY:
                return [self.let(BOOL, " || ".join(args[0]))]
            case Op.LOAD:
                return self.load(node.attr, node.type, args[0])
            case Op.VAR:
                return [self.let(type, first, mutable=True) for first in args[0]]
        return [self.let(type, self.expression(node, type, [arg[lane] for arg in args])) for lane in range(lanes)]

    def expression(self, node: Node, type: Type, args: list[str]) -> str:
        source = node.args[-1].type.scalar if node.args and node.args[-1].type else type
        match node.op:
            case Op.PARAM:
                word = self.CALLS["word"].format(1 + self.kernel.buffer_count + node.attr)
                return self.bitcast(self.cast(word, I32, I32), I32, F32) if type == F32 else self.cast(word, I32, type)
            case Op.TASK | Op.THREAD:
                return self.cast(self.CALLS[node.op], U32, type)
            case Op.GET:
                return args[0]
            case Op.SELECT:
                return self.select(*args)
            case Op.CAST:
                return self.cast(args[0], source, type)
            case Op.BITCAST:
                return self.bitcast(args[0], source, type)
            case Op.MATH:
                return self.CALLS[node.attr].format(*args)
            case Op.DOT:
                total, count = "0", len(args) // 2
                for pair in zip(args[:count], args[count:], strict=True):
                    total = self.CALLS[node.op].format(*pair, total)
                return total
            case Op.EXCHANGE:
                return self.CALLS[node.op].format(args[0], node.attr)
            case Op.FMA | Op.FROM_HALF | Op.TO_HALF:
                return self.CALLS[node.op].format(*args)
        return self.binary(node.op, source, *args)

    def binary(self, op: Op, type: Type, a: str, b: str) -> str:
        if type == BOOL:
            return f"{a} {LOGICAL[op]} {b}"
        if type.kind == "int" and op in UNSIGNED:
            bits = Type("uint", type.bits)
            result = self.binary(op, bits, self.bitcast(a, type, bits), self.bitcast(b, type, bits))
            return self.bitcast(result, bits, type)
        return f"{a} {OPERATORS[op]} {self.shift_amount(b, type) if op in (Op.SHL, Op.SHR) else b}"

    def load(self, access: Access, type: Type, offsets: list[str]) -> list[str]:
        nbytes, bits = access.width * type.lanes, 8 * access.width
        if len(offsets) == 1 and is_wide(access, type):
            reads = (self.read(access.memory, plus(offsets[0], at), 16) for at in range(0, nbytes, 16))
            vectors = [self.let(U32.vector(4), each) for each in reads]
            words = [f"{each}.{part}" for each in vectors for part in "xyzw"]
        elif len(offsets) == 1 and access.width < 4 <= access.align and nbytes % 4 == 0:
            words = [self.let(U32, self.read(access.memory, plus(offsets[0], at), 4)) for at in range(0, nbytes, 4)]
        else:
            places = offsets if len(offsets) > 1 else [plus(offsets[0], at) for at in range(0, nbytes, access.width)]
            return [self.let(type.scalar, self.element(access, type.scalar, place)) for place in places]
        fields = (self.field(word, first, bits, type.scalar) for word in words for first in range(0, 32, bits))
        return [self.let(type.scalar, each) for each in fields]

    def field(self, word: str, first: int, bits: int, type: Type) -> str:
        """Extracts `bits` bits of a word from bit `first` up, sign-extended if `type` is signed."""
        if bits == 32:
            return self.bitcast(word, U32, type)
        return f"{self.bitcast(f'({word} << {32 - bits - first}u)', U32, type)} >> {32 - bits}u"

    def element(self, access: Access, type: Type, offset: str) -> str:
        piece = min(access.width, access.align, 4)

        def word(first: int) -> str:
            reads = [
                self.read(access.memory, plus(offset, first + at), piece)
                for at in range(0, min(access.width, 4), piece)
            ]
            return " | ".join([reads[0], *(f"({each} << {8 * piece * n}u)" for n, each in enumerate(reads[1:], 1))])

        if access.width == 8:
            return self.bitcast(self.let(U64, self.join(f"({word(0)})", f"({word(4)})")), U64, type)
        spare = 32 - 8 * access.width
        if type == I32 and spare:
            return f"{self.bitcast(f'({word(0)}) << {spare}u', U32, I32)} >> {spare}u"
        return self.bitcast(word(0), U32, type)

    def store(self, node: Node, offsets: list[str], values: list[str]) -> None:
        access, type = node.attr, node.args[1].type
        assert type is not None
        bits = Type("uint", type.bits)
        words = [self.bitcast(value, type.scalar, bits) for value in values]
        width, together = access.width, 4 // access.width
        # Narrow values are packed into whole words where possible, since those need no atomics.
        if len(offsets) == 1 and width < 4 <= access.align and len(words) % together == 0:
            fields = [
                f"(({each} & {(1 << 8 * width) - 1}u) << {8 * width * (n % together)}u)" for n, each in enumerate(words)
            ]
            words, width = [" | ".join(fields[n : n + together]) for n in range(0, len(fields), together)], 4
        wide = len(offsets) == 1 and is_wide(replace(access, width=width), U32.vector(len(words)))
        if wide and self.has_wide_stores(access.memory):
            for first in range(0, len(words), 4):
                vector = self.WIDE_STORE.format(", ".join(words[first : first + 4]))
                self.line(self.write(access.memory, plus(offsets[0], 4 * first), vector, 16) + ";")
            return
        piece = min(width, access.align, 4)
        for lane, value in enumerate(words):
            offset = offsets[lane] if len(offsets) > 1 else plus(offsets[0], lane * width)
            halves = self.split(self.let(U64, value)) if width == 8 else [value]
            for at in range(0, width, piece):
                word = f"({halves[at // 4]}) >> {8 * (at % 4)}u" if at % 4 else halves[at // 4]
                self.line(self.write(access.memory, plus(offset, at), word, piece) + ";")


def plus(offset: str, more: int) -> str:
    return f"{offset} + {more}" if more else offset
