"""Helpers for writing the body of an LLVM function. A "typed" operand is text such as `i32 %v7`."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ggjit.lang import Type


def vector_of(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"<{lanes} x {element}>"


def llvm_type(type: Type) -> str:
    return vector_of({32: "float", 64: "double"}[type.bits] if type.kind == "float" else f"i{type.bits}", type.lanes)


def type_of(typed: str) -> str:
    return typed[: typed.index(">") + 1] if typed.startswith("<") else typed.split()[0]


def lanes_of(typed: str) -> int:
    return int(typed[1:].split()[0]) if typed.startswith("<") else 1


class Function:
    def __init__(self) -> None:
        self.declarations: set[str] = set()
        self.variables: list[str] = []
        self.lines: list[str] = []
        self._numbers = itertools.count()

    def label(self) -> str:
        return f"b{next(self._numbers)}"

    def value(self, instruction: str) -> str:
        name = f"%v{next(self._numbers)}"
        self.lines.append(f"{name} = {instruction}")
        return name

    def variable(self, type: str) -> str:
        name = f"%v{next(self._numbers)}"
        self.variables.append(f"{name} = alloca {type}")
        return name

    def convert(self, how: str, typed: str, type: str) -> str:
        """Returns a typed operand."""
        return f"{type} {self.value(f'{how} {typed} to {type}')}"

    def call(self, result: str, function: str, *typed: str) -> str:
        self.declarations.add(f"declare {result} @{function}({', '.join(map(type_of, typed))})")
        instruction = f"call {result} @{function}({', '.join(typed)})"
        if result != "void":
            return self.value(instruction)
        self.lines.append(instruction)
        return ""

    def pack(self, type: str, typed: Sequence[str]) -> str:
        vector = "poison"
        for lane, each in enumerate(typed):
            vector = self.value(f"insertelement {type} {vector}, {each}, i32 {lane}")
        return vector

    def concatenate(self, element: str, typed: Sequence[str]) -> str:
        """Joins vectors of one type, whose count is a power of two."""
        while len(typed) > 1:
            lanes, pairs = 2 * lanes_of(typed[0]), zip(typed[::2], typed[1::2], strict=True)
            typed = [f"{vector_of(element, lanes)} {self.shuffle(a, range(lanes), b)}" for a, b in pairs]
        return typed[0].split()[-1]

    def shuffle(self, typed: str, lanes: Sequence[int], second: str | None = None) -> str:
        """The lanes of a second typed vector are numbered after those of the first."""
        if len(lanes) == 1:
            return self.value(f"extractelement {typed}, i32 {lanes[0]}")
        mask = ", ".join(f"i32 {lane}" for lane in lanes)
        second = second or f"{type_of(typed)} poison"
        return self.value(f"shufflevector {typed}, {second}, <{len(lanes)} x i32> <{mask}>")

    @contextmanager
    def counting(self, start: str, stop: str, step: str) -> Iterator[str]:
        variable, head, body, after = self.variable("i64"), self.label(), self.label(), self.label()
        self.lines += [f"store i64 {start}, ptr {variable}", f"br label %{head}", f"{head}:"]
        counter = self.value(f"load i64, ptr {variable}")
        more = self.value(f"icmp slt i64 {counter}, {stop}")
        self.lines += [f"br i1 {more}, label %{body}, label %{after}", f"{body}:"]
        yield counter
        following = self.value(f"add nsw i64 {counter}, {step}")
        self.lines += [f"store i64 {following}, ptr {variable}", f"br label %{head}", f"{after}:"]
