"""Renders a kernel as LLVM IR text.

A kernel becomes `void symbol(i64* words, i64 first_task, i64 end_task, i8* scratch)`. The words are the address of the
status record, then of each buffer, then the scalars.
"""

from __future__ import annotations

import struct

import numpy as np

from ggjit.backends.cpu.dot import render_dot, render_dot_pair, render_dot_short, render_halves, render_widen
from ggjit.backends.cpu.lookup import define_table, render_lookup, render_words
from ggjit.backends.cpu.target import Target
from ggjit.backends.cpu.text import Function, llvm_type, vector_of
from ggjit.lang import Kernel, Type
from ggjit.lang.ir import U32, Access, Memory, Node, Op

SCRATCH_BYTES = 1 << 20  # for each thread. Private arrays live there, since a thread's stack may be small.

# For signed, unsigned and float operands.
INSTRUCTIONS = {
    Op.ADD: ("add", "add", "fadd"),
    Op.SUB: ("sub", "sub", "fsub"),
    Op.MUL: ("mul", "mul", "fmul"),
    Op.DIV: ("udiv", "udiv", "fdiv"),
    Op.MOD: ("urem", "urem", ""),
    Op.AND: ("and", "and", ""),
    Op.OR: ("or", "or", ""),
    Op.XOR: ("xor", "xor", ""),
    Op.SHL: ("shl", "shl", ""),
    Op.SHR: ("ashr", "lshr", ""),
    Op.LT: ("icmp slt", "icmp ult", "fcmp olt"),
    Op.LE: ("icmp sle", "icmp ule", "fcmp ole"),
    Op.EQ: ("icmp eq", "icmp eq", "fcmp oeq"),
}
MATH = {"sqrt": "sqrt", "abs": "fabs", "rint": "roundeven"}


def literal(node: Node) -> str:
    assert node.type is not None
    scalar = node.type.scalar
    if scalar.kind == "float":  # LLVM spells every float as the bits of a double
        with np.errstate(over="ignore"):
            numbers = np.array(node.attr, f"f{scalar.bits // 8}").tolist()
        texts = ["0x" + struct.pack(">d", number).hex() for number in numbers]
    else:
        texts = [str(number) for number in node.attr]
    return texts[0] if len(texts) == 1 else "<" + ", ".join(f"{llvm_type(scalar)} {text}" for text in texts) + ">"


class Renderer(Function):
    def __init__(self, kernel: Kernel, target: Target) -> None:
        super().__init__()
        self.kernel, self.target = kernel, target
        self.names: dict[Node, str] = {}
        self.bases: dict[Memory, str] = {}

    def module(self) -> str:
        kernel, count = self.kernel, self.kernel.buffer_count
        used = 0
        for memory in kernel.memories:
            if memory.space in ("argument", "status"):
                self.bases[memory] = f"%buffer{memory.index + 1 if memory.space == 'argument' else 0}"
            elif memory.space == "constant":
                self.bases[memory] = define_table(self, f"@table{memory.index}", memory.words)
            else:
                self.bases[memory] = self.value(f"getelementptr i8, ptr %scratch, i64 {used}")
                used += -(-memory.nbytes // 64) * 64
        if used > SCRATCH_BYTES:
            raise TypeError(f"{kernel.name} declares {used} bytes of arrays, over {SCRATCH_BYTES}")
        for position, type in kernel.params.items():
            address = self.value(f"getelementptr i64, ptr %words, i64 {1 + count + position}")
            word = self.value(f"load i64, ptr {address}")
            bits = word if type.bits == 64 else self.value(f"trunc i64 {word} to i32")
            self.lines.append(f"%param{position} = bitcast i{type.bits} {bits} to {llvm_type(type)}")
        with self.counting("%first", "%end", "1") as self.task:
            self.block(kernel.body)
        # The pointers are parameters of an inner function, because only a parameter can promise not to alias.
        pointers = [f"%buffer{position}" for position in range(1 + count)]
        fixed = "ptr %words, i64 %first, i64 %end, ptr noalias %scratch"
        inner = ", ".join([fixed, *(f"ptr noalias {pointer}" for pointer in pointers)])
        loads = [
            f"%at{position} = getelementptr ptr, ptr %words, i64 {position}\n{pointer} = load ptr, ptr %at{position}"
            for position, pointer in enumerate(pointers)
        ]
        return "\n".join(
            [
                *sorted(self.declarations),
                f"define internal void @body({inner}) alwaysinline nounwind {{",
                *self.variables,
                *self.lines,
                "ret void\n}",
                f'define void @{kernel.symbol}({fixed}) nounwind "min-legal-vector-width"="512" "no-builtins" {{',
                *loads,
                f"call void @body({inner})\nret void\n}}",
            ]
        )

    def name(self, node: Node) -> str:
        return literal(node) if node.op is Op.CONST else self.names[node]

    def typed(self, node: Node) -> str:
        assert node.type is not None
        return f"{llvm_type(node.type)} {self.name(node)}"

    def block(self, nodes: list[Node]) -> None:
        for node in nodes:
            if node.op is Op.LOOP:
                with self.counting(*map(self.name, node.args)) as self.names[node]:
                    self.block(node.blocks[0])
            elif node.op is Op.IF:
                *sides, after = self.label(), self.label(), self.label()
                self.lines.append(f"br {self.typed(node.args[0])}, label %{sides[0]}, label %{sides[1]}")
                for label, inner in zip(sides, (*node.blocks, []), strict=False):
                    self.lines.append(f"{label}:")
                    self.block(inner)
                    self.lines.append(f"br label %{after}")
                self.lines.append(f"{after}:")
            elif node.type is None:
                self.statement(node)
            else:
                self.names[node] = self.expression(node, node.type)

    def statement(self, node: Node) -> None:
        if node.op is Op.SET:
            self.lines.append(f"store {self.typed(node.args[1])}, ptr {self.name(node.args[0])}")
        elif node.op is Op.IN_ORDER:
            register = "w" if self.target.is_arm else "v"
            self.lines.append(f'call void asm sideeffect "", "{register}"({self.typed(node.args[0])})')
        elif node.op is Op.PREFETCH:
            self.call("void", "llvm.prefetch.p0", f"ptr {self.addresses(node)[0]}", "i32 0", "i32 3", "i32 1")
        else:
            self.store(node)

    def expression(self, node: Node, type: Type) -> str:
        result, args, lanes = llvm_type(type), [self.typed(arg) for arg in node.args], type.lanes
        source = node.args[0].type if node.args else None
        match node.op:
            case Op.PARAM:
                return f"%param{node.attr}"
            case Op.TASK:
                return self.task
            case Op.VAR:
                variable = self.variable(result)
                self.lines.append(f"store {args[0]}, ptr {variable}")
                return variable
            case Op.GET:
                return self.value(f"load {result}, ptr {self.name(node.args[0])}")
            case Op.SELECT:
                return self.value(f"select {', '.join(args)}")
            case Op.BITCAST:
                return self.value(f"bitcast {args[0]} to {result}")
            case Op.FMA | Op.MATH:
                function = "fmuladd" if node.op is Op.FMA else MATH[node.attr]
                return self.call(result, f"llvm.{function}.{f'v{lanes}' if lanes > 1 else ''}f{type.bits}", *args)
            case Op.PACK if len(args) == 1:
                return self.shuffle(f"{result} {self.pack(result, args)}", [0] * lanes)
            case Op.PACK if len(args) < lanes:
                return self.concatenate(llvm_type(type.scalar), args)
            case Op.PACK if self.target.is_x86 and lanes >= 8 and all(map(_is_table_word, node.args)):
                return render_words(self, [self.addresses(arg)[0] for arg in node.args])
            case Op.PACK:
                return self.pack(result, args)
            case Op.SHUFFLE:
                return self.shuffle(args[0], node.attr)
            case Op.LOAD:
                return self.load(node, type)
            case Op.FROM_HALF:
                bits = self.convert("trunc", args[0], vector_of("i16", lanes))
                return self.value(f"fpext {self.convert('bitcast', bits, vector_of('half', lanes))} to {result}")
            case Op.TO_HALF:
                half = self.convert("fptrunc", args[0], vector_of("half", lanes))
                return self.value(f"zext {self.convert('bitcast', half, vector_of('i16', lanes))} to {result}")
            case Op.DOT:
                return render_dot(self, self.target, args, *node.attr)
            case Op.DOT_SHORT:
                return render_dot_short(self, args)
            case Op.WIDEN:
                return render_widen(self, *args)
            case Op.HALVES:
                return render_halves(self, args[0], args[1], node.attr)
            case Op.DOT_PAIR:
                return render_dot_pair(self, args)
            case Op.LOOKUP:
                return render_lookup(self, self.target, args[0], node.attr)
        assert source is not None
        if node.op is Op.CAST:
            return self.cast(args[0], source, type)
        if node.op is Op.ANY:
            return self.value(f"icmp ne {self.convert('bitcast', args[0], f'i{source.lanes}')}, 0")
        instruction = INSTRUCTIONS[node.op][{"int": 0, "float": 2}.get(source.kind, 1)]
        return self.value(f"{instruction} {args[0]}, {self.name(node.args[1])}")

    def cast(self, value: str, source: Type, type: Type) -> str:
        result = llvm_type(type)
        if source.kind == "float" and type.kind != "float":  # frozen, so that a NaN gives some number and not poison
            return self.value(f"freeze {self.convert('fptosi' if type.kind == 'int' else 'fptoui', value, result)}")
        if type.kind == "float":
            widen = "fpext" if type.bits > source.bits else "fptrunc"
            how = {"float": widen, "int": "sitofp"}.get(source.kind, "uitofp")
        elif type.bits > source.bits:
            how = "sext" if source.kind == "int" else "zext"
        else:
            how = "trunc" if type.bits < source.bits else "bitcast"
        return self.value(f"{how} {value} to {result}")

    def addresses(self, node: Node) -> list[str]:
        """One address for adjacent lanes, else one for each lane."""
        offset = node.args[0]
        assert offset.type is not None
        lanes = offset.type.lanes
        offsets = [self.shuffle(self.typed(offset), [i]) for i in range(lanes)] if lanes > 1 else [self.name(offset)]
        return [self.value(f"getelementptr i8, ptr {self.bases[node.attr.memory]}, i64 {each}") for each in offsets]

    def load(self, node: Node, type: Type) -> str:
        element = stored_element(type, node.attr)
        stored, addresses = vector_of(element, type.lanes), self.addresses(node)
        if len(addresses) == 1:
            loaded = self.value(f"load {'volatile ' * node.attr.volatile}{stored}, ptr {addresses[0]}, align 1")
        else:
            elements = [f"{element} {self.value(f'load {element}, ptr {at}, align 1')}" for at in addresses]
            loaded = self.pack(stored, elements)
        if stored == llvm_type(type):
            return loaded
        return self.value(f"{'sext' if type.kind == 'int' else 'zext'} {stored} {loaded} to {llvm_type(type)}")

    def store(self, node: Node) -> None:
        type, data = node.args[1].type, self.typed(node.args[1])
        assert type is not None
        element, addresses = stored_element(type, node.attr), self.addresses(node)
        if element != llvm_type(type.scalar):
            data = self.convert("trunc", data, vector_of(element, type.lanes))
        for lane, address in enumerate(addresses):
            part = data if len(addresses) == 1 else f"{element} {self.shuffle(data, [lane])}"
            self.lines.append(f"store {part}, ptr {address}, align 1")


def _is_table_word(node: Node) -> bool:
    return node.op is Op.LOAD and node.attr.memory.space == "constant" and node.attr.width == 4 and node.type == U32


def stored_element(type: Type, access: Access) -> str:
    return llvm_type(type.scalar) if type.kind == "float" else f"i{8 * access.width}"
