"""Renders a kernel as SPIR-V, in the text that `spirv-as` reads.

Vectors become one value for each lane, and scalar integers have no sign: each instruction says how it reads them.
Buffers are reached by their addresses, which are in a table of words, after the count of tasks and before the scalars.
"""

import itertools
import math
from functools import partial, reduce

import numpy as np

from ggjit.backends.clike import is_wide, memory_name
from ggjit.lang import BOOL, F32, F64, U32, U64, Kernel, Type
from ggjit.lang.ir import Access, Memory, Node, Op, walk

VECTOR = U32.vector(4)
UNITS = {1: Type("uint", 8), 2: Type("uint", 16), 4: U32, 8: U64, 16: VECTOR}  # by their bytes
# The instruction for floats, for signed and unsigned integers, and for booleans.
KINDS = ("float", "int", "uint", "bool")
BINARY = {
    Op.ADD: "FAdd IAdd IAdd", Op.SUB: "FSub ISub ISub", Op.MUL: "FMul IMul IMul", Op.DIV: "FDiv UDiv UDiv",
    Op.MOD: "- UMod UMod", Op.AND: "- BitwiseAnd BitwiseAnd LogicalAnd", Op.OR: "- BitwiseOr BitwiseOr LogicalOr",
    Op.XOR: "- BitwiseXor BitwiseXor LogicalNotEqual", Op.SHL: "- ShiftLeftLogical ShiftLeftLogical",
    Op.SHR: "- ShiftRightArithmetic ShiftRightLogical", Op.LT: "FOrdLessThan SLessThan ULessThan",
    Op.LE: "FOrdLessThanEqual SLessThanEqual ULessThanEqual", Op.EQ: "FOrdEqual IEqual IEqual LogicalEqual",
}  # fmt: skip
FUNCTIONS = {"sqrt": "Sqrt", "abs": "FAbs", "rint": "RoundEven"}
# What a module must declare if its text has a certain word.
CAPABILITIES = {
    "%f64": "Float64", "%u8 ": "StorageBuffer8BitAccess", "%u16": "StorageBuffer16BitAccess", "%i8": "Int8",
    "%f16": "Float16", "OpSDot": "DotProduct DotProductInput4x8BitPacked", "%Subgroup": "GroupNonUniform",
    "ShuffleXor": "GroupNonUniformShuffle", "MatrixKHR": "CooperativeMatrixKHR",
    "NanPreserve": "SignedZeroInfNanPreserve",
}  # fmt: skip
SIGNED = "|".join(f"Matrix{each}SignedComponentsKHR" for each in ("A", "B", "C", "Result"))
WORKGROUP, SUBGROUP, ACQUIRE_RELEASE_SHARED = 2, 3, 0x108  # two scopes, and a barrier's semantics
WORDS, STATUS, TABLES = range(3)  # the addresses that are push constants


def uses_subgroups(kernel: Kernel) -> bool:
    return any(node.op in (Op.EXCHANGE, Op.MATRIX, Op.TILES) for node in walk(kernel.body))


def constant_tables(kernel: Kernel) -> tuple[bytes, dict[Memory, int]]:
    """All of a kernel's tables end to end, and where each starts."""
    content, starts = b"", {}
    for memory in (each for each in kernel.memories if each.space == "constant"):
        starts[memory] = len(content)
        content += memory.content + bytes(-memory.nbytes % 16)
    return content, starts


class Renderer:
    """`subgroup` is the size of the kernel's subgroups if they are full, or else 0."""

    def __init__(self, kernel: Kernel, subgroup: int, keeps_nans: bool, is_lavapipe: bool) -> None:
        self.kernel, self.subgroup, self.keeps_nans, self.is_lavapipe = kernel, subgroup, keeps_nans, is_lavapipe
        self.globals: dict[str, str] = {}  # the definition of each type, constant and variable, in order
        self.decorations, self.variables, self.lines = list[str](), list[str](), list[str]()
        self._names, self._addresses = dict[Node, list[str]](), dict[Memory, str]()
        self._numbers = itertools.count(1)
        # An array is of vectors if some node uses it so, unless a tile starts within a vector.
        accesses = [(node, node.type or node.args[1].type) for node in walk(kernel.body) if type(node.attr) is Access]
        self._wide = {node.attr.memory for node, data in accesses if data and (data.tile or is_wide(node.attr, data))}
        self._wide -= {node.attr.memory for node, data in accesses if data and data.tile and node.attr.align < 16}

    def source(self) -> str:
        self.declare("%void", "OpTypeVoid")
        self.declare("%signature", "OpTypeFunction %void")
        self._start()
        self.block(self.kernel.body)
        interface = [name for name, definition in self.globals.items() if definition.startswith("OpVariable")]
        lines = [
            '%glsl = OpExtInstImport "GLSL.std.450"',
            "OpMemoryModel PhysicalStorageBuffer64 Vulkan",
            f'OpEntryPoint GLCompute %main "main" {" ".join(interface)}',
            f"OpExecutionMode %main LocalSize {self.kernel.workgroup} 1 1",
            *["OpExecutionMode %main SignedZeroInfNanPreserve 32"] * self.keeps_nans,
            *self.decorations,
            *(f"{name} = {definition}" for name, definition in self.globals.items()),
            "%main = OpFunction %void None %signature",
            "%entry = OpLabel",
            *self.variables,
            *self.lines,
            "OpReturn\nOpFunctionEnd\n",
        ]
        text = "\n".join(lines)
        needed = ["Shader", "Int64", "PhysicalStorageBufferAddresses", "VulkanMemoryModel"]
        needed += [each for word, names in CAPABILITIES.items() if word in text for each in names.split()]
        head = [f"; {self.kernel.symbol}", *(f"OpCapability {each}" for each in needed)]
        head += ['OpExtension "SPV_KHR_cooperative_matrix"'] * ("CooperativeMatrixKHR" in needed)
        return "\n".join([*head, text])

    # Declarations

    def declare(self, name: str, definition: str, *decorations: str) -> str:
        """A decoration that begins with a number is of that member."""
        if name not in self.globals:
            self.globals[name] = definition
            self.decorations += [f"Op{'Member' * each[0].isdigit()}Decorate {name} {each}" for each in decorations]
        return name

    def type(self, type: Type) -> str:
        if type.tile:
            element, (use, *shape) = self.element(type), type.tile
            numbers = " ".join(map(self.constant, (SUBGROUP, *shape, "abc".index(use))))
            name = f"{element}_{use}{shape[0]}x{shape[1]}"
            return self.declare(name, f"OpTypeCooperativeMatrixKHR {element} {numbers}")
        if type.lanes > 1:
            element = self.type(type.scalar)
            return self.declare(f"{element}x{type.lanes}", f"OpTypeVector {element} {type.lanes}")
        if type.is_integer:
            return self.declare(f"%u{type.bits}", f"OpTypeInt {type.bits} 0")
        return self.declare(f"%{type}", "OpTypeBool" if type == BOOL else f"OpTypeFloat {type.bits}")

    def element(self, tile: Type) -> str:
        """Mesa converts a tile by the sign of its type, whatever the instruction says."""
        if tile.is_integer:
            return self.declare(f"%i{tile.bits}", f"OpTypeInt {tile.bits} 1")
        return self.type(Type("float", tile.bits))

    def pointer(self, storage: str, type: str) -> str:
        return self.declare(f"%{storage}_{type[1:]}", f"OpTypePointer {storage} {type}")

    def constant(self, number: float, type: Type = U32) -> str:
        name = self.type(type)
        if type.tile:
            scalar, label = self.element(type), str(number).encode().hex()
            element = self.declare(f"{scalar}_is{label}", f"OpConstant {scalar} {number}")
            return self.declare(f"{name}_is{label}", f"OpConstantComposite {name} {element}")
        if type == BOOL:
            return self.declare(f"%{bool(number)}", f"OpConstant{bool(number)} {name}")
        if type.is_integer:
            number %= 1 << type.bits
            return self.declare(f"{name}_{number}", f"OpConstant {name} {number}")
        with np.errstate(over="ignore"):
            exact = np.array(number, f"f{type.bits // 8}")
        bits = int(exact.view(f"u{type.bits // 8}"))
        if not math.isfinite(exact):
            return self.op("Bitcast", type, self.constant(bits, Type("uint", type.bits)))
        return self.declare(f"{name}_{bits:x}", f"OpConstant {name} {float(exact)!r}")

    def variable(self, storage: str, type: str, name: str = "") -> str:
        name, definition = name or self.name(), f"OpVariable {self.pointer(storage, type)} {storage}"
        if storage != "Function":
            return self.declare(name, definition)
        self.variables.append(f"{name} = {definition}")
        return name

    # Instructions

    def name(self) -> str:
        return f"%v{next(self._numbers)}"

    def op(self, name: str, type: Type | str, *operands: object) -> str:
        result, type = self.name(), type if isinstance(type, str) else self.type(type)
        self.lines.append(f"{result} = Op{name} {type} {' '.join(map(str, operands))}")
        return result

    def label(self, before: str, name: str) -> None:
        self.lines += [*before.split("\n"), f"{name} = OpLabel"]

    def builtin(self, name: str, lanes: int = 1) -> list[str]:
        self.decorations.append(f"OpDecorate %{name} BuiltIn {name}")
        value = self.op("Load", U32.vector(lanes), self.variable("Input", self.type(U32.vector(lanes)), f"%{name}"))
        return self.parts(value, lanes) if lanes > 1 else [value]

    def parts(self, vector: str, lanes: int = 4) -> list[str]:
        return [self.op("CompositeExtract", U32, vector, lane) for lane in range(lanes)]

    def plus(self, value: str, more: int, type: Type) -> str:
        return self.op("IAdd", type, value, self.constant(more, type)) if more else value

    def shift(self, how: str, value: str, bits: int, type: Type = U32) -> str:
        return self.op(f"Shift{how}", type, value, self.constant(bits)) if bits else value

    def _start(self) -> None:
        """Finds the task, leaves if it is a spare one, and finds the thread and each memory."""
        address, members = self.type(U64), [f"{n} Offset {8 * n}" for n in range(3)]
        pushed = self.variable(
            "PushConstant", self.declare("%Pushed", "OpTypeStruct" + f" {address}" * 3, "Block", *members)
        )
        places = [
            self.op("AccessChain", self.pointer("PushConstant", address), pushed, self.constant(n)) for n in range(3)
        ]
        self._pushed = [self.op("Load", U64, place) for place in places]
        (x, y, z), (across, down, _) = self.builtin("WorkgroupId", 3), self.builtin("NumWorkgroups", 3)
        line = self.op("IAdd", U32, self.op("IMul", U32, z, down), y)
        self._task = self.op("IAdd", U32, self.op("IMul", U32, line, across), x)
        is_spare = self.op("ULessThanEqual", BOOL, self.op("UConvert", U32, self.word(0)), self._task)
        self.label(f"OpSelectionMerge %work None\nOpBranchConditional {is_spare} %spare %work", "%spare")
        self.label("OpReturn", "%work")
        if self.subgroup:  # nothing else says which threads make a subgroup
            first = self.op("IMul", U32, *self.builtin("SubgroupId"), self.constant(self.subgroup))
            self._thread = self.op("IAdd", U32, first, *self.builtin("SubgroupLocalInvocationId"))
        else:
            (self._thread,) = self.builtin("LocalInvocationIndex")
        starts = constant_tables(self.kernel)[1]
        for memory in self.kernel.memories:
            if memory.space in ("shared", "private"):
                unit = 16 if memory in self._wide else 4
                element, count = self.type(UNITS[unit]), self.constant(-(-memory.nbytes // unit))
                array = self.declare(f"{element}_by{count[4:]}", f"OpTypeArray {element} {count}")
                self.variable("Workgroup" if memory.space == "shared" else "Function", array, f"%{memory_name(memory)}")
            elif memory.space == "constant":
                self._addresses[memory] = self.plus(self._pushed[TABLES], starts[memory], U64)
            else:
                self._addresses[memory] = (
                    self.word(1 + memory.index) if memory.space == "argument" else self._pushed[STATUS]
                )

    # The traversal of the IR

    def lanes(self, node: Node) -> list[str]:
        assert node.type is not None
        return (
            [self.constant(each, node.type.scalar) for each in node.attr] if node.op is Op.CONST else self._names[node]
        )

    def block(self, nodes: list[Node]) -> None:
        for node in nodes:
            args = [self.lanes(arg) for arg in node.args]
            if node.op is Op.LOOP:
                self.loop(node, *(each for (each,) in args))
            elif node.op is Op.IF:
                self.branch(node, args[0][0])
            elif node.op is Op.SET:
                self.lines += [f"OpStore {variable} {value}" for variable, value in zip(*args, strict=True)]
            elif node.op is Op.BARRIER:
                scope = self.constant(WORKGROUP)
                self.lines.append(f"OpControlBarrier {scope} {scope} {self.constant(ACQUIRE_RELEASE_SHARED)}")
            elif node.op is Op.STORE:
                self.store(node, *args[:2])
            else:
                self._names[node] = self.values(node, args)

    def branch(self, node: Node, condition: str) -> None:
        if self.is_lavapipe and any(each.op is Op.LOAD for each in itertools.chain(*node.blocks)):
            # It makes the loads of a short branch that no thread takes, unless the condition seems to vary by thread.
            bound = self.op("BitwiseOr", U32, self._task, self.constant(self.kernel.workgroup))
            condition = self.op("LogicalAnd", BOOL, condition, self.op("ULessThan", BOOL, self._thread, bound))
        *sides, end = labels = [self.name() for _ in range(len(node.blocks) + 1)]
        before = f"OpSelectionMerge {end} None\nOpBranchConditional {condition} {labels[0]} {labels[1]}"
        for side, inner in zip(sides, node.blocks, strict=True):
            self.label(before, side)
            self.block(inner)
            before = f"OpBranch {end}"
        self.label(before, end)

    def loop(self, node: Node, start: str, stop: str, step: str) -> None:
        """The test comes last. After a test at the top fails, lavapipe still makes the body's uniform loads."""
        before, head, body, again, end, after, following = (self.name() for _ in range(7))
        index, starts = self.type(self.kernel.index), self.op("SLessThan", BOOL, start, stop)
        self.label(f"OpSelectionMerge {after} None\nOpBranchConditional {starts} {before} {after}", before)
        self.label(f"OpBranch {head}", head)
        self._names[node] = [counter := self.op("Phi", index, start, before, following, again)]
        self.label(f"OpLoopMerge {end} {again} None\nOpBranch {body}", body)
        self.block(node.blocks[0])
        self.lines.append(f"{following} = OpIAdd {index} {counter} {step}")
        self.label(f"OpBranchConditional {self.op('SLessThan', BOOL, following, stop)} {again} {end}", again)
        self.label(f"OpBranch {head}", end)
        self.label(f"OpBranch {after}", after)

    def values(self, node: Node, args: list[list[str]]) -> list[str]:
        assert node.type is not None
        type, lanes = node.type.scalar, node.type.lanes
        match node.op:
            case Op.PACK:
                return [each for (each,) in args] * (lanes // len(args))
            case Op.SHUFFLE:
                return [args[0][lane] for lane in node.attr]
            case Op.ANY:
                return [reduce(partial(self.op, "LogicalOr", BOOL), args[0])]
            case Op.LOAD:
                return self.load(node.attr, node.type, args[0])
            case Op.VAR:
                variables = [self.variable("Function", self.type(type)) for _ in args[0]]
                self.lines += [f"OpStore {each} {first}" for each, first in zip(variables, args[0], strict=True)]
                return variables
        return [self.expression(node, type, [arg[lane] for arg in args]) for lane in range(lanes)]

    def expression(self, node: Node, type: Type, args: list[str]) -> str:
        source = node.args[-1].type.scalar if node.args and node.args[-1].type else type
        match node.op:
            case Op.PARAM:
                word = self.word(1 + self.kernel.buffer_count + node.attr)
                return self.bitcast(self.cast(word, U64, U32), U32, F32) if type == F32 else self.cast(word, U64, type)
            case Op.TASK | Op.THREAD:
                return self.cast(self._task if node.op is Op.TASK else self._thread, U32, type)
            case Op.GET | Op.SELECT:
                return self.op("Load" if node.op is Op.GET else "Select", type, *args)
            case Op.CAST | Op.BITCAST:
                return (self.cast if node.op is Op.CAST else self.bitcast)(args[0], source, type)
            case Op.FMA if type.tile:
                return self.op("FAdd", type, self.op("FMul", type, *args[:2]), args[2])
            case Op.MATH if (node.attr, type) == ("rint", F64):
                return self.round_f64(*args)
            case Op.FMA | Op.MATH:
                return self.op("ExtInst", type, "%glsl", FUNCTIONS.get(node.attr, "Fma"), *args)
            case Op.DOT:
                pairs = zip(args[: len(args) // 2], args[len(args) // 2 :], strict=True)
                dots = [self.op("SDot", type, a, b, "PackedVectorFormat4x8Bit") for a, b in pairs]
                return reduce(partial(self.op, "IAdd", type), dots)
            case Op.EXCHANGE:
                return self.op(
                    "GroupNonUniformShuffleXor", type, self.constant(SUBGROUP), *args, self.constant(node.attr)
                )
            case Op.FROM_HALF:
                return self.op(
                    "CompositeExtract", F32, self.op("ExtInst", F32.vector(2), "%glsl UnpackHalf2x16", *args), 0
                )
            case Op.TILES:
                return self.op("CooperativeMatrixLoadKHR", type, *self.tile(node, args[0], "Visible"))
            case Op.MATRIX:
                return self.op("CooperativeMatrixMulAddKHR", type, *args, *[SIGNED] * type.is_integer)
        return self.op(BINARY[node.op].split()[KINDS.index(source.kind)], type, *args)

    def round_f64(self, x: str) -> str:
        """Mesa rounds an f64 by adding and subtracting 2^52, and then optimizes the two away."""
        op, half, size = self.op, self.constant(0.5, F64), self.op("ExtInst", F64, "%glsl FAbs", x)
        low = op("ExtInst", F64, "%glsl Floor", size)
        rest, halved = op("FSub", F64, size, low), op("FMul", F64, low, half)
        is_odd = op("FOrdLessThan", BOOL, op("ExtInst", F64, "%glsl Floor", halved), halved)
        is_up = op("Select", BOOL, is_odd, *(op(f"FOrdLessThan{each}", BOOL, half, rest) for each in ("Equal", "")))
        rounded = op("Select", F64, is_up, op("FAdd", F64, low, self.constant(1, F64)), low)
        sign = op("BitwiseAnd", U64, op("Bitcast", U64, x), self.constant(1 << 63, U64))
        return op("Bitcast", F64, op("BitwiseOr", U64, op("Bitcast", U64, rounded), sign))

    def bitcast(self, value: str, source: Type, type: Type) -> str:
        return value if self.type(source) == self.type(type) else self.op("Bitcast", type, value)

    def cast(self, value: str, source: Type, type: Type) -> str:
        if self.type(source) == self.type(type):
            return value
        if source == BOOL:
            return self.op("Select", type, value, self.constant(1, type), self.constant(0, type))
        if type == BOOL:
            return self.op(
                "INotEqual" if source.is_integer else "FUnordNotEqual", BOOL, value, self.constant(0, source)
            )
        old, new = ({"float": "F", "int": "S", "uint": "U"}[each.kind] for each in (source, type))
        return self.op(f"{old}Convert" if source.is_integer == type.is_integer else f"Convert{old}To{new}", type, value)

    # Memory

    def at_address(self, address: str, width: int, is_written: bool) -> str:
        unit, access = self.type(UNITS[width]), ["0 NonWritable"] * (not is_written)
        name = f"{unit}_{'written' if is_written else 'read'}"
        block = self.declare(name, f"OpTypeStruct {unit}", "Block", "0 Offset 0", *access)
        whole = self.op("ConvertUToPtr", self.pointer("PhysicalStorageBuffer", block), address)
        return self.op("AccessChain", self.pointer("PhysicalStorageBuffer", unit), whole, self.constant(0))

    def word(self, number: int) -> str:
        return self.op(
            "Load", U64, self.at_address(self.plus(self._pushed[WORDS], 8 * number, U64), 8, False), "Aligned 8"
        )

    def place(self, memory: Memory, offset: str, more: int, width: int, becomes: str) -> tuple[str, str]:
        """A pointer to aligned bytes, and the operands of an access that makes them "Visible" or "Available"."""
        index = self.kernel.index
        if memory in self._addresses:  # the constant is added last, so that it can join the instruction
            address = self.op("IAdd", U64, self._addresses[memory], self.cast(offset, Type("uint", index.bits), U64))
            return self.at_address(
                self.plus(address, more, U64), width, self.kernel.memories[memory]
            ), f"Aligned {width}"
        offset, is_shared = self.plus(self.cast(offset, index, U32), more, U32), memory.space == "shared"
        path = [self.shift("RightLogical", offset, 4 if memory in self._wide else 2)]
        if memory in self._wide and width < 16:
            path.append(self.op("BitwiseAnd", U32, self.shift("RightLogical", offset, 2), self.constant(3)))
        type = self.pointer("Workgroup" if is_shared else "Function", self.type(UNITS[width]))
        operands = f"MakePointer{becomes}|NonPrivatePointer {self.constant(WORKGROUP)}" if is_shared else ""
        return self.op("AccessChain", type, f"%{memory_name(memory)}", *path), operands

    def tile(self, node: Node, offset: str, becomes: str) -> tuple[str, str, str, str]:
        """The pointer, layout, stride and operands of a tile's load or store. The stride is in the array's units."""
        pitch, by_columns = (arg.attr[0] for arg in node.args[-2:])
        unit = 16 if node.attr.memory in self._wide else 4
        pointer, operands = self.place(node.attr.memory, offset, 0, unit, becomes)
        return pointer, self.constant(by_columns), self.constant(pitch // unit), operands

    def read(self, memory: Memory, offset: str, more: int, width: int) -> str:
        value = self.op("Load", UNITS[width], *self.place(memory, offset, more, width, "Visible"))
        return self.op("UConvert", U32, value) if width < 4 else value

    def write(self, memory: Memory, offset: str, more: int, width: int, value: str) -> None:
        pointer, operands = self.place(memory, offset, more, width, "Available")
        self.lines.append(
            f"OpStore {pointer} {self.op('UConvert', UNITS[width], value) if width < 4 else value} {operands}"
        )

    def piece(self, access: Access) -> int:
        """The bytes in which one element moves."""
        return min(access.width, access.align, 4) if access.memory in self._addresses else 4

    def joined(self, pieces: list[str], bits: int, type: Type = U32) -> str:
        shifted = [self.shift("LeftLogical", each, bits * n, type) for n, each in enumerate(pieces)]
        return reduce(partial(self.op, "BitwiseOr", type), shifted)

    def field(self, word: str, first: int, bits: int, type: Type) -> str:
        if bits >= 32:
            return self.bitcast(word, Type("uint", bits), type)
        extract = "BitFieldSExtract" if type.kind == "int" else "BitFieldUExtract"
        return self.cast(
            self.op(extract, U32, word, self.constant(first), self.constant(bits)), Type(type.kind, 32), type
        )

    def load(self, access: Access, type: Type, offsets: list[str]) -> list[str]:
        memory, width, nbytes = access.memory, access.width, access.width * type.lanes
        if len(offsets) == 1 and is_wide(access, type) and access.memory in self._wide:
            words = [word for at in range(0, nbytes, 16) for word in self.parts(self.read(memory, offsets[0], at, 16))]
        elif len(offsets) == 1 and width < 4 <= access.align and nbytes % 4 == 0:
            words = [self.read(memory, offsets[0], at, 4) for at in range(0, nbytes, 4)]
        else:
            values, piece, whole = [], self.piece(access), U64 if width == 8 else U32
            for lane in range(type.lanes):
                offset, start = (offsets[lane], 0) if len(offsets) > 1 else (offsets[0], lane * width)
                pieces = [self.read(memory, offset, start + at, piece) for at in range(0, width, piece)]
                bits = self.joined([self.cast(each, U32, whole) for each in pieces], 8 * piece, whole)
                values.append(self.field(bits, 0, 8 * width, type.scalar))
            return values
        return [self.field(word, first, 8 * width, type.scalar) for word in words for first in range(0, 32, 8 * width)]

    def store(self, node: Node, offsets: list[str], values: list[str]) -> None:
        access, type = node.attr, node.args[1].type
        assert type is not None
        if type.tile:
            pointer, *rest = self.tile(node, offsets[0], "Available")
            self.lines.append(f"OpCooperativeMatrixStoreKHR {pointer} {values[0]} {' '.join(rest)}")
            return
        whole, width, piece = Type("uint", type.bits), access.width, self.piece(access)
        words = [self.bitcast(value, type.scalar, whole) for value in values]
        if len(offsets) == 1 and width < 4 <= access.align and len(words) * width % 4 == 0:
            fields, count = [self.field(each, 0, 8 * width, U32) for each in words], 4 // width
            words = [self.joined(fields[n : n + count], 8 * width) for n in range(0, len(fields), count)]
            width = piece = 4
        if len(offsets) == 1 and is_wide(access, type) and access.memory in self._wide:
            for n in range(0, len(words), 4):
                self.write(
                    access.memory, offsets[0], 4 * n, 16, self.op("CompositeConstruct", VECTOR, *words[n : n + 4])
                )
            return
        for lane, word in enumerate(words):
            offset, start = (offsets[lane], 0) if len(offsets) > 1 else (offsets[0], lane * width)
            for at in range(0, width, piece):
                part = self.cast(self.shift("RightLogical", word, 8 * at, whole), whole, U32)
                self.write(access.memory, offset, start + at, piece, part)
