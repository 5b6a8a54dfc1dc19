"""Renders a kernel as OpenCL C."""

from typing import ClassVar

from ggjit.backends import clike
from ggjit.lang import BOOL, F32, F64, I32, I64, U32, U64, Kernel, Type
from ggjit.lang.ir import Memory, Op

# Half-precision loads and stores are in every OpenCL, although half-precision arithmetic is not.
PRELUDE = """#pragma OPENCL FP_CONTRACT OFF
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif
float from_half(uint bits) { ushort stored = bits; return vload_half(0, (const half*)&stored); }
uint to_half(float value) { ushort stored; vstore_half_rte(value, 0, (half*)&stored); return stored; }
"""
UNITS = {1: "uchar", 2: "ushort", 4: "uint", 16: "uint4"}


class Renderer(clike.Renderer):
    TYPES: ClassVar = {
        BOOL: "bool", I32: "int", U32: "uint", I64: "long", U64: "ulong", F32: "float", F64: "double",
        U32.vector(4): "uint4",
    }  # fmt: skip
    CALLS: ClassVar = {
        **clike.C_CALLS,
        Op.TASK: "get_group_id(0)",
        Op.THREAD: "get_local_id(0)",
        Op.BARRIER: "barrier(CLK_LOCAL_MEM_FENCE)",
        Op.FMA: "FMA({}, {}, {})",
        Op.DOT: "dot_4x8packed_ss_int({}, {}) + {}",
        Op.EXCHANGE: "SHUFFLE_XOR({}, {}u)",
    }

    def __init__(self, kernel: Kernel, defines: str) -> None:
        super().__init__(kernel)
        self.defines = defines

    def source(self) -> str:
        kernel = self.kernel
        pointers = [f"__global {self.constness(n)}uchar*" for n in range(kernel.buffer_count)]
        parameters = ["__global const long* table", "int start", "__global uchar* status0"]
        parameters += [f"{pointer} buffer{n}" for n, pointer in enumerate(pointers)]
        self.line("__global const long* words = table + start;")
        for n, pointer in enumerate(pointers):
            self.line(f"{pointer} restrict argument{n} = buffer{n} + words[{1 + n}];")
        for qualifier, space in (("__local ", "shared"), ("", "private")):
            for name, words in self.arrays(space):
                self.line(f"{qualifier}uint {name}[{words}];")
        head = "\n".join([self.defines + PRELUDE, *self.tables("__constant uint {0}[{1}] = {{{2}}};")])
        return f"{head}\n__kernel void {kernel.symbol}({', '.join(parameters)}) {{\n{self.body()}\n}}\n"

    def bitcast(self, value: str, source: Type, type: Type) -> str:
        return value if source == type else f"as_{self.TYPES[type]}({value})"

    def place(self, memory: Memory, offset: str, width: int, qualifier: str) -> str:
        name = clike.memory_name(memory)
        if memory.nbytes:
            return f"{name}[({offset}) >> 2]"
        return f"*(__global {qualifier}{UNITS[width]}*)({name} + ({offset}))"

    def read(self, memory: Memory, offset: str, width: int) -> str:
        if memory.nbytes and width == 16:
            return f"vload4(0, &{self.place(memory, offset, 4, '')})"
        return ("(uint)" if width < 4 else "") + self.place(memory, offset, width, "const ")

    def write(self, memory: Memory, offset: str, word: str, width: int) -> str:
        place = self.place(memory, offset, width, "")
        return f"atomic_xchg(&{place}, {word})" if memory.space == "status" else f"{place} = {word}"  # many may report
