"""Renders a kernel as WGSL.

Buffers are of 32-bit words. A narrower load takes its bits out of a word, and a narrower store changes them atomically
since its neighbours belong to other threads. A 64-bit type that the device lacks can be moved but not computed with.
A buffer that is too large for one binding comes in segments, and a function for each buffer picks the segment.
"""

import math
from typing import ClassVar

import numpy as np

from ggjit.backends import clike
from ggjit.errors import UnsupportedError
from ggjit.lang import BOOL, F32, F64, I32, I64, U32, U64, Kernel, Type
from ggjit.lang.ir import Memory, Node, Op, walk

# For each of `bound_memories`, which of its buffer's segments are bound; None for a buffer that is in one piece.
# A store to a segment that is not bound is dropped.
Segments = tuple[range | None, ...]

PAIR = "vec2<u32>"
# An index that does not fit becomes one that is out of every range.
SATURATE = """fn saturate_i64(pair: vec2<u32>) -> i32 {
  let low = bitcast<i32>(pair.x);
  return select(select(2147483647, -2147483647, pair.y >= 0x80000000u), low, pair.y == bitcast<u32>(low >> 31u));
}"""
# Mesa rounds an f64 by adding and subtracting 2^52, and then optimizes the two away.
ROUND = """fn round_f64(x: f64) -> f64 {
  let low = floor(abs(x));
  let up = abs(x) - low > 0.5lf || (abs(x) - low == 0.5lf && low != 2.0lf * floor(low * 0.5lf));
  return bitcast<f64>(bitcast<u64>(select(low, low + 1.0lf, up)) | ((bitcast<u64>(x) >> 63u) << 63u));
}"""


def binding_count(bound: range | None) -> int:
    return 1 if bound is None else len(bound)


def table_words(kernel: Kernel) -> int:
    """The length of the argument table as the shader declares it: uniform arrays come in vectors of four."""
    used = 1 + kernel.buffer_count + max(kernel.params, default=-1) + 1
    return used + -used % 4


def bound_memories(kernel: Kernel) -> list[Memory]:
    """The storage buffers, in the order of their bindings, which follow the argument table's."""
    return [memory for memory in kernel.memories if memory.space in ("argument", "status")]


def constant_memories(kernel: Kernel) -> list[Memory]:
    """These are bound last, as uniform buffers: a shader's own arrays are copied for each thread that indexes them."""
    return [memory for memory in kernel.memories if memory.space == "constant"]


def _is_wide_store(node: Node) -> bool:
    offset, value = (arg.type for arg in node.args)
    return bool(offset and value and offset.lanes == 1 and clike.is_wide(node.attr, value))


class Renderer(clike.Renderer):
    WIDE_STORE = "vec4<u32>({})"
    CALLS: ClassVar = {
        "word": "table[{0} / 4][{0} % 4]",
        "sqrt": "sqrt({})",
        "abs": "abs({})",
        "rint": "round({})",
        Op.TASK: "task",
        Op.THREAD: "thread",
        Op.BARRIER: "workgroupBarrier()",
        Op.FMA: "fma({}, {}, {})",
        Op.DOT: "dot4I8Packed({}, {}) + {}",
        Op.EXCHANGE: "subgroupShuffleXor({}, {}u)",
        Op.FROM_HALF: "unpack2x16float({}).x",
    }

    def __init__(self, kernel: Kernel, segments: Segments, segment_bytes: int) -> None:
        super().__init__(kernel)
        # An f64 is loaded and stored as a u64, so "f64" counts only beside "i64".
        native = (I64, U64, *(F64,) * ("f64" in kernel.features)) if "i64" in kernel.features else ()
        self.moved_only = {I64, U64, F64}.difference(native)
        types = {each: str(each) for each in (BOOL, I32, U32, F32, *native)} | {U32.vector(4): "vec4<u32>"}
        self.TYPES = types | dict.fromkeys(self.moved_only, "u64" if native else PAIR)  # type: ignore[misc]
        self.segments, self.segment_bytes = dict(zip(bound_memories(kernel), segments, strict=True)), segment_bytes
        self.atomic = {memory for memory in self.segments if memory.space == "status"}  # many threads may report
        loads = (node for node in walk(kernel.body) if node.op is Op.LOAD)
        self.wide = {node.attr.memory for node in loads if node.type and clike.is_wide(node.attr, node.type)}
        stores = (node for node in walk(kernel.body) if node.op is Op.STORE)
        self.by_word = {node.attr.memory for node in stores if not _is_wide_store(node)}

    def has_wide_stores(self, memory: Memory) -> bool:
        """Only if all of its stores are: writing one lane of a vector may race with the writes to the others."""
        return memory.space == "shared" and memory not in self.by_word

    def source(self) -> str:
        kernel = self.kernel
        for name, words in self.arrays("private"):
            self.line(f"var {name}: array<u32, {words}>;")
        body = self.body()
        lines = [text for name, text in (("saturate_i64", SATURATE), ("round_f64", ROUND)) if name in body]
        for memory in (each for each in kernel.memories if each.space == "shared"):
            element, size = ("vec4<u32>", 16) if self.has_wide_stores(memory) else ("u32", 4)
            lines.append(f"var<workgroup> {clike.memory_name(memory)}: array<{element}, {-(-memory.nbytes // size)}>;")
        lines.append(f"@group(0) @binding(0) var<uniform> table: array<vec4<i32>, {table_words(kernel) // 4}>;")
        binding = 1
        for memory, bound in self.segments.items():
            lines += self.accessors(memory, range(binding, binding + binding_count(bound)), bound)
            binding += binding_count(bound)
        for n, memory in enumerate(constant_memories(kernel), binding):
            name, vectors = clike.memory_name(memory), -(-memory.nbytes // 16)
            lines.append(f"@group(0) @binding({n}) var<uniform> {name}: array<vec4<u32>, {vectors}>;")
        return "\n".join(
            [
                *lines,
                f"@compute @workgroup_size({kernel.workgroup})",
                "fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(num_workgroups) groups: vec3<u32>,",
                "        @builtin(local_invocation_index) thread: u32) {",
                "  let task = group.x + groups.x * (group.y + groups.y * group.z);",
                "  if (task >= u32(table[0].x)) { return; }",
                body,
                "}\n",
            ]
        )

    def accessors(self, memory: Memory, bindings: range, bound: range | None) -> list[str]:
        name, written = clike.memory_name(memory), self.kernel.memories[memory]
        atomic, wide = memory in self.atomic, memory in self.wide and not written
        element = "atomic<u32>" if atomic else "vec4<u32>" if wide else "u32"
        lines = [
            f"@group(0) @binding({n}) var<storage, {'read_write' if written else 'read'}> segment{n}: array<{element}>;"
            for n in bindings
        ]
        start = f" + u32({self.CALLS['word'].format(1 + memory.index)})" if memory.space == "argument" else ""
        within = "at" if bound is None else f"(at % {self.segment_bytes}u)"

        def function(head: str, action: str) -> None:
            actions = [action.replace("SLOT", f"segment{n}[{within} / {16 if wide else 4}u]") for n in bindings]
            if bound is not None:
                cases = [f"case {n}u: {{ {each} }}" for n, each in zip(bound, actions, strict=True)]
                default = f"default: {{ {actions[0] if '->' in head else ''} }}"
                actions = [f"switch (at / {self.segment_bytes}u) {{", *cases, default, "}"]
            lines.append("\n  ".join([f"fn {head} {{", f"let at = u32(offset){start};", *actions]) + "\n}")

        word = "atomicLoad(&SLOT)" if atomic else "SLOT[at / 4u % 4u]" if wide else "SLOT"
        function(f"read_{name}(offset: i32) -> u32", f"return {word};")
        if wide:
            function(f"read_wide_{name}(offset: i32) -> vec4<u32>", "return SLOT;")
        if written:
            function(f"write_{name}(offset: i32, word: u32)", "atomicStore(&SLOT, word);" if atomic else "SLOT = word;")
        if atomic:
            change = (
                "let shift = at % 4u * 8u; atomicAnd(&SLOT, ~(mask << shift)); atomicOr(&SLOT, (word & mask) << shift);"
            )
            function(f"write_part_{name}(offset: i32, word: u32, mask: u32)", change)
        return lines

    def read(self, memory: Memory, offset: str, width: int) -> str:
        name = clike.memory_name(memory)
        if memory.space == "constant" or self.has_wide_stores(memory):
            return f"{name}[({offset}) >> 4u]" + f"[(({offset}) >> 2u) & 3]" * (width < 16)
        if width == 16 and self.kernel.memories[memory]:
            return f"vec4({', '.join(self.read(memory, clike.plus(offset, at), 4) for at in range(0, 16, 4))})"
        if memory.nbytes:
            return f"{name}[({offset}) >> 2u]"
        if width >= 4:
            return f"read_{'wide_' * (width == 16)}{name}({offset})"
        return f"extractBits(read_{name}({offset}), u32({offset}) % 4u * 8u, {8 * width}u)"

    def write(self, memory: Memory, offset: str, word: str, width: int) -> str:
        name = clike.memory_name(memory)
        if memory.nbytes:
            return f"{name}[({offset}) >> {4 if width == 16 else 2}u] = {word}"
        if width == 4:
            return f"write_{name}({offset}, {word})"
        self.atomic.add(memory)
        return f"write_part_{name}({offset}, {word}, {(1 << 8 * width) - 1}u)"

    def declaration(self, name: str, type: str, mutable: bool) -> str:
        return f"{'var' if mutable else 'let'} {name}: {type}"

    def literal(self, number: float, type: Type) -> str:
        if type.bits < 64:
            return f"i32({number})" if type == I32 else super().literal(number, type)
        if type == F64 and type not in self.moved_only and math.isfinite(number):
            return f"({float(number)!r}lf)"
        bits = (int(np.float64(number).view(np.uint64)) if type == F64 else int(number)) % (1 << 64)
        if self.TYPES[type] == PAIR:
            return f"vec2({bits & 0xFFFFFFFF}u, {bits >> 32}u)"
        return self.bitcast(f"{bits}lu", U64, type)

    def cast(self, value: str, source: Type, type: Type) -> str:
        if (source, type) == (I64, I32) and I64 in self.moved_only:
            return f"saturate_i64({value})"
        if self.moved_only & {source, type}:
            raise self.no_64_bits()
        return f"{self.TYPES[type]}({value})"

    def bitcast(self, value: str, source: Type, type: Type) -> str:
        return value if self.TYPES[source] == self.TYPES[type] else f"bitcast<{self.TYPES[type]}>({value})"

    def binary(self, op: Op, type: Type, a: str, b: str) -> str:
        if type in self.moved_only:
            raise self.no_64_bits()
        if type.kind == "int" and op in (Op.ADD, Op.SUB, Op.MUL):  # these wrap in WGSL
            return f"{a} {clike.OPERATORS[op]} {b}"
        return super().binary(op, type, a, b)

    def expression(self, node: Node, type: Type, args: list[str]) -> str:
        if node.op in (Op.FMA, Op.MATH) and type in self.moved_only:
            raise self.no_64_bits()
        if node.op is Op.MATH and (node.attr, type) == ("rint", F64):
            return f"round_f64({args[0]})"
        return super().expression(node, type, args)

    def select(self, condition: str, a: str, b: str) -> str:
        return f"select({b}, {a}, {condition})"

    def shift_amount(self, value: str, type: Type) -> str:
        return f"u32({value})" if type.bits == 64 else self.bitcast(value, type, U32)

    def join(self, low: str, high: str) -> str:
        return f"vec2({low}, {high})" if U64 in self.moved_only else f"(u64({high}) << 32u) | u64({low})"

    def split(self, bits: str) -> list[str]:
        return [f"{bits}.x", f"{bits}.y"] if U64 in self.moved_only else [f"u32({bits})", f"u32({bits} >> 32u)"]

    def no_64_bits(self) -> UnsupportedError:
        return UnsupportedError(
            f"this GPU can move these 64-bit numbers but not compute with them, as {self.kernel.name} would"
        )
