"""Renders a kernel as CUDA C. NVRTC has no headers, so the code includes none."""

import itertools
from typing import ClassVar

from ggjit.backends import clike
from ggjit.lang import BOOL, F32, F64, I32, I64, U32, U64, Type
from ggjit.lang.ir import Memory, Node, Op

PRELUDE = """#ifdef __CUDA_ARCH__
__device__ __forceinline__ float from_half(unsigned bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((unsigned short)bits));
  return value;
}
__device__ __forceinline__ unsigned to_half(float value) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}
#endif
"""
# By the elements and the tiles of b: the variant of mma.sync, and the constraint on its sums.
MATRICES = {
    ("i8", 1): ("m16n8k16.row.col.s32.s8.s8.s32", "r"),
    ("i8", 2): ("m16n8k32.row.col.s32.s8.s8.s32", "r"),
    ("f16", 2): ("m16n8k16.row.col.f32.f16.f16.f32", "f"),
    ("bf16", 2): ("m16n8k16.row.col.f32.bf16.bf16.f32", "f"),
}
IMMEDIATE = 1 << 23  # bytes that a load can add to its address
UNITS = {1: "unsigned char", 2: "unsigned short", 4: "unsigned", 16: "uint4"}
BITCASTS = {
    (F32, U32): "__float_as_uint({})",
    (U32, F32): "__uint_as_float({})",
    (F32, I32): "__float_as_int({})",
    (I32, F32): "__int_as_float({})",
    (F64, U64): "(unsigned long long)__double_as_longlong({})",
    (U64, F64): "__longlong_as_double((long long)({}))",
    (F64, I64): "__double_as_longlong({})",
    (I64, F64): "__longlong_as_double({})",
}


class Renderer(clike.Renderer):
    TYPES: ClassVar = {
        BOOL: "bool", I32: "int", U32: "unsigned", I64: "long long", U64: "unsigned long long", F32: "float",
        F64: "double", U32.vector(4): "uint4",
    }  # fmt: skip
    CALLS: ClassVar = {
        **clike.C_CALLS,
        Op.TASK: "blockIdx.x",
        Op.THREAD: "threadIdx.x",
        Op.BARRIER: "__syncthreads()",
        Op.FMA: "fma({}, {}, {})",
        Op.DOT: "__dp4a((int){}, (int){}, {})",
        Op.EXCHANGE: "__shfl_xor_sync(MEMBERS, {}, {})",
    }
    LONG_SUFFIX = "ll"
    WIDE_STORE = "uint4{{{}}}"

    def source(self) -> str:
        """Addresses come from the table, as offsets from a null `origin`, so a graph outlives any change of buffers.

        A graph may be launched with spare workgroups, which leave at once.
        """
        kernel = self.kernel
        buffers = range(kernel.buffer_count)
        parameters = [f"{self.constness(n)}unsigned char* __restrict__ argument{n}" for n in buffers]
        arguments = ["words", "status0", *(f"origin + words[{1 + n}]" for n in buffers)]
        fixed = "const long long* __restrict__ words, unsigned char* status0"
        for qualifier, space in (("__shared__ __align__(16) ", "shared"), ("", "private")):
            for name, words in self.arrays(space):
                self.line(f"{qualifier}unsigned {name}[{words}];")
        return "\n".join(
            [
                PRELUDE,
                *self.tables("static __device__ __align__(16) const unsigned {0}[{1}] = {{{2}}};"),
                f"#define MEMBERS {(1 << min(kernel.workgroup, 32)) - 1:#x}u",
                f"static __device__ __forceinline__ void body({', '.join([fixed, *parameters])}) {{",
                self.body(),
                "}",
                f'extern "C" __global__ void __launch_bounds__({kernel.workgroup})',
                f"{kernel.symbol}({fixed}, unsigned char* origin) {{",
                f"  if (blockIdx.x < words[0]) body({', '.join(arguments)});",
                "}\n",
            ]
        )

    def values(self, node: Node, args: list[list[str]]) -> list[str]:
        if node.op is Op.MATRIX:
            a, b, sums = args
            variant, kind = MATRICES[node.attr, len(b)]
            groups = [[("r", each) for each in a], [("r", each) for each in b], [(kind, each) for each in sums]]
            return self.instruction(node, f"mma.sync.aligned.{variant}", kind, groups)
        if node.op is Op.TILES:
            address = f"(unsigned)__cvta_generic_to_shared(&{self.place(node.attr.memory, args[0][0], 4)})"
            name = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * node.args[1].attr[0]}.shared.b16"
            return self.instruction(node, name, "r", [[("r", address)]])
        if node.op is Op.LOAD and len(args[0]) == 1 and node.args[0].op is Op.ADD:
            base, addend = node.args[0].args
            if addend.op is Op.CONST and 0 < addend.attr[0] < IMMEDIATE:  # added as signed, it joins the instruction
                args = [[clike.plus(self.lanes(base)[0], addend.attr[0])]]
        return super().values(node, args)

    def instruction(self, node: Node, name: str, kind: str, groups: list[list[tuple[str, str]]]) -> list[str]:
        """Inline PTX with four results, and groups of operands that each have a constraint. A load's is an address."""
        assert node.type is not None
        results, numbers = [self.let(node.type.scalar, "0", mutable=True) for _ in range(4)], itertools.count()
        opening, closing, touched = ("[", "]", ' : "memory"') if node.op is Op.TILES else ("{", "}", "")
        first, *rest = (", ".join(f"%{next(numbers)}" for _ in range(size)) for size in (4, *map(len, groups)))
        text = ", ".join([f"{name} {{{first}}}", *(opening + each + closing for each in rest)])
        outputs = ", ".join(f'"={kind}"({each})' for each in results)
        inputs = ", ".join(f'"{constraint}"({each})' for group in groups for constraint, each in group)
        self.line(f'asm volatile("{text};" : {outputs} : {inputs}{touched});')
        return results

    def bitcast(self, value: str, source: Type, type: Type) -> str:
        if source == type:
            return value
        return BITCASTS[source, type].format(value) if (source, type) in BITCASTS else self.cast(value, source, type)

    def place(self, memory: Memory, offset: str, width: int) -> str:
        name = clike.memory_name(memory)
        if memory.space == "shared":  # as an array of bytes, whose bounds a sanitizer can still check
            return f"*({UNITS[width]}*)&((unsigned char(&)[{memory.nbytes}]){name})[(int)({offset})]"
        return f"{name}[({offset}) >> 2]" if memory.nbytes else f"*({UNITS[width]}*)({name} + ({offset}))"

    def read(self, memory: Memory, offset: str, width: int) -> str:
        if memory.space == "constant" and width == 16:
            return f"*(const uint4*)&{self.place(memory, offset, 4)}"
        place = self.place(memory, offset, width)
        # Through the read-only cache, which the compiler does not pick by itself for addresses from a table.
        return ("(unsigned)" if width < 4 else "") + (place if self.kernel.memories[memory] else f"__ldg(&{place})")

    def write(self, memory: Memory, offset: str, word: str, width: int) -> str:
        return f"{self.place(memory, offset, width)} = {word}"
